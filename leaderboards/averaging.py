"""Whether accuracy is the mean over all examples, which is the plain figure, or the mean over classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from bench.errors import UsageError
from bench.leaderboards.rows import Row
from bench.records.balance import balanced_score, one_class_dominates
from bench.records.intervals import Score, score

_dominates = lru_cache(maxsize=8)(one_class_dominates)  # Every pair of a board asks about the same labels.


def averaged(rows: Sequence[Row], balanced: bool | None) -> list[Row]:
    """Make rows on the same examples average over classes, if the user says so or, by default, their plan does."""
    if not (_is_balanced_by_default(rows) if balanced is None else balanced):
        return list(rows)
    if not (labels := next(filter(None, map(_labels_of, rows)), "")):
        raise UsageError(
            f"The result of {rows[0].name} does not hold the examples' labels, which the mean over classes needs. "
            "Evaluate it again."
        )
    criterion = rows[0].criterion and replace(rows[0].criterion, balanced=True)
    return [replace(row, classes=labels, criterion=criterion) for row in rows]


def other_average(row: Row, attack: str) -> Score | None:
    """Return the plain figure of a balanced row. For a plain row, return the balanced one if one class dominates."""
    outcomes = [checkpoint.outcomes[attack] for checkpoint in row.checkpoints]
    if row.classes:
        return score(outcomes)
    labels = _labels_of(row)
    return balanced_score(outcomes, labels) if labels and _dominates(labels) else None


def _is_balanced_by_default(rows: Sequence[Row]) -> bool:
    """A plan decides. Without one, it takes every model having been trained or evaluated with --balanced."""
    if plans := [study for row in rows for study in row.studies if study.planned or study.balanced]:
        return all(study.balanced for study in plans)
    return all(any(result.balanced for result in seed.results) for row in rows for seed in row.checkpoints)


def _labels_of(row: Row) -> str:
    return next((result.labels for seed in row.checkpoints for result in seed.results if result.labels), "")
