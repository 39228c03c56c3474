"""One evaluation: the clean pass, the checks and each attack, gathered into a result."""

import platform
import time
from collections import Counter
from dataclasses import replace
from importlib.metadata import version

import torch
from torch import Tensor

from bench import __version__
from bench.attacks import autoattack, checks
from bench.attacks.torchattacks import NamedAttack, named_attack
from bench.evaluation.attackers import Attacker, Attackers
from bench.evaluation.batches import Batches
from bench.evaluation.journal import Entry, Journal
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject
from bench.hardware.cluster import Cluster
from bench.hardware.devices import describe_device
from bench.leaderboards.record import Flag, Result, ThreatInfo
from bench.progress import Progress
from bench.suites import SUITES

_CHECKED = 32
PICTURED, PICTURED_AMONG = 8, 100
_CURVE = (0.25, 0.5, 0.75, 1, 1.5, 2, 3)


class Measurement:
    def __init__(
        self, subject: Subject, settings: EvalSettings, journal: Journal, cluster: Cluster, progress: Progress
    ) -> None:
        self.subject, self._settings, self._cluster, self._progress = subject, settings, cluster, progress
        self._attackers = Attackers(subject, settings, progress)
        self._batches = Batches(journal, settings.seed, cluster, progress, self._attackers.shrink)
        self._seconds: dict[str, float] = {}
        self._doubts: checks.Doubts = dict(subject.flags)
        self.breaks: dict[int, Tensor] = {}  # by example: a few to picture, or all of them if they are to be saved
        self.predictions = self._predict()
        self._correct = self.predictions == subject.examples.labels
        self._standing = self._correct.clone()

    def pgd20_accuracy(self) -> float:
        return _percent(self._pgd20())

    def result(self, name: str, command: str) -> Result:
        subject, settings, threat = self.subject, self._settings, self.subject.threat
        suite, named = SUITES[settings.suite], [named_attack(spec) for spec in settings.attack]
        if "autoattack" in suite and threat.eps:
            autoattack.image_shape(subject.examples.shape, threat.norm)  # refuses now rather than hours from now
        if _percent(self._correct) <= 100 / subject.outputs:
            self._progress.note(
                f"Clean accuracy is {_percent(self._correct):.2f}%, no better than guessing. Check the normalisation, "
                "the architecture and the order of the classes."
            )
        self._check()
        kept = {"clean": self._correct, "pgd20": self._pgd20()}
        if settings.steps not in (None, threat.steps):
            stage = f"pgd{settings.steps}"
            longer = self._attackers.pgd(replace(threat, steps=settings.steps or 0))
            kept[stage], _ = self._attack(stage, longer, self._correct)
        if "fast" in suite:
            kept["fast"] = self._fast()
        for attack in named:  # before AutoAttack, so that a bad parameter shows early
            kept[attack.name] = self._named(attack)
        if "autoattack" in suite:
            kept |= self._autoattack()
        curve = self._curve(kept["pgd20"]) if settings.curve and threat.eps else []
        kept["best_known"] = self._standing

        libraries = ["pyautoattack", "timm", *(["torchattacks"] if named else [])]
        versions = {"bench": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
        processes = f" × {self._cluster.size}" if self._cluster.size > 1 else ""
        return Result(
            name=name,
            model=subject.about_model,
            data=subject.about_data,
            threat=ThreatInfo(threat.norm, threat.eps, threat.step),
            outcomes={stage: "".join(map(str, mask.int().tolist())) for stage, mask in kept.items()},
            flags=[Flag(code, message) for code, message in self._doubts.items()],
            seconds={stage: round(seconds, 4) for stage, seconds in self._seconds.items()},
            seed=settings.seed,
            device=describe_device(subject.first(1).device) + processes,
            versions=versions | {library: version(library) for library in libraries},
            command=command,
            autoattack_standard=autoattack.is_standard(subject.outputs),
            curve=curve,
            code={"network": subject.code_sha256} if subject.code_sha256 else {},
        )

    def _predict(self) -> Tensor:
        def work(indices: Tensor, seed: int) -> Entry:
            return Entry(indices, self._attackers.judge.logits(self.subject.batch(indices)[0]).argmax(1).cpu())

        indices = torch.arange(len(self.subject.examples))
        entries = self._batches.run("clean", indices, 16 * self._attackers.rows, work)
        self._seconds["clean"] = _total(entries, "seconds")
        predictions = torch.empty_like(indices)
        for entry in entries:
            predictions[entry.indices] = entry.values
        return predictions

    def _check(self) -> None:
        attackers, threat = self._attackers, self.subject.threat

        def work(indices: Tensor, seed: int) -> Entry:
            x = self.subject.first(_CHECKED)
            doubts = checks.check_outputs(attackers.judge, x)
            if threat.eps:
                y, generator = self.predictions[: len(x)].to(x.device), torch.Generator(x.device).manual_seed(seed)
                doubts |= checks.check_gradients(attackers.searcher, attackers.judge, threat, x, y, generator)
            return Entry(indices, indices, notes={"doubts": doubts})

        (entry,) = self._batches.run("checks", torch.arange(1), 1, work, self._tune)
        self._seconds["checks"] = entry.notes["seconds"]
        self._doubts |= entry.notes["doubts"]
        self._doubts |= checks.check_predictions(Counter(self.predictions.tolist()), self.subject.examples.labels)

    def _tune(self) -> None:
        if self.subject.threat.eps and "tuning" not in self._seconds:
            began = time.perf_counter()
            _ = self._attackers.searcher
            self._seconds["tuning"] = time.perf_counter() - began

    def _attack(self, stage: str, attacker: Attacker, attacked: Tensor) -> tuple[Tensor, list[Entry]]:
        """A stage that the result lists."""
        kept, entries = self._survivors(stage, attacker, attacked)
        self._seconds[stage] = _total(entries, "seconds")
        if entries:
            self._progress.note(f"{stage}: {_percent(kept):.2f}% ({self._seconds[stage]:.1f} s)")
        return kept, entries

    def _survivors(
        self, stage: str, attacker: Attacker, attacked: Tensor, *, within_threat: bool = True
    ) -> tuple[Tensor, list[Entry]]:
        """Of the examples in the mask `attacked`, those that the attacker leaves correct."""

        def work(indices: Tensor, seed: int) -> Entry:
            attempt = attacker.attack(*self.subject.batch(indices), seed)
            broken = attempt.broken.cpu()
            rows = broken.nonzero()[:, 0]
            if not within_threat:
                rows = rows[:0]
            elif not self._settings.save_adversarial:
                rows = rows[indices[rows] < PICTURED_AMONG][:PICTURED]
            return Entry(indices, broken, indices[rows], attempt.points[rows].cpu(), attempt.notes)

        kept = attacked.clone()
        indices = attacked.nonzero()[:, 0]
        entries = self._batches.run(stage, indices, attacker.batch, work, self._tune) if self.subject.threat.eps else []
        for entry in entries:
            kept[entry.indices[entry.values]] = False
            if within_threat:
                self._standing[entry.indices[entry.values]] = False
                for example, point in zip(entry.pictured.tolist(), entry.points, strict=True):
                    self.breaks.setdefault(example, point)
        return kept, entries

    def _pgd20(self) -> Tensor:
        return self._attack("pgd20", self._attackers.pgd(self.subject.threat), self._correct)[0]

    def _fast(self) -> Tensor:
        kept, entries = self._attack("fast", self._attackers.fast(), self._correct)
        if _total(entries, "widened"):
            self._progress.note("This model's gradients mislead, so the fast attack searched longer and without them.")
        return kept

    def _named(self, attack: NamedAttack) -> Tensor:
        kept, entries = self._attack(attack.name, self._attackers.named(attack), self._correct)
        if outside := int(_total(entries, "outside")):
            self._progress.note(f"{attack.name} left the ball on {outside:,} examples; those points do not count.")
        return kept

    def _autoattack(self) -> dict[str, Tensor]:
        by_stage, warnings = {}, set[str]()
        kept = self._correct[: self._settings.autoattack_n]
        for stage in autoattack.stages(self.subject.outputs):
            before, name = kept, f"autoattack/{stage}"
            kept, entries = self._attack(name, self._attackers.autoattack(stage), before)
            by_stage[name] = kept
            warnings.update(warning for entry in entries for warning in entry.notes["warnings"])
        self._doubts |= checks.check_square(int((before & ~kept).sum()), len(kept))
        if warnings:
            self._doubts["autoattack_warning"] = f"AutoAttack itself warns: {'; '.join(sorted(warnings))}."
        self._seconds["autoattack"] = sum(self._seconds[name] for name in by_stage)
        return {"autoattack": kept} | by_stage

    def _curve(self, pgd20: Tensor) -> list[list[float]]:
        """PGD-20 at each radius, on the survivors of the one before."""
        threat, kept = self.subject.threat, self._correct
        curve, self._seconds["curve"] = [[0.0, _percent(kept)]], 0.0
        for factor in _CURVE:
            wider = replace(threat, eps=factor * threat.eps, step=factor * threat.step)
            if factor == 1:
                kept = kept & pgd20
            else:
                stage, attacker = f"curve at {factor}ε", self._attackers.pgd(wider)
                kept, entries = self._survivors(stage, attacker, kept, within_threat=factor < 1)
                self._seconds["curve"] += _total(entries, "seconds")
            curve.append([wider.eps, _percent(kept)])
        return curve


def _percent(kept: Tensor) -> float:
    return 100 * int(kept.sum()) / len(kept)


def _total(entries: list[Entry], note: str) -> float:
    return float(sum(entry.notes.get(note, 0) for entry in entries))
