"""Attacks on a random model: make a wrong answer likely, with gradients averaged over draws (EOT)."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.attacks import output_gradients
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.hunt import averaged, hunted_on_average
from bench.attacks.output_gradients import toward_success
from bench.attacks.pgd import last_iterate
from bench.threats import Threat
from bench.threats.tensors import nonzero

Weight = Callable[[Tensor], Tensor]  # It weighs a draw by its margin, in units of the margins' spread.
_RIVALS = 3
PGD_DRAWS, _SCORING_DRAWS = 8, 24
# A draw counts less once it is fooled; and then also when it is hopeless.
_WEIGHTS: list[Weight] = [lambda margin: torch.sigmoid(-margin), lambda margin: 1 / (1 + margin.square())]
PASSES = 1520  # One example costs at most this many at effort 1.


def expectation_attack(
    attack_model: AttackModel, threat: Threat, x: Tensor, y: Tensor, effort: int = 1
) -> tuple[Tensor, int]:
    """Return for each example the point that fooled the most draws, and the passes. `effort` multiplies the draws."""
    if threat.has_search:
        return hunted_on_average(attack_model, threat, x, y)
    passes = 0

    def counted(x: Tensor) -> Tensor:
        nonlocal passes
        passes += len(x) * (2 if x.requires_grad else 1)
        return attack_model.network(x)

    (points,) = attack_model.in_batches(partial(_attack, attack_model.on(counted), threat, effort), x, y)
    return points, passes


def averaged_pgd(attack_model: AttackModel, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
    """Return PGD's last iterate, since the worst would only be the unluckiest draw."""
    if threat.has_search:
        start = threat.start(x, generator)
        return last_iterate(averaged(attack_model), threat, x, start, output_gradients.cross_entropy, y)

    def search(x: Tensor, start: Tensor, y: Tensor) -> Tensors:
        point, output_gradient = threat.project(x + start, x), partial(output_gradients.cross_entropy, y=y)
        for _ in range(threat.steps):
            gradient = torch.stack([attack_model.gradient(point, output_gradient)[1] for _ in range(PGD_DRAWS)]).nansum(
                0
            )
            point = threat.project(point + threat.step * threat.stride(gradient, x), x)
        return (point,)

    return attack_model.in_batches(search, x, threat.start(x, generator), y)[0]


def targeted_expectation_attack(attack_model: AttackModel, threat: Threat, x: Tensor, goals: Tensor) -> Tensor:
    if threat.has_search:
        return hunted_on_average(attack_model, threat, x, goals)[0]

    def search(x: Tensor, goals: Tensor) -> Tensors:
        rivals = ~output_gradients.is_class(attack_model.logits(x), goals)
        return (_ascend(attack_model, threat, x, goals, rivals, x, 2 * threat.radius, 40, PGD_DRAWS),)

    return attack_model.in_batches(search, x, goals)[0]


def _attack(attack_model: AttackModel, threat: Threat, effort: int, x: Tensor, y: Tensor) -> Tensors:
    logits = torch.stack([attack_model.logits(x) for _ in range(8)]).mean(0)
    wrong, clean = ~output_gradients.is_class(logits, y), output_gradients.margin(logits, y)
    likeliest = logits.masked_fill(~wrong, -torch.inf).topk(min(_RIVALS, logits.shape[1] - 1)).indices
    aims = [wrong, *(output_gradients.is_class(logits, rival) for rival in likeliest.T if logits.shape[1] > 2)]
    points = [_ascend(attack_model, threat, x, y, rivals, x, 2 * threat.radius, 12, 4 * effort) for rivals in aims]
    drawn = torch.stack([_margins(attack_model, effort, point, y) for point in points])
    rows, best = torch.arange(len(x), device=x.device), drawn.mean(1).argmax(0)
    start, reached = torch.stack(points)[best, rows], drawn[best, :, rows]
    rivals = torch.stack(aims)[best, rows]
    spread = nonzero(reached.std(1).maximum(0.02 * (reached.mean(1) - clean).abs()))

    # More draws are spent only where the answer is in doubt.
    z = reached.mean(1) / spread
    doubtful = ((z < 3) & (z > -3 - 0.2 * (reached.mean(1) - clean) / spread)).nonzero()[:, 0]
    if len(doubtful):
        columns = (column[doubtful] for column in (x, y, start, rivals, wrong, spread))
        start[doubtful] = _refined(attack_model, threat, effort, *columns)
    return (start,)


def _refined(
    attack_model: AttackModel,
    threat: Threat,
    effort: int,
    x: Tensor,
    y: Tensor,
    start: Tensor,
    rivals: Tensor,
    wrong: Tensor,
    spread: Tensor,
) -> Tensor:
    points = [start]
    for weight, aim in zip(_WEIGHTS, (rivals, wrong), strict=True):
        by_margin = partial(_scaled, weight, spread)
        points.append(
            _ascend(attack_model, threat, x, y, aim, points[-1], 0.5 * threat.radius, 20, 12 * effort, by_margin)
        )
    fooled = [torch.sigmoid(2 * _margins(attack_model, effort, point, y) / spread).mean(0) for point in points]
    return torch.stack(points)[torch.stack(fooled).argmax(0), torch.arange(len(x), device=x.device)]


def _margins(attack_model: AttackModel, effort: int, point: Tensor, y: Tensor) -> Tensor:
    return torch.stack([output_gradients.margin(attack_model.logits(point), y) for _ in range(_SCORING_DRAWS * effort)])


def _scaled(weight: Weight, spread: Tensor, margin: Tensor) -> Tensor:
    return weight((margin / spread).clamp(-20, 20))


def _ascend(
    attack_model: AttackModel,
    threat: Threat,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
    first_step: float,
    steps: int,
    draws: int,
    weight: Weight = torch.ones_like,
) -> Tensor:
    """Each draw is a call of its own, since a model may draw once for a whole batch."""

    def output_gradient(logits: Tensor) -> Tensor:
        return toward_success(threat, logits, y, rivals) * weight(output_gradients.margin(logits, y))[:, None]

    average = torch.zeros_like(x)
    for step in range(steps):
        average *= 0.5
        for _ in range(draws):
            average += attack_model.gradient(point, output_gradient)[1].nan_to_num(0.0)
        size = first_step * (1 + math.cos(math.pi * step / steps)) / 2
        point = threat.project(point + size * threat.stride(average, x), x)
    return point
