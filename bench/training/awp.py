"""Adversarial weight perturbation (Wu, Xia and Wang 2020)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bench.hardware.cluster import Cluster


@contextmanager
def perturbed_weights(
    model: nn.Module, losses: Callable[[], Tensor], gamma: float, cluster: Cluster
) -> Iterator[Tensor | None]:
    """Move each weight tensor uphill by `gamma` of its own length, for the duration.

    Yields how far that raises the summed loss, to first order.
    """
    if not gamma:
        yield None
        return
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.ndim > 1 and weight.requires_grad]
    statistics = [(buffer, buffer.clone()) for buffer in model.buffers()]
    gradients = [cluster.sum(g) for g in torch.autograd.grad(losses().sum(), weights, materialize_grads=True)]
    with torch.no_grad():
        for buffer, saved in statistics:
            buffer.copy_(saved)
        lengths, slopes = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(gradients))
        # Not in place: two weights may have been handed the same gradient tensor.
        shifts = torch._foreach_mul(gradients, torch.where(slopes == 0, 0, gamma * lengths / slopes).unbind())
        torch._foreach_add_(weights, shifts)
    try:
        yield gamma * (lengths * slopes).sum() / cluster.size
    finally:
        with torch.no_grad():
            # Subtracted, because restoring a saved copy would undo the optimiser's step.
            torch._foreach_sub_(weights, shifts)
