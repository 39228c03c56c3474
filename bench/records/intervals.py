"""Means and 95% intervals, in closed form from integer counts, so that every machine gets the same digits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from statistics import fmean

Z = 1.96


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float | None  # The standard deviation over seeds, which is unknown with one seed.


@dataclass(frozen=True)
class Score(Spread):
    """An accuracy in percent. The interval covers the choice of test examples, for these very models."""

    low: float
    high: float
    seeds: int
    examples: int


def spread(values: Sequence[float | None]) -> Spread | None:
    """Summarise the values that are known, if there are any."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    if not known:
        return None
    mean = fmean(known)
    squares = math.fsum((value - mean) * (value - mean) for value in known)
    return Spread(mean, math.sqrt(squares / (len(known) - 1)) if len(known) > 1 else None)


def score(outcomes: Sequence[str]) -> Score:
    """Return the mean accuracy of one outcome string per seed, with Wilson's interval.

    The seeds share their examples, so more seeds do not make the test sample larger.
    """
    seeds, n = len(outcomes), len(outcomes[0])
    counts = [count_ones(kept) for kept in outcomes]
    share = sum(counts) / (seeds * n)
    squares = seeds * sum(count * count for count in counts) - sum(counts) ** 2
    sd = 100 * math.sqrt(squares / (seeds * (seeds - 1))) / n if seeds > 1 else None
    low, high = wilson(share, n)
    return Score(100 * share, sd, low, high, seeds, n)


def wilson(share: float, n: float) -> tuple[float, float]:
    """Return Wilson's 95% interval, in percent, for a share that was seen among `n` examples."""
    centre = (n * share + Z * Z / 2) / (n + Z * Z)
    half = Z * math.sqrt(n * share * (1 - share) + Z * Z / 4) / (n + Z * Z)
    low = max(centre - half, 0) if share > 0 else 0
    high = min(centre + half, 1) if share < 1 else 1
    return 100.0 * low, 100.0 * high


def count_ones(kept: str) -> int:
    return int(kept, 2).bit_count()  # This is far quicker than str.count.


def survivors(outcomes: Sequence[str]) -> str:
    """Combine outcomes. An example survives if it does in every string that is long enough to cover it."""
    length = max(map(len, outcomes))
    return f"{reduce(and_, (int(kept.ljust(length, '1'), 2) for kept in outcomes)):0{length}b}"
