"""Running the checks of `bench.attacks.checks` on a target. Each runs once, and is saved like any batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from bench.attacks import checks
from bench.attacks.adaptation import adapt, looks_ordinary
from bench.attacks.counting import counting_passes
from bench.attacks.fast import short_search
from bench.attacks.surrogates import Surrogate
from bench.data.split import representative_order
from bench.evaluation.batches import Batches, PassMeter, SavedBatch
from bench.evaluation.outcomes import Outcome
from bench.evaluation.target import Target
from bench.hardware.tuning import pgd_dtype
from bench.models.python_state import generators_state, python_state
from bench.progress import Progress
from bench.suites import attack_of

_EXAMPLES_CHECKED, _SURVIVORS_SPOT_CHECKED = 32, 64
# A test set this large gets every check. A smaller one gets a quick look at a few examples, and the checks only if
# that finds anything unusual. This keeps the checks a small share of PGD-20's cost.
_EXAMPLES_WORTH_EVERY_CHECK = 1000
_QUICK_LOOK_AT_ONE_IN, _FEWEST_IN_A_QUICK_LOOK = 16, 2
# These are the passes on one checked example of a model with masked gradients. A sound model needs fewer.
_PASSES_TO_CHECK_GRADIENTS, _PASSES_TO_CHOOSE_SURROGATES = 150, 100


class Inspection:
    """Checks a target's model, and tells the target what the attacks must know about it."""

    def __init__(self, target: Target, batches: Batches, progress: Progress) -> None:
        self._target, self._batches, self._progress = target, batches, progress
        self.seconds = 0.0
        self._ball = target.threat.as_ball(target.subject.first(1).numel())  # Gradients are judged by small steps.
        self._order = representative_order(target.subject.examples.labels.cpu())
        self._checked = self._order[:_EXAMPLES_CHECKED]
        self._few = self._checked[: max(len(self._order) // _QUICK_LOOK_AT_ONE_IN, _FEWEST_IN_A_QUICK_LOOK)]

    def check_outputs(self) -> checks.Flags:
        """Flag probabilities and random outputs, and set the target's `random`."""
        target, model = self._target, self._target.subject.model

        def check(generator: torch.Generator) -> checks.Flags:
            before = generators_state(), python_state(model)
            flags = checks.check_outputs(target.verifier, self._inputs(self._few))
            if (generators_state(), python_state(model)) != before:
                # The model draws numbers, but they may seldom change its output.
                more = self._order.repeat(_EXAMPLES_CHECKED)[:_EXAMPLES_CHECKED]
                flags |= checks.check_outputs(target.verifier, self._inputs(more))
            return flags

        flags = self._once("outputs", check)
        target.random = "random_output" in flags
        return dict(flags)

    def looks_unusual(self) -> bool:
        """Take a quick look at a few examples for any sign of masked gradients."""
        target = self._target

        def is_ordinary(generator: torch.Generator) -> bool:
            parts = self._inputs(self._few).split(target.verifier.rows)
            return all(looks_ordinary(target.subject.model, target.attack_model(None), self._ball, x) for x in parts)

        return target.random or not self._once("quick look", is_ordinary)

    def needs_every_check(self) -> bool:
        return len(self._order) >= _EXAMPLES_WORTH_EVERY_CHECK or self.looks_unusual()

    def passes_of_every_check(self) -> int:
        return len(self._checked) * (_PASSES_TO_CHECK_GRADIENTS + _PASSES_TO_CHOOSE_SURROGATES)

    def check_gradients(self, predictions: Tensor) -> checks.Flags:
        target, dtype = self._target, pgd_dtype(self._target.device)

        def check(generator: torch.Generator) -> checks.Flags:
            quick, plain = target.attack_model(dtype), target.attack_model(None)
            x, y = self._checked_examples(predictions)
            with self._showing_passes("checking gradients", _PASSES_TO_CHECK_GRADIENTS):
                return checks.check_gradients(quick, plain, target.verifier, target.threat, x, y, generator)

        return dict(self._once("checks", check, lambda: target.attack_model(dtype)))

    def choose_surrogates(self, predictions: Tensor) -> checks.Flags:
        """Set the target's `surrogates`, and flag a model whose own gradients do clearly worse than the best."""
        target = self._target

        def choose(generator: torch.Generator) -> dict[str, Any]:
            x, y = self._checked_examples(predictions)
            plain = target.attack_model(None)
            with self._showing_passes("trying surrogates", _PASSES_TO_CHOOSE_SURROGATES):
                return asdict(adapt(target.subject.model, plain, target.verifier, self._ball, x, y))

        found = self._once("surrogates", choose)
        target.surrogates = [Surrogate(**surrogate) for surrogate in found["surrogates"]]
        return checks.check_advantage(str(target.surrogates[0]), found["advantage"])

    def check_pgd(self, outcomes: dict[str, Outcome], best_known: Outcome, thorough: bool) -> checks.Flags:
        """Hold PGD-20 against the stronger attacks that ran, or against a short search on a few of its survivors."""
        target, pgd20 = self._target, outcomes["pgd20"]
        if stronger := [key for key in outcomes if attack_of(key).strength > attack_of("pgd20").strength]:
            if target.threat.has_search:  # It is expected to find far more, and the figure already counts that.
                return {}
            compared = pgd20.first(max(len(outcomes[key]) for key in stronger))
            broken = compared.count - best_known.first(len(compared)).count
            return checks.check_undercut(target.threat, compared.percent, compared.count, broken)

        survivors = self._order[pgd20.standing[self._order]]
        affordable = len(survivors) if thorough else len(survivors) // _QUICK_LOOK_AT_ONE_IN
        indices = survivors[: min(_SURVIVORS_SPOT_CHECKED, affordable)]
        if target.random or len(indices) < checks.FEWEST_BREAKS:
            return {}

        def search(generator: torch.Generator) -> list[bool]:
            attack_model = target.attack_model(pgd_dtype(target.device))
            x, y = target.subject.batch(indices)
            return short_search(attack_model, target.verifier, target.threat, x, y, generator).tolist()

        fallen = torch.tensor(self._once("spot check", search)) | ~best_known.standing[indices]
        return checks.check_undercut(target.threat, pgd20.percent, len(indices), int(fallen.sum()))

    def _inputs(self, indices: Tensor) -> Tensor:
        return self._target.subject.examples.inputs(indices)

    def _checked_examples(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions stand in for the labels, so that every example counts as classified correctly."""
        return self._inputs(self._checked), predictions[self._checked].to(self._target.device)

    @contextmanager
    def _showing_passes(self, label: str, passes_each: int) -> Iterator[None]:
        """Show a check's progress by counting its passes, since a check is one long batch."""
        total = passes_each * len(self._checked)
        task = self._progress.task(f"{label}, in passes", total)
        with task as advance, counting_passes(PassMeter(advance, total, passes_each=1).add):
            yield

    def _once(
        self, name: str, check: Callable[[torch.Generator], Any], prepare: Callable[[], object] = lambda: None
    ) -> Any:
        """Run a check, or read what it returned in an earlier evaluation."""

        def work(indices: Tensor, seed: int) -> SavedBatch:
            found = check(torch.Generator(self._target.device).manual_seed(seed))
            return SavedBatch(indices, indices, details={"found": found})

        (saved,) = self._batches.run(name, torch.arange(1), 1, work, prepare, label="checks")
        self.seconds += saved.details["seconds"]
        return saved.details["found"]
