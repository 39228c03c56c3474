"""AutoAttack (Croce and Hein 2020): the authors' code, driven one stage and one batch at a time."""

import logging
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bench.attacks.attack_model import AttackModel, Network, Tensors
from bench.threats import Threat
from bench.threats.tensors import peak

_STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
_RAND = ("apgd-ce", "apgd-dlr")


def stages(classes: int, random: bool = False) -> tuple[str, ...]:
    """The DLR loss needs three classes, and its targeted form four; with fewer the result is not standard."""
    if random:
        return _RAND if classes >= 3 else _RAND[:1]
    return _STANDARD if is_standard(classes) else tuple(stage for stage in _STANDARD if stage != "apgd-t")


def is_standard(classes: int) -> bool:
    return classes >= 4


def image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the (C, H, W) in which AutoAttack sees an input. What is no image is laid out as nearly a square."""
    if len(shape) == 3:
        return shape
    size = math.prod(shape)
    height = max(side for side in range(1, math.isqrt(size) + 1) if size % side == 0)
    return (1, height, size // height) if height > 1 else (size, 1, 1)


def canvas(shape: tuple[int, ...], tiles: int) -> Tensor:
    """Mark where an input's values lie on the smallest image that the authors' Square can start from.

    Under ℓ2 it lays `tiles` tiles down an image, and crashes if one overhangs, as on 32×24 or 24×24. The model never
    sees the padding.
    """

    def fits(height: int, width: int) -> bool:
        tile, margin = height // tiles, height % tiles // 2
        return tile == 1 or margin <= min(height % tile, width % tile)

    channels, height, width = image_shape(shape)
    if len(shape) != 3 and min(height, width) < tiles:
        side = tiles * math.ceil(math.sqrt(math.prod(shape)) / tiles)
        return (torch.arange(side * side) < math.prod(shape)).view(1, side, side)
    sizes = product(*(range(max(side, tiles), max(side, tiles) + tiles) for side in (height, width)))
    mask = torch.zeros(channels, *min((size for size in sizes if fits(*size)), key=math.prod), dtype=torch.bool)
    mask[:, :height, :width] = True
    return mask


def run_stage(
    network: Network, threat: Threat, stage: str, x: Tensor, y: Tensor, classes: int, seed: int, random: bool = False
) -> tuple[Tensor, list[str]]:
    """Return the points that one stage claims, or the clean inputs where it found none, and its warnings."""
    from pyautoattack import AutoAttack, checks

    shape, limits = tuple(x.shape[1:]), threat.limits
    unit = limits.to_unit_range(x)
    mask = canvas(shape, threat.square_tiles if stage == "square" else 1)
    places = None if mask.all() else mask.flatten().nonzero()[:, 0].to(x.device)

    def inputs(images: Tensor) -> Tensor:
        return (images if places is None else images.flatten(1)[:, places]).reshape(-1, *shape)

    def model(images: Tensor) -> Tensor:
        logits = network(limits.from_unit_range(inputs(images)))
        if images.requires_grad and not logits.requires_grad:
            return logits + 0 * images.flatten(1)[:, :1]  # A model that cuts the graph has zero gradients.
        return logits.clone()  # AutoAttack edits logits in place.

    norm, version = threat.peer_name, "rand" if random else "standard"
    attack = AutoAttack(model, norm=norm, eps=threat.eps / limits.width, seed=seed, device=x.device, version=version)
    attack.attacks_to_run = [stage]
    for targeted in (attack.apgd_targeted, attack.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, classes - 1)
    checks.funcs.update(dict.fromkeys(checks.funcs, 0))  # Else one dynamic model would taint every later one.
    images = unit if places is None else x.new_zeros(len(x), mask.numel()).index_copy_(1, places, unit.flatten(1))
    images = images.reshape(len(x), *mask.shape).contiguous()
    with _contained(x.device) as warnings:
        points, _ = attack.run_standard_evaluation(images, y, batch_size=len(x))
    return limits.moved_like(inputs(points.detach()), x), sorted(warnings)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # Counts differ between batches, and what follows the first sentence points to a file that is not installed.
        sentence = re.split(r"[!.] ", record.getMessage())[0]
        self.messages.add(re.sub(r"\d+ points", "points", sentence))


@contextmanager
def _contained(device: torch.device) -> Iterator[set[str]]:
    """AutoAttack reseeds the global generators, clears the trace function, and only logs what it notices."""
    logger, collector, tracer = logging.getLogger("auto-attack"), _Collector(), sys.gettrace()
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addHandler(collector)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield collector.messages
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)
        sys.settrace(tracer)


def as_network(attack_model: AttackModel) -> Network:
    """Wrap the attack model for AutoAttack, which expects any batch size, and contiguous gradients of true scale."""

    def replayed(x: Tensor) -> Tensor:
        logits: Tensor = _Replayed.apply(x, attack_model)
        return logits

    def direct(x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            x = x.view_as(x)
            x.register_hook(lambda gradient: gradient.contiguous())
        # Nothing is padded, since AutoAttack's batch keeps its size for hundreds of calls.
        return torch.cat([attack_model.forward(part) for part in x.split(attack_model.rows)])

    return replayed if attack_model.replays else direct


def _forward(attack_model: AttackModel, x: Tensor) -> Tensors:
    return (attack_model.logits(x),)


def _backward(attack_model: AttackModel, x: Tensor, output_gradient: Tensor) -> Tensors:
    # A confident example's output gradient would underflow in half precision.
    scale = peak(output_gradient).clamp_min(torch.finfo(output_gradient.dtype).tiny)
    gradient = attack_model.gradient(x, lambda _: output_gradient / scale)[1]
    return (gradient * scale.reshape(-1, *[1] * (x.ndim - 1)),)


class _Replayed(torch.autograd.Function):
    """Runs both directions as CUDA graphs. The backward one repeats the forward pass, which beats launching it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, attack_model: AttackModel) -> Tensor:
        ctx.x, ctx.attack_model = x.detach().clone(), attack_model
        return attack_model.in_batches(lambda part: attack_model.repeated(_forward, part), ctx.x)[0]

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None]:
        attack_model = ctx.attack_model
        (gradient,) = attack_model.in_batches(
            lambda *part: attack_model.repeated(_backward, *part), ctx.x, output_gradients[0]
        )
        return gradient.contiguous(), None
