"""What names and file headers tell of a data set, without reading it or importing torch."""

import io
import math
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.data.file_names import TABLE_SUFFIXES, amat_files, image_files, table_files
from bench.data.hub_files import holds_images, hub_splits, image_columns, is_hub_data
from bench.data.split_names import SPLIT_WORDS, mentions_split, usual_spelling, words_in
from bench.errors import UsageError
from bench.wording import closest

if TYPE_CHECKING:
    from PIL.Image import Image

Keys = dict[str, str]  # It maps "x" and "y" to the names that an archive has for them.

SHAPES = {
    "digits": (1, 8, 8),
    "cifar10": (3, 32, 32),
    "cifar100": (3, 32, 32),
    "mnist": (1, 28, 28),
    "fashion-mnist": (1, 28, 28),
    "svhn": (3, 32, 32),
}
NAMES = tuple(SHAPES)
_ROLE_WORDS = {
    **dict.fromkeys(("x_adv", "xadv", "x", "images", "image", "data", "inputs", "features"), "x"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "y"),
}
_IMAGES_TO_FIND_A_COLOUR_ONE = 20
_CLOSE_ENOUGH_FOR_A_FILE = 0.8


def dataset_name(source: str) -> str | None:
    """Return the known data set that `source` spells, such as "cifar10" for "CIFAR-10", or None for a path."""
    return {_letters(name): name for name in NAMES}.get(_letters(source))


def is_table(source: str) -> bool:
    """Say whether `source` is a table with one example a row, or a folder that holds only such tables."""
    path = Path(source).expanduser()
    if dataset_name(source):
        return False
    try:
        if path.is_dir():
            files = table_files(path)
            if not files or amat_files(path) or any(image_files(path)):
                return False
            return not any(map(holds_images, files))
    except OSError:
        return False
    return path.suffix.lower() in TABLE_SUFFIXES and not holds_images(path)


def existing_data(source: str) -> Path:
    """Return the file or folder that `source` names, or refuse it with a guess at what was meant."""
    path = Path(source).expanduser()
    try:
        if not source or not path.exists():
            raise UsageError(f"There is no data set, file or folder {source!r}; {_hint(source, path)}")
    except OSError as error:
        raise UsageError(f"Could not read {error.filename or path}: {error.strerror}.") from error
    return path


def _hint(source: str, path: Path) -> str:
    is_bare_word = not path.suffix and len(path.parts) <= 1
    if is_bare_word and (name := closest(source, NAMES)):
        return f"did you mean {name}?"
    beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    if neighbour := closest(path.name, beside, _CLOSE_ENOUGH_FOR_A_FILE):
        return f"did you mean {path.parent / neighbour}?"
    return f"give a path or one of {', '.join(NAMES)}."


def example_values(data: str, image_size: int | None) -> int | None:
    """Count the values in one example. Return None if the data cannot be read; `load_dataset` then says why."""
    if name := dataset_name(data):
        return math.prod(SHAPES[name])
    if is_table(data):
        return None
    path = Path(data).expanduser()
    try:
        if path.suffix.lower() == ".npz" and not path.is_dir():
            with zipfile.ZipFile(path) as archive:
                keys = next(iter(array_pairs(array_names(archive), path).values()))
                shape, _ = array_header(archive, keys["x"])
            return math.prod(shape[1:])
        if path.is_dir() and amat_files(path):
            path = amat_files(path)[0]
        if path.suffix.lower() == ".amat":
            with path.open(encoding="utf-8-sig") as lines:
                return next(len(line.split()) - 1 for line in lines if line.strip())
        if image_size:
            return 3 * image_size**2
        if is_hub_data(path):
            table = next(iter(hub_splits(path).values()))
            images = table.data.column(image_columns(table)[0])
            return _values_in_image(io.BytesIO(images[0]["bytes"].as_py()))
        return max(map(_values_in_image, sorted(image_files(path))[:_IMAGES_TO_FIND_A_COLOUR_ONE]))
    except (OSError, ValueError, LookupError, StopIteration, zipfile.BadZipFile):
        return None


def array_names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def array_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], Any]:
    """Read an array's shape and dtype, without its values."""
    from numpy.lib import format as npy

    with archive.open(f"{name}.npy") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return shape, dtype


def array_pairs(names: Iterable[str], path: Path) -> dict[str, Keys]:
    """Pair the arrays by the split that they name. `X_train`, `trainX` and `train_images` mean the same."""
    splits: dict[str, Keys] = {}
    for name in names:
        if meaning := _split_and_role(name):
            split, role = meaning
            if (other := splits.setdefault(split, {}).setdefault(role, name)) != name:
                raise UsageError(f"{path} holds both {other} and {name}. Keep the one that is meant.")
    for split, keys in splits.items():
        if split in SPLIT_WORDS and len(keys) == 1:
            ((role, name),) = keys.items()
            missing = f"labels (y_{split})" if role == "x" else f"examples (x_{split})"
            raise UsageError(f"{path} holds {name} but not its {missing}.")
    return {split: keys for split, keys in splits.items() if len(keys) == 2}


def _split_and_role(array_name: str) -> tuple[str, str] | None:
    """Return ("test_ood", "x") for `x_test_ood`, and ("", "y") for `labels`."""
    name = "_".join(words_in(array_name))
    for word, role in _ROLE_WORDS.items():
        for rest in (name.removeprefix(word), name.removesuffix(word)):
            is_separate = rest.startswith("_") or rest.endswith("_")
            if rest != name and (rest in ("", *SPLIT_WORDS) or (is_separate and mentions_split(rest))):
                return usual_spelling(rest.strip("_")), role
    return None


def _values_in_image(file: str | io.BytesIO) -> int:
    from PIL import Image

    with Image.open(file) as image:
        return image.width * image.height * (1 if is_grey(image) else 3)


def is_grey(image: "Image") -> bool:
    if image.mode in ("P", "PA"):  # A GIF has a palette, whatever it shows.
        red, green, blue, _ = (band.tobytes() for band in image.convert("RGBA").split())
        return red == green == blue
    return image.mode in ("1", "L", "LA") or is_sixteen_bit(image)


def is_sixteen_bit(image: "Image") -> bool:
    """Pillow reads a deep PGM into 32 bits, scaled from the file's own maximum to 65,535."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
