"""Training's built-in attacks: each method's PGD, and the quick one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bench.attacks import output_gradients, pgd
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.threat import Threat
from bench.methods import method_named
from bench.norms import per_example
from bench.training.settings import TrainSettings

_QUICK_NOISE = 2.0  # in radii, as in N-FGSM


@dataclass(frozen=True)
class Inner:
    """The start is drawn apart from the search, for the whole batch, so that processes and graphs change nothing."""

    threat: Threat
    search: Callable[[AttackModel, Threat, Tensor, Tensor, Tensor], Tensor]  # (…, x, start, y) → x′
    start: Callable[[Threat, Tensor, torch.Generator], Tensor] = Threat.start


def threats(settings: TrainSettings) -> list[Threat]:
    """Updates take them in turn."""
    return [Threat(*threat, settings.steps) for threat in settings.threats()]


def likeliest(y: Tensor) -> Tensor:
    """Class numbers, also where `y` holds rows of probabilities."""
    return y if y.ndim == 1 else y.argmax(1)


def inner_attack(settings: TrainSettings, steps: int | None = None, threat: Threat | None = None) -> Inner | None:
    """`steps` is for a quick run that needs more than one. `threat` is by default the run's first."""
    kind, threat = method_named(settings.method).attack, threat or threats(settings)[0]
    if not threat.eps or kind is None:
        return None
    if settings.inner == "quick" and steps in (None, 1):
        search = partial(one_step, spares_misclassified=settings.fat_tau == 0)
        return Inner(replace(threat, step=threat.eps, steps=1), search, _wide_noise)
    if steps and steps < threat.steps:
        threat = replace(threat, step=max(threat.step, 1.5 * threat.eps / steps), steps=steps)
    return {
        "cross-entropy": Inner(threat, _climb_cross_entropy),
        "cross-entropy from the input": Inner(threat, _climb_cross_entropy, _beside_the_input),
        "divergence": Inner(threat, _climb_divergence, _beside_the_input),
        "early-stopped": Inner(threat, partial(pgd.early_stopped, patience=settings.fat_tau)),
    }[kind]


def one_step(
    attack_model: AttackModel, threat: Threat, x: Tensor, start: Tensor, y: Tensor, spares_misclassified: bool = False
) -> Tensor:
    """N-FGSM (de Jorge et al. 2022) in any norm: noise, then a step of the whole radius, and no return to the ball."""

    def search(x: Tensor, start: Tensor, y: Tensor) -> Tensors:
        noisy = (x + start).clamp_(0, 1)
        logits, gradient = attack_model.gradient(noisy, lambda logits: output_gradients.cross_entropy(logits, y))
        if threat.geometry.sparse:  # only the projection knows which values have room to move
            moved = threat.project(noisy.add(threat.stride(gradient, x), alpha=2 * threat.eps), x)
        else:
            moved = noisy.add(threat.direction(gradient), alpha=threat.eps).clamp_(0, 1)
        return (
            moved.where(per_example(logits.argmax(1) == likeliest(y), x), noisy) if spares_misclassified else moved,
        )

    return attack_model.in_batches(search, x, start, y)[0]


def _climb_cross_entropy(attack_model: AttackModel, threat: Threat, x: Tensor, start: Tensor, y: Tensor) -> Tensor:
    return pgd.last_iterate(attack_model, threat, x, start, output_gradients.cross_entropy, y)


def _climb_divergence(attack_model: AttackModel, threat: Threat, x: Tensor, start: Tensor, y: Tensor) -> Tensor:
    (clean,) = attack_model.in_batches(lambda part: (attack_model.logits(part).softmax(1),), x)
    return pgd.last_iterate(attack_model, threat, x, start, output_gradients.divergence, clean)


def _beside_the_input(threat: Threat, x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(x).normal_(std=0.001, generator=generator)


def _wide_noise(threat: Threat, x: Tensor, generator: torch.Generator) -> Tensor:
    return threat.start(x, generator).mul_(_QUICK_NOISE)
