"""Flags made from a settings class."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from typing import Any

from bench.settings import flag, spelled, switch


def add_settings(parser: ArgumentParser, kind: Any, only: Collection[str] | None = None) -> None:
    """Every flag defaults to None, so that a config file or a preset can fill it in."""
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
            options |= {"action": "append" if about["repeatable"] else "store", "metavar": "X"}
        groups[title].add_argument(flag(field.name), **options)


def given_settings(args: Namespace, kind: Any) -> dict[str, Any]:
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}
