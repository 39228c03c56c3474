"""What grids and contests both do before any work: find which sides some words mean, and plan each side's tuning."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bench.errors import UsageError
from bench.records.identity import defining
from bench.row_words import row_words
from bench.settings import flag
from bench.sweep.estimate import examples_of
from bench.sweep.job import DATA_SETTINGS
from bench.sweep.ranges import Asked, combinations, corners
from bench.sweep.sides import HeldOut, Side
from bench.sweep.spec import Spec
from bench.sweep.spelling import spelling
from bench.training.settings import TrainSettings, train_settings

_ASSUMED_WITHOUT_DATA = HeldOut.of(50_000, 10_000)


def asked_of(spec: Spec, side: Side) -> Asked:
    """Return the values that the user wants this side to search. In a contest, what its words fix stays fixed."""
    asked = dict(spec.search.axes)
    for words, ranges in spec.search.rows.items():
        if row_words(words).matches(side.words | defining(side.settings)):
            asked |= ranges
    free = {name: values for name, values in asked.items() if not (spec.versus and name in side.words)}
    return {side.settings.own_name_for(name): values for name, values in free.items()}


def plan_tuning(spec: Spec, sides: Sequence[Side], trials: int | None, *, download: bool) -> None:
    """Tell each side what it tunes. A budget of one trial leaves nothing to choose."""
    held_out: dict[tuple[Any, ...], HeldOut] = {}
    for side in sides if trials != 1 else []:
        if spec.search.lists_every_trial and not spec.versus:
            side.plan_combinations(asked_of(spec, side))
            continue
        data = tuple(getattr(side.settings, name) for name in DATA_SETTINGS)
        if data not in held_out:
            held_out[data] = _held_out(side, download)
        side.plan_search(asked_of(spec, side), held_out[data])


def _held_out(side: Side, download: bool) -> HeldOut:
    cell = side.untuned_stand_in()
    with suppress(*([] if download else [UsageError])):  # A dry run goes on without the data.
        examples = examples_of(cell, download=download)
        return HeldOut.of(examples.train, min(examples.test, cell.evaluation.n or examples.test))
    return _ASSUMED_WITHOUT_DATA


def refuse_unused_words(spec: Spec, sides: Sequence[Side]) -> None:
    """Refuse words that describe no side. Ignoring them would run another experiment than was asked for."""
    named = {f"[search.rows.{words}]": words for words in spec.search.rows}
    if not spec.versus:
        named |= {f"planned: {words!r}": words for pair in spec.planned for words in pair}
    named |= {f"baseline = {spec.baseline!r}": spec.baseline} if spec.baseline else {}
    named |= {f"[names]: {words!r}": words for words in spec.names}
    listed = {name: values for name, values in corners(spec.search.axes).items() if name in ("method", "outer")}
    rows = [side.words | defining(side.settings) | point for side in sides for point in combinations(listed)]
    for where, words in named.items():
        if words not in spec.names.values() and words not in spec.sides:
            row_words(words).pick(rows, where)


def having(runs: Sequence[TrainSettings], name: str, values: list[Any]) -> list[bool]:
    """Say of each run whether its setting has one of these values, and refuse a value that none has."""
    kept = [False] * len(runs)
    for value in values:
        train_settings({name: value})  # This names a typing mistake.
        found = [row_words(f'{name}="{value}"').matches(defining(run)) for run in runs]
        if not any(found):
            present = ", ".join(dict.fromkeys(spelling(run)[name] or spelling(run)["trainer"] for run in runs))
            raise UsageError(f"{flag(name)} picks among the sweep's cells, which have {present}: no {value}.")
        kept = [old or new for old, new in zip(kept, found, strict=True)]
    return kept
