"""The size at which a trained model gets image files, found without loading its weights."""

import math
from functools import cache
from pathlib import Path

from bench.models.huggingface import hf_image_format, is_hf_folder
from bench.models.image_format import ImageFormat, trained_format
from bench.models.libraries import timm_image_format
from bench.models.registry import is_hub_model
from bench.models.sources import open_model
from bench.models.weight_files import card_of
from bench.records.run import weights_file


def resized_side(model: str) -> int | None:
    """Give the side of the square to which `model`, as --init names it, has image files resized. None if it has none.

    The default radius follows from it. For an oblong input it is the side of a square with as many pixels.
    """
    image_format = _image_format(model)
    return round(math.sqrt(math.prod(image_format.size[1:]))) if image_format else None


def _image_format(model: str) -> ImageFormat | None:
    if not is_hub_model(model):
        if is_hf_folder(Path(model).expanduser()):
            return hf_image_format(model)
        card = card_of(weights_file(model))
        return trained_format(card) if card else None
    hub, _, name = model.strip().partition(":")
    if hub.lower() == "hf" and Path(name).expanduser().is_dir():
        return hf_image_format(name)
    return _published_format(hub.lower(), name)


@cache
def _published_format(hub: str, name: str) -> ImageFormat | None:
    """A sweep asks once for each run, and asking the hub is slow."""
    if hub == "hf":
        return hf_image_format(name)
    if hub == "timm" and ":" not in name:
        return timm_image_format(name)
    return open_model(f"{hub}:{name}").image_format  # The zoo loads weights only when the network is built.
