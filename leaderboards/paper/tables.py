"""A paper's further tables: the differences with their verdicts, the ablations, and the tuning for an appendix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.leaderboards.boards import Board, conclusions_of
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.paper.columns import MARKS
from bench.leaderboards.paper.groups import Group, comparison_names, for_each, names_in_order
from bench.leaderboards.paper.main_table import seeds_phrase
from bench.leaderboards.render.ablation import ablation_tables
from bench.leaderboards.render.cells import count_column
from bench.leaderboards.render.pairs import difference_cell, pair_notes, verdict_cell
from bench.leaderboards.render.table import MISSING, Cell, Column, Table, text_column, without_empty
from bench.leaderboards.render.tuning import chosen_values, searched_values, tuning_tables
from bench.leaderboards.rows import Row
from bench.leaderboards.terms import fixed_settings
from bench.leaderboards.text import joined, setting
from bench.wording import counted


def differences_tables(boards: Sequence[Board], groups: Sequence[Group]) -> Iterator[Table]:
    compared = [group for group in groups if group.pairs]
    if not compared:
        return
    places, pairs = zip(*((group.heading, pair) for group in compared for pair in group.pairs), strict=True)
    names, baseline = comparison_names(boards, pairs)
    seeds = {pair.seeds for pair in pairs}
    columns = [
        text_column("Method" if baseline else "Comparison", names, names=True),
        text_column("On", list(places), names=True),
        *([count_column("Seeds", [pair.seeds for pair in pairs])] if len(seeds) > 1 else []),
        Column("Δ (95% interval)", [difference_cell(pair.robust) for pair in pairs]),
        Column("Verdict", [verdict_cell(pair, pair.verdict) for pair in pairs], numeric=False),
    ]
    measure = for_each(compared, lambda group: group.board.criterion.name if group.board.criterion else "")
    caption = f"Δ is in points of accuracy by {measure}, on the same test examples. "
    caption += f"The intervals cover the choice of test examples{'' if seeds == {1} else ' and of seeds'}."
    if len(seeds) == 1 and seeds != {1}:
        caption += f" Each side has at least {counted(min(seeds), 'seed')}."
    lines = [f"{name} ({place})" if place else name for name, place in zip(names, places, strict=True)]
    notes = [*conclusions_of(boards), *pair_notes(pairs), *_caveats(pairs, lines)]
    yield Table(f"Differences from {baseline}" if baseline else "Differences", caption, without_empty(columns), notes)


def _caveats(pairs: Sequence[Comparison], names: Sequence[str]) -> Iterator[str]:
    """Say each caveat once, with the lines that it is about. The table of the tuning has the settings."""
    concerned: dict[str, list[str]] = {}
    for pair, name in zip(pairs, names, strict=True):
        for caveat in pair.caveats(with_settings=False):
            concerned.setdefault(caveat, []).append(name)
    for caveat, lines in concerned.items():
        yield f"{'In every line' if len(lines) == len(pairs) else f'For {joined(lines)}'}, {caveat}."


def paper_ablation_tables(groups: Sequence[Group]) -> Iterator[Table]:
    """The ticks say what each line is, and a sign stands for its verdict, so that the table fits a page."""
    for group in groups:
        for table in ablation_tables(group.pairs):
            names, *columns, differences, verdicts = table.columns
            cells = [
                replace(cell, text=f"{MARKS[verdict.verdict]} {cell.text}") if verdict.verdict in MARKS else cell
                for cell, verdict in zip(differences.cells, verdicts.cells, strict=True)
            ]
            columns = [column if column.numeric else replace(column, names=True) for column in columns]
            if any(cell.text.endswith("†") for cell in names.cells):
                columns.insert(0, names)
            obstacles = [
                f"{name.text[0].upper()}{name.text[1:]}, there is {verdict.text}."
                for name, verdict in zip(names.cells, verdicts.cells, strict=True)
                if verdict.text.startswith("no verdict")
            ]
            signs = ", ".join(f"{mark} {word}" for word, mark in MARKS.items())
            examples = counted(group.board.examples, "example")
            caption = (
                f"Tested on {examples} of {group.board.title}, with {seeds_phrase(group)}. "
                f"{table.caption} Verdicts: {signs}. A difference without a sign is not settled."
            )
            columns.append(replace(differences, cells=cells))
            yield replace(table, caption=caption, columns=columns, alerts=obstacles)


def appendix_tuning_tables(boards: Sequence[Board], groups: Sequence[Group]) -> Iterator[Table]:
    """Yield for each group one line for every setting of every method that was tuned."""
    for group in groups:
        tuned = {name: row for name, row in group.rows.items() if row.search and not row.repeat}
        if not tuned:
            continue
        lines = [line for name in names_in_order(boards) if name in tuned for line in _tuning_lines(name, tuned[name])]
        names, settings, searched, chosen, trials, scores = map(list, zip(*lines, strict=True))
        columns = [
            Column("Method", names, numeric=False, names=True),
            Column("Setting", settings, numeric=False, names=True),
            Column("Searched", searched, numeric=False),
            Column("Chosen", chosen, numeric=False),
            Column("Trials", trials),
            Column("Score", scores),
        ]
        (whole_board,) = tuning_tables(group.board)
        notes = [note for note in whole_board.notes if not note.startswith("Headroom")]
        title = ", ".join(filter(None, [f"Tuning on {group.board.data}", *group.facts[1:]]))
        caption = "For each method: what was searched or fixed, what was chosen, and the score of that choice."
        yield Table(title, caption, columns, notes)


def _tuning_lines(name: str, row: Row) -> Iterator[tuple[Cell, ...]]:
    assert row.search
    lines = {key: (searched_values(row.search, key), chosen_values(row, key)) for key in row.tuned_values}
    lines |= {key: ("fixed", setting(key, value)) for key, value in fixed_settings(row).items()}
    about = [Cell(name), Cell(str(row.search.trials)), Cell(f"{row.search.validation:.2f}")]
    for key, (searched, chosen) in lines.items():
        yield about[0], Cell(key), Cell(searched) if searched else MISSING, Cell(chosen), *about[1:]
        about = [Cell("")] * len(about)  # Only a method's first line names it.
