"""For each example, the smallest radius at which a verified break was found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.evaluation.figures.figure import Figure, ResultFields, figure_flag
from bench.records.intervals import count_ones
from bench.records.result import Result
from bench.settings import radius_like, switch
from bench.suites import attack_of
from bench.wording import counted

if TYPE_CHECKING:
    from bench.evaluation.measurement import Measurement
    from bench.evaluation.settings import EvalSettings
    from bench.evaluation.target import Target
    from bench.progress import Progress


@dataclass
class SmallestRadius(Figure):
    key, title, result_field, picture = "smallest", "The smallest radii", "smallest", "curve"
    absence_is_in_identity = True

    smallest: bool = figure_flag(False, switch, "find each example's smallest breaking radius")

    def prepare(self, target: Target, settings: EvalSettings, progress: Progress) -> None:
        from bench.evaluation.attacks import Smallest

        Smallest().check(target)

    def passes(self, target: Target, correct: int) -> int:
        return attack_of("fast").passes * correct

    def search(self, measurement: Measurement) -> None:
        search_smallest(measurement, timed_as=self.key)

    def measure(self, measurement: Measurement) -> ResultFields:
        radii = smallest_radii(measurement)
        assert radii is not None
        if "curve" in measurement.figure_fields:
            return {"smallest": radii}
        return {"smallest": radii, "curve": whole_curve(radii), "curve_attack": "fast"}

    @classmethod
    def sentence(cls, result: Result) -> str | None:
        if not result.smallest:
            return None
        correct, median = counted(count_ones(result.outcomes["clean"]), "correct example"), result.smallest_median
        found = f"the median is {radius_like(median, result.threat.eps)}" if median else "under half were broken"
        return f"Smallest breaking radius found, over {correct}: {found}."

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        return {"smallest_median": result.smallest_median} if result.smallest else {}

    @classmethod
    def draw(cls, result: Result, path: Path) -> None:
        if not result.smallest:
            return
        from bench.evaluation.pictures import ROBUST, radius_plot

        radii, percents = zip(*whole_curve(result.smallest), strict=True)
        with radius_plot(result, path, radii[-1]) as panel:
            panel.step(radii, percents, where="post", color=ROBUST, label="by each example's smallest break")
            if median := result.smallest_median:
                label = f"median, {radius_like(median, result.threat.eps)}"
                panel.axvline(median, color=ROBUST, linestyle="--", linewidth=1, label=label)


def search_smallest(measurement: Measurement, timed_as: str) -> None:
    from bench.evaluation.attacks import Smallest

    measurement.run_search(Smallest(), timed_as)


def smallest_radii(measurement: Measurement) -> list[float | None] | None:
    """Return each example's radius, or None if `search_smallest` has not run.

    A misclassified example has 0, and an unbroken one None. A break by any attack at ε counts too.
    """
    if SmallestRadius.key not in measurement.searches:
        return None
    radii: list[float | None] = [None if right else 0.0 for right in measurement.outcomes["clean"].standing.tolist()]
    survived, eps = measurement.best_known.standing.tolist(), measurement.target.threat.eps
    for batch in measurement.searches[SmallestRadius.key]:
        for example, radius in zip(batch["examples"], batch["radii"], strict=True):
            radii[example] = radius if survived[example] else min(radius or eps, eps)
    return radii


def whole_curve(radii: Sequence[float | None]) -> list[list[float]]:
    """Return each radius at which the accuracy falls, with the percentage that is left from there on."""
    percent_left = {0.0: 100.0}
    for fallen, radius in enumerate(sorted(radius for radius in radii if radius is not None), start=1):
        percent_left[radius] = 100 * (len(radii) - fallen) / len(radii)
    return [[radius, percent] for radius, percent in percent_left.items()]
