"""A lower bound on the robust accuracy: the share of examples for which it is proved that no break exists."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bench.errors import RunError, UsageError
from bench.evaluation.figures.figure import Figure, ResultFields, figure_flag
from bench.records.result import Proved, Result
from bench.settings import switch
from bench.threats.balls import Ball
from bench.wording import counted

if TYPE_CHECKING:
    from torch import Tensor

    from bench.evaluation.batches import SavedBatch
    from bench.evaluation.measurement import Measurement
    from bench.evaluation.settings import EvalSettings
    from bench.evaluation.target import Target
    from bench.progress import Progress

# The examples with the widest margins are the likeliest to be proved. These few are picked from the first candidates.
_TRIED_FIRST, _CANDIDATES = 4, 128
# Proving stops if the bound is this many times too loose on all of those, or the second many times on two.
_HOPELESS_LOOSENESS, _PLAINLY_HOPELESS = 10, 1000
_MOST_VALUES = 2**24  # The bounds on this many values take about a gigabyte.
_RELUS_IN_A_BATCH, _LARGEST_BATCH = 50_000, 64  # A batch then takes a few seconds.


@dataclass
class Proof(Figure):
    key, title, result_field = "proofs", "The lower bound", "proved"

    prove: bool = figure_flag(False, switch, "also prove a lower bound on the robust accuracy of a small ReLU network")

    def prepare(self, target: Target, settings: EvalSettings, progress: Progress) -> None:
        import torch

        from bench.hardware.devices import generator_for
        from bench.proofs.prover import Prover

        if not isinstance(target.threat, Ball):
            raise UsageError(f"--prove serves ℓ∞, ℓ2 and ℓ1, but not {target.threat.label}. Leave it out.")
        x = target.subject.first(_TRIED_FIRST)
        self._threat, self._prover = target.threat, Prover(target.verifier, x[0])
        self._seconds_each, self._why_stopped = 0.0, None
        if self._prover.values > _MOST_VALUES:
            self._why_stopped = (
                f"Nothing was proved, since the network computes {self._prover.values:,} values for one example. "
                f"Proofs stop at {_MOST_VALUES:,}."
            )
        else:
            corners = target.threat.random_corner(x, generator_for(x.device, "proofs"))
            self._prover.check_against_model(torch.cat([corners, x]))
            self._try_the_likeliest(target, progress)
        if self._why_stopped:
            progress.note(self._why_stopped)

    def _try_the_likeliest(self, target: Target, progress: Progress) -> None:
        """Time a proof on this network, or find out that there will be none."""
        import torch

        tried, looseness = _with_widest_margins(target, torch.arange(len(target.subject.examples))), []
        with progress.task("looking for a bound", len(tried)) as advance:
            for index in tried[:, None]:
                began, (x, y) = time.perf_counter(), target.subject.batch(index)
                looseness.append(self._prover.attempt(self._threat, x, int(y)).looseness)
                advance(1)
                if looseness[-1] <= _HOPELESS_LOOSENESS:
                    self._seconds_each = time.perf_counter() - began
                    return
                if len(looseness) > 1 and min(looseness) > _PLAINLY_HOPELESS:
                    break
        if looseness:
            self._why_stopped = (
                f"Proving stopped after {counted(len(looseness), 'example')} with wide margins, since the bound would "
                f"be empty: it is over {_round_down(min(looseness))} times too loose. Proofs need a smaller network "
                "or a smaller ε."
            )

    def seconds(self, survivors: int) -> float:
        return self._seconds_each * survivors

    def measure(self, measurement: Measurement) -> ResultFields:
        from bench.proofs.tracing import refusal

        if measurement.target.random:
            raise refusal("gives different outputs for the same input")
        survived = measurement.best_known.standing
        stages: dict[int, int] = {}
        if self._why_stopped:
            measurement.notes[self.key] = [self._why_stopped]
        else:
            # No broken example can be proved. Those likeliest to expose a fault in the proofs are tried all the same.
            broken = (measurement.outcomes["clean"].standing & ~survived).nonzero()[:, 0]
            controls = self._prove(measurement, "control proofs", _with_widest_margins(measurement.target, broken))
            _check_none_is_broken(controls | _stages_in(measurement.saved_batches(self.key)), survived)
            stages = self._prove(measurement, self.key, survived.nonzero()[:, 0])
            measurement.notes[self.key] = [_described(stages, int(survived.sum()))]
        outcomes = "".join(str(int(example in stages)) for example in range(len(survived)))
        return {"proved": Proved(outcomes, 100 * len(stages) / len(outcomes))}

    def _prove(self, measurement: Measurement, name: str, indices: Tensor) -> dict[int, int]:
        """Return the examples that are proved, each with the number of the stage that did it."""
        import torch

        from bench.evaluation.batches import SavedBatch
        from bench.proofs.prover import STAGES

        def work(indices: Tensor, seed: int) -> SavedBatch:
            x, y = measurement.subject.batch(indices)
            attempts = (
                self._prover.attempt(self._threat, *example) for example in zip(x.split(1), y.tolist(), strict=True)
            )
            return SavedBatch(indices, torch.tensor([[None, *STAGES].index(found.proved_by) for found in attempts]))

        size = min(_LARGEST_BATCH, 1 + _RELUS_IN_A_BATCH // max(1, self._prover.relus))
        return _stages_in(measurement.run_batches(name, indices, size, work, timed_as=self.key))

    @classmethod
    def sentence(cls, result: Result) -> str | None:
        if not result.proved:
            return None
        low, high = result.proved.accuracy, result.accuracy["best_known"]
        return f"Robust accuracy lies between {low:.1f}% (proved) and {high:.1f}% (attacked)."

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        return {"proved": {"accuracy": result.proved.accuracy}} if result.proved else {}


def _with_widest_margins(target: Target, indices: Tensor) -> Tensor:
    """Pick a few of these examples: those that the model classifies correctly by the widest margin."""
    if not len(indices := indices[:_CANDIDATES]):
        return indices
    x, y = target.subject.batch(indices)
    top, classes = target.verifier.logits(x).topk(2)
    margins = ((top[:, 0] - top[:, 1]) * (classes[:, 0] == y)).cpu()
    widest = margins.argsort(descending=True, stable=True)[:_TRIED_FIRST]
    return indices[widest[margins[widest] > 0]].sort().values


def _described(stages: dict[int, int], survivors: int) -> str:
    from bench.proofs.prover import STAGES

    uses = [f"{count:,} by {STAGES[stage - 1]}" for stage, count in sorted(Counter(stages.values()).items())]
    sentence = f"Proofs cover {len(stages):,} of {counted(survivors, 'survivor')}"
    return f"{sentence}: {', '.join(uses)}." if uses else f"{sentence}."


def _round_down(looseness: float) -> str:
    return f"{10 ** int(math.log10(min(looseness, 1e9))):,}"


def _stages_in(saved: list[SavedBatch]) -> dict[int, int]:
    pairs = (zip(batch.indices.tolist(), batch.values.tolist(), strict=True) for batch in saved)
    return {example: stage for batch in pairs for example, stage in batch if stage}


def _check_none_is_broken(proved: dict[int, int], survived: Tensor) -> None:
    if broken := [example for example in proved if not survived[example]]:
        raise RunError(
            f"Example {broken[0]} was proved robust, and yet an attack broke it. So the proofs are unsound for this "
            "model, and no result is stored. Please report it, and evaluate without --prove meanwhile."
        )
