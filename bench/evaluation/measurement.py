"""Running a plan: the clean pass, the checks, each attack and each figure, with every claimed break verified."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.attacks import checks
from bench.evaluation import doubts
from bench.evaluation.attacks import Attack, Batch, Fast, Findings
from bench.evaluation.batches import Batches, SavedBatch, Workspace
from bench.evaluation.forecast import Forecast
from bench.evaluation.inspection import Inspection
from bench.evaluation.outcomes import Outcome, expected_verdicts, verdicts
from bench.evaluation.plan import AttackPlan
from bench.evaluation.subject import Subject
from bench.evaluation.target import Target
from bench.records.result import Flag
from bench.threats import DEFAULT_NORM, make_threat
from bench.threats.tensors import per_example
from bench.wording import counted


class Measurement:
    """Everything that is found about one model. Making one runs the clean pass, and a `run` method does the rest."""

    def __init__(self, plan: AttackPlan, workspace: Workspace) -> None:
        self.plan, self.target, self.subject = plan, plan.target, plan.target.subject
        self.workspace, self.progress = workspace, workspace.progress
        # These are by the key of an attack or of a figure.
        self.seconds: dict[str, float] = {}
        self.notes = dict(plan.notes)
        self.findings: dict[str, Findings] = {}
        self.speed_ups: dict[str, list[str]] = {}
        self.refused: dict[str, int] = {}
        self.searches: dict[str, list[dict[str, Any]]] = {}  # The details of each batch of `run_search`.

        self.breaks: dict[int, Tensor] = {}  # By example: a few to picture, or all if they are to be saved.
        self.figure_fields: dict[str, Any] = {}  # The fields of the result that the figures have filled.
        self._batches = self._batches_of(self.subject)
        self._inspection = Inspection(self.target, self._batches, self.progress)
        self.flags = self.subject.flags | self._inspection.check_outputs()
        self.predictions, self.best_known, self._pass_seconds = self._run_clean_pass()
        self.outcomes = {"clean": self.best_known}

    def run(self) -> None:
        """Run every check, attack and figure of the plan."""
        subject, inspection, clean = self.subject, self._inspection, self.outcomes["clean"]
        at_chance = doubts.check_accuracy(clean.count, len(clean), subject.outputs)
        for message in at_chance.values():
            self.progress.note(message)  # The user should hear this now, and not after hours of attacks.
        self.flags |= at_chance | doubts.check_predictions(self.predictions, subject.examples.labels)
        if self.plan.attacks:
            self._run_checked_attacks()
        for figure in self.plan.figures:
            figure.search(self)
        for figure in self.plan.figures:
            self.figure_fields |= figure.measure(self)
        self.seconds["checks"] = inspection.seconds
        if self.target.tuning_seconds:
            self.seconds["tuning"] = self.target.tuning_seconds

    def run_unchecked(self) -> None:
        """Run the plan's attacks and nothing else."""
        for attack in self.plan.attacks:
            self._run_attack(attack)

    def run_trial(self) -> None:
        """Run the plan's attacks with only the checks that keep a false defence from getting a high score."""
        self.flags |= doubts.check_predictions(self.predictions, self.subject.examples.labels)
        unusual = bool(self.plan.attacks) and self._inspection.looks_unusual()
        if unusual:
            self.flags |= self._inspection.choose_surrogates(self.predictions)
        self.run_unchecked()
        if unusual and Fast.key not in self.outcomes:
            self._run_attack(Fast())

    def verdicts(self) -> dict[str, str]:
        """Return the outcomes as a result stores them."""
        outcomes = self.outcomes | {"best_known": self.best_known}
        return expected_verdicts(outcomes) if self.target.random else verdicts(outcomes)

    def all_flags(self) -> list[Flag]:
        attacked = int(self.outcomes["clean"].standing.sum())
        flags = [Flag(code, message) for code, message in self.flags.items()]
        return flags + doubts.check_refused(self.refused, attacked)

    def add_seconds(self, key: str, seconds: float) -> None:
        self.seconds[key] = self.seconds.get(key, 0.0) + seconds

    def discard_journal(self) -> None:
        self._batches.journal.discard()

    def batches_without_threat(self) -> Batches:
        """Return batches for work that does not depend on the threat, and is reused under any other."""
        return self._batches_of(replace(self.subject, threat=make_threat(DEFAULT_NORM, eps=0, step=0)))

    def run_batches(
        self, name: str, indices: Tensor, size: int, work: Callable[[Tensor, int], SavedBatch], timed_as: str
    ) -> list[SavedBatch]:
        """Do a figure's work on these examples in batches that are saved, as `Batches.run` describes."""
        saved = self._batches.run(name, indices, size, work)
        self.add_seconds(timed_as, _total(saved, "seconds"))
        return saved

    def saved_batches(self, name: str) -> list[SavedBatch]:
        """Return what earlier evaluations saved under this name, whichever examples it covers."""
        return self.workspace.cluster.by_leader(lambda: self._batches.journal.read(name))

    def run_search(self, attack: Attack, timed_as: str) -> None:
        """Run an attack whose figure is no accuracy, and keep its details in `searches`. Its breaks count too."""
        saved = self.run_verified(attack, self.target, attack.attacked(self.target, self.outcomes["clean"]))
        for batch in saved:
            self._add_to_best_known(batch)
        self.add_seconds(timed_as, _total(saved, "seconds"))
        self.searches[attack.key] = [batch.details for batch in saved]

    def run_verified(self, attack: Attack, target: Target, indices: Tensor) -> list[SavedBatch]:
        """Attack these examples, and return the chances that the verifier leaves each.

        `target` may be under another threat than the result's. Its breaks are then not kept.
        """
        threat, is_results_threat, breaks_kept = target.threat, target is self.target, 0

        def work(indices: Tensor, seed: int) -> SavedBatch:
            nonlocal breaks_kept
            x, y = self.subject.batch(indices)
            attempt = attack.run(target, Batch(x, y, indices, seed))
            points, details = attempt.points, {"speed_ups": attack.attack_model(target).speed_ups} | attempt.details
            if not attack.trusted or target.random:
                allowed = threat.contains(points, x)
                points = points.where(per_example(allowed, x), x)
                details["refused"] = int((~allowed).sum())
            if target.random:
                chances = target.verifier.chances(points, y).cpu()
            else:
                chances = _certain(~target.verifier.breaks(threat, points, x, y)).cpu()
            rows = self._rows_to_keep(chances, breaks_kept) if is_results_threat else indices[:0]
            breaks_kept += len(rows)
            return SavedBatch(indices, chances, indices[rows], points[rows].cpu(), details)

        name, label = attack.saved_as(target), attack.key
        if not is_results_threat:
            name, label = f"{name} at {threat.eps}", f"{label} at {threat.eps:.3g}"
        size, prepare = attack.batch(target), partial(attack.attack_model, target)
        return self._batches.run(name, indices, size, work, prepare, label, attack.passes_on(target))

    def _rows_to_keep(self, chances: Tensor, kept_already: int) -> Tensor:
        """Choose the rows of a batch whose points are worth keeping."""
        if self.plan.keeps_every_break:
            return (chances[:, 0] < 1).nonzero()[:, 0]
        return (chances[:, 0] < 0.5).nonzero()[: max(0, self.plan.pictured - kept_already), 0]

    def _batches_of(self, subject: Subject) -> Batches:
        journal = self.workspace.open_journal(subject, self.plan.settings)
        return Batches(journal, self.plan.settings.seed, self.workspace.cluster, self.progress, self.target.shrink)

    def _run_clean_pass(self) -> tuple[Tensor, Outcome, float]:
        """Return the predicted classes, the clean outcome, and the seconds that one example's pass takes."""
        verifier = self.target.verifier

        def work(indices: Tensor, seed: int) -> SavedBatch:
            x, y = self.subject.batch(indices)
            began = time.perf_counter()
            predicted = verifier.logits(x).argmax(1).cpu().to(x.device)  # The copy waits for a GPU to finish.
            details = {"pass_seconds": (time.perf_counter() - began) / len(x)}
            chances = verifier.chances(x, y) if self.target.random else _certain(predicted == y)
            return SavedBatch(indices, torch.cat([predicted[:, None], chances], 1).float().cpu(), details=details)

        saved = self._batches.run("clean", torch.arange(len(self.subject.examples)), self.target.clean_batch, work)
        self.seconds["clean"] = _total(saved, "seconds")
        pass_seconds = min(batch.details["pass_seconds"] for batch in saved) / self.workspace.cluster.size
        in_order = torch.cat([batch.indices for batch in saved]).argsort()
        values = torch.cat([batch.values for batch in saved])[in_order]
        return values[:, 0].long(), Outcome(values[:, 1:]), pass_seconds

    def _run_checked_attacks(self) -> None:
        inspection = self._inspection
        forecast = Forecast(self.plan, self.outcomes["clean"].standing, self._pass_seconds, self.progress)
        thorough = inspection.needs_every_check()
        forecast.announce(inspection.passes_of_every_check() if thorough else 0)
        self.flags |= checks.check_step(self.subject.threat)
        if thorough:
            self.flags |= inspection.check_gradients(self.predictions)
            self.flags |= inspection.choose_surrogates(self.predictions)
        for attack in self.plan.attacks:
            self._run_attack(attack)
            seconds = self.seconds[attack.key] / self.workspace.cluster.size
            forecast.correct_after(attack, seconds, self.best_known.standing)
        if "pgd20" in self.outcomes:
            self.flags |= inspection.check_pgd(self.outcomes, self.best_known, thorough)
        self.flags |= doubts.check_transfer(self.outcomes)

    def _run_attack(self, attack: Attack) -> None:
        """Run an attack that the result lists, stage by stage."""
        stages, saved = attack.stages(self.target), list[SavedBatch]()
        outcomes = [self.outcomes[attack.follows].first(attack.examples(self.target))]
        for stage in stages:
            outcome = outcomes[-1]
            batches = self.run_verified(stage, self.target, stage.attacked(self.target, outcome))
            for batch in batches:
                outcome = outcome.lowered(batch.indices, batch.values)
                self._add_to_best_known(batch)
            outcomes.append(outcome)
            saved += batches
            self.seconds[stage.key] = _total(batches, "seconds")
            if batches and not any("failure" in batch.details for batch in batches):
                refused = 0 if attack.trusted else int(_total(batches, "refused"))
                found = f"{counted(refused, 'point')} refused" if refused else f"{outcome.percent:.2f}%"
                self.progress.note(f"{stage.key}: {found} ({self.seconds[stage.key]:.1f} s)")

        self.seconds[attack.key] = _total(saved, "seconds")
        self.findings[attack.key] = findings = attack.findings([batch.details for batch in saved], outcomes)
        self.flags |= findings.flags
        self.notes[attack.key] = findings.notes
        if findings.complete:
            self.outcomes[attack.key] = outcomes[-1]
            self.outcomes |= {stage.key: outcome for stage, outcome in zip(stages, outcomes[1:], strict=True)}
        if speed_ups := [name for batch in saved for name in batch.details["speed_ups"]]:
            self.speed_ups[attack.key] = list(dict.fromkeys(speed_ups))
        if not attack.trusted:
            self.refused[attack.key] = int(_total(saved, "refused"))

    def _add_to_best_known(self, batch: SavedBatch) -> None:
        lowered = self.best_known.lowered(batch.indices, batch.values)
        improved = lowered.is_lower_than(self.best_known)
        for example, point in zip(batch.pictured.tolist(), batch.points, strict=True):
            if improved[example]:
                self.breaks[example] = point
        self.best_known = lowered


def _certain(correct: Tensor) -> Tensor:
    """Give the verdicts of a model that is not random the two columns that an `Outcome` has."""
    return correct.float()[:, None].expand(-1, 2)


def _total(saved: list[SavedBatch], detail: str) -> float:
    return float(sum(batch.details.get(detail, 0) for batch in saved))
