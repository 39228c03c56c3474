"""Balanced accuracy: the mean over classes, in which a rare class counts as much as a common one.

`labels` are as a result stores them, such as "3 8 8 0". Only the classes that occur among them count.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import compress
from statistics import fmean, stdev

from bench.records.intervals import Score, wilson

_FEWEST_TO_SHOW_DOMINANCE = 20  # examples
_DOMINANT_SHARE = 1 / 3
_DOMINANT_RATIO = 1.5


def mean_over_classes(correct: Sequence[Hashable], labels: Sequence[Hashable]) -> float:
    """Return the balanced accuracy in percent, given the labels of the correct examples and those of all."""
    right = Counter(correct)
    return fmean(100 * right[label] / size for label, size in Counter(labels).items())


def balanced_score(outcomes: Sequence[str], labels: str) -> Score:
    """Return the balanced accuracy of one outcome string per seed, with a 95% interval.

    The interval is Wilson's, for the number of equally weighted examples that would be as informative. With classes of
    one size that is the real number, so the score equals the plain one.
    """
    classes = labels.split()[: len(outcomes[0])]
    sizes = Counter(classes)
    correct = [list(compress(classes, map(int, kept))) for kept in outcomes]
    by_seed = [mean_over_classes(right, classes) for right in correct]
    right_in_all_seeds = Counter(label for right in correct for label in right)
    shares = {label: right_in_all_seeds[label] / (len(outcomes) * size) for label, size in sizes.items()}
    mean = fmean(shares.values())

    # Unequal weights cost examples (Kish 1965). They cost more if the rare classes are also the uncertain ones.
    effective = len(sizes) ** 2 / math.fsum(1 / size for size in sizes.values())
    variance = math.fsum(share * (1 - share) / sizes[label] for label, share in shares.items()) / len(sizes) ** 2
    if variance:
        effective = min(effective, mean * (1 - mean) / variance)
    low, high = wilson(mean, effective)
    return Score(100 * mean, stdev(by_seed) if len(by_seed) > 1 else None, low, high, len(outcomes), len(classes))


def example_weights(labels: str, examples: int | None = None) -> list[float]:
    """Weigh the first `examples` so that the plain mean of weighted outcomes is the mean over classes."""
    classes = labels.split()[:examples]
    sizes = Counter(classes)
    return [len(classes) / (len(sizes) * sizes[label]) for label in classes]


def one_class_dominates(labels: str) -> bool:
    """Say whether one class has a third of the examples or more, and half as many again as the others on average."""
    sizes = Counter(labels.split())
    if len(sizes) < 2 or sizes.total() < _FEWEST_TO_SHOW_DOMINANCE:
        return False
    largest = max(sizes.values())
    others = (sizes.total() - largest) / (len(sizes) - 1)
    return largest >= _DOMINANT_SHARE * sizes.total() and largest >= _DOMINANT_RATIO * others
