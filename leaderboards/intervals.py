"""Means and 95% intervals, in closed form from integer counts, so that every machine gets the same digits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

Z = 1.96


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float | None  # over seeds; unknown with one


@dataclass(frozen=True)
class Score(Spread):
    """An accuracy in percent. The interval covers the choice of test examples, for these very models."""

    low: float
    high: float
    seeds: int
    examples: int


@dataclass(frozen=True)
class Difference:
    """A paired difference in points. The interval covers the test sample and, from two seeds on, the seeds."""

    mean: float
    low: float
    high: float
    seeds: int

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "not distinguishable"


def spread(values: Sequence[float | None]) -> Spread | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    if not known:
        return None
    mean = fmean(known)
    squares = math.fsum((value - mean) * (value - mean) for value in known)
    return Spread(mean, math.sqrt(squares / (len(known) - 1)) if len(known) > 1 else None)


def score(outcomes: Sequence[str]) -> Score:
    """The mean accuracy of one outcome string per seed, with Wilson's interval.

    The seeds share their examples, so more seeds do not make the test sample larger.
    """
    seeds, n = len(outcomes), len(outcomes[0])
    counts = [count_ones(kept) for kept in outcomes]
    share = sum(counts) / (seeds * n)
    centre = (n * share + Z * Z / 2) / (n + Z * Z)
    half = Z * math.sqrt(n * share * (1 - share) + Z * Z / 4) / (n + Z * Z)
    squares = seeds * sum(count * count for count in counts) - sum(counts) ** 2
    sd = 100 * math.sqrt(squares / (seeds * (seeds - 1))) / n if seeds > 1 else None
    return Score(100 * share, sd, 100 * max(centre - half, 0), 100 * min(centre + half, 1), seeds, n)


def difference(treated: Sequence[str], control: Sequence[str]) -> Difference:
    """treated − control, paired by seed and by example, with both as crossed random effects."""
    gaps = as_matrix(treated) - as_matrix(control)
    seeds, n = gaps.shape
    total = int(gaps.sum())
    example_squares = int(np.square(gaps.sum(axis=0)).sum())

    # One made-up example each way (Bonett and Price) keeps the interval honest when few examples disagree.
    centre = total / seeds / (n + 2)
    example_variance = ((example_squares / seeds**2 + 2) / (n + 2) - centre * centre) / (n + 2)
    squared_half = Z * Z * example_variance
    if seeds > 1:
        between_seeds = seeds * int(np.square(gaps.sum(axis=1)).sum()) - total**2
        residual = seeds * n * int(np.square(gaps).sum()) - n * example_squares - between_seeds
        seed_variance = between_seeds / ((seeds * n) ** 2 * (seeds - 1))
        shared_variance = residual / ((seeds * n) ** 2 * (seeds - 1) * max(n - 1, 1))  # counted in both of the others
        t = student_quantile(seeds - 1)
        squared_half += max(t * t * seed_variance - Z * Z * shared_variance, 0)
    half = math.sqrt(squared_half)
    return Difference(100 * total / (seeds * n), 100 * max(centre - half, -1), 100 * min(centre + half, 1), seeds)


def student_quantile(degrees: int) -> float:
    """Student's 97.5% point, to the three decimals on which all versions of SciPy agree."""
    from scipy.special import stdtrit  # slow to import, and the evaluator imports this package

    return round(float(stdtrit(degrees, 0.975)), 3)


def count_ones(kept: str) -> int:
    return int(np.count_nonzero(np.frombuffer(kept.encode(), dtype=np.uint8) == ord("1")))  # str.count is 10× slower


def as_matrix(outcomes: Sequence[str]) -> NDArray[np.int64]:
    digits = np.frombuffer("".join(outcomes).encode(), dtype=np.uint8)
    return digits.reshape(len(outcomes), -1).astype(np.int64) - ord("0")
