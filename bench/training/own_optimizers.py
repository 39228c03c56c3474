"""What a user's optimiser may need beyond `step()`: a closure, or being told when training pauses."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bench.training.freezing import batch_norms

_BATCHES_FOR_STATISTICS = 10


def step_with_closure(optimizer: torch.optim.Optimizer, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
    """Step an optimiser whose gradients are ready, and offer it a closure, as L-BFGS and SAM need.

    Most optimisers call the closure once, before they change anything. That call gets `loss` and costs no pass. Every
    other call runs `recompute`, which leaves fresh gradients and returns their loss.
    """
    if not inspect.signature(optimizer.step).parameters:
        optimizer.step()
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    at_first: Tensor | None = _sizes(weights)

    def closure() -> Any:
        nonlocal at_first
        is_unchanged = at_first is not None and torch.equal(at_first, _sizes(weights))
        at_first = None
        if is_unchanged:
            return loss
        with torch.enable_grad():
            return recompute()

    optimizer.step(closure)


@torch.no_grad()
def _sizes(weights: Sequence[Tensor]) -> Tensor:
    """Measure each weight and gradient, which shows a change to either without keeping a copy."""
    gradients = [weight.grad for weight in weights if weight.grad is not None and not weight.grad.is_sparse]
    return torch.stack(torch._foreach_norm([*weights, *gradients]))


def has_modes(optimizer: torch.optim.Optimizer) -> bool:
    """A schedule-free optimiser takes its gradients at one set of weights, and `eval()` puts in the one to be used."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


@contextmanager
def in_training_mode(optimizer: Any, model: nn.Module) -> Iterator[list[Tensor]]:
    """Keep an optimiser that has modes in training mode for the duration.

    Afterwards the list that is yielded holds the last inputs that the model trained on, for `refresh_statistics`.
    """
    recent: deque[Tensor] = deque(maxlen=_BATCHES_FOR_STATISTICS if batch_norms(model) else 0)

    def remember(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if module.training:
            recent.extend(x.detach().clone() for x in inputs[:1])

    last_inputs: list[Tensor] = []
    optimizer.train()
    with model.register_forward_pre_hook(remember):
        yield last_inputs
    optimizer.eval()
    last_inputs.extend(recent)


@torch.no_grad()
def refresh_statistics(model: nn.Module, batches: Sequence[Tensor]) -> None:
    """Set BatchNorm's running statistics from these batches, because the weights that they described are gone."""
    momenta = {layer: layer.momentum for layer in batch_norms(model)}
    examples = 0
    for x in batches:
        examples += len(x)
        for layer in momenta:
            layer.momentum = len(x) / examples  # This makes the running statistics a plain mean over the examples.
        model(x)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
