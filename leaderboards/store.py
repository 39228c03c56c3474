"""Finding and reading stored results."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.errors import ResultError

from .record import Result

SUFFIX = ".result.json"
PREFERENCES = "board.json"


def read_results(paths: Sequence[Path]) -> list[Result]:
    """Every result in the given files and folders. One error names all that cannot be read."""
    results, problems = [], []
    for file in sorted({file for path in paths for file in (_search(path) if path.is_dir() else [path])}):
        try:
            results.append(read_result(file))
        except ResultError as error:
            problems.append(str(error))
    if problems:
        raise ResultError("\n".join(problems))
    return results


def read_result(file: Path) -> Result:
    try:
        return Result.from_dict(json.loads(file.read_bytes()))
    except OSError as error:
        raise ResultError(f"Cannot read {file}: {error.strerror}.") from error
    except ResultError as error:
        raise ResultError(f"Cannot use {file}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise ResultError(f"Cannot use {file}: it is not valid JSON ({error}).") from error


def _search(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ResultError(f"Cannot read {error.filename}: {error.strerror}.")

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(real)
        yield from (Path(folder, name) for name in names if name.endswith(SUFFIX))
