"""A folder of images whose labels are in a table."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from bench.data.columns import class_names
from bench.data.file_names import sorted_images
from bench.data.image_sets import ImageOptions, image_dataset
from bench.data.images import FolderFiles, ImageSplit
from bench.data.split import Dataset
from bench.data.split_names import mentions_split, usual_spelling
from bench.data.tables import ImageIndex, LabelTable, Row, read_tables
from bench.errors import UsageError
from bench.wording import counted, listing


def read_labelled_folder(root: Path, path: Path, options: ImageOptions) -> Dataset:
    """Read the images in the order of the table at `path`."""
    images = sorted_images(root, root)
    if not images:
        raise UsageError(f"{root} holds no images.")
    tables = read_tables(path, ImageIndex(images), options.columns)
    all_splits = _rows_by_split(tables, images, options)
    # A test split whose labels are all empty is one whose labels are kept secret.
    labelled = {name: rows for name, rows in all_splits.items() if any(row.label for row in rows)}
    parts, split_notices = options.request.choose(labelled or all_splits, path)
    notices = [
        f"The labels are the column {tables[0].label_title} of {path}.",
        *_left_out(tables, all_splits, images, root),
        *split_notices,
    ]
    _refuse_shared_images(parts, images)

    cells = {row.place: row.label for rows in parts.values() for row in rows}
    name_at = dict(zip(cells, class_names(list(cells.values()), list(cells)), strict=True))
    parts = {part: _each_image_once(rows, name_at, images) for part, rows in parts.items()}
    names = {part: [name_at[row.place] for row in rows] for part, rows in parts.items()}
    labelling = options.rules.for_column(names, path)
    files = FolderFiles(root.resolve(), images)
    splits = {}
    for part, rows in parts.items():
        split = ImageSplit(files, torch.tensor([row.image for row in rows]), labelling.labels_of(names[part], path))
        if options.target_column:
            targets = class_names([row.target for row in rows], [row.place for row in rows])
            split.targets = labelling.targets_of(targets, path)
        splits[part] = split
    return image_dataset(root, splits, labelling, options, notices)


def _rows_by_split(tables: Sequence[LabelTable], images: Sequence[str], options: ImageOptions) -> dict[str, list[Row]]:
    """A split is named by its sheet and by a column, or else by the images' folder."""
    splits = defaultdict(list)
    for table in tables:
        for row in table.rows(options.request, options.target_column):
            sheet = usual_spelling(table.sheet_title)
            splits["/".join(filter(None, dict.fromkeys([sheet, row.split])))].append(row)
    if list(splits) != [""]:
        return splits
    folders = defaultdict(list)
    for row in splits[""]:
        top, *below = re.split(r"[/\\]", images[row.image])
        folders[usual_spelling(top) if below else ""].append(row)
    # A folder named train that holds one class, beside other folders, is the vehicle.
    named = [rows for name, rows in folders.items() if mentions_split(name)]
    are_splits = len(named) == len(folders) or any(len({row.label for row in rows}) > 1 for rows in named)
    return folders if are_splits else splits


def _left_out(
    tables: Sequence[LabelTable], splits: Mapping[str, list[Row]], images: Sequence[str], root: Path
) -> list[str]:
    """Report images without a row, or rows without an image. Both at once are likely a mistyped name."""
    named = {row.image for rows in splits.values() for row in rows}
    unnamed = [name for image, name in enumerate(images) if image not in named]
    strays = [place for table in tables for place in table.strays]
    if unnamed and strays:
        raise UsageError(
            f"{strays[0]}, names no image in {root}, and no line names {unnamed[0]}. Correct or remove the line."
        )
    if unnamed:
        return [f"Left out, since the table has no label for them: {listing(unnamed, 3)}."]
    if strays:
        return [f"Left out, since they name no image: {counted(len(strays), 'line')} of the table."]
    return []


def _refuse_shared_images(parts: Mapping[str, list[Row]], images: Sequence[str]) -> None:
    trained = {row.image: row for row in parts.get("train", ())}
    for row in parts.get("test", ()):
        if row.image in trained:
            raise UsageError(
                f"{images[row.image]} is in the train split ({trained[row.image].place}) and in the test split "
                f"({row.place}). Keep each image in one split."
            )


def _each_image_once(rows: Sequence[Row], name_at: Mapping[str, str], images: Sequence[str]) -> list[Row]:
    first_rows: dict[int, Row] = {}
    for row in rows:
        first = first_rows.setdefault(row.image, row)
        if name_at[first.place] != name_at[row.place]:
            raise UsageError(f"{images[row.image]} has two labels: one in {first.place}, and one in {row.place}.")
    return list(first_rows.values())
