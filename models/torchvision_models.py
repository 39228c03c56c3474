"""torchvision's classifiers, by name."""

from typing import Any

from torch import nn

from bench.errors import ModelError
from bench.wording import cause, did_you_mean, dimensions


def fresh_torchvision_network(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    from torchvision import models

    if name not in (names := models.list_models(models)):
        raise ModelError(f"torchvision has no classifier '{name}'.{did_you_mean(name, names)}")
    options: dict[str, Any] = {"image_size": shape[1]} if name.startswith("vit_") else {}
    options |= {"init_weights": True} if name in ("googlenet", "inception_v3") else {}  # they warn without it
    try:
        network: nn.Module = models.get_model(name, num_classes=classes, **options)
    except (AssertionError, ValueError) as error:
        raise ModelError(f"torchvision cannot build {name} for {dimensions(shape)} images ({cause(error)}).") from error
    if shape[0] != 3:
        path, stem = next((path, layer) for path, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
        geometry: dict[str, Any] = {name: getattr(stem, name) for name in ("kernel_size", "stride", "padding")}
        network.set_submodule(path, nn.Conv2d(shape[0], stem.out_channels, bias=stem.bias is not None, **geometry))
    return network
