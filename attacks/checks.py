"""Cheap signs that a robust accuracy cannot be trusted (after Carlini et al. 2019).

Each check returns plain sentences by flag code, and nothing when all is well.
"""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from .pgd import worst_iterate
from .searcher import Searcher
from .threat import Threat
from .unmasking import are_probabilities
from .verify import Judge

Doubts = dict[str, str]


def check_outputs(judge: Judge, x: Tensor) -> Doubts:
    doubts = {}
    first, *others = (judge.logits(x) for _ in range(3))
    if any((first - other).abs().max() > 1e-5 * first.abs().max() for other in others):
        doubts["random_output"] = (
            "The model gives different outputs for the same input, which these attacks do not allow for."
        )
    if are_probabilities(first):
        doubts["softmax_output"] = (
            "The model returns probabilities instead of logits, which weakens the attacks: remove its final softmax."
        )
    return doubts


def check_gradients(
    searcher: Searcher, judge: Judge, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Doubts:
    """On a few examples that the model classifies correctly."""

    def survivors(eps: float, steps: int, x: Tensor, y: Tensor) -> Tensor:
        wider = replace(threat, eps=eps, step=2.5 * eps / steps, steps=steps)
        return ~judge.breaks(wider, worst_iterate(searcher, wider, x, y, generator), x, y)

    doubts = {}
    plain = Searcher(lambda x: judge.model(x.clone()), judge.rows)
    (gradient,) = plain.in_batches(
        lambda x, y: plain.gradient(x, lambda z: z.softmax(1) - F.one_hot(y, z.shape[1]))[1:], x, y
    )
    flat = int((gradient.nan_to_num(0.0).flatten(1) == 0).all(1).sum())
    if flat > len(y) / 10:
        doubts["zero_gradients"] = (
            f"The loss has a zero or undefined gradient on {flat} of {len(y)} examples: masked gradients make a model "
            "look more robust than it is."
        )

    everything = float(threat.geometry.size(torch.ones(1, x[0].numel(), dtype=torch.float64)))
    left = survivors(everything, 10, x, y)
    if left.any() and (count := int(survivors(everything, 100, x[left], y[left]).sum())) > len(y) / 20:
        doubts["unbounded_attack_fails"] = (
            f"PGD with no limit on the perturbation leaves {count} of {len(y)} examples correct, where any sound model "
            "would have none: a sign of masked gradients."
        )

    near, far = (int(survivors(factor * threat.eps, 10, x, y).sum()) for factor in (1, 3))
    if far - near > max(1, len(y) / 10):
        doubts["accuracy_rises"] = (
            f"PGD leaves more examples correct at three times the radius ({far} against {near}), so it is missing "
            "breaks that exist."
        )
    return doubts


def check_predictions(predicted: Counter[int], labels: Tensor) -> Doubts:
    ((favourite, count),) = predicted.most_common(1)
    if len(labels) >= 10 and count >= 0.98 * len(labels) and (labels == favourite).float().mean() < 0.9:
        return {
            "collapsed": f"The model predicts class {favourite} for {count} of {len(labels)} examples, so its "
            "robust accuracy is only that class's share of the data."
        }
    return {}


def check_square(broken_by_square: int, examples: int) -> Doubts:
    """AutoAttack's own bar of 0.2 points, and never a single example."""
    if broken_by_square > max(1, 0.002 * examples):
        return {
            "square_beats_gradients": f"Square, which uses no gradients, broke {broken_by_square} examples that the "
            "gradient attacks could not: a sign of masked gradients."
        }
    return {}
