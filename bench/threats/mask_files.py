"""Reading the value of --mask, and fitting it to the examples. NumPy is imported only when a mask is read."""

from __future__ import annotations

import hashlib
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.errors import UsageError
from bench.files import replacing
from bench.wording import cause, dimensions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Shares = NDArray[np.float32]

NO_MASK = "none"


class MaskInMemory(str):
    """An array that was passed as `mask=`. It is also a text that names it, so it is stored like any other setting."""

    shares: Shares


def mask_source(value: Any) -> str:
    """Parse the value of --mask: a file, "none", or in Python an array."""
    if isinstance(value, str | Path):
        if not str(value).strip():
            raise ValueError("Give an .npy file or an image.")
        return NO_MASK if str(value).strip().lower() == NO_MASK else value if isinstance(value, str) else str(value)
    shares = _checked(value.detach().cpu().float() if hasattr(value, "detach") else value, "The mask")
    source = MaskInMemory(f"array-{_hash(shares)[:12]}")
    source.shares = shares
    return source


def names_a_mask(source: str | None) -> bool:
    return source not in (None, NO_MASK)


def read_mask(source: str) -> Shares:
    """Return the shares as they were saved. An image gives its brightness, so white may move and black is fixed."""
    if isinstance(source, MaskInMemory):
        return source.shares
    path = Path(source).expanduser()
    if not path.is_file():
        raise UsageError(f"--mask names {source}, and there is no such file.")
    try:
        array = _stored_array(path) if path.suffix.lower() in (".npy", ".npz") else _brightness(path)
    except UsageError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read the mask {source} ({cause(error)}). Give an .npy file or an image.") from None
    return _checked(array, f"The mask {source}")


def mask_hash(source: str) -> str:
    """Hash the shares, so that a mask is the same under any file name and in any number format."""
    return _hash(read_mask(source))


def mask_name(source: str) -> str:
    return "" if isinstance(source, MaskInMemory) else Path(source).name


def saved_mask(value: Any, folder: Path) -> str:
    """Return a file that holds the mask. An array is written into `folder`, since a run must find it again."""
    source = mask_source(value)
    if not isinstance(source, MaskInMemory):
        return source
    import numpy as np

    if not (path := folder / f"mask-{mask_hash(source)[:12]}.npy").exists():
        with replacing(path) as file:
            np.save(file, source.shares)
    return str(path)


def shaped_like_one(shares: Shares, shape: tuple[int, ...], flat_channels_last: bool = False) -> Shares | None:
    """Lay out a mask for one input as that input is served, or return None if it fits in no way."""
    rows = shaped_like_all(shares[None], shape, 1, flat_channels_last)
    return None if rows is None else rows[0]


def shaped_like_all(
    shares: Shares, shape: tuple[int, ...], examples: int, flat_channels_last: bool = False
) -> Shares | None:
    """Lay out one mask for each example. The channels may come last, or be left out. A row may also be flat."""
    import numpy as np

    if shares.ndim < 2 or len(shares) != examples:
        return None
    given, (channels, *sides) = shares.shape[1:], shape
    if given == shape or (sides and given == (1, *sides)):
        return shares
    if sides and given == tuple(sides):
        return shares[:, None]
    if given == (np.prod(shape),):
        if not flat_channels_last:
            return shares.reshape(examples, *shape)
        shares, given = shares.reshape(examples, *sides, channels), (*sides, channels)
    return np.moveaxis(shares, -1, 1) if sides and given in ((*sides, channels), (*sides, 1)) else None


def _stored_array(path: Path) -> Any:
    import numpy as np

    stored = np.load(path, allow_pickle=False)
    if isinstance(stored, np.ndarray):
        return stored
    with stored:
        if "mask" not in stored and len(stored) != 1:
            raise UsageError(f"{path} holds {len(stored)} arrays. Save the mask alone, or under the name mask.")
        return stored["mask" if "mask" in stored else stored.files[0]]


def _brightness(path: Path) -> Any:
    import numpy as np
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        if image.mode.startswith("I"):
            return np.asarray(image) / (2**16 - 1)
        grey, opacity = np.moveaxis(np.asarray(ImageOps.exif_transpose(image).convert("RGBA").convert("LA")), -1, 0)
    if grey.max() == 1:  # Segmentation tools write the classes 0 and 1 as they are.
        return grey
    return (grey / 255) * (opacity / 255)


def _checked(values: Any, name: str) -> Shares:
    import numpy as np

    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise UsageError(f"{name} must be an array of numbers from 0 to 1, shaped like one input or like all.")
    shares = np.ascontiguousarray(array, dtype=np.float32) + np.float32(0)  # Adding zero turns -0 into 0.
    if not np.isfinite(shares).all():
        raise UsageError(f"{name} holds NaN or infinite values. Give each value a share from 0 to 1.")
    if shares.min() < 0 or shares.max() > 1:
        advice = " Divide it by 255." if shares.min() >= 0 and shares.max() == 255 else ""
        raise UsageError(
            f"{name} holds values from {shares.min():g} to {shares.max():g}, but a share of ε is from 0 to 1.{advice}"
        )
    if not shares.any():
        raise UsageError(f"{name} is 0 everywhere, so no value could change. Use 1 for the values that may.")
    return shares


def _hash(shares: Shares) -> str:
    return hashlib.sha256(dimensions(shares.shape).encode() + shares.astype("<f4").tobytes()).hexdigest()
