"""The two threat models. A norm gives an attack three things: a start, a direction and a projection."""

from dataclasses import dataclass

import torch
from torch import Tensor

# How far outside the ball fp32 rounding can leave a point that was projected onto it.
_RELATIVE_SLACK = 1e-5
_PIXEL_SLACK = 2**-23


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per example so that it broadcasts over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def length(x: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
    return lengths


def peak(x: Tensor) -> Tensor:
    return x.abs().amax(dim=tuple(range(1, x.ndim)), keepdim=True)


def unit(x: Tensor) -> Tensor:
    """Each example at ℓ2 length one, however small it was; zero stays zero."""
    # Squares of a tiny gradient underflow, so bring its largest entry to one first.
    x = x / peak(x).clamp_min(torch.finfo(x.dtype).tiny)
    return x / length(x).clamp_min(torch.finfo(x.dtype).tiny)


@dataclass(frozen=True)
class Threat:
    """A ball of radius `eps` around each input, within [0, 1], and the PGD that searches it."""

    norm: str
    eps: float
    step: float
    steps: int

    def start(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """A random perturbation for each example."""
        noise = torch.empty_like(like)
        if self.norm == "linf":
            return noise.uniform_(-self.eps, self.eps, generator=generator)
        radius = like.new_empty(len(like)).uniform_(0, self.eps, generator=generator)
        return unit(noise.normal_(generator=generator)) * per_example(radius, like)

    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest move of size one. An undefined gradient moves nothing."""
        if self.norm == "linf":
            return gradient.sign()
        return unit(gradient.nan_to_num(0.0))

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        change = point - x
        if self.norm == "linf":
            change.clamp_(-self.eps, self.eps)
        else:
            change *= (self.eps / length(change).clamp_min(torch.finfo(x.dtype).tiny)).clamp_max(1)
        return change.add_(x).clamp_(0, 1)

    def contains(self, point: Tensor, x: Tensor) -> Tensor:
        """Which points are legal, measured in fp64. NaN is not."""
        point, x = point.cpu().double().flatten(1), x.cpu().double().flatten(1)
        change = ((point - x).abs() - _PIXEL_SLACK).clamp_min(0)
        size = change.amax(1) if self.norm == "linf" else change.norm(dim=1)
        return (size <= self.eps * (1 + _RELATIVE_SLACK)) & (point.amin(1) >= 0) & (point.amax(1) <= 1)
