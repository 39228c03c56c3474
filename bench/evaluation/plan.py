"""Which attacks and figures the settings ask for. Whatever cannot be done is refused here, before anything runs."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import nn

from bench.attacks.torchattacks import named_attack
from bench.errors import ModelError
from bench.evaluation.added import FromTorchattacks, OwnAttack, Transfer
from bench.evaluation.attacks import Attack, AutoAttack, Deep, Fast, Pgd
from bench.evaluation.figures import asked_figures
from bench.evaluation.figures.figure import Figure
from bench.evaluation.figures.kept_epochs import KeptEpochs
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, open_source
from bench.evaluation.target import Target
from bench.opening.model import open_on_data
from bench.plugins.naming import Plugin
from bench.progress import Progress
from bench.settings import TRANSFER
from bench.suites import SUITES, VERDICT_SUITE

_BREAKS_PICTURED, _BREAKS_OF_A_TABLE = 8, 500  # A table's breaks are shown together, column by column.


@dataclass(frozen=True)
class AttackPlan:
    target: Target
    settings: EvalSettings
    attacks: list[Attack]  # They run in this order.
    figures: list[Figure] = field(default_factory=list)
    pictured: int = 0  # How many breaks are kept for a picture.
    keeps_every_break: bool = False
    notes: dict[str, list[str]] = field(default_factory=dict)  # By attack, why one of the suite is left out.

    @property
    def is_for_a_verdict(self) -> bool:
        """Say whether it leaves out what no comparison reads: a run's other epochs, and the sheet of breaks."""
        return self.settings.suite == VERDICT_SUITE


def check_files(settings: EvalSettings) -> None:
    """Refuse a mistake before any model is loaded."""
    _added_attacks(settings)
    for figure in asked_figures(settings):
        figure.check_files()


def plan_evaluation(subject: Subject, settings: EvalSettings, progress: Progress) -> AttackPlan:
    threat, suite, notes = subject.threat, SUITES[settings.suite], {}
    attacks: list[Attack] = [Pgd(threat)] if "pgd20" in suite else []
    if settings.steps and not (attacks and settings.steps == threat.steps):
        attacks.append(Pgd(replace(threat, steps=settings.steps)))
    if Fast.key in suite:
        attacks.append(Fast())
    attacks += _added_attacks(settings)  # They come before the dear attacks, so that a mistake shows early.
    if Deep.key in suite:
        attacks.append(Deep(settings.deep_budget))
    if AutoAttack.key in suite and threat.peer_name:
        attacks.append(AutoAttack(settings.seed, settings.autoattack_n, settings.autoattack_tuned))
    elif AutoAttack.key in suite and threat.eps:
        notes[AutoAttack.key] = [f"It has no figure, since its authors define no version for {threat.label}."]

    plan = _plan(subject, settings, progress, attacks)
    figures = asked_figures(settings)
    if plan.is_for_a_verdict:
        figures = [figure for figure in figures if not isinstance(figure, KeptEpochs)]
    for figure in figures:
        figure.prepare(plan.target, settings, progress)
    return replace(
        plan,
        figures=figures,
        pictured=settings.examples or (_BREAKS_OF_A_TABLE if subject.threat.limits.table else _BREAKS_PICTURED),
        keeps_every_break=bool(settings.save_adversarial),
        notes=notes,
    )


def plan_pgd20(subject: Subject, settings: EvalSettings, progress: Progress) -> AttackPlan:
    return _plan(subject, settings, progress, [Pgd(subject.threat)])


def plan_trial(subject: Subject, settings: EvalSettings, progress: Progress) -> AttackPlan:
    """Plan only the strongest of our attacks in the suite. The deep search needs the fast attack before it."""
    stronger = [attack for attack in (Fast(), Deep(settings.deep_budget)) if attack.key in SUITES[settings.suite]]
    return _plan(subject, settings, progress, [*stronger] or [Pgd(subject.threat)])


def _plan(subject: Subject, settings: EvalSettings, progress: Progress, attacks: list[Attack]) -> AttackPlan:
    target = Target(subject, progress, batch_size=settings.batch_size, plain=settings.plain, capture=settings.capture)
    if not subject.threat.eps:
        attacks = []
    for attack in attacks:
        attack.prepare(target)
    return AttackPlan(target, settings, attacks)


def _added_attacks(settings: EvalSettings) -> list[Attack]:
    """Build each --attack once. Different attacks with one label, such as two lambdas, are numbered."""
    attacks: dict[tuple[str, str | None], Attack] = {}
    for spec in settings.attack:
        attack: Attack
        if isinstance(spec, Plugin):
            attack = OwnAttack(spec)
        elif spec.startswith(TRANSFER):
            attack = Transfer(spec, partial(_open_other_model, settings))
        else:
            attack = FromTorchattacks(named_attack(spec))
        identity = (attack.key, attack.code)
        if identity not in attacks:
            if namesakes := sum(key == attack.key for key, _ in attacks):
                attack.key += f" #{namesakes + 1}"
            attacks[identity] = attack
    return list(attacks.values())


def _open_other_model(settings: EvalSettings, file: Path, target: Target) -> nn.Module:
    """A file that does not say how to open it is read with the command's --arch and --normalize."""
    dataset = target.subject.dataset
    assert dataset is not None
    with suppress(ModelError):
        source = open_source(str(file), replace(settings, arch=None, key=None))
        if source.normalization:
            return open_on_data(source, dataset, target.device, rows=target.rows).model()
    source = open_source(str(file), settings)
    return open_on_data(
        source, dataset, target.device, rows=target.rows, layout=settings.layout, normalize=settings.normalize
    ).model()
