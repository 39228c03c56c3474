"""Clean and PGD-20 accuracy at each epoch that `--keep-every` kept. It shows overfitting, and selects nothing."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bench.evaluation.figures.figure import Figure, FigureTable, ResultFields, figure_flag
from bench.records.intervals import count_ones
from bench.records.result import Result
from bench.settings import switch
from bench.suites import attack_of

if TYPE_CHECKING:
    from bench.evaluation.measurement import Measurement
    from bench.evaluation.target import Target

_HEADINGS = {"clean": "Clean (%)", "pgd20": "PGD-20 (%)"}


@dataclass
class KeptEpochs(Figure):
    key, title, result_field, picture = "epochs", "The other epochs", "by_epoch", "epochs"
    absence_is_in_identity = True

    skip_epochs: bool = figure_flag(False, switch, "leave out the epochs that --keep-every kept")

    def is_asked(self) -> bool:
        return not self.skip_epochs

    def passes(self, target: Target, correct: int) -> int:
        run = target.subject.run
        return len(run.kept_epochs()) * attack_of("pgd20").passes * correct if run else 0

    def measure(self, measurement: Measurement) -> ResultFields:
        from bench.evaluation.runs import attack_other_epoch

        if not (run := measurement.subject.run):
            return {}
        by_epoch = []
        for epoch in run.kept_epochs():
            outcomes = attack_other_epoch(measurement, run.kept_checkpoint(epoch), f"Kept epoch {epoch}:")
            percents = {key: 100 * count_ones(kept) / len(kept) for key, kept in outcomes.items()}
            by_epoch.append({"epoch": epoch, **percents})
        return {"by_epoch": by_epoch or None}

    @classmethod
    def table(cls, result: Result) -> FigureTable | None:
        if not result.by_epoch:
            return None
        keys = [key for key in _HEADINGS if key in result.by_epoch[0]]
        rows = [[str(entry["epoch"]), *(f"{entry[key]:.2f}" for key in keys)] for entry in result.by_epoch]
        return FigureTable(["Kept epoch", *(_HEADINGS[key] for key in keys)], rows)

    @classmethod
    def draw(cls, result: Result, path: Path) -> None:
        if not result.by_epoch or not (run := result.training):
            return
        from bench.evaluation.pictures import CLEAN, OTHER, ROBUST, result_plot

        epochs = [entry["epoch"] for entry in result.by_epoch]
        with result_plot(result, path) as panel:
            for key, name, colour in [("clean", "clean", CLEAN), ("pgd20", "PGD-20", ROBUST)]:
                if key in result.accuracy:
                    percents = [entry[key] for entry in result.by_epoch]
                    panel.plot(epochs, percents, "o-", color=colour, markersize=4, label=name)
                    panel.plot(run.epoch, result.accuracy[key], "*", color=colour, mec="white", markersize=14)
            chosen = f"epoch {run.epoch}, chosen on validation"
            panel.axvline(run.epoch, color=OTHER, linestyle=":", linewidth=1, label=chosen)
            panel.set(xlabel="epoch", ylabel=f"test accuracy (%), {result.threat.label}")
            panel.set_xlim(0, 1.03 * max(entry["epoch"] for entry in run.history))
            panel.locator_params("x", integer=True)
