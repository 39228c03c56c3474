"""Accuracy against the radius, at a few multiples of ε. A break holds at every larger radius."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from bench.evaluation.figures.figure import Figure, FigureTable, ResultFields, figure_flag
from bench.evaluation.figures.smallest import SmallestRadius, search_smallest, smallest_radii
from bench.records.result import Result
from bench.settings import radius_like, switch
from bench.suites import attack_of

if TYPE_CHECKING:
    from torch import Tensor

    from bench.evaluation.measurement import Measurement
    from bench.evaluation.outcomes import Outcome
    from bench.evaluation.target import Target

# Multiples of ε, the largest first.
_BELOW, _ABOVE = (0.75, 0.5, 0.25), (3, 2, 1.5)
_MOST_RADII_IN_A_TABLE = 8


@dataclass
class Curve(Figure):
    key, title, result_field, picture = "curve", "The curve", "curve", "curve"
    absence_is_in_identity = True

    curve: bool = figure_flag(False, switch, "plot accuracy from 0 to 3ε, by the fast attack (PGD-20 in --suite pgd)")

    def passes(self, target: Target, correct: int) -> int:
        return attack_of("fast").passes * correct

    def search(self, measurement: Measurement) -> None:
        """Where the model's gradients can be trusted, one search for the smallest breaks serves every radius."""
        from bench.attacks.smallest import can_search

        fast = measurement.findings.get("fast")
        sound = fast and fast.only_gradients and not measurement.flags
        searched_anyway = any(isinstance(figure, SmallestRadius) for figure in measurement.plan.figures)
        if sound and can_search(measurement.target.threat) and not searched_anyway:
            search_smallest(measurement, timed_as=self.key)

    def measure(self, measurement: Measurement) -> ResultFields:
        if not (eps := measurement.target.threat.eps):
            return {}
        clean, best_known = measurement.outcomes["clean"], measurement.best_known
        percents: dict[float, float] = {0: clean.percent, 1: best_known.percent}
        if (radii := smallest_radii(measurement)) is not None:
            attack = "fast"
            for factor in (*_BELOW, *_ABOVE):
                percents[factor] = 100 * sum(radius is None or radius > factor * eps for radius in radii) / len(radii)
        else:
            attack = "fast" if "fast" in measurement.outcomes else "pgd20"
            percents |= self._attack_in_turn(measurement, attack, _BELOW, clean, best_known.is_lower_than(clean))
            percents |= self._attack_in_turn(measurement, attack, _ABOVE, best_known, best_known.standing)
        factors = sorted(percents)
        # A random model's estimates can rise by chance.
        falling = accumulate((percents[factor] for factor in factors), min)
        points = [[factor * eps, percent] for factor, percent in zip(factors, falling, strict=True)]
        return {"curve": points, "curve_attack": attack}

    def _attack_in_turn(
        self, measurement: Measurement, key: str, factors: tuple[float, ...], before: Outcome, attacked: Tensor
    ) -> dict[float, float]:
        """Run an attack at each multiple of ε. Only the examples that it harmed go on to the next, smaller one."""
        from bench.evaluation.attacks import Fast, Pgd

        percents = {}
        for factor in factors:
            target = measurement.target.under(measurement.target.threat.scaled(factor))
            attack = Fast() if key == Fast.key else Pgd(target.threat)
            outcome = before
            for batch in measurement.run_verified(attack, target, attacked.nonzero()[:, 0]):
                outcome = outcome.lowered(batch.indices, batch.values)
                measurement.add_seconds(self.key, batch.details["seconds"])
            percents[factor] = outcome.percent
            attacked = outcome.is_lower_than(before)
        return percents

    @classmethod
    def table(cls, result: Result) -> FigureTable | None:
        if not 0 < len(result.curve) <= _MOST_RADII_IN_A_TABLE:
            return None
        radii = [radius_like(radius, result.threat.eps) for radius, _ in result.curve]
        return FigureTable(["ε", *radii], [["Accuracy (%)", *(f"{percent:.1f}" for _, percent in result.curve)]])

    @classmethod
    def draw(cls, result: Result, path: Path) -> None:
        if not result.curve or result.smallest:  # The smallest radii draw a finer curve.
            return
        from bench.evaluation.pictures import ROBUST, radius_plot

        radii, percents = zip(*result.curve, strict=True)
        attack = attack_of(result.curve_attack or "pgd20").name
        with radius_plot(result, path, radii[-1]) as panel:
            label = f"{attack}, with every break known at ε"
            panel.plot(radii, percents, "o-", color=ROBUST, label=label, clip_on=False)
            for radius, percent in result.curve:
                panel.annotate(
                    f"{percent:.1f}", (radius, percent), xytext=(4, 6), textcoords="offset points", color=ROBUST, size=9
                )
