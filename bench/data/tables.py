"""Tables of labels as people keep them: which image each row names, its label, and its split."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bench.data.columns import (
    WHOLE_NUMBER,
    column_named,
    is_label_title,
    is_split_column,
    label_column,
    may_hold_labels,
    splits_of_rows,
)
from bench.data.file_names import IMAGE_SUFFIXES
from bench.data.split_names import SplitRequest
from bench.data.spreadsheets import Sheet, read_sheets
from bench.errors import UsageError
from bench.wording import listing

_NEARLY_AS_MANY = 0.9


@dataclass(frozen=True)
class Row:
    """One line of a table that names an image."""

    place: str  # Messages name it, as in "labels.csv, line 7".
    image: int  # It is an index into the folder's images.
    label: str
    target: str
    split: str  # It is empty if no column gives the split.


class _Name(NamedTuple):
    """A file's name, without what spreadsheets and file systems change."""

    path: tuple[str, ...]  # The folders come first, and the stem last.
    suffix: str

    @classmethod
    def of(cls, text: str) -> "_Name":
        *folders, file = unicodedata.normalize("NFC", text).casefold().replace("\\", "/").split("/")
        stem, dot, suffix = file.rpartition(".")
        if dot + suffix not in IMAGE_SUFFIXES:
            stem, suffix = file, ""
        if number := WHOLE_NUMBER.fullmatch(stem):
            stem = number[1].lstrip("0") or "0"
        return cls((*(folder for folder in folders if folder != "."), stem), suffix)


class ImageIndex:
    """Finds the images that a cell names. A cell may leave out the suffix, and may have more or fewer folders."""

    def __init__(self, images: Sequence[str]) -> None:
        self.images = images
        self._names = [_Name.of(image) for image in images]
        self._by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._by_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._found: dict[str, list[int]] = {}
        for index, (path, _) in enumerate(self._names):
            self._by_path[path].append(index)
            for start in range(len(path)):
                self._by_ending[path[start:]].append(index)

    def has_stem_of(self, cell: str) -> bool:
        """Say whether some image has the cell's file name, in any folder and with any suffix."""
        return _Name.of(cell).path[-1:] in self._by_ending

    def named_by(self, cell: str) -> list[int]:
        """Return the images that fit the cell best. There are several if it is ambiguous."""
        if cell not in self._found:
            self._found[cell] = self._search(cell)
        return self._found[cell]

    def _search(self, cell: str) -> list[int]:
        path, suffix = _Name.of(cell)
        with_fewer_folders = [index for start in range(1, len(path)) for index in self._by_path.get(path[start:], ())]
        fits = {}
        for index in self._by_ending.get(path, []) + with_fewer_folders:
            image, name = self.images[index], self._names[index]
            is_exact = cell in (image, image.rpartition(".")[0])
            fits[index] = (name.suffix == suffix, is_exact, min(len(path), len(name.path)))
        best = max(fits.values(), default=None)
        return [index for index, fit in fits.items() if fit == best]


class LabelTable:
    """The rows of one sheet that name an image. Titles, notes and empty rows around them are passed over."""

    def __init__(
        self, path: Path, title: str, sheet: Sheet, index: ImageIndex, columns: tuple[str, str] | None = None
    ) -> None:
        """`columns` are the image column and the label column, if the user has named them."""
        self._path, self._index, self._chosen_columns = path, index, columns
        self.sheet_title = title
        self.name = f"{path}, sheet '{title}'" if title else str(path)
        candidates = _image_columns(sheet, index)
        header_line = self._header_line(sheet, candidates[0])
        header = sheet.get(header_line) or [""] * len(next(iter(sheet.values())))
        self._titles = [title or str(number) for number, title in enumerate(header, 1)]
        body = {line: row for line, row in sheet.items() if line > header_line and row != header}
        self._image_column = self._column(columns[0]) if columns else self._only_image_column(candidates, body)
        cells = {line: row[self._image_column] for line, row in body.items()}
        self._rows = {line: body[line] for line, cell in cells.items() if index.named_by(cell)}
        # These lines have an image's name and something beside it, but no such image exists.
        self.strays = [
            f"{self.name}, line {line}"
            for line, cell in cells.items()
            if cell and line not in self._rows and _filled_cells(body[line]) > 1
        ]
        if not self._rows:
            raise UsageError(f"The column {self._titles[self._image_column]} of {self.name} names none of the images.")

    @property
    def label_title(self) -> str:
        return self._titles[self._label_column]

    def rows(self, request: SplitRequest, target_title: str | None = None) -> list[Row]:
        target_column = self._column(target_title) if target_title else None
        split_columns = {
            self._titles[column]: cells
            for column, cells in self._other_columns.items()
            if column not in (self._label_column, target_column) and is_split_column(self._titles[column], cells)
        }
        places = [f"{self.name}, line {line}" for line in self._rows]
        splits = splits_of_rows(split_columns, places, request)
        rows = []
        for (line, cells), place, split in zip(self._rows.items(), places, splits, strict=True):
            target = "" if target_column is None else cells[target_column]
            rows.append(Row(place, self._image(line), cells[self._label_column], target, split))
        return rows

    def possible_labels(self, *, must_be_titled: bool) -> list[list[tuple[int, str]]]:
        """List each image with its cell, for every column that could hold the labels."""
        titles = self._label_candidates()
        columns = [column for column, title in titles.items() if is_label_title(title)]
        if not columns and not must_be_titled:
            columns = list(titles)
        return [[(self._image(line), row[column]) for line, row in self._rows.items()] for column in columns]

    def _column(self, name: str) -> int:
        return column_named(name, self._titles, self.name)

    def _header_line(self, sheet: Sheet, image_column: int) -> int:
        """Find the titles above the first image's row. Return 0 if there are none."""
        above = []
        for line, row in sheet.items():
            # The title "image" names many files if they are all called image.png, and so is no row.
            if len(self._index.named_by(row[image_column])) == 1:
                break
            if _filled_cells(row) > 1 and not _Name.of(row[image_column]).suffix:
                above.append(line)
        titled = [line for line in above if any(map(is_label_title, sheet[line]))]
        unnamed = [line for line in above if not self._index.named_by(sheet[line][image_column])]
        return max(titled or unnamed, default=0)

    def _only_image_column(self, candidates: list[int], body: Sheet) -> int:
        for row in body.values():
            found = [self._index.named_by(row[column]) for column in candidates]
            if any(other is not found[0] and other != found[0] for other in found):
                titles = listing([self._titles[column] for column in candidates])
                raise UsageError(
                    f"Several columns of {self.name} could name the images: {titles}. "
                    f"Choose with --labels {self._path}:IMAGE_COLUMN,LABEL_COLUMN."
                )
        return candidates[0]

    def _image(self, line: int) -> int:
        cell = self._rows[line][self._image_column]
        first, *others = self._index.named_by(cell)
        if others:
            both = f"{self._index.images[first]} or {self._index.images[others[0]]}"
            raise UsageError(f"{self.name}, line {line}: '{cell}' could be {both}. Write its folder too.")
        return first

    @cached_property
    def _other_columns(self) -> dict[int, list[str]]:
        """Give the cells of the columns beside the images. An empty one is left out, unless titled as the labels."""
        return {
            column: list(cells)
            for column, cells in enumerate(zip(*self._rows.values(), strict=True))
            if column != self._image_column and (any(cells) or is_label_title(self._titles[column]))
        }

    def _label_candidates(self) -> dict[int, str]:
        titles, cells = self._titles, self._other_columns
        return {column: titles[column] for column in cells if may_hold_labels(titles[column], cells[column])}

    @cached_property
    def _label_column(self) -> int:
        if self._chosen_columns:
            return self._column(self._chosen_columns[1])
        return label_column(self._label_candidates(), self._titles[self._image_column], self._path)


def read_tables(path: Path, index: ImageIndex, columns: tuple[str, str] | None = None) -> list[LabelTable]:
    """Return a table for each visible sheet that names some of the images."""
    sheets = {title: sheet for title, sheet in read_sheets(path).items() if _image_columns(sheet, index)}
    if not sheets:
        raise UsageError(f"No column of {path} names the folder's images, such as {index.images[0]}.")
    if len(sheets) == 1:
        sheets = {"": sheets.popitem()[1]}  # A lone sheet's title names no split: it is often only the file's name.
    return [LabelTable(path, title, sheet, index, columns) for title, sheet in sheets.items()]


def _image_columns(sheet: Sheet, index: ImageIndex) -> list[int]:
    """Return the columns that name the most images, or nearly as many. File names beat bare row numbers."""
    naming = [[cell for cell in set(cells) if index.has_stem_of(cell)] for cells in zip(*sheet.values(), strict=True)]
    most = max(map(len, naming), default=0)
    columns = [column for column, cells in enumerate(naming) if cells and len(cells) >= _NEARLY_AS_MANY * most]
    return [column for column in columns if any(_Name.of(cell).suffix for cell in naming[column])] or columns


def _filled_cells(row: Sequence[str]) -> int:
    return sum(map(bool, row))
