"""Data sets in files of numbers: NumPy's `.npz` archives, and `.amat` text with one example a line."""

import math
import re
import warnings
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from bench.data.arrays import Range, checked_split, dataset_from_splits, require_memory
from bench.data.file_names import amat_files
from bench.data.headers import array_header, array_names, array_pairs
from bench.data.split import ArraySplit, Dataset
from bench.data.split_names import SPLIT_WORDS, SplitRequest, usual_spelling
from bench.errors import UsageError

_AMAT_SHAPE = (1, 28, 28)  # Every public set has it, and some are too noisy to be recognised as images.
# The public sets call their training files NAME_train_valid.amat.
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?:[\W_]*valid)?(?![a-z])", re.IGNORECASE)


def read_npz(path: Path, request: SplitRequest, value_range: Range = None, unnamed: str = "test") -> Dataset:
    """Read an archive. Arrays that name no split, such as `x` and `y`, are the split `unnamed` if it has no other."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = array_names(archive)
            pairs = array_pairs(names, path)
            if not pairs:
                raise UsageError(
                    f"{path} holds {', '.join(names) or 'no arrays'}. "
                    "Expected x_train and y_train, x_test and y_test, or x and y."
                )
            plain = pairs.pop("", None)
            others = pairs.keys() - {"train"} if unnamed == "test" else pairs.keys() & {"train"}
            if plain and not others:
                pairs[unnamed] = plain
            chosen, notices = request.choose(pairs, path)
            used = [name for keys in chosen.values() for name in keys.values()]
            require_memory(sum(_stored_bytes(archive, name, path) for name in used), path)
            notes = [name for name in names if name.casefold() == "note"]
            arrays = {name: npy.read_array(archive.open(f"{name}.npy")) for name in used + notes}
            note = " ".join(text for name in notes for text in arrays[name].astype(str).flat)
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is damaged or is not an .npz archive ({error}).") from error
    splits = {
        part: checked_split(
            arrays[keys["x"]], arrays[keys["y"]], f"{keys['x']} in {path}", f"{keys['y']} in {path}", value_range
        )
        for part, keys in chosen.items()
    }
    array_shape = arrays[(chosen.get("test") or chosen["train"])["x"]].shape
    dataset = dataset_from_splits(path.stem, splits, path, array_shape, note, value_range)
    return replace(dataset, notices=(*dataset.notices, *notices))


def _stored_bytes(archive: zipfile.ZipFile, name: str, path: Path) -> int:
    shape, dtype = array_header(archive, name)
    if dtype == np.object_:
        raise UsageError(
            f"{name} in {path} holds Python objects, which are never unpickled. "
            "Save one numeric array, or images of different sizes as a folder of class folders."
        )
    return math.prod(shape) * int(dtype.itemsize)


def read_amat(path: Path, request: SplitRequest, value_range: Range = None) -> Dataset:
    """Read a folder that holds one data set's files, or any one of those files. One that names no split is a test."""
    files = amat_files(path if path.is_dir() else path.parent)
    if not path.is_dir():
        files = [*(file for file in files if _set_name(file).casefold() == _set_name(path).casefold()), path]
        if _split_name(path) != "train":
            request = replace(request, test_name=request.test_name or _split_name(path))
    if len({_set_name(file).casefold() for file in files}) > 1:
        names = ", ".join(sorted({_set_name(file) for file in files}))
        raise UsageError(f"{path} holds several .amat data sets ({names}). Give one of their files as --data.")
    # Of two files for one split, the later wins, which is the one that was asked for.
    chosen, notices = request.choose({_split_name(file): file for file in files}, path)
    require_memory(sum(file.stat().st_size for file in chosen.values()), path)
    splits = {part: _read_text(file, value_range) for part, file in chosen.items()}
    array_shape = next(iter(splits.values())).examples.shape
    if all(split.shape == (math.prod(_AMAT_SHAPE),) for split in splits.values()):
        for part, split in splits.items():
            splits[part] = ArraySplit(split.examples.reshape(-1, *_AMAT_SHAPE), split.labels)
    first = next(iter(chosen.values()))
    dataset = dataset_from_splits(
        _set_name(first) or first.resolve().parent.name, splits, path, array_shape, "", value_range
    )
    return replace(dataset, augmentation="none", notices=(*dataset.notices, *notices))


def _split_name(file: Path) -> str:
    words = _SPLIT_IN_NAME.findall(file.stem)
    return usual_spelling(words[-1]) if words else "test"


def _set_name(file: Path) -> str:
    """Return the file's name without its last word for a split, which is what the files of one data set share."""
    words = list(_SPLIT_IN_NAME.finditer(file.stem))
    if not words:
        return file.stem
    return (file.stem[: words[-1].start()] + file.stem[words[-1].end() :]).strip("_-. ")


def _read_text(file: Path, value_range: Range) -> ArraySplit:
    try:
        with warnings.catch_warnings(action="ignore"):  # An empty file is reported below.
            table = np.loadtxt(file, dtype=np.float32, encoding="utf-8-sig", ndmin=2)
    except (OSError, ValueError) as error:
        cause = str(error).partition("; use `usecols`")[0].rstrip(".")
        raise UsageError(
            f"Could not read {file}: {cause}. Expected UTF-8 text with one example a line: "
            "its values and then its label, separated by spaces."
        ) from error
    return checked_split(table[:, :-1], table[:, -1], str(file), f"The last column of {file}", value_range)
