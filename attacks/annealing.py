"""Searches for the breaks that plain gradients miss, because the way to them leads through ReLUs that are off.

Like those in `searches.py`, they return each pair's best point and its margin.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.output_gradients import score, toward_success
from bench.attacks.pgd import keep_better
from bench.attacks.searches import random_windows
from bench.threats import Threat
from bench.threats.tensors import per_example

# A softened ReLU's slope is a sigmoid. Its width is given in units of how far the ball moves that very unit.
_WIDTHS_AT_FIRST, _WIDTH_AT_LAST = (0.3, 3.0), 0.03
_POLISHING_WIDTH = 0.3
_SAMPLES = 6  # This many random points measure those moves.
_POLISHING_STEP, _LAST_STEP = 0.3, 0.004  # These are shares of the radius.
POPULATION, _FOUNDER_STEPS, _CHILD_STEPS = 4, 120, 30


def annealing_passes(steps: int) -> int:
    return _SAMPLES + 2 * steps


def evolution_passes(generations: int) -> int:
    founding = (POPULATION - 1) * annealing_passes(_FOUNDER_STEPS) + 1
    return founding + generations * POPULATION * annealing_passes(_CHILD_STEPS)


def annealed_search(
    attack_model: AttackModel,
    threat: Threat,
    steps: int,
    generator: torch.Generator,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
) -> Tensors:
    """Take gradient steps through softened ReLUs that harden, and for the second half through the true ones."""
    widths = _log_uniform(*_WIDTHS_AT_FIRST, x, generator)
    return _anneal(attack_model, threat, steps, generator, x, y, rivals, point, widths, torch.ones_like(x))


def polished_search(
    attack_model: AttackModel,
    threat: Threat,
    steps: int,
    generator: torch.Generator,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
) -> Tensors:
    """Anneal gently, so as to stay on the summit where `point` is and climb its last bit."""
    widths, reach = x.new_full(y.shape, _POLISHING_WIDTH), torch.full_like(x, _POLISHING_STEP)
    return _anneal(attack_model, threat, steps, generator, x, y, rivals, point, widths, reach)


def evolved_search(
    attack_model: AttackModel,
    threat: Threat,
    generations: int,
    generator: torch.Generator,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
) -> Tensors:
    """Keep a few points for each pair, `point` among them, and replace each by its child whenever that is better.

    Distant parts of a perturbation barely interact. So a child takes a window from another member, or has that
    window searched anew, and keeps the rest.
    """
    founders = torch.arange(len(x), device=x.device).repeat(POPULATION - 1)
    starts = threat.project(x[founders] + threat.start(x[founders], generator), x[founders])
    search = partial(annealed_search, attack_model, threat, _FOUNDER_STEPS, generator)
    points, scores = attack_model.in_batches(search, x[founders], y[founders], rivals[founders], starts)
    points = torch.cat([point, points]).unflatten(0, (POPULATION, -1))
    scores = torch.cat([score(threat, attack_model.logits(point), y, rivals), scores]).view(POPULATION, -1)
    breed = partial(_children, attack_model, threat, generator)
    for generation in range(generations):
        if generation % 4 == 0 and not len(open_pairs := (scores.amax(0) <= 0).nonzero()[:, 0]):
            break
        parents, mates = points[:, open_pairs], points[:, open_pairs].roll(1 + generation % (POPULATION - 1), 0)
        rows, parents = open_pairs.repeat(POPULATION), parents.flatten(0, 1)
        children = attack_model.in_batches(breed, x[rows], y[rows], rivals[rows], parents, mates.flatten(0, 1))
        better, their_scores = keep_better(parents, scores[:, open_pairs].flatten(), *children)
        points[:, open_pairs] = better.unflatten(0, (POPULATION, -1))
        scores[:, open_pairs] = their_scores.view(POPULATION, -1)
    best_scores, best = scores.max(0)
    return points[best, torch.arange(len(x), device=x.device)], best_scores


def _children(
    attack_model: AttackModel,
    threat: Threat,
    generator: torch.Generator,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    parents: Tensor,
    mates: Tensor,
) -> Tensors:
    uniforms = torch.rand(len(x), 4, generator=generator, device=x.device)
    uniforms[:, 2] = 0.7 + 0.4 * uniforms[:, 2]  # A window spans a quarter to two thirds of a side.
    window, crossed = random_windows(uniforms, x).expand_as(x), uniforms[:, 3] < 0.5
    patch = mates.where(per_example(crossed, x), x + threat.start(x, generator))
    start = threat.project(patch.where(window, parents), x)
    # A crossed child only needs its seams mended, by small steps anywhere.
    widths = _log_uniform(0.05, 2.0, x, generator).masked_fill(crossed, _WIDTH_AT_LAST)
    reach = window.to(x.dtype).masked_fill(per_example(crossed, x), 0.1)
    return _anneal(attack_model, threat, _CHILD_STEPS, generator, x, y, rivals, start, widths, reach)


def _log_uniform(low: float, high: float, x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.pow(high / low, torch.rand(len(x), generator=generator, device=x.device)) * low


def _anneal(
    attack_model: AttackModel,
    threat: Threat,
    steps: int,
    generator: torch.Generator,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
    first_widths: Tensor,
    reach: Tensor,
) -> Tensors:
    """`reach` is each value's first step, as a share of the radius."""
    progress = torch.linspace(0, 1, steps, device=x.device)[:, None]
    sharpness = 1 / (first_widths * (_WIDTH_AT_LAST / first_widths) ** (2 * progress))
    first_step = reach.flatten(1).amax(1).clamp_min(_LAST_STEP)
    sizes = threat.radius * first_step * (_LAST_STEP / first_step) ** (progress**2.5)
    free, scales = (reach > 0).to(x.dtype), _unit_scales(attack_model, threat, x, generator)
    state: Tensors = (point, torch.zeros_like(x), point, x.new_full(y.shape, -torch.inf))
    for step in range(steps):
        softening = (sharpness[step], *scales) if step < steps // 2 else ()
        state = attack_model.repeated(_step, threat, sizes[step], free, x, y, rivals, *state, *softening)
    return state[2:]


def _step(
    attack_model: AttackModel,
    threat: Threat,
    size: Tensor,
    free: Tensor,
    x: Tensor,
    y: Tensor,
    rivals: Tensor,
    point: Tensor,
    momentum: Tensor,
    best: Tensor,
    best_score: Tensor,
    *softening: Tensor,
) -> Tensors:
    with torch.enable_grad():
        leaf = point.detach().requires_grad_()
        with _SoftRelus(*softening) if softening else nullcontext():
            logits = attack_model.forward(leaf)
    output_gradient = toward_success(threat, logits.detach(), y, rivals)
    if logits.requires_grad:
        momentum = momentum.lerp(
            torch.autograd.grad(logits, leaf, output_gradient, materialize_grads=True)[0].nan_to_num(), 0.5
        )
    moved = threat.project(point.addcmul(threat.stride(momentum * free, x), per_example(size, x)), x)
    return moved, momentum, *keep_better(best, best_score, point, score(threat, logits.detach(), y, rivals))


def _unit_scales(attack_model: AttackModel, threat: Threat, x: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Return for each ReLU the inverse of how much its inputs vary over the edge of the ball."""
    spreads = _Spreads()
    for _ in range(_SAMPLES):
        point = threat.stirred(x, generator)
        with spreads:
            attack_model.logits(point)
    return [(squares / _SAMPLES).rsqrt_().clamp_max_(1e6) for squares in spreads.squares]


class _OnRelus(TorchFunctionMode):
    """Calls `met` in place of each ReLU, numbered from the start of the pass."""

    def __enter__(self) -> Any:
        self._count = 0
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("relu", "relu.default") and args:
            self._count += 1
            if (output := self.met(self._count - 1, args[0])) is not None:
                return output
        return func(*args, **kwargs or {})

    def met(self, number: int, value: Tensor) -> Tensor | None:
        raise NotImplementedError


class _Spreads(_OnRelus):
    def __init__(self) -> None:
        super().__init__()
        self._previous: list[Tensor] = []
        self.squares: list[Tensor] = []  # They sum the squared differences from one pass to the next.

    def met(self, number: int, value: Tensor) -> None:
        value = value.detach().to(torch.float32, copy=True)
        if number == len(self._previous):
            self._previous.append(value)
            self.squares.append(torch.zeros_like(value))
        elif value.shape == self._previous[number].shape:
            difference, self._previous[number] = self._previous[number].sub_(value), value
            self.squares[number].addcmul_(difference, difference, value=0.6)


class _SoftRelus(_OnRelus):
    def __init__(self, sharpness: Tensor, *scales: Tensor) -> None:
        super().__init__()
        self._sharpness, self._scales = sharpness, scales

    def met(self, number: int, value: Tensor) -> Tensor | None:
        if (
            number >= len(self._scales)
            or value.shape != self._scales[number].shape
            or len(value) != len(self._sharpness)
        ):
            return None
        slope = (value.detach() * self._scales[number]).mul_(per_example(self._sharpness, value)).sigmoid_()
        output: Tensor = _SoftRelu.apply(value, slope)
        return output


class _SoftRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, slope: Tensor) -> Tensor:
        ctx.slope, output = slope, value.clamp_min(0)
        ctx.save_for_backward(output)  # A true ReLU does so, and activation checkpointing counts what was saved.
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * ctx.slope, None
