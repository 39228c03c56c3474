"""Reading the architecture from a state dict: its keys and shapes, and for the rest BatchNorm's statistics."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.errors import ModelError
from bench.models.names import RESNET_BLOCKS
from bench.models.resnets import PreActBlock
from bench.models.state_dicts import Weights, bare_names

_Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, _Activation] = {
    "ReLU": F.relu,
    "SiLU": F.silu,
    "GELU": F.gelu,
    "ELU": F.elu,
    "LeakyReLU": partial(F.leaky_relu, negative_slope=0.1),
    "Softplus": F.softplus,
}
_LEAD = 1.5  # Every other variant's mismatch must be this many times the winner's.
_FEW_UPDATES = 10  # After fewer, BatchNorm's statistics say nothing.
_FEWEST_IMAGES, _MOST_IMAGES, _PIXELS_WANTED = 16, 64, 16_384
# The first few BatchNorm layers show the activation. A shortcut's effect shows only further on.
_LAYERS_FOR_ACTIVATION, _LAYERS_FOR_SHORTCUT = 6, 12


class _Variant(NamedTuple):
    activation: str
    raw_skip: bool


class _Distances(NamedTuple):
    """How far BatchNorm's stored means lie from those of its inputs, and from zero. Both are squared."""

    from_inputs: float
    from_zero: float


def recognise(weights: Weights) -> str | None:
    """Name the architecture by a few telling keys, or return None. Loading then checks every key."""
    shapes = {
        name: tuple(weights[key].shape) for name, key in bare_names(weights).items() if isinstance(weights[key], Tensor)
    }

    def count(stage: str) -> int:
        return sum(bool(re.fullmatch(rf"{stage}\.\d+\.conv1\.weight", name)) for name in shapes)

    if first := shapes.get("block1.layer.0.conv1.weight"):
        return f"wrn-{6 * count('block1.layer') + 4}-{first[0] // 16}"
    if shapes.get("3.weight") == (32, 16, 3, 3) and shapes.get("9.weight") == (64, 64, 3, 3):
        return "small-cnn"
    blocks = tuple(count(f"layer{stage}") for stage in (1, 2, 3, 4))
    bottleneck = "layer1.0.conv3.weight" in shapes
    fitting = [name for name, known in RESNET_BLOCKS.items() if known == blocks and bottleneck == (name == "resnet50")]
    name = fitting[0] if fitting else None
    if name and shapes.get("conv1.weight", ())[2:] == (7, 7):  # It is torchvision's, whose keys timm shares.
        return f"timm:{name}"
    if name == "resnet18" and shapes.get("layer2.0.bn1.weight") == (64,):  # It normalises before it widens.
        return "preact-resnet18" if any(key.startswith("bn.") for key in shapes) else "preact-resnet18-nobn"
    return name


def recognise_variant(network: nn.Module, arch: str, shape: tuple[int, ...], images: Tensor | None) -> tuple[str, str]:
    """Return the full name of `arch`, whose ReLU form `network` is, and a sentence that says how it was found.

    Keys show neither the activation nor where a shortcut starts. But each BatchNorm stores the mean of its inputs,
    and only the true network gives those means again. That needs no labels, and made-up images will do.
    """
    names = _variant_names(arch)
    x = _inputs_for(network, shape, images)
    layers = slice(1, _LAYERS_FOR_SHORTCUT if arch.startswith("preact") else _LAYERS_FOR_ACTIVATION)
    found = {variant: _distances(network, x, variant, layers) for variant in names}
    best = min(found, key=found.__getitem__)
    mismatch = found[best].from_inputs
    explains_the_means = mismatch < found[best].from_zero / 2

    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    if not explains_the_means and max(int(layer.num_batches_tracked or 0) for layer in norms) < _FEW_UPDATES:
        return arch, f"Recognised the weights as {arch}. Its BatchNorm layers were never trained, so ReLU is assumed."

    not_built_in = {
        activation: _distances(network, x, _Variant(activation, best.raw_skip), layers).from_inputs
        for activation in _ACTIVATIONS
        if _Variant(activation, best.raw_skip) not in names
    }
    if _LEAD * min(not_built_in.values()) < mismatch:
        raise ModelError(
            f"The keys are those of {arch}, but BatchNorm's statistics suggest another activation, such as "
            f"{min(not_built_in, key=not_built_in.__getitem__)}. Pass the network as --arch FILE.py:callable."
        )
    has_close_rival = any(_LEAD * mismatch > found[variant].from_inputs for variant in found if variant != best)
    if has_close_rival or not explains_the_means:
        raise ModelError(
            f"The keys are those of {arch}, but they do not show the activation, and BatchNorm's statistics do not "
            f"settle it. Pass --arch {', '.join(names.values())} or FILE.py:callable."
        )
    name = names[best]
    return name, f"Recognised the weights as {name}, by their keys and BatchNorm's statistics (--arch overrides it)."


def _variant_names(arch: str) -> dict[_Variant, str]:
    """Name each built-in network that has the same keys as `arch`."""
    activations = {"ReLU": ""}
    if arch != "small-cnn" and not arch.startswith("timm:"):
        activations["SiLU"] = "-silu"
    shortcuts = {False: ""}
    if arch.startswith("preact"):
        shortcuts[True] = "-rawskip"
    return {
        _Variant(activation, raw_skip): arch + shortcut_suffix + activation_suffix
        for activation, activation_suffix in activations.items()
        for raw_skip, shortcut_suffix in shortcuts.items()
    }


def _inputs_for(network: nn.Module, shape: tuple[int, ...], images: Tensor | None) -> Tensor:
    """Give a few images, plain or standardised, whichever suits the first BatchNorm better.

    The network's normalisation is not known yet. The first BatchNorm undoes a wrong one, but for the padding.
    """
    count = max(_FEWEST_IMAGES, min(_MOST_IMAGES, _PIXELS_WANTED // (shape[1] * shape[2])))
    pixels = _photo_like_noise(count, shape) if images is None else images[:count].cpu()
    standardised = (pixels - pixels.mean()) / pixels.std().clamp_min(1e-6)
    plain = _Variant("ReLU", raw_skip=False)
    return min(pixels, standardised, key=lambda x: _distances(network, x, plain, slice(1)).from_inputs)


class _Enough(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def _distances(network: nn.Module, x: Tensor, variant: _Variant, layers: slice) -> _Distances:
    """Run the network as this variant, and measure the `layers` of its BatchNorms, counted in the order they run."""
    distances: list[Tensor] = []

    def measuring_forward(layer: nn.BatchNorm2d, x: Tensor) -> Tensor:
        assert layer.running_mean is not None and layer.running_var is not None
        both = torch.stack([layer.running_mean - x.mean((0, 2, 3)), layer.running_mean])
        distances.append((both.square() / (layer.running_var + layer.eps)).median(1).values)
        if len(distances) == layers.stop:
            raise _Enough
        return F.batch_norm(x, None, None, layer.weight, layer.bias, training=True, eps=layer.eps)

    with contextlib.ExitStack() as changes, contextlib.suppress(_Enough):
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                changes.enter_context(_changed(layer, forward=partial(measuring_forward, layer)))
            elif isinstance(layer, nn.ReLU):
                changes.enter_context(_changed(layer, forward=_ACTIVATIONS[variant.activation]))
            elif isinstance(layer, PreActBlock):
                changes.enter_context(_changed(layer, raw_skip=variant.raw_skip))
        network(x)
    return _Distances(*torch.stack(distances[layers]).mean(0).tolist())


@contextlib.contextmanager
def _changed(layer: nn.Module, **attributes: object) -> Iterator[None]:
    """Set these attributes of the layer for a while."""
    before = dict(vars(layer))
    vars(layer).update(attributes)
    try:
        yield
    finally:
        vars(layer).clear()
        vars(layer).update(before)


def _photo_like_noise(count: int, shape: tuple[int, ...]) -> Tensor:
    """Make noise with detail at every scale and channels that go together, as in a photograph."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    scales = (noise(count, 1, side, side) + 0.4 * noise(count, shape[0], side, side) for side in (1, 2, 4, 8, 16, 32))
    enlarged = [0.8**level * F.interpolate(scale, shape[1:], mode="bilinear") for level, scale in enumerate(scales)]
    x = torch.stack(enlarged).sum(0)
    return x / (4 * x.std()) + 0.5
