"""The one grammar that names a row: words such as `at muon`, `AT + ENGM` or `trades kl-weight=3`.

A word is either SETTING=VALUE, or the bare name of a method, an outer step, an inner attack or an optimiser. The same
words build a side of `bench versus`, and match every run of which they are all true.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from math import isclose
from pathlib import PureWindowsPath
from typing import Any

from bench.errors import UsageError
from bench.plugins.naming import Plugin, parameter_value, plugin_in
from bench.records.paths import file_name
from bench.settings import field_name, parse_settings, spelled
from bench.training.settings import TrainSettings
from bench.wording import listing

PARTS = ("method", "outer", "inner", "optimizer", "trainer")  # The values of these may stand as bare names.
_SETTINGS = {field.name for field in fields(TrainSettings)} | {"preset", "config"}
_QUOTED = r""""[^"]*"|'[^']*'"""
# A plus sign joins two words, as in AT+ENGM, unless it belongs to a number such as 1e+3.
_CHUNK = re.compile(rf"(?:{_QUOTED}|[^\s+]|(?<=\S)\+(?![\sA-Za-z]))+")
_BETWEEN_COMMAS = re.compile(rf"(?:{_QUOTED}|[^,])+")
_ASSIGNMENT = re.compile(r"(?:--)?([\w.-]+)=(.*)")
_LABEL_PRECISION = 1e-5  # Labels give six digits.


@dataclass(frozen=True)
class RowWords:
    """The words that name a row, with every value as it was typed."""

    text: str
    names: tuple[str, ...]  # The bare words.
    values: tuple[tuple[str, str], ...]  # Each SETTING=VALUE, by the setting's field name.

    def settings(self, amending: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the training settings that these words stand for. `train_settings` checks their values.

        A name that is no setting is a parameter of the one plug-in in the words, or in the settings that they amend.
        """
        if not self.names and not self.values:
            raise UsageError("A side is words, such as trades, 'at engm' or mine.py:loss, and cannot be empty.")
        # An unknown name counts as a method, whose refusal then suggests the right spelling.
        pairs = [(part_named(name) or "method", name) for name in self.names] + list(self.values)
        with_plugin = [key for key, value in pairs if plugin_in(value)]
        with_plugin = with_plugin or [key for key, value in (amending or {}).items() if plugin_in(value)]
        settings: dict[str, Any] = {}
        for key, value in pairs:
            is_parameter = len(with_plugin) == 1 and key.partition(".")[0] not in _SETTINGS
            setting = f"{with_plugin[0]}.{key}" if is_parameter else key
            if setting in settings:
                advice = f" Name the other setting, as in outer={value}." if setting == "method" else ""
                raise UsageError(f"The side {self.text!r} gives {setting} twice.{advice}")
            settings[setting] = value
        return settings

    def matches(self, settings: Mapping[str, Any]) -> bool:
        """Return whether every word is true of a run with these settings, whatever other settings it has."""
        return (
            bool(self.names or self.values)
            and all(_has_name(settings, name) for name in self.names)
            and all(_has_value(settings, key, value) for key, value in self.values)
        )

    def pick(self, rows: Sequence[Mapping[str, Any]], where: str) -> list[int]:
        """Return the places of the rows that match. If none does, the error begins with `where`."""
        if places := [place for place, settings in enumerate(rows) if self.matches(settings)]:
            return places
        varied = [part for part in PARTS if part in ("method", "outer") or len({row.get(part) for row in rows}) > 1]
        known = {" + ".join(_spellings(row[part])[-1] for part in varied if row.get(part)) for row in rows}
        raise UsageError(f"{where} describes none of its rows: {listing(sorted(known), 20)}.")


@cache
def row_words(text: str) -> RowWords:
    """Parse words that spaces, plus signs or commas separate. A value with a space in it needs quotes."""
    names, values = [], []
    for chunk in _CHUNK.findall(re.sub(r"\s*=\s*", "=", text)):
        for word in _split_at_commas(_without_label_brackets(chunk)):
            if assignment := _ASSIGNMENT.fullmatch(word):
                values.append((_setting_or_parameter(assignment[1]), _unquoted(assignment[2])))
            else:
                names.append(_unquoted(word))
    return RowWords(text, tuple(names), tuple(values))


def words_true_of(settings: Mapping[str, Any]) -> list[str]:
    """List, in lower case, each single word that matches a run. A page can filter by them without this grammar."""
    words = set()
    for key, value in settings.items():
        if key not in _SETTINGS or value is None:
            continue
        assignments = [(key, value)]
        if key in PARTS:
            words.update(_spellings(value))
        for plugin in _plugins_in(value):
            words.update([plugin.name, _file_of(plugin)] if key in PARTS else [])
            for parameter, given in plugin.parameters.items():
                assignments += [(parameter, given), (f"{key}.{parameter}", given)]
        for name, given in assignments:
            words.update(f"{typed}={text}" for typed in (name, name.replace("_", "-")) for text in _spellings(given))
    return sorted({word.lower() for word in words})


def _without_label_brackets(chunk: str) -> str:
    """Drop the brackets of a label such as `AT (lr=0.1, epochs=4)`, but not those of a value or a path."""
    chunk = chunk.removeprefix("(")
    return chunk.removesuffix(")") if chunk.count(")") > chunk.count("(") else chunk


def _split_at_commas(chunk: str) -> list[str]:
    """Split `method=at,lr=0.1` in two, but keep whole `augment=crop,cutmix` and `mine.py:loss:share=1,power=2`."""
    words: list[str] = []
    for piece in _BETWEEN_COMMAS.findall(chunk):
        previous = words[-1] if words else ""
        if _ASSIGNMENT.fullmatch(piece):
            assignment = _ASSIGNMENT.fullmatch(previous)
            continues = "=" in (assignment[2] if assignment else previous)
        else:
            continues = "=" in previous and not part_named(piece)
        if continues:
            words[-1] += f",{piece}"
        else:
            words.append(piece)
    return words


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _setting_or_parameter(key: str) -> str:
    """Spell a setting as its field. A parameter of a user's function keeps its case."""
    name = field_name(key)
    return name if name.partition(".")[0] in _SETTINGS else key.replace("-", "_")


def part_named(name: str) -> str | None:
    """Return the setting that has a built-in value of this name."""
    if ":" not in name:
        for part in PARTS:
            with suppress(UsageError):
                parse_settings(TrainSettings, {part: name})
                return part
    return None


def _has_name(settings: Mapping[str, Any], name: str) -> bool:
    return any(_is_same(part, name, settings[part]) for part in PARTS if settings.get(part))


def _has_value(settings: Mapping[str, Any], key: str, typed: str) -> bool:
    if key in _SETTINGS or key in settings:
        return _is_same(key, typed, settings.get(key))
    owner, _, parameter = key.rpartition(".")
    holders = [settings.get(owner)] if owner else settings.values()
    plugins = [plugin for holder in holders for plugin in _plugins_in(holder)]
    return any(_has_parameter(plugin, parameter, parameter_value(typed)) for plugin in plugins)


def _is_same(key: str, typed: str, stored: Any) -> bool:
    """Compare a typed value with a run's, after reading both as that setting's flag would."""
    if stored is None:
        return parameter_value(typed) in (None, 0)  # A setting that is off is not stored.
    if plugin := plugin_in(stored):
        return _names_plugin(typed, plugin)
    return _are_equal(_as_read(key, file_name(typed)), _as_read(key, _spellings(stored)[-1]))


@cache
def _as_read(key: str, text: str) -> Any:
    """Read a value as its flag does, which makes `cutmix,crop` equal to `crop,cutmix`. Case never matters."""
    try:
        return getattr(parse_settings(TrainSettings, {key: text.lower()}), key)
    except UsageError:  # A stored result may have a value, or even a setting, that this release lacks.
        return parameter_value(text.lower())


def _names_plugin(typed: str, plugin: Plugin) -> bool:
    """A user's function answers to its name, its file, or both, with any of its folders and parameters."""
    if not (wanted := plugin_in(typed)):
        return typed.lower() in (plugin.name.lower(), _file_of(plugin).lower())
    path = PureWindowsPath(file_name(wanted.location).lower()).parts
    return (
        wanted.name.lower() == plugin.name.lower()
        and PureWindowsPath(plugin.location.lower()).parts[-len(path) :] == path
        and all(_has_parameter(plugin, name, value) for name, value in wanted.parameters.items())
    )


def _has_parameter(plugin: Plugin, name: str, value: Any) -> bool:
    return any(key.lower() == name.lower() and _are_equal(value, given) for key, given in plugin.parameters.items())


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, int | float) and isinstance(second, float):
        return isclose(first, second, rel_tol=_LABEL_PRECISION)
    return bool(first == second)


def _plugins_in(value: Any) -> list[Plugin]:
    items = value if isinstance(value, list | tuple) else [value]
    return [plugin for item in items if (plugin := plugin_in(item))]


def _file_of(plugin: Plugin) -> str:
    return PureWindowsPath(plugin.location).name


def _spellings(value: Any) -> list[str]:
    """List the ways in which a value is usually typed, from the shortest to the most exact."""
    if plugin := plugin_in(value):
        return [plugin.short_target, plugin.label]
    if isinstance(value, list | tuple):
        return [",".join(_spellings(item)[-1] for item in value)]
    if isinstance(value, float):
        return [f"{value:g}", spelled(value), repr(value)]
    return [file_name(str(value))]
