"""Writing files so that a crash never leaves half of one, locking folders, and walking them."""

import errno
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from bench.errors import RunError, UsageError

LOCK, _LEASE = ".lock", ".lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # Lustre and NFS can be mounted without file locks.
_LEASE_SECONDS = 30.0


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}. Earlier files are untouched.") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`. The lock does not outlive its holder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = _acquired(folder)
    except Timeout:
        raise UsageError(f"Another process is working in {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UsageError(f"Cannot use {folder} as a folder: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def _acquired(folder: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(folder / LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=1)  # The wait is for `is_locked`, which takes the lock for an instant.
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # filelock's own fallback is a plain file, which a job killed on another node would leave for ever.
        lock = SoftFileLease(folder / _LEASE, lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=1.5 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 30)
    return lock


def is_locked(folder: Path) -> bool:
    try:
        if (folder / _LEASE).exists():
            return time.time() - (folder / _LEASE).stat().st_mtime < _LEASE_SECONDS
        if (folder / LOCK).exists():
            with FileLock(folder / LOCK, blocking=False, fallback_to_soft=False):
                pass
    except OSError as error:  # Any error but a timeout means someone else's folder, or no file locks.
        return isinstance(error, Timeout)
    return False


def walk(root: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk as `os.walk` does, but sorted and through links. Each real folder comes once, even in a loop of links."""
    visited = set()
    for name, subfolders, files in os.walk(root, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(name)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        yield Path(name), subfolders, sorted(files)
