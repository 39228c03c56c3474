"""Rounds of the fast attack: each runs one kind of search on the pairs that are near enough, and counts its cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from bench.attacks.annealing import annealed_search, annealing_passes, evolution_passes, evolved_search, polished_search
from bench.attacks.attack_model import AttackModel, Tensors, on_logits
from bench.attacks.output_gradients import is_class, score, toward_rivals
from bench.attacks.pairs import MOST_RIVALS, Pairs, Search
from bench.attacks.searches import gradient_search, random_search
from bench.attacks.verifier import Verifier
from bench.threats import Threat
from bench.threats.tensors import nonzero

# A narrowing round spends this share of its steps in the threat's wider sets.
_SHARE_IN_WIDER_SETS = 0.6
# A small batch is given as many pairs as one with this many survivors.
_FEWEST_SURVIVORS = 32
# A round that reaches outward goes to twice the improvement that one pair in twenty has had from it.
_LUCKY_SHARE, _TIMES_THE_LUCKY_IMPROVEMENT = 0.05, 2
_MOST_SHORTFALL = 1e6  # This keeps an estimate finite.


@dataclass(frozen=True)
class Round:
    search: Literal["gradient", "annealed", "polished", "evolved", "random"]
    steps: int  # For the evolved search these are generations, and for the random search queries.
    reach: float = math.inf  # It takes the pairs whose `Pairs.distance` is at most this.
    farthest: float = math.inf  # Played outward, it may extend its reach up to this.
    start: Literal["clean", "random", "corner", "rival", "best"] = "random"
    restarts: int = 1  # They run side by side.
    pairs_per_survivor: float | None = None  # It takes at most this many, nearest first.
    narrowing: bool = False  # It begins in the threat's wider sets, if the threat names any.
    coarse: bool = False  # It follows the gradients of the coarse copy, and only measures on the exact one.

    def reaching(self, reach: float) -> "Round":
        """Return this round with its reach extended toward `reach`, as far as it may go."""
        return replace(self, reach=min(max(self.reach, reach), self.farthest))

    def passes(self, steps: int | None = None) -> int:
        """Count the passes of one search on one pair."""
        steps = self.steps if steps is None else steps
        return {
            "gradient": 2 * steps + 1,
            "annealed": annealing_passes(steps),
            "polished": annealing_passes(steps),
            "evolved": evolution_passes(steps),
            "random": steps + 1,
        }[self.search]


@dataclass(frozen=True)
class Found:
    broken: Tensor
    points: Tensor  # Each is a verified break, or the clean input.
    widened: bool
    passes: int  # Each is one example through the network, forward or backward.


class Rounds:
    """An attack in progress, on examples that the model classifies correctly.

    `coarse` is a quicker copy of the model, which may be in bf16. Its margins are too blurred to compare, so it only
    gives gradients.
    """

    def __init__(
        self,
        attack_model: AttackModel,
        verifier: Verifier,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator,
        coarse: AttackModel | None = None,
    ) -> None:
        self.attack_model, self.threat, self.generator = on_logits(attack_model, x), threat, generator
        # A final softmax leaves too little of the gradient for 16 bits.
        self._coarse = coarse if coarse and self.attack_model is attack_model else self.attack_model
        # One forward pass both ranks the rivals and gives the first step.
        logits, self._first_steps, self._first_estimates = self.attack_model.in_batches(self._first_step, x, y)
        self.pairs = Pairs(threat, verifier, x, y, logits)
        self.passes = 2 * len(x)

    def found(self, widened: bool = False) -> Found:
        return Found(~self.pairs.standing, self.pairs.breaks, widened, self.passes)

    def screen(self, estimating: bool = False) -> None:
        """Give every pair a distance, by one step toward its rival or, more cheaply, by an estimate."""
        pairs = self.pairs
        likeliest = pairs.nearest(math.inf, among=pairs.ranked(0))
        look = partial(gradient_search, self.attack_model, self.threat, 0)
        self._attack(likeliest, 1, look, lambda chosen: self._first_steps[chosen // pairs.rivals.each])
        if estimating:
            self._estimate()
        unrated = ~pairs.tried & (pairs.gains() == 0)
        self.run(Round("gradient", steps=1, start="clean"), pairs.nearest(math.inf, among=unrated))

    def play(self, *table: Round, among: Tensor | None = None) -> None:
        """Run these rounds in turn, each on the pairs within its reach."""
        for round_ in table:
            most = None
            if round_.pairs_per_survivor:
                most = math.ceil(round_.pairs_per_survivor * max(self.pairs.survivors(), _FEWEST_SURVIVORS))
            self.run(round_, self.pairs.nearest(round_.reach, most, among))

    def play_outward(self, round_: Round, fewest: int) -> list[float]:
        """Run a round on the pairs within its reach, and then further out for as long as its results justify that.

        It takes the `fewest` nearest pairs in any case. Return the improvement of each pair that it took.
        """
        pairs = self.pairs
        chosen = max(pairs.nearest(round_.reach), pairs.nearest(math.inf, fewest), key=len)
        left = torch.ones_like(pairs.tried)
        improvements: list[float] = []
        while len(chosen):
            improvements = sorted(improvements + self.run(round_, chosen).tolist(), reverse=True)
            left.index_fill_(0, chosen, False)
            lucky = improvements[int(_LUCKY_SHARE * len(improvements))]
            reach = min(_TIMES_THE_LUCKY_IMPROVEMENT * lucky, round_.farthest)
            # It grows by stages, so that a few lucky pairs cannot commit it to all the rest.
            chosen = pairs.nearest(reach, most=4 * len(improvements), among=left)
        return improvements

    def run(self, round_: Round, chosen: Tensor) -> Tensor:
        """Run a round on the chosen pairs. Return each one's improvement, as a share of what it had gained before."""
        best, gains = self.pairs.best[chosen], self.pairs.gains()[chosen]
        if round_.narrowing and self.threat.wider_sizes:
            search, passes = self._narrowing(round_)
        elif round_.coarse and self._coarse is not self.attack_model:
            search, passes = partial(self._coarse_search, round_.steps), round_.passes() + 1
        else:
            search, passes = self._search(round_, self.threat, round_.steps), round_.passes()
        self._attack(chosen.repeat(round_.restarts), passes, search, partial(self._start, round_))
        return ((self.pairs.best[chosen] - best) / gains).nan_to_num(nan=0.0, posinf=1.0).clamp_min(0)

    def _first_step(self, x: Tensor, y: Tensor) -> Tensors:
        """Return the clean logits, a step toward the likeliest rival, and what a linear model would gain by it."""

        def output_gradient(logits: Tensor) -> Tensor:
            rival = logits.masked_fill(is_class(logits, y), -torch.inf).argmax(1)
            return toward_rivals(logits, y, is_class(logits, rival))

        logits, gradient = self.attack_model.gradient(x, output_gradient)
        return logits, self.threat.linear_best(gradient, x), self.threat.linear_gain(gradient, x)

    def _estimate(self) -> None:
        """Rate the other single rivals by what they would gain if the model were linear, at one backward pass each.

        A gradient at the clean input can be far too small, and the real step toward the likeliest rival shows by how
        much. The other estimates are raised by that factor, and to at least that step's gain. An example on which the
        step gained nothing gets no estimates.
        """
        pairs, each = self.pairs, self.pairs.rivals.each
        ranks = range(1, min(each, MOST_RIVALS - 1))
        first_gains = pairs.gains()[::each]
        examples = (pairs.standing & (first_gains > 0)).nonzero()[:, 0]
        if not ranks or not len(examples):
            return
        model = self._coarse.uncompiled()  # A compiled backward pass cannot be repeated.

        def linear_gains(x: Tensor, y: Tensor, rank_of_class: Tensor) -> Tensors:
            aims = [partial(toward_rivals, y=y, rivals=rank_of_class == rank) for rank in ranks]
            return (torch.stack([self.threat.linear_gain(gradient, x) for gradient in model.gradients(x, aims)], 1),)

        (gains,) = model.in_batches(linear_gains, pairs.x[examples], pairs.y[examples], pairs.rivals.rank[examples])
        estimated = examples[:, None] * each + torch.arange(ranks.start, ranks.stop, device=examples.device)
        shortfall = (first_gains / nonzero(self._first_estimates))[examples, None].clamp(1, _MOST_SHORTFALL)
        pairs.best[estimated] += (shortfall * gains).nan_to_num(0.0).maximum(first_gains[examples, None])
        self.passes += (1 + len(ranks)) * len(examples)

    def _start(self, round_: Round, chosen: Tensor) -> Tensor:
        if round_.start == "best":
            return self.pairs.best_points(chosen)
        x = self.pairs.inputs(chosen)
        if round_.start == "random":
            return self.threat.random_point(x, self.generator)
        if round_.start == "corner":
            return self.threat.random_corner(x, self.generator)
        if round_.start == "rival":
            return self.threat.project(self._examples_of_the_rival(chosen), x)
        return x

    def _examples_of_the_rival(self, chosen: Tensor) -> Tensor:
        """Draw for each pair an example of its rival class, or of any class if the batch holds none."""
        is_of_the_rival = self.pairs.rivals.classes(chosen)[:, self.pairs.y]
        luck = torch.rand(is_of_the_rival.shape, generator=self.generator, device=chosen.device)
        return self.pairs.x[(luck + is_of_the_rival).argmax(1)]

    def _search(self, round_: Round, threat: Threat, steps: int) -> Search:
        if round_.search == "gradient":
            return partial(gradient_search, self.attack_model, threat, steps)
        if round_.search == "random":
            return partial(random_search, self.attack_model, threat, steps, self.generator)
        # Softening works on the calls of single layers, which compiling would hide.
        softened = {"annealed": annealed_search, "polished": polished_search, "evolved": evolved_search}
        return partial(softened[round_.search], self.attack_model.uncompiled(), threat, steps, self.generator)

    def _coarse_search(self, steps: int, x: Tensor, y: Tensor, rivals: Tensor, start: Tensor) -> Tensors:
        point, _ = gradient_search(self._coarse, self.threat, steps, x, y, rivals, start)
        return point, score(self.threat, self.attack_model.logits(point), y, rivals)

    def _narrowing(self, round_: Round) -> tuple[Search, int]:
        """Return a search that goes through the wider sets and ends with plain steps in the true one, and its cost."""
        wider_sets = [self.threat.scaled(factor) for factor in self.threat.wider_sizes]
        steps_in_each = int(_SHARE_IN_WIDER_SETS * round_.steps / len(wider_sets))
        last = Round("gradient", steps=round_.steps - steps_in_each * len(wider_sets))

        def search(x: Tensor, y: Tensor, rivals: Tensor, point: Tensor) -> Tensors:
            for wider in wider_sets:
                point, _ = self._search(round_, wider, steps_in_each)(x, y, rivals, wider.project(point, x))
            return self._search(last, self.threat, last.steps)(x, y, rivals, self.threat.project(point, x))

        return search, len(wider_sets) * round_.passes(steps_in_each) + last.passes()

    def _attack(self, chosen: Tensor, passes_each: int, search: Search, start: Callable[[Tensor], Tensor]) -> None:
        self.passes += passes_each * len(chosen)
        self.pairs.attack(self.attack_model, chosen, search, start)


class BudgetedRounds(Rounds):
    """Leaves out of each round the pairs whose example cannot pay for it."""

    def set_budget(self, passes_per_example: int) -> None:
        examples = len(self.pairs.x)
        self._left = [passes_per_example - self.passes // examples] * examples

    def _attack(self, chosen: Tensor, passes_each: int, search: Search, start: Callable[[Tensor], Tensor]) -> None:
        paid = []
        for pair in chosen.tolist():
            example = pair // self.pairs.rivals.each
            if self._left[example] >= passes_each:
                self._left[example] -= passes_each
                paid.append(pair)
        super()._attack(chosen.new_tensor(paid), passes_each, search, start)
