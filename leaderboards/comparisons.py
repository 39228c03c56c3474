"""One row against another: the difference, and the verdict that the evidence allows.

A comparison reads only its two rows and their study, so a pair has one interval wherever it is shown.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from bench.leaderboards.averaging import other_average
from bench.leaderboards.checkpoints import CLEAN, PGD, PROVED
from bench.leaderboards.differences import Contrast, Difference, Need, Sample, relative_drops
from bench.leaderboards.rows import DIVERGED_FLAG, Row
from bench.leaderboards.selection import fits
from bench.leaderboards.study import ERROR_RATE, FEWEST_SEEDS, ErrorRates, Study
from bench.leaderboards.terms import remarks_on_terms, tuning_summary
from bench.leaderboards.text import joined, large, signed
from bench.records.result import Flag
from bench.wording import counted

VERDICTS = BETTER, WORSE, EQUIVALENT, UNDECIDED = "better", "worse", "equivalent", "not distinguishable"
# These are the obstacles to a verdict.
FLAGGED, DIVERGED = "flagged", "seeds diverged"
TOO_FEW_SEEDS = {1: "one seed", 2: "two seeds"}
_PREPOSITIONS = {BETTER: "than", WORSE: "than", EQUIVALENT: "to", UNDECIDED: "from"}


def verdict_on(low: float, high: float, gap: float) -> str:
    if low > 0:
        return BETTER
    if high < 0:
        return WORSE
    return EQUIVALENT if -gap <= low and high <= gap else UNDECIDED


@dataclass(frozen=True)
class Comparison:
    row: Row
    control: Row
    attack: str  # The key of the outcomes that the verdict is about.
    alone: bool = False  # It is the only question asked, so it needs no plan to have the whole error rate.
    weights_only: bool = False  # Runs are compared as fixed weights too.

    # The plan.

    @cached_property
    def study(self) -> Study:
        """Return the study that holds both rows, preferring one that plans this pair."""
        shared = [study for study in self.row.studies if study in self.control.studies]
        planning = [study for study in shared if self._words_in(study)]
        return (planning or shared or [Study()])[0]

    @cached_property
    def planned_as(self) -> tuple[str, str] | None:
        """Return the plan's words for the row and for its baseline, if the plan has this pair."""
        return self._words_in(self.study)

    @property
    def planned(self) -> bool:
        """A plan is about one figure. To judge its pair by another is to ask a further question."""
        return self.planned_as is not None and self.balanced == self.study.balanced and self.attack != PROVED

    @property
    def balanced(self) -> bool:
        """Return whether accuracy is the mean over classes."""
        return bool(self.row.classes)

    @property
    def condition(self) -> str:
        """Name the data set and network, if the plan asks its question on several."""
        return self.study.conditions.get(self.planned_as[0], "") if self.planned_as else ""

    @property
    def as_asked(self) -> tuple[str, str]:
        """Return the plan's words for both sides, without those for the data set and network."""
        row_words, control_words = self.planned_as or (self.name, self.baseline)
        return self.study.asked.get(row_words, row_words), self.study.asked.get(control_words, control_words)

    @property
    def side_names(self) -> tuple[str, str]:
        """Name both sides for a sentence that names the network itself."""
        if not self.condition:
            return self.name, self.baseline
        return self.row.side_name or self.name, self.control.side_name or self.baseline

    @property
    def lacked_part(self) -> str:
        """Return the words of --ablate by which the row differs from its baseline, if the pair is of an ablation."""
        lacking = (part for part, side in self.study.ablation.items() if side == self.as_asked[0])
        return next(lacking, "") if self.planned_as else ""

    @property
    def variant(self) -> str:
        """Name the row of an ablation without its method, as in "without share"."""
        return self.side_names[0].removeprefix(f"{self.as_asked[1]} ")

    @property
    def exploratory(self) -> bool:
        is_only_question = self.alone and not self.study.planned and not self.study.earlier_attempts
        return not self.planned and not is_only_question

    def _words_in(self, study: Study) -> tuple[str, str] | None:
        for pair in study.planned:
            for row_words, control_words in (pair, pair[::-1]):
                if fits(row_words, self.row, study) and fits(control_words, self.control, study):
                    return row_words, control_words
        return None

    # The evidence.

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def baseline(self) -> str:
        return self.control.name

    @cached_property
    def sides(self) -> tuple[Row, Row]:
        """A planned pair is compared on the seeds that both have, so a side that stopped early keeps its verdict."""
        shared = set(self.row.seeds) & set(self.control.seeds)
        if not self.planned or len(shared) < FEWEST_SEEDS or self.row.seeds == self.control.seeds:
            return self.row, self.control

        def on_shared_seeds(row: Row) -> Row:
            return replace(row, checkpoints=[checkpoint for checkpoint in row.checkpoints if checkpoint.seed in shared])

        return on_shared_seeds(self.row), on_shared_seeds(self.control)

    @cached_property
    def _recipes(self) -> list[Row]:
        """List the sides that stand for a way of training, and so have seed noise. The others are fixed weights."""
        if self.weights_only:
            return []
        return [side for side in self.sides if side.runs or len(side.checkpoints) > 1]

    @property
    def of_weights(self) -> bool:
        """Return whether the verdict is about these very weights, with no claim about how they were trained."""
        return not self._recipes

    @cached_property
    def seeds(self) -> int:
        return min((len(side.checkpoints) for side in self._recipes), default=1)

    @cached_property
    def contrast(self) -> Contrast:
        return Contrast(*self._samples(self.attack), self._error_rates)

    @cached_property
    def clean(self) -> Difference:
        """Clean accuracy carries no verdict, so its interval is a plain one."""
        return Contrast(*self._samples(CLEAN), ErrorRates(ERROR_RATE, ERROR_RATE)).difference

    @cached_property
    def overfit(self) -> Difference | None:
        """Return the difference in points of Overfit, if every seed has that figure."""
        treated, control = (self._overfit_sample(side) for side in self.sides)
        return Contrast(treated, control, self._error_rates).difference if treated and control else None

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
    def _error_rates(self) -> ErrorRates:
        return self.study.error_rates(self.seeds, planned=self.planned)

    def _samples(self, attack: str) -> tuple[Sample, Sample]:
        treated, control = (side.sample(attack, fixed=side not in self._recipes) for side in self.sides)
        return treated, control

    def _overfit_sample(self, side: Row) -> Sample | None:
        examples = self.contrast.examples
        at_chosen_epoch = [checkpoint.outcomes.get(PGD, "") for checkpoint in side.checkpoints]
        at_last_epoch = [(run.last_outcomes or "")[:examples] for run in side.runs]
        if self.balanced or len(at_last_epoch) < len(at_chosen_epoch):
            return None
        if any(len(outcomes) != examples for outcomes in at_chosen_epoch + at_last_epoch):
            return None
        return Sample(relative_drops(at_chosen_epoch, at_last_epoch), side.seeds if side in self._recipes else ())

    # The verdict.

    @property
    def obstacle(self) -> str:
        """Say why there can be no verdict. It is empty if there can be one."""
        return self._obstacle(self.low, self.high, [*self.row.doubts, *self.control.doubts])

    @property
    def blocked(self) -> bool:
        """Return whether there is an obstacle that no further seeds or trials would remove."""
        return self.obstacle in (FLAGGED, DIVERGED)

    @property
    def verdict(self) -> str:
        return f"no verdict: {self.obstacle}" if self.obstacle else verdict_on(self.low, self.high, self.study.gap)

    @property
    def decided(self) -> bool:
        return self.verdict in (BETTER, WORSE, EQUIVALENT)

    @property
    def overfit_verdict(self) -> str | None:
        """Judge Overfit, of which less is `better`. It is measured under PGD, so a flag on PGD prevents a verdict."""
        if not self.overfit:
            return None
        low, high = -self.overfit.high, -self.overfit.low
        doubts = [flag for flag in [*self.row.flags, *self.control.flags] if flag.doubts(PGD)]
        obstacle = self._obstacle(low, high, doubts)
        return f"no verdict: {obstacle}" if obstacle else verdict_on(low, high, self.study.gap)

    def _obstacle(self, low: float, high: float, doubts: Sequence[Flag]) -> str:
        if any(flag.code != DIVERGED_FLAG for flag in doubts):
            return FLAGGED
        if self.of_weights:
            return ""
        # Survivors flatter their side. So a side that lost seeds can still be found worse, but nothing else.
        if (self.row.lost and high >= 0) or (self.control.lost and low <= 0):
            return DIVERGED
        return TOO_FEW_SEEDS.get(self.seeds, "")

    # What would settle an open question.

    @cached_property
    def needs(self) -> list[Need]:
        return self.contrast.needs(self.study.gap) if self.verdict == UNDECIDED else []

    @property
    def needs_trials(self) -> bool:
        """Return whether the question is open only because of what more tuning might give a side."""
        return bool(self._sides_to_tune)

    @property
    def _sides_to_tune(self) -> list[Row]:
        if self.verdict != UNDECIDED:
            return []
        apart_from_tuning = verdict_on(*self.contrast.without_headroom, self.study.gap)
        could_overturn = {BETTER: [self.control], WORSE: [self.row], EQUIVALENT: [self.row, self.control]}
        return [side for side in could_overturn.get(apart_from_tuning, []) if side.headroom]

    @property
    def to_settle(self) -> str:
        """Say what an open question needs. It is empty for any other."""
        if self.verdict != UNDECIDED:
            return ""
        if self.needs_trials:
            return f"more trials of {joined([side.name for side in self._sides_to_tune])}"
        if not self.needs and any(side.headroom for side in self._recipes):
            return "more trials, and then more seeds"  # Seeds and examples take nothing off the headroom.
        if not self.needs:
            return "far more examples" if self.of_weights else "far more seeds and examples"
        options = " or ".join(map(self._in_words, self.needs))
        easiest_gap = max(abs(self.difference), self.study.gap - abs(self.difference))
        if self.needs[0].gap > easiest_gap:
            return f"{options} (for a gap of {self.needs[0].gap:.1f})"
        return options

    def _in_words(self, need: Need) -> str:
        amounts = []
        if need.seeds > self.contrast.seeds:
            short = [side.name for side in self._recipes if len(side.checkpoints) < need.seeds]
            amounts.append(f"{counted(need.seeds, 'seed')} of {short[0] if len(short) == 1 else 'each'}")
        if need.examples > self.contrast.examples:
            amounts.append(counted(need.examples, "example"))
        return " and ".join(amounts)

    # In words.

    @property
    def finding(self) -> str:
        """State the verdict and its interval in one sentence, with whatever must not be left out of a quotation."""
        interval = f"{signed(self.difference)} points ({signed(self.low)} to {signed(self.high)})"
        name, baseline = self.side_names
        where = f" on {self.condition}" if self.condition else ""
        if self.obstacle:
            claim = f"{name} against {baseline}{where}: {interval}, {self.verdict}"
        else:
            claim = f"{name} is {self.verdict} {_PREPOSITIONS[self.verdict]} {baseline}{where}: {interval}"
            claim = ", ".join([claim, *self._scope()])
        return "; ".join([claim, *self.caveats()]) + "."

    @property
    def sentence(self) -> str:
        """State the finding, both sides' accuracies and costs, and what would settle an open question."""
        sentences = [self.finding]
        if self.attack != CLEAN:
            robust, clean = (
                f"{first:.2f}% against {second:.2f}%" for first, second in (self.accuracies, self.clean_accuracies)
            )
            sentences.append(f"{'Proved' if self.attack == PROVED else 'Robust'} {robust}; clean {clean}.")
        if other_way := self._averaged_the_other_way():
            sentences.append(other_way)
        if self.row.passes and self.control.passes:
            sentences.append(
                f"One training takes {large(self.row.passes)} passes against {large(self.control.passes)}."
            )
        if self.obstacle in TOO_FEW_SEEDS.values():
            sentences.append("Train three seeds of each.")
        elif self.needs and not self.needs_trials:
            sentences.append(f"About {self.to_settle} would settle it.")
        elif self.to_settle:
            sentences.append(f"It would take {self.to_settle} to settle it.")
        return " ".join(sentences)

    def _averaged_the_other_way(self) -> str:
        """Where one class dominates, neither the plain accuracy nor the mean over classes may stand alone."""
        scores = [other_average(side, self.attack) for side in self.sides]
        figures = " against ".join(f"{score.mean:.2f}%" for score in scores if score)
        if not all(scores):
            return ""
        return f"Over all examples, {figures}." if self.balanced else f"In the mean over classes, {figures}."

    def _scope(self) -> Iterator[str]:
        if self.attack == PROVED:
            yield "in proved accuracy (a lower bound)"
        if self.balanced:
            yield "in the mean over classes"
        if max(self.high, -self.low) <= self.study.gap:
            yield f"within the gap of ±{self.study.gap:g}"
        if self.of_weights:
            yield "for these very weights"
        if self.exploratory:
            yield "exploratory"
        if self.planned and self.study.spent_attempts:
            yield f"allowing for {counted(len(self.study.spent_attempts), 'earlier attempt')}"

    @property
    def costs_clean_accuracy(self) -> bool:
        """Return whether the more robust side has clearly less clean accuracy."""
        return (self.verdict == BETTER and self.clean.high < 0) or (self.verdict == WORSE and self.clean.low > 0)

    def caveats(self, *, with_settings: bool = True) -> Iterator[str]:
        """Yield the clauses without which the verdict would mislead, perhaps without the tuned and fixed values."""
        if self.attack != CLEAN and self.costs_clean_accuracy:
            payer = f"{self.name} pays for it" if self.verdict == BETTER else f"{self.baseline} pays for its lead"
            yield f"{payer} with {abs(self.clean.mean):.2f} points of clean accuracy"
        if self.of_weights:
            return
        for side in (self.row, self.control):
            if side.lost:
                share = f"{len(side.lost)} of the {len(side.lost) + len(side.checkpoints)} seeds"
                yield f"the figures leave out {share} of {side.name}, which diverged or failed"
        yield from remarks_on_terms(self.row, self.control, with_settings=with_settings)

    def to_dict(self) -> dict[str, Any]:
        rows = (self.row, self.control)
        return {
            "name": self.name,
            "baseline": self.baseline,
            "attack": self.attack,
            "balanced": self.balanced,
            "condition": self.condition,
            "difference": self.difference,
            "low": self.low,
            "high": self.high,
            "verdict": self.verdict,
            "of_weights": self.of_weights,
            "sentence": self.sentence,
            "exploratory": self.exploratory,
            "gap": self.study.gap,
            "seeds": len(self.sides[0].checkpoints),
            "baseline_seeds": len(self.sides[1].checkpoints),
            "examples": self.contrast.examples,
            "clean": asdict(self.clean),
            "overfit": asdict(self.overfit) | {"verdict": self.overfit_verdict} if self.overfit else None,
            "to_settle": [asdict(need) for need in self.needs],
            "needs_trials": self.needs_trials,
            "earlier_attempts": len(self.study.spent_attempts) if self.planned else 0,
            "lacked_part": self.lacked_part,
            "diverged": {row.name: [run.seed for run in row.lost] for row in rows},
            "tuning": {row.name: tuning_summary(row) for row in rows},
            "passes": {row.name: row.passes for row in rows},
        }
