"""Parquet files and saved Hugging Face data sets of images, through the `datasets` library."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from bench.data.classes import spelled_as_in_training
from bench.data.columns import (
    class_names,
    column_named,
    is_label_title,
    is_split_column,
    label_column,
    rows_by_name,
    splits_of_rows,
)
from bench.data.hub_files import hub_splits, image_columns
from bench.data.image_sets import ImageOptions, image_dataset
from bench.data.images import ImageSplit
from bench.data.split import Dataset
from bench.errors import UsageError

_SPLIT_TYPES = ("string", "large_string", "bool", "int64")
_HIDDEN_LABELS = {-1, None}  # The hub hides a test set's labels in this way.


class ColumnFiles:
    """A column of encoded images, which stays on the disk."""

    def __init__(self, root: Path, table: Any, column: str) -> None:
        from pyarrow import compute

        self.root, self._table, self._column = root, table, column
        paths = compute.struct_field(table.data.column(column), "path").to_pylist()
        self.names: Sequence[str] = [path or f"row {row}" for row, path in enumerate(paths)]
        self._sizes = compute.binary_length(compute.struct_field(table.data.column(column), "bytes")).to_pylist()
        if None in self._sizes:
            raise UsageError(
                f"{root} only points to its images, such as {self.names[self._sizes.index(None)]}. "
                "Save it with save_to_disk, which takes them in, or give their folder as --data."
            )

    def open(self, row: int) -> IO[bytes]:
        return io.BytesIO(self._table.data.fast_slice(row, 1).column(self._column)[0]["bytes"].as_py())

    def sizes(self, rows: Iterable[int]) -> list[int]:
        return [self._sizes[row] for row in rows]


@dataclass(frozen=True)
class _Rows:
    """Some rows of one of the library's tables."""

    table: Any
    numbers: Sequence[int]

    def values(self, column: str) -> list[Any]:
        values = self.table.data.column(column).to_pylist()
        return [values[row] for row in self.numbers]

    def class_names(self, column: str, path: Path) -> list[str]:
        texts = ["" if value is None else str(value) for value in self.values(column)]
        found = class_names(texts, [f"{path}, row {row}" for row in self.numbers])
        if not (listed := _listed_classes(self.table, column)):
            return found
        if (top := max(map(int, found))) >= len(listed):
            raise UsageError(f"{path} lists {len(listed)} classes, but holds the label {top}.")
        return [listed[int(label)] for label in found]


def read_parquet(path: Path, options: ImageOptions) -> Dataset:
    tables = hub_splits(path)
    first = next(iter(tables.values()))
    image, label = _image_and_label_columns(first, path, options)
    if list(tables) == [""]:
        all_splits = _divided_by_column(first, label, path, options)
    else:
        all_splits = {name: _Rows(table, range(len(table))) for name, table in tables.items()}
    labelled = {
        name: rows
        for name, rows in all_splits.items()
        if {image, label} <= set(rows.table.column_names) and set(rows.values(label)) - _HIDDEN_LABELS
    }
    if not labelled:
        raise UsageError(f"The column {label} of {path} holds no labels.")
    parts, notices = options.request.choose(labelled, path)
    names = {part: rows.class_names(label, path) for part, rows in parts.items()}
    if listed := _listed_classes(next(iter(parts.values())).table, label):
        spelled_as_in_training(set(names.get("test", ())), listed, f"The training split of {path} lists no class")
        labelling = options.rules.for_list(listed, path)
    else:
        labelling = options.rules.for_column(names, path)
    splits = {}
    for part, rows in parts.items():
        files = ColumnFiles(path, rows.table, image)
        splits[part] = ImageSplit(files, torch.tensor(rows.numbers), labelling.labels_of(names[part], path))
        if options.target_column:
            titles = rows.table.column_names
            targets = rows.class_names(titles[column_named(options.target_column, titles, path)], path)
            splits[part].targets = labelling.targets_of(targets, path)
    return image_dataset(path, splits, labelling, options, [f"The labels are the column {label} of {path}.", *notices])


def _image_and_label_columns(table: Any, path: Path, options: ImageOptions) -> tuple[str, str]:
    titles, images = table.column_names, image_columns(table)
    if not images:
        raise UsageError(f"No column of {path} ({', '.join(titles)}) holds image files. Save arrays as an .npz file.")
    if options.columns:
        image, label = (titles[column_named(name, titles, path)] for name in options.columns)
        if image in images:
            return image, label
    elif len(images) == 1:
        others = {column: title for column, title in enumerate(titles) if title not in images}
        # A column states that it holds labels by its title, or by its type.
        stated = {
            column: title for column, title in others.items() if is_label_title(title) or _listed_classes(table, title)
        }
        return images[0], titles[label_column(stated or others, images[0], path)]
    raise UsageError(
        f"The image files of {path} are in {' and '.join(images)}. "
        f"Choose the columns with --labels {path}:IMAGE_COLUMN,LABEL_COLUMN."
    )


def _divided_by_column(table: Any, label: str, path: Path, options: ImageOptions) -> dict[str, _Rows]:
    """Divide a table that is one file by its split column, if it has one."""
    whole = _Rows(table, range(len(table)))
    columns = {}
    for title, feature in table.features.items():
        if title not in (label, options.target_column) and getattr(feature, "dtype", None) in _SPLIT_TYPES:
            names = dict(enumerate(_listed_classes(table, title)))
            columns[title] = ["" if value is None else str(names.get(value, value)) for value in whole.values(title)]
    columns = {title: cells for title, cells in columns.items() if is_split_column(title, cells)}
    splits = splits_of_rows(columns, [f"{path}, row {row}" for row in whole.numbers], options.request)
    return {name: _Rows(table, rows) for name, rows in rows_by_name(splits).items()}


def _listed_classes(table: Any, column: str) -> list[str]:
    """Return the names of a ClassLabel column. ImageNet has two cranes, which stay two classes."""
    names: dict[str, None] = {}
    for label, name in enumerate(getattr(table.features[column], "names", [])):
        names[f"{name} ({label})" if name in names else name] = None
    return list(names)
