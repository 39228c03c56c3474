"""Telling whether local data has changed, without loading it."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from bench.sweep.paths import is_local_data

# Digests by the sizes and times of the files, so that a large data set is read once.
KNOWN: dict[str, str] = {}
_NEVER_DATA = (".log", ".out", ".md", ".py", ".pyc", ".toml")


class Contents:
    """Each source as it was when first asked about."""

    def __init__(self) -> None:
        self._stamps: dict[str, str] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Contents, ()  # a worker looks for itself

    def digest(self, source: str | None) -> str | None:
        """The same on any machine. A name stands for itself."""
        if source is None or not is_local_data(source):
            return source
        path = Path(source).expanduser()
        if source not in self._stamps:
            listed = [(name, file.stat()) for name, file in _files(path)]
            facts = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in listed]
            self._stamps[source] = hashlib.sha256(repr(facts).encode()).hexdigest()
        if (stamp := self._stamps[source]) not in KNOWN:
            whole = hashlib.sha256()
            for name, file in _files(path):
                with file.open("rb") as content:
                    whole.update(os.fsencode(name) + hashlib.file_digest(content, "sha256").digest())
            KNOWN[stamp] = f"sha256:{whole.hexdigest()}"
        return KNOWN[stamp]

    def matches(self, source: str | None, recorded: object) -> bool:
        if isinstance(recorded, list) and source and (path := Path(source).expanduser()).is_file():
            return recorded[1:] == [path.stat().st_size, path.stat().st_mtime_ns]  # all that release 0.1 noted
        return recorded == self.digest(source)

    def known(self) -> dict[str, str]:
        return {stamp: KNOWN[stamp] for stamp in self._stamps.values()}


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    if path.is_dir():
        found = _below(path)
    elif path.suffix.lower() == ".amat":  # its other half lies beside it
        found = (file for file in sorted(path.parent.iterdir()) if file.suffix.lower() == ".amat")
    else:
        return iter([("", path)])
    root = path if path.is_dir() else path.parent
    return ((file.relative_to(root).as_posix(), file) for file in found if file.is_file() and os.access(file, os.R_OK))


def _below(root: Path) -> Iterator[Path]:
    visited: set[Path] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in visited or (".lock" in names and visited):  # a loop of links, or one of our own folders
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, n) for n in sorted(names) if not n.startswith(".") and not n.endswith(_NEVER_DATA))
