"""bench leaderboard: rank stored results, and write them as tables and a page."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.table
    from rich.console import Console, JustifyMethod
    from rich.text import Text

    from bench.leaderboards.generating import Report
    from bench.leaderboards.render.table import Column, Table

WIDE = 110  # terminal columns from which every table column is shown
ROWS = 60  # the files have the rest
NAME = 15  # the least width that a name is folded to


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=Path, default=[Path("runs")], help="result files, or folders to search (default: runs)"
    )
    parser.add_argument(
        "--out", type=Path, help="the folder for the tables and page (default: <first path>/leaderboard)"
    )
    parser.add_argument("--baseline", metavar="ROW", help="the row that all others are held against (the top one)")
    parser.add_argument(
        "--name", nargs=2, action="append", default=[], metavar=("ROW", "NAME"), help="display a row under this name"
    )
    parser.add_argument("--check", action="store_true", help="write nothing; exit with 1 if the files are stale")


def run(args: Namespace) -> int:
    from rich.console import Console

    from bench.leaderboards.generating import leaderboard

    first = args.paths[0]
    out = args.out or (first.parent if first.is_file() else first) / "leaderboard"
    report = leaderboard(args.paths, out, check=args.check, baseline=args.baseline, names=dict(args.name))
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
    from rich.text import Text

    from bench.leaderboards.render.profile import threat_tables
    from bench.leaderboards.render.published import published_tables
    from bench.leaderboards.render.ranking import board_tables
    from bench.leaderboards.render.verdicts import answer
    from bench.leaderboards.text import plain

    for board in report.boards:
        ranking, *others = board_tables(board)
        show_table(ranking.top(ROWS), console, board.warnings)
        for table in [*(table.top(ROWS) for table in others), *(table.top(8) for table in published_tables(board))]:
            show_table(table, console)
    for table in threat_tables(report.boards):
        show_table(table.top(ROWS), console)
    for board in report.boards:  # last, where a terminal's reader looks first
        found = answer(board)
        lines = (Text(plain(line)) for line in [found.summary, *found.findings])
        console.print("", Text(plain(f"{board.title}. {found.question}"), style="bold"), *lines, sep="\n")
    if report.out and report.written:
        console.out(
            f"\nWrote {report.out / 'index.html'}, with Markdown, LaTeX, CSV, JSON and PDF plots.", highlight=False
        )


def show_table(table: Table, console: Console, warnings: Sequence[str] = ()) -> None:
    from rich.text import Text

    from bench.leaderboards.text import plain

    console.print()
    console.print(Text(plain(table.title), style="bold underline"), Text(plain(table.caption)), sep="\n")
    for warning in warnings:
        console.print(Text(plain(warning), style="yellow"))
    for grid in _grids(table, console.width):
        console.print(grid)
    for notes, style in ((table.alerts, "red"), (table.notes, "dim")):
        for note in notes:
            console.print(Text(plain(note), style=style))


def _grids(table: Table, width: int) -> Iterator[rich.table.Table]:
    """Names fold but figures never do: those that do not fit go on in a second grid, beside the same names."""
    import rich.table
    from rich import box

    narrow = width < WIDE
    gap = 1 if narrow else 3
    columns = [column for column in table.columns if not (narrow and column.minor)]
    stacked = narrow and len(columns) > 6
    texts = [_texts(column, stacked) for column in columns]
    widths = [max(line.cell_len for text in column for line in text.split()) for column in texts]
    folds = [not column.numeric and size > NAME for column, size in zip(columns, widths, strict=True)]
    needs = [gap + (NAME if fold else size) for fold, size in zip(folds, widths, strict=True)]

    first_figure = next((index for index, column in enumerate(columns) if index and column.numeric), 1)
    parts = [list(range(first_figure + 1))]
    for index in range(first_figure + 1, len(columns)):
        if sum(needs[shown] for shown in [*parts[-1], index]) - gap > width:
            parts.append(list(range(first_figure)))
        parts[-1].append(index)
    for part in parts:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap // 2))
        for index in part:
            side: JustifyMethod = "right" if columns[index].numeric else "left"
            grid.add_column(texts[index][0], justify=side, overflow="fold", no_wrap=not folds[index])
        for row in zip(*(texts[index][1:] for index in part), strict=True):
            grid.add_row(*row)
        yield grid


def _texts(column: Column, stacked: bool) -> list[Text]:
    """The heading, then the cells. Stacked, each takes more lines and less width."""
    from rich.text import Text

    from bench.leaderboards.text import plain

    space = "\n" if stacked else " "
    texts = [Text(plain(column.heading).replace(" ", space))]
    for field in column.fields:
        aside = space + plain(field.aside) if field.aside else ""
        texts.append(Text.assemble((plain(field.text), "bold" if field.best else ""), (aside, "dim")))
    return texts
