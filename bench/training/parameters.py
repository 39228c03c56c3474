"""Which of a run's own parameters are worth tuning, and over what range. Nothing here imports torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard

from bench.errors import UsageError
from bench.methods import parameters_of
from bench.plugins.calling import Bound
from bench.plugins.naming import Plugin
from bench.plugins.user_code import load_callable
from bench.training.settings import PLUGINS, TrainSettings
from bench.wording import did_you_mean

# A range is searched on a logarithmic scale if its ends are more than this factor apart.
_WIDEST_LINEAR_RANGE = 11
# A plug-in's range reaches this factor to either side of its default, unless the plug-in states one.
_REACH, _REACH_OF_WHOLE_NUMBERS = 10, 4
# Keywords that describe the problem. Another value would be a mistake, not another recipe.
_NEVER_TUNED = ("seed", "dim", "axis", "classes", "num_classes", "n_classes")
# In a user's own loop these say how long to train. A tuner would only find that longer is better.
_LENGTHS = ("epochs", "num_epochs", "n_epochs", "max_epochs")
# A loop's rate and decay get ranges as wide as the built-in loop's, which grow if the best value is at an end.
_REACH_OF_RATES = {"lr": 8, "learning_rate": 8, "weight_decay": 30, "wd": 30}
_USUAL_DECAY = 5e-4
# A default this small only keeps a division or a logarithm finite.
_LARGEST_GUARD = 1e-7


@dataclass(frozen=True)
class Tunable:
    """A parameter's published default, and a range that holds it."""

    default: float
    low: float
    high: float
    log: bool  # If true, it is searched on a logarithmic scale.
    whole: bool  # If true, it takes only whole numbers.
    grows: bool = False  # If true, a search may go beyond its ends.


def tunable(settings: TrainSettings) -> dict[str, Tunable]:
    """Return the parameters of this run's method, outer optimiser and plug-ins, by the names that a user types.

    The values in `settings` do not matter: the caller knows which of them a user has fixed. The learning rate and the
    weight decay of the built-in loop are left out, since they belong to every recipe.
    """
    found = {}
    for name, parameter in parameters_of(vars(settings)).items():
        if parameter.worth_tuning and parameter.default is not None:
            found[name] = _over_range(parameter.default, *parameter.worth_tuning)
    for setting in PLUGINS:
        for plugin in settings.plugins(setting):
            found |= {f"{setting}.{keyword}": entry for keyword, entry in _tunable_keywords(plugin, setting)}
    return found


def _tunable_keywords(plugin: Plugin, setting: str) -> Iterator[tuple[str, Tunable]]:
    bound = Bound(plugin, PLUGINS[setting])
    stated = _stated_ranges(plugin, bound)
    for name, keyword in bound.keywords.items():
        default = keyword.default
        if not _is_number(default) or (setting == "optimizer" and name in ("lr", "weight_decay")):
            continue
        if keyword.annotation in (float, "float"):
            default = float(default)
        if setting == "trainer" and name not in stated:
            if name in _LENGTHS:
                continue
            if name in _REACH_OF_RATES:
                middle, reach = default or _USUAL_DECAY, _REACH_OF_RATES[name]
                yield name, Tunable(default, middle / reach, middle * reach, log=True, whole=False, grows=True)
                continue
        ends = stated[name] if name in stated else _usual_range(name, default)
        if ends:
            yield name, _over_range(default, *ends)


def _stated_ranges(plugin: Plugin, bound: Bound) -> Mapping[str, Any]:
    """Read `function.ranges`, which gives a keyword's lowest and highest value, or None to leave it alone."""
    function = plugin.function or load_callable(plugin.target)
    ranges = getattr(function.func if isinstance(function, partial) else function, "ranges", {})
    example = f'{plugin.name}.ranges = {{"share": (0.1, 0.9), "depth": None}}'
    if not isinstance(ranges, Mapping):
        raise UsageError(f"The ranges of {bound.where} must be a dict, as in {example}.")
    for name, ends in ranges.items():
        if name not in bound.keywords:
            hint = did_you_mean(str(name), bound.keywords)
            raise UsageError(f"{bound.where} has a range for {name!r}, but no such parameter.{hint}")
        if ends is None:
            continue
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2 and all(map(_is_number, ends))
        if not is_pair or ends[0] >= ends[1]:
            raise UsageError(f"The range of {name} in {bound.where} must be (low, high) or None, as in {example}.")
        if not _is_number(bound.keywords[name].default):
            raise UsageError(f"{bound.where} has a range for {name}, so give {name} a number as its default.")
    return ranges


def _usual_range(name: str, default: float) -> tuple[float, float] | None:
    """Choose a range that keeps the default's sign, and that keeps a share below one."""
    if name in _NEVER_TUNED or 0 < abs(default) <= _LARGEST_GUARD:
        return None
    if default < 0:
        mirrored = _usual_range(name, -default)
        return mirrored and (-mirrored[1], -mirrored[0])
    if isinstance(default, int):
        if default == 0:
            return 0, _REACH_OF_WHOLE_NUMBERS
        return max(1, default // _REACH_OF_WHOLE_NUMBERS), default * _REACH_OF_WHOLE_NUMBERS
    if default == 0:
        return 0.0, 0.5
    if default >= 1:
        return default / _REACH, default * _REACH
    odds = default / (1 - default)
    return odds / (odds + _REACH), odds / (odds + 1 / _REACH)


def _over_range(default: float, low: float, high: float) -> Tunable:
    low, high = min(low, default), max(high, default)
    is_whole = all(isinstance(value, int) for value in (default, low, high))
    return Tunable(default, low, high, log=low > 0 and high / low > _WIDEST_LINEAR_RANGE, whole=is_whole)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
