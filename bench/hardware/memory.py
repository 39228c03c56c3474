"""Recognising that a device has run out of memory."""

import torch

# How the CPU's allocator, MPS, cuBLAS and cuDNN say it: none of them raises torch.OutOfMemoryError.
_WORDS = ("can't allocate memory", "out of memory", "ALLOC_FAILED")


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _WORDS)
