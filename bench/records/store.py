"""Finding, reading and writing stored results."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from bench.errors import ResultError, UsageError
from bench.files import walk, write_json
from bench.records.identity import short_hash
from bench.records.result import Result
from bench.records.upgrade import upgraded_result

SUFFIX = ".result.json"
SUPERSEDED = ".result.superseded"  # A result gets this ending once a search has found a better setting.
TRIALS = "trials"  # This folder holds the runs of a search, which are not reported.
_LONGEST_NAME = 80  # The file system limits a file's name.


def read_results(paths: Sequence[Path]) -> list[Result]:
    """Read every result in the given files and folders. One error names all that cannot be read."""
    results, problems = [], []
    for file in result_files(paths):
        try:
            results.append(read_result(file))
        except ResultError as error:
            problems.append(str(error))
    if problems:
        raise ResultError("\n".join(problems))
    return results


def result_files(paths: Sequence[Path]) -> list[Path]:
    return sorted({file for path in paths for file in (_search(path) if path.is_dir() else [path])})


def read_result(file: Path) -> Result:
    try:
        stored = json.loads(file.read_bytes())
        result = Result.from_dict(stored)
        return (result if result.invocation else msgspec.convert(upgraded_result(stored), Result)).shareable()
    except OSError as error:
        raise ResultError(f"Cannot read {file}: {error.strerror}.") from error
    except ResultError as error:
        raise ResultError(f"Cannot use {file}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise ResultError(f"Cannot use {file}: it is not valid JSON ({error}).") from error


def _search(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ResultError(f"Cannot read {error.filename}: {error.strerror}.")

    return (folder / name for folder, _, names in walk(root, refuse) for name in names if name.endswith(SUFFIX))


def write_result(file: Path, result: Result) -> None:
    write_json(file, result.shareable().to_dict())


def file_label(name: str) -> str:
    """Turn a result's name into the start of a file name."""
    return re.sub(r"[^\w+-]+", "-", name)[:_LONGEST_NAME]


def save_result(result: Result, place: Path) -> Path:
    """Store a result in a folder, under a name that no other model or finding has. Its row may be changed later."""
    if place.suffix == ".json":
        raise UsageError(f"Give a folder to save the result in, not the file {place}.")
    varying = ("row", "seconds", "command")
    found = {key: value for key, value in result.to_dict().items() if key not in varying}
    file = place / f"{file_label(result.name)}-{short_hash(json.dumps(found, sort_keys=True), length=8)}{SUFFIX}"
    write_result(file, result)
    return file


def upgraded(result: Result) -> Result:
    """Bring a result that the caller read with `Result.from_dict` into the form that `read_result` gives."""
    return (result if result.invocation else Result.from_dict(upgraded_result(result.to_dict()))).shareable()
