"""`bench.attack`: adversarial examples as a tensor, for a caller's own loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench.attacks import expectation, output_gradients, pgd
from bench.attacks.attack_model import AttackModel
from bench.attacks.modes import seeded
from bench.attacks.verifier import Verifier
from bench.data.split import ArraySplit, Dataset
from bench.errors import AttackError, UsageError
from bench.evaluation.acquaintance import Acquaintance, acquaintance_with
from bench.evaluation.attacks import Attack, AutoAttack, Batch, Deep, Fast
from bench.evaluation.chosen_threat import chosen_threat
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, borrowed
from bench.evaluation.target import Target
from bench.hardware.devices import derived_seed, own_random_state
from bench.keywords import Name, Number, Switch, Whole
from bench.models.programs import as_module
from bench.models.python_state import python_state
from bench.progress import SILENT
from bench.records.result import DataInfo, ModelInfo
from bench.settings import parse_settings
from bench.threats import Threat
from bench.threats.masks import fingerprints
from bench.threats.tensors import per_example
from bench.wording import dimensions, guess_or_choices

_ATTACKS = ("fast", "pgd", "autoattack", "deep")
# Below this, the attacks other than PGD search the model itself, since they make their quick copies in each call.
_EXAMPLES_THAT_REPAY_COPIES = 512


class AttackKeywords(TypedDict, total=False):
    norm: Name
    eps: Number
    shift: Number
    mask: Any  # It is a file, or else the array itself.
    range: str | tuple[float, float] | None
    step: Number
    steps: Whole
    deep_budget: Whole
    seed: Whole
    batch_size: Whole
    plain: Switch


def attack(
    model: nn.Module | torch.export.ExportedProgram,
    x: Tensor,
    y: Tensor,
    *,
    attack: str = "fast",
    breaks_only: bool = True,
    **flags: Unpack[AttackKeywords],
) -> Tensor:
    """Return for each example of `x` a verified break, or the clean input where none was found.

    `attack` is "fast", "pgd", "autoattack" or "deep". The other keywords are flags of `bench eval`, such as `norm` and
    `eps`. It runs where the model is, in eval mode, and leaves the model and the random state as found.

    To train on PGD's points, pass `breaks_only=False`: every example then gets its last iterate, unverified.
    """
    settings = _settings(attack, breaks_only, dict(flags))
    module = as_module(model.module if isinstance(model, DistributedDataParallel) else model)
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    with torch.inference_mode(False):
        given, y = _tensors(x, y, next(chain(module.parameters(), module.buffers()), None))
        if not len(given):
            return given.clone()
        x = given.float()
        threat = _threat(settings, x, y)
        # Each batch gets random starts of its own, though the caller's random state is not used.
        seed = derived_seed(settings.seed, int(fingerprints(x[:1])))
        with _lent(module, x.device, seed, keeps_autocast=attack == "pgd") as network:
            known = acquaintance_with(module, network, x)
            _check_labels(y, known.outputs)
            batch, rows = Batch(x, y, torch.arange(len(x)), seed), settings.batch_size or known.rows
            if attack != "pgd":
                target = _target(network, known, threat, batch, rows, settings.plain)
                points = _in_stages(target, attack, settings, batch)
            else:
                attack_model = known.for_pgd(network, x, min(rows, len(x)), settings.plain)
                if breaks_only:
                    points = _pgd(attack_model, Verifier(network, rows), known.random, threat, batch)
                else:
                    start = threat.start(x, batch.generator())
                    points = pgd.last_iterate(attack_model, threat, x, start, output_gradients.cross_entropy, y)
            known.state = python_state(module)
        if given.dtype == torch.float64:
            return points.double().where(points != x, given)
        return torch.empty_like(x).copy_(points)  # A search may have changed the layout in memory.


def _settings(attack: str, breaks_only: bool, flags: dict[str, Any]) -> EvalSettings:
    if attack not in _ATTACKS:
        raise UsageError(f"There is no attack {attack!r}. {guess_or_choices(str(attack), _ATTACKS)}")
    if unknown := [key for key in flags if key not in AttackKeywords.__annotations__]:
        choices = guess_or_choices(unknown[0], list(AttackKeywords.__annotations__))
        raise UsageError(f"bench.attack has no keyword {unknown[0]!r}. {choices}")
    given = [key for key, value in flags.items() if value is not None]
    if not breaks_only:
        given.append("breaks_only")
    for key, its_attack in {"step": "pgd", "steps": "pgd", "breaks_only": "pgd", "deep_budget": "deep"}.items():
        if key in given and attack != its_attack:
            raise UsageError(f'`{key}` is only for attack="{its_attack}".')
    return parse_settings(EvalSettings, flags)


def _tensors(x: Any, y: Any, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the inputs and labels on the model's device, apart from any graph of the caller's."""
    x = torch.as_tensor(x, device=None if weight is None else weight.device).detach()
    y = torch.as_tensor(y, device=x.device)
    if not x.is_floating_point():
        raise UsageError(f"The inputs are {x.dtype}. Give floats, such as x / 255 for pixels.")
    if x.ndim < 2 or y.shape != x.shape[:1]:
        shapes = f"x is {dimensions(x.shape) or 'one number'} and y is {dimensions(y.shape) or 'one number'}"
        raise UsageError(f"Give a batch of inputs and one label for each: {shapes}.")
    if y.is_floating_point():
        raise UsageError(f"The labels are {y.dtype}. Give each as its class's number, such as y.long().")
    # A tensor that was made in inference mode cannot enter a graph.
    return x.clone() if x.is_inference() else x, y.to(torch.int64, copy=True)


def _check_labels(y: Tensor, classes: int) -> None:
    lowest, highest = map(int, y.aminmax())
    if lowest < 0 or highest >= classes:
        raise UsageError(f"The labels run from {lowest} to {highest}, but the model has classes 0 to {classes - 1}.")


def _threat(settings: EvalSettings, x: Tensor, y: Tensor) -> Threat:
    dataset = Dataset("x", 0, None, ArraySplit(x, y), "none", value_range=settings.value_range)
    threat = chosen_threat(settings, {"norm": None}, dataset, torch.arange(len(x)), x.device, SILENT)
    limits, (lowest, highest) = threat.limits, map(float, x.aminmax())
    if not limits.low <= lowest <= highest <= limits.high:
        raise UsageError(
            f"The inputs run from {lowest:.7g} to {highest:.7g}, outside {limits.range_label}. Normalise them inside "
            "the model, or say their range with range=(low, high)."
        )
    return replace(threat, steps=settings.steps or threat.steps)


@contextmanager
def _lent(model: nn.Module, device: torch.device, seed: int, keeps_autocast: bool) -> Iterator[nn.Module]:
    """Lend the model frozen and in eval mode, with random generators of our own.

    PGD only follows gradients, so the caller's autocast may speed it up. It would blur the margins of the others.
    """
    kind = device.type
    with (
        # Seeding reaches every GPU's generator, even for a model on the CPU.
        own_random_state(torch.device("cuda") if torch.cuda.is_initialized() else device),
        seeded(seed),
        torch.enable_grad(),
        torch.autocast(kind, enabled=keeps_autocast and torch.is_autocast_enabled(kind)),
        borrowed(model, device) as network,
    ):
        yield network.requires_grad_(False)


def _pgd(attack_model: AttackModel, verifier: Verifier, random: bool, threat: Threat, batch: Batch) -> Tensor:
    x, y, generator = batch.x, batch.y, batch.generator()
    if random:
        points = expectation.averaged_pgd(attack_model, threat, x, y, generator)
    else:
        points = pgd.until_broken(attack_model, verifier, threat, x, y, generator)
    return points.where(per_example(_are_breaks(verifier, random, threat, points, x, y), x), x)


def _target(network: nn.Module, known: Acquaintance, threat: Threat, batch: Batch, rows: int, plain: bool) -> Target:
    # Nothing is stored, so neither the model nor the data needs a description.
    about_model, about_data = ModelInfo("", "", "", 0, ""), DataInfo("", known.outputs, "")
    subject = Subject(network, about_model, ArraySplit(batch.x, batch.y), about_data, known.outputs, threat)
    target = Target(subject, batch_size=rows, plain=plain or len(batch.x) < _EXAMPLES_THAT_REPAY_COPIES)
    target.random = known.random
    target.surrogates = known.surrogates(target)
    return target


def _in_stages(target: Target, name: str, settings: EvalSettings, batch: Batch) -> Tensor:
    """Give each stage of the attack the examples that are still classified correctly."""
    threat, verifier, x, y = target.threat, target.verifier, batch.x, batch.y
    points = x.clone()
    standing = ~_are_wrong(verifier, target.random, x, y)
    for stage in _stages(target, name, settings):
        if not threat.eps or not standing.any():
            break
        for part in standing.nonzero()[:, 0].split(stage.batch(target)):
            attempt = stage.run(target, Batch(x[part], y[part], part.cpu(), derived_seed(batch.seed, int(part[0]))))
            if failure := attempt.details.get("failure"):
                raise AttackError(f"AutoAttack cannot run on this model: {failure}.")
            broken = _are_breaks(verifier, target.random, threat, attempt.points, x[part], y[part])
            points[part[broken]] = attempt.points[broken]
            standing[part[broken]] = False
    return points


def _stages(target: Target, name: str, settings: EvalSettings) -> list[Attack]:
    if name != "autoattack":
        return [Fast(), Deep(settings.deep_budget)] if name == "deep" else [Fast()]
    if not target.threat.peer_name:
        raise UsageError(f'AutoAttack\'s authors define no version for {target.threat.label}. Use attack="fast".')
    return AutoAttack(settings.seed).stages(target)


def _are_wrong(verifier: Verifier, random: bool, x: Tensor, y: Tensor) -> Tensor:
    """A random model counts as wrong where most of its draws are."""
    return verifier.chances(x, y).mean(1) < 0.5 if random else verifier.logits(x).argmax(1) != y


def _are_breaks(verifier: Verifier, random: bool, threat: Threat, points: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if not random:
        return verifier.breaks(threat, points, x, y)
    return _are_wrong(verifier, random, points, y) & threat.contains(points, x)
