"""A folder's plan: which comparisons it makes, when it looks at them, and which were attempted before.

`board.json` holds the plan, and users may edit it. `attempts.json` is written only by `planning.py`.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from bench.errors import ResultError
from bench.files import write_json
from bench.records.result import Result
from bench.records.store import read_results, result_files

FILE, HISTORY_FILE = "board.json", "attempts.json"
HISTORY_FORMAT = 1
ERROR_RATE = 0.05
FEWEST_SEEDS = 3  # Two seeds say too little about their own spread.
_LOOKS = (3, 5, 8, 12)
_FOR_LOOKS = 0.04  # The planned looks share this much of the error rate.
_FOR_OTHER_COUNTS = 0.005  # A look at any other number of seeds is paid for from the rest.
_MOST_FOLDERS_UP = 4

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class ErrorRates:
    """The error rates of one interval. Every look sees the same examples, so only the seeds' part is spent on looks."""

    examples: float
    seeds: float


@dataclass(frozen=True)
class Contestant:
    """One side of an attempt."""

    words: str
    weights: list[str]  # The hash of each seed's weights.
    tuned: str = ""  # The values that tuning chose, as in "lr=0.1".


@dataclass(frozen=True)
class Attempt:
    """A comparison that saw the test set. It stays one attempt for as long as its sides only gain seeds."""

    row: Contestant
    baseline: Contestant
    board: str  # The ID of its test examples and threat.
    conditions: str  # The same, in words.
    difference: float  # In points, as last seen.
    current: bool = True  # The folder still makes this comparison.
    replaced_by_tuner: bool = False  # Validation alone ended it, so it gave no second chance of a verdict.

    @property
    def pair(self) -> tuple[str, str]:
        return self.row.words, self.baseline.words


@dataclass(frozen=True)
class Study:
    """A plan names each row by words, as on the command line, or by a key of `runs`."""

    baseline: str | None = None
    names: dict[str, str] = field(default_factory=dict)  # The name to show for a row.
    planned: list[tuple[str, str]] = field(default_factory=list)  # Each pair is a row and its baseline.
    runs: dict[str, list[str]] = field(default_factory=dict)  # The names of the runs that some words stand for.
    looks: list[int] = field(default_factory=lambda: list(_LOOKS))  # The numbers of seeds at which it compares.
    gap: Annotated[float, msgspec.Meta(ge=0, le=100)] = 1.0  # The least difference that matters, in points.
    balanced: bool = False  # Whether the planned verdicts are about the mean over classes.
    ablation: dict[str, str] = field(default_factory=dict)  # By the part that it lacks, the side as it was asked.
    # Where one question is asked on several data sets or networks, each side has a row for each of them.
    asked: dict[str, str] = field(default_factory=dict)  # By row, the side that it repeats.
    conditions: dict[str, str] = field(default_factory=dict)  # By row, its data and network: "mnist with fc-a".
    attempts: list[Attempt] = field(default_factory=list)  # These come from attempts.json.

    @property
    def earlier_attempts(self) -> list[Attempt]:
        """List the comparisons that saw the test set and are no longer part of the plan."""
        pairs = {frozenset(pair) for pair in self.planned}
        return [
            attempt
            for attempt in self.attempts
            if not attempt.current or (pairs and frozenset(attempt.pair) not in pairs)
        ]

    @property
    def spent_attempts(self) -> list[Attempt]:
        """List the earlier attempts that were a chance of a verdict, and so have spent a share of the error rate."""
        return [attempt for attempt in self.earlier_attempts if not attempt.replaced_by_tuner]

    @property
    def chances(self) -> int:
        """Count the comparisons that share the error rate: those planned now, and those attempted before."""
        return max(len(self.planned), 1) + len(self.spent_attempts)

    def error_rates(self, seeds: int, *, planned: bool = False) -> ErrorRates:
        sharing = self.chances if planned else 1
        of_examples = _FOR_LOOKS if seeds > 1 else ERROR_RATE
        of_seeds = _FOR_LOOKS / len(self.looks) if seeds in self.looks else _FOR_OTHER_COUNTS
        return ErrorRates(of_examples / sharing, of_seeds / sharing)


@dataclass(frozen=True)
class History:
    """The content of attempts.json."""

    format: int = HISTORY_FORMAT
    attempts: list[Attempt] = field(default_factory=list)
    looks: list[int] | None = None  # Once results have met the planned looks, their error is spent and they stay.
    last_plan: Study | None = None  # As the last command gave it. Whatever else board.json holds is the user's.


Studies = dict[str, list[Study]]  # By the hash of a model's weights.


def looks_up_to(max_seeds: int) -> list[int]:
    looks = list(_LOOKS)
    while looks[-1] < max_seeds:
        looks.append(looks[-1] * 3 // 2)
    return [*(look for look in looks if look < max_seeds), max_seeds]


def study_in(folder: Path) -> Study | None:
    study, history = read_file(folder / FILE, Study), history_in(folder)
    if not study and not history.attempts:
        return None
    study = study or Study()
    return replace(study, attempts=history.attempts, looks=history.looks or study.looks)


def history_in(folder: Path) -> History:
    history = read_file(folder / HISTORY_FILE, History) or History()
    if history.format > HISTORY_FORMAT:
        raise ResultError(f"{folder / HISTORY_FILE} has the newer format {history.format}. Upgrade bench.")
    return history


def write_history(folder: Path, history: History) -> None:
    if history != history_in(folder):
        write_json(folder / HISTORY_FILE, asdict(history))


def read_file(file: Path, kind: type[Stored]) -> Stored | None:
    if not file.is_file():
        return None
    try:
        return msgspec.convert(json.loads(file.read_bytes()), kind)
    except (OSError, ValueError, RecursionError) as error:
        raise ResultError(f"Cannot use {file}: {str(error).replace('`$.', '`')}.") from error


def read_study(folders: Sequence[Path]) -> Study:
    """Combine the baselines and names that these folders give. Where they disagree, the first folder wins."""
    found = Study()
    for study in filter(None, map(study_in, reversed(folders))):
        found = replace(study, baseline=study.baseline or found.baseline, names=found.names | study.names)
    return found


def read_with_studies(paths: Sequence[Path]) -> tuple[list[Result], Studies]:
    """Read the results in these files and folders, and the study in the nearest folder above each."""
    files = result_files(paths)
    results, read = read_results(files), cache(study_in)
    studies: Studies = {}
    for file, result in zip(files, results, strict=True):
        if (folder := _study_folder(file)) and (study := read(folder)):
            studies.setdefault(result.model.sha256, []).append(study)
    return results, studies


def study_folders(paths: Sequence[Path]) -> set[Path]:
    """Return the folders whose studies hold the results in these files and folders."""
    return {folder for file in result_files(paths) if (folder := _study_folder(file))}


def _study_folder(result_file: Path) -> Path | None:
    for folder in result_file.resolve().parents[:_MOST_FOLDERS_UP]:
        if (folder / FILE).is_file() or (folder / HISTORY_FILE).is_file():
            return folder
    return None
