"""The fast attack, its targeted form and the deep search.

Each pairs an example with its rival classes, and spends its passes on the pairs that are near to flipping. A round's
`reach` says how near: a reach of 0.1 takes the pairs that break if a search does 10% better than the best so far.
"""

import math
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from bench.attacks.attack_model import AttackModel
from bench.attacks.hunt import hunted
from bench.attacks.rounds import BudgetedRounds, Found, Round, Rounds
from bench.attacks.verifier import Verifier
from bench.threats import Threat

# These reaches suit a smooth model. Each round goes further out where it improves pairs by more than that.
_FIRST_ROUNDS = (
    Round("gradient", steps=3, reach=0.5, farthest=6, start="clean", coarse=True),
    Round("gradient", steps=8, reach=0.25, farthest=0.5, start="clean", coarse=True),
)
# What is still this near sits on a local summit: more steps do nothing, and another way up may.
_ANNEALING = Round("annealed", steps=30, reach=0.03, farthest=0.2)
_LAST_ROUND = Round("annealed", steps=50, reach=0.005, farthest=0.03, restarts=2)
_POLISHING = Round("polished", steps=60, reach=0.001, farthest=0.03, start="best")

# Where the time of a few steps does not matter, the first rounds take far more pairs.
_GENEROUS_FIRST_ROUNDS = (
    Round("gradient", steps=3, reach=1.5, start="clean"),
    Round("gradient", steps=8, reach=0.4, start="clean"),
)
# Under ℓ1 every model has a summit for each choice of values, and a short search says little about the best one.
_ROUNDS_WHERE_PGD_IS_WEAK = (
    *_GENEROUS_FIRST_ROUNDS,
    Round("gradient", steps=7, reach=6, pairs_per_survivor=5.5, narrowing=True, start="clean"),
    Round("annealed", steps=16, reach=3, pairs_per_survivor=2.5, narrowing=True),
    Round("annealed", steps=40, reach=0.4, pairs_per_survivor=0.8, narrowing=True),
    Round("gradient", steps=60, reach=0.35, pairs_per_survivor=0.7, narrowing=True),
    Round("annealed", steps=80, reach=0.06, pairs_per_survivor=0.08, narrowing=True, restarts=4),
    Round("annealed", steps=120, reach=0.15, pairs_per_survivor=0.2, narrowing=True),
    Round("polished", steps=60, reach=0.01, start="best"),
)
_ROUNDS_WITHOUT_GRADIENTS = (
    Round("random", steps=100, reach=math.inf, start="corner"),
    Round("random", steps=200, reach=6, start="best"),
    Round("random", steps=500, reach=2, start="best"),
    Round("random", steps=1000, reach=0.6, start="best"),
)
# With one pair for each example, the searches can be longer.
_TARGETED_ROUNDS = (
    Round("gradient", steps=8, reach=math.inf, start="clean"),
    Round("gradient", steps=30, reach=1.5, narrowing=True, start="clean"),
    Round("annealed", steps=60, reach=0.4, narrowing=True),
    Round("annealed", steps=150, reach=0.1, restarts=2),
)
_DEEP_ROUNDS = (
    *_GENEROUS_FIRST_ROUNDS,
    Round("annealed", steps=10, reach=3),
    Round("annealed", steps=30, reach=1, narrowing=True),
    Round("annealed", steps=80, reach=0.4, restarts=2),
)

# Annealing and a brief random search each try this many of the nearest pairs, to show whether gradients mislead.
_FEWEST_PROBED, _MOST_PROBED = 8, 16
_PROBE = Round("random", steps=40, start="best")
# The roughness is annealing's mean improvement on the rounds before it. On a smooth model it stays below this.
_SMOOTH_ROUGHNESS = 0.02
# The lift is the random search's mean improvement. On a smooth model it stays below the first of these. At the
# second, that search is worth its passes. At the third, the gradients have shown next to nothing.
_SMOOTH_LIFT, _USEFUL_LIFT, _BLIND_LIFT = 0.0005, 0.02, 0.25

# Each wave of the wider search anneals from new starts, and gives the nearest pairs one or two long searches.
# On a rough model, even a pair that looks far can jump to a break, so the sweep's reach grows with the roughness.
_SWEEP = Round("annealed", steps=12, reach=0.5, farthest=4, start="rival", narrowing=True)
_REACH_PER_ROUGHNESS = 12
_WIDER_ANNEALING = Round("annealed", steps=40, reach=0.3, farthest=2, narrowing=True)
# From wave to wave, evolution runs for more generations on nearer pairs.
_MOST_GENERATIONS_IN_A_WAVE = 16
_EVOLUTION = Round("evolved", steps=4, reach=0.08, start="best")
_LONG_RANDOM_SEARCH = Round("random", steps=1500, reach=0.5, start="best")
# Its budget is counted in passes. AutoAttack spends about 9,700 on a survivor, so each break earns as many again.
_PASSES_PER_SURVIVOR, _PASSES_PER_SURVIVOR_WITH_RANDOM_SEARCH = 300, 1100
_PASSES_EARNED_BY_A_BREAK = 10_000
_FEWEST_SURVIVORS_BUDGETED = 50
_MOST_WAVES_WITHOUT_A_BREAK = 2

# In the deep search, a pair at this distance may use the whole budget, and one twice as far a quarter of it.
_DEEP_DISTANCE = 0.025
_MOST_GENERATIONS = 32
_DEEP_RANDOM_SEARCH = Round("random", steps=5000, start="corner")
_SECOND_OPINION_PASSES = 500  # A threat's own hunt gets this many for an example in the short search.


def fast_attack(
    attack_model: AttackModel,
    verifier: Verifier,
    threat: Threat,
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
    may_widen: bool = True,
    coarse: AttackModel | None = None,
) -> Found:
    """Attack examples that the model classifies correctly.

    `coarse` is a quicker copy of the model for the first rounds, which may be in bf16.
    """
    if threat.has_search:
        return hunted(attack_model, verifier, threat, x, y, generator)
    rounds = Rounds(attack_model, verifier, threat, x, y, generator, coarse)
    probed = min(_MOST_PROBED, max(_FEWEST_PROBED, len(x) // 16))
    if threat.pgd_is_weak:
        rounds.screen()
        rounds.play(*_ROUNDS_WHERE_PGD_IS_WEAK)
        roughness = _mean_improvement(rounds, _SWEEP, _at_every_distance(rounds, probed))
    else:
        rounds.screen(estimating=True)
        for round_ in _FIRST_ROUNDS:
            rounds.play_outward(round_, fewest=probed)
        roughness = fmean(rounds.play_outward(_ANNEALING, fewest=probed) or [0])
        rounds.play(_LAST_ROUND.reaching(2 * roughness), _POLISHING)
    if not may_widen:
        return rounds.found()

    lift = _lift(rounds, probed)
    any_blind = _search_without_gradients(rounds, everywhere=lift >= _BLIND_LIFT).any()
    with_random_search = lift > _USEFUL_LIFT or bool(any_blind)
    is_rough = roughness > _SMOOTH_ROUGHNESS or (lift > _SMOOTH_LIFT and not threat.pgd_is_weak)
    if with_random_search or is_rough:
        _widen(rounds, roughness, with_random_search)
        rounds.play(_POLISHING.reaching(roughness))
    return rounds.found(widened=with_random_search or is_rough)


def _lift(rounds: Rounds, probed: int) -> float:
    """Return how much a brief random search improves on what gradients have found."""
    lift = _mean_improvement(rounds, _PROBE, rounds.pairs.nearest(math.inf, probed))
    if lift <= _USEFUL_LIFT:
        return lift
    # Where gradients say nothing, the nearest pairs are only the few lucky ones.
    return max(lift, _mean_improvement(rounds, _PROBE, _at_every_distance(rounds, probed)))


def _mean_improvement(rounds: Rounds, round_: Round, chosen: Tensor) -> float:
    return fmean(rounds.run(round_, chosen).tolist() or [0])


def _at_every_distance(rounds: Rounds, count: int) -> Tensor:
    """Choose about `count` pairs with the likeliest rival, from the nearest to the farthest."""
    likeliest = rounds.pairs.nearest(math.inf, among=rounds.pairs.ranked(0))
    return likeliest[:: max(1, len(likeliest) // count)]


def _search_without_gradients(rounds: Rounds, everywhere: bool = False) -> Tensor:
    """Search the examples on which gradients have shown nothing. Return their pairs, one each, as a mask."""
    pairs = rounds.pairs
    merged = pairs.merge_rivals(pairs.standing if everywhere else pairs.blind())
    if merged.any():
        rounds.play(*_ROUNDS_WITHOUT_GRADIENTS, among=merged)
    return merged


def _widen(rounds: Rounds, roughness: float, with_random_search: bool) -> None:
    """Search again in waves, for as long as breaks keep coming and pay for it."""
    pairs = rounds.pairs
    per_survivor = _PASSES_PER_SURVIVOR_WITH_RANDOM_SEARCH if with_random_search else _PASSES_PER_SURVIVOR
    allowance = per_survivor * max(pairs.survivors(), _FEWEST_SURVIVORS_BUDGETED)
    # In each wave, the long searches may use a third of this first allowance.
    for_long_searches = allowance // 3
    sweep = _SWEEP.reaching(_REACH_PER_ROUGHNESS * roughness)
    evolution = _EVOLUTION

    passes_before, waves_without_a_break = rounds.passes, 0
    while waves_without_a_break < _MOST_WAVES_WITHOUT_A_BREAK and rounds.passes - passes_before < allowance:
        survivors = pairs.survivors()
        rounds.play_outward(sweep, fewest=_MOST_PROBED)
        if pairs.survivors() == survivors:
            sweep = replace(sweep, reach=sweep.reach / 2)
        sweep = replace(sweep, start="random" if sweep.start == "rival" else "rival")
        rounds.play_outward(_WIDER_ANNEALING, fewest=_MOST_PROBED)

        cost_of_a_pair = evolution.passes() + (_LONG_RANDOM_SEARCH.passes() if with_random_search else 0)
        most = max(1, for_long_searches // cost_of_a_pair)
        rounds.run(evolution, pairs.nearest(evolution.reach, most))
        if evolution.steps < _MOST_GENERATIONS_IN_A_WAVE:
            evolution = replace(evolution, steps=2 * evolution.steps, reach=0.6 * evolution.reach)
        if with_random_search:
            random_search = replace(_LONG_RANDOM_SEARCH, start="corner" if waves_without_a_break else "best")
            rounds.run(random_search, pairs.nearest(random_search.reach, most))

        breaks = survivors - pairs.survivors()
        allowance += breaks * _PASSES_EARNED_BY_A_BREAK
        waves_without_a_break = 0 if breaks else waves_without_a_break + 1


def targeted_attack(
    attack_model: AttackModel, verifier: Verifier, threat: Threat, x: Tensor, goals: Tensor, generator: torch.Generator
) -> Found:
    """Attack examples that are not yet in their goal class, under a targeted threat."""
    if threat.has_search:
        return hunted(attack_model, verifier, threat, x, goals, generator)
    rounds = Rounds(attack_model, verifier, threat, x, goals, generator)
    rounds.play(*_TARGETED_ROUNDS)
    _search_without_gradients(rounds)
    return rounds.found()


def short_search(
    attack_model: AttackModel, verifier: Verifier, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Tensor:
    """Give a second opinion on PGD: say which examples fall to a few steps toward each rival and a random search."""
    if threat.has_search:
        return hunted(attack_model, verifier, threat, x, y, generator, _SECOND_OPINION_PASSES).broken
    rounds = Rounds(attack_model, verifier, threat, x, y, generator)
    rounds.screen()
    rounds.play(*_GENEROUS_FIRST_ROUNDS)
    rounds.run(_PROBE, rounds.pairs.nearest(math.inf, min(_MOST_PROBED, len(x) // 4)))
    return rounds.found().broken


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
    if threat.has_search:
        return hunted(attack_model, verifier, threat, x, y, generator, budget)
    rounds = BudgetedRounds(attack_model, verifier, threat, x, y, generator)
    rounds.set_budget(budget)
    rounds.screen()
    rounds.play(*_DEEP_ROUNDS)
    blind = _search_without_gradients(rounds)

    spent, evolution = 0, _EVOLUTION
    while spent < budget:
        passes_before = rounds.passes
        reach = _DEEP_DISTANCE * math.sqrt(budget / (spent + evolution.passes()))
        near = rounds.pairs.nearest(reach, among=~blind)
        populations = 1
        if evolution.steps == _MOST_GENERATIONS and len(near):
            # The last few pairs get several populations, since a small batch costs what a larger one does.
            populations = min(4, max(1, 8 // len(near)))
        rounds.run(replace(evolution, restarts=populations), near)
        rounds.run(_DEEP_RANDOM_SEARCH, rounds.pairs.nearest(10 * reach, among=blind))
        if rounds.passes == passes_before:
            break
        spent += populations * evolution.passes()
        evolution = replace(evolution, steps=min(2 * evolution.steps, _MOST_GENERATIONS))
    return rounds.found()
