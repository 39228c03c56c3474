"""Arithmetic on a batch that treats each example by itself. Examples lie along the first axis."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per example so that it broadcasts over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def nonzero(sizes: Tensor) -> Tensor:
    """Raise zeros to the smallest positive number, so that it is safe to divide by them."""
    import torch

    return sizes.clamp_min(torch.finfo(sizes.dtype).tiny)


def length(x: Tensor) -> Tensor:
    """Return each example's ℓ2 norm, shaped to broadcast over it."""
    import torch

    lengths: Tensor = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
    return lengths


def peak(x: Tensor) -> Tensor:
    """Return each example's ℓ∞ norm, shaped to broadcast over it."""
    return x.abs().amax(dim=tuple(range(1, x.ndim)), keepdim=True)


def unit(x: Tensor) -> Tensor:
    """Scale each example to an ℓ2 length of one, however small it was. Zero stays zero."""
    # Squares of a tiny gradient underflow, so bring its largest entry to one first.
    x = x / nonzero(peak(x))
    return x / nonzero(length(x))
