"""Gradients around whatever hides them inside a model (BPDA, after Athalye et al. 2018). Values are unchanged.

Ordinary layers are trusted. What lies between two of them may be anything, even a library that torch cannot see. If
its output follows an earlier tensor closely, the backward pass takes it for a straight line from that tensor.
"""

import re
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bench.threats.tensors import nonzero

_KINDS = {
    "weighted": r"conv(_transpose)?\dd|linear",
    "layer": r"matmul|\w+_norm|(leaky_|p)?relu_?|[gs]?elu|silu|\w+_pool\dd"
    r"|interpolate|pad|flatten|grid_sample|flip|roll",
    "sum": r"add_?",
    "rearranging": r"__getitem__|view|reshape|permute|transpose|contiguous|clone|dropout",
    "rounding": r"(round|floor|ceil|trunc|sign)_?",
    "export": r"numpy|__array__",
}
# How closely a tensor must follow an earlier one: more so if it has a gradient of its own, which might be sound.
_CORRELATION_IF_CUT, _CORRELATION = 0.5, 0.9
_REMEMBERED = 8


@cache
def kind_of(name: str) -> str | None:
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, name.partition(".")[0])), None)


def recording(name: str, args: Any) -> AbstractContextManager[Any]:
    """Record the gradient of one call of torch's function `name`, even under `no_grad` or `inference_mode`."""
    if args and isinstance(first := args[0], Tensor):
        wanted = not (first.is_leaf and first.requires_grad and re.fullmatch(r".*[^_]_|__(set|i).*", name))
    else:
        wanted = name in ("cat", "stack", "einsum")
    return torch.inference_mode(False) if wanted else nullcontext()  # Leaving it also turns gradients on.


class Bpda(TorchFunctionMode):
    """Bridges the places where the graph from `x` is cut, and with `everywhere` those where it only might mislead.

    With `forced`, gradients are recorded even where the model turns them off.
    """

    def __init__(self, x: Tensor, everywhere: bool, forced: bool) -> None:
        super().__init__()
        self._x, self._everywhere, self._forced = x, everywhere, forced
        self._trusted = WeakIdKeyDictionary()
        self._recent: deque[Tensor] = deque(maxlen=_REMEMBERED)
        self._past_a_weighted_layer = False
        self.in_forward = True

    def __exit__(self, *details: Any) -> None:
        self.in_forward = False
        self._recent.clear()
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with recording(name, args) if self._forced else nullcontext():
            if args and isinstance(args[0], Tensor) and args[0].is_floating_point() and (kind := kind_of(name)):
                return self._call(kind, func, args, kwargs)
            return func(*args, **kwargs)

    def _call(self, kind: str, func: Any, args: Any, kwargs: Any) -> Any:
        first, *rest = args
        if kind == "export":
            return func(first.detach(), *rest, **kwargs)
        if kind == "rounding":
            output = func(first.detach(), *rest, **kwargs)
            return first if func.__name__.endswith("_") else output + (first - first.detach())
        if kind == "rearranging":
            trusted = self._is_trusted(first)
        elif kind == "sum":
            args = [self._bridged(term) if isinstance(term, Tensor) else term for term in args]
            trusted = all(self._is_trusted(term) for term in args if isinstance(term, Tensor))
        else:
            args, trusted = [self._bridged(first, weighted=kind == "weighted"), *rest], True
            self._past_a_weighted_layer |= kind == "weighted"
        output = func(*args, **kwargs)
        return self.trust(output) if trusted and isinstance(output, Tensor) else output

    def trust(self, value: Tensor) -> Tensor:
        if value.requires_grad:
            self._trusted[value] = value._version, value.grad_fn
            self._recent.append(value)
        return value

    def _is_trusted(self, value: Tensor) -> bool:
        """A tensor loses its trust once it is edited in place, or given a backward pass of the model's own."""
        return value.requires_grad and bool(self._trusted.get(value) == (value._version, value.grad_fn))

    def _bridged(self, value: Tensor, weighted: bool = False) -> Tensor:
        if value.ndim < 2 or not value.is_floating_point() or (value.requires_grad and not self._everywhere):
            return value
        if not self._is_trusted(value):
            sources = [*filter(self._is_trusted, self._recent), self._x_like(value)]
        elif weighted and self._past_a_weighted_layer:  # A network that cleans the input ends here.
            sources = [self._x]
        else:
            return value
        fits = [(*_fit(value, source), source) for source in sources if source.shape == value.shape]
        correlation, slope, source = max(fits, key=lambda fit: fit[0], default=(0.0, value, value))
        if correlation < (_CORRELATION if value.requires_grad else _CORRELATION_IF_CUT):
            return value
        return self.bridge(value, source, slope)

    def bridge(self, value: Tensor, source: Tensor, slope: Tensor) -> Tensor:
        """Return `value`, with the gradient of a straight line from `source`."""
        return self.trust(_Bridge.apply(value, source, slope, self))

    def _x_like(self, value: Tensor) -> Tensor:
        """Return the input as a preprocessing step may have reshaped or resized it."""
        x = self._x
        if value.numel() == x.numel():
            return x.reshape(value.shape)
        if value.ndim == x.ndim == 4 and value.shape[:2] == x.shape[:2] and not self._past_a_weighted_layer:
            return F.interpolate(x, value.shape[2:], mode="bilinear")
        return x


@torch.no_grad()
def _fit(value: Tensor, source: Tensor) -> tuple[float, Tensor]:
    """Return the correlation, and the least-squares slope for each channel, drawn a little toward the common one."""
    within = tuple(range(2, value.ndim)) if value[0, 0].numel() > 1 else tuple(range(1, value.ndim))
    value, source = (part - part.mean(within, keepdim=True) for part in (value.float(), source.float()))
    both, of_source = ((part * source).mean((0, *within), keepdim=True) for part in (value, source))
    correlation = both.mean() / nonzero((of_source.mean() * value.square().mean()).sqrt())
    slope = (both + 0.01 * both.mean()) / nonzero(of_source + 0.01 * of_source.mean())
    return float(correlation.abs().nan_to_num(0.0)), slope


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor, slope: Tensor, bpda: Bpda) -> Tensor:
        ctx.slope, ctx.bpda = slope, bpda
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.bpda.in_forward:  # The model takes a gradient of its own, which must stay what it was.
            return gradients[0], None, None, None
        return None, gradients[0] * ctx.slope, None, None
