"""Quicker routes through AutoAttack's own code, with the same arithmetic and the same random numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def shortcuts(attack: Any, device: torch.device) -> Iterator[None]:
    from pyautoattack import fab_base

    attack.square.eta_rectangles = cache(attack.square.eta_rectangles)
    # Square draws its corners on the host, moves them to the device, and waits for them at every slice.
    attack.square.random_int = lambda low, high: int(low + (high - low) * torch.rand(1))
    names = ("projection_l2", "projection_linf") if device.type == "cpu" else ()
    originals = {name: getattr(fab_base, name) for name in names}
    vars(fab_base).update({name: _with_vector_sort(projection) for name, projection in originals.items()})
    try:
        yield
    finally:
        vars(fab_base).update(originals)


def stable_argsort(rows: Tensor) -> Tensor:
    """NumPy sorts integers with vector instructions, so each fp32 value is packed with its position into one."""
    bits = (rows + 0.0).view(torch.int32)  # the sum turns −0 into 0
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long().bitwise_left_shift_(32).bitwise_or_(torch.arange(rows.shape[1]))
    keys.numpy().sort()
    return keys.bitwise_and_(0xFFFFFFFF)


class _VectorSort(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sort, torch.argsort) and not args[0].sum().isnan():
            order = stable_argsort(args[0])
            return order if func is torch.argsort else (args[0].gather(1, order), order)
        return func(*args, **kwargs or {})


def _with_vector_sort(projection: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Sorting is most of FAB's time on a CPU."""

    def project(*arguments: Tensor) -> Tensor:
        with _VectorSort():
            return projection(*arguments)

    return project
