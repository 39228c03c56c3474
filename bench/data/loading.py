"""From what the user typed after `--data` to a data set."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench.data.array_files import read_amat, read_npz
from bench.data.arrays import Range, describe_shape
from bench.data.classes import LabelRules, labels_by_name
from bench.data.file_names import amat_files
from bench.data.folders import read_folder
from bench.data.headers import dataset_name, existing_data, is_table
from bench.data.hub_files import is_hub_data
from bench.data.image_sets import ImageOptions
from bench.data.labelled_folders import read_labelled_folder
from bench.data.named import read_digits, read_torchvision
from bench.data.parquet import read_parquet
from bench.data.settings import LabelSource
from bench.data.split import ArraySplit, Dataset, Split
from bench.data.split_names import SplitRequest
from bench.data.tabular.encoding import TableEncoding
from bench.data.tabular.reading import TableOptions, read_table
from bench.errors import UsageError
from bench.models.image_format import ImageFormat
from bench.wording import listing

_NAMED, _TABLE = "a published data set", "a table with one example a row"
_IMAGES, _ARRAYS = "a folder of images", "a file of arrays"


def load_dataset(
    source: str,
    *,
    data_dir: Path | None = None,
    image_format: ImageFormat | None = None,
    image_size: tuple[int, int, int] | None = None,
    labels: str | None = None,
    test_split: str | None = None,
    first_label: int | None = None,
    target_column: str | None = None,
    class_order: str | None = None,
    class_names: Mapping[str, int] | Sequence[str] | None = None,
    channels: int | None = None,
    need_train: bool = True,
    value_range: Range = None,
    label_column: str | None = None,
    fixed: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    trained_table: Mapping[str, Any] | None = None,
) -> Dataset:
    """Read a data set by name, or a table, an `.npz` file, `.amat` files, Parquet files or a folder of images.

    The result has training data if `need_train`, and test data otherwise. Image files are resized as `image_format`
    says, to `image_size` if that is given. `class_names`, `channels` and `trained_table` are what a model's
    training stored about its data.
    """
    if image_size:
        image_format = image_format.at(image_size) if image_format else ImageFormat(image_size)
    known = labels_by_name(class_names) if isinstance(class_names, Sequence) else class_names
    table = LabelSource(labels) if labels else None
    options = ImageOptions(
        LabelRules(class_order, first_label, known),
        SplitRequest("train" if need_train else "test", test_split),
        image_format,
        channels,
        table.columns if table else None,
        target_column,
    )
    columns = TableOptions(label_column, fixed, ignore, TableEncoding.from_dict(trained_table))
    _refuse_unsuitable_flags(source, table, options, columns, value_range)
    if name := dataset_name(source):
        return _read_named(name, data_dir, options)
    with _reading(source) as path:
        if is_table(source):
            dataset = read_table(path, columns, options.rules, options.request)
            what_was_needed = f"rows of a split '{options.request.needed}'"
        else:
            dataset, what_was_needed = _read_path(path, table, options, value_range)
    if need_train and dataset.train is None:
        raise UsageError(f"{path} has only test data. Training needs {what_was_needed}.")
    if not need_train and dataset.test is None:
        raise UsageError(f"{path} has only training data. Evaluation needs {what_was_needed}.")
    return dataset


def load_extra(source: str, shape: tuple[int, ...], main: Dataset | None = None) -> Split:
    """Read more training examples of `shape`, from an `.npz` file or from image files, which are resized to fit.

    Named classes get the labels that their names have in `main`.
    """
    if is_table(source) or (main and main.table):
        raise UsageError("--extra-data is for images and arrays. Add the extra rows to the table itself.")
    request, value_range = SplitRequest("train"), main.value_range if main else None
    with _reading(source) as path:
        if path.is_dir() or is_hub_data(path):
            if value_range:
                raise UsageError(f"With --range, --extra-data takes an .npz file, and {path} holds images.")
            rules = LabelRules(known=main.class_names if main else None)
            options = ImageOptions(rules, request, ImageFormat(shape))  # type: ignore[arg-type]
            dataset = read_parquet(path, options) if is_hub_data(path) else read_folder(path, options)
            if main and dataset.class_order == "sorted" and dataset.classes != main.classes:
                raise UsageError(
                    f"{path} has {dataset.classes} class folders, and {main.name} has {main.classes} classes with no "
                    "names to match them by. Name the folders by their labels' numbers."
                )
            split = dataset.train or dataset.test
        else:
            split = read_npz(path, request, value_range, unnamed="train").train
    if split is None:
        raise UsageError(f"{path} has only test data. Training needs arrays x_train and y_train, or x and y.")
    if isinstance(split, ArraySplit) and split.shape == (math.prod(shape),):
        return ArraySplit(split.examples.reshape(-1, *shape), split.labels)
    if split.shape != tuple(shape):
        raise UsageError(
            f"The extra examples in {path} are {describe_shape(split.shape)}, "
            f"but the training examples are {describe_shape(shape)}."
        )
    return split


def _read_named(name: str, data_dir: Path | None, options: ImageOptions) -> Dataset:
    rules, request = options.rules, options.request
    if request.test_name not in (None, "test"):
        raise UsageError(f"--test-split is '{request.test_name}', but {name} has only the one test split.")
    dataset = read_digits() if name == "digits" else read_torchvision(name, data_dir, request.needed == "train")
    if rules.known and dataset.class_names and not rules.order:
        dataset = _in_the_models_order(dataset, LabelRules(known=rules.known))
    return _counted_from(rules.first, dataset)


def _read_path(path: Path, table: LabelSource | None, options: ImageOptions, value_range: Range) -> tuple[Dataset, str]:
    """Return the data set, and in words what the split that is needed looks like in its format."""
    request, part = options.request, options.request.needed
    if is_hub_data(path):
        if table and not table.path.samefile(path):
            raise UsageError(f"{path} holds its labels. Choose them with --labels {path}:IMAGE_COLUMN,LABEL_COLUMN.")
        return read_parquet(path, options), f"a labelled {part} split"
    if path.is_dir() and table:
        return read_labelled_folder(path, table.path, options), f"rows of {table.file} for {part} images"
    if path.is_dir() and not amat_files(path):
        return read_folder(path, options), "a folder train/" if part == "train" else "a folder test/ or val/"
    if path.is_dir() or path.suffix.lower() == ".amat":
        return _counted_from(options.rules.first, read_amat(path, request, value_range)), f"a file NAME_{part}.amat"
    if path.suffix.lower() == ".npz":
        return _counted_from(options.rules.first, read_npz(path, request, value_range)), f"arrays x_{part} and y_{part}"
    raise UsageError(
        f"Cannot read {path}: data is a table (.csv, .tsv, .xlsx or .parquet), an .npz file, .amat files, "
        "or a folder of images."
    )


def _refuse_unsuitable_flags(
    source: str, labels: LabelSource | None, options: ImageOptions, columns: TableOptions, value_range: Range
) -> None:
    """Each kind of data reads only some of the flags. Passing over another would hide a user's mistake."""
    kind = _kind(source)
    if columns.trained and kind != _TABLE:
        titles = listing(columns.trained.columns)
        raise UsageError(f"The model was trained on a table, and {source} is none. Give one with the columns {titles}.")
    for flag, value, suits in [
        ("--labels", labels, _IMAGES),
        ("--range", value_range, _ARRAYS),
        ("--label-column", columns.label_column, _TABLE),
        ("--fixed", columns.fixed, _TABLE),
        ("--ignore", columns.ignore, _TABLE),
    ]:
        if value and kind != suits:
            raise UsageError(f"{flag} is for {suits}, and {source} is {kind}.")
    if options.target_column and not (labels or is_hub_data(Path(source).expanduser())):
        raise UsageError(
            f"'{options.target_column}' is no class of {source}, and there is no --labels with such a column."
        )


def _kind(source: str) -> str:
    if dataset_name(source):
        return _NAMED
    with _reading(source) as path:
        if is_table(source):
            return _TABLE
        return _IMAGES if is_hub_data(path) or (path.is_dir() and not amat_files(path)) else _ARRAYS


def _in_the_models_order(dataset: Dataset, rules: LabelRules) -> Dataset:
    """Give a published data set's classes the labels that their names had in the model's training."""
    names = list(dataset.class_names)
    labelling = rules.for_list(names, dataset.name)
    if labelling.labels == dataset.class_names:
        return replace(dataset, notices=labelling.notices)
    new_labels = torch.tensor([labelling.labels[name] for name in names])
    for split in filter(None, (dataset.train, dataset.test)):
        split.labels = new_labels[split.labels]
    return replace(
        dataset,
        classes=labelling.classes,
        class_names=labelling.labels,
        class_order=labelling.order,
        notices=(f"The classes of {dataset.name} get the labels that the model has for their names.",),
    )


def _counted_from(first: int | None, dataset: Dataset) -> Dataset:
    """Shift the labels of arrays that count from `first`, so that they count from 0."""
    if not first:
        return dataset
    for split in filter(None, (dataset.train, dataset.test)):
        if (lowest := int(split.labels.min())) < first:
            raise UsageError(f"--first-label is {first}, but {dataset.name} has the label {lowest}.")
        split.labels = split.labels - first
    return replace(dataset, classes=dataset.classes - first)


@contextmanager
def _reading(source: str) -> Iterator[Path]:
    path = existing_data(source)
    try:
        yield path
    except OSError as error:
        raise UsageError(f"Could not read {error.filename or path}: {error.strerror}.") from error
