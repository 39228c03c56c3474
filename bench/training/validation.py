"""Accuracy on the held-out training images. It chooses the best epoch, and shows when training has collapsed.

In a collapse (catastrophic overfitting) a network learns to defeat training's attack, and no other.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from bench.attacks import output_gradients
from bench.attacks.fast import short_search
from bench.attacks.pgd import worst_iterate
from bench.attacks.verifier import Verifier
from bench.data.split import Split
from bench.errors import AttackError, Diverged
from bench.hardware.devices import generator_for
from bench.plugins.naming import is_own
from bench.records.balance import mean_over_classes
from bench.threats import Threat
from bench.training.inner import inner_attack, one_step
from bench.training.settings import TrainSettings
from bench.training.step import Stepper

_STEPS = 10
_FEW_STEPS = 3
_ATTACK_BATCHES_AT_ONCE = 8
_FEWEST_CLOSE_CALLS, _SHARE_OF_CLOSE_CALLS, _SPOT_CHECK_EVERY = 32, 0.2, 10
_SAMPLE_OF_THE_QUICK_ATTACK, _TELLING_LEAD = 64, 0.03
# A sound network does a few points better against one step than against ten. A collapsed one does tens better.
_GAP_IN_POINTS, _GAP_IN_EXAMPLES, _SHARE_KEPT = 15, 5, 0.5


def validate(stepper: Stepper, examples: Split, seed: int, with_one_step: bool = False) -> dict[str, float]:
    """Measure clean and PGD-10 accuracy in percent, in the same way and from the same seed in every epoch.

    The model is in eval mode. The step is the usual one for the radius, whatever training's is, so that all runs are
    held to one protocol. Under several threats, an example has to survive each. Where PGD is known to be weak, it has
    to survive a short search too. Each figure is a mean over classes; without --balanced, all examples count as one.
    """
    stepper.refresh()
    outcomes: defaultdict[str, list[Tensor]] = defaultdict(list)
    batches = torch.arange(len(examples)).split(_ATTACK_BATCHES_AT_ONCE * stepper.attack_model.rows)
    try:
        for number, indices in enumerate(batches):
            x = examples.inputs(indices)
            batch = _Batch(stepper, x, examples.labels[indices].to(x.device))
            found = batch.survivors(generator_for(x.device, seed, number, "validation"))
            if with_one_step:
                found |= batch.one_step_survivors(generator_for(x.device, seed, number, "one step"))
            for name, survives in found.items():
                outcomes[name].append(survives)
    except AttackError:
        raise Diverged(
            f"The model's outputs stopped being finite after step {stepper.updates_made}. "
            "The checkpoints of earlier epochs are untouched. Try a lower --lr, in a new --out."
        ) from None
    classes = examples.labels if stepper.settings.balanced else torch.zeros_like(examples.labels)
    accuracy = {
        name: mean_over_classes(classes[torch.cat(parts).cpu()].tolist(), classes.tolist())
        for name, parts in outcomes.items()
    }
    figures = {"val_clean": accuracy["clean"]}
    if any(threat.eps for threat in stepper.threats):
        figures["val_robust"] = accuracy["robust"]
    if with_one_step:
        figures["val_one_step"] = max(accuracy["fgsm"], accuracy["quick"])
        if stepper.settings.pgd_is_weak():
            figures["val_pgd"] = accuracy["pgd"]
    return figures


class _Batch:
    """Some validation examples and the attacks on them. Each attack says for every example whether it survives."""

    def __init__(self, stepper: Stepper, x: Tensor, y: Tensor) -> None:
        self.stepper, self.x, self.y = stepper, x, y
        self.attack_model = stepper.attack_model
        self.verifier = Verifier(stepper.model, self.attack_model.rows)
        self.threats = [threat.in_steps(_STEPS) for threat in stepper.threats if threat.eps]
        self._fgsm_margins: dict[Threat, Tensor] = {}

    def survivors(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Say which examples are correct with no attack, after PGD, and after any further search."""
        clean = self.verifier.logits(self.x).argmax(1) == self.y
        after_pgd = clean.clone()
        for threat in self.threats:
            if len(rows := after_pgd.nonzero()[:, 0]):
                after_pgd[rows] = ~self._falls_to_pgd(threat, rows, generator)
        robust = after_pgd.clone()
        for threat in self.threats:
            if threat.pgd_is_weak and len(rows := robust.nonzero()[:, 0]):
                x, y = self.x[rows], self.y[rows]
                robust[rows] = ~short_search(self.attack_model, self.verifier, threat, x, y, generator)
        return {"clean": clean, "pgd": after_pgd, "robust": robust}

    def _falls_to_pgd(self, threat: Threat, rows: Tensor, generator: torch.Generator) -> Tensor:
        def attack(chosen: Tensor) -> Tensor:
            x, y = self.x[rows[chosen]], self.y[rows[chosen]]
            return self.verifier.breaks(threat, worst_iterate(self.attack_model, threat, x, y, generator), x, y)

        if threat.pgd_is_weak or threat.has_search or len(rows) <= 2 * _FEWEST_CLOSE_CALLS:
            return attack(torch.arange(len(rows), device=rows.device))
        return attack_close_calls(self._margins_after_fgsm(threat)[rows], attack)

    def one_step_survivors(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Say which examples survive FGSM, and the quick attack if it is in use. A collapse may show in either.

        Only the higher accuracy is read, and that is FGSM's unless the network has learnt the quick attack's noise.
        So the quick attack is tried on a sample first.
        """
        fgsm = torch.stack([self._margins_after_fgsm(threat) < 0 for threat in self.threats]).all(0)
        if self.stepper.settings.inner != "quick":
            return {"fgsm": fgsm, "quick": fgsm}
        sample = slice(None, None, max(1, len(self.y) // _SAMPLE_OF_THE_QUICK_ATTACK))
        quick = self._quick_survivors(sample, generator)
        if len(quick) < len(fgsm):
            lead = quick.float().mean() - fgsm[sample].float().mean()
            quick = self._quick_survivors(slice(None), generator) if lead > _TELLING_LEAD else fgsm
        return {"fgsm": fgsm, "quick": quick}

    def _quick_survivors(self, rows: slice, generator: torch.Generator) -> Tensor:
        x, y = self.x[rows], self.y[rows]
        survived = []
        for threat in self.stepper.threats:
            if (inner := self.stepper.inner(threat)) and inner.threat.steps == 1:
                start = inner.start(inner.threat, x, generator)
                survived.append(self._margins(inner.search(self.attack_model, inner.threat, x, start, y), y) < 0)
        return torch.stack(survived).all(0) if survived else torch.zeros_like(y, dtype=torch.bool)

    def _margins_after_fgsm(self, threat: Threat) -> Tensor:
        if threat not in self._fgsm_margins:
            points = one_step(self.attack_model, threat, self.x, torch.zeros_like(self.x), self.y)
            self._fgsm_margins[threat] = self._margins(points, self.y)
        return self._fgsm_margins[threat]

    def _margins(self, points: Tensor, y: Tensor) -> Tensor:
        """Return how far the likeliest wrong class leads the label. It is negative for a correct answer."""
        (logits,) = self.attack_model.in_batches(lambda part: (self.attack_model.logits(part),), points)
        return output_gradients.margin(logits, y)


def attack_close_calls(margins: Tensor, attack: Callable[[Tensor], Tensor]) -> Tensor:
    """Say which examples fall to `attack`, which is given row numbers, without running it on all of them.

    One step has left these `margins`, and their signs foretell most outcomes. The attack runs on the closest calls,
    and on an even sample of the others. Wherever it overturns a forecast, it also runs on all calls up to twice as far
    down the order. So a network whose gradients mislead is attacked in full.
    """
    closest_first = margins.abs().argsort(stable=True)
    forecast = (margins > 0)[closest_first]
    falls, place = forecast.clone(), torch.arange(len(margins), device=margins.device)
    attacked = torch.zeros_like(forecast)
    due = (place < max(_FEWEST_CLOSE_CALLS, _SHARE_OF_CLOSE_CALLS * len(place))) | (place % _SPOT_CHECK_EVERY == 0)
    while due.any():
        falls[due] = attack(closest_first[due])
        attacked |= due
        furthest_surprise = (place * (falls != forecast)).max()
        due = (place <= 2 * furthest_surprise) & ~attacked
    return falls[closest_first.argsort()]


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
