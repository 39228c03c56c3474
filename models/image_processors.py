"""Splitting the work of a transformers image processor in two: resizing, and a normalisation that joins the model.

Attacks work on pixels in [0, 1], so they must come between the two.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bench.errors import ModelError
from bench.models.normalization import Normalization
from bench.wording import dimensions

_WIDE, _TALL = (400, 300), (300, 400)
_ORANGE = (250, 120, 10)  # Its channels differ, so that a swap of two shows.
_DECIMALS = 7  # fp32 holds about this many.


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ModelError('hf: models need transformers: run `pip install ".[hf]"` in a clone of bench.') from error
    return transformers


def measure_processor(processor: Any) -> tuple[tuple[int, int, int], Normalization]:
    """Find the size and the normalisation from what the processor does to plain images. Refuse one that does more.

    Its settings would not do: EfficientNet's processor divides by its deviation twice.
    """
    black, white = (_processed(processor, Image.new("RGB", _WIDE, colour)) for colour in ("black", "white"))
    zero, one = black.double().mean((1, 2)), white.double().mean((1, 2))
    std = 1 / (one - zero)
    mean = -zero * std
    if len(black) == 3 and std.isfinite().all() and std.min() > 0:
        normalization = _as_stated(processor, mean.tolist(), std.tolist())
        orange = torch.tensor(_ORANGE, dtype=torch.uint8).view(3, 1, 1).expand_as(black)
        images = [Image.new("RGB", size, _ORANGE) for size in (_WIDE, _TALL)]
        if all(_pixels(processor, normalization, image).equal(orange) for image in images):
            channels, height, width = black.shape
            return (channels, height, width), normalization
    raise ModelError(
        f"The model's image processor, {type(processor).__name__}, does more than resize, crop and normalise RGB "
        "images. Wrap the model in a module that takes pixels in [0, 1], and give it as FILE.py:callable."
    )


def scaled_processor(settings: dict[str, Any], height_factor: float, width_factor: float) -> dict[str, Any]:
    """Scale every length in a processor's settings, so that its family's rule for resizing holds at the new size."""
    factors = {"height": height_factor, "width": width_factor}
    scaled = dict(settings)
    for name in ("size", "crop_size"):
        if lengths := settings.get(name):
            scaled[name] = {
                side: round(length * factors.get(side, height_factor)) for side, length in lengths.items() if length
            }
    return scaled


def uint8_transform(settings: dict[str, Any], size: tuple[int, int, int]) -> Callable[[Image.Image], Tensor]:
    """Build the processor that `settings` describe, and return a function from an image to its pixels at `size`."""
    transformers, name = import_transformers(), settings["image_processor_type"]
    kind = getattr(transformers, name, None)
    # A checkpoint may have brought the settings, so only the library's image processors are built.
    if not (isinstance(kind, type) and issubclass(kind, transformers.BaseImageProcessor)) or "Timm" in kind.__name__:
        raise ModelError(f"transformers has no image processor {name} that bench can use.")
    processor = kind.from_dict(settings)  # type: ignore[attr-defined]
    given, normalization = measure_processor(processor)
    if given != size:
        raise ModelError(f"{name} gives images of {dimensions(given)}, not {dimensions(size)}. Leave --image-size out.")
    return partial(_pixels, processor, normalization)


def _as_stated(processor: Any, mean: list[float], std: list[float]) -> Normalization:
    """Prefer the processor's stated numbers where the measured ones confirm them, since those have no rounding."""
    stated = [np.ravel(getattr(processor, name, None) or np.nan) for name in ("image_mean", "image_std")]
    if np.allclose(stated[0], mean, atol=1e-5) and np.allclose(stated[1], std, atol=1e-5):
        return Normalization(tuple(stated[0]), tuple(stated[1]))
    return Normalization(tuple(np.round(mean, _DECIMALS)), tuple(np.round(std, _DECIMALS)))


def _processed(processor: Any, image: Image.Image | Tensor) -> Tensor:
    values: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    return values.float()


def _pixels(processor: Any, normalization: Normalization, image: Image.Image) -> Tensor:
    """Process the image, and undo the normalisation. A scan, in grey floats from 0 to 255, is not rounded."""
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (normalization.mean, normalization.std))
    if image.mode == "F":
        scan = torch.from_numpy(np.array(image)).expand(3, -1, -1)
        return (_processed(processor, scan) * std + mean) * 255
    return ((_processed(processor, image) * std + mean) * 255).round().clamp(0, 255).byte()
