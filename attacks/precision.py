"""Switching off torch's shortcuts in fp32 arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """True fp32: by default a recent NVIDIA GPU convolves with ten bits of mantissa, and a CPU may be set to use bf16.

    torch has older switches and newer ones, and raises on reading an older one while the two disagree. A user's model
    may read them, so both are set.
    """
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        newer = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.rnn, onednn.matmul]
        for backend in newer:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # they disagreed already
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in newer:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
