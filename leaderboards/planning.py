"""How `versus` and sweeps store their plan in a folder, and keep a record of every attempt that saw the test set.

Attempts are read off the stored results, and known by the hashes of their weights. So the record does not depend on
why a side changed: another rival, another setting, edited code and deleted seeds all look the same.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bench.errors import ResultError
from bench.files import write_json
from bench.leaderboards.boards import Board, make_boards
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.rows import Row
from bench.leaderboards.study import (
    FEWEST_SEEDS,
    FILE,
    Attempt,
    Contestant,
    Study,
    history_in,
    read_file,
    study_in,
    write_history,
)
from bench.leaderboards.text import assignments
from bench.records.paths import without_folders
from bench.records.result import Result
from bench.records.store import SUFFIX, read_result
from bench.wording import counted

COMMANDS_FILE = "commands.json"
_HASH_DIGITS = 16
_KEYS_OF_EVERY_COMMAND = {"baseline", "names", "planned", "runs", "looks", "gap"}


@dataclass(frozen=True)
class Command:
    """A command that worked in the folder."""

    line: str
    files: dict[str, str] = field(default_factory=dict)  # By name, the text of each settings file as it was read.


def adopt_plan(folder: Path, plan: Study, retuned: Collection[str] = ()) -> list[Path]:
    """Store a command's plan before it sees a test figure. Whatever the user wrote in board.json stays.

    Return the run folders that the last plan reported and this one does not, for the caller to withdraw. `retuned`
    holds the words of the sides whose setting the tuner has replaced, by validation alone.
    """
    record_attempts(folder)
    plan, history = _without_paths(plan), history_in(folder)
    content = read_file(folder / FILE, dict[str, Any]) or {}
    stored = read_file(folder / FILE, Study) or Study()
    last_plan = history.last_plan or _commands_part(stored, content, plan)
    merged = _with_users_edits(plan, stored, last_plan)
    write_json(folder / FILE, content | _as_stored(replace(merged, looks=history.looks or merged.looks)))
    write_history(folder, replace(history, last_plan=plan))

    left_out = _run_names(last_plan) - _run_names(merged)
    leaving = [run for run in _run_folders(folder) if run.name in left_out]
    record_attempts(folder, retuned, leaving)
    return leaving


def record_command(folder: Path, line: str, files: Iterable[Path | str] = ()) -> None:
    """Keep a command for `bench export`, with the settings `files` that it read. No absolute path is stored."""
    paths = [Path(file).expanduser() for file in files]
    texts = {path.name: without_folders(path.read_text(encoding="utf-8-sig")) for path in paths if path.is_file()}
    command, earlier = Command(without_folders(line), texts), commands_in(folder)
    if earlier[-1:] != [command]:
        write_json(folder / COMMANDS_FILE, [asdict(kept) for kept in [*earlier, command]])


def commands_in(folder: Path) -> list[Command]:
    return read_file(folder / COMMANDS_FILE, list[Command]) or []


def record_attempts(folder: Path, retuned: Collection[str] = (), leaving: Collection[Path] = ()) -> None:
    """Bring the folder's record up to date with its results. Call this after evaluating and before comparing."""
    if not (study := study_in(folder)):
        return
    history, results = history_in(folder), list(_results(folder, leaving))
    boards = make_boards(results, studies={result.model.sha256: [study] for result in results})
    # Without a plan, each row against the baseline is an attempt. A plan written afterwards allows for them.
    asked = {board: board.planned if study.planned else board.comparisons for board in boards}
    current = [_attempt(board, pair) for board in boards for pair in asked[board]]
    tuners_sides = {without_folders(words) for words in retuned}
    earlier = []
    for attempt in history.attempts:
        if any(_goes_on_with(later, attempt) for later in current):
            continue
        by_tuner = attempt.current and attempt.pair in study.planned and not tuners_sides.isdisjoint(attempt.pair)
        earlier.append(replace(attempt, current=False, replaced_by_tuner=attempt.replaced_by_tuner or by_tuner))
    looks_are_spent = results and study.planned and max(study.looks, default=0) >= FEWEST_SEEDS
    looks = study.looks if looks_are_spent else history.looks
    write_history(folder, replace(history, attempts=earlier + current, looks=looks))


def _run_folders(folder: Path) -> list[Path]:
    """List the folders with results that really lie in `folder`. A link could lead outside it."""
    return sorted(
        results.parent for results in folder.glob("*/results") if results.resolve().parents[1] == folder.resolve()
    )


def _results(folder: Path, leaving: Collection[Path]) -> Iterator[Result]:
    for file in sorted(folder.glob(f"*/results/*{SUFFIX}")):
        if file.parents[1] not in leaving:
            with suppress(ResultError):  # The leaderboard names a damaged result. It must not stop training.
                yield read_result(file)


def _attempt(board: Board, pair: Comparison) -> Attempt:
    row_words, control_words = pair.planned_as or (pair.name, pair.baseline)
    return Attempt(
        _contestant(row_words, pair.row),
        _contestant(control_words, pair.control),
        board.id,
        f"{counted(board.examples, 'example')} of {board.title}",
        round(pair.difference, 4),
    )


def _contestant(words: str, row: Row) -> Contestant:
    tuned = ", ".join(assignments(row.tuned))
    return Contestant(words, [checkpoint.model.sha256[:_HASH_DIGITS] for checkpoint in row.checkpoints], tuned)


def _goes_on_with(later: Attempt, earlier: Attempt) -> bool:
    """Return whether the later comparison holds every seed of the earlier one, whichever side is now the baseline."""
    row, baseline = set(earlier.row.weights), set(earlier.baseline.weights)
    orders = [(later.row, later.baseline), (later.baseline, later.row)]
    return later.board == earlier.board and any(
        row <= set(first.weights) and baseline <= set(second.weights) for first, second in orders
    )


def _as_stored(study: Study) -> dict[str, Any]:
    return {key: value for key, value in asdict(study).items() if key != "attempts"}


def _run_names(study: Study) -> set[str]:
    return {run for runs in study.runs.values() for run in runs}


def _commands_part(stored: Study, content: dict[str, Any], plan: Study) -> Study:
    """Without a record of the last plan, take a board.json for a command's only if it has every key."""
    if not _KEYS_OF_EVERY_COMMAND <= content.keys() <= _as_stored(stored).keys():
        return Study()
    names = {words: name for words, name in stored.names.items() if plan.names.get(words, words) != words}
    return replace(stored, names=names, gap=Study.gap)


def _with_users_edits(plan: Study, stored: Study, last_plan: Study) -> Study:
    """Add to `plan` whatever the stored plan has that the last command did not put there."""
    users_names = {
        words: name for words, name in stored.names.items() if name not in (words, last_plan.names.get(words))
    }
    known_pairs = {frozenset(pair) for pair in [*last_plan.planned, *plan.planned]}
    users_pairs = [pair for pair in stored.planned if frozenset(pair) not in known_pairs]
    return Study(
        baseline=stored.baseline if stored.baseline not in (None, last_plan.baseline) else plan.baseline,
        names=plan.names | users_names,
        planned=plan.planned + users_pairs,
        runs=_added(stored.runs, last_plan.runs) | plan.runs,
        looks=stored.looks if stored.looks not in (Study().looks, last_plan.looks) else plan.looks,
        gap=plan.gap if plan.gap != last_plan.gap or stored == Study() else stored.gap,
        balanced=plan.balanced or (stored.balanced and not last_plan.balanced),
        ablation=_added(stored.ablation, last_plan.ablation) | plan.ablation,
        asked=_added(stored.asked, last_plan.asked) | plan.asked,
        conditions=_added(stored.conditions, last_plan.conditions) | plan.conditions,
    )


def _added(stored: dict[str, Any], last: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if key not in last}


def _without_paths(study: Study) -> Study:
    """Cut absolute paths, since the file travels with the results. Words that differ only in folders stay apart."""
    short: dict[str, str] = {}

    def cut(words: str) -> str:
        if words not in short:
            found = without_folders(words)
            short[words] = f"{found} ({len(short) + 1})" if found in short.values() else found
        return short[words]

    return replace(
        study,
        runs={cut(words): runs for words, runs in study.runs.items()},
        baseline=study.baseline and cut(study.baseline),
        names={cut(words): cut(name) for words, name in study.names.items()},
        planned=[(cut(row), cut(baseline)) for row, baseline in study.planned],
        ablation={without_folders(part): cut(side) for part, side in study.ablation.items()},
        asked={cut(row): cut(side) for row, side in study.asked.items()},
        conditions={cut(row): without_folders(condition) for row, condition in study.conditions.items()},
    )
