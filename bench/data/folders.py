"""Images in class folders: which files are examples, their labels, and their order."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from bench.data.classes import Labelling, spelled_as_in_training
from bench.data.columns import is_label_title
from bench.data.file_names import sorted_images, subfolders
from bench.data.image_sets import ImageOptions, image_dataset
from bench.data.images import FolderFiles, ImageSplit
from bench.data.split import Dataset
from bench.data.split_names import SPLIT_WORDS, mentions_split
from bench.data.tables import ImageIndex, read_tables
from bench.errors import UsageError
from bench.wording import listing

ClassFiles = dict[str, list[str]]  # It lists each class's images, by their paths from the data's folder.


def read_folder(root: Path, options: ImageOptions) -> Dataset:
    """Read class folders that lie in the folders of their splits. Those directly in `root` are test data."""
    undivided = {"" if options.request.test_name else "test": root}
    folders, notices = options.request.choose(_split_folders(root) or undivided, root)
    files = {part: _class_files(folder, root) for part, folder in folders.items()}
    for part, folder in folders.items():
        _refuse_other_labels({root, folder}, files[part])
    if len(files) == 2:
        files["test"] = _under_training_names(files, folders["train"])
        if absent := [repr(name) for name in files["train"] if name not in files["test"]]:
            notices.append(f"{folders['test']} has no class folder {listing(absent)}; the others are matched by name.")
    labelling = options.rules.for_folders(files.get("train") or files["test"], root)
    splits = {part: _interleaved(root, by_class, labelling) for part, by_class in files.items()}
    return image_dataset(root, splits, labelling, options, notices)


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the folders of the splits by name, or nothing if the folders in `root` are classes."""
    folders = subfolders(root)
    named = {name: folder for name, folder in folders.items() if mentions_split(name)}
    with_classes = {name: folder for name, folder in named.items() if subfolders(folder)}
    plain = [name for name in named if name.casefold() in SPLIT_WORDS]
    # A class may be a train or a test_tube, but then it holds images and has other classes beside it.
    if not (with_classes.keys() & plain or len(plain) > 1 or 2 * len(with_classes) > len(folders)):
        return {}
    if not with_classes:
        return named
    # A test folder without class folders is unlabelled. A training folder without them is reported later.
    training = {name for name in plain if SPLIT_WORDS[name.casefold()] == "train"}
    return {name: folder for name, folder in folders.items() if name in training or subfolders(folder)}


def _class_files(folder: Path, root: Path) -> ClassFiles:
    found = {name: sorted_images(path, root) for name, path in subfolders(folder).items()}
    if not found:
        raise UsageError(
            f"{folder} holds no class folders. Name a table of its images' labels with --labels FILE, "
            "or put each class's images in a separate folder."
        )
    for name, files in found.items():
        if not files:
            raise UsageError(f"The class folder {folder / name} holds no images.")
    return found


def _refuse_other_labels(folders: Iterable[Path], by_class: ClassFiles) -> None:
    """A table that gives different labels to the images of one folder shows that the folders are no classes."""
    paths = sorted(file for folder in folders for file in folder.glob("*.[cCtT][sS][vV]") if file.is_file())
    if not paths:
        return
    index = ImageIndex(_without_needless_folders([file for files in by_class.values() for file in files]))
    folder_of = [name for name, files in by_class.items() for _ in files]
    for path in paths:
        mixed = []
        with suppress(UsageError):  # The table is about something else.
            (table,) = read_tables(path, index)
            columns = table.possible_labels(must_be_titled=not is_label_title(path.stem))
            mixed = [_mixed_folder((folder_of[image], label) for image, label in column) for column in columns]
        if mixed and all(mixed):
            raise UsageError(
                f"{path} gives the images in '{mixed[0]}' several labels, so that folder is not one class. "
                f"Pass --labels {path}."
            )


def _without_needless_folders(files: list[str]) -> list[str]:
    """The table may give other folders than those that the images are in now."""
    names = [Path(file).name for file in files]
    counts = Counter(names)
    return [name if counts[name] == 1 else file for name, file in zip(names, files, strict=True)]


def _mixed_folder(folders_and_labels: Iterable[tuple[str, str]]) -> str | None:
    """Return the first folder that comes with two different labels."""
    first_labels: dict[str, str] = {}
    for folder, label in folders_and_labels:
        if first_labels.setdefault(folder, label) != label:
            return folder
    return None


def _under_training_names(files: Mapping[str, ClassFiles], train: Path) -> ClassFiles:
    spellings = spelled_as_in_training(files["test"], files["train"], f"{train} has no class folder")
    merged: ClassFiles = {}
    for name, images in files["test"].items():
        merged.setdefault(spellings[name], []).extend(images)
    return merged


def _interleaved(root: Path, by_class: ClassFiles, labelling: Labelling) -> ImageSplit:
    """Order the images so that each class is spread evenly over the whole split."""
    order = sorted(
        ((rank + 0.5) / len(files), labelling.labels[name], file, name)
        for name, files in by_class.items()
        for rank, file in enumerate(files)
    )
    _, _, files, names = zip(*order, strict=True)
    return ImageSplit(FolderFiles(root.resolve(), files), torch.arange(len(files)), labelling.labels_of(names, root))
