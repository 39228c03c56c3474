"""The mean over classes. It is shown with --balanced, and wherever one class dominates the examples."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bench.evaluation.figures.figure import Figure, ResultFields
from bench.records.result import Result

if TYPE_CHECKING:
    from bench.evaluation.measurement import Measurement


@dataclass
class MeanOverClasses(Figure):
    key, title, result_field = "balanced", "The mean over classes", "balanced"

    def is_asked(self) -> bool:
        return True

    def measure(self, measurement: Measurement) -> ResultFields:
        """Only record the choice, since the figure follows from the stored outcomes and labels."""
        run = measurement.subject.run
        if measurement.plan.settings.balanced or (run and run.config().settings.get("balanced")):
            return {"balanced": True}
        return {}

    @classmethod
    def sentence(cls, result: Result) -> str | None:
        if not (found := result.mean_over_classes) or not result.labels:
            return None
        sentence = f"Mean over classes: {found['accuracy']:.2f}% (95% interval {found['low']:.1f}–{found['high']:.1f})"
        if result.threat.eps:
            sentence += f", and {found['clean']:.2f}% clean"
        if result.balanced:
            return f"{sentence}. With --balanced, this is the figure that ranks and decides."
        share = max(Counter(result.labels.split()).values()) / result.examples
        return f"{sentence}. One class has {share:.0%} of the examples; --balanced ranks and decides by this figure."

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        return {"mean_over_classes": found} if (found := result.mean_over_classes) else {}
