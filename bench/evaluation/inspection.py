"""Running the checks of `bench.attacks.checks` on a target, each once, saved like any batch."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from bench.attacks import checks
from bench.attacks.adaptation import adapt, looks_ordinary
from bench.attacks.fast import short_search
from bench.attacks.surrogates import Surrogate
from bench.data.split import representative_order
from bench.evaluation.batches import Batches, SavedBatch
from bench.evaluation.outcomes import Outcome
from bench.evaluation.target import Target
from bench.hardware.tuning import pgd_dtype
from bench.models.python_state import generators_state, python_state
from bench.suites import attack_of

_CHECKED, _SPOT_CHECKED = 32, 64
# A test set this large gets every check. A smaller one gets a quick look at one example in so many, and the checks only
# if that finds anything unusual, so that they stay a small share of PGD-20.
_EXAMPLES_WORTH_EVERY_CHECK, _ONE_IN, _FEWEST = 1000, 16, 2


class Inspection:
    """It also tells the target what the attacks must know of the model."""

    def __init__(self, target: Target, batches: Batches) -> None:
        self._target, self._batches = target, batches
        self.seconds = 0.0
        self._order = representative_order(target.subject.examples.labels.cpu())
        self._few = self._order[: min(max(len(self._order) // _ONE_IN, _FEWEST), _CHECKED)]
        self._thorough = len(self._order) >= _EXAMPLES_WORTH_EVERY_CHECK

    def outputs(self) -> checks.Flags:
        target = self._target

        def check(generator: torch.Generator) -> checks.Flags:
            before = generators_state(), python_state(target.subject.model)
            flags = checks.check_outputs(target.verifier, self._inputs(self._few))
            if (generators_state(), python_state(target.subject.model)) != before:  # it draws, perhaps to rare effect
                flags |= checks.check_outputs(target.verifier, self._inputs(self._order.repeat(_CHECKED)[:_CHECKED]))
            return flags

        flags = self._once("outputs", check)
        target.random = "random_output" in flags
        return dict(flags)

    def gradients(self, predictions: Tensor) -> checks.Flags:
        target, dtype = self._target, pgd_dtype(self._target.device)

        def examples() -> tuple[Tensor, Tensor]:
            return self._inputs(self._order[:_CHECKED]), predictions[self._order[:_CHECKED]].to(target.device)

        def quick_look(generator: torch.Generator) -> bool:
            parts = self._inputs(self._few).split(target.verifier.rows)
            return all(looks_ordinary(target.subject.model, target.attack_model(None), target.threat, x) for x in parts)

        def check(generator: torch.Generator) -> checks.Flags:
            attack_models = target.attack_model(dtype), target.attack_model(None)
            return checks.check_gradients(*attack_models, target.verifier, target.threat, *examples(), generator)

        def surrogates(generator: torch.Generator) -> dict[str, Any]:
            return asdict(
                adapt(target.subject.model, target.attack_model(None), target.verifier, target.threat, *examples())
            )

        self._thorough = self._thorough or target.random or not self._once("quick look", quick_look)
        if not self._thorough:
            return {}
        flags, found = (
            self._once("checks", check, lambda: target.attack_model(dtype)),
            self._once("surrogates", surrogates),
        )
        target.surrogates = [Surrogate(**surrogate) for surrogate in found["surrogates"]]
        return dict(flags) | checks.check_advantage(str(target.surrogates[0]), found["advantage"])

    def adapt_if_unusual(self, predictions: Tensor) -> bool:
        """Take only the quick look, and choose surrogates if it finds anything unusual. Return whether it did."""
        self._thorough = False
        self.gradients(predictions)
        return self._thorough

    def pgd(self, outcomes: dict[str, Outcome], best_known: Outcome) -> checks.Flags:
        """Hold PGD-20 against the stronger attacks that ran, or against a short search on a few of its survivors."""
        target, pgd20 = self._target, outcomes["pgd20"]
        if stronger := [key for key in outcomes if attack_of(key).strength > attack_of("pgd20").strength]:
            compared = pgd20.first(max(len(outcomes[key]) for key in stronger))
            broken = compared.count - best_known.first(len(compared)).count
            return checks.check_undercut(target.threat, compared.percent, compared.count, broken)
        survivors = self._order[pgd20.standing[self._order]]
        indices = survivors[: min(_SPOT_CHECKED, len(survivors) // (1 if self._thorough else _ONE_IN))]
        if target.random or len(indices) < checks.FEWEST_BREAKS:
            return {}

        def check(generator: torch.Generator) -> list[bool]:
            attack_model, (x, y) = target.attack_model(pgd_dtype(target.device)), target.subject.batch(indices)
            return short_search(attack_model, target.verifier, target.threat, x, y, generator).tolist()

        fallen = torch.tensor(self._once("spot check", check)) | ~best_known.standing[indices]
        return checks.check_undercut(target.threat, pgd20.percent, len(indices), int(fallen.sum()))

    def _inputs(self, indices: Tensor) -> Tensor:
        return self._target.subject.examples.inputs(indices)

    def _once(
        self, name: str, check: Callable[[torch.Generator], Any], prepare: Callable[[], object] = lambda: None
    ) -> Any:
        def work(indices: Tensor, seed: int) -> SavedBatch:
            found = check(torch.Generator(self._target.device).manual_seed(seed))
            return SavedBatch(indices, indices, details={"found": found})

        (saved,) = self._batches.run(name, torch.arange(1), 1, work, prepare, "checks")
        self.seconds += saved.details["seconds"]
        return saved.details["found"]
