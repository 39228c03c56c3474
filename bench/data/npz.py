"""Data sets in NumPy's `.npz` archives."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from bench.data.arrays import checked_split, dataset_from_splits, require_memory
from bench.data.parts import PART_WORDS, part_for_testing
from bench.data.split import Dataset
from bench.errors import UsageError

ROLE_WORDS = {
    **dict.fromkeys(("x", "xadv", "image", "images", "data", "inputs", "features"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "y"),
}
Keys = dict[str, str]  # the archive's names for "x" and "y"


def read_npz(path: Path) -> Dataset:
    """Arrays that name no part, such as `x` and `y`, are test data."""

    def choose(parts: Mapping[str, Keys]) -> dict[str, Keys | None]:
        return {"train": parts.get("train"), "test": part_for_testing(parts) or parts.get("")}

    return _read(path, choose)


def read_training_npz(path: Path) -> Dataset:
    """Training data only, which the arrays that name no part then are."""

    def choose(parts: Mapping[str, Keys]) -> dict[str, Keys | None]:
        if parts and parts.keys() <= {"test", "val"}:
            raise UsageError(f"{path} has only test data. Training needs arrays x_train and y_train, or x and y.")
        return {"train": parts.get("train") or parts.get("")}

    return _read(path, choose)


def _read(path: Path, choose: Callable[[Mapping[str, Keys]], Mapping[str, Keys | None]]) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            chosen = {part: keys for part, keys in choose(_parts(names, path)).items() if keys}
            if not chosen:
                raise UsageError(
                    f"{path} holds {', '.join(names) or 'no arrays'}. "
                    "Expected x_train and y_train, x_test and y_test, or x and y."
                )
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
        part: checked_split(arrays[keys["x"]], arrays[keys["y"]], f"{keys['x']} in {path}", f"{keys['y']} in {path}")
        for part, keys in chosen.items()
    }
    *_, last = chosen.values()
    return dataset_from_splits(path.stem, splits, path, arrays[last["x"]].shape, note)


def _parts(names: Iterable[str], path: Path) -> dict[str, Keys]:
    """Pairs of arrays by the part they name: `X_train`, `trainX` and `train_images` mean the same."""
    spellings = {
        spelling: (part, role)
        for role_word, role in ROLE_WORDS.items()
        for part_word, part in {**PART_WORDS, "": ""}.items()
        for spelling in (role_word + part_word, part_word + role_word)
    }
    parts: dict[str, Keys] = {}
    for name in names:
        if meaning := spellings.get(re.sub(r"[\W_]", "", name.casefold())):
            part, role = meaning
            if (other := parts.setdefault(part, {}).setdefault(role, name)) != name:
                raise UsageError(f"{path} holds both {other} and {name}. Keep the one that is meant.")
    for part, keys in parts.items():
        if part and len(keys) == 1:
            ((role, name),) = keys.items()
            missing = f"labels (y_{part})" if role == "x" else f"examples (x_{part})"
            raise UsageError(f"{path} holds {name} but not its {missing}.")
    return {part: keys for part, keys in parts.items() if len(keys) == 2}


def _stored_bytes(archive: zipfile.ZipFile, name: str, path: Path) -> int:
    with archive.open(f"{name}.npy") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype == np.object_:
        raise UsageError(
            f"{name} in {path} holds Python objects, which are never unpickled. "
            "Save one numeric array, or images of different sizes as a folder of class folders."
        )
    return math.prod(shape) * dtype.itemsize
