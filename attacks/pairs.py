"""The fast attack's ledger: for each example and rival class, how near the searches have come to a break."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.output_gradients import is_class
from bench.attacks.verifier import Verifier
from bench.threats import Threat
from bench.threats.tensors import per_example

# The nine likeliest wrong classes are attacked one by one, and all further ones together.
MOST_RIVALS = 10
# An attack model's rounding can hide a break that is this near, so the verifier sees those points too.
_WORTH_VERIFYING = 0.01

# A search takes the inputs, labels, rival classes and starting points. It returns its best points and their margins.
Search = Callable[[Tensor, Tensor, Tensor, Tensor], Tensors]


class Rivals:
    """The (example, rival) pairs of a batch. A pair's number is its example's times `each`, plus its rival's rank."""

    def __init__(self, logits: Tensor, y: Tensor, most: int = MOST_RIVALS) -> None:
        self.each = min(logits.shape[1] - 1, most)
        label = is_class(logits, y)
        margins, order = (logits - logits.gather(1, y[:, None])).masked_fill(label, -torch.inf).sort(1, descending=True)
        self.rank = order.argsort(1).clamp_max(self.each - 1).masked_fill(label, -1)
        self.margins = margins[:, : self.each].flatten()

    def classes(self, pairs: Tensor) -> Tensor:
        """Return each pair's rival classes, as a mask."""
        return self.rank[pairs // self.each] == (pairs % self.each)[:, None]


class Pairs:
    """Keeps each pair's best margin and point, and each example's verified break.

    No example is broken to begin with. Under a targeted threat each has one pair, against all other classes.
    """

    def __init__(self, threat: Threat, verifier: Verifier, x: Tensor, y: Tensor, logits: Tensor) -> None:
        self.threat, self.verifier, self.x, self.y = threat, verifier, x, y
        self.rivals = Rivals(logits, y, 1 if threat.targeted else MOST_RIVALS)
        self.clean = -self.rivals.margins if threat.targeted else self.rivals.margins
        self.best = self.clean.clone()  # Until a pair has been tried, this may be an estimate.
        self.tried = torch.zeros_like(self.best, dtype=torch.bool)
        self.standing = torch.ones_like(y, dtype=torch.bool)
        self.breaks = x.clone()
        self._dropped = torch.zeros_like(self.tried)
        self._points = x.new_empty(len(self.best) + 1, *x.shape[1:])  # The last row takes what is not to be kept.

    def survivors(self) -> int:
        return int(self.standing.sum())

    def gains(self) -> Tensor:
        return self.best - self.clean

    def distance(self) -> Tensor:
        """Return the margin that each pair still lacks, as a share of what it has gained.

        A pair at a distance of 0.1 breaks if some search does 10% better. The scale of the logits does not matter.
        """
        return (-self.best / self.gains()).nan_to_num(nan=0.0, posinf=torch.inf, neginf=0.0)

    def nearest(self, reach: float, most: int | None = None, among: Tensor | None = None) -> Tensor:
        """Return the pairs of standing examples whose distance is at most `reach`, nearest first."""
        distance = self.distance()
        chosen = (distance <= reach) & self.standing.repeat_interleave(self.rivals.each) & ~self._dropped
        pairs = (chosen if among is None else chosen & among).nonzero()[:, 0]
        return pairs[distance[pairs].argsort(stable=True)][:most]

    def blind(self) -> Tensor:
        """Say which standing examples no search has gained anything on."""
        return self.standing & (self.gains().view(-1, self.rivals.each).amax(1) <= 0)

    def ranked(self, rank: int) -> Tensor:
        """Say which pairs have the rival of this rank. The likeliest rival has rank 0."""
        return torch.arange(len(self.best), device=self.y.device) % self.rivals.each == rank

    def merge_rivals(self, examples: Tensor) -> Tensor:
        """Give each of these examples one pair, against all wrong classes at once. Return those pairs as a mask."""
        self.rivals.rank = self.rivals.rank.clamp_max(0).where(examples[:, None], self.rivals.rank)
        their_pairs = examples.repeat_interleave(self.rivals.each)
        self._dropped |= their_pairs & ~self.ranked(0)
        return their_pairs & self.ranked(0)

    def inputs(self, pairs: Tensor) -> Tensor:
        return self.x[pairs // self.rivals.each]

    def best_points(self, pairs: Tensor) -> Tensor:
        return self._points[pairs].where(per_example(self.tried[pairs], self.x), self.inputs(pairs))

    def attack(
        self, attack_model: AttackModel, pairs: Tensor, search: Search, start: Callable[[Tensor], Tensor]
    ) -> None:
        """Run `search` on the pairs from `start(pairs)`, keep what it finds, and verify what may be a break.

        A pair may be listed several times, for restarts side by side.
        """
        if not len(pairs):
            return
        for batch in pairs.split(4 * attack_model.rows):
            examples = batch // self.rivals.each
            x, y, rivals = self.x[examples], self.y[examples], self.rivals.classes(batch)
            points, margins = attack_model.in_batches(search, x, y, rivals, start(batch))
            self._keep_best(batch, points, margins)
            near = (-margins <= _WORTH_VERIFYING * (margins - self.clean[batch])).nonzero()[:, 0]
            if len(near):
                self._verify(examples[near], points[near])

    def _keep_best(self, pairs: Tensor, points: Tensor, margins: Tensor) -> None:
        tried = self.tried[pairs]
        self.best[pairs] = self.best[pairs].where(tried, self.clean[pairs])  # A result replaces an estimate.
        self.best.scatter_reduce_(0, pairs, margins.nan_to_num(-torch.inf), "amax")
        better = (margins >= self.best[pairs]) | ~tried
        self._points[pairs.masked_fill(~better, len(self.best))] = points
        self.tried.index_fill_(0, pairs, True)

    def _verify(self, examples: Tensor, points: Tensor) -> None:
        broken = self.verifier.breaks(self.threat, points, self.x[examples], self.y[examples])
        # An example may fall to several rivals at once, and keeps the last of those points.
        # The row numbers are floats, because MPS cannot take the maximum of integers in this way.
        rows = torch.arange(len(examples), dtype=torch.float32, device=examples.device).masked_fill(~broken, -1)
        row = rows.new_full(self.y.shape, -1).scatter_reduce_(0, examples, rows, "amax")[examples].long()
        self.breaks[examples] = points[row].where(per_example(row >= 0, points), self.breaks[examples])
        self.standing[examples] &= row < 0
