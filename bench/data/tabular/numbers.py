"""Numbers as spreadsheets write them: with a decimal point or comma, separators of thousands, and a unit."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from bench.data.tabular.cells import Cells
from bench.errors import UsageError

MISSING = re.compile(r"|#.*[!?]|#?n/?a|<na>|nan|null|none|[-–—?.]", re.IGNORECASE)
_WITH_UNIT = re.compile(
    r"(?P<sign>[-+−]?)(?P<currency>[$€£¥]?) ?(?P<digits>-?[.,]?\d(?:[\d.,'’ \u202f]*\d)?\.?(?:[eE][-+]?\d+)?)"
    r"(?P<unit> ?[%$€£¥]| [^\W\d]\S*)?"
)
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 is about one, or about a thousand.
_OTHER_MARK = {".": ",", ",": "."}
# These are the numbers that can be written with each decimal mark.
_WRITTEN_WITH = {
    mark: re.compile(rf"-?(\d*|[1-9]\d{{0,2}}([{other}'’ \u202f]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in _OTHER_MARK.items()
}
_CELLS_SAMPLED = 2000


def mostly_numbers(cells: Sequence[str]) -> bool:
    """Say whether a column holds numbers, even if some of its cells are missing or mistyped."""
    present = [cell for cell in _sample(cells) if not MISSING.fullmatch(cell)]
    return 2 * sum(_is_number(cell) for cell in present) > len(present)


def all_numbers(cells: Iterable[str]) -> bool:
    return all(_is_number(cell) or MISSING.fullmatch(cell) for cell in set(cells))


def read_numbers(table: Cells, titles: Sequence[str]) -> dict[str, NDArray[np.float64]]:
    """Read these columns. Where a column does not show its decimal mark, the others may."""
    marks = {mark for title in titles for mark in _decimal_marks(_sample(table.columns[title]))}
    return {title: _column(table, title, marks) for title in titles}


def _column(table: Cells, title: str, marks_of_table: set[str]) -> NDArray[np.float64]:
    cells = table.columns[title]
    if marks_of_table == {"."}:
        with suppress(ValueError):  # This is the usual case, and many times quicker.
            if np.isfinite(values := np.array(cells, dtype=np.float64)).all():
                return values
    counts = Counter(cells)
    style = _Style(counts, marks_of_table)
    numbers = {}
    for cell in counts:
        try:
            numbers[cell] = style.read(cell)
        except ValueError as error:
            raise UsageError(f"{table.place(cells.index(cell), title)}: {error}") from None
    return np.array([numbers[cell] for cell in cells], dtype=np.float64)


class _Style:
    """How one column writes its numbers, as far as its unambiguous cells show."""

    def __init__(self, counts: Counter[str], marks_of_table: set[str]) -> None:
        matches = [match for cell in counts if (match := _WITH_UNIT.fullmatch(cell))]
        digits = [match["digits"] for match in matches]
        marks = Counter(_decimal_marks(counts))
        self.mark: str | None = None
        if marks:
            self.mark = marks.most_common(1)[0][0]
        elif len(marks_of_table) == 1:
            (self.mark,) = marks_of_table
        elif not marks_of_table and all("." in number for number in digits):
            self.mark = "."  # If these were thousands, every value would be off by one factor, which changes nothing.
        self.groups_thousands = any(number.count(".") + number.count(",") > 1 for number in digits)
        self.unit = Counter(map(_unit, matches)).most_common(1)[0][0] if matches else ""

    def read(self, cell: str) -> float:
        if MISSING.fullmatch(cell):
            found = f"the value is missing ('{cell}')" if cell else "the value is missing"
            raise ValueError(f"{found}. Fill it in, remove the row, or leave the column out with --ignore.")
        match = _WITH_UNIT.fullmatch(cell)
        if not match or not _is_number(cell):
            raise ValueError(
                f"'{cell}' is no number, unlike the rest of its column. Correct it, or name the column in --fixed if "
                "it holds a few categories."
            )
        if _unit(match) != self.unit:
            raise ValueError(f"'{cell}' has another unit than the rest of its column. Convert it.")
        value = self._value(match["digits"])
        if not math.isfinite(value):
            raise ValueError(f"'{cell}' is too large to compute with.")
        if match["sign"] in ("-", "−"):
            value = -value
        return value / 100 if self.unit == "%" else value  # A workbook stores 45% as 0.45 too.

    def _value(self, digits: str) -> float:
        ambiguous = _AMBIGUOUS.fullmatch(digits)
        if ambiguous and ambiguous[1] != self.mark and not self.groups_thousands:
            decimal, thousands = digits.replace(",", ".") + "0", digits.replace(ambiguous[1], "")
            raise ValueError(
                f"'{digits}' could mean {decimal} or {thousands}. Save the table with decimal points and no separators "
                "of thousands, or as .xlsx."
            )
        mark = self.mark or "."
        if not _WRITTEN_WITH[mark].fullmatch(digits):
            found, usual = ("comma", "point") if mark == "." else ("point", "comma")
            raise ValueError(f"'{digits}' has a decimal {found}, but other cells of its column have a {usual}.")
        return float(re.sub(rf"[{_OTHER_MARK[mark]}'’ \u202f]", "", digits).replace(",", "."))


def _decimal_marks(cells: Iterable[str]) -> list[str]:
    """List the decimal mark of each cell that can be read with only one of the two."""
    marks = []
    for cell in cells:
        if match := _WITH_UNIT.fullmatch(cell):
            fitting = [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(match["digits"])]
            if len(fitting) == 1:
                marks += fitting
    return marks


def _is_number(cell: str) -> bool:
    match = _WITH_UNIT.fullmatch(cell)
    return match is not None and any(pattern.fullmatch(match["digits"]) for pattern in _WRITTEN_WITH.values())


def _unit(match: re.Match[str]) -> str:
    return (match["currency"] or match["unit"] or "").strip()


def _sample(cells: Sequence[str]) -> Sequence[str]:
    return cells[:: 1 + len(cells) // _CELLS_SAMPLED]
