"""The ledger of a threat's own search for breaks. It runs the search in batches, and verifies what it finds."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bench.attacks.aims import Aim
from bench.attacks.attack_model import AttackModel, Tensors, on_logits
from bench.attacks.output_gradients import is_class, score, toward_success
from bench.attacks.rounds import Found
from bench.attacks.verifier import Verifier
from bench.threats import Threat
from bench.threats.tensors import per_example

# An attack model's rounding can hide a break that lacks this share of the clean margin, so the verifier sees it too.
_WORTH_VERIFYING = 0.01
_MOST_RIVALS = 99
_SHARE_FOR_NEAR_MISSES = 1 / 16  # of the first reach
_BATCHES_BETWEEN_CHECKS = 2
_DRAWS = 8  # A random model's logits are averaged over this many calls.


@dataclass(frozen=True)
class Leads:
    """The attempts that a hunt may follow up, one in each row. `state` holds whatever its search needs to go on."""

    examples: Tensor
    rivals: Tensor  # Each is the class to aim at, or -1 for whichever is nearest.
    scores: Tensor
    state: Tensors = ()

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, rows: Tensor | slice) -> "Leads":
        return Leads(
            self.examples[rows], self.rivals[rows], self.scores[rows], tuple(part[rows] for part in self.state)
        )

    def with_state(self, *state: Tensor) -> "Leads":
        return Leads(self.examples, self.rivals, self.scores, state)

    def repeated(self, times: int) -> "Leads":
        return self[torch.arange(len(self), device=self.examples.device).repeat(times)]

    def best(self, count: int) -> "Leads":
        """Keep this many of each example's leads. Every example's best comes before any example's second best."""
        order = self.scores.argsort(descending=True, stable=True)
        examples, by_example = self.examples[order].sort(stable=True)
        ranks = torch.arange(len(self), device=examples.device) - torch.searchsorted(examples, examples)
        ranks, by_rank = ranks.sort(stable=True)
        return self[order[by_example[by_rank[ranks < count]]]]

    @staticmethod
    def joined(*parts: "Leads") -> "Leads":
        columns = zip(*((part.examples, part.rivals, part.scores, *part.state) for part in parts), strict=True)
        examples, rivals, scores, *state = map(torch.cat, columns)
        return Leads(examples, rivals, scores, tuple(state))


# A search takes the inputs, the aim and the leads' state. It returns its best points, their scores and the new state.
Search = Callable[..., Tensors]


class Hunt:
    """A threat's own search in progress, on examples that are not yet broken.

    The deep search gives a `budget`, the most passes for one example. Without a verifier no example ever falls, and
    `points` ends up with the best that were found.
    """

    def __init__(
        self,
        attack_model: AttackModel,
        verifier: Verifier | None,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator | None,
        budget: int | None = None,
    ) -> None:
        self.passes = 0
        self._network = on_logits(attack_model, x).network
        self.attack_model = attack_model.on(self._counted)
        self._verifier, self.threat, self.x, self.y, self.generator = verifier, threat, x, y, generator
        (self._logits,) = self.attack_model.in_batches(lambda part: (self.attack_model.logits(part),), x)
        self.standing, self.points = torch.ones_like(y, dtype=torch.bool), x.clone()
        self.clean_scores = self._aim(y, torch.full_like(y, -1)).score(self._logits)
        self.scores = self.clean_scores.clone()
        self.budget, self._spent = budget, torch.full_like(y, 3)  # The clean pass and `blind` take three.

    def _counted(self, x: Tensor) -> Tensor:
        self.passes += len(x) * (2 if x.requires_grad else 1)
        return self._network(x)

    def any_rival(self) -> Leads:
        """Return one lead for each standing example, against all wrong classes at once."""
        examples = self.standing.nonzero()[:, 0]
        return Leads(examples, torch.full_like(examples, -1), self.clean_scores[examples])

    def each_rival(self) -> Leads:
        """Return one lead for each standing example and wrong class, the likeliest classes first."""
        return self.against_each_rival(self.any_rival(), _MOST_RIVALS)

    def against_each_rival(self, leads: Leads, most: int) -> Leads:
        """Repeat each lead for each of its example's likeliest wrong classes."""
        if self.threat.targeted:
            return leads
        logits, y = self._logits[leads.examples], self.y[leads.examples]
        margins = (logits - logits.gather(1, y[:, None])).masked_fill(is_class(logits, y), -torch.inf)
        margins, rivals = margins.topk(min(logits.shape[1] - 1, most))
        repeated = leads.repeated(rivals.shape[1])
        return Leads(repeated.examples, rivals.T.flatten(), margins.T.flatten(), repeated.state)

    def merged(self, *parts: Leads) -> Leads:
        """Join leads that have the same kind of state, and drop those whose example has fallen."""
        leads = Leads.joined(*filter(len, parts)) if any(map(len, parts)) else parts[0]
        return leads[self.standing[leads.examples]]

    def blind(self, leads: Leads) -> Leads:
        """Keep the leads of examples on which gradients show nothing, and aim them at any rival."""
        leads = leads[self.standing[leads.examples]]
        if not len(leads):
            return leads

        def is_flat(x: Tensor, y: Tensor) -> Tensors:
            gradient = self.attack_model.gradient(x, self._aim(y, torch.full_like(y, -1)).gradient)[1]
            return ((gradient.nan_to_num(0.0) == 0).flatten(1).all(1),)

        examples = leads.examples
        (flat,) = self.attack_model.in_batches(is_flat, self.x[examples], self.y[examples])
        leads = leads[flat | (self.scores <= self.clean_scores)[examples]]
        return Leads(leads.examples, torch.full_like(leads.rivals, -1), leads.scores, leads.state)

    def reaches(self, first: float) -> Iterator[float]:
        """Yield a reach for `near`, once for each time that a search is to play its last rounds.

        The fast attack plays them once, and again on its near misses, where luck decides. The deep search goes on with
        ever nearer leads, for as long as any can pay.
        """
        if not self.budget:
            yield from (first, _SHARE_FOR_NEAR_MISSES * first)
            return
        for repeat in itertools.count(1):
            before = self.passes
            yield first / math.sqrt(repeat)
            if self.passes == before:
                return

    def near(self, leads: Leads, reach: float) -> Leads:
        """Keep the leads that lack at most `reach` times what they have gained on their example's clean score."""
        gains = leads.scores - self.clean_scores[leads.examples]
        return leads[(-leads.scores <= reach * gains) & self.standing[leads.examples]]

    def random(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.x.device)

    def follow(self, leads: Leads, search: Search, passes: int, keep: int | None = None) -> Leads:
        """Run a search of that many passes on each lead in turn, and return the new leads of the standing examples.

        A lead is dropped once its example has fallen, or cannot pay for it. To save memory, only each example's `keep`
        best leads are returned, if that is given.
        """

        def run(x: Tensor, y: Tensor, rivals: Tensor, *state: Tensor) -> Tensors:
            return search(x, self._aim(y, rivals), *state)

        done, size = [leads[:0]], _BATCHES_BETWEEN_CHECKS * self.attack_model.rows
        for first in range(0, len(leads), size):
            if not len(batch := self._paid_for(self.merged(leads[first : first + size]), passes)):
                continue
            examples = batch.examples
            columns = self.x[examples], self.y[examples], batch.rivals, *batch.state
            points, scores, *state = self.attack_model.in_batches(run, *columns)
            done.append(Leads(examples, batch.rivals, scores.nan_to_num(-torch.inf), tuple(state)))
            self._record(done[-1].with_state(points).best(1))
            if keep and sum(map(len, done)) > 2 * keep * len(self.x):
                done = [self.merged(*done).best(keep)]
        followed = self.merged(*done)
        return followed.best(keep) if keep else followed

    def _paid_for(self, leads: Leads, passes: int) -> Leads:
        if self.budget is None:
            return leads
        leads = leads[self._spent[leads.examples] + passes <= self.budget]
        earlier = (leads.examples[:, None] == leads.examples).tril().sum(1)
        leads = leads[self._spent[leads.examples] + passes * earlier <= self.budget]
        self._spent.index_add_(0, leads.examples, torch.full_like(leads.examples, passes))
        return leads

    def _record(self, leads: Leads) -> None:
        """Take note of one point for each example, and verify those that may be breaks."""
        better = leads[leads.scores > self.scores[leads.examples]]
        self.scores[better.examples], self.points[better.examples] = better.scores, better.state[0]
        near = leads[leads.scores >= _WORTH_VERIFYING * self.clean_scores[leads.examples]]
        if self._verifier and len(near):
            examples, (points,) = near.examples, near.state
            broken = self._verifier.breaks(self.threat, points, self.x[examples], self.y[examples])
            self.points[examples[broken]], self.standing[examples[broken]] = points[broken], False

    def _aim(self, y: Tensor, rival: Tensor) -> Aim:
        classes = is_class(self._logits, rival).where(rival[:, None] >= 0, ~is_class(self._logits, y))
        return Aim(
            partial(score, self.threat, y=y, rivals=classes), partial(toward_success, self.threat, y=y, rivals=classes)
        )


def hunted(
    attack_model: AttackModel,
    verifier: Verifier,
    threat: Threat,
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
    budget: int | None = None,
) -> Found:
    """Attack by the threat's own hunt, with at most `budget` passes on each example if that is given."""
    hunt = Hunt(attack_model, verifier, threat, x, y, generator, budget)
    threat.hunt(hunt)
    return Found(~hunt.standing, x.where(per_example(hunt.standing, x), hunt.points), False, hunt.passes)


def averaged(attack_model: AttackModel) -> AttackModel:
    """Return an attack model that gives a random model's mean logits over a few draws."""
    return attack_model.on(lambda x: torch.stack([attack_model.network(x) for _ in range(_DRAWS)]).mean(0))


def hunted_on_average(attack_model: AttackModel, threat: Threat, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """Return the best points that the threat's own hunt finds on a random model, and the passes spent."""
    hunt = Hunt(averaged(attack_model), None, threat, x, y, None)
    threat.hunt(hunt)
    return hunt.points, _DRAWS * hunt.passes
