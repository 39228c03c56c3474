"""Switches that hold for a while and are put back: eval mode, true fp32, and the seeds of the global generators."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back, through `train()`: an adapter unmerges there, and a frozen BatchNorm stays so.

    cuDNN refuses a recurrent layer's backward pass in eval mode, so a model that has one does without cuDNN.
    """
    modes = [(layer, layer.training) for _, layer in model.named_modules(remove_duplicate=False)]
    model.eval()
    cudnn = torch._C._get_cudnn_enabled()
    # Such a layer is known by a weight's name, which scripted and exported layers keep too.
    torch._C._set_cudnn_enabled(cudnn and not any("weight_hh_l0" in layer._parameters for layer, _ in modes))
    try:
        with no_reentrant_checkpoints():
            yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        for layer, training in modes:  # Parents come first.
            if layer.training != training:
                layer.train(training)


@contextmanager
def no_reentrant_checkpoints() -> Iterator[None]:
    """A re-entrant checkpoint refuses `torch.autograd.grad`, so its function is simply called."""
    checkpoint: Any = CheckpointFunction
    before, checkpoint.apply = checkpoint.apply, lambda function, keeps_random_state, *inputs: function(*inputs)
    try:
        yield
    finally:
        checkpoint.apply = before


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in true fp32. By default a recent NVIDIA GPU convolves in TF32, and a CPU may be set to use bf16.

    torch has older switches and newer ones, and raises on reading an older one while the two disagree. A user's model
    may read them, so both are set.
    """
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        newer = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.rnn, onednn.matmul]
        for backend in newer:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # They disagreed already.
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in newer:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def autotuned_convolutions(wanted: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape, or forbid it. Timing repays itself only where shapes recur."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def allows_tf32(device: torch.device) -> bool:
    """Say whether "fp32" on this device may now mean TF32, which came with bf16 in NVIDIA's Ampere."""
    backends: Any = torch.backends
    allowed = device.type == "cuda" and "tf32" in (
        backends.cudnn.conv.fp32_precision,
        backends.cuda.matmul.fp32_precision,
    )
    return allowed and torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and put NumPy's and Python's back. Torch's are left to the caller."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    # `torch.manual_seed` is slow, and would leave its seed waiting for a GPU that the caller starts later.
    torch.default_generator.manual_seed(seed)
    torch.mps.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
