"""Counting what training costs. A pass is one example through one forward or one backward pass of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class Count:
    passes: int = 0


@contextmanager
def counting_passes(model: nn.Module) -> Iterator[Count]:
    """Count every call of `model`, and every gradient that flows back through its logits. Nothing waits for a GPU."""
    count = Count()

    def count_backward(gradient: Tensor | None) -> None:
        if gradient is not None:
            count.passes += len(gradient)

    def count_forward(module: nn.Module, inputs: object, logits: Tensor) -> None:
        count.passes += len(logits)
        if logits.requires_grad:
            logits.register_hook(count_backward)

    with model.register_forward_hook(count_forward):
        yield count
