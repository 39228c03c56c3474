"""Paths as they are stored. An absolute one would tell whoever gets the file its owner's name and folders."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from bench.plugins.naming import Plugin, plugin_in

_PREFIXED = re.compile(r"((?:[\w-]{2,}:)*)(.*)", re.DOTALL)  # A path may follow a prefix, as in transfer:PATH.
_ROOT = re.compile(r"(?<![\w./~)\]])(?:/|[A-Za-z]:\\+)")
_SEPARATOR = re.compile(r"[/\\]+")
_QUOTED_FOLDERS = re.compile(r"""(?:[^/\\'"\n]+[/\\]+)*""")
# Outside quotes, a space ends a path, except in an account's name.
_BARE_FOLDERS = re.compile(r"""(?:(?:home|Users)[/\\]+[\w.-]+(?: [\w.-]+){1,2}[/\\]+|[^\s/\\'"]+[/\\]+)*""")
_LONGEST_PATH = 1024


def file_name(path: str) -> str:
    """Cut an absolute path of any system down to its last name. A relative path stays as it is."""
    return PureWindowsPath(path).name if PureWindowsPath(path).anchor else path


def portable(path: str, run: Path | None = None) -> str:
    """Make a path relative to the working folder, to `run` or to the folder around it. Failing that, keep its name."""
    found = Path(path)
    if found == Path.home() != Path.cwd():
        return "~"
    if found.is_absolute():
        bases = [Path.cwd(), *([run.absolute(), run.absolute().parent] if run else [])]
        inside = (found.relative_to(base) for base in bases if base != base.parent and found.is_relative_to(base))
        found = next(inside, Path(found.name))
    if Path.home().name in (part.lstrip("~") for part in found.parts[:-1]):
        return found.name
    return found.as_posix() if Path(path).is_absolute() else path


def with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to whatever could be a path in a setting's value, or in a table of such values."""
    if isinstance(value, dict):
        return {key: with_paths(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(with_paths(item, change) for item in value)
    if not isinstance(value, str) or not re.search(r"[/\\]", value):
        return value
    if plugin := plugin_in(value):
        return Plugin(change(plugin.location), plugin.name, with_paths(plugin.parameters, change))
    prefix, rest = _PREFIXED.findall(value)[0]
    return str(prefix) + change(rest)


def without_folders(text: str) -> str:
    """Cut each absolute path in a text down to its last name. The home folder itself becomes `~`."""
    home = Path.home()
    if home != home.parent:
        text = re.sub(re.escape(str(home)) + r"(?![\w/\\-])", "~", text)
    kept, position = [], 0
    while root := _ROOT.search(text, position):
        end = _end_of_folders(text, root)
        kept.append(text[position : root.start()] if end > root.end() else text[position:end])
        position = end
    return "".join([*kept, text[position:]])


def _end_of_folders(text: str, root: re.Match[str]) -> int:
    """Find where the last name of the path begins. A name with a space counts as a folder if there is such a folder."""
    start = root.start()
    line = text[start : start + _LONGEST_PATH].partition("\n")[0]
    ends = [start + separator.end() for separator in _SEPARATOR.finditer(line)]
    existing = [end for end in ends if " " in text[start:end] and os.path.isdir(text[start:end])]  # noqa: PTH112
    pattern = _QUOTED_FOLDERS if text.endswith(("'", '"'), 0, start) else _BARE_FOLDERS
    folders = pattern.match(text, max(existing, default=root.end()))
    assert folders  # Both patterns also match nothing.
    return folders.end()
