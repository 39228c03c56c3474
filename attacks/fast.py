"""The fast attack, its targeted form and the deep search: spend passes on the pairs that are near to flipping.

Short gradient searches show which pairs are near. Restarts and a gradient-free probe then show whether this model's
gradients can be believed; if not, the search widens for as long as that keeps finding breaks.
"""

import math

import torch
from torch import Tensor

from bench.attacks.annealing import evolution_passes
from bench.attacks.attack_model import AttackModel
from bench.attacks.pairs import Search
from bench.attacks.rounds import Found, Rounds, Start
from bench.attacks.verifier import Verifier
from bench.threats import Threat

_PROBED = 16
# As shares of the margin gained. On a smooth model, restarts end this near, and a random search adds less than this.
_SMOOTH_SPREAD, _SMOOTH_LIFT = 0.008, 0.0005
# When a random search adds this much, it is worth its passes; and this much, the gradients showed next to nothing.
_USEFUL_LIFT, _BLIND_LIFT = 0.02, 0.25
# For the wider search, without a random search and with one. AutoAttack spends about 9,700 passes on a survivor.
_PASSES_PER_SURVIVOR = {False: 300, True: 1100}
_GENERATIONS, _QUERIES = 4, 1500
# In the deep search, a pair that lacks this share of its gain may use the whole budget; one twice as far, a quarter.
_NEAR = 0.025
_MOST_GENERATIONS, _DEEP_QUERIES = 32, 5000


def fast_attack(
    attack_model: AttackModel,
    verifier: Verifier,
    threat: Threat,
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
    may_widen: bool = True,
) -> Found:
    """Attack examples that the model classifies correctly."""
    rounds = Rounds(attack_model, verifier, threat, x, y, generator)
    if threat.has_search:
        return rounds.by_the_threat()
    pairs = rounds.pairs
    rounds.screen()
    if sparse := threat.pgd_is_weak:
        _sparse_rounds(rounds)
    else:
        rounds.gradient(pairs.nearest(0.15), 25, rounds.inside)
        # What is still this near sits on a local summit: more steps do nothing, and another way up may.
        rounds.annealed(pairs.nearest(0.06), 40)
        rounds.annealed(pairs.nearest(0.03).repeat(2), 60)
    if not may_widen:
        return rounds.found()
    spread, lift = _probe(rounds)
    blind = pairs.blind() if lift < _BLIND_LIFT else pairs.standing.clone()
    if any_blind := bool(blind.any()):
        rounds.without_gradients(blind)
    gradient_free = lift > _USEFUL_LIFT or any_blind
    if widened := gradient_free or (not sparse and (spread > _SMOOTH_SPREAD or lift > _SMOOTH_LIFT)):
        _widen(rounds, spread, gradient_free)
    return rounds.found(widened)


def _sparse_rounds(rounds: Rounds) -> None:
    """Under ℓ1 every model has a summit for each choice of values, and a short search says little about the best."""
    pairs = rounds.pairs

    def for_each_standing(share: float) -> int:
        return math.ceil(share * max(int(pairs.standing.sum()), 2 * _PROBED))

    rounds.gradient(pairs.nearest(6, for_each_standing(5.5)), 7, rounds.clean, narrowing=True)
    rounds.annealed(pairs.nearest(3, for_each_standing(2.5)), 16, narrowing=True)
    rounds.annealed(pairs.nearest(0.4, for_each_standing(0.8)), 40, narrowing=True)
    rounds.gradient(pairs.nearest(0.35, for_each_standing(0.7)), 60, rounds.inside, narrowing=True)
    rounds.annealed(pairs.nearest(0.06, for_each_standing(0.08)).repeat(4), 80, narrowing=True)


def targeted_attack(
    attack_model: AttackModel,
    verifier: Verifier,
    threat: Threat,
    x: Tensor,
    goals: Tensor,
    generator: torch.Generator,
) -> Found:
    """Attack examples that are not yet in their goal class. With one pair each, the searches can be longer."""
    rounds = Rounds(attack_model, verifier, threat, x, goals, generator)
    if threat.has_search:
        return rounds.by_the_threat()
    pairs = rounds.pairs
    rounds.gradient(pairs.nearest(math.inf), 8, rounds.clean)
    rounds.gradient(pairs.nearest(1.5), 30, rounds.clean, narrowing=True)
    rounds.annealed(pairs.nearest(0.4), 60, narrowing=True)
    rounds.annealed(pairs.nearest(0.1).repeat(2), 150)
    if (blind := pairs.blind()).any():
        rounds.without_gradients(blind)
    return rounds.found()


def short_search(
    attack_model: AttackModel, verifier: Verifier, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Tensor:
    """Which examples fall to the fast attack's first rounds and a brief random search: a second opinion on PGD."""
    rounds = Rounds(attack_model, verifier, threat, x, y, generator)
    if threat.has_search:
        return rounds.by_the_threat().broken
    rounds.screen()
    rounds.gradient_free(rounds.pairs.nearest(math.inf, min(_PROBED, len(x) // 4)), 40, rounds.pairs.best_points)
    return rounds.found().broken


def _probe(rounds: Rounds) -> tuple[float, float]:
    """On the nearest pairs, as shares of the gain: how far apart restarts end, and what a random search adds."""
    pairs = rounds.pairs
    probed = pairs.nearest(math.inf, min(_PROBED, max(_PROBED // 2, len(pairs.x) // 16)))
    if not len(probed):
        return 0.0, 0.0
    first, second = rounds.gradient(probed.repeat(2), 20, rounds.inside).chunk(2)
    gains, best = pairs.gains()[probed], pairs.best[probed]
    spread = ((first - second).abs() / gains).nan_to_num(0.0, 1.0)
    lift = ((rounds.gradient_free(probed, 40, pairs.best_points) - best) / gains).nan_to_num(0.0, 1.0)
    spread_and_lift = torch.stack([spread.mean(), lift.clamp_min(0).mean()]).tolist()
    return spread_and_lift[0], spread_and_lift[1]


def _widen(rounds: Rounds, spread: float, gradient_free: bool) -> None:
    pairs, failures = rounds.pairs, 0
    budget = _PASSES_PER_SURVIVOR[gradient_free] * max(standing := int(pairs.standing.sum()), 50)
    reach = min(max(10 * spread, 0.1), 0.5)
    rounds.annealed(pairs.nearest(5 * reach), 10)
    rounds.annealed(pairs.nearest(1.5 * reach), 40)
    cost = evolution_passes(_GENERATIONS) + gradient_free * _QUERIES
    while failures < 2 and (most := min(budget - rounds.passes, budget // 3) // cost) > 0:
        rounds.evolved(pairs.nearest(reach / 2, most), _GENERATIONS)
        if gradient_free:
            rounds.gradient_free(pairs.nearest(reach, most), _QUERIES, rounds.corner if failures else pairs.best_points)
        before, standing = standing, int(pairs.standing.sum())
        failures = failures + 1 if standing == before else 0


class _BudgetedRounds(Rounds):
    """Leaves out of each round the pairs whose example cannot pay for it."""

    def allow(self, budget: int) -> None:
        self.left = [budget - 1] * len(self.pairs.x)

    def _run(self, pairs: Tensor, passes: int, search: Search, start: Start) -> Tensor:
        paid = []
        for pair in pairs.tolist():
            if self.left[example := pair // self.pairs.rivals.each] >= passes:
                self.left[example] -= passes
                paid.append(pair)
        return super()._run(pairs.new_tensor(paid), passes, search, start)


def deep_attack(
    attack_model: AttackModel,
    verifier: Verifier,
    threat: Threat,
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
    budget: int,
) -> Found:
    """Attack examples that the model classifies correctly, with at most `budget` passes on each."""
    rounds = _BudgetedRounds(attack_model, verifier, threat, x, y, generator)
    rounds.allow(budget)
    if threat.has_search:
        return rounds.by_the_threat()
    pairs = rounds.pairs
    rounds.screen()
    rounds.annealed(pairs.nearest(3), 10)
    rounds.annealed(pairs.nearest(1), 30, narrowing=True)
    rounds.annealed(pairs.nearest(0.4).repeat(2), 80)
    blind = rounds.without_gradients(pairs.blind())

    spent, generations = 0, 4
    while spent < budget:
        reach, before = _NEAR * math.sqrt(budget / (spent + evolution_passes(generations))), rounds.passes
        near = pairs.nearest(reach, among=~blind)
        # The last few pairs get several populations side by side, since a small batch costs what a larger one does.
        copies = min(4, max(1, 8 // max(1, len(near)))) if generations == _MOST_GENERATIONS else 1
        rounds.evolved(near.repeat(copies), generations)
        rounds.gradient_free(pairs.nearest(10 * reach, among=blind), _DEEP_QUERIES, rounds.corner)
        if rounds.passes == before:
            break
        spent, generations = spent + copies * evolution_passes(generations), min(2 * generations, _MOST_GENERATIONS)
    return rounds.found()
