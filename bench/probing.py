"""Checking that a model and a data set fit each other, before any long work."""

import torch
from torch import Tensor, nn

from bench.errors import UsageError
from bench.hardware.memory import out_of_memory
from bench.wording import dimensions

_COMMON_SHAPES = [(3, 32, 32), (1, 28, 28), (3, 64, 64), (3, 96, 96), (3, 224, 224), (1, 8, 8), (784,), (3072,)]
_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


def class_count(model: nn.Module, x: Tensor, classes: int) -> int:
    """The number of logits that `model`, in eval mode, gives each example; the labels need `classes`."""
    size = dimensions(x.shape[1:])
    try:
        logits = _outputs(model, x)
    except _SHAPE_ERRORS as error:
        if out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"The model cannot take this data's inputs of {size}: {cause}.{_hint(model, x)}") from error
    if not _is_logits(logits, x):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"For {len(x)} inputs of {size} the model must return {len(x)} rows of logits; it gave {found}."
            + _hint(model, x)
        )
    if logits.shape[1] < max(2, classes):
        raise UsageError(f"The model has {logits.shape[1]} outputs, but the labels need {max(2, classes)}.")
    return logits.shape[1]


def _outputs(model: nn.Module, x: Tensor) -> Tensor:
    with torch.no_grad():
        outputs: Tensor = model(x.clone())
    return outputs


def _is_logits(outputs: object, x: Tensor) -> bool:
    return isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == len(x)


def _hint(model: nn.Module, x: Tensor) -> str:
    """A layer's complaint names its own sizes, not the input size that the user has to supply."""
    for shape in _COMMON_SHAPES:
        try:
            if _is_logits(_outputs(model, x.new_zeros(len(x), *shape)), x):
                return f" It does take {dimensions(shape)}."
        except _SHAPE_ERRORS:
            continue
    return ""
