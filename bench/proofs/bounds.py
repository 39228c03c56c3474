"""Bounds on every value of a network over one region, by intervals and by CROWN (Zhang et al. 2018).

CROWN bounds a weighted sum of a node's values. It carries the weights back to the input, and on the way puts a line
in place of each ReLU. Here each value is measured from what it is at the clean input. So constants vanish, and the
answer is a sum of terms that are never negative: the most that the weighted sum can *drop*.

The bounds hold for the network as fp32 computes it, and allow for their own rounding too. A sum of k terms, in any
order, errs by at most γ(k) times the sum of their sizes (Higham, Accuracy and Stability of Numerical Algorithms).
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.proofs.graph import Affine, Node, Relu
from bench.proofs.region import Region

_UNIT_ROUNDOFF = 2.0**-24
_SPARE_ROUNDINGS = 10  # Each node is allowed these beside its sums, for constants, products and square roots.
_UNDERFLOW = 1e-30
_VALUES_IN_A_PASS = 2**19  # This bounds the memory, and keeps a pass within a core's cache.


@dataclass(frozen=True)
class Values:
    """What is known of one node, in fp64."""

    clean: Tensor
    low: Tensor
    high: Tensor
    rounding: Tensor  # The most that rounding has added since the last ReLU, in the network and in CROWN together.

    @property
    def largest(self) -> Tensor:
        """Bound the size of each value, and also its distance from the clean one."""
        return self.clean.abs() + torch.maximum(self.high - self.clean, self.clean - self.low)

    @property
    def unstable(self) -> Tensor:
        """Say which values could have either sign, by more than rounding."""
        return torch.minimum(self.high, -self.low) > 2 * self.rounding


class Relaxation:
    """A line below each ReLU of a layer, and a line above it. A line's gap is its distance at the clean input."""

    def __init__(self, before: Values, rounding: Tensor) -> None:
        low, high, clean = before.low, before.high, before.clean
        slope = (high.relu() / (high.relu() + (-low).relu()).clamp_min(_UNDERFLOW)).float().double()
        intercept = torch.maximum(low.relu() - slope * low, high.relu() - slope * high)
        self.upper_slope = slope.float()
        self._upper_gap = ((intercept + slope * clean - clean.relu()).relu() + slope * rounding).float().flatten()
        self._gaps_at_slopes_0_and_1 = clean.relu().float(), ((-clean).relu() + rounding).float()
        self.lower_slope, self.unstable = (high > -low).float(), before.unstable
        self._lower_gap = self._gap_below(self.lower_slope).flatten()

    def backward(self, weights: Tensor, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weights before the ReLUs, and the drop that the gaps allow.

        `slopes` gives each row its own lower lines. Any slope from 0 to 1 is valid.
        """
        positive = weights.clamp_min(0)
        negative = weights - positive
        if slopes is None:
            slopes, drop = self.lower_slope, _dot(positive, self._lower_gap)
        else:
            drop = (positive * self._gap_below(slopes)).reshape(len(weights), -1).sum(1)
        return (positive * slopes).addcmul_(negative, self.upper_slope), drop - _dot(negative, self._upper_gap)

    def _gap_below(self, slopes: Tensor) -> Tensor:
        flat, steep = self._gaps_at_slopes_0_and_1
        return (1 - slopes) * flat + slopes * steep


class Bounds:
    """Making one bounds each node in turn by intervals. `nodes` lists each after its sources."""

    def __init__(self, nodes: list[Node], region: Region) -> None:
        self.nodes, self.region = nodes, region
        most_readers = max(Counter(source for node in nodes for source in node.sources).values(), default=0)
        self._spare = _SPARE_ROUNDINGS + most_readers
        largest = max(node.size for node in nodes)
        self._rounding_of_drops = _gamma(2 * largest + 2 * len(nodes) + self._spare)
        self._rows_in_a_pass = max(1, _VALUES_IN_A_PASS // largest)
        self.values: dict[Node, Values] = {}
        self.relaxations: dict[Node, Relaxation] = {}
        for node in nodes:
            if isinstance(node, Affine):
                self.values[node] = self._through_affine(node)
            elif isinstance(node, Relu):
                self.values[node] = self._through_relu(node)
            else:
                self.values[node] = Values(region.clean, region.low, region.high, region.slack)

    def largest_drop(
        self, node: Node, weights: Tensor, slopes: Mapping[Node, Tensor] | None = None, *, by_intervals: bool = False
    ) -> Tensor:
        """Bound how far each row's weighted sum of the node's values can fall below its value at the clean input.

        With `by_intervals`, the weights are carried back only as far as the nearest ReLUs.
        """
        drop = _dot(weights.abs(), self.values[node].rounding.float().flatten())
        waiting = {node: weights}
        for current in reversed(self.nodes):
            if (carried := waiting.pop(current, None)) is None:
                continue
            passed_on = []
            if isinstance(current, Affine):
                passed_on = [(source, linear.backward(carried)) for source, linear in current.parts]
            elif not isinstance(current, Relu):
                drop = drop + self.region.largest_drop(carried)
            elif by_intervals:
                drop = drop + _drop_in_interval(carried, self.values[current])
            else:
                before, allowed = self.relaxations[current].backward(carried, slopes[current] if slopes else None)
                passed_on, drop = [(current.source, before)], drop + allowed
            for source, more in passed_on:
                waiting[source] = waiting[source] + more if source in waiting else more
        return drop.double() * (1 + self._rounding_of_drops)

    def largest_moves(self, node: Node, places: Tensor, sign: int) -> Tensor:
        """Bound by CROWN how far these values of a node can move: up for a `sign` of 1, and down for −1."""
        moves = [torch.zeros(0, dtype=torch.float64)]
        for some in places.split(self._rows_in_a_pass) if len(places) else []:
            weights = torch.zeros(len(some), node.size).scatter_(1, some[:, None], -sign).view(-1, *node.shape)
            if weights.ndim == 4:  # Convolutions are quicker in this format.
                weights = weights.contiguous(memory_format=torch.channels_last)
            moves.append(self._inner_drop(node, weights))
        return torch.cat(moves)

    def _inner_drop(self, node: Node, weights: Tensor) -> Tensor:
        """Bound the drop of values that meet a ReLU. A subclass may work harder."""
        return self.largest_drop(node, weights)

    def _narrowed(self, node: Node) -> Values:
        """Return the bounds with which a node meets a ReLU."""
        return self.values[node]

    def _through_affine(self, node: Affine) -> Values:
        gamma = _gamma(self._spare + sum(1 + linear.terms for _, linear in node.parts))
        shift = torch.zeros((), dtype=torch.float64) if node.shift is None else node.shift
        points, errors = shift, gamma * shift.abs() + _UNDERFLOW
        for source, linear in node.parts:
            known = self.values[source]
            added = gamma * known.largest
            points = points + linear.forward(torch.stack([known.clean, (known.low + known.high) / 2]))
            widths = torch.stack([(known.high - known.low) / 2 + added, (1 + gamma) * known.rounding + added])
            errors = errors + linear.forward(widths, absolute=True)
        (clean, middle), (radius, rounding) = points, errors
        low, high = middle - radius, middle + radius
        if node.maximum_of:
            first, second = (self.values[source] for source in node.maximum_of)
            low, high = torch.maximum(first.low, second.low), torch.maximum(first.high, second.high)
        return Values(clean, low, high, rounding)

    def _through_relu(self, node: Relu) -> Values:
        before = self.values[node.source] = self._narrowed(node.source)
        self.relaxations[node] = Relaxation(before, before.rounding + _gamma(self._spare) * before.largest)
        return Values(before.clean.relu(), before.low.relu(), before.high.relu(), torch.zeros_like(before.clean))


class CrownBounds(Bounds):
    """Wherever an interval leaves the sign before a ReLU open, CROWN narrows it."""

    def _narrowed(self, node: Node) -> Values:
        known = self.values[node]
        # The upper bounds come first, since a ReLU that they show to be off needs no lower bound.
        for sign, side, narrower in [(1, "high", torch.fmin), (-1, "low", torch.fmax)]:
            places, bound = known.unstable.flatten().nonzero()[:, 0], getattr(known, side).flatten().clone()
            found = known.clean.flatten()[places] + sign * self.largest_moves(node, places, sign)
            bound[places] = narrower(bound[places], found)
            known = replace(known, **{side: bound.view(node.shape)})
        return known


class EstimatedBounds(Bounds):
    """A quick guess at `CrownBounds`, from a few values of each layer. It proves nothing."""

    _SAMPLED = 16

    def _narrowed(self, node: Node) -> Values:
        known = self.values[node]
        places = known.unstable.flatten().nonzero()[:, 0]
        if not len(places):
            return known
        places = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[: self._SAMPLED]]
        rise, fall = known.high - known.clean, known.clean - known.low
        share = (self.largest_moves(node, places, 1).sum() / rise.flatten()[places].sum()).clamp_max(1)
        return replace(known, low=known.clean - share * fall, high=known.clean + share * rise)


def _gamma(terms: int) -> float:
    error = terms * _UNIT_ROUNDOFF
    return error / (1 - error) if error < 1 else math.inf


def _drop_in_interval(weights: Tensor, known: Values) -> Tensor:
    positive = weights.clamp_min(0)
    fall, rise = ((distance.float().flatten()) for distance in (known.clean - known.low, known.high - known.clean))
    return _dot(positive, fall) + _dot(positive - weights, rise)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    return weights.reshape(len(weights), -1) @ values
