"""timm's and torchvision's networks, by name."""

from typing import Any

import torch
from torch import nn

from bench.errors import ModelError
from bench.models.image_format import ImageFormat
from bench.models.model_source import ModelSource
from bench.models.normalization import Normalization
from bench.wording import cause, did_you_mean, dimensions


def fresh_timm_network(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    import timm

    name = _known_name(name)
    try:
        config = timm.models.get_pretrained_cfg(name)
        size = {"img_size": shape[1:]} if config and config.fixed_input_size else {}
        network: nn.Module = timm.create_model(name, in_chans=shape[0], num_classes=classes, **size)
        with torch.no_grad():  # Many of them shrink a small image to nothing, and only say so when run.
            network.eval()(torch.zeros(1, *shape))
    except Exception as error:
        raise ModelError(f"timm cannot build {name} for {dimensions(shape)} images ({cause(error)}).") from error
    return network.train()


def fresh_torchvision_network(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    from torchvision import models

    if name not in (names := models.list_models(models)):
        raise ModelError(f"torchvision has no classifier '{name}'.{did_you_mean(name, names)}")
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options["image_size"] = shape[1]
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = True  # They warn without it.
    try:
        network: nn.Module = models.get_model(name, num_classes=classes, **options)
    except (AssertionError, ValueError) as error:
        raise ModelError(f"torchvision cannot build {name} for {dimensions(shape)} images ({cause(error)}).") from error
    if shape[0] != 3:
        path, stem = next((path, layer) for path, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
        geometry: dict[str, Any] = {name: getattr(stem, name) for name in ("kernel_size", "stride", "padding")}
        network.set_submodule(path, nn.Conv2d(shape[0], stem.out_channels, bias=stem.bias is not None, **geometry))
    return network


def open_timm_model(name: str) -> ModelSource:
    import timm

    names_a_place = ":" in name  # timm's `hf-hub:` and `local-dir:` do.
    if not names_a_place:
        name = _known_name(name)
    network = _pretrained(name)
    config = {"fixed_input_size": False} | network.pretrained_cfg | timm.data.resolve_model_data_config(network)
    size = tuple(config["input_size"])
    arch = f"timm:{config['architecture'] if names_a_place else name}"

    def load(shape: tuple[int, ...], classes: int, images: object) -> tuple[nn.Module, str]:
        if len(shape) != 3 or shape[0] != size[0]:
            raise ModelError(f"{name} takes images of {dimensions(size)}, but the data's are {dimensions(shape)}.")
        if config["fixed_input_size"] and shape != size:
            return _pretrained(name, img_size=shape[1:]), arch  # timm resamples the position embeddings.
        return network, arch

    names = config.get("label_names") or (imagenet_names() if network.num_classes == 1000 else None)
    return ModelSource(
        name,
        load,
        normalization=Normalization(config["mean"], config["std"]),
        image_format=ImageFormat.from_timm(config),
        class_names=names if isinstance(names, list) else None,
        pretrained=True,
        has_head=network.num_classes > 0,
    )


def timm_image_format(name: str) -> ImageFormat | None:
    """Look up how a pretrained model has images resized, in the table that comes with timm."""
    import timm

    try:
        config = timm.models.get_pretrained_cfg(_known_name(name))
    except RuntimeError as error:
        raise ModelError(f"timm has no pretrained weights for {name} ({cause(error)}).") from error
    return ImageFormat.from_timm(config.to_dict()) if config else None


def imagenet_names() -> list[str]:
    """List ImageNet-1k's classes by label, each with its synonyms."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_descriptions())


def reconnect_hub() -> None:
    """Let timm 1.0.9, which robustbench pins, download through huggingface_hub 2.

    It takes that version for absent, because a helper for uploads has gone.
    """
    from huggingface_hub import errors, hf_hub_download
    from timm.models import _hub

    if not _hub.has_hf_hub():
        vars(_hub).update(
            _has_hf_hub=True, hf_hub_download=hf_hub_download, EntryNotFoundError=errors.EntryNotFoundError
        )


def _pretrained(name: str, img_size: tuple[int, ...] | None = None) -> Any:
    import timm

    reconnect_hub()
    try:
        return timm.create_model(name, pretrained=True, img_size=img_size)  # timm drops a keyword that is None.
    except Exception as error:
        at_size = f" at {dimensions(img_size)} pixels" if img_size else ""
        raise ModelError(f"timm could not get pretrained weights for {name}{at_size} ({cause(error)}).") from error


def _known_name(name: str) -> str:
    import timm

    if not timm.is_model(name.lower()):
        raise ModelError(f"timm has no model '{name}'.{did_you_mean(name.partition('.')[0], timm.list_models())}")
    return name.lower()
