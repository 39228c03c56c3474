"""How a table's rows become vectors. A run stores this, so that any later table is read as its training rows were.

A vector has the number columns first, and then a 0 or 1 for each category of each text column, as `pandas.get_dummies`
orders them. For attacks and for our networks, each number is scaled so that its training range becomes [0, 1].
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from bench.data.columns import commonest_spellings, plain_spelling
from bench.data.tabular.cells import Cells
from bench.data.tabular.numbers import read_numbers
from bench.errors import ModelError, UsageError
from bench.threats import Table
from bench.wording import cause, listing

Rows = NDArray[np.float64]


@dataclass(frozen=True)
class NumberColumn:
    title: str
    low: float  # The range is that of the training rows.
    high: float


@dataclass(frozen=True)
class TextColumn:
    title: str
    categories: tuple[str, ...]

    @classmethod
    def of(cls, title: str, cells: Sequence[str]) -> "TextColumn":
        """Take a category's commonest spelling, so that Male and male are one."""
        return cls(title, tuple(sorted(commonest_spellings(Counter(filter(None, cells))).values())))

    def codes(self, table: Cells) -> NDArray[np.int64]:
        """Give each row the number of its category."""
        cells = table.columns[self.title]
        known = {plain_spelling(category): code for code, category in enumerate(self.categories)}
        code_of = {cell: known.get(plain_spelling(cell), -1) for cell in set(cells)}
        codes = np.array([code_of[cell] for cell in cells], dtype=np.int64)
        if (codes >= 0).all():
            return codes
        row = int(codes.argmin())
        place = table.place(row, self.title)
        if not cells[row]:
            raise UsageError(
                f"{place}: the value is missing. Fill it in, perhaps with 'unknown', remove the row, or leave the "
                "column out with --ignore."
            )
        raise UsageError(
            f"{place}: the model's training had no category '{cells[row]}', only {listing(self.categories)}. "
            "Correct it, or remove the row."
        )


@dataclass(frozen=True)
class TableEncoding:
    label: str
    numbers: tuple[NumberColumn, ...]
    texts: tuple[TextColumn, ...]
    fixed: tuple[str, ...] = ()  # These are the columns that --fixed names.
    ignored: tuple[str, ...] = ()
    divided_sha256: str | None = None  # This identifies the rows, if bench itself held the test rows out of them.

    @property
    def columns(self) -> list[str]:
        """Give the titles of the table's columns that are read."""
        return [column.title for column in self.numbers] + [column.title for column in self.texts]

    @property
    def inputs(self) -> list[str]:
        """Name each value of a vector, such as "age" or "sex=female"."""
        indicators = [f"{column.title}={category}" for column in self.texts for category in column.categories]
        return [column.title for column in self.numbers] + indicators

    @property
    def mask(self) -> tuple[float, ...]:
        """Give the share of the radius that each value of a vector gets. A constant column has no range to share."""
        return self._padded((column.title not in self.fixed and column.low < column.high for column in self.numbers), 0)

    @property
    def limits(self) -> Table:
        """Describe the columns as a threat needs them."""
        return Table(self.mask, self.fixed)

    @property
    def offsets(self) -> tuple[float, ...]:
        return self._padded((column.low for column in self.numbers), 0)

    @property
    def spans(self) -> tuple[float, ...]:
        return self._padded((column.high - column.low or 1 for column in self.numbers), 1)

    def rows(self, table: Cells) -> Rows:
        """Read a table's rows as vectors in the user's units. Its columns may come in any order."""
        table = table.under(self.columns, "on which the model was trained")
        numbers = read_numbers(table, [column.title for column in self.numbers])
        return vectors(table, numbers, self.texts)

    def scaled(self, rows: Rows) -> NDArray[np.float32]:
        return np.asarray((rows - np.array(self.offsets)) / np.array(self.spans), dtype=np.float32)

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(asdict(self)))
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any] | None) -> "TableEncoding | None":
        """Read what a run stored. A run on other data than a table stored nothing."""
        try:
            return msgspec.convert(stored, cls) if stored else None
        except msgspec.ValidationError as error:
            raise ModelError(f"The model's description of its table is damaged ({cause(error)}).") from error

    def _padded(self, of_numbers: Iterable[float], of_categories: float) -> tuple[float, ...]:
        indicators = sum(len(column.categories) for column in self.texts)
        return tuple(map(float, [*of_numbers, *[of_categories] * indicators]))


def vectors(table: Cells, numbers: Mapping[str, Rows], texts: Sequence[TextColumn]) -> Rows:
    indicators = [column.codes(table)[:, None] == np.arange(len(column.categories)) for column in texts]
    return np.column_stack([*numbers.values(), *indicators]).astype(np.float64)


def comparable(rows: Rows, inputs: Sequence[str]) -> NDArray[np.float32]:
    """Sort the values by their names and round them to fp32, so that equal rows have equal bytes in any file."""
    by_name = sorted(range(len(inputs)), key=lambda column: inputs[column].casefold())
    return rows[:, by_name].astype(np.float32) + np.float32(0)  # The sum turns −0 into 0.
