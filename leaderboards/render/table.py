"""A table as every format sees it: plain text, to be escaped by whoever writes it out."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Field:
    text: str
    aside: str = ""  # set smaller where the format can: a deviation, an interval, a row's details
    value: float | None = None  # to sort by
    best: bool = False

    @property
    def whole(self) -> str:
        return f"{self.text} {self.aside}".strip()


MISSING = Field("–")


@dataclass(frozen=True)
class Column:
    heading: str
    fields: list[Field]
    numeric: bool = True
    minor: bool = False  # left out of a narrow terminal
    on_phone: bool = True  # false where it would push the deciding column off the screen
    meaning: str = ""
    prose: bool = False  # goes below the table where width is short


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: list[Column]
    notes: list[str] = dataclasses.field(default_factory=list)
    row_ids: list[str] = dataclasses.field(default_factory=list)  # of the board's rows that the lines are about
    terms: dict[str, str] = dataclasses.field(default_factory=dict)  # abbreviations in the body

    @property
    def glossary(self) -> dict[str, str]:
        return {column.heading: column.meaning for column in self.columns if column.meaning} | self.terms

    @property
    def rows(self) -> list[tuple[Field, ...]]:
        return list(zip(*(column.fields for column in self.columns), strict=True))

    def top(self, count: int = 10) -> "Table":
        if len(self.rows) <= count:
            return self
        columns = [replace(column, fields=column.fields[:count]) for column in self.columns]
        note = f"The first {count} of {len(self.rows)} rows; index.html has them all."
        return replace(self, columns=columns, notes=[*self.notes, note])

    def with_prose_below(self) -> "Table":
        notes = []
        for place, name in enumerate(self.columns[0].fields):
            said = [(own.heading, own.fields[place]) for own in self.columns if own.prose]
            if sentences := [f"{heading}: {field.whole}." for heading, field in said if field is not MISSING]:
                notes.append(" ".join([f"{name.whole}.", *sentences]))
        return replace(self, columns=[own for own in self.columns if not own.prose], notes=notes + self.notes)

    def lines(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The body for a text format; `bold` wraps the best values, as in "**%s**"."""
        return [
            [f"{(bold if field.best else '%s') % escape(field.text)} {escape(field.aside)}".strip() for field in row]
            for row in self.rows
        ]
