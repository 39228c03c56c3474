"""Listing the files that hold data, without the litter that operating systems and tools leave beside them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

# Pillow cannot read .heic without a plug-in, but such photos should be reported rather than passed over.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".heic"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".xlsx", ".parquet")
_SYSTEM_PREFIXES = (".", "~$", "__MACOSX", "__pycache__", "@eaDir")


def image_files(folder: Path | str) -> Iterator[str]:
    """Yield the images at any depth, in no particular order."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(_SYSTEM_PREFIXES):
                continue
            if entry.is_dir():
                yield from image_files(entry.path)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield entry.path


def sorted_images(folder: Path, root: Path) -> list[str]:
    """List a folder's images by their paths from `root`, in the same order on every system."""
    start = str(root).rstrip(os.sep) + os.sep
    return sorted((file.removeprefix(start) for file in image_files(folder)), key=_composed)


def subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        visible = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(_SYSTEM_PREFIXES)]
    return {_composed(name): folder / name for name in sorted(visible)}


def amat_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".amat" and not file.name.startswith("."))


def table_files(folder: Path) -> list[Path]:
    """List the tables directly in a folder. A .txt file there is more likely a note."""
    suffixes = set(TABLE_SUFFIXES) - {".txt"}
    files = (file for file in folder.iterdir() if not file.name.startswith(_SYSTEM_PREFIXES))
    return sorted(file for file in files if file.suffix.lower() in suffixes)


def _composed(name: str) -> str:
    """macOS stores an accent as a separate character, which would compare and sort differently."""
    return unicodedata.normalize("NFC", name)
