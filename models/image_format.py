"""How a model wants image files resized and cropped."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from PIL.Image import Image
from torch import Tensor

from bench.errors import ModelError, UsageError
from bench.records.run import Card


@dataclass(frozen=True)
class ImageFormat:
    """Resized to size / crop_fraction, then cropped in the centre."""

    size: tuple[int, int, int]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    # timm's: "center" fits the shorter side, "squash" both, "border" the longer. "crop" does not resize.
    crop_mode: str = "center"
    border: tuple[float, ...] = (0.0, 0.0, 0.0)  # the colour of its padding
    processor: str | None = None  # the JSON of a transformers image processor, which then does the work at this size

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", tuple(self.size))  # JSON has only lists
        object.__setattr__(self, "border", tuple(self.border))
        if len(self.size) != 3 or self.size[0] not in (1, 3) or min(self.size) < 1:
            raise UsageError(f"Images cannot be read at {self.size}: it takes 1 or 3 channels and a positive size.")

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> "ImageFormat":
        mode = config.get("crop_mode") or "center"
        image_format = cls(config["input_size"], config["crop_pct"], config["interpolation"], mode)
        return replace(image_format, border=config["mean"]) if mode == "border" else image_format

    def at(self, size: tuple[int, int, int]) -> "ImageFormat":
        return self if tuple(size) == self.size else replace(self, size=size, processor=None)

    def transform(self) -> Callable[[Image], Tensor]:
        """The library's own evaluation transform, short of normalising: it gives uint8."""
        if self.processor:
            return partial(processed, _processor(self.processor))
        from timm.data import create_transform
        from torchvision import transforms

        resize: Callable[[Image], Tensor]
        if self.crop_mode == "crop":
            resize = transforms.Compose([transforms.CenterCrop(self.size[1:]), transforms.PILToTensor()])
        else:
            options = {"crop_pct": self.crop_fraction, "crop_mode": self.crop_mode, "mean": self.border}
            resize = create_transform(self.size, interpolation=self.interpolation, normalize=False, **options)
        return resize


def trained_format(card: Card) -> ImageFormat | None:
    """Give the way in which a checkpoint's training images were resized, if they were."""
    if card.training is None:
        return None
    stored, side = card.training.image_format, card.training.settings.get("image_size")
    if stored:
        image_format = ImageFormat(**stored).at((3, side, side)) if side else ImageFormat(**stored)
    elif side:
        image_format = ImageFormat((3, side, side))
    else:
        return None
    # Arrays are never resized, whatever the settings say.
    return image_format if math.prod(image_format.size) == math.prod(card.shape) else None


def processed(processor: Any, image: Image) -> Tensor:
    pixels: Tensor = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
    return pixels.float().round().clamp(0, 255).byte()


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ModelError('hf: models need transformers: run `pip install ".[hf]"` in a clone of bench.') from error
    return transformers


def _processor(description: str) -> Any:
    """Only one of the library's own classes, since a checkpoint may have brought the description."""
    transformers, settings = import_transformers(), json.loads(description)
    kind = getattr(transformers, settings["image_processor_type"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.BaseImageProcessor)) or "Timm" in kind.__name__:
        raise ModelError(f"transformers has no image processor {settings['image_processor_type']} that bench can use.")
    return kind.from_dict(settings)  # type: ignore[attr-defined]
