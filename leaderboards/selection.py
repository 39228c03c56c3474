"""Finding the rows that a user or a study means."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from bench.leaderboards.checkpoints import OUTER_PARAMETERS, grouped
from bench.leaderboards.rows import Row
from bench.leaderboards.study import Studies, Study
from bench.leaderboards.text import setting
from bench.methods import OUTER_OPTIMIZERS
from bench.records.paths import without_folders
from bench.row_words import row_words


def fits(words: str, row: Row, study: Study) -> bool:
    """Return whether a study's words mean this row, whatever other rows there are."""
    if row.repeat:
        return False
    run_names = {checkpoint.name for checkpoint in row.checkpoints}
    if listed := study.runs.get(words):
        return not run_names.isdisjoint(listed)
    return words in run_names or words == row.checkpoints[0].row or row_words(words).matches(row.settings)


def rows_meant(words: str, rows: Sequence[Row]) -> list[Row]:
    """Read the words in the first way that fits: as a key of `runs`, a label, a name, a run, or settings."""
    if any(words in study.runs for row in rows for study in row.studies):
        return [row for row in rows if any(words in study.runs and fits(words, row, study) for study in row.studies)]
    run_names = (words, PurePath(words).name)
    return (
        [row for row in rows if words == row.label]
        or [row for row in rows if words == row.name]
        or [row for row in rows if _squeezed(words) in (_squeezed(row.name), _squeezed(row.label))]
        or [row for row in rows if any(checkpoint.name in run_names for checkpoint in row.checkpoints)]
        or [row for row in rows if not row.repeat and row_words(words).matches(row.settings)]
    )


def with_studies(rows: Sequence[Row], studies: Studies, names: Mapping[str, str]) -> list[Row]:
    """Give each row its studies and its display name. A name is given only where it picks one row."""
    rows = [replace(row, studies=_studies_of(row, studies)) for row in rows]
    given: dict[Row, str] = {}
    for study in reversed(studies_in(rows)):
        given |= _named(study.names, [row for row in rows if study in row.studies])
    given |= _named(names, rows)
    shown = dict(given)
    for name, namesakes in grouped(given, lambda row: given[row]).items():
        if len(namesakes) > 1 and all(map(_repeats_a_side, namesakes)):
            shown |= {row: f"{name}, {setting('arch', row.settings.get('arch'))}" for row in namesakes}
    uses = Counter(shown.values())
    return [
        replace(row, display_name=shown[row], side_name=given[row]) if row in shown and uses[shown[row]] == 1 else row
        for row in rows
    ]


def repeats_of(side: str, rows: Sequence[Row]) -> list[Row]:
    """Return the rows that stand for one side of a question that was asked on several data sets or networks."""
    keys = [(key, study) for study in studies_in(rows) for key, asked in study.asked.items() if asked == side]
    return [row for key, study in keys for row in rows if study in row.studies and fits(key, row, study)]


def _repeats_a_side(row: Row) -> bool:
    return any(fits(key, row, study) for study in row.studies for key in study.asked)


def studies_in(rows: Sequence[Row]) -> list[Study]:
    return distinct(study for row in rows for study in row.studies)


def distinct(studies: Iterable[Study]) -> list[Study]:
    found: list[Study] = []
    for study in studies:
        if study not in found:
            found.append(study)
    return found


def unmatched_words(study: Study, boards: Sequence[Sequence[Row]]) -> list[str]:
    """List the words in a plan's pairs and names that fit no row of any board.

    Words that stand for listed runs are left out, since those runs may be still to come. So are the sides of earlier
    attempts, whose names a user may want to keep.
    """
    excused = {*study.runs, *study.asked.values(), *(words for attempt in study.attempts for words in attempt.pair)}
    rows = [row for board in boards for row in board]
    planned = [words for pair in study.planned for words in pair if not any(fits(words, row, study) for row in rows)]
    named = [words for words in study.names if not any(rows_meant(words, board) for board in boards)]
    return [words for words in dict.fromkeys(planned + named) if words not in excused]


def optimiser_pairs(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Pair each row whose outer optimiser clips with one that does not, and differs in nothing else but its tuning."""
    counted = sorted((row for row in rows if not row.repeat), key=lambda row: row.label)
    controls = [row for row in counted if row.settings.get("outer") in OUTER_OPTIMIZERS and not row.is_clipped]
    pairs = []
    for row in counted:
        if row.is_clipped:
            alike = [control for control in controls if row.differing(control) <= {"outer", *OUTER_PARAMETERS}]
            if alike:
                pairs.append((row, _most_like(row, alike)))
    return pairs


def _most_like(row: Row, others: Sequence[Row]) -> Row:
    """Prefer one that was tuned if the row was, and then the one with the fewest differences."""
    return min(others, key=lambda other: (bool(other.search) != bool(row.search), len(other.recipe ^ row.recipe)))


def _studies_of(row: Row, studies: Studies) -> list[Study]:
    return distinct(study for checkpoint in row.checkpoints for study in studies.get(checkpoint.model.sha256, []))


def _named(names: Mapping[str, str], rows: Sequence[Row]) -> dict[Row, str]:
    named: dict[Row, str] = {}
    for words, name in names.items():
        if repeats := repeats_of(words, rows):
            named |= dict.fromkeys(repeats, without_folders(name))
        elif len(meant := rows_meant(words, rows)) == 1:
            named[meant[0]] = without_folders(name)
    return named


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
