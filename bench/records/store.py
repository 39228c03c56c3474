"""Finding, reading and writing stored results."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from bench.errors import ResultError
from bench.files import walk, write_json
from bench.records.result import Result
from bench.records.upgrade import upgraded_result

SUFFIX = ".result.json"
SUPERSEDED = ".result.superseded"  # A result gets this ending once a search has found a better setting.
TRIALS = "trials"  # This folder holds the runs of a search, which are not reported.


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


def upgraded(result: Result) -> Result:
    """Bring a result that the caller read with `Result.from_dict` into the form that `read_result` gives."""
    return (result if result.invocation else Result.from_dict(upgraded_result(result.to_dict()))).shareable()
