"""The fast attack: spend passes on the (example, rival class) pairs that are near to flipping.

Short gradient searches show which pairs are near. Restarts and a gradient-free probe then show whether this model's
gradients can be believed; if not, the search widens for as long as that keeps finding breaks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from . import signals
from .pairs import Pairs
from .searcher import Network, Searcher
from .searches import gradient_search, random_search
from .threat import Threat
from .unmasking import are_probabilities, as_logits, soft_relus, straight_through
from .verify import Judge

_PROBED = 16
# As shares of the margin gained. On a smooth model, restarts end this near, and a random search adds less than this.
_SMOOTH_SPREAD = 0.008
_SMOOTH_LIFT = 0.0005
# When a random search adds this much, the gradients showed next to nothing.
_BLIND_LIFT = 0.25
# For the wider search. AutoAttack spends about 9,700 passes on a survivor.
_PASSES_PER_SURVIVOR = 1100
_PASSES_PER_PAIR_IN_A_WAVE = 2000
_ROUNDS_WITHOUT_A_BREAK = 2


@dataclass(frozen=True)
class Found:
    broken: Tensor
    points: Tensor  # a verified break, or the clean input
    widened: bool
    passes: int  # forward and backward passes of one example


def fast_attack(
    searcher: Searcher, judge: Judge, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Found:
    """Attack examples that the model classifies correctly."""
    attack = _Attack(searcher, judge, threat, x, y, generator)
    attack.follow_gradients()
    spread, lift = attack.probe()
    blind = attack.blind() if lift < _BLIND_LIFT else attack.pairs.standing.clone()
    if blind.any():
        attack.search_without_gradients(blind)
    widened = spread > _SMOOTH_SPREAD or lift > _SMOOTH_LIFT or bool(blind.any())
    if widened:
        attack.widen(spread, gradient_free=lift > _SMOOTH_LIFT or bool(blind.any()))
    return Found(~attack.pairs.standing, attack.pairs.breaks, widened, attack.passes)


def short_search(
    searcher: Searcher, judge: Judge, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Tensor:
    """Which examples fall to the fast attack's first rounds and a brief random search: a second opinion on PGD."""
    attack = _Attack(searcher, judge, threat, x, y, generator)
    attack.screen()
    attack.search_briefly_without_gradients()
    return ~attack.pairs.standing


def _with_usable_gradients(searcher: Searcher, x: Tensor, y: Tensor) -> Searcher:
    logits, gradient = searcher.gradient(x, lambda logits: signals.cross_entropy(logits, y))
    network: Network = searcher.network
    if (gradient.nan_to_num(0.0).flatten(1) == 0).all(1).float().mean() > 0.5:
        network = straight_through(network)
    if are_probabilities(logits):
        network = as_logits(network)
    return searcher if network is searcher.network else searcher.on(network)


class _Attack:
    def __init__(
        self, searcher: Searcher, judge: Judge, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
    ) -> None:
        probed = min(_PROBED, searcher.rows)
        self.searcher = _with_usable_gradients(searcher, x[:probed], y[:probed])
        self.threat, self.generator = threat, generator
        (logits,) = self.searcher.in_batches(lambda part: (self.searcher.logits(part),), x)
        self.pairs = Pairs(threat, judge, x, y, logits)
        self.passes = len(x)

    def screen(self) -> None:
        pairs = self.pairs
        self._gradients(pairs.nearest(math.inf, among=pairs.ranked(0)), 2, self._clean)
        self._gradients(pairs.nearest(math.inf, among=~pairs.tried), 1, self._clean)
        self._gradients(pairs.nearest(1.5), 3, self._clean)
        self._gradients(pairs.nearest(0.4), 8, self._clean)

    def search_briefly_without_gradients(self) -> None:
        self._random_search(self.pairs.nearest(math.inf, _PROBED), 40, self.pairs.best_points)

    def follow_gradients(self) -> None:
        pairs = self.pairs
        self.screen()
        self._gradients(pairs.nearest(0.15), 25, self._random)
        self._gradients(pairs.nearest(0.02), 100, self._random)
        # What is still this near sits on a local summit: more steps do nothing, and another way up may.
        self._gradients(pairs.nearest(0.05).repeat(4), 25, self._corner)
        self._gradients(pairs.nearest(0.05), 50, self._random, self._softened(30))

    def probe(self) -> tuple[float, float]:
        """On the nearest pairs, as shares of the gain: how far apart restarts end, and what a random search adds."""
        pairs = self.pairs
        probed = pairs.nearest(math.inf, _PROBED)
        if not len(probed):
            return 0.0, 0.0
        first, second = (self._gradients(probed, 20, self._random) for _ in range(2))
        gains, best = pairs.gains()[probed], pairs.best[probed]
        spread = ((first - second).abs() / gains).nan_to_num(0.0, 1.0)
        lift = ((self._random_search(probed, 60, pairs.best_points) - best) / gains).nan_to_num(0.0, 1.0)
        return float(spread.mean()), float(lift.clamp_min(0).mean())

    def blind(self) -> Tensor:
        """The examples on which gradients gained nothing."""
        return self.pairs.standing & (self.pairs.gains().view(-1, self.pairs.targets).amax(1) <= 0)

    def search_without_gradients(self, examples: Tensor) -> None:
        pairs = self.pairs
        theirs = pairs.merge_rivals(examples)
        self._random_search(pairs.nearest(math.inf, among=theirs), 100, self._corner)
        for queries, reach in [(200, 6), (500, 2), (1000, 0.6)]:
            self._random_search(pairs.nearest(reach, among=theirs), queries, pairs.best_points)

    def widen(self, spread: float, gradient_free: bool) -> None:
        pairs = self.pairs
        budget = _PASSES_PER_SURVIVOR * max(int(pairs.standing.sum()), 50)
        reach = min(max(10 * spread, 0.1), 0.5)
        self._gradients(pairs.nearest(20 * reach), 5, self._random)
        self._gradients(pairs.nearest(6 * reach), 10, self._random)
        self._gradients(pairs.nearest(1.5 * reach), 50, self._random)
        failed_rounds = 0
        for sharpness in cycle([3, 10, 30]):
            most = min(budget - self.passes, budget // 4) // _PASSES_PER_PAIR_IN_A_WAVE
            if failed_rounds == _ROUNDS_WITHOUT_A_BREAK or most < 1 or not len(pairs.nearest(reach)):
                return
            before = int(pairs.standing.sum())
            self._wave(reach, most, sharpness, gradient_free)
            failed_rounds = failed_rounds + 1 if int(pairs.standing.sum()) == before else 0
            gradient_free = gradient_free or not failed_rounds

    def _wave(self, reach: float, most: int, sharpness: float, gradient_free: bool) -> None:
        """Searches that fail in different ways, the costly ones on the nearest pairs only."""
        pairs = self.pairs
        self._gradients(pairs.nearest(2 * reach, 2 * most), 50, self._random, self._softened(sharpness))
        if gradient_free:
            self._random_search(pairs.nearest(reach, most), 600, pairs.best_points)
        self._gradients(pairs.nearest(reach, most), 100, self._corner)
        if gradient_free:
            self._random_search(pairs.nearest(reach, max(1, most // 2)), 2000, self._corner)

    def _softened(self, sharpness: float) -> Searcher:
        return self.searcher.on(soft_relus(self.searcher.network, sharpness))

    def _gradients(
        self, pairs: Tensor, steps: int, start: Callable[[Tensor], Tensor], searcher: Searcher | None = None
    ) -> Tensor:
        searcher = searcher or self.searcher
        self.passes += (2 * steps + 1) * len(pairs)
        return self.pairs.attack(searcher, pairs, partial(gradient_search, searcher, self.threat, steps), start)

    def _random_search(self, pairs: Tensor, queries: int, start: Callable[[Tensor], Tensor]) -> Tensor:
        self.passes += (queries + 1) * len(pairs)
        search = partial(random_search, self.searcher, self.threat, queries, self.generator)
        return self.pairs.attack(self.searcher, pairs, search, start)

    def _clean(self, pairs: Tensor) -> Tensor:
        return self.pairs.x[pairs // self.pairs.targets]

    def _random(self, pairs: Tensor) -> Tensor:
        x = self._clean(pairs)
        return self.threat.project(x + self.threat.start(x, self.generator), x)

    def _corner(self, pairs: Tensor) -> Tensor:
        """A random point as far out as the threat allows."""
        x = self._clean(pairs)
        return self.threat.project(x + self.threat.eps * self.threat.direction(self.threat.start(x, self.generator)), x)
