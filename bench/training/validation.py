"""Accuracy on the held-out training images. It chooses the best epoch, and shows when training has collapsed.

In a collapse (catastrophic overfitting) a network learns to defeat training's attack, and no other.
"""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from bench.attacks.attack_model import AttackModel
from bench.attacks.fast import short_search
from bench.attacks.pgd import worst_iterate
from bench.attacks.verifier import Verifier
from bench.data.split import Split
from bench.errors import AttackError, Diverged
from bench.hardware.devices import generator_for
from bench.plugins.naming import is_own
from bench.threats import Threat, make_threat
from bench.training.inner import inner_attack, one_step
from bench.training.settings import TrainSettings
from bench.training.step import Stepper

_STEPS = 10
_FEW_STEPS = 3
_ATTACK_BATCHES_AT_ONCE = 8
# A sound network does a few points better against one step than against ten. A collapsed one does tens better.
_GAP_IN_POINTS, _GAP_IN_EXAMPLES, _SHARE_KEPT = 15, 5, 0.5


def validate(stepper: Stepper, examples: Split, seed: int, with_one_step: bool = False) -> dict[str, float]:
    """Measure clean and PGD-10 accuracy in percent, from the same random starts in every epoch.

    The model is in eval mode. The step is the usual one for the radius, whatever training's is, so that all runs are
    held to one protocol. Under several threats, an example has to survive each. Where PGD is known to be weak, it has
    to survive a short search too.
    """
    stepper.refresh()
    attack_model = stepper.attack_model
    threats = [make_threat(threat.norm, threat.eps, steps=_STEPS) for threat in stepper.threats if threat.eps]
    verifier = Verifier(stepper.model, attack_model.rows)
    kept: Counter[str] = Counter()
    batches = torch.arange(len(examples)).split(_ATTACK_BATCHES_AT_ONCE * attack_model.rows)
    try:
        for batch, indices in enumerate(batches):
            x = examples.inputs(indices)
            y = examples.labels[indices].to(x.device)
            if with_one_step:
                kept.update(_one_step_survivors(stepper, x, y, generator_for(x.device, seed, batch, "one step")))
            generator = generator_for(x.device, seed, batch, "validation")
            kept.update(_survivors(attack_model, verifier, threats, x, y, generator))
    except AttackError:
        raise Diverged(
            f"The model's outputs stopped being finite after step {stepper.updates_made}. "
            "The checkpoints of earlier epochs are untouched. Try a lower --lr, in a new --out."
        ) from None
    counts = {"val_clean": kept["clean"]}
    if threats:
        counts["val_robust"] = kept["robust"]
    if with_one_step:
        counts["val_one_step"] = max(kept["fgsm"], kept["quick"])
        if stepper.settings.pgd_is_weak():
            counts["val_pgd"] = kept["pgd"]
    return {name: 100 * count / len(examples) for name, count in counts.items()}


def _survivors(
    attack_model: AttackModel,
    verifier: Verifier,
    threats: list[Threat],
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
) -> dict[str, int]:
    """Count the examples that are still correct with no attack, after PGD, and after any further search."""
    alive = verifier.logits(x).argmax(1) == y
    x, y = x[alive], y[alive]
    counts = {"clean": len(y)}
    for threat in threats:
        if len(y):
            alive = ~verifier.breaks(threat, worst_iterate(attack_model, threat, x, y, generator), x, y)
            x, y = x[alive], y[alive]
    counts["pgd"] = len(y)
    for threat in threats:
        if len(y) and threat.pgd_is_weak:
            alive = ~short_search(attack_model, verifier, threat, x, y, generator)
            x, y = x[alive], y[alive]
    return counts | {"robust": len(y)}


def _one_step_survivors(stepper: Stepper, x: Tensor, y: Tensor, generator: torch.Generator) -> dict[str, int]:
    """Count the survivors of FGSM, and of the quick attack if it is in use. A collapse may show in either."""
    attack_model = stepper.attack_model
    alive: dict[str, Tensor] = {}
    for threat in stepper.threats:
        attacked = {"fgsm": one_step(attack_model, threat, x, torch.zeros_like(x), y)}
        inner = stepper.inner(threat)
        if inner and stepper.settings.inner == "quick" and inner.threat.steps == 1:
            start = inner.start(inner.threat, x, generator)
            attacked["quick"] = inner.search(attack_model, inner.threat, x, start, y)
        for name, points in attacked.items():
            (logits,) = attack_model.in_batches(lambda part: (attack_model.logits(part),), points)
            correct = logits.argmax(1) == y
            alive[name] = correct & alive.get(name, correct)
    return {name: int(survives.sum()) for name, survives in alive.items()}


def may_collapse(settings: TrainSettings) -> bool:
    attack = inner_attack(settings)
    if attack is None:
        return False
    return settings.pgd_is_weak() or is_own(settings.inner) or attack.threat.steps <= _FEW_STEPS


def collapse_in(entry: Mapping[str, float], examples: int) -> str | None:
    """Return a sentence if the weights that are being trained have collapsed in that epoch."""
    few, many = ("few steps", "a search") if "val_pgd" in entry else ("one step", "PGD-10")
    weak = max(entry.get("val_one_step", 0), entry.get("val_pgd", 0))
    robust = entry.get("live_val_robust", entry.get("val_robust", 0))
    telling_gap = max(_GAP_IN_POINTS, 100 * _GAP_IN_EXAMPLES / examples)
    if weak - robust < telling_gap or robust > _SHARE_KEPT * weak:
        return None
    return (
        f"Training collapsed in epoch {entry['epoch']}: validation accuracy was {weak:.1f}% against {few}, "
        f"but {robust:.1f}% against {many}."
    )


def more_steps(settings: TrainSettings, steps: int) -> int | None:
    """Return the steps that a quick run takes after a collapse: first a few, then all of `--steps`, then None."""
    if settings.inner != "quick":
        return None
    for more in (min(_FEW_STEPS, settings.steps), settings.steps):
        if more > steps:
            return more
    return None
