"""Turning one question into many pairs: an ablation, and the same pairs on several data sets and networks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.plugins.naming import parameter_value, plugin_in
from bench.records.paths import file_name
from bench.row_words import part_named, row_words
from bench.sweep.ranges import combinations
from bench.sweep.spec import REPEATED, Point, Spec
from bench.training.lists import items_of


def ablated(name: str, full: Point, parts: Sequence[str]) -> dict[str, tuple[str, Point]]:
    """For each part, return the name and the settings of the side that lacks it.

    A part is words that replace the full method's, such as `msgd` or `augment=none`. A setting's name alone
    sets it to 0.
    """
    sides = {}
    for part in parts:
        words = " ".join(map(_switched_off, part.split()))
        changed = row_words(words).settings(amending=full)
        is_off = all(parameter_value(str(value)) in (0, None, "none") for value in changed.values())
        lacking = " and ".join(word.partition("=")[0] for word in words.split())
        sides[part] = (f"{name} without {lacking}" if is_off else f"{name} with {words}", _replaced(full, changed))
    return sides


def _switched_off(word: str) -> str:
    return word if "=" in word or ":" in word or part_named(word) else f"{word}=0"


def _replaced(full: Point, changed: Point) -> Point:
    """A plug-in that is replaced takes its parameters with it."""
    return {name: value for name, value in full.items() if name.partition(".")[0] not in changed} | changed


def listed_conditions(train: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the data sets and the networks, where `train` lists several. A file's own name may have a comma in it."""
    given = {name: train[name] for name in REPEATED if isinstance(train.get(name), str | list | tuple)}
    lists = {name: items_of(value) for name, value in given.items() if _may_be_a_list(value)}
    return {name: values for name, values in lists.items() if len(values) > 1}


def _may_be_a_list(value: Any) -> bool:
    if isinstance(value, str):
        return not Path(value).expanduser().exists()
    return all(isinstance(item, str | Path) for item in value)  # Arrays in memory are one data set.


def repeated_on_each(spec: Spec) -> Spec:
    """Give each data set and network of the spec's grid its own copy of the sides and of the planned pairs."""
    axes = {name: values for name, values in spec.grids[0].items() if name in REPEATED}
    varied = {name: values for name, values in axes.items() if len(values) > 1}
    spec = replace(spec, train=spec.train | {name: values[0] for name, values in axes.items() if name not in varied})
    if not varied:
        return spec
    for name, words in spec.sides.items():
        if fixed := [setting for setting in varied if setting in words]:
            raise UsageError(f"The side {name!r} has its own {fixed[0]}, so the question cannot be asked on several.")

    repeated = replace(spec, sides={}, planned=[], names={}, asked={}, conditions={})
    for condition in combinations(varied):
        keys = {name: " ".join([name, *(f"{key}={value}" for key, value in condition.items())]) for name in spec.sides}
        repeated.planned.extend((keys[row], keys[control]) for row, control in spec.planned)
        for name, key in keys.items():
            repeated.sides[key] = spec.sides[name] | condition
            repeated.names[key] = spec.names.get(name, name)  # A board adds the network where rows share a name.
            repeated.asked[key], repeated.conditions[key] = name, condition
    return repeated


def condition_label(condition: Point) -> str:
    """Name a data set and a network, as in "cifar10 with small-cnn"."""
    return " with ".join(map(_short, condition.values()))


def _short(value: Any) -> str:
    return plugin.label if (plugin := plugin_in(value)) else file_name(str(value))
