"""Finding one row of logits for each example in whatever a network returns."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from bench.errors import RunError, out_of_memory
from bench.wording import cause, dimensions

LOGIT_NAMES = ("logits", "logit", "class_logits", "cls_logits")
_MASK = -1e8  # Networks rule a class out with −inf, −1e9 or the lowest float.
_LARGEST_ORDINARY_LOGIT = 1e6
_BELOW_THE_REST = 30  # A logit this far below all others has a probability that fp32 cannot add to theirs.


class ModelFailure(RunError):
    """A network raised an exception, which is the `__cause__` of this one."""


class ModelOutOfMemory(ModelFailure, torch.OutOfMemoryError):
    """A network ran out of memory. This is still an OutOfMemoryError, so that a caller can try a smaller batch."""


def failure(error: Exception, model: str, x: Tensor) -> ModelFailure:
    kind = ModelOutOfMemory if out_of_memory(error) else ModelFailure
    return kind(f"The model {model} failed on an input of {dimensions(x.shape)} ({network_cause(error)}).")


def network_cause(error: BaseException) -> str:
    """Say in a few words why a network failed."""
    if "TorchScript interpreter" in str(error):  # It puts the cause last, after its traceback.
        return str(error).strip().splitlines()[-1].rstrip(".")
    return cause(error)


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put the network in eval mode for a while. Afterwards each layer has its former mode."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():  # Parents come first.
            if module.training != training:
                module.train(training)


def tensors_in(output: Any, place: str = "", depth: int = 3) -> dict[str, Tensor]:
    """Give the tensors in an output by their place, such as "0", "logits" or "1.logits". A bare tensor's is ""."""
    if isinstance(output, Tensor | fx.Proxy):
        return {place: output}  # type: ignore[dict-item]
    if depth == 0 or output is None:
        return {}
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        names = [*getattr(output, "__dict__", ()), *getattr(output, "__slots__", ()), *LOGIT_NAMES]
        parts = {name: getattr(output, name, None) for name in names}
    found: dict[str, Tensor] = {}
    for name, part in parts.items():
        found |= tensors_in(part, f"{place}.{name}" if place else str(name), depth - 1)
    return found


def as_rows(logits: Tensor, x: Tensor, sigmoid: bool = False) -> Tensor:
    """Undo a final squeeze, and give a single output, which speaks for class 1, a column for class 0."""
    if logits.dtype in (torch.float16, torch.bfloat16):  # The network uses autocast inside.
        logits = logits.float()
    if logits.ndim < 2 and (x.shape[0] == 1 or logits.numel() == x.shape[0]):
        logits = logits.reshape(x.shape[0], -1)
    if logits.ndim == 2 and logits.shape[1] == 1:
        return torch.cat([1 - logits if sigmoid else torch.zeros_like(logits), logits], 1)
    return logits


def has_masked_classes(logits: Tensor) -> bool:
    """Say whether the network rules out some classes, and does not merely have huge logits."""
    masked = logits <= _MASK
    return bool(masked.any()) and bool((logits[~masked].abs() < _LARGEST_ORDINARY_LOGIT).all())


def with_finite_masks(logits: Tensor) -> Tensor:
    """Put each masked class just below the others. The answers stay, and losses and attacks meet no infinity.

    A row in which every class is masked stays infinite, so that it is refused.
    """
    masked = logits <= _MASK
    lowest = logits.masked_fill(masked, math.inf).amin(1, keepdim=True)
    return torch.where(masked, lowest - _BELOW_THE_REST, logits)
