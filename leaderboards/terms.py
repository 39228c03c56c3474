"""The terms on which two recipes met: what else differed between them, what was tuned, and what each cost."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from bench.leaderboards.checkpoints import Settings
from bench.leaderboards.labels import SHAPES_DATA, THREAT, is_known, is_unattacked, unpublished_values
from bench.leaderboards.rows import Row
from bench.leaderboards.text import assignments, joined, setting
from bench.methods import all_parameters
from bench.plugins.naming import plugin_in
from bench.row_words import PARTS

# Any change to a loss or an optimiser moves the best values of these, so a comparison is fair only if both are tuned.
_ALWAYS_WORTH_TUNING = {"lr": "the learning rate", "weight_decay": "the weight decay"}
# More of these usually helps any method, so they are unequal terms even when nothing else differs.
_RESOURCES = {"epochs", "train_size", "extra_data", "arch", "init", "data_sha256"}
_ALGORITHM = {"trainer", "method", "inner", "outer", *all_parameters()}
_PART_OF = {"step": "eps", "extra_ratio": "extra_data", "network": "arch", "mix_alpha": "augment"}
_SIMILAR_COSTS = 1.25  # Costs whose ratio is below this are not remarked on.


def confounders(row: Row, control: Row) -> list[str]:
    """If the recipes differ in more than one thing, list the settings that differ beside the algorithm."""
    algorithms_differ, settings = _differences(row, control)
    things = {_PART_OF.get(key, key) for key in settings}
    return sorted(things) if len(things) + algorithms_differ > 1 else []


def remarks_on_terms(row: Row, control: Row, *, with_settings: bool = True) -> Iterator[str]:
    """Yield the clauses without which a verdict on these two recipes would mislead."""
    if not (row.runs and control.runs):
        return
    if unequal := unequal_terms(row, control):
        yield f"the terms are unequal: {', '.join(unequal)}"
    if row.passes and control.passes and not 1 / _SIMILAR_COSTS < row.passes / control.passes < _SIMILAR_COSTS:
        dearer, cheaper = (row, control) if row.passes > control.passes else (control, row)
        ratio = max(row.passes, control.passes) / min(row.passes, control.passes)
        yield f"{dearer.name} takes {ratio:.1f} times the training passes of {cheaper.name}"
    for side in (row, control):
        if _has_own_loop(side) and not side.passes:
            yield f"the training passes of {side.name} could not be counted"
    if with_settings:
        yield from _remarks_on_settings(row, control)
    for phrases, whom in _by_side(row, control, [_untuned(row), _untuned(control)], "either side"):
        yield f"{joined(phrases)} {_was(phrases)} not tuned for {whom}"


def _remarks_on_settings(row: Row, control: Row) -> Iterator[str]:
    for side in (row, control):
        if chosen := _tuned_parameters(side):
            yield f"tuning gave {side.name} {joined(chosen)}"
    fixed = [assignments(fixed_settings(side)) for side in (row, control)]
    for phrases, whom in _by_side(row, control, fixed, "both sides"):
        yield f"{joined(phrases)} {_was(phrases)} fixed for {whom}"


def fixed_settings(row: Row) -> Settings:
    """Return the values that the user chose: what tuning had to leave alone, and a method's unpublished values."""
    settings = unpublished_values(row.settings)
    for part in (*PARTS, "trainer"):
        if plugin := plugin_in(row.settings.get(part)):
            settings |= {f"{part}.{name}": value for name, value in plugin.parameters.items()}
    untuned = {key: value for key, value in settings.items() if key not in row.tuned}
    return untuned | (row.search.fixed if row.search else {})


def tuning_summary(row: Row) -> dict[str, Any]:
    """Describe a side's tuning for a comparison's JSON. A side that was not tuned has no trials."""
    search = row.search
    return {
        "chosen": row.tuned,
        "fixed": fixed_settings(row),
        "trials": [asdict(trial) for trial in search.history] if search else [],
        "budget": search.trials if search else 0,
        "ranges": {key: list(ends) for key, ends in search.ranges.items()} if search else {},
        "headroom": search.headroom if search else None,
    }


def _differences(row: Row, control: Row) -> tuple[bool, set[str]]:
    """Return whether the algorithms differ, and the other settings that differ for a reason of their own."""
    keys = {key for key in row.differing(control) if is_known(key, row.settings) and is_known(key, control.settings)}
    if _has_own_loop(row, control):
        keys -= {"step", "steps"}
    if is_unattacked(row.settings) or is_unattacked(control.settings):
        if "eps" in keys:
            keys.add("method")  # Training without an adversary is another algorithm.
        keys -= THREAT
    if "inner" in keys:
        keys -= {"step", "steps"}
    if "optimizer" in keys:
        keys -= {"lr", "momentum"}  # They mean something else to each optimiser.
    if "norm" in keys:
        keys -= {"eps", "shift", "step"}
    if keys.intersection(SHAPES_DATA):
        keys.discard("data_sha256")
    return not keys.isdisjoint(_ALGORITHM), keys - _ALGORITHM


def unequal_terms(row: Row, control: Row) -> list[str]:
    """List what differs between two recipes beside the thing that is compared, as in "epochs=12 against 4"."""
    _, keys = _differences(row, control)
    if not confounders(row, control) and keys.isdisjoint(_RESOURCES):
        keys = set()  # The one difference is the question itself.
    phrases = [_contrasted(key, row, control) for key in sorted(keys) if _PART_OF.get(key) not in keys]
    sizes = [side.checkpoints[0].model.parameters for side in (row, control)]
    if _has_own_loop(row, control) and sizes[0] != sizes[1]:
        phrases.append(f"{sizes[0]:,} parameters against {sizes[1]:,}")
    if row.search and control.search and row.search.trials != control.search.trials:
        phrases.append(f"{row.search.trials} trials against {control.search.trials}")
    return phrases


def _has_own_loop(*sides: Row) -> bool:
    return any("trainer" in side.settings for side in sides)


def _contrasted(key: str, row: Row, control: Row) -> str:
    if key == "data_sha256":
        return "other training data"
    first, second = (setting(key, side.settings.get(key)) for side in (row, control))
    if first == second:  # The difference is in a file that the setting names.
        return f"another version of {key}"
    return f"{key}={first} against {second}"


def _tuned_parameters(row: Row) -> list[str]:
    """List the tuned values that make it another method than its name suggests. The rate and the decay do not."""
    unpublished = unpublished_values(row.settings)
    return [
        f"{key}={' or '.join(setting(key, value) for value in values)}"
        for key, values in row.tuned_values.items()
        if key in unpublished
        or ("." in key and key.partition(".")[2] not in _ALWAYS_WORTH_TUNING)
        or (key in all_parameters() and len(values) > 1)
    ]


def _untuned(row: Row) -> list[str]:
    dealt_with = row.tuned.keys() | fixed_settings(row).keys()
    return [name for key, name in _ALWAYS_WORTH_TUNING.items() if key in row.settings and key not in dealt_with]


def _by_side(row: Row, control: Row, phrases: list[list[str]], both: str) -> list[tuple[list[str], str]]:
    """Sort each side's phrases into those that hold for both sides, and those that hold for one."""
    of_row, of_control = phrases
    shared = [phrase for phrase in of_row if phrase in of_control]
    groups = [
        ([phrase for phrase in of_row if phrase not in shared], row.name),
        ([phrase for phrase in of_control if phrase not in shared], control.name),
        (shared, both),
    ]
    return [(group, whom) for group, whom in groups if group]


def _was(phrases: list[str]) -> str:
    return "was" if len(phrases) == 1 else "were"
