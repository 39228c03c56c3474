"""Cheap signs that a robust accuracy cannot be trusted (after Carlini et al. 2019).

Each check returns plain sentences by flag code, and nothing when all is well.
"""

import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.attacks.attack_model import AttackModel, are_probabilities
from bench.attacks.pgd import until_broken
from bench.attacks.verifier import Verifier
from bench.threats import Threat

Flags = dict[str, str]
FEWEST_BREAKS = 4  # that can show PGD to be undercut
_SUSPECT_ADVANTAGE = 1.2
# A stronger attack undercuts PGD by far once it takes this share of its survivors and this many points. It takes up
# to a seventh of them from the ordinary models that we have measured.
_BY_FAR = ((1 / 6, 10), (1 / 2, 5))
_BY_FAR_IF_SPARSE = ((1 / 2, 10),)  # under ℓ1 it takes up to two fifths


def check_outputs(verifier: Verifier, x: Tensor) -> Flags:
    flags = {}
    first, second = (verifier.logits(x) for _ in range(2))
    # Many small calls too, since a model may toss one coin for a whole batch.
    once, *again = (verifier.logits(x[:1]) for _ in range(len(x)))
    if any((a - b).abs().max() > 1e-5 * a.abs().max() for a, b in [(first, second), *((once, b) for b in again)]):
        flags["random_output"] = (
            "The model gives different outputs for the same input, so each figure is its expected accuracy."
        )
    if are_probabilities(first):
        flags["softmax_output"] = (
            "The model returns probabilities instead of logits, which weakens the attacks: remove its final softmax."
        )
    return flags


def check_gradients(
    attack_model: AttackModel,
    plain: AttackModel,
    verifier: Verifier,
    threat: Threat,
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
) -> Flags:
    """Look for masked gradients on a few examples that the model classifies correctly. `plain` runs the model itself.

    The checks run in a ball without a mask, since only there must a large enough radius break every example.
    """
    threat = threat.as_ball(x[0].numel())

    def survivors(eps: float, steps: int, x: Tensor, y: Tensor) -> Tensor:
        wider = replace(threat, eps=eps)
        wider = replace(wider, step=2.5 * wider.radius / steps, steps=steps)
        return ~verifier.breaks(wider, until_broken(attack_model, verifier, wider, x, y, generator), x, y)

    flags = {}
    (gradient,) = plain.in_batches(
        lambda x, y: plain.gradient(x, lambda z: z.softmax(1) - F.one_hot(y, z.shape[1]))[1:], x, y
    )
    flat = int((gradient.nan_to_num(0.0).flatten(1) == 0).all(1).sum())
    if flat > len(y) / 10:
        flags["zero_gradients"] = (
            f"The loss has a zero or undefined gradient on {flat} of {len(y)} examples: masked gradients make a model "
            "look more robust than it is."
        )

    everything = threat.largest_eps(x)
    left = survivors(everything, 10, x, y)
    if left.any() and (count := int(survivors(everything, 100, x[left], y[left]).sum())) > len(y) / 20:
        flags["unbounded_attack_fails"] = (
            f"PGD with no limit on the perturbation leaves {count} of {len(y)} examples correct, where any sound model "
            "would have none: a sign of masked gradients."
        )

    near, far = (int(survivors(factor * threat.eps, 10, x, y).sum()) for factor in (1, 3))
    if far - near > max(1, len(y) / 10):
        flags["accuracy_rises"] = (
            f"PGD leaves more examples correct at three times the radius ({far} against {near}), so it is missing "
            "breaks that exist."
        )
    return flags


def check_advantage(surrogate: str, advantage: float) -> Flags:
    """The model's own gradients needed a perturbation `advantage` times as large as `surrogate` did."""
    if advantage < _SUSPECT_ADVANTAGE:
        return {}
    return {
        "misleading_gradients": "The model has masked gradients, which mislead PGD and AutoAttack: an attack gets "
        f"clearly further with {surrogate}."
    }


def check_predictions(predicted: Counter[int], labels: Tensor) -> Flags:
    ((favourite, count),) = predicted.most_common(1)
    if len(labels) >= 10 and count >= 0.98 * len(labels) and (labels == favourite).float().mean() < 0.9:
        return {
            "collapsed": f"The model predicts class {favourite} for {count} of {len(labels)} examples, so its "
            "robust accuracy is only that class's share of the data."
        }
    return {}


def check_accuracy(correct: int, examples: int, classes: int) -> Flags:
    """Within what guessing gives by luck, though a high accuracy on a handful of examples is not held against it."""
    chance = 1 / classes
    luck = min(2.5 * math.sqrt(chance * (1 - chance) / examples), chance, (1 - chance) / 2)
    if correct / examples > chance + luck:
        return {}
    return {
        "chance_accuracy": f"Clean accuracy is {100 * correct / examples:.2f}%, no better than guessing: check the "
        "normalisation, the architecture and the order of the classes."
    }


def check_step(threat: Threat) -> Flags:
    if threat.has_search or threat.steps * threat.step >= threat.radius * (1 - 1e-6):
        return {}
    return {
        "small_step": f"{threat.steps} steps of {threat.step:.3g} cannot reach the edge of a ball of radius "
        f"{threat.radius:.3g}, so PGD overstates robustness: raise --step, or leave it out."
    }


def check_undercut(threat: Threat, accuracy: float, survivors: int, broken: int) -> Flags:
    """PGD left `accuracy` percent correct, and a stronger search then broke `broken` of some of its `survivors`."""
    if broken < FEWEST_BREAKS:  # A random model's fresh draws can even make the count negative.
        return {}
    share = broken / survivors
    surely = share - math.sqrt(share * (1 - share) / survivors)  # less a standard error
    bars = _BY_FAR_IF_SPARSE if threat.pgd_is_weak else _BY_FAR
    if not any(surely >= least and surely * accuracy >= points for least, points in bars):
        return {}
    cause = "as is usual under this threat" if threat.has_search else "as with masked gradients or small logits"
    return {
        "pgd_undercut": f"A stronger search broke {broken} of {survivors} examples that PGD-20 left, so PGD's "
        f"{accuracy:.1f}% is about {share * accuracy:.0f} points too high, {cause}."
    }


def check_square(broken_by_square: int, examples: int) -> Flags:
    """AutoAttack's own bar of 0.2 points, and never a single example."""
    if broken_by_square > max(1, 0.002 * examples):
        return {
            "square_beats_gradients": f"Square, which uses no gradients, broke {broken_by_square} examples that the "
            "gradient attacks could not: a sign of masked gradients."
        }
    return {}
