"""Running one kind of search on chosen pairs of a ledger, and counting its cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bench.attacks.annealing import annealed_search, annealing_passes, evolution_passes, evolved_search
from bench.attacks.attack_model import AttackModel, Tensors, on_logits
from bench.attacks.output_gradients import score
from bench.attacks.pairs import Pairs, Search
from bench.attacks.searches import gradient_search, random_search
from bench.attacks.verifier import Verifier
from bench.threats import Threat

Start = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Found:
    broken: Tensor
    points: Tensor  # a verified break, or the clean input
    widened: bool
    passes: int  # forward and backward passes of one example


class Rounds:
    """On examples that the model classifies correctly. Each round returns the margins that its pairs reached."""

    def __init__(
        self,
        attack_model: AttackModel,
        verifier: Verifier,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.attack_model, self.threat, self.generator = on_logits(attack_model, x), threat, generator
        # Softening works on the calls of single layers, which compiling would hide.
        self._uncompiled = (
            self.attack_model.on(self.attack_model.network) if self.attack_model.compiled else self.attack_model
        )
        (logits,) = self.attack_model.in_batches(lambda part: (self.attack_model.logits(part),), x)
        self.pairs = Pairs(threat, verifier, x, y, logits)
        self.passes = len(x)

    def found(self, widened: bool = False) -> Found:
        return Found(~self.pairs.standing, self.pairs.breaks, widened, self.passes)

    def gradient(self, pairs: Tensor, steps: int, start: Start, narrowing: bool = False) -> Tensor:
        search = partial(gradient_search, self.attack_model)
        return self._stepping(pairs, steps, start, search, lambda steps: 2 * steps + 1, narrowing)

    def annealed(self, pairs: Tensor, steps: int, narrowing: bool = False) -> Tensor:
        def search(threat: Threat, steps: int, *columns: Tensor) -> Tensors:
            return annealed_search(self._uncompiled, threat, steps, self.generator, *columns)

        return self._stepping(pairs, steps, self.inside, search, annealing_passes, narrowing)

    def evolved(self, pairs: Tensor, generations: int) -> Tensor:
        search = partial(evolved_search, self._uncompiled, self.threat, generations, self.generator)
        return self._run(pairs, evolution_passes(generations), search, self.pairs.best_points)

    def gradient_free(self, pairs: Tensor, queries: int, start: Start) -> Tensor:
        search = partial(random_search, self.attack_model, self.threat, queries, self.generator)
        return self._run(pairs, queries + 1, search, start)

    def by_the_threat(self) -> Found:
        """Give each example to the threat's own search, against all wrong classes at once."""

        def counted(x: Tensor) -> Tensor:
            self.passes += len(x) * (2 if x.requires_grad else 1)
            return self.attack_model.network(x)

        model = self.attack_model.on(counted)

        def search(x: Tensor, y: Tensor, rivals: Tensor, start: Tensor) -> Tensors:
            loss = partial(score, self.threat, y=y, rivals=rivals)
            point = self.threat.search(model, x, loss, thorough=True)
            return point, loss(model.logits(point))

        merged = self.pairs.merge_rivals(self.pairs.standing)
        self._run(self.pairs.nearest(math.inf, among=merged), 0, search, self.clean)
        return self.found()

    def screen(self) -> None:
        """Short searches that show which pairs are near."""
        pairs = self.pairs
        self.gradient(pairs.nearest(math.inf, among=pairs.ranked(0)), 2, self.clean)
        self.gradient(pairs.nearest(math.inf, among=~pairs.tried), 1, self.clean)
        self.gradient(pairs.nearest(1.5), 3, self.clean)
        self.gradient(pairs.nearest(0.4), 8, self.clean)

    def without_gradients(self, examples: Tensor) -> Tensor:
        """For examples on which gradients show nothing. Returns their pairs, one each, as a mask."""
        pairs = self.pairs
        theirs = pairs.merge_rivals(examples)
        self.gradient_free(pairs.nearest(math.inf, among=theirs), 100, self.corner)
        for queries, reach in [(200, 6), (500, 2), (1000, 0.6)]:
            self.gradient_free(pairs.nearest(reach, among=theirs), queries, pairs.best_points)
        return theirs

    def clean(self, pairs: Tensor) -> Tensor:
        return self.pairs.x[pairs // self.pairs.rivals.each]

    def inside(self, pairs: Tensor) -> Tensor:
        return self.threat.random_point(self.clean(pairs), self.generator)

    def corner(self, pairs: Tensor) -> Tensor:
        """A random point as far out as the threat allows."""
        return self.threat.random_corner(self.clean(pairs), self.generator)

    def _stepping(
        self,
        pairs: Tensor,
        steps: int,
        start: Start,
        search: Callable[..., Tensors],
        passes: Callable[[int], int],
        narrowing: bool,
    ) -> Tensor:
        """With `narrowing`, it searches the norm's wider balls, if any, and ends with plain steps in the true one."""
        if not (narrowing and (wider := self.threat.wider_sizes)):
            return self._run(pairs, passes(steps), partial(search, self.threat, steps), start)
        each = int(0.6 * steps / len(wider))
        last = steps - each * len(wider)

        def staged(x: Tensor, y: Tensor, rivals: Tensor, point: Tensor) -> Tensors:
            for factor in wider:
                ball = self.threat.scaled(factor)
                point, _ = search(ball, each, x, y, rivals, ball.project(point, x))
            return gradient_search(self.attack_model, self.threat, last, x, y, rivals, self.threat.project(point, x))

        return self._run(pairs, len(wider) * passes(each) + 2 * last + 1, staged, start)

    def _run(self, pairs: Tensor, passes: int, search: Search, start: Start) -> Tensor:
        self.passes += passes * len(pairs)
        return self.pairs.attack(self.attack_model, pairs, search, start)
