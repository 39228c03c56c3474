"""Reading the cells of a CSV file or a workbook as text."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.errors import UsageError
from bench.wording import cause

Sheet = dict[int, list[str]]  # It holds the rows that are not empty by line number. All have one length.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SPECIAL_AT_AN_END = " \0\t\r\n'="
_ZIP_SIGNATURE = b"PK\x03\x04"
_CHARACTERS_TO_FIND_THE_DELIMITER = 100_000


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Return a workbook's visible sheets by title. A CSV file is one sheet with no title."""
    content = path.read_bytes()
    try:
        sheets = _workbook_rows(content) if content.startswith(_ZIP_SIGNATURE) else {"": _csv_rows(content)}
    except Exception as error:  # openpyxl has no one class for a damaged file.
        raise UsageError(f"Could not read {path} ({cause(error)}). Save it as CSV in UTF-8, or as .xlsx.") from error
    return {title: _sheet(rows) for title, rows in sheets.items()}


def _sheet(rows: Iterable[Sequence[object]]) -> Sheet:
    cleaned = (list(map(cell_text, row)) for row in rows)
    filled = {line: row for line, row in enumerate(cleaned, 1) if any(row)}
    width = max(map(len, filled.values()), default=0)
    return {line: row + [""] * (width - len(row)) if len(row) < width else row for line, row in filled.items()}


def cell_text(cell: object) -> str:
    """Strip invisible characters, and the marks by which a spreadsheet keeps a value as text."""
    if isinstance(cell, str) and cell.isascii() and cell.strip(_SPECIAL_AT_AN_END) == cell:
        return cell  # Most cells of a large table need nothing done.
    text = unicodedata.normalize("NFC", "" if cell is None else str(cell))
    text = text.replace("\xa0", " ").strip(" \0\t\r\n\u200b\ufeff")
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text.removeprefix("'")


def _workbook_rows(content: bytes) -> dict[str, list[Sequence[object]]]:
    from openpyxl import load_workbook

    sheets = load_workbook(io.BytesIO(content), data_only=True).worksheets
    return {sheet.title: list(sheet.values) for sheet in sheets if sheet.sheet_state == "visible"}


def _csv_rows(content: bytes) -> list[Sequence[object]]:
    from charset_normalizer import from_bytes

    decoded = from_bytes(content, cp_isolation=_ENCODINGS, threshold=100).best()
    if decoded is None:
        raise ValueError("it is not text")
    text = str(decoded)

    def rows(text: str, delimiter: str) -> list[Sequence[object]]:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))

    def rows_of_equal_length(delimiter: str) -> int:
        lengths = Counter(map(len, rows(text[:_CHARACTERS_TO_FIND_THE_DELIMITER], delimiter)))
        return max((count for length, count in lengths.items() if length > 1), default=0)

    delimiter = max("\t;,|", key=rows_of_equal_length)
    # Cells often hold spaces, so a space is the delimiter only if it fits far more rows.
    return rows(text, delimiter if 2 * rows_of_equal_length(delimiter) > rows_of_equal_length(" ") else " ")
