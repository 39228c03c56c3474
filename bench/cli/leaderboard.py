"""bench leaderboard: rank stored results, and write them as tables and a page."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.table
    from rich.console import Console, JustifyMethod
    from rich.text import Text

    from bench.leaderboards.generating import Report
    from bench.leaderboards.render.table import Column, Table

WIDE_TERMINAL = 110  # A narrower terminal leaves out the minor columns.
MOST_COLUMNS_UNSTACKED = 6  # With more, a narrow terminal puts each deviation below its figure.
FOLDED_WIDTH = 15  # A name is never folded to fewer characters than this.
MOST_LINES = 60  # The files have the rest of a table.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, help="the folder for the tables and page (default: <first path>/leaderboard)"
    )
    add_board_arguments(parser)
    parser.add_argument("--check", action="store_true", help="write nothing; exit with 1 if the files are stale")


def add_board_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that say which results to read, and how to rank and name their rows."""
    parser.add_argument(
        "paths", nargs="*", type=Path, default=[Path("runs")], help="result files, or folders to search (default: runs)"
    )
    parser.add_argument("--baseline", metavar="ROW", help="the row that all others are held against (the top one)")
    parser.add_argument(
        "--name", nargs=2, action="append", default=[], metavar=("ROW", "NAME"), help="display a row under this name"
    )
    add_balanced_flag(parser)


def add_balanced_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--balanced",
        action=BooleanOptionalAction,
        help="take accuracy as the mean over classes (as the runs were planned or evaluated)",
    )


def run(args: Namespace) -> int:
    from rich.console import Console

    from bench.leaderboards.generating import leaderboard

    first = args.paths[0]
    out = args.out or (first.parent if first.is_file() else first) / "leaderboard"
    report = leaderboard(
        args.paths, out, check=args.check, baseline=args.baseline, names=dict(args.name), balanced=args.balanced
    )
    console = Console(stderr=args.json)
    if args.check:
        lines = [f"Stale: {path}" for path in report.stale]
        lines.append("Run the same command without --check to update." if lines else f"{out} is up to date.")
        console.out("\n".join(lines), highlight=False)
    else:
        show(report, console)
    if args.json:
        sys.stdout.write(json.dumps(report.to_dict()) + "\n")
    return 1 if report.stale else 0


def show(report: Report, console: Console) -> None:
    """Print the tables that hold news, and then each board's answer, where a terminal's reader looks first."""
    from rich.text import Text

    from bench.leaderboards.render.answer import answer
    from bench.leaderboards.render.contents import board_tables
    from bench.leaderboards.render.threats import threat_tables
    from bench.leaderboards.render.training import what_was_trained
    from bench.leaderboards.text import plain

    for board in report.boards:
        for table in board_tables(board):
            if table.in_terminal:
                show_table(table.top(MOST_LINES), console)
    for table in threat_tables(report.boards):
        show_table(table.top(MOST_LINES), console)
    for board in report.boards:
        found = answer(board)
        console.print()
        console.print(Text(plain(f"{board.title}. {found.question}"), style="bold"))
        for line in filter(None, [what_was_trained(board), found.summary, *found.findings]):
            console.print(Text(plain(line)))
        for warning in board.warnings:
            console.print(Text(plain(warning), style="yellow"))
    for sentence in report.conclusions:
        console.print(Text(f"\n{plain(sentence)}", style="bold"))
    if report.out and report.written:
        page = report.out / "index.html"
        console.out(
            f"\nWrote {page}, which has all tables, with Markdown, LaTeX, CSV, JSON and plots.", highlight=False
        )


def show_table(table: Table, console: Console) -> None:
    from rich.text import Text

    from bench.leaderboards.text import plain

    console.print()
    console.print(Text(plain(table.title), style="bold underline"), Text(plain(table.caption)), sep="\n")
    for grid in _grids(table, console.width):
        console.print(grid)
    for alert in table.alerts:
        console.print(Text(plain(alert), style="red"))
    for note in table.notes:
        console.print(Text(plain(note), style="dim"))


def _grids(table: Table, width: int) -> Iterator[rich.table.Table]:
    """Names fold but figures never do: columns that do not fit go on in a further grid, beside the same names."""
    import rich.table
    from rich import box

    narrow = width < WIDE_TERMINAL
    gap = 1 if narrow else 3
    columns = [column for column in table.columns if not (narrow and column.minor)]
    stacked = narrow and len(columns) > MOST_COLUMNS_UNSTACKED
    texts = [_texts(column, stacked) for column in columns]
    widths = [max(line.cell_len for text in column for line in text.split()) for column in texts]
    folds = [not column.numeric and size > FOLDED_WIDTH for column, size in zip(columns, widths, strict=True)]
    needs = [gap + (FOLDED_WIDTH if fold else size) for fold, size in zip(folds, widths, strict=True)]

    # The columns up to the names are repeated in every grid.
    repeated = next(index for index, column in enumerate(columns) if column.names) + 1
    parts = [list(range(repeated))]
    for index in range(repeated, len(columns)):
        overflows = sum(needs[shown] for shown in [*parts[-1], index]) - gap > width
        if overflows and len(parts[-1]) > repeated:
            parts.append(list(range(repeated)))
        parts[-1].append(index)
    for part in parts:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap // 2))
        for index in part:
            side: JustifyMethod = "right" if columns[index].numeric else "left"
            grid.add_column(texts[index][0], justify=side, overflow="fold", no_wrap=not folds[index])
        for line in zip(*(texts[index][1:] for index in part), strict=True):
            grid.add_row(*line)
        yield grid


def _texts(column: Column, stacked: bool) -> list[Text]:
    """Return the heading and then the cells. If they are stacked, each takes more lines and less width."""
    from rich.text import Text

    from bench.leaderboards.text import plain

    space = "\n" if stacked else " "
    texts = [Text(plain(column.heading).replace(" ", space))]
    for cell in column.cells:
        aside = space + plain(cell.aside) if cell.aside else ""
        texts.append(Text.assemble((plain(cell.text), "bold" if cell.best else ""), (aside, "dim")))
    return texts
