"""The learning rate as a share of its peak, by the share of the run's updates already made."""

import math
from collections.abc import Callable

_PEAK_AT = 0.4

SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda done, total: 1.0,
    "step": lambda done, total: 1 / 10 ** ((2 * done >= total) + (4 * done >= 3 * total)),
    "cosine": lambda done, total: (1 + math.cos(math.pi * done / total)) / 2,
    # Taken at the middle of the update, so that the first and last are not wasted at rate zero.
    "one-cycle": lambda done, total: min((done + 0.5) / total / _PEAK_AT, (1 - (done + 0.5) / total) / (1 - _PEAK_AT)),
}
