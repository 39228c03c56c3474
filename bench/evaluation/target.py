"""The model as attacks meet it: the judge, and the searchers that they share."""

import time
from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from bench.attacks import signals
from bench.attacks.searcher import Network, Searcher
from bench.attacks.verify import Judge
from bench.attacks.views import View
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject
from bench.hardware.memory import out_of_memory
from bench.hardware.tuning import batch_rows, tune
from bench.progress import SILENT, Progress


class Target:
    def __init__(self, subject: Subject, settings: EvalSettings, progress: Progress) -> None:
        self.subject, self.settings, self.threat, self._progress = subject, settings, subject.threat, progress
        self._sample = subject.first(8)
        self.device = self._sample.device
        self.rows = settings.batch_size or batch_rows(subject.model, self._sample)
        self.judge = Judge(subject.model, self.rows)
        self.random = False  # whether the same input gives different outputs
        self.views = [View()]  # through which the fast attack searches, in turn
        self._expected_passes: Counter[torch.dtype | None] = Counter()
        self.tuning_seconds = 0.0
        self._searchers: dict[torch.dtype | None, Searcher] = {}

    def expect(self, dtype: torch.dtype | None, passes: int) -> None:
        """Announce an attack's passes if every example survived it. Compiling must repay itself on what is likely."""
        self._expected_passes[dtype] += 2 * passes // 3

    def searcher(self, dtype: torch.dtype | None) -> Searcher:
        """The quickest copy in this precision, or for None the model itself. Made when first needed."""
        # Tracing a random model could freeze one of its draws into the copy.
        if self.settings.plain or self.random or not self._differentiable:
            dtype = None
        if dtype not in self._searchers:
            self._searchers[dtype] = self._tuned(dtype) if dtype else Searcher(self._unmodified, self.judge.rows)
        return self._searchers[dtype]

    def viewed(self, view: View, dtype: torch.dtype | None) -> Searcher:
        if view == View():
            return self.searcher(dtype)
        return view.searcher(self.subject.model, self.threat, self.judge.rows)

    def shrink(self) -> None:
        self.judge.rows = max(1, self.judge.rows // 2)
        for searcher in self._searchers.values():
            searcher.shrink()

    def _tuned(self, dtype: torch.dtype) -> Searcher:
        began, rows = time.perf_counter(), self.judge.rows
        progress = SILENT if self.tuning_seconds else self._progress  # a second copy would say the same
        passes, capture = self._expected_passes[dtype], self.settings.capture
        tuned = tune(self.subject.model, self._sample[:rows], passes, dtype, progress, most_rows=rows, capture=capture)
        self.tuning_seconds += time.perf_counter() - began
        try:
            tuned.searcher.logits(self._sample[: min(2, rows)])
        except RuntimeError as error:  # tracing loses the `enable_grad` of a model that takes gradients itself
            if out_of_memory(error):
                raise
            return self.searcher(None)
        return tuned.searcher

    def _unmodified(self, x: Tensor) -> Tensor:
        model: Network = self.subject.model
        # A clone, since a model may normalise its input in place.
        if self._differentiable:
            return model(x.clone())
        with torch.no_grad():
            return model(x.detach().clone()).detach()

    @cached_property
    def _differentiable(self) -> bool:
        """Whether a backward pass reaches the input. Some models even fail when their input asks for one."""
        x = self._sample[: min(2, self.judge.rows)].clone().requires_grad_()
        try:
            with torch.enable_grad():
                logits = self.subject.model(x.clone())
                torch.autograd.grad(logits, x, signals.cross_entropy(logits.detach(), logits.argmax(1)))
        except Exception as error:  # the same inputs pass without gradients, so asking for them is the cause
            if out_of_memory(error):
                raise
            return False
        return True
