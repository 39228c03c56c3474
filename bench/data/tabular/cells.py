"""The cells of a table as text under their titles, with the place where each one stands in its file."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.data.columns import column_named, is_label_title
from bench.data.file_names import table_files
from bench.data.spreadsheets import Sheet, cell_text, read_sheets
from bench.errors import UsageError
from bench.wording import cause

_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_LINES_TO_FIND_THE_TITLES = 100


@dataclass(frozen=True)
class Cells:
    source: str  # It names the file, and the sheet if there are several.
    columns: dict[str, Sequence[str]]  # The titles are in the file's order.
    places: Sequence[str]  # Each row has one, such as "patients.csv, line 7".

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int, title: str) -> str:
        return f"{self.places[row]}, column '{title}'"

    def title(self, name: str) -> str:
        """Find the column that a user names, by its title or by its number from 1."""
        titles = list(self.columns)
        return self.find(name) or titles[column_named(name, titles, self.source)]

    def find(self, name: str) -> str | None:
        """Find a column whose title differs from `name` at most in letter case and spacing."""
        if name in self.columns:
            return name
        alike = [title for title in self.columns if _plain(title) == _plain(name)]
        return alike[0] if len(alike) == 1 else None

    def under(self, titles: Iterable[str], reason: str) -> "Cells":
        """Return only these columns, in this order. `reason` ends the message about one that is absent."""
        columns = {}
        for title in titles:
            if (found := self.find(title)) is None:
                raise UsageError(f"{self.source} has no column '{title}', {reason}.")
            columns[title] = self.columns[found]
        return Cells(self.source, columns, self.places)

    def select(self, rows: Sequence[int]) -> "Cells":
        columns: dict[str, Sequence[str]] = {
            title: [cells[row] for row in rows] for title, cells in self.columns.items()
        }
        return Cells(self.source, columns, [self.places[row] for row in rows])

    def __add__(self, other: "Cells") -> "Cells":
        below = other.under(self.columns, f"which {self.source} has").columns
        columns: dict[str, Sequence[str]] = {title: [*cells, *below[title]] for title, cells in self.columns.items()}
        return Cells(self.source, columns, [*self.places, *other.places])


def read_cells(path: Path, label_column: str | None = None) -> dict[str, Cells]:
    """Read the tables in a file or a folder, by the names of their sheets or files. A lone table has no name."""
    if path.is_dir():
        return {
            f"{file.stem} {name}".strip(): table
            for file in table_files(path)
            for name, table in read_cells(file, label_column).items()
        }
    if path.suffix.lower() == ".parquet":
        return {"": _parquet_cells(path)}
    sheets = {title: sheet for title, sheet in read_sheets(path).items() if any(map(_is_row, sheet.values()))}
    if not sheets:
        raise UsageError(f"{path} holds no table. It needs a column of labels and at least one other.")
    if len(sheets) == 1:
        return {"": _sheet_cells(str(path), sheets.popitem()[1], label_column)}
    return {title: _sheet_cells(f"{path}, sheet '{title}'", sheet, label_column) for title, sheet in sheets.items()}


def frame_cells(frame: Any) -> Cells:
    """Read a pandas DataFrame."""
    import pyarrow

    return _arrow_cells("The DataFrame", pyarrow.Table.from_pandas(frame, preserve_index=False))


def _parquet_cells(path: Path) -> Cells:
    from pyarrow import ArrowException, parquet

    try:
        return _arrow_cells(str(path), parquet.read_table(path))
    except ArrowException as error:
        raise UsageError(f"Could not read {path} ({cause(error)}).") from error


def _arrow_cells(source: str, table: Any) -> Cells:
    for column in table.schema:
        if column.type.num_fields:
            raise UsageError(
                f"The column '{column.name}' of {source} holds several values in a cell. "
                "Give each its own column, or save arrays as an .npz file."
            )
    columns = [list(map(cell_text, column.cast("large_string").to_pylist())) for column in table.columns]
    places = [f"{source}, row {row}" for row in range(1, len(table) + 1)]
    return _titled(source, list(map(cell_text, table.column_names)), columns, places)


def _sheet_cells(source: str, sheet: Sheet, label_column: str | None) -> Cells:
    """Pass over headings above the titles, notes below the rows, and titles that are repeated between them."""
    top = _first_line(sheet, label_column)
    bottom = max(line for line, row in sheet.items() if _is_row(row))
    titles = sheet[top]
    if len([title for title in titles if title]) < 3:
        bottom = max(sheet)  # In so narrow a table, a note cannot be told from a row that lacks a value.
    rows = {line: row for line, row in sheet.items() if top < line <= bottom and row != titles}
    if not _are_titles(titles, list(rows.values())[:_LINES_TO_FIND_THE_TITLES], label_column):
        rows = {line: row for line, row in sheet.items() if top <= line <= bottom}
        titles = [str(number) if cell else "" for number, cell in enumerate(titles, 1)]
    width = max(column for column, title in enumerate(titles, 1) if title)
    for line, row in rows.items():
        if any(row[width:]):
            raise UsageError(
                f"{source}, line {line}, has more cells than line {top}, which has {width}. Give every column a "
                "title. If a comma in a number has split its cell, write the number with a decimal point."
            )
    columns = list(zip(*rows.values(), strict=True)) or [()] * len(titles)
    return _titled(source, titles, columns, [f"{source}, line {line}" for line in rows])


def _titled(source: str, titles: Sequence[str], columns: Sequence[Sequence[str]], places: Sequence[str]) -> Cells:
    """Drop empty columns that have no title. Any other gets the title that pandas would give it."""
    by_title = {}
    for number, (title, cells) in enumerate(zip(titles, columns, strict=True)):
        if title in by_title:
            raise UsageError(f"{source} has two columns with the title '{title}'. Rename one.")
        if title or any(cells):
            by_title[" ".join(title.split()) or f"Unnamed: {number}"] = cells
    return Cells(source, by_title, places)


def _first_line(sheet: Sheet, label_column: str | None) -> int:
    """Find the line that names the labels' column, or else the first line that is about as wide as most."""
    lines = [line for line in list(sheet)[:_LINES_TO_FIND_THE_TITLES] if _is_row(sheet[line])]
    lines = lines or [line for line, row in sheet.items() if _is_row(row)]
    for line in lines:
        if _names_labels(sheet[line], label_column):
            return line
    widths = {line: sum(map(bool, sheet[line])) for line in lines}
    ((usual, _),) = Counter(widths.values()).most_common(1)
    return next(line for line in lines if 2 * widths[line] > usual)


def _are_titles(first: Sequence[str], below: Sequence[Sequence[str]], label_column: str | None) -> bool:
    """Tell titles from a first example, most of whose cells are numbers or come again below."""
    unique = [cell for column, cell in enumerate(first) if cell and all(row[column] != cell for row in below)]
    if _names_labels(first, label_column) or any(map(is_label_title, unique)):
        return True
    if any(list(first) == [str(start + column) for column in range(len(first))] for start in (0, 1)):
        return True  # pandas numbers the columns that have no names.
    words = [cell for cell in unique if not _NUMBER.fullmatch(cell)]
    return 2 * len(words) >= sum(map(bool, first))


def _names_labels(row: Sequence[str], label_column: str | None) -> bool:
    return label_column is not None and not label_column.isdecimal() and _plain(label_column) in map(_plain, row)


def _is_row(row: Sequence[str]) -> bool:
    return len(row) - row.count("") > 1


def _plain(title: str) -> str:
    return re.sub(r"[\s_]+", " ", title.casefold()).strip()
