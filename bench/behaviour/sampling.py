"""Turning the outputs of a user's code into a small sample, with the distance that rounding and chance explain."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.attacks.modes import full_precision, no_reentrant_checkpoints, seeded
from bench.hardware.devices import own_random_state
from bench.records.behaviour import Probe, Sample

CPU = torch.device("cpu")
_NUMBERS_PER_OUTPUT = 16
_DRAWS_OF_RANDOM_CODE = 8
_DEVIATIONS_ALLOWED = 4


class Output(NamedTuple):
    values: Tensor
    rounding: float  # The share of its length by which rounding may move it on another machine.


# This calls the user's code on a device. It is told the number of the draw, from 0.
Draw = Callable[[torch.device, int], list[Output]]


def take_sample(draw: Draw, probe: Probe, device: torch.device) -> Sample | None:
    """Sample the code on the CPU or, if it does not run there, on `device`. Return None if it runs on neither.

    The CPU comes first because a seed gives the same random numbers on every CPU.
    """
    for place in dict.fromkeys([CPU, device]):
        try:
            return _sample_on(place, draw, probe)
        except (Exception, SystemExit):  # If the fault is not the probe's, the real work will report it.
            continue
    return None


def _sample_on(device: torch.device, draw: Draw, probe: Probe) -> Sample:
    def condensed_draw(number: int) -> tuple[Tensor, Tensor]:
        # GPUs differ in their random numbers, so there the tolerance must cover other seeds.
        with undisturbed(device, seed=0 if device == CPU else number):
            outputs = draw(device, number)
        numbers = torch.stack([_condensed(output.values) for output in outputs])
        return numbers, numbers.norm(dim=1) * torch.tensor([output.rounding for output in outputs])

    (first, rounding), (second, _) = condensed_draw(0), condensed_draw(1)
    draws = [first, second]
    far_apart = ((first - second).norm(dim=1) > rounding).any()
    # Unseeded code can give two close draws by luck, but it cannot repeat one exactly.
    if far_apart or not (first.equal(second) or first.equal(condensed_draw(0)[0])):
        draws += [condensed_draw(number)[0] for number in range(2, _DRAWS_OF_RANDOM_CODE)]
    variances, means = torch.var_mean(torch.stack(draws), dim=0)
    tolerances = rounding + _DEVIATIONS_ALLOWED * variances.sum(dim=1).sqrt()
    return Sample(probe, [_rounded(output) for output in means], _rounded(tolerances))


def _condensed(values: Tensor) -> Tensor:
    """Add the values up in a few groups, with fixed random signs. That roughly keeps lengths and distances."""
    flat = values.detach().cpu().double().flatten().nan_to_num(nan=0, posinf=0, neginf=0)
    flat = F.pad(flat, (0, -len(flat) % _NUMBERS_PER_OUTPUT))
    signs = torch.where(fixed_noise(len(flat), seed=0) < 0.5, -1, 1)
    return (flat * signs).view(-1, _NUMBERS_PER_OUTPUT).sum(dim=0)


def _rounded(numbers: Tensor) -> list[float]:
    return [float(f"{number:.7g}") for number in numbers.tolist()]


@contextmanager
def undisturbed(device: torch.device, seed: int) -> Iterator[None]:
    """Run code seeded, in true fp32 and silently. The caller's random state is left as it was."""
    with (
        # Seeding reaches every GPU's generator, even for work on the CPU.
        own_random_state(torch.device("cuda") if torch.cuda.is_initialized() else device),
        seeded(seed),
        torch.inference_mode(False),
        torch.enable_grad(),
        full_precision(device),
        no_reentrant_checkpoints(),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
    ):
        yield


def fixed_noise(*shape: int, seed: int) -> Tensor:
    """Return values in [0, 1) that are the same on every machine."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device=CPU)


def fixed_inputs(count: int, shape: tuple[int, ...], seed: int = 0) -> Tensor:
    """Return made-up inputs in [0, 1]: noisy waves of several lengths. Real examples would leak into stored files."""
    size = math.prod(shape)
    cycles = 3.0 ** (torch.arange(count)[:, None] % 4)
    waves = (1 + torch.sin(2 * math.pi * cycles * torch.linspace(0, 1, size) + seed)) / 2
    return waves.lerp(fixed_noise(count, size, seed=seed), 0.4).view(count, *shape)


@torch.no_grad()
def set_fixed_weights(network: torch.nn.Module) -> None:
    """Give the network weights that depend on neither the run's seed nor the way in which torch initialises them."""
    for number, (name, weight) in enumerate(network.named_parameters()):
        noise = math.sqrt(12) * (fixed_noise(*weight.shape, seed=number + 1) - 0.5)  # Its variance is one.
        if weight.ndim > 1:
            weight.copy_(noise / math.sqrt(weight[0].numel()))
        elif name.endswith("bias"):
            weight.copy_(0.1 * noise)
        else:
            weight.copy_(1 + 0.1 * noise)
