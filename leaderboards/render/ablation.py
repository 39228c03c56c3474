"""An ablation as a table: a tick for each part that a row has, and what the row gains or loses without the others."""

from collections.abc import Iterator, Sequence

from bench.leaderboards.checkpoints import CLEAN, grouped
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.render.cells import count_column, heading, mean_cells, with_dagger
from bench.leaderboards.render.pairs import difference_cell, pair_notes, verdict_cell
from bench.leaderboards.render.table import MISSING, Cell, Column, Table, text_column
from bench.leaderboards.text import once_each, setting
from bench.plugins.naming import parameter_value
from bench.row_words import PARTS, row_words

TICK = "✓"
_ABSENT = "–"


def ablation_tables(comparisons: Sequence[Comparison]) -> list[Table]:
    """Return a table for each data set and network on which a method was held against itself without its parts."""
    ablated = (pair for pair in comparisons if pair.lacked_part)
    return [_table(pairs) for pairs in grouped(ablated, lambda pair: pair.control).values()]


def _table(pairs: Sequence[Comparison]) -> Table:
    first = pairs[0]
    key, criterion = first.attack, first.control.criterion
    assert criterion
    rows = [first.control, *(pair.row for pair in pairs)]
    names = ["Full method", *(pair.variant for pair in pairs)]
    columns = [text_column("Row", list(map(with_dagger, names, rows)), names=True), *_tick_columns(pairs)]
    if len(set(seeds := [len(row.checkpoints) for row in rows])) > 1:
        columns.append(count_column("Seeds", seeds))
    for shown in once_each([CLEAN, key]):
        cells = mean_cells(rows, [row.scores[shown] for row in rows], bold=False)
        columns.append(Column(heading(shown), cells, on_phone=False))
    columns.append(Column(f"Δ {heading(key)}", [MISSING, *(difference_cell(pair.robust) for pair in pairs)]))
    columns.append(Column("Verdict", [MISSING, *(verdict_cell(pair, pair.verdict) for pair in pairs)], numeric=False))

    where = f" on {first.condition}" if first.condition else ""
    caption = (
        f"Accuracy (%) by {criterion.name}. Δ is the row minus the full method, in points, with its 95% interval. "
        "Where a row is worse, the part that it lacks helps."
    )
    title = f"Ablation of {first.side_names[1]}{where}"
    return Table(title, caption, columns, list(pair_notes(pairs)), [row.id for row in rows])


def _tick_columns(pairs: Sequence[Comparison]) -> Iterator[Column]:
    changes = [dict(_change(word, pair) for word in pair.lacked_part.split()) for pair in pairs]
    for part in once_each(part for changed in changes for part in changed):
        cells = [Cell(changed.get(part, TICK)) for changed in [{}, *changes]]
        yield Column(part, cells, numeric=False, on_phone=False)


def _change(word: str, pair: Comparison) -> tuple[str, str]:
    """Return the part of the full method that a word of --ablate is about, and what the row has in its place."""
    name, equals, value = word.partition("=")
    if equals and ":" not in name:
        return name, _ABSENT if parameter_value(value) in (0, None) else value
    for part in PARTS:  # A word such as msgd takes the place of the full method's ENGM.
        if row_words(word).matches({part: pair.row.settings.get(part)}):
            return setting(part, pair.control.settings.get(part)), _ABSENT
    return word, _ABSENT
