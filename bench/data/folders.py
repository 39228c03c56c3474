"""Folders of class folders: which files are examples, their labels and their order."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from bench.data.images import FolderSplit, Resize, shared_shape
from bench.data.parts import PART_WORDS, part_for_testing
from bench.data.split import Dataset, usual_augmentation
from bench.errors import UsageError

# Pillow cannot read .heic on its own, but such photos should be reported rather than passed over.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".heic"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
SYSTEM_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir")
Listing = dict[str, list[str]]  # image files by class name


def read_folder(root: Path, shape: tuple[int, ...] | None = None, resize: Resize | None = None) -> Dataset:
    """With no `resize` to `shape`, the images must share one size. Class folders directly in `root` are test data."""
    folders = _part_folders(root)
    listings = {part: _listing(folder) for part, folder in folders.items()}
    names = {name for listing in listings.values() for name in listing}
    for part, listing in listings.items():
        if missing := sorted(names - listing.keys()):
            listed = ", ".join(map(repr, missing[:5])) + (f" or {len(missing) - 5} more" if missing[5:] else "")
            raise UsageError(f"{folders[part]} has no class folder {listed}. Both splits need the same classes.")
    labels, classes = _class_numbers(names)
    shape = shape or shared_shape(file for listing in listings.values() for files in listing.values() for file in files)
    splits = {part: _interleaved(listing, labels, shape, resize) for part, listing in listings.items()}
    return Dataset(root.resolve().name, classes, splits.get("train"), splits.get("test"), usual_augmentation(shape))


def _part_folders(root: Path) -> dict[str, Path]:
    named = {
        PART_WORDS[name.lower()]: folder for name, folder in _subfolders(root).items() if name.lower() in PART_WORDS
    }
    # A `train` with only images in it is the vehicle, and such a `test` is unlabelled.
    labelled = {part: folder for part, folder in named.items() if _subfolders(folder)}
    if not labelled and len(named) < 2:
        return {"test": root}
    parts = labelled or named
    return {
        part: folder for part, folder in (("train", named.get("train")), ("test", part_for_testing(parts))) if folder
    }


def _subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        visible = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(SYSTEM_PREFIXES)]
    return {_composed(name): folder / name for name in sorted(visible)}


def _listing(folder: Path) -> Listing:
    listing = {name: sorted(_images(path), key=_composed) for name, path in _subfolders(folder).items()}
    if not listing:
        raise UsageError(f"{folder} holds no class folders. Put each class's images in a folder of its own.")
    for name, files in listing.items():
        if not files:
            raise UsageError(f"The class folder {folder / name} holds no images.")
    return listing


def _images(folder: Path | str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(SYSTEM_PREFIXES):
                continue
            if entry.is_dir():
                yield from _images(entry.path)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield entry.path


def _composed(name: str) -> str:
    """macOS stores an accent as a character of its own, which would compare and sort differently."""
    return unicodedata.normalize("NFC", name)


def _class_numbers(names: Collection[str]) -> tuple[dict[str, int], int]:
    """Each name's label, and the number of classes."""
    if all(name.isdecimal() for name in names):
        return {name: int(name) for name in names}, max(map(int, names)) + 1
    ordered = sorted(names)
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        synsets = ImageNetInfo().label_names()
        if set(synsets).issuperset(names):
            ordered = synsets
    return {name: label for label, name in enumerate(ordered)}, len(ordered)


def _interleaved(
    listing: Listing, labels: dict[str, int], shape: tuple[int, ...], resize: Resize | None
) -> FolderSplit:
    """Each class is spread evenly over the whole order, so the first n have the proportions of all."""
    order = sorted(
        ((rank + 0.5) / len(files), labels[name], file)
        for name, files in listing.items()
        for rank, file in enumerate(files)
    )
    return FolderSplit([file for _, _, file in order], torch.tensor([label for _, label, _ in order]), shape, resize)
