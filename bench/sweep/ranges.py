"""What a side tunes, and over what values: what the user asked for, and what matters by default."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.errors import UsageError
from bench.methods import outer_named
from bench.plugins.calling import Bound
from bench.plugins.naming import fraction
from bench.sweep.spelling import recipe_key, spelling
from bench.training.parameters import tunable
from bench.training.settings import PLUGINS, TrainSettings
from bench.tuner.space import DECAY, RATE, Point, Range, Space, Values
from bench.tuner.tuning import Proposal, opening_trials

Asked = dict[str, Values]  # By setting, the list of values or the range that a user gave.
SettingsAt = Callable[[Point], TrainSettings]  # Gives a side's settings with some of them replaced.

# The total decay is rate × decay × updates, over 1 − momentum where the decay goes through the momentum. Its best value
# changes far less between recipes than the decay's does: it is 3 to 10 in short runs, and 38 in the usual long one.
_LEAST_TOTAL_DECAY, _LIKELY_TOTAL_DECAY, _MOST_TOTAL_DECAY = 0.5, 6, 40
_FEWEST_UPDATES = 100  # In a shorter run, such a total would wipe the weights out in a few steps.
_DECAY_REACH = 30  # Where the total means nothing, the range reaches this factor to either side of the default.
_RANGE = re.compile(r"\s*([-+\d.eE/]+)\s*:\s*([-+\d.eE/]+)\s*")


def range_in(name: str, text: Any) -> Range | None:
    """Read LOW:HIGH. Any other value is no range."""
    if not (ends := isinstance(text, str) and _RANGE.fullmatch(text)):
        return None
    try:
        low, high = fraction(ends[1]), fraction(ends[2])
    except (ValueError, ZeroDivisionError):
        low = high = math.nan
    if not low < high:
        raise UsageError(f"The range {text} of {name} needs two numbers, the lower one first, as in 0.01:1.")
    return Range(low, high, log=low > 0 and high >= 4 * low)


def combinations(axes: Mapping[str, list[Any]]) -> Iterator[Point]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def corners(asked: Asked) -> dict[str, list[Any]]:
    """Replace each range by its two ends, which are enough to find out whether a setting takes it."""
    return {name: [v.low, v.high] if isinstance(v, Range) else list(v) for name, v in asked.items()}


@dataclass(frozen=True)
class Plan:
    """What one side searches. Its points hold values as a run stores them, which `typed` turns back into settings."""

    space: Space
    opening: list[Proposal]
    fixed: Point  # The settings that would have been tuned, had the user not set them.
    as_typed: dict[str, list[tuple[Any, Any]]]  # For each listed value: its stored form, and the text that gives it.

    def typed(self, point: Point) -> Point:
        """A default that was not listed is left out, since its stored form may have lost a folder."""
        settings = {}
        for name, value in point.items():
            listed = [text for stored, text in self.as_typed.get(name, []) if stored == value]
            if listed or isinstance(value, int | float):
                settings[name] = listed[0] if listed else value
        return settings


NOTHING_TO_TUNE = Plan(Space({}), [], {}, {})


def every_combination(settings_at: SettingsAt, asked: Asked) -> Plan:
    """Plan to try each combination of the listed values that gives another recipe, and nothing else."""
    values, as_typed = _read_by_the_side(settings_at, asked)
    by_recipe: dict[str, Point] = {}
    for pairs in combinations(as_typed):
        settings = settings_at({name: text for name, (_, text) in pairs.items()})
        by_recipe.setdefault(recipe_key(settings), {name: stored for name, (stored, _) in pairs.items()})
    return Plan(Space(values), [(point, "listed") for point in by_recipe.values()], {}, as_typed)


def usual_search(settings_at: SettingsAt, asked: Asked, given: Point, examples: int) -> Plan:
    """Plan to tune what is `asked`, and the rate, the decay and the side's own parameters unless they are `given`."""
    settings = settings_at({})
    stored, parameters = spelling(settings), tunable(settings)
    usual = {} if settings.trainer else _rate_and_decay(settings, examples)
    for name, known in parameters.items():
        usual[name] = Range(known.low, known.high, known.log, known.whole, known.grows)
    # A plug-in's keyword is among the stored settings only if the user set it.
    fixed = {name: stored[name] for name in usual if name in stored and (name in given or "." in name)}
    fixed = {name: value for name, value in fixed.items() if name not in asked}
    asked_values, as_typed = _read_by_the_side(settings_at, asked)
    values = {name: bounds for name, bounds in usual.items() if name not in fixed} | asked_values
    if not values:
        return NOTHING_TO_TUNE

    space = Space(values, settings.lr)
    defaults = {name: known.default for name, known in parameters.items()} | stored
    default = {name: defaults.get(name) for name in values}
    middle = space.point(space.at(np.full((1, len(values)), 0.5)), 0)
    guess = middle | {name: default[name] for name in parameters if name in values and name not in asked}
    if RATE in values and RATE not in asked:
        guess[RATE] = float(f"{_likely_rate(settings):.2g}")
    if DECAY in values and DECAY not in asked and (total := _total_per_unit(settings, examples)):
        guess[DECAY] = float(f"{_LIKELY_TOTAL_DECAY / total / float(guess.get(RATE) or settings.lr):.2g}")
    return Plan(space, opening_trials(space, default, guess), fixed, as_typed)


def updates(settings: TrainSettings, examples: int) -> float:
    """Estimate the number of weight updates in a run on a training set of this size."""
    used = min(examples, settings.train_size or examples)
    return max(settings.epochs * (used - settings.held_out(used)) / settings.batch_size, 1)


def _rate_and_decay(settings: TrainSettings, examples: int) -> dict[str, Values]:
    rate = _likely_rate(settings)
    ranges: dict[str, Values] = {RATE: Range(rate / 8, rate * 8, grows=True)}
    if total := _total_per_unit(settings, examples):
        ranges[DECAY] = Range(_LEAST_TOTAL_DECAY / total, _MOST_TOTAL_DECAY / total, grows=True, times_rate=True)
    else:
        decay = settings.weight_decay or TrainSettings.weight_decay
        ranges[DECAY] = Range(decay / _DECAY_REACH, decay * _DECAY_REACH, grows=True)
    for plugin in settings.plugins("optimizer"):
        ranges = {name: ranges[name] for name in ranges if Bound(plugin, PLUGINS["optimizer"]).takes(name)}
        ranges = {name: ranges[name] for name in ranges if name not in plugin.parameters}
    return ranges


def _likely_rate(settings: TrainSettings) -> float:
    """A usual rate is often near the highest that works. Clipping shortens SGD's step, which Adam and Muon undo."""
    is_shortened = outer_named(settings.outer).clips and settings.optimizer == "sgd"
    return settings.lr * (1.5 if is_shortened else 0.5)


def _total_per_unit(settings: TrainSettings, examples: int) -> float | None:
    """Return the total decay that a rate times a decay of 1 would give.

    It means nothing under Adam, which rescales the decay with the gradient, nor where the weights are worth keeping.
    """
    if settings.init or settings.optimizer == "adam":
        return None
    steps = max(updates(settings, examples), _FEWEST_UPDATES)
    return steps / (1 - settings.momentum) if settings.optimizer == "sgd" else steps


def _read_by_the_side(settings_at: SettingsAt, asked: Asked) -> tuple[Asked, dict[str, list[tuple[Any, Any]]]]:
    """Check the asked values, and drop each setting that the side has no use for.

    Return the values as a run stores them, and for each list also the text that gave each value.
    """
    stored_as: dict[str, dict[str, Any]] = {name: {} for name in asked}
    for point in combinations(corners(asked)):
        stored = {"preset": point.get("preset"), "config": point.get("config")} | spelling(settings_at(point))
        for name, text in point.items():
            if stored.get(name) is not None:
                stored_as[name][repr(text)] = stored[name]

    values: Asked = {}
    as_typed = {}
    for name, given in asked.items():
        if not stored_as[name]:
            continue
        if isinstance(given, Range):
            values[name] = Range(given.low, given.high, given.log, _takes_whole_numbers(settings_at, name, given))
        else:
            as_typed[name] = [(stored_as[name].get(repr(text), _switched_off(text)), text) for text in given]
            values[name] = list({repr(stored): stored for stored, _ in as_typed[name]}.values())
    return values, as_typed


def _switched_off(text: Any) -> Any:
    """A run does not store a setting that is off, as with ema = 0."""
    return 0 if str(text).strip() in ("0", "0.0") else text


def _takes_whole_numbers(settings_at: SettingsAt, name: str, given: Range) -> bool:
    if "." in name:
        known = tunable(settings_at({})).get(name)
        return bool(known and known.whole and given.low % 1 == given.high % 1 == 0)
    return isinstance(spelling(settings_at({name: given.high}))[name], int)
