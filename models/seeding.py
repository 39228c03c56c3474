"""Letting the run's seed draw the initial weights, even if the network's file sets a seed of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode


def build_from_our_seed(build: Callable[[], nn.Module]) -> nn.Module:
    """Call `build`. If it calls `torch.manual_seed`, draw its trainable weights again as if it had not.

    All else stays as the file's seed made it. A fixed random permutation, say, may be in no checkpoint, and must come
    out the same whenever the network is built.
    """
    seed, state = torch.initial_seed(), torch.get_rng_state()
    network = build()
    if torch.initial_seed() == seed:
        return network
    with _DrawingFrom(state) as drawing:
        redrawn = dict(build().named_parameters())
    torch.set_rng_state(drawing.state)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.requires_grad and not is_lazy(parameter):
                parameter.copy_(redrawn[name])
    return network


class _DrawingFrom(TorchDispatchMode):
    """Makes each random operation go on from `state`, whatever was done to the global generator in between."""

    def __init__(self, state: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        torch.set_rng_state(self.state)
        output = func(*args, **kwargs or {})
        self.state = torch.get_rng_state()
        return output
