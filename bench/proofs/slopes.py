"""Tighter bounds, from a search for the best line below each ReLU (Xu et al. 2021).

Any slope from 0 to 1 gives a valid bound. So the search may be rough, and the best bound that it meets holds.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bench.proofs.bounds import Bounds, CrownBounds, Values
from bench.proofs.graph import Node

_STEPS_FOR_A_MARGIN, _STEPS_FOR_A_LAYER = 10, 5
_RATE, _DECAY = 0.5, 0.8
_VALUES_IN_A_PASS = 2**21  # Gradients need every layer's weights at once, so this counts all layers.


def optimised_drop(bounds: Bounds, node: Node, weights: Tensor, steps: int = _STEPS_FOR_A_MARGIN) -> Tensor:
    """Return `bounds.largest_drop`, with the slopes that serve each row best."""
    if not bounds.relaxations:
        return bounds.largest_drop(node, weights)
    rows = max(1, _VALUES_IN_A_PASS // sum(other.size for other in bounds.nodes))
    return torch.cat([_search(bounds, node, some, steps) for some in weights.split(rows)])


class OptimisedBounds(CrownBounds):
    """Starts from earlier bounds, and narrows each layer of up to `largest_layer` values with slopes for each value."""

    def __init__(self, earlier: Bounds, largest_layer: float = math.inf) -> None:
        self._earlier, self._largest_layer = earlier.values, largest_layer
        super().__init__(earlier.nodes, earlier.region)

    def _narrowed(self, node: Node) -> Values:
        known, earlier = self.values[node], self._earlier[node]
        self.values[node] = replace(known, low=known.low.fmax(earlier.low), high=known.high.fmin(earlier.high))
        return super()._narrowed(node) if node.size <= self._largest_layer else self.values[node]

    def _inner_drop(self, node: Node, weights: Tensor) -> Tensor:
        return optimised_drop(self, node, weights, _STEPS_FOR_A_LAYER)


def _search(bounds: Bounds, node: Node, weights: Tensor, steps: int) -> Tensor:
    layers = bounds.relaxations
    slopes = {relu: torch.stack([layer.lower_slope] * len(weights)) for relu, layer in layers.items()}
    optimizer = torch.optim.Adam([slope.requires_grad_() for slope in slopes.values()], _RATE)
    best = torch.full((len(weights),), math.inf, dtype=torch.float64)
    for _ in range(steps):
        with torch.enable_grad():
            chosen = {relu: slopes[relu].where(layer.unstable, layer.lower_slope) for relu, layer in layers.items()}
            drops = bounds.largest_drop(node, weights, chosen)
            best = best.fmin(drops.detach())
            if not drops.requires_grad:  # No ReLU comes before this node.
                break
            optimizer.zero_grad()
            drops.sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= _DECAY
        for slope in slopes.values():
            slope.detach().clamp_(0, 1)
    return best
