"""A paper's main table: a line for each method, and a group of columns for each data set, network and threat."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN
from bench.leaderboards.paper.columns import MARKS, ROBUST, Maker, column_of
from bench.leaderboards.paper.groups import Group, for_each, method_names, names_in_order
from bench.leaderboards.render.cells import mean_cells
from bench.leaderboards.render.table import MISSING, Cell, Column, Table, text_column
from bench.leaderboards.render.threats import WORST, across_threats
from bench.leaderboards.render.training import training_phrase
from bench.leaderboards.text import joined, once_each
from bench.wording import counted


def main_table(groups: Sequence[Group], makers: Mapping[str, Maker]) -> Table:
    names = names_in_order(_boards(groups))
    is_trained = any(row.runs for group in groups for row in group.rows.values())
    columns = [text_column("Method" if is_trained else "Model", names, names=True)]
    for group in groups:
        for column in filter(None, (column_of(make, group) for make in makers.values())):
            cells = dict(zip(group.rows, column.cells, strict=True))
            columns.append(_on_lines(column, cells, names, group.heading))
    if ROBUST in makers:
        columns += _worst_case_columns(groups, names)

    boards = _boards(groups)
    data = joined(once_each(board.data for board in boards))
    alerts = [
        f"† {name}{_where(group)} is in doubt. {' '.join(flag.message for flag in row.doubts)}"
        for group in groups
        for name, row in group.rows.items()
        if row.doubts
    ]
    return Table(
        f"Accuracy (%) on {data}{', as the mean over classes' if all(board.balanced for board in boards) else ''}",
        " ".join([*_protocol(groups, makers), *_how_to_read(groups, columns)]),
        columns,
        notes=once_each(warning for board in boards for warning in board.warnings),
        alerts=alerts,
    )


def averaged_over(group: Group) -> str:
    return "classes" if group.board.balanced else "examples"


def seeds_phrase(group: Group) -> str:
    counts = sorted(len(row.checkpoints) for row in group.rows.values())
    return counted(counts[-1], "seed") if counts[0] == counts[-1] else f"{counts[0]} to {counts[-1]} seeds"


def trials_phrase(group: Group) -> str:
    counts = sorted(row.search.trials if row.search else 0 for row in group.rows.values() if row.runs) or [0]
    return counted(counts[-1], "trial") if counts[0] == counts[-1] else f"{counts[0]} to {counts[-1]} trials"


def _boards(groups: Sequence[Group]) -> list[Board]:
    return list(dict.fromkeys(group.board for group in groups))


def _where(group: Group) -> str:
    return f" ({group.heading})" if group.heading else ""


def _on_lines(column: Column, cells: Mapping[str, Cell], names: Sequence[str], group: str) -> Column:
    return replace(column, cells=[cells.get(name, MISSING) for name in names], group=group)


def _worst_case_columns(groups: Sequence[Group], names: Sequence[str]) -> Iterator[Column]:
    """Yield a column for each data set and network whose models met several threats."""
    for found in across_threats(_boards(groups)):
        worst = {row.checkpoints[0].identity: row for row in found.rows if WORST in row.scores}
        for group in (group for group in groups if group.board is found.boards[0]):
            rows = {
                name: worst[seed.identity]
                for name, row in group.rows.items()
                for seed in row.checkpoints
                if seed.identity in worst
            }
            cells = mean_cells(list(rows.values()), [row.scores[WORST] for row in rows.values()])
            cells = [
                replace(cell, text=f"† {cell.text}") if row.doubts else cell
                for cell, row in zip(cells, rows.values(), strict=True)
            ]
            column = Column("Worst case", [], meaning="the examples that survive every threat")
            heading = ", ".join(fact for fact in group.facts[:2] if fact and fact in group.heading)
            if rows:
                yield _on_lines(column, dict(zip(rows, cells, strict=True)), names, heading)


def _protocol(groups: Sequence[Group], makers: Mapping[str, Maker]) -> Iterator[str]:
    """Yield the sentences that say how the models were trained and tested."""
    examples = for_each(groups, lambda group: counted(group.board.examples, "test example"))
    threats = {group.board.threat for group in groups}
    yield f"Tested on {examples}{f', under {threats.pop()}' if len(threats) == 1 else ''}."
    if len({group.board.balanced for group in groups}) > 1:
        yield f"Accuracy is the mean over {for_each(groups, averaged_over)}."
    attacked = [group for group in groups if group.board.ranked_by not in (None, CLEAN)]
    if attacked and not {ROBUST, "difference"}.isdisjoint(makers):
        measure = for_each(attacked, lambda group: group.board.criterion.measure if group.board.criterion else "")
        yield f"Robust accuracy is by {measure}."
    if trained := [group for group in groups if any(row.runs for row in group.rows.values())]:
        yield f"Trained: {training_phrase({row: group.board for group in trained for row in group.rows.values()})}."
        if len(details := {group.details for group in groups}) == 1 and details != {""}:
            yield f"Every row has {details.pop()}."
        if any(row.search for group in trained for row in group.rows.values()):
            yield f"Each method was tuned in {for_each(trained, trials_phrase)}, on held-out training examples."
        else:
            yield "No method was tuned."
    if any(len(row.checkpoints) > 1 for group in groups for row in group.rows.values()):
        yield f"Mean ± standard deviation over {for_each(groups, seeds_phrase)}."
    elif trained:
        yield "Each figure is of one seed."


def _how_to_read(groups: Sequence[Group], columns: Sequence[Column]) -> Iterator[str]:
    cells = [cell for column in columns if column.numeric for cell in column.cells]
    meanings = {column.heading: column.meaning for column in columns if column.meaning and column.heading != "Natural"}
    yield from (f"{heading}: {meaning}." for heading, meaning in meanings.items())
    if any(cell.best for cell in cells):
        yield "Bold is the highest mean, which is no verdict."
    if marks := [f"{mark} {word}" for word, mark in MARKS.items() if any(mark in cell.text for cell in cells)]:
        pairs = [pair for group in groups for pair in group.pairs]
        names = method_names(_boards(groups))
        baselines = once_each(names[pair.control] for pair in pairs)
        against = baselines[0] if len(baselines) == 1 else "the row's baseline"
        scope = " Comparisons that were not planned are exploratory." if any(pair.exploratory for pair in pairs) else ""
        yield f"Verdicts against {against}, by 95% intervals: {', '.join(marks)}.{scope}"
