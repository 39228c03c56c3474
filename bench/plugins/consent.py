"""Which code a checkpoint may run, and which data it may have read.

Anyone can write a checkpoint, so what it names counts for nothing by itself. What this user has named, in training or
with --trust-code, is noted in a folder of their own. That also keeps the absolute paths, which no run holds.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from bench.errors import ModelError, UsageError
from bench.plugins.hashing import plugin_digest
from bench.plugins.local_files import package_root
from bench.plugins.naming import Plugin, plugin_from
from bench.plugins.user_code import code_digest, source_file
from bench.records.identity import short_hash
from bench.records.run import Run, RunConfig

Key = tuple[object, ...]
CONSENT_SETTINGS = ("trust_code", "trust_pickle")
_PICKLES_MADE_HERE: set[str] = set()  # This process can open its own work even where no note can be written.


def refuse_consent_in(keys: Iterable[str], file: Path | str) -> None:
    """Refuse a file of settings that consents for its reader. Anyone may have written it."""
    for key in keys:
        if (name := key.strip().lower().replace("-", "_")) in CONSENT_SETTINGS:
            raise UsageError(
                f"{file} sets {key}, but only you can give that consent. Remove the line. "
                f"If you trust the files, pass --{name.replace('_', '-')} yourself."
            )


def remember_code(stored: Plugin, trained: str | None, named: str, folder: Path) -> None:
    """Note that the user ran the code `named`, which checkpoints in `folder` call `stored` and hash as `trained`."""
    place = str(source_file(named) or named)
    _remember(("code", stored.short_target, trained), place, folder)
    _remember(_content(named), place, folder)


def remember_data(config: RunConfig, stored: str, named: str | Path, folder: Path) -> None:
    """Note that the user trained on the data `named`, which the run in `folder` calls `stored`."""
    _remember(_data_key(config, stored), str(Path(named).expanduser().resolve()), folder)


def remember_pickle(sha256: str) -> None:
    """Note that the user made, or has trusted, the pickle with this hash."""
    _PICKLES_MADE_HERE.add(sha256)
    _note_place(("pickle", sha256), "trusted")


def refuse_unknown_pickle(sha256: str, checkpoint: Path, trusted: bool, otherwise: str) -> None:
    """Refuse a checkpoint's pickle without consent. `otherwise` says how to do without it."""
    if trusted:
        remember_pickle(sha256)
    elif sha256 not in _PICKLES_MADE_HERE and not _recalled(("pickle", sha256)):
        raise ModelError(
            f"{checkpoint} holds its network as pickled code, which you have not trained with. "
            f"If you trust it, pass --trust-code. Or {otherwise}."
        )


def consented_code(stored: Plugin, trained: str | None, checkpoint: Path, trusted: bool) -> str:
    """Find the network's code, and refuse it without consent. Of several copies, take the one that was trained."""
    key = ("code", stored.short_target, trained)
    specs = [stored.target]
    if stored.is_file:
        specs = [f"{place}:{stored.name}" for place in _places(stored.location, key, checkpoint) if place.is_file()]
    if not specs:
        raise ModelError(
            f"{checkpoint} was trained with {stored.location}, which is gone. "
            f"Say where with --arch FILE.py:{stored.name}."
        )
    known = [spec for spec in specs if str(source_file(spec) or spec) in _recalled(key) or _recalled(_content(spec))]
    if not (known or trusted):
        raise ModelError(
            f"{checkpoint} names code that you have not trained with. If you trust it, pass --trust-code, "
            f"which runs {specs[0]}. Or name the network yourself with --arch."
        )
    specs = specs if trusted else known
    chosen = next((spec for spec in specs if plugin_digest(plugin_from(spec)) == trained), specs[0])
    if trusted:
        remember_code(stored, trained, chosen, checkpoint.parent)
    return chosen


def consented_data(config: RunConfig, stored: str, checkpoint: Path, trusted: bool) -> Path:
    """Find a file or folder that a run was trained on, and refuse it without consent."""
    key, home = _data_key(config, stored), checkpoint.resolve().parent
    if not (places := _places(stored, key, checkpoint)):
        raise UsageError(f"{checkpoint} was trained on {stored}, which is gone. Say where it is with --data.")
    # Training keeps data that it was handed in memory in the run's own folder.
    came_along = places[0].is_file() and places[0].parent == home and Run(home).config_path.exists()
    if not (trusted or came_along or _recalled(key)):
        raise UsageError(
            f"{checkpoint} names data that you have not trained it on. Name the test data with --data, "
            f"or pass --trust-code, which reads {places[0]}."
        )
    if trusted:
        remember_data(config, stored, places[0], home)
    return places[0]


def consented_data_dir(config: RunConfig, checkpoint: Path, trusted: bool) -> Path | None:
    """Find the run's --data-dir. Downloads are written there too, so without consent the usual folder serves."""
    key = _data_key(config, config.data_dir or "")
    if not config.data_dir or not (trusted or _recalled(key)):
        return None
    return next(iter(_places(config.data_dir, key, checkpoint)), None)


def _data_key(config: RunConfig, stored: str) -> Key:
    return "data", stored, config.data_sha256


def _content(spec: str) -> Key:
    """Return a key that a copy of the project shares. Files beside it could pose as libraries, so names count."""
    file = source_file(spec)
    folders = {file.parent, package_root(file)} if file else set()
    patterns = ("*.py", "*.pyc", "*.so", "*.pyd", "*/__init__.*")
    neighbours = sorted(
        str(path.relative_to(folder)) for folder in folders for pattern in patterns for path in folder.glob(pattern)
    )
    return "content", spec.rpartition(":")[2] if file else spec, code_digest(spec), *neighbours


def _places(stored: str, key: Key, checkpoint: Path) -> list[Path]:
    """List the existing paths that `stored` may mean, the likeliest first.

    They are where this run had it, and in the folders above the checkpoint. Failing those, they are where a similar
    run had it, and in the working folder.
    """
    path, home = PureWindowsPath(stored), checkpoint.resolve().parent  # This reads both systems' separators.
    endings = [Path(*path.parts[start:]) for start in range(bool(path.anchor), len(path.parts))]
    near = [
        *map(Path, _recalled((*key, str(home)))),
        *([Path(stored).expanduser()] if path.anchor or stored.startswith("~/") else []),
        *(base / ending for ending in endings for base in [home, *home.parents]),
    ]
    for places in (near, [*map(Path, _recalled(key)), *endings]):
        if found := list(dict.fromkeys(place.resolve() for place in places if os.path.exists(place))):  # noqa: PTH110
            return found
    return []


def _note(key: Key) -> Path:
    return (
        Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "bench" / short_hash(key, length=64)
    )


def _recalled(key: Key) -> list[str]:
    """List the places noted under `key`, the latest first."""
    try:
        return _note(key).read_text(encoding="utf-8", errors="surrogateescape").splitlines()[::-1]
    except OSError:
        return []


def _remember(key: Key, place: str, folder: Path) -> None:
    _note_place(key, place)
    _note_place((*key, str(folder.resolve())), place)


def _note_place(key: Key, place: str) -> None:
    if _recalled(key)[:1] != [place]:
        with suppress(OSError):  # With a read-only home, the user is asked each time.
            _note(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _note(key).open("a", encoding="utf-8", errors="surrogateescape") as note:
                note.write(place + "\n")
