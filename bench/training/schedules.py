"""How the learning rate changes over a run."""

import math
from numbers import Real

from torch import Tensor

from bench.errors import UsageError
from bench.methods import FT_RATIO
from bench.plugins.calling import Bound
from bench.training.plugins import no_context
from bench.training.settings import TrainSettings

_PEAK_OF_ONE_CYCLE = 0.4
_DROPS_OF_STEP = (0.5, 0.75)


def rate_share(settings: TrainSettings, plugin: Bound | None, done: int, total: int) -> float:
    """Return the share of the full rate for the next update, when `done` of `total` updates are made."""
    share = _users_share(plugin, done / total) if plugin else _built_in_share(settings, done, total)
    return share * warmed_up(settings.warmup, done, total)


def warmed_up(warmup: float | None, done: int, total: int) -> float:
    """Return a share that rises in a straight line to one, over the share `warmup` of the updates."""
    return min(1, (done + 1) / (warmup * total)) if warmup else 1


def _users_share(schedule: Bound, progress: float) -> float:
    share = schedule(progress, context=no_context(schedule))
    if not isinstance(share, Real | Tensor) or not 0 <= float(share) < math.inf:
        raise UsageError(f"{schedule.where} must return a number, at least 0. At {progress:g} it gave {share!r}.")
    return float(share)


def _built_in_share(settings: TrainSettings, done: int, total: int) -> float:
    progress = done / total
    # The straight schedules are read in the middle of an update, so that none is wasted at a rate of zero.
    middle = (done + 0.5) / total
    match settings.schedule:
        case "step":
            drops = sum(progress >= drop for drop in _DROPS_OF_STEP)
            return 1 / math.pow(10, drops)
        case "cosine":
            return _cosine(progress)
        case "delayed-cosine":
            held = settings.value_of(FT_RATIO)
            if not held:
                return _cosine(progress)
            return 1.0 if done < held * total else 0.1 * _cosine((progress - held) / (1 - held))
        case "one-cycle":
            return min(middle / _PEAK_OF_ONE_CYCLE, (1 - middle) / (1 - _PEAK_OF_ONE_CYCLE))
        case "linear":
            return 1 - middle
    return 1.0


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
