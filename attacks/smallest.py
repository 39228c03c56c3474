"""The smallest perturbation that breaks each example.

It takes the fast attack's gradient steps, each in a ball whose radius Newton's method moves toward the boundary. Rival
classes drop out as their radius proves larger than the best one's.
"""

import math
from functools import partial

import torch
from torch import Tensor

from bench.attacks.attack_model import AttackModel, Tensors, on_logits
from bench.attacks.output_gradients import margin, toward_rivals
from bench.attacks.pairs import Rivals
from bench.attacks.verifier import Verifier
from bench.threats import Threat
from bench.threats.balls import Ball
from bench.threats.tensors import nonzero, per_example

# Each round has a number of steps, and keeps the pairs whose radius is at most this multiple of their example's best.
_ROUNDS = ((2, 3.0), (8, 1.25), (35, 1.03))
_PRECISION = 1e-3  # A radius is found to within this share of itself.
_MOST_PROBES = 20


def can_search(threat: Threat) -> bool:
    """Say whether smallest breaks can be found. The search shrinks a perturbation along a ray, so it needs a norm."""
    return isinstance(threat, Ball)


def smallest_breaks(attack_model: AttackModel, verifier: Verifier, ball: Threat, x: Tensor, y: Tensor) -> Tensor:
    """Return for each correctly classified example a near point that the verifier misclassifies, or the input."""
    assert isinstance(ball, Ball)
    attack_model = on_logits(attack_model, x)
    rivals = Rivals(attack_model.in_batches(lambda part: (attack_model.logits(part),), x)[0], y)
    pairs = torch.arange(len(rivals.margins), device=x.device)
    points, radii = x.repeat_interleave(rivals.each, 0), torch.zeros_like(rivals.margins)
    for steps, reach in [(0, math.inf), *_ROUNDS]:
        if steps:
            pairs = (radii <= reach * radii.view(len(x), -1).amin(1).repeat_interleave(rivals.each)).nonzero()[:, 0]
        search = partial(_descend, attack_model, ball, steps) if steps else partial(_linearised, attack_model, ball)
        for batch in pairs.split(4 * attack_model.rows):
            examples = batch // rivals.each
            columns = x[examples], y[examples], rivals.classes(batch), rivals.margins[batch], points[batch]
            points[batch], radii[batch] = attack_model.in_batches(search, *columns)
    finalists = torch.full_like(radii, torch.inf)
    finalists[pairs] = radii[pairs].clamp_max(torch.finfo(radii.dtype).max)
    best = finalists.view(len(x), -1).argmin(1) + rivals.each * torch.arange(len(x), device=x.device)
    return _just_across(verifier, ball, x, y, points[best] - x)


def _linearised(
    attack_model: AttackModel, ball: Ball, x: Tensor, y: Tensor, rivals: Tensor, clean: Tensor, _: Tensor
) -> Tensors:
    """Return the point and the radius at which the pair would flip if the model were linear."""
    gradient = attack_model.gradient(x, partial(toward_rivals, y=y, rivals=rivals))[1].nan_to_num(0.0)
    direction = ball.direction_at(ball.with_room(gradient, x), x)
    radius = (-clean / nonzero((gradient * direction).flatten(1).sum(1))).clamp(1e-7, ball.largest_eps(x))
    return ball.limits.confine(x.addcmul(direction, per_example(radius, x)), x), radius


def _descend(
    attack_model: AttackModel,
    ball: Ball,
    steps: int,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    clean: Tensor,
    point: Tensor,
) -> Tensors:
    """Return the last point, moved along its ray to where the boundary should be, and its radius."""
    sizes = 1 + torch.cos(torch.arange(steps + 1, device=x.device) * (math.pi / steps))
    state: Tensors = (point - x, point - x, per_example(ball.distance(point, x), x))
    for size in sizes:
        state = attack_model.repeated(_step, ball, size, x, y, rivals, clean, *state)
    return x + state[0], ball.size_of(state[0], x).where(state[0].flatten(1).any(1), torch.inf)


def _step(
    attack_model: AttackModel,
    ball: Ball,
    size: Tensor,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    clean: Tensor,
    change: Tensor,
    previous: Tensor,
    radius: Tensor,
) -> Tensors:
    point = ball.limits.confine(x + change, x)
    logits, gradient = attack_model.gradient(point, partial(toward_rivals, y=y, rivals=rivals))
    reached = margin(logits, y, rivals)
    # The margin's slope along the ray, here or on average: the steeper one cannot overshoot.
    slope = (gradient.nan_to_num(0.0) * change).flatten(1).sum(1).maximum(reached - clean)
    growth = per_example((1 - reached / nonzero(slope)).nan_to_num(1.0).clamp(0.5, 1.5), x)
    radius = (radius * growth).clamp(1e-7, ball.largest_eps(x))
    moved = (
        change.lerp(previous, -0.125 * size)
        .mul_(growth)
        .addcmul_(ball.stride_within(radius, gradient, x), size * radius)
    )
    return ball.project_within(radius, moved.add_(x), x).sub_(x), change * growth, radius


def _just_across(verifier: Verifier, ball: Ball, x: Tensor, y: Tensor, change: Tensor) -> Tensor:
    """Find the least multiple of `change` that fools the verifier. Probes spread out from one, and then bisect."""
    low, high, points = torch.zeros(len(x), device=x.device), x.new_full(y.shape, torch.inf), x.clone()
    for probe in range(_MOST_PROBES):
        if not len(rows := (high > low * (1 + 2.1 * _PRECISION)).nonzero()[:, 0]):
            break
        below, above, spread = low[rows], high[rows], 1 + _PRECISION * 2 * 3 ** min(probe - 1, 7)
        scale = (below * spread).where(above.isinf(), (above / spread).maximum((below + above) / 2))
        scale = scale if probe else torch.full_like(scale, 1 + _PRECISION)
        tried = ball.limits.confine(x[rows].addcmul(change[rows], per_example(scale, x)), x[rows])
        broken = verifier.logits(tried).argmax(1) != y[rows]
        low[rows], high[rows] = below.where(broken, scale), scale.where(broken, above)
        points[rows[broken]] = tried[broken]
    return points
