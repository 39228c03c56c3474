"""LaTeX tables that fit an ordinary page in 9-point type, without scaling.

Words wrap and figures never do. Columns that do not fit go on in a further block below, beside the same names, and
lines that do not fit go on in a further float. Widths are estimates in points, for Computer Modern, which is wider than
the Times of most conferences.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby

from bench.leaderboards.render.latex import definitions, escaped
from bench.leaderboards.render.table import MISSING, Cell, Column, Table
from bench.leaderboards.text import plain

# These are the widths of LaTeX's `article`: its text with one column, and a column of two.
PAGE_WIDTH, COLUMN_WIDTH = 345.0, 229.0
_PADDING = 8.0  # The space between two columns.
_NARROWEST_TEXT = 72.0  # Words are not wrapped into less than this.
_PAGE_LINES = 47  # A float holds this many lines, with its caption and notes.
_FEWEST_LINES = 12  # Even below a long caption, a float has room for this many.
_LETTER_WIDTHS = (
    dict.fromkeys("ijl.,:;!'|[] ", 3.0)
    | dict.fromkeys("frst()-_", 3.7)
    | dict.fromkeys("+−±=≈✓%&#@<>×mw", 7.7)
    | dict.fromkeys("MW∞", 9.5)
    | dict.fromkeys("0123456789↑↓–/acegoz", 4.7)
)
_OTHER_LETTER, _CAPITAL, _BOLD = 5.2, 7.2, 1.16
_BREAKS_AFTER = re.compile(r"(\\_|[:,/=])(?=\w)")  # A long name of a file or function may wrap at these.


@dataclass(frozen=True)
class _Block:
    """One tabular: some columns, and some of their lines."""

    columns: list[Column]
    widths: list[float]

    @property
    def width(self) -> float:
        return sum(self.widths) + _PADDING * (len(self.widths) - 1)

    @property
    def heights(self) -> list[int]:
        """Return for each of its lines how many lines of print it takes."""
        wrapped = [
            [_lines_of(cell, width) for cell in column.cells]
            for column, width in zip(self.columns, self.widths, strict=True)
        ]
        return [max(line) for line in zip(*wrapped, strict=True)]

    @property
    def height(self) -> int:
        headings = [_lines_of(Cell(group), width) for group, _, width in self.groups if group]
        return sum(self.heights) + max(headings, default=0) + 2

    @property
    def groups(self) -> Iterator[tuple[str, int, float]]:
        """Yield each group's heading, its number of columns and its width."""
        for group, members in groupby(zip(self.columns, self.widths, strict=True), lambda member: member[0].group):
            widths = [width for _, width in members]
            yield group, len(widths), sum(widths) + _PADDING * (len(widths) - 1)

    def lines(self, start: int, stop: int) -> "_Block":
        return replace(self, columns=[replace(column, cells=column.cells[start:stop]) for column in self.columns])


def fitted_table(table: Table, label: str) -> str:
    """Write a table as one float, or as several if it is longer than a page. The first one has the `label`."""
    caption, notes = f"{table.title}. {table.caption}", " ".join([*table.alerts, *table.notes])
    room = max(_PAGE_LINES - _lines_of(Cell(caption + notes), PAGE_WIDTH), _FEWEST_LINES)
    blocks = [part for columns in _side_by_side(table.columns) for part in _no_higher_than(room, _sized(columns))]
    floats: list[list[_Block]] = [[]]
    for block in blocks:
        if floats[-1] and sum(other.height for other in [*floats[-1], block]) > room:
            floats.append([])
        floats[-1].append(block)

    # In a document of one column, table* is the same as table. A long caption needs the whole width too.
    is_wide = max(block.width for block in blocks) > COLUMN_WIDTH or sum(block.height for block in blocks) > room / 2
    environment = "table*" if is_wide else "table"
    lines = []
    for number, held in enumerate(floats, start=1):
        lines += [rf"\begin{{{environment}}}[tp]", r"\centering", *definitions(table)]
        if number == 1:
            lines.append(rf"\caption{{{breakable(caption)}}}\label{{{label}}}")
        else:
            lines.append(rf"\caption{{{breakable(table.title)}, continued.}}\label{{{label}-part{number}}}")
        lines.append(rf"\smallskip\fontsize{{9}}{{11}}\selectfont\setlength{{\tabcolsep}}{{{_PADDING / 2:g}pt}}")
        lines.append("\n\\par\\medskip\n".join(map(_tabular, held)))
        if notes and number == len(floats):
            lines.append(rf"\par\smallskip{{\raggedright {breakable(notes)}\par}}")
        lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def breakable(text: str) -> str:
    """Escape text, and let its long names wrap."""
    words = plain(text).split(" ")
    return " ".join(
        _BREAKS_AFTER.sub(_with_break, escaped(word)) if _text_width(word) > _NARROWEST_TEXT else escaped(word)
        for word in words
    )


def _with_break(found: re.Match[str]) -> str:
    is_in_a_number = found[1] in ",/" and found.string[found.end()].isdigit()
    return found[1] if is_in_a_number else rf"{found[1]}\allowbreak{{}}"


def _side_by_side(columns: Sequence[Column]) -> list[list[Column]]:
    """Share the columns among blocks of a page's width. A group stays whole if it can."""
    repeated = max((place + 1 for place, column in enumerate(columns) if column.names), default=0)
    names, units = list(columns[:repeated]), list[list[Column]]()
    for group, members in groupby(columns[repeated:], lambda column: column.group):
        whole = list(members)
        units += [whole] if group and _fits([*names, *whole]) else [[column] for column in whole]
    blocks = [list(names)]
    for unit in units:
        if len(blocks[-1]) > repeated and not _fits([*blocks[-1], *unit]):
            blocks.append(list(names))
        blocks[-1] += unit
    return [_without_empty_lines(block, repeated) for block in blocks] if len(blocks) > 1 else blocks


def _without_empty_lines(columns: list[Column], repeated: int) -> list[Column]:
    """A method that was not run on a block's data sets needs no line there."""
    lines = zip(*(column.cells for column in columns[repeated:]), strict=True)
    kept = [any(cell is not MISSING for cell in line) for line in lines]
    return [replace(column, cells=list(compress(column.cells, kept))) for column in columns] if any(kept) else columns


def _fits(columns: list[Column]) -> bool:
    return _Block(columns, [_least_width(column) for column in columns]).width <= PAGE_WIDTH


def _sized(columns: list[Column]) -> _Block:
    """Give the columns of words what the others leave, each in proportion to what it still lacks."""
    least, full = [_least_width(column) for column in columns], [_full_width(column) for column in columns]
    spare, lacking = PAGE_WIDTH - _Block(columns, least).width, sum(full) - sum(least)
    share = min(max(spare, 0) / lacking, 1) if lacking else 1
    return _Block(columns, [low + share * (high - low) for low, high in zip(least, full, strict=True)])


def _no_higher_than(room: int, block: _Block) -> Iterator[_Block]:
    heights = block.heights
    start, room_for_lines = 0, room - (block.height - sum(heights))
    for place in range(1, len(heights)):
        if sum(heights[start : place + 1]) > room_for_lines:
            yield block.lines(start, place)
            start = place
    yield block.lines(start, len(heights))


def _tabular(block: _Block) -> str:
    wraps = [width < _full_width(column) - 0.01 for column, width in zip(block.columns, block.widths, strict=True)]
    kinds = [
        f"p{{{width:.0f}pt}}" if is_wrapped else "r" if column.numeric else "l"
        for column, width, is_wrapped in zip(block.columns, block.widths, wraps, strict=True)
    ]

    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(_cell, cells, wraps)) + r" \tabularnewline"

    lines = [rf"\begin{{tabular}}{{@{{}}{''.join(kinds)}@{{}}}}", r"\toprule", *_group_headings(block)]
    lines += [line([Cell(column.heading) for column in block.columns]), r"\midrule"]
    lines += map(line, zip(*(column.cells for column in block.columns), strict=True))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _group_headings(block: _Block) -> list[str]:
    headings, rules, first = [], [], 1
    for group, count, width in block.groups:
        text = breakable(group)
        if _text_width(group) > width:
            text = rf"\parbox[b]{{{width:.0f}pt}}{{\centering {text}\strut}}"
        last = first + count - 1
        kind = f"{'@{}' if first == 1 else ''}c{'@{}' if last == len(block.columns) else ''}"
        headings.append(rf"\multicolumn{{{count}}}{{{kind}}}{{{text}}}")
        if group:
            rules.append(rf"\cmidrule({'l' if last == len(block.columns) else 'lr'}){{{first}-{last}}}")
        first = last + 1
    return [" & ".join(headings) + r" \tabularnewline", " ".join(rules)] if rules else []


def _cell(cell: Cell, is_wrapped: bool) -> str:
    write = breakable if is_wrapped else escaped
    text = rf"\textbf{{{write(cell.text)}}}" if cell.best else write(cell.text)
    text = f"{text}{write(_after(cell))}"
    return rf"\raggedright {text}" if is_wrapped else text


def _after(cell: Cell) -> str:
    """A deviation follows its mean without a space, which saves a tenth of a table's width."""
    return cell.aside if not cell.aside or cell.aside.startswith("±") else f" {cell.aside}"


def _least_width(column: Column) -> float:
    full = _full_width(column)
    if column.numeric:
        return full
    pieces = [piece for cell in column.cells for piece in re.split(r"(?<=[-_:,/=])(?=[^\W\d])| ", cell.text)]
    return min(full, max(_NARROWEST_TEXT, *map(_text_width, [column.heading, *pieces])))


def _full_width(column: Column) -> float:
    return max(map(_cell_width, [Cell(column.heading), *column.cells]))


def _lines_of(cell: Cell, width: float) -> int:
    needed = _cell_width(cell)
    return 1 if needed <= width + 0.01 else math.ceil(1.1 * needed / width)  # Wrapped lines are not full.


def _cell_width(cell: Cell) -> float:
    return _text_width(cell.text) * (_BOLD if cell.best else 1) + _text_width(_after(cell))


def _text_width(text: str) -> float:
    return sum(_LETTER_WIDTHS.get(char, _CAPITAL if char.isupper() else _OTHER_LETTER) for char in text)
