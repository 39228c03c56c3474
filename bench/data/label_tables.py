"""Noticing that a folder's labels stand in a table, so that its subfolders are no classes."""

import csv
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path, PureWindowsPath

from bench.errors import UsageError

_LABEL_WORDS = re.compile(r"label|class|target|categor|annot|truth|^y$", re.IGNORECASE)
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_MOST_ROWS = 100_000


def refuse_other_labels(folders: Iterable[Path], listing: Mapping[str, list[str]]) -> None:
    """Raise if a table in `folders` gives different labels to images that share a class folder."""
    tables = [file for folder in folders for file in sorted(folder.iterdir()) if file.suffix.lower() in _DELIMITERS]
    places: dict[str, set[tuple[str, str]]] = {}
    for name, files in listing.items() if tables else ():
        for file in files:
            places.setdefault(Path(file).stem, set()).add((name, file))
    for table in filter(Path.is_file, tables):
        first: dict[str, str] = {}
        for stem, label in _labelled(table).items():
            if len(places.get(stem, ())) == 1:
                ((name, _),) = places[stem]
                if first.setdefault(name, label) != label:
                    raise UsageError(
                        f"{table} gives the images in '{name}' several labels, so that folder is not one class. "
                        "Tables of labels are not read: sort the images into one folder for each class."
                    )


def _labelled(table: Path) -> dict[str, str]:
    """By image. A name that is listed twice, say once for each split, is no evidence."""
    with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            rows = list(islice(csv.reader(file, delimiter=_DELIMITERS[table.suffix.lower()]), _MOST_ROWS))
        except csv.Error:
            return {}
    header = rows[0] if rows else []
    named = [column for column, title in enumerate(header) if _LABEL_WORDS.search(title)]
    columns = named[:1] or ([1] if len(header) == 2 and _LABEL_WORDS.search(table.stem) else [])
    labels: dict[str, set[str]] = {}
    for column in columns:
        for row in (row for row in rows[1:] if len(row) == len(header) > 1):
            image = next((cell for cell in row if re.search(r"\.[a-z]\w{1,3}$", cell, re.IGNORECASE)), row[column == 0])
            labels.setdefault(PureWindowsPath(image).stem, set()).add(row[column].strip())
    return {stem: label.pop() for stem, label in labels.items() if len(label) == 1}
