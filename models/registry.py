"""From an architecture's name to a network with fresh weights."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from bench.errors import ModelError
from bench.models import names, small_networks
from bench.models.huggingface import fresh_hf_network
from bench.models.libraries import fresh_timm_network, fresh_torchvision_network
from bench.models.mlp import mlp
from bench.models.resnets import PreActResNet18, ResNet, WideResNet
from bench.models.seeding import build_from_our_seed
from bench.plugins.user_code import bind_to_project, load_callable, project_of
from bench.wording import cause, dimensions

_HUBS = ("timm:", "hf:", "robustbench:")


def build_network(arch: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build `arch` for inputs of `shape`, which is (C, H, W). Only mlp, fc-* and the user's code take others."""
    if is_user_code(arch):
        return build_from_our_seed(partial(build_user_network, arch, classes))
    name = arch.strip().lower()
    build = partial(fresh_hf_network, arch.strip()[3:]) if name.startswith("hf:") else _builder(name)
    if len(shape) != 3 and not name.startswith(("fc-", names.TABLE_NETWORK)):
        raise ModelError(
            f"{name} needs images, but each input is {dimensions(shape)} values. Use mlp, fc-a, fc-b or your own."
        )
    return build(tuple(shape), classes)


def is_hub_model(source: str) -> bool:
    """Say whether `source` names a trained model on a hub, and not a file."""
    return source.strip().lower().startswith(_HUBS)


def is_user_code(arch: str) -> bool:
    name = arch.strip().lower()
    return not name.startswith((*_HUBS, "torchvision:")) and (":" in name or name.endswith(".py"))


def build_user_network(spec: str, classes: int | None) -> nn.Module:
    """Call the user's FILE.py:callable. Without a class count, it gets no arguments."""
    factory = load_callable(spec)
    if isinstance(factory, nn.Module):
        bind_to_project(factory, spec)
        return factory
    try:
        with project_of(spec).importing():
            network = _call_with_classes(factory, classes) if classes else factory()
    except Exception as error:
        raise ModelError(f"Calling {spec} failed ({cause(error)}).") from error
    if not isinstance(network, nn.Module):
        raise ModelError(f"{spec} returned a {type(network).__name__}, not a torch.nn.Module.")
    bind_to_project(network, spec)
    return network


def _call_with_classes(factory: Callable[..., Any], classes: int) -> Any:
    parameters = inspect.signature(factory).parameters
    for name in ("num_classes", "classes", "n_classes"):
        if name in parameters:
            return factory(**{name: classes})
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        with contextlib.suppress(TypeError):  # `**kwargs` usually hands num_classes on, as in torchvision
            return factory(num_classes=classes)
    return factory()


def _builder(name: str) -> Callable[[tuple[int, ...], int], nn.Module]:
    if name.startswith("timm:"):
        return partial(fresh_timm_network, name.removeprefix("timm:"))
    if name.startswith("torchvision:"):
        return partial(fresh_torchvision_network, name.removeprefix("torchvision:"))
    names.check_architecture(name)
    if name in names.SMALL_NETWORKS:
        build: Callable[[tuple[int, ...], int], nn.Module] = getattr(small_networks, name.replace("-", "_"))
        return build
    if name == names.TABLE_NETWORK:
        return mlp
    if match := names.RAPID_CNN.fullmatch(name):
        width = int(match[1] or small_networks.RAPID_WIDTH)
        return lambda shape, classes: small_networks.rapid_cnn(shape, classes, width)
    base = name.removesuffix("-silu")
    activation = nn.ReLU if base == name else nn.SiLU
    if blocks := names.RESNET_BLOCKS.get(base):
        return lambda shape, classes: ResNet(shape[0], classes, activation, blocks, base == "resnet50")
    if match := names.PREACT_RESNET.fullmatch(base):
        last_bn, raw_skip = not match[1], bool(match[2])
        return lambda shape, classes: PreActResNet18(shape[0], classes, activation, last_bn, raw_skip)
    if match := names.WIDE_RESNET.fullmatch(base):
        depth, widen = int(match[1]), int(match[2])
        if depth < 10 or depth % 6 != 4 or widen < 1:
            raise ModelError(f"There is no {name}: the depth is 10, 16, 22, 28, 34, … and the width at least 1.")
        return lambda shape, classes: WideResNet(shape[0], classes, activation, depth, widen)
    raise names.unknown_architecture(name)
