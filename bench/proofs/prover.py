"""Proving that one example has no break. Each stage is dearer than the last, and runs only where a proof is near."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.attacks.modes import full_precision
from bench.attacks.verifier import Verifier
from bench.proofs.bounds import Bounds, CrownBounds, EstimatedBounds
from bench.proofs.graph import Node, Relu, Softmax, in_order, output_at
from bench.proofs.region import Region
from bench.proofs.slopes import OptimisedBounds, optimised_drop
from bench.proofs.tracing import refusal, trace
from bench.threats.balls import Ball

STAGES = INTERVALS, CROWN, SLOPES = "intervals", "CROWN", "optimised slopes"
# A bound's looseness is the drop that it allows a margin, as a multiple of that margin. Below 1, it is a proof.
# A stage runs only if the looseness before it is below its bar. For CROWN, that looseness is an estimate.
_WORTH_CROWN, _WORTH_SLOPES = 2.5, 2
# Then slopes are optimised for the inner layers too: for those up to this size, if the looseness is below this bar.
_LAYERS_WORTH_SLOPES = {512: 1.15, 8192: 1.06}
_RELUS_WORTH_AN_ESTIMATE = 1000
_VALUES_IN_A_PASS = 2**22
_AGREEMENT = 1e-4  # A trace's outputs may differ from the model's by this share of the largest.
_TIE_AFTER_SOFTMAX = 1e-5  # Logits that are closer than this could round to one probability.


@dataclass(frozen=True)
class Attempt:
    looseness: float
    proved_by: str | None = None  # It is one of the `STAGES`.


class Prover:
    """Making one traces the verifier's model on `example`, and refuses it if it cannot be bounded."""

    def __init__(self, verifier: Verifier, example: Tensor) -> None:
        self._verifier = verifier
        with full_precision(example.device):
            output = trace(verifier.model, example)
        self._ends_in_softmax = isinstance(output, Softmax)
        self._logits = output.source if isinstance(output, Softmax) else output
        self._nodes = in_order(self._logits)
        self.relus = sum(node.size for node in self._nodes if isinstance(node, Relu))
        self.values = sum(node.size for node in self._nodes)

    def check_against_model(self, x: Tensor) -> None:
        """Refuse a model whose outputs for these inputs are not those of its trace, to within rounding."""
        # A model may treat a batch of one in its own way, so the first input is also run alone.
        for batch in (x, x[:1]):
            outputs = self._verifier.logits(batch).cpu().double()
            traced = torch.cat([output_at(self._nodes, one) for one in batch.cpu().double().split(1)])
            if self._ends_in_softmax:
                traced = traced.log_softmax(1) if outputs.min() < 0 else traced.softmax(1)
            if not (traced - outputs).abs().max() <= _AGREEMENT * outputs.abs().max():
                raise refusal("does not compute the same function at every call")

    def attempt(self, threat: Ball, x: Tensor, label: int) -> Attempt:
        """Try to prove that every input which the threat allows for `x`, a batch of one, gets this label."""
        # NNPACK convolves by transforms, whose rounding is not that of a sum.
        with full_precision(torch.device("cpu")), torch.backends.nnpack.flags(enabled=False), torch.no_grad():
            return self._attempt(Region(threat, x), label)

    def _attempt(self, region: Region, label: int) -> Attempt:
        bounds, rows = Bounds(self._nodes, region), max(1, _VALUES_IN_A_PASS // self.values)
        logits = bounds.values[self._logits].clean
        margins = _Margins(self._logits, logits, label, _TIE_AFTER_SOFTMAX if self._ends_in_softmax else 0, rows)
        if not margins.are_positive:
            return Attempt(math.inf)
        if margins.tighten(partial(bounds.largest_drop, by_intervals=True)) < 1:
            return Attempt(margins.looseness, INTERVALS)

        if self.relus >= _RELUS_WORTH_AN_ESTIMATE:
            guess = float(margins.under(EstimatedBounds(self._nodes, region).largest_drop).max())
            if guess > _WORTH_CROWN:
                return Attempt(guess)
        bounds = CrownBounds(self._nodes, region)
        if margins.tighten(bounds.largest_drop) < 1:
            return Attempt(margins.looseness, CROWN)

        if margins.looseness < _WORTH_SLOPES:
            margins.tighten(partial(optimised_drop, bounds))
        for largest_layer, bar in _LAYERS_WORTH_SLOPES.items():
            if 1 <= margins.looseness < bar:
                bounds = OptimisedBounds(bounds, largest_layer)
                margins.tighten(partial(optimised_drop, bounds))
        return Attempt(margins.looseness, SLOPES if margins.looseness < 1 else None)


_LargestDrop = Callable[[Node, Tensor], Tensor]


class _Margins:
    """The label's lead over each rival class, and the looseness of the best bound on it so far."""

    def __init__(self, node: Node, logits: Tensor, label: int, tie: float, rows_in_a_pass: int) -> None:
        self._node, self._label, self._rows_in_a_pass = node, torch.tensor(label), rows_in_a_pass
        self._margins = logits[label] - logits - tie
        is_rival = torch.arange(len(logits)) != label
        self.are_positive = bool((self._margins[is_rival] > 0).all())
        self._best = torch.zeros_like(logits).masked_fill(is_rival, math.inf)

    @property
    def looseness(self) -> float:
        return float(self._best.max())

    def under(self, largest_drop: _LargestDrop) -> Tensor:
        """Return each class's looseness if this bound is used too. A margin that is proved needs no more work."""
        best, classes = self._best.clone(), len(self._best)
        for rivals in (best >= 1).nonzero()[:, 0].split(self._rows_in_a_pass):
            weights = (F.one_hot(self._label, classes) - F.one_hot(rivals, classes)).float()
            # `fmin` passes over a NaN, which comes from a bound that has overflowed.
            best[rivals] = best[rivals].fmin(largest_drop(self._node, weights) / self._margins[rivals])
        return best

    def tighten(self, largest_drop: _LargestDrop) -> float:
        """Use this bound, and return the looseness that is left."""
        self._best = self.under(largest_drop)
        return self.looseness
