"""Which attacks and measurements the settings ask for. This is the last step that reads them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.attacks.torchattacks import named_attack
from bench.errors import ModelError, UsageError
from bench.evaluation.added import FromTorchattacks, OwnAttack, Transfer
from bench.evaluation.attacks import Attack, AutoAttack, Deep, Fast, Pgd, Targeted
from bench.evaluation.corruptions import CorruptedSet, read_corruptions
from bench.evaluation.curve import curve_attack
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import RANDOM, Subject, class_named, open_source
from bench.evaluation.target import Target
from bench.opening.model import open_on_data
from bench.plugins.naming import Plugin
from bench.progress import Progress
from bench.records.identity import defining
from bench.settings import TRANSFER
from bench.suites import SUITES, attack_of
from bench.wording import did_you_mean, duration

_MOST_PASSES_OF_A_CHEAP_ATTACK = 1000
_PICTURED, _FEWEST_WORTH_ATTACKING = 8, 10
_SECONDS_WORTH_A_FORECAST = 120


@dataclass(frozen=True)
class AttackPlan:
    target: Target
    seed: int
    attacks: list[Attack]  # in the order in which they run
    curve: str | None = None  # the key of the attack that draws it
    corruptions: CorruptedSet | None = None
    keeps_breaks: bool = False  # all of them, and not only a few to picture
    pictured: int = _PICTURED
    targeted: Targeted | None = None
    target_name: str = ""  # as the user gave it
    smallest: bool = False


def forecast(plan: AttackPlan, correct: Tensor, pass_seconds: float) -> str | None:
    """For a long evaluation, given which examples are classified correctly and what one pass of one example takes."""
    costs = {
        own.key: own.passes() * int(correct[: own.examples(plan.target)].sum()) * pass_seconds for own in plan.attacks
    }
    if (total := sum(costs.values())) < _SECONDS_WORTH_A_FORECAST:
        return None
    quicker = {"--suite fast": sum(costs.get(key, 0) for key in SUITES["fast"])} if "fast" in costs else {}
    if authors := next((own for own in plan.attacks if isinstance(own, AutoAttack)), None):
        part = max(_FEWEST_WORTH_ATTACKING, (examples := authors.examples(plan.target)) // 10)
        quicker[f"--autoattack-n {part}"] = total - costs[authors.key] * (1 - part / examples)
    fewer = max(_FEWEST_WORTH_ATTACKING, len(correct) // 10)
    quicker[f"--n {fewer}"] = total * fewer / len(correct)
    shares = ", ".join(f"{attack_of(key).name} {duration(seconds)}" for key, seconds in costs.items() if seconds)
    choices = ", ".join(f"{flags} ({duration(seconds)})" for flags, seconds in quicker.items() if seconds < total / 2)
    return (
        f"If every example survives, this takes about {duration(total)}: {shares}. Those that fall cost far less."
        + f" Quicker: {choices}." * bool(choices)
    )


def check_files(settings: EvalSettings) -> None:
    """Refuse a mistake before any model is loaded."""
    added_attacks(settings)
    if settings.corruptions:
        read_corruptions(settings.corruptions, 1)


def plan_attacks(subject: Subject, settings: EvalSettings, progress: Progress) -> AttackPlan:
    """Refuses whatever cannot be done on this model, before anything runs."""
    target = Target(subject, progress, batch_size=settings.batch_size, plain=settings.plain, capture=settings.capture)
    curve = curve_attack(settings.suite) if settings.curve and subject.threat.eps else None
    attacks = _attacks(subject, settings, {*SUITES[settings.suite], *filter(None, [curve])})
    targeted = Targeted(_goals(subject, settings.target, settings.seed)) if settings.target else None
    for attack in filter(None, [*attacks, targeted]):
        attack.check(target)
        target.expect(attack.dtype(target), attack.passes() * attack.examples(target))
    corruptions = CorruptedSet(settings.corruptions, settings.n, subject, progress) if settings.corruptions else None
    return AttackPlan(
        target,
        settings.seed,
        attacks,
        curve,
        corruptions,
        bool(settings.save_adversarial),
        settings.examples or _PICTURED,
        targeted,
        settings.target or "",
        settings.smallest,
    )


def plan_pgd20(subject: Subject, settings: EvalSettings, progress: Progress) -> AttackPlan:
    """With every setting that only chooses what is done at its default."""
    return plan_attacks(
        subject, EvalSettings(**defining(settings, with_scope=False), suite="pgd", capture=settings.capture), progress
    )


def plan_trial(subject: Subject, settings: EvalSettings, progress: Progress) -> AttackPlan:
    """Plan only the strongest of our attacks in the suite. The deep search needs the fast attack before it."""
    target = Target(subject, progress, batch_size=settings.batch_size, plain=settings.plain, capture=settings.capture)
    stronger = [attack for attack in (Fast(), Deep(settings.deep_budget)) if attack.key in SUITES[settings.suite]]
    attacks: list[Attack] = [*stronger] or [Pgd(subject.threat)]
    if not subject.threat.eps:
        attacks = []
    for attack in attacks:
        target.expect(attack.dtype(target), attack.passes() * attack.examples(target))
    return AttackPlan(target, settings.seed, attacks, pictured=0)


def _attacks(subject: Subject, settings: EvalSettings, keys: set[str]) -> list[Attack]:
    """The user's come before the dear ones, so that a mistake shows early."""
    added, threat = added_attacks(settings), subject.threat
    if not threat.eps:
        return []
    authors = AutoAttack(settings.seed, settings.autoattack_n, settings.autoattack_tuned)
    ours = [attack for attack in (Fast(), Deep(settings.deep_budget), authors) if attack.key in keys]
    longer = [Pgd(replace(threat, steps=settings.steps))] if settings.steps not in (None, 20) else []
    cheap = [attack for attack in ours if attack.passes() < _MOST_PASSES_OF_A_CHEAP_ATTACK]
    return [Pgd(threat), *longer, *cheap, *added, *ours[len(cheap) :]]


def _goals(subject: Subject, target: str, seed: int) -> Tensor:
    """The class at which each example's targeted attack aims."""
    labels, names = subject.examples.labels, subject.class_names
    if subject.examples.targets is not None:
        return subject.examples.targets
    if (label := class_named(target, names)) is not None:
        return torch.full_like(labels, label)
    if target.strip().lower() == RANDOM:
        return Targeted.random_goals(labels, subject.outputs, seed)
    raise UsageError(
        f"--target takes a class's number or name, {RANDOM}, or a column of --labels, and {target!r} is none of them."
        + did_you_mean(target, [RANDOM, *(names or [])])
    )


def added_attacks(settings: EvalSettings) -> list[Attack]:
    """Each once, and each under a key of its own: two lambdas, or two folders' files, can have one label."""
    attacks: dict[tuple[str, str | None], Attack] = {}
    for spec in settings.attack:
        attack: Attack
        if isinstance(spec, Plugin):
            attack = OwnAttack(spec)
        elif spec.startswith(TRANSFER):
            attack = Transfer(spec, partial(_other_model, settings))
        else:
            attack = FromTorchattacks(named_attack(spec))
        if (identity := (attack.key, attack.code)) not in attacks:
            if namesakes := sum(key == attack.key for key, _ in attacks):
                attack.key += f" #{namesakes + 1}"
            attacks[identity] = attack
    return list(attacks.values())


def _other_model(settings: EvalSettings, file: Path, target: Target) -> nn.Module:
    """A file that does not say how to open it is read with the command's own --arch and --normalize."""
    dataset = target.subject.dataset
    assert dataset is not None
    with suppress(ModelError):
        if (source := open_source(str(file), replace(settings, arch=None, key=None))).normalization:
            return open_on_data(source, dataset, target.device, rows=target.rows).model()
    source = open_source(str(file), settings)
    return open_on_data(
        source, dataset, target.device, rows=target.rows, layout=settings.layout, normalize=settings.normalize
    ).model()
