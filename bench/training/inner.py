"""Training's built-in attacks: each method's PGD, and the quick one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bench.attacks import output_gradients, pgd
from bench.attacks.attack_model import AttackModel, Tensors
from bench.methods import FAT_TAU, method_named
from bench.threats import Threat
from bench.threats.tensors import per_example
from bench.training.settings import TrainSettings

_QUICK_NOISE = 2.0  # times the usual random start, as in N-FGSM
_REACH_OF_FEW_STEPS = 1.5  # in radii, all steps together


def _random_start(threat: Threat, x: Tensor, generator: torch.Generator) -> Tensor:
    return threat.start(x, generator)


@dataclass(frozen=True)
class Inner:
    """An attack. Its start is drawn apart, for the whole batch, so that processes and graphs change nothing."""

    threat: Threat
    search: Callable[[AttackModel, Threat, Tensor, Tensor, Tensor], Tensor]  # It is given x, the start and y.
    start: Callable[[Threat, Tensor, torch.Generator], Tensor] = _random_start
    passes_before_steps: int = 0

    @property
    def passes(self) -> int:
        """Each example takes this many passes, since no step is skipped."""
        return self.passes_before_steps + self.threat.passes


def likeliest(y: Tensor) -> Tensor:
    """Return class numbers, also where `y` holds rows of probabilities."""
    return y if y.ndim == 1 else y.argmax(1)


def inner_attack(settings: TrainSettings, steps: int | None = None, threat: Threat | None = None) -> Inner | None:
    """Return the run's attack on `threat`, by default its first, or None if nothing is attacked.

    `steps` is for a quick run that has collapsed, and now needs more than one.
    """
    kind, threat = method_named(settings.method).attack, threat or settings.threats()[0]
    if not threat.eps or kind is None:
        return None
    patience = settings.value_of(FAT_TAU)
    if settings.inner == "quick" and steps in (None, 1) and not threat.has_search:
        search = partial(one_step, spares_misclassified=patience == 0)
        return Inner(replace(threat, step=threat.radius, steps=1), search, _wide_noise)
    if steps and steps < threat.steps:
        threat = replace(threat, step=max(threat.step, _REACH_OF_FEW_STEPS * threat.radius / steps), steps=steps)
    return {
        "cross-entropy": Inner(threat, _climb_cross_entropy),
        "cross-entropy from the input": Inner(threat, _climb_cross_entropy, _beside_the_input),
        "divergence": Inner(threat, _climb_divergence, _beside_the_input, passes_before_steps=1),
        "early-stopped": Inner(threat, partial(pgd.early_stopped, patience=patience)),
    }[kind]


def one_step(
    attack_model: AttackModel, threat: Threat, x: Tensor, start: Tensor, y: Tensor, spares_misclassified: bool = False
) -> Tensor:
    """Add the noise `start`, and take a single step. This is N-FGSM (de Jorge et al. 2022), under any threat."""

    def search(x: Tensor, start: Tensor, y: Tensor) -> Tensors:
        noisy = threat.clip(x + start)
        logits, gradient = attack_model.gradient(noisy, lambda logits: output_gradients.cross_entropy(logits, y))
        moved = threat.single_step(noisy, gradient, x)
        if spares_misclassified:
            is_correct = logits.argmax(1) == likeliest(y)
            moved = moved.where(per_example(is_correct, x), noisy)
        return (moved,)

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
