"""The model as attacks meet it: the verifier, and the attack models that they share."""

import copy
import time
from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from bench.attacks import output_gradients
from bench.attacks.attack_model import AttackModel, Network
from bench.attacks.surrogates import Surrogate
from bench.attacks.verifier import Verifier
from bench.errors import out_of_memory
from bench.evaluation.subject import Subject
from bench.hardware.tuning import batch_rows, drop_speed_ups, tune
from bench.progress import SILENT, Progress
from bench.threats import Threat

_SAMPLE = 8  # This many examples show how to run the model.
_LIKELY_SHARE_OF_PASSES = 2 / 3  # Examples that fall early cost far less than survivors.
_PASSES_IN_A_CLEAN_BATCH = 16


class Target:
    def __init__(
        self,
        subject: Subject,
        progress: Progress = SILENT,
        *,
        batch_size: int | None = None,
        plain: bool = False,
        capture: bool = False,
    ) -> None:
        self.subject, self.threat, self._progress = subject, subject.threat, progress
        self.batch_size, self._plain, self._capture = batch_size, plain, capture
        self._sample = subject.first(_SAMPLE)
        self.device = self._sample.device
        self.rows = batch_size or batch_rows(subject.model, self._sample)
        self.clean_batch = _PASSES_IN_A_CLEAN_BATCH * self.rows
        self.verifier = Verifier(subject.model, self.rows)
        self.random = False  # Whether the same input gives different outputs.
        self.surrogates = [Surrogate()]  # The fast attack searches through each of these in turn.
        self._expected_passes: Counter[torch.dtype | None] = Counter()
        self.tuning_seconds = 0.0
        self._attack_models: dict[torch.dtype | None, AttackModel] = {}

    def like(self, subject: Subject) -> "Target":
        """Return a target for another model, which is run in the same way."""
        return Target(subject, batch_size=self.batch_size, plain=self._plain, capture=self._capture)

    def under(self, threat: Threat) -> "Target":
        """Return this target under another threat. The two share their verifier and attack models."""
        other = copy.copy(self)
        other.threat = threat
        return other

    def expect(self, dtype: torch.dtype | None, passes: int) -> None:
        """Announce an attack's passes if every example survived it. Compiling must repay itself on what is likely."""
        self._expected_passes[dtype] += int(_LIKELY_SHARE_OF_PASSES * passes)

    def attack_model(self, dtype: torch.dtype | None) -> AttackModel:
        """Return the quickest copy in this precision, or for None the model itself. It is made when first needed."""
        # Tracing a random model could freeze one of its draws into the copy.
        if self._plain or self.random or not self._differentiable:
            dtype = None
        if dtype not in self._attack_models:
            self._attack_models[dtype] = (
                self._tuned(dtype) if dtype else AttackModel(self._unmodified, self.verifier.rows)
            )
        return self._attack_models[dtype]

    def through(self, surrogate: Surrogate, dtype: torch.dtype | None) -> AttackModel:
        """Return an attack model that takes its gradients through this surrogate."""
        if surrogate == Surrogate():
            return self.attack_model(dtype)
        return surrogate.attack_model(self.subject.model, self.threat, self.verifier.rows)

    def shrink(self) -> None:
        """Halve the rows of every pass, after memory has run out."""
        self.verifier.rows = max(1, self.verifier.rows // 2)
        for attack_model in self._attack_models.values():
            if attack_model.rows == 1:
                drop_speed_ups(attack_model)
            attack_model.shrink()

    def _tuned(self, dtype: torch.dtype) -> AttackModel:
        began, rows = time.perf_counter(), self.verifier.rows
        progress = SILENT if self.tuning_seconds else self._progress  # A second copy would say the same.
        passes, capture = self._expected_passes[dtype], self._capture
        tuned = tune(self.subject.model, self._sample[:rows], passes, dtype, progress, most_rows=rows, capture=capture)
        self.tuning_seconds += time.perf_counter() - began
        try:
            tuned.attack_model.logits(self._sample[: min(2, rows)])
        except RuntimeError as error:  # Tracing loses the `enable_grad` of a model that takes gradients itself.
            if out_of_memory(error):
                raise
            return self.attack_model(None)
        return tuned.attack_model

    def _unmodified(self, x: Tensor) -> Tensor:
        model: Network = self.subject.model
        # The model gets a clone, since it may normalise its input in place.
        if self._differentiable:
            return model(x.clone())
        with torch.no_grad():
            return model(x.detach().clone()).detach()

    @cached_property
    def _differentiable(self) -> bool:
        """Say whether a backward pass reaches the input. Some models even fail when their input asks for one."""
        x = self._sample[: min(2, self.verifier.rows)].clone().requires_grad_()
        try:
            with torch.enable_grad():
                logits = self.subject.model(x.clone())
                torch.autograd.grad(logits, x, output_gradients.cross_entropy(logits.detach(), logits.argmax(1)))
        except Exception as error:  # The same inputs pass without gradients, so asking for them is the cause.
            if out_of_memory(error):
                raise
            return False
        return True
