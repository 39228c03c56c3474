"""Flags made from a settings class."""

import dataclasses
import inspect
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Collection
from typing import Any

from bench.cli.help import VALUE_NAMES
from bench.settings import flag, spelled, switch


class SettingFlag(Action):
    """A flag that keeps its value as typed, and knows the settings class that can check it."""

    def __init__(self, *, kind: Any, repeatable: bool, **options: Any) -> None:
        super().__init__(**options)
        self.kind, self.repeatable = kind, repeatable

    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, option: str | None = None) -> None:
        earlier = getattr(args, self.dest) or []
        setattr(args, self.dest, [*earlier, value] if self.repeatable else value)


def add_settings(parser: ArgumentParser, kind: Any, only: Collection[str] | None = None) -> None:
    """Add a flag for each setting. Every flag defaults to None, so that a config file or a preset can fill it in."""
    groups: dict[str, Any] = {"": parser}
    for field in dataclasses.fields(kind):
        about = field.metadata
        if only is not None and field.name not in only:
            continue
        title = about["group"] if only is None else ""
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        shown = f" ({spelled(field.default)})" if only is None and field.default not in (None, False, ()) else ""
        options = {"help": (about["help"] + shown).replace("%", "%%"), "default": None}
        if about["parse"] is switch:
            options["action"] = "store_true"
        else:
            options |= {"action": SettingFlag, "kind": kind, "repeatable": about["repeatable"]}
            options["metavar"] = _value_name(field)
        groups[title].add_argument(flag(field.name), **options)


def _value_name(field: dataclasses.Field[Any]) -> str:
    if field.name in VALUE_NAMES:
        return VALUE_NAMES[field.name]
    if field.metadata["path"]:
        return "PATH"
    parsed_type = inspect.signature(field.metadata["parse"]).return_annotation
    return {int: "N", float: "NUMBER", float | None: "NUMBER"}.get(parsed_type, "NAME")


def given_settings(args: Namespace, kind: Any) -> dict[str, Any]:
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}
