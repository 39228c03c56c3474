"""The fast attack's two plain searches. Each raises some rival classes' margin over the label, for a batch of pairs.

Both return, per pair, the best point that they met and its margin.
"""

import math

import torch
from torch import Tensor

from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.output_gradients import score, toward_success
from bench.attacks.pgd import keep_better
from bench.threats import Threat
from bench.threats.tensors import per_example

_MOST_TRIES, _ROWS_WORTH_A_CALL = 8, 96


def gradient_search(
    attack_model: AttackModel, threat: Threat, steps: int, x: Tensor, y: Tensor, rivals: Tensor, point: Tensor
) -> Tensors:
    """Take normalised steps with APGD's momentum, their size falling from 2ε along a cosine."""
    sizes = threat.radius * (1 + torch.cos(torch.arange(steps, device=x.device) * (math.pi / max(steps, 1))))
    previous, best, best_score = point, point, x.new_full(y.shape, -torch.inf)
    for size in sizes:
        moved, best, best_score = attack_model.repeated(
            _gradient_step, threat, size, x, y, rivals, point, previous, best, best_score
        )
        previous, point = point, moved
    return keep_better(best, best_score, point, score(threat, attack_model.logits(point), y, rivals))


def _gradient_step(
    attack_model: AttackModel,
    threat: Threat,
    size: Tensor,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
    previous: Tensor,
    best: Tensor,
    best_score: Tensor,
) -> Tensors:
    logits, gradient = attack_model.gradient(point, lambda logits: toward_success(threat, logits, y, rivals))
    moved = attack_model.fused(_move, x)(threat, size, x, point, previous, gradient)
    return moved, *keep_better(best, best_score, point, score(threat, logits, y, rivals))


def _move(threat: Threat, size: Tensor, x: Tensor, point: Tensor, previous: Tensor, gradient: Tensor) -> Tensor:
    return threat.project(torch.lerp(point, previous, -0.25).addcmul_(threat.stride(gradient, x), size), x)


def random_search(
    attack_model: AttackModel,
    threat: Threat,
    queries: int,
    generator: torch.Generator,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
) -> Tensors:
    """Repaint a random square, and keep it unless the margin fell (after Andriushchenko et al. 2020)."""
    reached = score(threat, attack_model.logits(point), y, rivals)
    channels = x.shape[1] if x.ndim == 4 else 1
    # A small batch costs what a larger one does, so each of its pairs tries several squares at once.
    tries = max(1, min(_MOST_TRIES, min(_ROWS_WORTH_A_CALL, attack_model.rows) // len(x)))
    x, y, rivals = (column.repeat_interleave(tries, dim=0) for column in (x, y, rivals))
    for query in range(0, queries, tries):
        uniforms = torch.rand(len(x), 3 + channels, generator=generator, device=x.device)
        uniforms[:, 2] *= 1 - 0.7 * query / queries
        point, reached = attack_model.repeated(_random_step, threat, tries, uniforms, x, y, rivals, point, reached)
    return point, reached


def _random_step(
    attack_model: AttackModel,
    threat: Threat,
    tries: int,
    uniforms: Tensor,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
    reached: Tensor,
) -> Tensors:
    proposals = _repainted(threat, uniforms, x, point if tries == 1 else point.repeat_interleave(tries, dim=0))
    scores, chosen = score(threat, attack_model.logits(proposals), y, rivals).view(-1, tries).max(1)
    if tries > 1:
        proposals = proposals[chosen + tries * torch.arange(len(point), device=x.device)]
    return keep_better(proposals, scores, point, reached)


def _repainted(threat: Threat, uniforms: Tensor, x: Tensor, point: Tensor) -> Tensor:
    """After the window's three, `uniforms` holds one for each channel's sign."""
    signs = torch.where(uniforms[:, 3:] < 0.5, -1.0, 1.0)
    signs = signs[:, :, None, None] if x.ndim == 4 else per_example(signs, x)
    return threat.repainted(point, x, random_windows(uniforms, x), signs)


def random_windows(uniforms: Tensor, x: Tensor) -> Tensor:
    """Mark a square of each image, or a stretch of any other input. `uniforms` gives its row, column and size."""
    sides = x.shape[2:] if x.ndim == 4 else (x[0].numel(),)
    inside = []
    for axis, side in enumerate(sides):
        width = (side / 2) ** uniforms[:, 2:3]
        offset = torch.arange(side, device=x.device) - (uniforms[:, axis : axis + 1] * (side + width - 1) - width)
        inside.append((offset > 0) & (offset <= width))
    return inside[0][:, None, :, None] & inside[1][:, None, None, :] if x.ndim == 4 else inside[0].reshape(x.shape)
