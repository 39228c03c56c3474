"""Image files, decoded only when a batch asks for them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from bench.data.headers import is_grey, is_sixteen_bit
from bench.data.split import Split, as_pixels
from bench.errors import UsageError
from bench.models.image_format import ImageFormat

T = TypeVar("T")
_WHITE_IN_16_BITS = 65535
_THREADED_VALUES = 3 * 96 * 96  # Smaller images decode faster than threads hand them over.
_THREADED_AT_ONCE = 1024
_MOST_HEADERS = 2500
_MOST_VALUES_UNRESIZED = 4_500_000  # A batch of 128 such images takes 2.3 GB before the first layer.
_MOST_PIXELS_BEFORE_CROPPING = 50_000_000
_ADVICE_TO_RESIZE = "Pass --image-size N to resize and crop them."


class ImageFiles(Protocol):
    """Encoded images by row: the files of a folder, or a column of a Parquet file."""

    root: Path
    names: Sequence[str]  # They are relative to the root.

    def open(self, row: int) -> IO[bytes]: ...

    def sizes(self, rows: Iterable[int]) -> list[int]: ...


@dataclass
class FolderFiles:
    root: Path
    names: Sequence[str] = field(repr=False)

    def open(self, row: int) -> IO[bytes]:
        return (self.root / self.names[row]).open("rb")

    def sizes(self, rows: Iterable[int]) -> list[int]:
        try:
            return [(self.root / self.names[row]).stat().st_size for row in rows]
        except OSError as error:
            raise UsageError(f"Could not read the image {error.filename}: {error.strerror}.") from error


class Resizer:
    """Resizes and crops decoded images as an `ImageFormat` says."""

    def __init__(self, image_format: ImageFormat) -> None:
        self._format = image_format
        self._transform = image_format.transform()

    def __call__(self, image: Image.Image) -> Tensor:
        if image.mode != "F":
            return self._transform(image)
        # Interpolation can overshoot. Rounding to 16 bits keeps an image of the right size exactly as it is.
        levels = self._for_floats(image).clamp(0, 255).mul(_WHITE_IN_16_BITS / 255).round()
        return levels.div(_WHITE_IN_16_BITS).expand(self._format.size)

    @cached_property
    def _for_floats(self) -> Callable[[Image.Image], Tensor]:
        if self._format.processor:
            return self._transform  # It gives floats for floats.
        grey = (1, *self._format.size[1:])
        return replace(self._format, size=grey, border=self._format.border[:1]).transform()


@dataclass(eq=False)
class ImageSplit(Split):
    """Examples streamed from image files. Only their names and labels stay in memory."""

    files: ImageFiles
    rows: Tensor
    labels: Tensor
    shape: tuple[int, ...] = ()
    resize: Resizer | None = None
    targets: Tensor | None = None
    device: torch.device | str = "cpu"
    streamed = True

    def select(self, indices: Tensor) -> "ImageSplit":
        indices = indices.cpu()
        targets = None if self.targets is None else self.targets[indices]
        return replace(self, rows=self.rows[indices], labels=self.labels[indices], targets=targets)

    def to(self, device: torch.device | str) -> "ImageSplit":
        return replace(self, device=device)

    def names(self) -> list[str]:
        return [self.files.names[row] for row in self.rows.tolist()]

    def stored(self, indices: Tensor) -> Tensor:
        examples = self.for_each(self.example, indices.tolist())
        if not examples:
            return torch.empty(0, *self.shape, dtype=torch.uint8, device=self.device)
        if any(example.is_floating_point() for example in examples):
            examples = [as_pixels(example) for example in examples]
        return torch.stack(examples).contiguous().to(self.device)

    def example(self, index: int) -> Tensor:
        """Return one image in the split's shape: uint8, or float32 in [0, 1] if its file has 16 bits."""
        return self.fitted(self.image(index))

    def full_size(self, index: int) -> Tensor:
        """Return one image as `example` does, but neither resized nor cropped."""
        return pixels_of(self.image(index)).expand(self.shape[0], -1, -1)

    def fitted(self, image: Image.Image) -> Tensor:
        """Bring what `image` returned into the split's shape."""
        return self.resize(image) if self.resize else pixels_of(image).expand(self.shape)

    def image(self, index: int) -> Image.Image:
        """Decode one image, upright and at its full size. A 16-bit scan becomes grey floats from 0 to 255."""
        row = int(self.rows[index])
        with _opened(self.files, row) as stored:
            self._check_fits(stored, row)
            image = _converted(stored, "L" if self.shape[0] == 1 else "RGB")
            orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation == 1:
            return image
        image.info = {}  # Pillow would write the other tags again, and it fails on those of many cameras.
        image.getexif()[ExifTags.Base.Orientation] = orientation
        return ImageOps.exif_transpose(image)

    def fingerprint(self) -> str:
        return self.fingerprint_from(self)

    def fingerprint_from(self, sample: "ImageSplit") -> str:
        """Hash the shape, all the labels, all the files' sizes, and the bytes of the files in `sample`."""
        sha = hashlib.sha256(repr((self.shape, self.file_sizes())).encode())
        sha.update(self.labels.numpy().tobytes())
        sha.update(b"".join(sample.for_each(sample.file_hash)))
        return sha.hexdigest()

    def file_sizes(self) -> list[int]:
        return self.files.sizes(self.rows.tolist())

    def file_hash(self, index: int) -> bytes:
        with _reading(self.files, int(self.rows[index])) as file:
            return hashlib.sha256(file.read()).digest()

    def sample(self, most_files: int, most_bytes: int) -> "ImageSplit":
        """Return files from even steps through the split, as many as both limits allow."""
        spread = self.spread(most_files)
        within_bytes = len(spread) * most_bytes // (1 + sum(spread.file_sizes()))
        return self.spread(max(1, min(len(spread), within_bytes)))

    def for_each(self, read: Callable[[int], T], indices: Sequence[int] | None = None) -> list[T]:
        """Call `read` on these examples' indices, or on all. Large images are read on several threads."""
        indices = range(len(self)) if indices is None else indices
        if math.prod(self.shape) < _THREADED_VALUES:
            return [read(index) for index in indices]
        results: list[T] = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(indices), _THREADED_AT_ONCE):
                results += pool.map(read, indices[start : start + _THREADED_AT_ONCE])
        return results

    def _check_fits(self, image: Image.Image, row: int) -> None:
        width, height = _upright_size(image)
        # The shorter side is resized to the split's, and only then is the centre cropped.
        pixels_before_cropping = max(self.shape[1:]) ** 2 * max(width, height) / min(width, height)
        if self.resize and pixels_before_cropping > _MOST_PIXELS_BEFORE_CROPPING:
            fault = f"is {width}×{height}, which is too thin to resize. Replace or remove it."
        elif not self.resize and (height, width) != self.shape[1:]:
            others = f"{self.shape[2]}×{self.shape[1]}"
            fault = f"is {width}×{height}, and the other images are {others}. {_ADVICE_TO_RESIZE}"
        elif not self.resize and self.shape[0] == 1 and not is_grey(image):
            fault = f"is in colour, and the other images are grey. {_ADVICE_TO_RESIZE}"
        else:
            return
        raise UsageError(f"{_place(self.files, row)} {fault}")


def shared_shape(splits: Iterable[ImageSplit]) -> tuple[int, int, int]:
    """Read the images' one size from a sample of their headers. They have one channel if those are all grey."""
    sizes: dict[tuple[int, int], Path] = {}
    grey = True
    for split in splits:
        for row in split.spread(_MOST_HEADERS).rows.tolist():
            with _opened(split.files, row) as image:
                sizes.setdefault(_upright_size(image), _place(split.files, row))
                grey = grey and is_grey(image)
            if len(sizes) > 1:
                examples = " but ".join(f"{name} is {width}×{height}" for (width, height), name in sizes.items())
                raise UsageError(f"The images differ in size: {examples}. {_ADVICE_TO_RESIZE}")
    (width, height), name = sizes.popitem()
    shape = (1 if grey else 3, height, width)
    if math.prod(shape) > _MOST_VALUES_UNRESIZED:
        raise UsageError(
            f"The images, such as {name}, are {width}×{height}, which is too large to use as they are. "
            f"{_ADVICE_TO_RESIZE} Most networks take 224."
        )
    return shape


def pixels_of(image: Image.Image) -> Tensor:
    """Return what `ImageSplit.image` decoded with channels first: uint8, or float32 in [0, 1] for a scan."""
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    if image.mode == "F":
        return pixels.mul(_WHITE_IN_16_BITS / 255).round().div(_WHITE_IN_16_BITS)
    return pixels


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if is_sixteen_bit(image):  # Pillow's conversion would clip these pixels at 255.
        return Image.fromarray(np.asarray(image, np.float32) * np.float32(255 / _WHITE_IN_16_BITS))
    if image.mode in ("I", "F"):
        raise ValueError("signed and 32-bit pixels have no fixed range")
    if _has_16_bit_channels(image):
        raise ValueError("16-bit colour or alpha would be cut to 8 bits; 16-bit grey and .npz arrays keep their depth")
    if image.mode == "P":  # Pillow warns when a transparent palette is converted directly.
        image = image.convert("RGBA")
    return image.convert(mode)


def _has_16_bit_channels(image: Image.Image) -> bool:
    """Pillow gives such a file an 8-bit mode. Only the decoder's arguments, such as "RGB;16B", tell its depth."""
    arguments = str(getattr(image, "tile", [])[:1])
    return any(depth in arguments for depth in (";16B", ";16L", ";16N"))


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Pillow turns a TIFF upright itself. The base class is asked because a PNG's `getexif` would decode it."""
    turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def _place(files: ImageFiles, row: int) -> Path:
    return files.root / files.names[row]


@contextmanager
def _reading(files: ImageFiles, row: int) -> Iterator[IO[bytes]]:
    try:
        with files.open(row) as file:
            yield file
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "damaged, or in an unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(f"Could not read the image {_place(files, row)} ({cause}). Replace or remove it.") from error


@contextmanager
def _opened(files: ImageFiles, row: int) -> Iterator[Image.Image]:
    with _reading(files, row) as file, Image.open(file) as image:
        yield image
