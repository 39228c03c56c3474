"""Running a plan: the clean pass, the checks and each attack, with every claimed break verified."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.attacks import checks
from bench.evaluation.added import check_transfer
from bench.evaluation.attacks import Attack, Batch, Fast, Findings, Smallest
from bench.evaluation.batches import Batches, Journal, SavedBatch
from bench.evaluation.curve import Curve, whole_curve
from bench.evaluation.inspection import Inspection
from bench.evaluation.outcomes import Outcome, expected_verdicts, verdicts
from bench.evaluation.plan import AttackPlan, forecast
from bench.evaluation.target import Target
from bench.hardware.cluster import Cluster
from bench.norms import per_example
from bench.progress import Progress
from bench.records.result import Corruptions, TargetedSuccess


class Measurement:
    """Made with the clean pass done. Its attributes are by attack, or by stage."""

    def __init__(self, plan: AttackPlan, journal: Journal, cluster: Cluster, progress: Progress) -> None:
        self.plan, self._target, self.subject = plan, plan.target, plan.target.subject
        self._cluster, self._progress = cluster, progress
        self._batches = self._batches_in(journal)
        self.seconds: dict[str, float] = {}
        self.findings: dict[str, Findings] = {}
        self.speed_ups: dict[str, list[str]] = {}
        self.refused: dict[str, int] = {}
        self.breaks: dict[int, Tensor] = {}  # by example: a few to picture, or all of them if they are to be saved
        self.curve: list[list[float]] = []
        self.corruptions: Corruptions | None = None
        self.targeted: TargetedSuccess | None = None
        self.smallest: list[float | None] | None = None
        self._inspection = Inspection(self._target, self._batches)
        self.flags = self.subject.flags | self._inspection.outputs()
        self.predictions, self.best_known = self._clean_pass()
        self.outcomes = {"clean": self.best_known}

    def run_attacks(self) -> None:
        for attack in self.plan.attacks:
            self._measure(attack)

    def run(self, without_threat: Callable[[], Journal] = Journal) -> "Measurement":
        """`without_threat` gives the journal of the work that evaluations under other threats share."""
        subject, plan, inspection = self.subject, self.plan, self._inspection
        if at_chance := checks.check_accuracy(self.outcomes["clean"].count, len(subject.examples), subject.outputs):
            self._progress.note(*at_chance.values())  # now, rather than after hours of attacks
        self.flags |= at_chance | checks.check_predictions(Counter(self.predictions.tolist()), subject.examples.labels)
        if plan.smallest:
            Smallest().check(self._target)
        if plan.attacks:
            if sentence := forecast(plan, self.outcomes["clean"].standing, self._pass_seconds):
                self._progress.note(sentence)
            self.flags |= checks.check_step(subject.threat) | inspection.gradients(self.predictions)
            self.run_attacks()
            self.flags |= inspection.pgd(self.outcomes, self.best_known) | check_transfer(self.outcomes)
        if plan.targeted:
            details = self._unlisted(plan.targeted)
            examples = len(plan.targeted.attacked(self._target, self.outcomes["clean"]))
            self.targeted = TargetedSuccess(plan.target_name, plan.targeted.success(details), examples)
        if plan.smallest:
            self.smallest = self._smallest_radii()
            self.curve = whole_curve(self.smallest)
        if plan.curve:
            self.curve = self._curve(plan.curve)
        if plan.corruptions:
            self.corruptions = plan.corruptions.measure(self._target, self._batches_in(without_threat()))
            self.seconds["corruptions"] = plan.corruptions.seconds
            self.findings["corruptions"] = Findings(notes=plan.corruptions.notes)
        self.seconds["checks"] = inspection.seconds
        if self._target.tuning_seconds:
            self.seconds["tuning"] = self._target.tuning_seconds
        return self

    def run_trial(self) -> "Measurement":
        """Run the plan's attacks with only the checks that keep a false defence from getting a high score."""
        self.flags |= checks.check_predictions(Counter(self.predictions.tolist()), self.subject.examples.labels)
        if self.plan.attacks:
            unusual = self._inspection.adapt_if_unusual(self.predictions)
            self.run_attacks()
            if unusual and Fast.key not in self.outcomes:
                self._measure(Fast())
        return self

    def verdicts(self) -> dict[str, str]:
        outcomes = self.outcomes | {"best_known": self.best_known}
        return expected_verdicts(outcomes) if self._target.random else verdicts(outcomes)

    def _batches_in(self, journal: Journal) -> Batches:
        return Batches(journal, self.plan.seed, self._cluster, self._progress, self._target.shrink)

    def _clean_pass(self) -> tuple[Tensor, Outcome]:
        verifier = self._target.verifier

        def work(indices: Tensor, seed: int) -> SavedBatch:
            x, y = self.subject.batch(indices)
            began = time.perf_counter()
            predicted = verifier.logits(x).argmax(1).cpu().to(x.device)
            details = {"pass_seconds": (time.perf_counter() - began) / len(x)}
            chances = verifier.chances(x, y) if self._target.random else (predicted == y)[:, None].expand(-1, 2)
            return SavedBatch(indices, torch.cat([predicted[:, None], chances], 1).float().cpu(), details=details)

        saved = self._batches.run("clean", torch.arange(len(self.subject.examples)), 16 * self._target.rows, work)
        self.seconds["clean"] = _total(saved, "seconds")
        self._pass_seconds = min(batch.details["pass_seconds"] for batch in saved) / self._cluster.size
        values = torch.cat([batch.values for batch in saved])[torch.cat([batch.indices for batch in saved]).argsort()]
        return values[:, 0].long(), Outcome(values[:, 1:])

    def _measure(self, attack: Attack) -> None:
        """Run an attack that the result lists, stage by stage."""
        stages, saved = attack.stages(self._target), list[SavedBatch]()
        outcomes = [self.outcomes[attack.follows].first(attack.examples(self._target))]
        for stage in stages:
            outcome = outcomes[-1]
            for batch in (theirs := self._attacked(stage, self._target, stage.attacked(self._target, outcome))):
                outcome = outcome.lowered(batch.indices, batch.values)
                self._add_to_best_known(batch)
            outcomes.append(outcome)
            saved += theirs
            self.seconds[stage.key] = _total(theirs, "seconds")
            if theirs and not any("failure" in batch.details for batch in theirs):
                self._progress.note(f"{stage.key}: {outcome.percent:.2f}% ({self.seconds[stage.key]:.1f} s)")
        self.seconds[attack.key] = _total(saved, "seconds")
        findings = attack.findings([batch.details for batch in saved], outcomes)
        self.flags |= findings.flags
        self.findings[attack.key] = findings
        if findings.complete:
            self.outcomes[attack.key] = outcomes[-1]
            self.outcomes |= {stage.key: outcome for stage, outcome in zip(stages, outcomes[1:], strict=True)}
        if used := [name for batch in saved for name in batch.details["speed_ups"]]:
            self.speed_ups[attack.key] = list(dict.fromkeys(used))
        if not attack.trusted:
            self.refused[attack.key] = refused = int(_total(saved, "refused"))
            if refused:
                self._progress.note(f"{attack.key} left the ball on {refused:,} examples; those points do not count.")

    def _attacked(self, attack: Attack, target: Target, indices: Tensor) -> list[SavedBatch]:
        """What `attack` leaves of these examples, by the verifier. Breaks are kept only under the result's threat."""
        threat, keeps, kept = target.threat, target is self._target, 0

        def work(indices: Tensor, seed: int) -> SavedBatch:
            nonlocal kept
            x, y = self.subject.batch(indices)
            attempt = attack.run(target, Batch(x, y, indices, seed))
            points, details = attempt.points, attempt.details | {"speed_ups": attack.attack_model(target).speed_ups}
            if not attack.trusted or target.random:
                legal = threat.contains(points, x).to(x.device)
                points, details["refused"] = points.where(per_example(legal, x), x), int((~legal).sum())
            if target.random:
                chances = target.verifier.chances(points, y).cpu()
            else:
                chances = (~target.verifier.breaks(threat, points, x, y)).float().cpu()[:, None].expand(-1, 2)
            rows = (chances[:, 0] < 1).nonzero()[: None if keeps else 0, 0]
            if not self.plan.keeps_breaks:
                rows = rows[chances[rows, 0] < 0.5][: max(0, self.plan.pictured - kept)]
            kept += len(rows)
            return SavedBatch(indices, chances, indices[rows], points[rows].cpu(), details)

        name, label = attack.saved_as(target), attack.key
        if not keeps:
            name, label = f"{name} at {threat.eps}", f"{label} at ε = {threat.eps:.3g}"
        return self._batches.run(name, indices, attack.batch(target), work, lambda: attack.attack_model(target), label)

    def _add_to_best_known(self, batch: SavedBatch) -> None:
        lower = set(batch.indices[batch.values[:, 0] < self.best_known.chances[batch.indices, 0]].tolist())
        points = zip(batch.pictured.tolist(), batch.points, strict=True)
        self.breaks |= {example: point for example, point in points if example in lower}
        self.best_known = self.best_known.lowered(batch.indices, batch.values)

    def _unlisted(self, attack: Attack) -> list[dict[str, Any]]:
        """Run an attack whose figure is no accuracy. Its breaks count all the same. Returns each batch's details."""
        saved = self._attacked(attack, self._target, attack.attacked(self._target, self.outcomes["clean"]))
        for batch in saved:
            self._add_to_best_known(batch)
        self.seconds[attack.key] = _total(saved, "seconds")
        return [batch.details for batch in saved]

    def _smallest_radii(self) -> list[float | None]:
        details = self._unlisted(search := Smallest())
        return search.radii(details, self.outcomes["clean"], self.best_known, self.subject.threat.eps)

    def _curve(self, key: str) -> list[list[float]]:
        radii = self.smallest
        if radii is None and self.findings[key].only_gradients and not self.flags:
            radii = self._smallest_radii()
            self.seconds["curve"] = self.seconds.pop(Smallest.key)
        curve = Curve(self._target, self.outcomes["clean"], self.best_known)
        if radii is not None:
            return curve.from_radii(radii)
        points, saved = curve.in_turn(key, self._attacked)
        self.seconds["curve"] = _total(saved, "seconds")
        return points


def _total(saved: list[SavedBatch], detail: str) -> float:
    return float(sum(batch.details.get(detail, 0) for batch in saved))
