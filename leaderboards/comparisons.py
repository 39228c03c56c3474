"""One row against another: the difference, and the verdict that the evidence allows.

A comparison reads only its two rows and their study, so a pair has one interval wherever it is shown.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bench.leaderboards.checkpoints import CLEAN, PGD
from bench.leaderboards.differences import Contrast, Difference, Need, Sample, relative_drops
from bench.leaderboards.rows import Row
from bench.leaderboards.selection import fits
from bench.leaderboards.study import ERROR_RATE, FEWEST_SEEDS, ErrorRates, Study
from bench.leaderboards.text import signed
from bench.wording import counted

VERDICTS = BETTER, WORSE, EQUIVALENT, UNDECIDED = "better", "worse", "equivalent", "not distinguishable"
FLAGGED, TOO_FEW_SEEDS = "flagged", {1: "one seed", 2: "two seeds"}
_RELATIONS = {BETTER: "than", WORSE: "than", EQUIVALENT: "to", UNDECIDED: "from"}


def verdict_on(low: float, high: float, gap: float) -> str:
    if low > 0 or high < 0:
        return BETTER if low > 0 else WORSE
    return EQUIVALENT if -gap <= low and high <= gap else UNDECIDED


@dataclass(frozen=True)
class Comparison:
    row: Row
    control: Row
    attack: str  # the key of the outcomes that the verdict is about
    alone: bool = False  # the only question asked, which needs no plan to have the whole error rate
    weights_only: bool = False  # compare runs as fixed weights too

    @cached_property
    def study(self) -> Study:
        shared = [study for study in self.row.studies if study in self.control.studies]
        return next(filter(self._plans, shared), shared[0] if shared else Study())

    @cached_property
    def planned_as(self) -> tuple[str, str] | None:
        """Return the plan's words for the row and for its baseline, if the plan has this pair."""
        return self._plans(self.study)

    @property
    def planned(self) -> bool:
        return self.planned_as is not None

    @property
    def needs_trials(self) -> bool:
        return self.verdict == UNDECIDED and verdict_on(*self.contrast.without_headroom, self.study.gap) != UNDECIDED

    @property
    def exploratory(self) -> bool:
        return not self.planned and (bool(self.study.planned or self.study.earlier_attempts) or not self.alone)

    @cached_property
    def sides(self) -> tuple[Row, Row]:
        """A planned pair is compared on the seeds that both have, so a side that stopped early keeps its verdict."""
        rows = self.row, self.control
        shared = set.intersection(*({own.seed for own in row.checkpoints} for row in rows))
        if not self.planned or len(shared) < FEWEST_SEEDS or self.row.seeds == self.control.seeds:
            return rows
        row, control = (replace(r, checkpoints=[own for own in r.checkpoints if own.seed in shared]) for r in rows)
        return row, control

    @cached_property
    def _recipes(self) -> list[Row]:
        return [side for side in self.sides if not self.weights_only and (side.runs or side.checkpoints[1:])]

    @property
    def of_weights(self) -> bool:
        """About these very weights, with no claim about how they were trained."""
        return not self._recipes

    @cached_property
    def seeds(self) -> int:
        return min((len(side.checkpoints) for side in self._recipes), default=1)

    @property
    def obstacle(self) -> str:
        """Why there can be no verdict, if there cannot."""
        if self.row.flags or self.control.flags:
            return FLAGGED
        return "" if self.of_weights else TOO_FEW_SEEDS.get(self.seeds, "")

    @cached_property
    def contrast(self) -> Contrast:
        return self._contrast(*(side.sample(self.attack, fixed=side not in self._recipes) for side in self.sides))

    @cached_property
    def clean(self) -> Difference:
        """It carries no verdict, so its interval is a plain one."""
        treated, control = (side.sample(CLEAN, fixed=side not in self._recipes) for side in self.sides)
        return Contrast(treated, control, ErrorRates(ERROR_RATE, ERROR_RATE)).difference

    @cached_property
    def overfit(self) -> Difference | None:
        """In points of Overfit, if every seed has one."""
        samples = [self._overfit_sample(side) for side in self.sides]
        return self._contrast(samples[0], samples[1]).difference if samples[0] and samples[1] else None

    @property
    def overfit_verdict(self) -> str | None:
        """`better` is less Overfit."""
        return self._verdict(-self.overfit.high, -self.overfit.low) if self.overfit else None

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def baseline(self) -> str:
        return self.control.name

    @property
    def robust(self) -> Difference:
        return self.contrast.difference

    @property
    def difference(self) -> float:
        return self.robust.mean

    @property
    def low(self) -> float:
        return self.robust.low

    @property
    def high(self) -> float:
        return self.robust.high

    @property
    def accuracies(self) -> list[float]:
        return [side.scores[self.attack].mean for side in self.sides]

    @property
    def clean_accuracies(self) -> list[float]:
        return [side.scores[CLEAN].mean for side in self.sides]

    @property
    def verdict(self) -> str:
        return self._verdict(self.low, self.high)

    @property
    def decided(self) -> bool:
        return self.verdict in (BETTER, WORSE, EQUIVALENT)

    @cached_property
    def needs(self) -> list[Need]:
        return self.contrast.needs(self.study.gap) if self.verdict == UNDECIDED else []

    @property
    def to_settle(self) -> str:
        def more(need: Need) -> str:
            seeds = [counted(need.seeds, "seed")] * (need.seeds > self.contrast.seeds)
            return " and ".join(seeds + [counted(need.examples, "example")] * (need.examples > self.contrast.examples))

        easiest = max(abs(self.difference), self.study.gap - abs(self.difference))
        larger = [f" (for a gap of {need.gap:.1f})" for need in self.needs[:1] if need.gap > easiest]
        return " or ".join(map(more, self.needs)) + "".join(larger)

    @property
    def finding(self) -> str:
        """The verdict and its interval, in one sentence."""
        interval, gap = f"{signed(self.difference)} points ({signed(self.low)} to {signed(self.high)})", self.study.gap
        if self.obstacle:
            return f"{self.name} against {self.baseline}: {interval}, {self.verdict}."
        remarks = {
            f"within the gap of ±{gap:g}": max(self.high, -self.low) <= gap,
            "for these very weights": self.of_weights,
            "exploratory": self.exploratory,
        }
        said = "".join(f", {remark}" for remark, applies in remarks.items() if applies)
        return f"{self.name} is {self.verdict} {_RELATIONS[self.verdict]} {self.baseline}: {interval}{said}."

    @property
    def sentence(self) -> str:
        """The finding, with both rows' accuracies and what would settle an open question."""
        levels = {"Robust": self.accuracies, "clean": self.clean_accuracies}
        parts = [self.finding]
        if self.attack != CLEAN:
            parts.append("; ".join(f"{kind} {a:.2f}% against {b:.2f}%" for kind, (a, b) in levels.items()) + ".")
        parts += ["Train three seeds of each."] * (self.obstacle in TOO_FEW_SEEDS.values())
        parts += [f"About {self.to_settle} would settle it."] * bool(self.needs)
        return " ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        names = ("name", "baseline", "attack", "difference", "low", "high", "verdict", "of_weights", "sentence")
        return {name: getattr(self, name) for name in (*names, "exploratory")} | {
            "gap": self.study.gap,
            "seeds": len(self.sides[0].checkpoints),
            "baseline_seeds": len(self.sides[1].checkpoints),
            "examples": self.contrast.examples,
            "clean": vars(self.clean),
            "overfit": self.overfit and vars(self.overfit) | {"verdict": self.overfit_verdict},
            "to_settle": list(map(vars, self.needs)),
        }

    def _plans(self, study: Study) -> tuple[str, str] | None:
        for pair in study.planned:
            for row_words, control_words in (pair, pair[::-1]):
                if fits(row_words, self.row, study) and fits(control_words, self.control, study):
                    return row_words, control_words
        return None

    def _verdict(self, low: float, high: float) -> str:
        return f"no verdict: {self.obstacle}" if self.obstacle else verdict_on(low, high, self.study.gap)

    def _contrast(self, treated: Sample, control: Sample) -> Contrast:
        return Contrast(treated, control, self.study.error_rates(self.seeds, planned=self.planned))

    def _overfit_sample(self, side: Row) -> Sample | None:
        chosen = [own.outcomes.get(PGD, "") for own in side.checkpoints]
        last = [(run.last_outcomes or "")[: self.contrast.examples] for run in side.runs]
        if len(last) < len(chosen) or any(len(kept) != self.contrast.examples for kept in chosen + last):
            return None
        return Sample(relative_drops(chosen, last), side.seeds if side in self._recipes else ())
