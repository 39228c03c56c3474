"""Digests of local data, which tell whether it has changed without loading it."""

import hashlib
import os
from pathlib import Path

from bench.data.headers import dataset_name
from bench.files import LOCK, walk

# A digest is looked up by the sizes and times of the files, so that a large data set is read only once.
_KNOWN: dict[str, str] = {}
_NEVER_DATA = (".log", ".out", ".md", ".py", ".pyc", ".toml")


class Digests:
    """Each source counts as it was when it was first asked about."""

    def __init__(self) -> None:
        self._stamps: dict[str, str] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Digests, ()  # A worker looks at the files for itself.

    def of(self, source: str | None) -> str | None:
        """Return a digest that is the same on any machine. The name of a published data set stands for itself."""
        if source is None or dataset_name(source) or not (path := Path(source).expanduser()).exists():
            return source
        if source not in self._stamps:
            listed = [(name, file.stat()) for name, file in _data_files(path)]
            facts = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in listed]
            self._stamps[source] = hashlib.sha256(repr(facts).encode()).hexdigest()
        if (stamp := self._stamps[source]) not in _KNOWN:
            whole = hashlib.sha256()
            for name, file in _data_files(path):
                with file.open("rb") as content:
                    whole.update(os.fsencode(name) + hashlib.file_digest(content, "sha256").digest())
            _KNOWN[stamp] = f"sha256:{whole.hexdigest()}"
        return _KNOWN[stamp]

    def known(self) -> dict[str, str]:
        """Return what has been read, for `recall` to take over in a later process."""
        return {stamp: _KNOWN[stamp] for stamp in self._stamps.values()}

    @staticmethod
    def recall(known: dict[str, str]) -> None:
        _KNOWN.update(known)


def _data_files(path: Path) -> list[tuple[str, Path]]:
    if not path.is_dir() and path.suffix.lower() != ".amat":
        return [("", path)]
    root = path if path.is_dir() else path.parent
    # An .amat file stands for both its training half and its test half.
    found = [] if path.is_dir() else [file for file in sorted(root.iterdir()) if file.suffix.lower() == ".amat"]
    for folder, subfolders, names in walk(path):
        ours = LOCK in names and folder != root  # A run's folder may lie inside the data's.
        subfolders[:] = [name for name in subfolders if not ours and not name.startswith(".")]
        found += [folder / n for n in names if not ours and not n.startswith(".") and not n.endswith(_NEVER_DATA)]
    return [(file.relative_to(root).as_posix(), file) for file in found if file.is_file() and os.access(file, os.R_OK)]
