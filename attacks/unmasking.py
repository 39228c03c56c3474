"""The same logits with more telling gradients, for models whose own mislead (after Athalye et al. 2018)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .searcher import Network

_STAIRS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc", "sign")}
_RELUS = {F.relu, torch.relu, Tensor.relu}


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def as_logits(network: Network) -> Network:
    """For a network that ends in a softmax."""
    return lambda x: network(x).clamp_min(1e-37).log()


def straight_through(network: Network) -> Network:
    """Whatever comes before the first layer, and any rounding after it, passes gradients as if it were not there."""

    def run(x: Tensor) -> Tensor:
        with _StraightThrough(x):
            return network(x.detach().clone())

    return run


def soft_relus(network: Network, sharpness: float) -> Network:
    """A ReLU that is nearly on passes some gradient, so that a search can find the way to switch it."""

    def run(x: Tensor) -> Tensor:
        with _SoftRelus(sharpness):
            return network(x)

    return run


class _StraightThrough(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x: Tensor | None = x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.conv2d, F.linear) and args and self._x is not None and args[0].numel() == self._x.numel():
            args, self._x = (args[0] + (self._x - self._x.detach()).reshape(args[0].shape), *args[1:]), None
        output = func(*args, **kwargs or {})
        return output.detach() + (args[0] - args[0].detach()) if func in _STAIRS and output.requires_grad else output


class _SoftRelus(TorchFunctionMode):
    def __init__(self, sharpness: float) -> None:
        super().__init__()
        self._sharpness = sharpness

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RELUS or not args or not args[0].requires_grad or args[0].ndim < 2:
            return func(*args, **kwargs or {})
        value = args[0].detach()
        spread = value.std(tuple(range(1, value.ndim)), keepdim=True).nan_to_num(1.0).clamp_min(1e-4)
        return value.relu() + (args[0] - value) * torch.sigmoid(value * (self._sharpness / spread))
