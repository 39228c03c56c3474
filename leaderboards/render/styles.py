"""The colour, dashes and mark of each row, which are the same in every plot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bench.leaderboards.boards import Board
from bench.leaderboards.render.chart import Style
from bench.leaderboards.rows import Row
from bench.methods import OUTER_OPTIMIZERS

Styles = dict[Row, Style]
GREY = Style("#808a96")
_COLOURS = [
    "#2f74d0",
    "#e07b12",
    "#1a9c6b",
    "#c9479a",
    "#8461d6",
    "#b39500",
    "#12a3b8",
    "#d6453d",
    "#8a6a4f",
    "#6b9e1f",
]
# Dashes and marks tell rows apart in black and white too.
_VARIANTS = [
    GREY,
    replace(GREY, dashes=(3.5, 2), corners=4, angle=45),
    replace(GREY, dashes=(1, 2), corners=4),
    replace(GREY, dashes=(5, 2, 1, 2), corners=3),
    replace(GREY, dashes=(8, 3), corners=3, angle=180),
    replace(GREY, dashes=(5, 2, 1, 2, 1, 2), corners=5),
]


def line_style(of_a_row: Style, number: int) -> Style:
    """A line that joins several rows keeps the dashes and mark of their optimiser, and gets a colour of its own."""
    return replace(of_a_row, colour=_COLOURS[number % len(_COLOURS)])


def row_styles(boards: Sequence[Board]) -> Styles:
    return styles_of([board.rows for board in boards])


def styles_of(rows_by_board: Sequence[Sequence[Row]]) -> Styles:
    """A recipe looks the same on every board, whatever its rank. Rows that differ in their optimiser share a colour."""
    families = {}
    for rows in rows_by_board:
        seen: Counter[tuple[str, str]] = Counter()
        for row in sorted(rows, key=lambda row: row.label):
            families[row] = (not row.runs, row.method, seen[row.method, row.outer])
            seen[row.method, row.outer] += 1
    places = {family: place for place, family in enumerate(sorted(set(families.values())))}
    usual_outer = next(iter(OUTER_OPTIMIZERS.values())).title
    outers = [usual_outer, *sorted({row.outer for row in families} - {usual_outer, ""})]

    styles = {}
    for row, family in families.items():
        times_round, colour = divmod(places[family], len(_COLOURS))
        variant = times_round * len(outers) + outers.index(row.outer or usual_outer)
        styles[row] = replace(_VARIANTS[variant % len(_VARIANTS)], colour=_COLOURS[colour])
    return styles
