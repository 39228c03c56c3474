"""How often an attack can drive an example to a chosen class. This is no accuracy, and it never ranks."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from bench.errors import UsageError
from bench.evaluation.figures.figure import Figure, ResultFields, figure_flag
from bench.records.result import Result, TargetedSuccess
from bench.settings import text
from bench.wording import counted, did_you_mean, listing

if TYPE_CHECKING:
    from torch import Tensor

    from bench.evaluation.measurement import Measurement
    from bench.evaluation.settings import EvalSettings
    from bench.evaluation.subject import Subject
    from bench.evaluation.target import Target
    from bench.progress import Progress

_RANDOM = "random"


@dataclass
class Targets(Figure):
    key, title, result_field = "targeted", "The targeted attack", "targeted"
    absence_is_in_identity = True

    target: str | None = figure_flag(
        None, lambda value: text(str(value)), "also aim at this class, at random ones, or at a column of --labels"
    )

    def column(self, class_names: list[str] | None) -> str | None:
        """Return the column of --labels that the flag must mean, if it names neither a class nor random ones."""
        if self.target and not self._is_random() and _class_named(self.target, class_names) is None:
            return self.target
        return None

    def prepare(self, target: Target, settings: EvalSettings, progress: Progress) -> None:
        from bench.evaluation.attacks import Targeted

        self._attack = Targeted(self._goals(target.subject, settings.seed))
        self._attack.prepare(target)

    def passes(self, target: Target, correct: int) -> int:
        return self._attack.passes() * len(target.subject.examples)

    def search(self, measurement: Measurement) -> None:
        measurement.run_search(self._attack, timed_as=self.key)

    def measure(self, measurement: Measurement) -> ResultFields:
        batches = measurement.searches[self._attack.key]
        examples = sum(batch["examples"] for batch in batches)
        reached = sum(batch["reached"] for batch in batches)
        return {"targeted": TargetedSuccess(str(self.target), 100 * reached / examples, examples)}

    def _is_random(self) -> bool:
        return str(self.target).strip().lower() == _RANDOM

    def _goals(self, subject: Subject, seed: int) -> Tensor:
        """Return the class at which the attack on each example aims."""
        import torch

        from bench.hardware.devices import generator_for

        labels, names, word = subject.examples.labels, subject.class_names, str(self.target)
        if subject.examples.targets is not None:
            return subject.examples.targets
        if (label := _class_named(word, names)) is not None:
            return torch.full_like(labels, label)
        if self._is_random():
            shifts = torch.randint(1, subject.outputs, labels.shape, generator=generator_for("cpu", seed, "goals"))
            return (labels.cpu() + shifts) % subject.outputs
        raise UsageError(
            f"--target takes a class's number or name, {_RANDOM}, or a column of --labels, "
            f"and {word!r} is none of them.{did_you_mean(word, [_RANDOM, *(names or [])])}"
        )

    @classmethod
    def sentence(cls, result: Result) -> str | None:
        if not (found := result.targeted):
            return None
        examples = f"{counted(found.examples, 'example')} whose label is another class"
        return f"Driven to the target ({found.target}): {found.success:.2f}% of the {examples}."

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        return {"targeted": asdict(result.targeted)} if result.targeted else {}


def _class_named(word: str, names: list[str] | None) -> int | None:
    """Find a class by its number, by its name, or by one of the synonyms that its name lists."""
    if word.strip().isdecimal():
        return int(word)
    wanted, spellings = word.strip().casefold(), [name.casefold() for name in names or []]
    labels = [label for label, name in enumerate(spellings) if wanted == name]
    if not labels:
        labels = [label for label, name in enumerate(spellings) if wanted in name.split(", ")]
    if len(labels) > 1:
        numbers = listing([str(label) for label in labels])
        raise UsageError(f"Several classes are called {word!r}. Give the number of one: {numbers}.")
    return labels[0] if labels else None
