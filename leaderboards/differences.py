"""The difference between two rows, with seeds and examples as crossed sources of noise.

docs/leaderboard.md has the formulas. Variances are of shares; only what leaves this file is in points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from bench.leaderboards.study import ERROR_RATE, ErrorRates

Values = NDArray[Any]  # seeds × examples
_POWER_Z = 0.842  # With this margin, what we call enough settles a question four times in five.
_GROWTH = (1, 4 / 3, 5 / 3, 2, 8 / 3, 4, 6, 10, 20)
# A search on one seed takes seed noise for merit, and more seeds do not average that away. Some stored contests allowed
# for a small SD by spreading their seeds over settings. This share of any further variance stays in their intervals.
_TUNING_SHARE, _ALLOWED_FOR = 0.2, 0.005
_RECIPES_DISAGREE = 0.015  # More seeds leave this variance over examples. The AT pair of cifar10-overfit has 0.014.


@dataclass(frozen=True)
class SeedNoise:
    variance: float  # The variance of the mean over seeds.
    residual: float  # The part of it that is chance on single examples, and so shrinks with more of them.
    degrees: float


@dataclass(frozen=True)
class Need:
    """Enough seeds and examples to tell apart two values that lie `gap` points from each other."""

    gap: float
    seeds: int
    examples: int


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    seeds: int  # The number of seeds of the row that has fewer.


class Sample:
    """A row's outcomes, one line per seed. Without `seeds` they are fixed weights, which have no seed noise.

    `headroom` is what more tuning might still give the row, in points. `tuned` marks seeds that were spread over
    several settings, which have no headroom on record. `weights` has one number for each example, and their mean is 1.
    """

    def __init__(
        self,
        outcomes: Sequence[str] | Values,
        seeds: Sequence[Any] = (),
        *,
        tuned: bool = False,
        headroom: float = 0,
        weights: Sequence[float] | None = None,
    ) -> None:
        self.headroom = headroom / 100
        self.values = outcomes if isinstance(outcomes, np.ndarray) else as_values(outcomes)
        self.seeds, (self.size, self.examples) = list(seeds), self.values.shape
        self.weights = None if weights is None else np.array(weights)
        self.noise = _seed_noise(self.values, self.weights) if len(self.seeds) > 1 else None
        of_one_seed = self.size * (self.noise.variance - self.noise.residual) if self.noise and tuned else 0
        self.tuning_luck = _TUNING_SHARE * max(of_one_seed - _ALLOWED_FOR**2, 0)


def as_values(outcomes: Sequence[str]) -> Values:
    return np.frombuffer("".join(outcomes).encode(), np.int8).reshape(len(outcomes), -1) - ord("0")


def relative_drops(before: Sequence[str], after: Sequence[str]) -> Values:
    """Return each example's part in (before − after) / before, to first order. A seed's mean is its exact ratio."""
    first, last = as_values(before), as_values(after)
    level = np.maximum(first.mean(1, keepdims=True), 1 / first.shape[1])
    drop = (first.mean(1, keepdims=True) - last.mean(1, keepdims=True)) / level
    return np.asarray(drop + ((1 - drop) * first - last) / level)


class Contrast:
    """treated − control. Nothing but the two samples and the error rates enters, and swapping them mirrors it."""

    def __init__(self, treated: Sample, control: Sample, rates: ErrorRates) -> None:
        n, scale = treated.examples, treated.size * control.size
        # Whole numbers add up exactly, so every machine gets the same digits.
        gaps = treated.values.sum(0, float) * control.size - control.values.sum(0, float) * treated.size
        total, centre, self._example_variance = _over_examples(gaps, scale, treated.weights)
        self._z = _normal_point(rates.examples)

        # Neither estimate of seed noise is best at three seeds. The narrower is valid as they share the error rate.
        estimates = _estimates(treated, control)
        self._seed_rate = rates.seeds / max(len(estimates), 1)
        self._noise = min(estimates, key=self._seed_part, default=None)
        self.seeds = min((sample.size for sample in (treated, control) if sample.noise), default=1)
        self.examples = n
        self._luck = treated.tuning_luck + control.tuning_luck
        lasting = self._example_variance + self._luck
        self._half = math.sqrt(self._z**2 * lasting + max(self._seed_part(self._noise), 0))
        # More tuning can only raise a row, so each row's headroom widens one end of the interval.
        low = max(centre - math.hypot(self._half, control.headroom), -1)
        high = min(centre + math.hypot(self._half, treated.headroom), 1)
        self._headroom = control.headroom if total > 0 else treated.headroom  # This end faces zero.
        self._most_headroom = max(treated.headroom, control.headroom)
        self.without_headroom = (100 * max(centre - self._half, -1), 100 * min(centre + self._half, 1))
        self.difference = Difference(100 * total / n, 100 * low, 100 * high, min(treated.size, control.size))

    def needs(self, gap: float) -> list[Need]:
        """Say what would show that the difference lies off zero, or within ± `gap` points, whichever is easier.

        The list offers more seeds alone and more examples alone, where either would do. Failing that, it offers more
        of both. It is empty if twenty times as many would not do.
        """
        seen = abs(self.difference.mean)
        distance = max(seen, gap - seen, 100 * self._half / 3)
        growths = list(product(_GROWTH if self._noise else (1,), _GROWTH))[1:]
        enough = sorted((growth for growth in growths if 100 * self._detectable(*growth) <= distance), key=sum)
        alone = [next((growth for growth in enough if growth[fixed] == 1), None) for fixed in (1, 0)]
        return [
            Need(distance, math.ceil(round(self.seeds * seeds, 6)), _roughly(self.examples, examples))
            for seeds, examples in list(filter(None, alone)) or enough[:1]
        ]

    def headroom_outweighs(self, seeds: int) -> bool:
        """Return whether a row's headroom is a larger doubt than all the noise that this many seeds would leave."""
        return self._most_headroom > self._margin_and_error(max(seeds / self.seeds, 1), 1)[0]

    def _seed_part(self, noise: SeedNoise | None) -> float:
        """Return what seeds add to the squared margin. The examples' variance holds the residual already."""
        if noise is None:
            return 0
        return _student_point(self._seed_rate, noise.degrees) ** 2 * noise.variance - self._z**2 * noise.residual

    def _detectable(self, seed_growth: float, example_growth: float) -> float:
        margin, standard_error = self._margin_and_error(seed_growth, example_growth)
        return math.hypot(margin, self._headroom) + _POWER_Z * standard_error

    def _margin_and_error(self, seed_growth: float, example_growth: float) -> tuple[float, float]:
        noise = self._noise or SeedNoise(0, 0, 1)
        of_examples = max(self._example_variance - noise.residual, 0) / example_growth + self._luck
        of_seeds = (max(noise.variance - noise.residual, 0) + noise.residual / example_growth) / seed_growth
        degrees = noise.degrees * (self.seeds * seed_growth - 1) / max(self.seeds - 1, 1)
        t = _student_point(self._seed_rate, max(degrees, 1))
        return math.sqrt(self._z**2 * of_examples + t**2 * of_seeds), math.sqrt(of_examples + of_seeds)


def least_gap(examples: int, planned: int = 1) -> float:
    """Estimate the least gap, in points, that any number of seeds can settle on this many test examples."""
    return 100 * (_normal_point(ERROR_RATE / planned) + _POWER_Z) * math.sqrt(_RECIPES_DISAGREE / examples)


def _over_examples(gaps: Values, scale: int, weights: Values | None) -> tuple[float, float, float]:
    """Return the weighted sum of `gaps / scale`, the centre of its mean's interval, and that centre's variance.

    One made-up example each way (Bonett and Price) keeps the interval honest when few examples disagree. Both weigh as
    much as an example of the rarest class, because that is where a disagreement is likeliest to have been missed.
    """
    if weights is None:
        weights = np.ones(len(gaps))
    heaviest, weighted = float(weights.max()), weights * gaps
    total, size = float(weighted.sum()) / scale, len(gaps) + 2 * heaviest
    centre = total / size
    # This is the sum of weight² · (gap − centre)² over the real and the made-up examples, multiplied out.
    squares = float(np.square(weighted).sum()) / scale**2 + 2 * heaviest**2
    squares -= 2 * centre * float((weights * weighted).sum()) / scale
    squares += centre**2 * (float(np.square(weights).sum()) + 2 * heaviest**2)
    return total, centre, squares / size**2


def _estimates(treated: Sample, control: Sample) -> list[SeedNoise]:
    """Estimate the seed noise of the difference from each row by itself (Welch), and from seeds in pairs."""
    sides = [sample.noise for sample in (treated, control) if sample.noise]
    if not sides:
        return []
    variance = sum(noise.variance for noise in sides)
    degrees = variance**2 / sum(noise.variance**2 / noise.degrees for noise in sides)
    welch = SeedNoise(variance, sum(noise.residual for noise in sides), degrees)
    paired = treated.seeds == control.seeds and None not in treated.seeds
    return [welch, _seed_noise(treated.values - control.values, treated.weights)] if paired else [welch]


def _seed_noise(values: Values, weights: Values | None) -> SeedNoise:
    """Estimate the seed noise by the analysis of variance of a seeds × examples table."""
    if weights is not None:
        values = values * weights
    seeds, n = values.shape
    by_seed, by_example = values.sum(1, float), values.sum(0, float)
    between = seeds * np.square(by_seed).sum() - by_seed.sum() ** 2
    residual = seeds * n * np.square(values).sum(dtype=float) - n * np.square(by_example).sum() - between
    scale = seeds * seeds * (seeds - 1) * n * n
    rounding = 1 / (6 * n * n * seeds)  # Counts are whole, so seeds can tie by chance.
    return SeedNoise(float(between / scale + rounding), float(residual / (scale * max(n - 1, 1))), seeds - 1)


def _roughly(count: int, growth: float) -> int:
    return count if growth == 1 else round(float(f"{math.ceil(count * growth):.2g}"))


# Both are rounded, so that a new SciPy does not change a stored table's last digit.
def _normal_point(rate: float) -> float:
    return round(float(ndtri(1 - rate / 2)), 3)


def _student_point(rate: float, degrees: float) -> float:
    return round(float(stdtrit(degrees, 1 - rate / 2)), 3)
