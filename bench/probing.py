"""Checking that a model and a data set fit each other, before any long work."""

import torch
from torch import Tensor, nn

from bench.errors import UsageError


def class_count(model: nn.Module, x: Tensor, classes: int) -> int:
    """The number of logits that `model`, in eval mode, gives each example; the labels need `classes`."""
    try:
        with torch.no_grad():
            logits = model(x.clone())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        size = "×".join(map(str, x.shape[1:]))
        raise UsageError(
            f"The model cannot take this data's inputs of {size}: {str(error).partition(chr(10))[0]}"
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(x):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        size = "×".join(map(str, x.shape[1:]))
        raise UsageError(
            f"For {len(x)} inputs of {size} the model must return {len(x)} rows of logits; it gave {found}."
        )
    if logits.shape[1] < max(2, classes):
        raise UsageError(f"The model has {logits.shape[1]} outputs, but the labels need {max(2, classes)}.")
    return logits.shape[1]
