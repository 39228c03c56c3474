"""Whether a published accuracy stands, given the breaks that were found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from bench.evaluation.figures.figure import Figure, ResultFields, figure_flag
from bench.records.intervals import count_ones, wilson
from bench.records.result import Claim, Result
from bench.settings import number

if TYPE_CHECKING:
    from bench.evaluation.measurement import Measurement

_MEANINGS = {
    "consistent": "is consistent with it",
    "refuted": "is refuted: too many examples were broken for it to stand",
    "not reached": "is not reached: more examples survived here, so a stronger attack may be behind the claim",
}


def _percentage(value: Any) -> float:
    typed = str(value).strip().replace(",", ".")
    percent: float = number(0, 100)(typed.removesuffix("%"))
    if 0 < percent < 1 and not typed.endswith("%"):
        raise ValueError(f"Give a percentage: {100 * percent:g}, or {percent:g}% if you mean that.")
    return percent


@dataclass
class PublishedClaim(Figure):
    key, title, result_field = "claim", "The claim", "claim"
    serves_one_evaluation = True

    claim: float | None = figure_flag(None, _percentage, "say whether this published accuracy, in percent, stands")

    def measure(self, measurement: Measurement) -> ResultFields:
        assert self.claim is not None
        outcomes = measurement.verdicts()["best_known"]
        survivors, attacked = count_ones(outcomes), len(outcomes)
        is_random = measurement.target.random
        # A random model's accuracy is an estimate even on the whole test set.
        test_set = None if is_random else measurement.subject.test_set_size
        verdict = _verdict(self.claim, survivors, attacked, test_set)

        as_sample = _verdict(self.claim, survivors, attacked, None)
        as_whole = _verdict(self.claim, survivors, attacked, attacked)
        if test_set == attacked and verdict != as_sample:
            measurement.notes[self.key] = [
                f"All {attacked:,} test examples were attacked, so there is no sampling error to allow for.",
                "If they are only a sample of the claim's own test set, the claim is consistent with them.",
            ]
        elif verdict == "consistent" and as_whole == "refuted" and not is_random:
            measurement.notes[self.key] = [
                f"The {attacked:,} examples are taken for a sample of the claim's test set.",
                "If the claim is about these very examples, the breaks refute it.",
            ]
        return {"claim": Claim(self.claim, verdict)}

    @classmethod
    def identity(cls, result: Result) -> list[object]:
        """The verdict follows from the flag and the outcomes, which name the result already."""
        return []

    @classmethod
    def sentence(cls, result: Result) -> str | None:
        return f"The claim of {result.claim.value:g}% {_MEANINGS[result.claim.verdict]}." if result.claim else None

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        return {"claim": asdict(result.claim)} if result.claim else {}


def _verdict(claim: float, survivors: int, attacked: int, test_set: int | None) -> str:
    """Judge a claim about a test set of this size, which is None where it is unknown."""
    low, high = _accuracy_on_test_set(survivors, attacked, test_set)
    if low <= claim <= high or abs(claim - 100 * survivors / attacked) <= _rounding(claim):
        return "consistent"
    return "refuted" if claim > high else "not reached"


def _accuracy_on_test_set(survivors: int, attacked: int, test_set: int | None) -> tuple[float, float]:
    """Return a 95% interval for the accuracy on the whole test set. Only the examples left out are uncertain."""
    share = survivors / attacked
    if test_set is None:
        return wilson(share, attacked)
    if not (left_out := test_set - attacked):
        return 100 * share, 100 * share
    # This is the finite population correction, written as the size of an equally telling sample.
    low, high = wilson(share, attacked * (test_set - 1) / left_out)
    return max(low, 100 * survivors / test_set), min(high, 100 * (survivors + left_out) / test_set)


def _rounding(claim: float) -> float:
    """Return half a unit of the claim's last digit, since a paper's 53.4 may stand for 53.36."""
    decimals = max(0, -int(Decimal(repr(claim)).normalize().as_tuple().exponent))
    return 0.5 / 10.0**decimals + 1e-9
