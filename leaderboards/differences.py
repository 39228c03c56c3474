"""The difference between two rows' accuracies, with seeds and examples as crossed sources of noise.

docs/leaderboard.md has the formulas. Variances are of shares; only a `Difference` is in points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from statistics import NormalDist
from typing import Any

ERROR_RATE = 0.05
_POWER_Z = 0.842  # a plan succeeds four times in five
_GROWTH = (1, 4 / 3, 5 / 3, 2, 3, 5, 7, 10, 20)
_MOST_DEGREES = 200
_OWN_WEIGHT = 2  # a few seeds can make an unsteady row look almost like the others


@dataclass(frozen=True)
class SeedNoise:
    variance: float
    residual: float  # the part of it that is chance on single examples, and so shrinks with more of them
    degrees: float


@dataclass(frozen=True)
class Plan:
    """Enough to tell a true gap of this many points from zero."""

    gap: float
    seeds: int
    examples: int


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    seeds: int  # of the row that has fewer


class Sample:
    """A row's outcomes, one string per seed. Without `seeds` they are fixed weights, which have no seed noise."""

    def __init__(self, outcomes: Sequence[str], seeds: Sequence[Any] = ()) -> None:
        self.bits, self.examples, self.seeds = [int(kept, 2) for kept in outcomes], len(outcomes[0]), list(seeds)
        self.size, self.counts = len(outcomes), [bits.bit_count() for bits in self.bits]
        self.squares = self.overlap(self)
        self.noise = _seed_noise(self.counts, sum(self.counts), self.squares, self.examples) if seeds[1:] else None

    def overlap(self, other: "Sample") -> int:
        """The sum over examples of the product of the two rows' numbers of correct seeds."""
        return sum((ours & theirs).bit_count() for ours in self.bits for theirs in other.bits)


def pooled_noise(samples: Sequence[Sample]) -> SeedNoise | None:
    """The mean seed noise of a table's rows. The more their noises differ, the fewer degrees of freedom it has."""
    noises = [sample.noise for sample in samples if sample.noise]
    total = math.fsum(noise.degrees * noise.variance for noise in noises)
    if len(noises) < 3:
        return None
    degrees = sum(noise.degrees for noise in noises)
    effective = total**2 / math.fsum((n.degrees * n.variance) ** 2 / (n.degrees + 2) for n in noises) - 2
    return SeedNoise(total / degrees, 0, min(effective, degrees))


class Contrast:
    """treated − control, as one of `family` comparisons that share the error rate."""

    def __init__(self, treated: Sample, control: Sample, family: int = 1, pooled: SeedNoise | None = None) -> None:
        n, a, b, overlap = treated.examples, treated.size, control.size, treated.overlap(control)
        mean = (sum(treated.counts) * b - sum(control.counts) * a) / (a * b * n)
        squares = (treated.squares * b * b + control.squares * a * a - 2 * overlap * a * b) / (a * b) ** 2
        # One made-up example each way (Bonett and Price) keeps the interval honest when few examples disagree.
        centre = mean * n / (n + 2)
        self._example_variance = ((squares + 2) / (n + 2) - centre * centre) / (n + 2)
        self._z = round(NormalDist().inv_cdf(1 - ERROR_RATE / family / 2), 3)

        # No one estimate of seed noise is best at three seeds. The narrowest is valid as they share the error rate.
        estimates = _estimates(treated, control, overlap, pooled)
        self._rate = ERROR_RATE / family / max(len(estimates), 1)
        self._noise = min(estimates, key=self._seed_part, default=None)
        # With more seeds each row speaks for itself, so a plan does not carry the table's caution along.
        self._planned = estimates[0] if pooled and estimates and self._noise is estimates[-1] else self._noise
        self.seeds = min((sample.size for sample in (treated, control) if sample.noise), default=1)
        self.examples = n
        self._half = math.sqrt(self._z**2 * self._example_variance + max(self._seed_part(self._noise), 0))
        low, high = max(centre - self._half, -1), min(centre + self._half, 1)
        self.difference = Difference(100 * mean, 100 * low, 100 * high, min(a, b))

    def plans(self) -> list[Plan]:
        """More seeds alone and more examples alone, where that would settle the gap seen; else more of both."""
        gap = max(abs(self.difference.mean) / 100, self._half / 3)
        growths = list(product(_GROWTH if self._noise else (1,), _GROWTH))[1:]
        enough = sorted((growth for growth in growths if self._detectable(*growth) <= gap), key=sum)
        alone = [next((growth for growth in enough if growth[fixed] == 1), None) for fixed in (1, 0)]
        return [
            Plan(100 * gap, math.ceil(round(self.seeds * seeds, 6)), _roughly(self.examples, examples))
            for seeds, examples in list(filter(None, alone)) or enough[:1] or growths[-1:]
        ]

    def _seed_part(self, noise: SeedNoise | None) -> float:
        """What seeds add to the squared margin. The examples' variance holds the residual already."""
        if noise is None:
            return 0
        return student_quantile(self._rate, noise.degrees) ** 2 * noise.variance - self._z**2 * noise.residual

    def _detectable(self, seed_growth: float, example_growth: float) -> float:
        noise = self._planned or SeedNoise(0, 0, 1)
        of_examples = max(self._example_variance - noise.residual, 0) / example_growth
        of_seeds = (max(noise.variance - noise.residual, 0) + noise.residual / example_growth) / seed_growth
        degrees = noise.degrees * (self.seeds * seed_growth - 1) / max(self.seeds - 1, 1)
        margin = math.sqrt(self._z**2 * of_examples + student_quantile(self._rate, degrees) ** 2 * of_seeds)
        return margin + _POWER_Z * math.sqrt(of_examples + of_seeds)


def _estimates(treated: Sample, control: Sample, overlap: int, pooled: SeedNoise | None) -> list[SeedNoise]:
    """The seed noise of the difference: from each row by itself, from seeds in pairs, and from the whole table."""
    sides = [(sample.noise, sample.size) for sample in (treated, control) if sample.noise]
    if not sides:
        return []
    variance, residual = sum(own.variance / size for own, size in sides), sum(own.residual / s for own, s in sides)
    welch = sum((own.variance / size) ** 2 / own.degrees for own, size in sides)
    estimates = [SeedNoise(variance, residual, variance**2 / welch)]
    if treated.seeds == control.seeds and None not in treated.seeds:
        counts = [ours - theirs for ours, theirs in zip(treated.counts, control.counts, strict=True)]
        discordant = sum((ours ^ theirs).bit_count() for ours, theirs in zip(treated.bits, control.bits, strict=True))
        paired = _seed_noise(counts, discordant, treated.squares + control.squares - 2 * overlap, treated.examples)
        estimates.append(SeedNoise(paired.variance / treated.size, paired.residual / treated.size, paired.degrees))
    if pooled:
        at_least_own = sum(max(_OWN_WEIGHT * own.variance, pooled.variance) / size for own, size in sides)
        estimates.append(SeedNoise(at_least_own, residual, pooled.degrees))
    return estimates


def _seed_noise(counts: Sequence[int], squares: int, example_squares: int, n: int) -> SeedNoise:
    """For one seed, from a seeds × examples table: its sums by seed, its squares, and its squared sums by example."""
    seeds = len(counts)
    between = seeds * sum(count * count for count in counts) - sum(counts) ** 2
    residual = seeds * n * squares - n * example_squares - between
    scale = seeds * (seeds - 1) * n * n
    rounding = 1 / (6 * n * n)  # counts are whole, so seeds can tie by chance
    return SeedNoise(between / scale + rounding, residual / (scale * max(n - 1, 1)), seeds - 1)


def _roughly(count: int, growth: float) -> int:
    return count if growth == 1 else round(float(f"{math.ceil(count * growth):.2g}"))


def student_quantile(rate: float, degrees: float) -> float:
    """The t that |T| exceeds at this rate. Between whole degrees, its logarithm is near linear in their inverse."""
    degrees = min(max(degrees, 1), _MOST_DEGREES)
    whole = math.floor(degrees)
    below, above = _student_quantile(rate, whole), _student_quantile(rate, whole + 1)
    return below * math.pow(above / below, (degrees - whole) * (whole + 1) / degrees)


@cache
def _student_quantile(rate: float, degrees: int) -> float:
    """By bisection on Abramowitz and Stegun's 26.7.3 and 26.7.4. SciPy's import alone outlasts `bench compare`."""
    low, high, odd = 0.0, math.pi / 2, degrees % 2
    for _ in range(50):
        angle = (low + high) / 2
        term, series = math.cos(angle) if odd else 1.0, 0.0
        for power in range(odd, degrees - 1, 2):
            series += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        within = (angle + math.sin(angle) * series) * 2 / math.pi if odd else math.sin(angle) * series
        low, high = (angle, high) if within < 1 - rate else (low, angle)
    return round(math.sqrt(degrees) * math.tan(high), 3)
