"""Counting what training costs. A pass is one example through one forward or one backward pass of the model."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from bench.models.outputs import tensors_in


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


@dataclass
class CountByWidth:
    """The passes of every model that is called. Which outputs were logits is known only at the end, by their width."""

    by_width: Counter[int] = field(default_factory=Counter)
    depth: int = 0  # How many calls of modules are under way.
    missed_some: bool = False

    def passes_giving(self, logits: int) -> int | None:
        return None if self.missed_some else self.by_width[logits] or None

    def enter(self, module: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling():
            self.depth += 1
        elif not self.depth:  # Counting inside a compiled training step would break it into slow pieces.
            self.missed_some = True

    def leave(self, module: nn.Module, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.depth -= 1
        # A loss or a softmax may be a module too, but has no weights.
        if self.depth or isinstance(module, _Loss) or next(chain(module.parameters(), module.buffers()), None) is None:
            return
        rows = [part for part in tensors_in(output).values() if isinstance(part, Tensor) and part.ndim in (1, 2)]
        for width, part in {part.shape[1] if part.ndim == 2 else 1: part for part in reversed(rows)}.items():
            self._add(width, part)
            if part.requires_grad:
                part.register_hook(partial(self._add, width))

    def _add(self, width: int, rows: Tensor | None) -> None:
        if rows is not None and width:  # Under vmap, one row stands for a whole batch until it is unwrapped.
            self.by_width[width] += torch.func.debug_unwrap(rows).numel() // width


@contextmanager
def counting_passes_of_any_model() -> Iterator[CountByWidth]:
    """Count the passes of models that do not exist yet, with their copies. A layer inside a model does not count."""
    count = CountByWidth()
    with (
        register_module_forward_pre_hook(count.enter),
        register_module_forward_hook(count.leave, always_call=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        yield count
