"""Stored results in, leaderboard files out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.files import write_file, write_json
from bench.leaderboards.boards import Board, make_boards
from bench.leaderboards.render import render_files, robustbench
from bench.leaderboards.render.summary import summarise
from bench.leaderboards.store import PREFERENCES, SUFFIX, read_results


@dataclass(frozen=True)
class Report:
    boards: list[Board]
    out: Path | None = None
    written: list[Path] = field(default_factory=list)  # every output, including those that were already current
    removed: list[Path] = field(default_factory=list)  # generated from results that are gone
    stale: list[Path] = field(default_factory=list)  # found by `check`: missing, different or left over

    def to_dict(self) -> dict[str, Any]:
        files = {"written": self.written, "removed": self.removed, "stale": self.stale}
        return summarise(self.boards) | {key: [str(path) for path in paths] for key, paths in files.items()}


def remember(folder: Path, baseline: str | None = None, names: Mapping[str, str] | None = None) -> None:
    """Leave a baseline and display names in `folder`, for every later leaderboard of it."""
    if baseline or names or (folder / PREFERENCES).exists():
        write_json(folder / PREFERENCES, {"baseline": baseline, "names": dict(names or {})})


def leaderboard(paths: Sequence[Path | str], out: Path | str | None = None, *, check: bool = False) -> Report:
    """Rank the results in `paths` (files, or folders to search) and, given `out`, write every format there.

    With `check`, nothing is written and the report lists the files in `out` that are stale.
    A damaged result raises `ResultError` before anything is written.
    """
    if check and out is None:
        raise UsageError("Checking needs the folder that holds the generated files.")
    results = read_results([Path(path) for path in paths])
    if not results:
        raise UsageError(
            f"No *{SUFFIX} files in {', '.join(map(str, paths))}. Run `bench eval` or `bench sweep` first."
        )
    boards = make_boards(results)
    if out is None:
        return Report(boards)

    out = Path(out)
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; the leaderboard needs a folder.")
    files = {out / name: content for name, content in render_files(boards).items()}
    changed = [path for path, content in files.items() if not path.is_file() or path.read_bytes() != content]
    others = sorted(set(out.glob(robustbench.PATTERN)) - files.keys())
    left_over = [path for path in others if robustbench.SIGNATURE.encode() in path.read_bytes()]
    if check:
        return Report(boards, out, stale=changed + left_over)
    for path in changed:
        write_file(path, files[path])
    for path in left_over:
        path.unlink()
    return Report(boards, out, written=list(files), removed=left_over)
