"""Replaying a function's GPU kernels as a CUDA graph, which removes the cost of launching them."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_CALLS_BEFORE_CAPTURE = 3
_Tensors = tuple[Tensor, ...]


class GraphCache:
    """Calls functions of tensors and hashable constants, as graphs once a call has recurred.

    A function returns a tuple of tensors, and must launch the same kernels whenever its constants and shapes are the
    same. One that waits for the GPU cannot be captured and is simply called.
    """

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any], _Tensors]] = {}
        self._waits: set[Hashable] = set()
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[..., _Tensors], *arguments: Any) -> _Tensors:
        key = (function, *[(a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments])
        if key in self._waits:
            return function(*arguments)
        if key not in self._graphs:
            self._calls[key] += 1
            if self._calls[key] <= _CALLS_BEFORE_CAPTURE:
                return self._rehearse(key, function, arguments)
            self._graphs[key] = self._capture(function, arguments)
        graph, slots, outputs = self._graphs[key]
        for slot, argument in zip(slots, arguments, strict=True):
            if isinstance(slot, Tensor):
                slot.copy_(argument)
        graph.replay()
        return tuple(output.clone() for output in outputs)

    def _rehearse(self, key: Hashable, function: Callable[..., _Tensors], arguments: tuple[Any, ...]) -> _Tensors:
        # Early calls compile and autotune, which waits; only the last one shows what the function itself does.
        watch = self._calls[key] == _CALLS_BEFORE_CAPTURE
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if watch else "default")
            try:
                outputs = function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(self._stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._waits.add(key)
        return outputs

    def _capture(
        self, function: Callable[..., _Tensors], arguments: tuple[Any, ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Any], _Tensors]:
        slots = [a.detach().clone() if isinstance(a, Tensor) else a for a in arguments]
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an earlier graph in the middle of a capture would spoil it
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                outputs = function(*slots)
        finally:
            if collecting:
                gc.enable()
        return graph, slots, outputs
