"""Projected gradient descent: one step, and the loops built on it. Only the last waits for the device."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.attacks import output_gradients
from bench.attacks.aims import Aim
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.verifier import Verifier
from bench.threats import Threat
from bench.threats.tensors import per_example

OutputGradient = Callable[[Tensor, Tensor], Tensor]
# Most examples that fall do so early. Each look at which have costs a wait for the device.
_LOOKS = (2, 3, 4, 6, 9, 14)


def _advance(threat: Threat, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
    return threat.project(point.add(threat.stride(gradient, x), alpha=threat.step), x)


def _step(
    attack_model: AttackModel, threat: Threat, output_gradient: OutputGradient, point: Tensor, x: Tensor, goal: Tensor
) -> Tensors:
    """The logits at `point`, and the next point."""
    logits, gradient = attack_model.gradient(point, lambda logits: output_gradient(logits, goal))
    return logits, attack_model.fused(_advance, x)(threat, point, gradient, x)


def _searched_by_the_threat(
    attack_model: AttackModel,
    threat: Threat,
    x: Tensor,
    start: Tensor,
    goal: Tensor,
    output_gradient: OutputGradient = output_gradients.cross_entropy,
    score: Callable[[Tensor, Tensor], Tensor] = output_gradients.margin,
) -> Tensor:
    """Run the threat's own search in place of PGD. Unless told otherwise, it returns its most misclassified point."""

    def search(x: Tensor, start: Tensor, goal: Tensor) -> Tensors:
        aim = Aim(lambda logits: score(logits, goal), lambda logits: output_gradient(logits, goal))
        return (threat.search(attack_model, x, start, aim),)

    return attack_model.in_batches(search, x, start, goal)[0]


def _loss(logits: Tensor, goal: Tensor) -> Tensor:
    """Return the cross-entropy. Against probabilities, it differs from their KL divergence by a constant."""
    return F.cross_entropy(logits, goal, reduction="none")


def last_iterate(
    attack_model: AttackModel, threat: Threat, x: Tensor, start: Tensor, output_gradient: OutputGradient, goal: Tensor
) -> Tensor:
    """Training's attack: climb `output_gradient(logits, goal)` from `x + start`."""
    if threat.has_search:
        return _searched_by_the_threat(attack_model, threat, x, start, goal, output_gradient, _loss)

    def search(x: Tensor, start: Tensor, goal: Tensor) -> Tensors:
        point = threat.project(x + start, x)
        for _ in range(threat.steps):
            _, point = _step(attack_model, threat, output_gradient, point, x, goal)
        return (point,)

    return attack_model.in_batches(search, x, start, goal)[0]


def early_stopped(
    attack_model: AttackModel, threat: Threat, x: Tensor, start: Tensor, y: Tensor, patience: int
) -> Tensor:
    """The attack of Friendly Adversarial Training: stop at an example's (`patience` + 1)th misclassified iterate."""
    if threat.has_search:
        return _searched_by_the_threat(attack_model, threat, x, start, y, score=_loss)

    def search(x: Tensor, start: Tensor, y: Tensor) -> Tensors:
        point = threat.project(x + start, x)
        labels = y if y.ndim == 1 else y.argmax(1)
        steps_wrong = torch.zeros_like(labels)
        for _ in range(threat.steps):
            logits, moved = _step(attack_model, threat, output_gradients.cross_entropy, point, x, y)
            steps_wrong += logits.argmax(1) != labels
            point = torch.where(per_example(steps_wrong > patience, x), point, moved)
        return (point,)

    return attack_model.in_batches(search, x, start, y)[0]


def keep_better(best: Tensor, best_margin: Tensor, point: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    better = margin > best_margin
    return torch.where(per_example(better, point), point, best), torch.where(better, margin, best_margin)


def _tracked_step(
    attack_model: AttackModel, threat: Threat, point: Tensor, x: Tensor, y: Tensor, best: Tensor, best_margin: Tensor
) -> Tensors:
    logits, moved = _step(attack_model, threat, output_gradients.cross_entropy, point, x, y)
    return moved, *keep_better(best, best_margin, point, output_gradients.margin(logits, y))


def worst_iterate(
    attack_model: AttackModel, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Tensor:
    """Validation's attack: cross-entropy from a random start, returning the most misclassified iterate.

    Where there is none it returns the last, since an attack model in 16 bits cannot tell which came nearest.
    """
    if threat.has_search:
        return _searched_by_the_threat(attack_model, threat, x, threat.start(x, generator), y)

    def search(x: Tensor, start: Tensor, y: Tensor) -> Tensors:
        point = threat.project(x + start, x)
        best, best_margin = point, x.new_full(y.shape, -torch.inf)
        for _ in range(threat.steps):
            point, best, best_margin = attack_model.repeated(_tracked_step, threat, point, x, y, best, best_margin)
        return keep_better(
            point, output_gradients.margin(attack_model.logits(point), y).clamp_min(0), best, best_margin
        )[:1]

    return attack_model.in_batches(search, x, threat.start(x, generator), y)[0]


def until_broken(
    attack_model: AttackModel, verifier: Verifier, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
) -> Tensor:
    """Evaluation's attack: `worst_iterate`, with no further steps on an example once the verifier finds it broken."""
    if threat.has_search:
        return _searched_by_the_threat(attack_model, threat, x, threat.start(x, generator), y)

    def advance(steps: int, x: Tensor, y: Tensor, point: Tensor, best: Tensor, margin: Tensor) -> Tensors:
        for _ in range(steps):
            point, best, margin = attack_model.repeated(_tracked_step, threat, point, x, y, best, margin)
        return point, best, margin

    def finish(y: Tensor, point: Tensor, best: Tensor, margin: Tensor) -> Tensors:
        return keep_better(point, output_gradients.margin(attack_model.logits(point), y).clamp_min(0), best, margin)[:1]

    found, rows = x.clone(), torch.arange(len(x), device=x.device)
    point = threat.random_point(x, generator)
    best, margin = point, x.new_full(y.shape, -torch.inf)
    looks = [0, *(look for look in (*_LOOKS, *range(20, threat.steps, 20)) if look < threat.steps), threat.steps]
    for begin, end in pairwise(looks):
        if len(claimed := (margin > 0).nonzero()[:, 0]):
            fallen = claimed[verifier.breaks(threat, best[claimed], x[claimed], y[claimed])]
            found[rows[fallen]] = best[fallen]
            left = torch.ones_like(rows).index_fill_(0, fallen, 0).nonzero()[:, 0]
            if not len(left):
                return found
            rows, x, y, point, best, margin = (column[left] for column in (rows, x, y, point, best, margin))
        point, best, margin = attack_model.in_batches(partial(advance, end - begin), x, y, point, best, margin)
    found[rows] = attack_model.in_batches(finish, y, point, best, margin)[0]
    return found
