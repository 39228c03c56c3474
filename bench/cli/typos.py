"""Refusing a mistyped value at once, before the command spends seconds on importing torch.

Each value is checked alone. The commands check them again, and together, since Python's callers do not come this way.
"""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from bench.cli.flags import SettingFlag
from bench.data.headers import dataset_name, existing_data
from bench.errors import UsageError
from bench.evaluation.asked_threats import asked_threats
from bench.models.names import check_architecture
from bench.plugins.naming import plugin_in
from bench.row_words import row_words
from bench.settings import field_name, parse_settings
from bench.speed import KEYS
from bench.sweep.ranges import range_in
from bench.sweep.spec import FILTERS, read_spec, whole_number
from bench.training.lists import items_of
from bench.training.presets import preset_settings
from bench.training.settings import TrainSettings, layered
from bench.wording import guess_or_choices


def refuse_typos(parser: ArgumentParser, args: Namespace) -> None:
    """Check the values that `parser`, which is one command's, has put into `args`."""
    for action in parser._actions:
        value = getattr(args, action.dest, None)
        if value is None:
            continue
        if isinstance(action, SettingFlag):
            _check_setting(action.kind, action.dest, value)
            for item in value if action.repeatable else [value]:
                _check_plugin_file(item)
        if check := _FLAG_CHECKS.get(action.dest):
            check(value)
    if check := _COMMAND_CHECKS.get(args.command):
        check(args)


def _check_setting(kind: Any, name: str, value: Any) -> None:
    # Training under several norms takes a radius for each.
    for item in items_of(value) if name == "eps" else [value]:
        parse_settings(kind, {name: item})


def _check_plugin_file(value: Any) -> None:
    plugin = plugin_in(value)
    # A comma may part a list, as in --augment flip,mine.py:blend.
    if plugin and plugin.is_file and "," not in plugin.location and not Path(plugin.location).expanduser().is_file():
        raise UsageError(f"Cannot import {plugin.target}: there is no file {Path(plugin.location).absolute()}.")


def _check_data(value: str) -> None:
    names_several = "," in value and not Path(value).expanduser().exists()  # `bench versus` takes several.
    for source in items_of(value) if names_several else [value]:
        if not dataset_name(source):
            existing_data(source)


def _check_architectures(value: str) -> None:
    if ":" not in value:  # Otherwise a comma may belong to the name of the user's file.
        for name in items_of(value):
            check_architecture(name)


def _check_device(name: str) -> None:
    if not re.fullmatch(r"(cpu|cuda|mps)(:\d*)?", name.lower()):
        raise UsageError(f"There is no device {name!r}. Choose from cpu, cuda, cuda:N, mps.")


def _check_versus(args: Namespace) -> None:
    """Check the values in each side's words and in `--tune`. A plug-in's parameters must wait for its import."""
    settings = [pair for side in [args.baseline, *args.others] for pair in row_words(side).settings().items()]
    for word in args.tune or []:
        name, _, values = word.partition("=")
        if not range_in(name, values):
            settings += [(field_name(name), value) for value in items_of(values)]
    known = {field.name for field in fields(TrainSettings)}
    for name, value in settings:
        _check_plugin_file(value)
        if name in known:
            _check_setting(TrainSettings, name, value)
        if name in _FLAG_CHECKS:
            _FLAG_CHECKS[name](value)


def _check_eval(args: Namespace) -> None:
    asked_threats(args.norm, args.eps)
    match args.checkpoint:  # Among several models, one that is missing does not stop the others.
        case [source] if ":" not in source and not Path(source).expanduser().exists():
            raise UsageError(f"Cannot read {source}: No such file or directory.")


def _check_sweep(args: Namespace) -> None:
    read_spec(args.sweep)
    for name in FILTERS:
        for value in items_of(getattr(args, name) or []):
            _check_setting(TrainSettings, name, value)
    for seed in items_of(args.seeds or []):
        _check_setting(TrainSettings, "seed", seed)
    if args.trials is not None:
        whole_number("--trials", args.trials, 1)


def _check_measurements(args: Namespace) -> None:
    if unknown := [key for key in args.only if key not in KEYS]:
        raise UsageError(f"There is no measurement {unknown[0]!r}. {guess_or_choices(unknown[0], KEYS)}")


# These flags mean the same in every command, and no setting's parser can tell that they are wrong.
_FLAG_CHECKS: dict[str, Callable[[Any], object]] = {
    "arch": _check_architectures,
    "config": lambda path: layered({"config": path}),
    "data": _check_data,
    "device": _check_device,
    "preset": lambda name: preset_settings(name, {"device": "cpu"}),  # Without a device, it would look for a GPU.
    "workers": lambda count: whole_number("--workers", count, 1),
}
_COMMAND_CHECKS: dict[str, Callable[[Any], object]] = {
    "eval": _check_eval,
    "speed": _check_measurements,
    "sweep": _check_sweep,
    "versus": _check_versus,
}
