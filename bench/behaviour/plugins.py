"""Calling each kind of plug-in on fixed inputs.

The call goes to a copy of the plug-in, with a small stand-in for the network. So it costs little, changes nothing in
the real work, and gives the same sample for every seed.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.behaviour.sampling import CPU, Output, fixed_inputs, set_fixed_weights, take_sample
from bench.models.normalization import NONE, Normalized
from bench.plugins.calling import ATTACK, Bound, Context
from bench.plugins.naming import Plugin
from bench.records.behaviour import Probe, Sample
from bench.threats import Threat

_BATCH, _HIDDEN_UNITS = 8, 16
_MOMENTS = 8  # A plug-in is called at this many points of the run, from its first update to its last.
_SCHEDULE_POINTS = 500
_ROUNDING = 1e-4
_ROUNDING_OF_STEPS = 2e-2  # A step by the gradient's sign, or in 16 bits, magnifies rounding.

RealModel = tuple[str, Callable[[torch.device], nn.Module]]  # Its name, and a function that makes a new one.


def sample_plugin(
    role: str,
    plugin: Bound,
    probe: Probe,
    threat: Threat,
    *,
    epochs: int = 0,
    device: torch.device = CPU,
    real_model: RealModel | None = None,
) -> Sample | None:
    """Sample the plug-in that the setting `role` names. In an evaluation, `epochs` is 0.

    A plug-in that reaches into the network's layers fails on the stand-in. It then gets `real_model`, if there is one.
    """

    def sample_with(name: str, make_model: Callable[[torch.device], nn.Module]) -> Sample | None:
        copy = plugin.copy()

        def draw(device: torch.device, number: int) -> list[Output]:
            return _ROLES[role](_Rehearsal(copy, make_model(device), probe, threat, epochs, device))

        return take_sample(draw, replace(probe, model=name), device)

    sample = sample_with(Probe.model, partial(_stand_in, probe, unbreakable=_ROLES[role] is _attack))
    if sample is None and real_model:
        return sample_with(*real_model)
    return sample


def sample_attack(
    plugin: Plugin,
    shape: tuple[int, ...],
    classes: int,
    threat: Threat,
    device: torch.device = CPU,
    real_model: RealModel | None = None,
) -> Sample | None:
    """Sample an attack of an evaluation."""
    probe = Probe(tuple(shape), classes, _BATCH)
    return sample_plugin("attack", Bound(plugin, ATTACK), probe, threat, device=device, real_model=real_model)


def _stand_in(probe: Probe, device: torch.device, *, unbreakable: bool) -> nn.Module:
    """An `unbreakable` one always answers class 0, so that an attack which stops at a break spends all its steps."""
    head = nn.Linear(_HIDDEN_UNITS, probe.classes)
    network = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(probe.shape), _HIDDEN_UNITS), nn.Tanh(), head)
    set_fixed_weights(network)
    with torch.no_grad():
        if unbreakable:
            head.weight /= head.weight.abs().sum(dim=1, keepdim=True)  # Then no input moves a logit by more than 1.
            head.bias[0] += 3
        else:
            head.weight *= 4
    return Normalized(network, NONE).to(device)


@dataclass(frozen=True)
class _Rehearsal:
    plugin: Bound
    model: nn.Module
    probe: Probe
    threat: Threat
    epochs: int
    device: torch.device

    def batches(self, count: int = _MOMENTS) -> Iterator[tuple[Tensor, Tensor, Callable[..., Any]]]:
        """Yield inputs, labels and the plug-in with its context, at `count` points that are spread over the run."""
        state: dict[str, Any] = {}
        generator = torch.Generator(self.device).manual_seed(torch.initial_seed())
        for moment in range(count):
            numbers = torch.arange(moment * _BATCH, (moment + 1) * _BATCH, device=self.device)
            progress = 0.999 * moment / (_MOMENTS - 1) if self.epochs else 1.0
            context = Context(
                threat=self.threat,
                indices=numbers * self.probe.examples // (count * _BATCH),
                examples=self.probe.examples,
                classes=self.probe.classes,
                generator=generator,
                state=state,
                epoch=int(progress * self.epochs) + 1 if self.epochs else 0,
                progress=progress,
            )
            x = fixed_inputs(_BATCH, self.probe.shape, seed=moment).to(self.device)
            yield x, numbers % self.probe.classes, partial(self.plugin, context=partial(replace, context))

    def weights(self) -> Tensor:
        return _joined([weight.detach() for weight in self.model.parameters()])

    def gradients(self) -> Tensor:
        return _joined([weight.grad for weight in self.model.parameters() if weight.grad is not None])

    def losses(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), y, reduction="none")


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _loss(rehearsal: _Rehearsal) -> list[Output]:
    losses = []
    for x, y, loss in rehearsal.batches():
        x_adv = x.lerp(x.roll(1, dims=0), 0.3)
        losses.append(loss(rehearsal.model.train(), x, x_adv, y))
        losses[-1].sum().backward()
    return [Output(_joined(losses), _ROUNDING), Output(rehearsal.gradients(), _ROUNDING)]


def _attack(rehearsal: _Rehearsal) -> list[Output]:
    model, calls, moves = rehearsal.model.eval(), [], []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    changes_over_time = rehearsal.plugin.takes_context and rehearsal.epochs
    for x, y, attack in rehearsal.batches(_MOMENTS if changes_over_time else 1):
        y[: _BATCH // 2] = 0
        moves.append(attack(model, x.clone(), y, rehearsal.threat) - x)
    return [Output(_joined(moves), _ROUNDING_OF_STEPS), Output(torch.tensor(len(calls)), _ROUNDING_OF_STEPS)]


def _outer_step(rehearsal: _Rehearsal) -> list[Output]:
    gradients = torch.zeros(())
    for x, y, outer in rehearsal.batches():
        rehearsal.model.train().zero_grad()
        outer(rehearsal.model, partial(rehearsal.losses, x, y))
        gradients = gradients + rehearsal.gradients()
    return [Output(gradients, _ROUNDING)]


def _augmentation(rehearsal: _Rehearsal) -> list[Output]:
    inputs, labels = zip(*(augment(x, y) for x, y, augment in rehearsal.batches()), strict=True)
    return [Output(_joined(list(inputs)), _ROUNDING), Output(_joined(list(labels)), _ROUNDING)]


def _optimizer(rehearsal: _Rehearsal) -> list[Output]:
    def closure(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = rehearsal.losses(x, y).mean()
        loss.backward()
        return loss

    batches, start = list(rehearsal.batches()), rehearsal.weights()
    _, _, create = batches[0]
    optimizer = create(rehearsal.model.train())
    # A small change in weight decay hardly shows in a few steps, so the numbers that set the optimiser count too.
    settings = [value for group in optimizer.param_groups for value in group.values() if isinstance(value, Real)]
    logarithms = torch.tensor([math.log(value) for value in map(float, settings) if value > 0])
    if hasattr(optimizer, "train"):  # A schedule-free optimiser has modes.
        optimizer.train()
    for x, y, _ in batches:
        closure(x, y)
        if "closure" in inspect.signature(optimizer.step).parameters:
            optimizer.step(partial(closure, x, y))
        else:
            optimizer.step()
    return [Output(rehearsal.weights() - start, _ROUNDING_OF_STEPS), Output(logarithms, _ROUNDING)]


def _schedule(rehearsal: _Rehearsal) -> list[Output]:
    _, _, schedule = next(rehearsal.batches())
    shares = [float(schedule(point / _SCHEDULE_POINTS)) for point in range(_SCHEDULE_POINTS)]
    return [Output(torch.tensor(shares), _ROUNDING)]


_ROLES = {
    "method": _loss,
    "inner": _attack,
    "attack": _attack,
    "outer": _outer_step,
    "augment": _augmentation,
    "optimizer": _optimizer,
    "schedule": _schedule,
}
