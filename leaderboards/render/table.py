"""A table as every format sees it: plain text, to be escaped by whoever writes it out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""  # set smaller where the format can: a deviation, an interval, a row's details
    value: float | None = None  # to sort by
    best: bool = False


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[Cell]
    numeric: bool = True
    minor: bool = False  # left out of a narrow terminal
    on_phone: bool = True  # false where it would push the deciding column off the screen


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def top(self, count: int = 10) -> "Table":
        if len(self.rows) <= count:
            return self
        columns = [replace(column, cells=column.cells[:count]) for column in self.columns]
        note = f"The first {count} of {len(self.rows)} rows; index.html has them all."
        return replace(self, columns=columns, notes=[*self.notes, note])

    def lines(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The body for a text format; `bold` wraps the best values, as in "**%s**"."""
        return [
            [f"{(bold if cell.best else '%s') % escape(cell.text)} {escape(cell.aside)}".strip() for cell in row]
            for row in self.rows
        ]
