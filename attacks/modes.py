"""Borrowing a model in eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Modes come back layer by layer: a blanket `train()` would unfreeze a frozen BatchNorm.

    cuDNN refuses a recurrent layer's backward pass in eval mode, so a model that has one does without cuDNN.
    """
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    cudnn = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(cudnn and not _is_recurrent(model))
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        for layer, training in modes:
            layer.training = training


def _is_recurrent(model: nn.Module) -> bool:
    """By a weight's name, which scripted and exported layers keep too."""
    return any("weight_hh_l0" in layer._parameters for layer in model.modules())
