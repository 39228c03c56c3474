"""Each attack as a function of one batch, with the searcher and the judge that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from bench.attacks import autoattack
from bench.attacks.fast import fast_attack
from bench.attacks.pairs import MOST_TARGETS
from bench.attacks.pgd import worst_iterate
from bench.attacks.precision import full_precision
from bench.attacks.searcher import Searcher
from bench.attacks.threat import Threat
from bench.attacks.torchattacks import NamedAttack
from bench.attacks.verify import Judge
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject
from bench.hardware.tuning import batch_rows, evaluation_dtype, pgd_dtype, tune, untuned
from bench.progress import SILENT, Progress
from bench.suites import SUITES

# For deciding whether to compile: a typical example's passes, with half of the examples robust.
_PASSES = {"pgd20": 30, "fast": 40, "autoattack": 5000}
# The fast attack keeps a point for each (example, rival) pair of a batch.
_VALUES_IN_THE_LEDGER = {"cpu": 2**25, "cuda": 2**28}
# AutoAttack's loops cost the same Python time for any batch, and only a GPU makes that matter at 250.
_AUTOATTACK_BATCH = {"cpu": 250, "cuda": 2000}


@dataclass(frozen=True)
class Attempt:
    broken: Tensor  # verified by the judge
    points: Tensor
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Attacker:
    batch: int
    attack: Callable[[Tensor, Tensor, int], Attempt]  # (x, y, seed), all classified correctly


class Attackers:
    def __init__(self, subject: Subject, settings: EvalSettings, progress: Progress) -> None:
        self._subject, self._settings, self._progress = subject, settings, progress
        self._sample = subject.first(8)
        self._kind = "cuda" if self._sample.is_cuda else "cpu"
        self.rows = settings.batch_size or batch_rows(subject.model, self._sample)
        self.judge = Judge(subject.model, self.rows)

    @cached_property
    def _searchers(self) -> dict[str, Searcher]:
        """By attack. Made when first needed, since a finished evaluation needs none."""
        model, settings, count = self._subject.model, self._settings, len(self._subject.examples)
        suite, rows, sample = SUITES[settings.suite], self.judge.rows, self._sample[: self.judge.rows]
        if settings.plain:
            return dict.fromkeys(suite, untuned(model, rows).searcher)
        counts = {"autoattack": min(count, settings.autoattack_n or count)}
        dtypes = dict.fromkeys(suite, evaluation_dtype(sample.device)) | {"pgd20": pgd_dtype(sample.device)}
        searchers: dict[str, Searcher] = {}
        for dtype in dict.fromkeys(reversed(dtypes.values())):
            names = [name for name in suite if dtypes[name] == dtype]
            passes = sum(_PASSES[name] * counts.get(name, count) for name in names)
            progress = SILENT if searchers else self._progress  # a second copy would say the same
            tuned = tune(model, sample, passes, dtype, progress, most_rows=rows)
            searchers |= dict.fromkeys(names, tuned.searcher)
        return searchers

    @property
    def searcher(self) -> Searcher:
        """PGD's."""
        return self._searchers["pgd20"]

    def shrink(self) -> None:
        self.judge.rows = max(1, self.judge.rows // 2)
        for searcher in set(vars(self).get("_searchers", {}).values()):
            searcher.shrink()

    def pgd(self, threat: Threat) -> Attacker:
        def attack(x: Tensor, y: Tensor, seed: int) -> Attempt:
            points = worst_iterate(self.searcher, threat, x, y, torch.Generator(x.device).manual_seed(seed))
            return Attempt(self.judge.breaks(threat, points, x, y), points)

        return Attacker(self._settings.batch_size or 8 * self.rows, attack)

    def fast(self) -> Attacker:
        def attack(x: Tensor, y: Tensor, seed: int) -> Attempt:
            generator = torch.Generator(x.device).manual_seed(seed)
            found = fast_attack(self._searchers["fast"], self.judge, self._subject.threat, x, y, generator)
            notes = {"widened": found.widened, "passes": found.passes}
            return Attempt(found.broken, found.points, notes)

        fitting = _VALUES_IN_THE_LEDGER[self._kind] // (MOST_TARGETS * self._sample[0].numel())
        return Attacker(max(1, min(fitting, 32 * self.rows)), attack)

    def autoattack(self, stage: str) -> Attacker:
        batch = self._settings.batch_size or min(_AUTOATTACK_BATCH[self._kind], 8 * self.rows)
        return Attacker(batch, partial(self._autoattack, stage))

    def _autoattack(self, stage: str, x: Tensor, y: Tensor, batch_seed: int) -> Attempt:
        subject, threat = self._subject, self._subject.threat
        run = partial(
            autoattack.run_stage, threat=threat, stage=stage, classes=subject.outputs, seed=self._settings.seed
        )
        network = autoattack.as_network(self._searchers["autoattack"])
        points, warnings = run(network, x=x, y=y)
        broken = self.judge.breaks(threat, points, x, y)
        # AutoAttack lets go of an example once the copy misclassifies it. Where the judge disagrees, it is not done.
        disputed = ~broken & ((points != x).flatten(1).any(1) | (network(x).argmax(1) != y))
        if disputed.any():
            x, y = x[disputed], y[disputed]
            unmodified = autoattack.as_network(untuned(subject.model, self.judge.rows).searcher)
            with full_precision(x.device):
                points[disputed], _ = run(unmodified, x=x, y=y)
            broken[disputed] = self.judge.breaks(threat, points[disputed], x, y)
        return Attempt(broken, points, {"warnings": warnings})

    def named(self, named: NamedAttack) -> Attacker:
        subject, threat = self._subject, self._subject.threat

        def attack(x: Tensor, y: Tensor, seed: int) -> Attempt:
            points = named.run(lambda x: subject.model(x.clone()), threat, x, y, subject.outputs, seed % 2**31)
            outside = int((~threat.contains(points, x)).sum())
            return Attempt(self.judge.breaks(threat, points, x, y), points, {"outside": outside})

        return Attacker(self.rows, attack)
