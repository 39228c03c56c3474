"""How a model wants image files resized and cropped."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from PIL.Image import Image
from torch import Tensor

from bench.errors import UsageError
from bench.models.image_processors import scaled_processor, uint8_transform
from bench.records.run import Card


@dataclass(frozen=True)
class ImageFormat:
    """An image is resized to `size` divided by `crop_fraction`, and then cropped to `size` in the centre."""

    size: tuple[int, int, int]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    # As in timm, "center" fits the shorter side, "squash" both and "border" the longer. "crop" does not resize.
    crop_mode: str = "center"
    border: tuple[float, ...] = (0.0, 0.0, 0.0)  # The padding has this colour.
    processor: str | None = None  # If this holds the JSON of a transformers image processor, that does all the work.
    # timm publishes the accuracy of some models at another side or crop than they were trained at.
    test_side: int | None = field(default=None, compare=False)
    test_crop_fraction: float = field(default=1.0, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", tuple(self.size))  # JSON has only lists.
        object.__setattr__(self, "border", tuple(self.border))
        if len(self.size) != 3 or self.size[0] not in (1, 3) or min(self.size) < 1:
            raise UsageError(f"Images cannot be read at {self.size}: it takes 1 or 3 channels and a positive size.")

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> "ImageFormat":
        size, crop = tuple(config["input_size"]), config["crop_pct"]
        image_format = cls(size, crop, config["interpolation"], config.get("crop_mode") or "center")
        if image_format.crop_mode == "border":
            image_format = replace(image_format, border=config["mean"])
        test_size, test_crop = tuple(config.get("test_input_size") or size), config.get("test_crop_pct") or crop
        if (test_size, test_crop) != (size, crop):
            image_format = replace(image_format, test_side=test_size[-1], test_crop_fraction=test_crop)
        return image_format

    def at(self, size: tuple[int, int, int]) -> "ImageFormat":
        """Give the format for a size that the user asks for. timm's test size comes with timm's test crop."""
        _, height, width = size
        if self.processor and tuple(size) != self.size:
            processor = scaled_processor(json.loads(self.processor), height / self.size[1], width / self.size[2])
            return replace(self, size=size, processor=json.dumps(processor, sort_keys=True))
        if height == width == self.test_side:
            return replace(self, size=size, crop_fraction=self.test_crop_fraction)
        return replace(self, size=size)

    def transform(self) -> Callable[[Image], Tensor]:
        """Build the library's evaluation transform, short of normalising. It gives uint8."""
        if self.processor:
            return uint8_transform(json.loads(self.processor), self.size)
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
