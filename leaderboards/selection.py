"""Finding the rows that a user or a study means."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from bench.leaderboards.rows import Row
from bench.leaderboards.study import Studies, Study
from bench.records.paths import without_folders
from bench.row_words import row_words


def fits(words: str, row: Row, study: Study) -> bool:
    """Whether a study's words mean this row, whatever other rows there are."""
    if row.repeat:
        return False
    runs = study.runs.get(words)
    return any(own.name in (runs or [words]) for own in row.checkpoints) or (
        not runs and describes(words, row.settings)
    )


def with_studies(rows: Sequence[Row], studies: Studies, names: Mapping[str, str]) -> list[Row]:
    """Each row with its studies and its display name. A name is given only where it picks one row."""
    found = ([study for own in row.checkpoints for study in studies.get(own.model.sha256, [])] for row in rows)
    rows = [replace(row, studies=distinct(own)) for row, own in zip(rows, found, strict=True)]
    given: dict[Row, str] = {}
    for study in reversed(distinct(study for row in rows for study in row.studies)):
        given |= _named(study.names, [row for row in rows if study in row.studies])
    given |= _named(names, rows)
    uses = Counter(given.values())
    return [replace(row, display_name=given[row]) if uses[given.get(row, "")] == 1 else row for row in rows]


def _named(names: Mapping[str, str], rows: Sequence[Row]) -> dict[Row, str]:
    return {
        meant[0]: without_folders(name) for words, name in names.items() if len(meant := rows_meant(words, rows)) == 1
    }


def distinct(studies: Iterable[Study]) -> list[Study]:
    found: list[Study] = []
    for study in studies:
        found += [study] * (study not in found)
    return found


def rows_meant(words: str, rows: Sequence[Row]) -> list[Row]:
    """By the first that fits: a study's `runs`, a row's label or name, one of its runs, or its settings."""

    def squeezed(text: str) -> str:
        return "".join(text.casefold().split())

    if any(words in study.runs for row in rows for study in row.studies):
        return [row for row in rows if any(words in study.runs and fits(words, row, study) for study in row.studies)]
    path = PurePath(words)
    return (
        [row for row in rows if words == row.label]
        or [row for row in rows if words == row.name]
        or [row for row in rows if squeezed(words) in (squeezed(row.name), squeezed(row.label))]
        or [row for row in rows if any(own.name in (words, path.name) for own in row.checkpoints)]
        or [row for row in rows if not row.repeat and describes(words, row.settings)]
    )


def optimiser_pairs(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """ENGM and MSGD, in rows that differ in nothing else but what was tuned."""
    counted = sorted((row for row in rows if not row.repeat), key=lambda row: row.label)
    controls = [row for row in counted if row.settings.get("outer") == "msgd"]
    pairs = []
    for row in (row for row in counted if row.is_clipped):
        if alike := [control for control in controls if row.differing(control) <= {"outer", "alpha"}]:
            control = min(alike, key=lambda own: (bool(own.search) != bool(row.search), len(own.recipe ^ row.recipe)))
            pairs.append((row, control))
    return pairs


def describes(words: str, settings: Mapping[str, Any]) -> bool:
    return row_words(words).matches(settings)
