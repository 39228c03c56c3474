"""Finding the user's code behind some results, and telling whether it is still the code that ran."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.plugins.hashing import plugins_digest, plugins_in
from bench.plugins.local_files import package_root
from bench.plugins.naming import Plugin
from bench.plugins.user_code import code_digest, helper_files, source_file
from bench.records.result import Result
from bench.records.run import Run
from bench.wording import listing

_UNCONFIRMED = "unconfirmed-code"
_FOLDERS_OF_A_PATH = re.compile(
    rb"(?<![\w./~)\]}:])(?:/(?P<top>[\w.-]+)/|[A-Za-z]:[\\/]+)(?:[\w.-]+(?: [\w.-]+)*[\\/]+)*"
)


@dataclass
class Code:
    files: dict[str, bytes] = field(default_factory=dict)  # By their paths in the archive.
    warnings: list[str] = field(default_factory=list)


def users_code(results: Mapping[Path, Result]) -> Code:
    """Collect each file that the results name as code, with the local files that it imports.

    Code that has the stored hash lies where the stored commands look for it. Any other lies in a folder apart.
    """
    code, seen = Code(), set()
    for file, result in results.items():
        hashes = frozenset({*result.code.values(), *((result.training and result.training.code) or {}).values()})
        for setting, plugins in _named_plugins(file, result):
            if (key := (hashes, tuple(plugin.target for plugin in plugins))) not in seen:
                seen.add(key)
                _collect(code, setting, plugins, hashes, [Path.cwd(), *file.parents])
    code.warnings = list(dict.fromkeys(code.warnings))
    return code


def _named_plugins(file: Path, result: Result) -> Iterator[tuple[str, list[Plugin]]]:
    """Yield the plug-ins of each setting. A run's own record is preferred, since it may keep more of a path."""
    settings: dict[str, Any] = {"arch": result.model.arch, "source": result.model.source}
    if result.training:
        settings |= result.training.settings
        with suppress(UsageError):
            settings |= Run(file.parent.parent).config().settings
    attacks = (result.invocation.flags.get("attack") or []) if result.invocation else []
    named = [("attack", attack) for attack in (attacks if isinstance(attacks, list) else [attacks])]
    for setting, value in [*settings.items(), *named]:
        if plugins := plugins_in(tuple(value) if isinstance(value, list) else value):
            yield setting, plugins


def _collect(code: Code, setting: str, plugins: list[Plugin], hashes: frozenset[str], folders: Sequence[Path]) -> None:
    located = {folder: [plugin.beside(folder) for plugin in plugins] for folder in folders}
    present = {folder: found for folder, found in located.items() if all(map(_is_present, found))}
    names = listing([plugin.short_target for plugin in plugins])
    if not present:
        code.warnings.append(f"The archive lacks the code of {names}. Export from the folder in which you ran it.")
        return
    confirmed = [folder for folder, found in present.items() if _digests(found, setting) & hashes]
    folder = (confirmed or list(present))[0]
    sources = [source for plugin in present[folder] if (source := source_file(plugin.target))]
    if not sources and any(plugin.location == "__main__" for plugin in plugins):
        code.warnings.append(f"The archive lacks the code of {names}, which was defined in a notebook or a shell.")
    if sources and not confirmed:
        code.warnings.append(
            f"{names} has changed since it ran, or was passed from Python. The archive has it under {_UNCONFIRMED}/."
        )
    for source in sources:
        _add_with_helpers(code, source, folder.resolve(), "" if confirmed else f"{_UNCONFIRMED}/")


def _is_present(plugin: Plugin) -> bool:
    return not plugin.is_file or Path(plugin.location).is_file()


def _digests(plugins: list[Plugin], setting: str) -> set[str | None]:
    """A network that was only evaluated has the hash of its code alone."""
    return {plugins_digest(plugins, setting), code_digest(plugins[0].target)}


def _add_with_helpers(code: Code, source: Path, folder: Path, prefix: str) -> None:
    paths = [source, *sorted(helper_files(source))]
    if not all(path.is_relative_to(folder) for path in paths):
        folder = Path(os.path.commonpath([package_root(path) for path in paths]))
    contents = {path.relative_to(folder).as_posix(): _without_absolute_paths(code, path) for path in paths}
    # Two projects may each have a file of one name.
    while any(code.files.get(prefix + name, content) != content for name, content in contents.items()):
        prefix += "other-code/"
    code.files |= {prefix + name: content for name, content in contents.items()}


def _without_absolute_paths(code: Code, file: Path) -> bytes:
    def cut(folders: re.Match[bytes]) -> bytes:
        """Text such as "/api/" names no folder of any machine, and stays."""
        top = (folders["top"] or b"home").decode()
        return b"" if top in ("home", "Users") or Path("/", top).is_dir() else folders[0]

    first_line, _, rest = (content := file.read_bytes()).partition(b"\n")
    text = rest if first_line.startswith(b"#!") else content  # An interpreter's path is no part of the code.
    if (shared := _FOLDERS_OF_A_PATH.sub(cut, text)) != text:
        code.warnings.append(f"{file.name} holds an absolute path. The archive's copy has only its last name.")
    return shared
