"""Which columns of a table the breaks move. It stands in for the pictures that images get."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bench.evaluation.figures.figure import Figure, FigureTable, ResultFields
from bench.records.result import MovedColumn, Result
from bench.wording import counted

if TYPE_CHECKING:
    from bench.evaluation.measurement import Measurement

_COLUMNS_LISTED, _COLUMNS_DRAWN = 10, 25
_LONGEST_TITLE = 32


@dataclass
class MovedColumns(Figure):
    key, title, result_field, picture = "columns", "The columns that breaks move", "moved_columns", "columns"

    def is_asked(self) -> bool:
        return True

    def measure(self, measurement: Measurement) -> ResultFields:
        """Under ℓ∞ nearly every column moves about as far, so also measure how much each move matters.

        That is the margin which the model regains when the column alone is put back. On a linear model it is exact.
        """
        import torch

        subject, verifier = measurement.subject, measurement.target.verifier
        if not (measurement.breaks and subject.dataset and (table := subject.dataset.table)):
            return {}
        if measurement.plan.is_for_a_verdict:
            return {}
        broken = sorted(measurement.breaks)[: measurement.plan.pictured]
        x, y = subject.batch(torch.tensor(broken))
        points = torch.stack([measurement.breaks[example] for example in broken]).to(x.device)
        rival = verifier.logits(points).scatter(1, y[:, None], -torch.inf).argmax(1, keepdim=True)

        def margin(rows: torch.Tensor) -> float:
            logits = verifier.logits(rows)
            return float((logits.gather(1, y[:, None]) - logits.gather(1, rival)).mean())

        changes, at_the_breaks = (points - x).cpu(), margin(points)
        regained = {}
        for column in changes.any(0).nonzero()[:, 0].tolist():
            restored = points.clone()
            restored[:, column] = x[:, column]
            regained[column] = max(0.0, margin(restored) - at_the_breaks)
        titles, spans, total = table.inputs, table.spans, sum(regained.values()) or 1
        moved = []
        for column in sorted(regained, key=regained.__getitem__, reverse=True):
            moves = changes[:, column]
            raised, lowered = (round(100 * float(marks.float().mean()), 2) for marks in (moves > 0, moves < 0))
            size = float(moves[moves != 0].abs().mean()) * spans[column]
            effect = round(100 * regained[column] / total, 2)
            moved.append(MovedColumn(titles[column], effect, raised, lowered, float(f"{size:.4g}")))
        return {"moved_columns": moved}

    @classmethod
    def identity(cls, result: Result) -> list[object]:
        return []  # It only describes the breaks, which the outcomes already identify.

    @classmethod
    def table(cls, result: Result) -> FigureTable | None:
        if not (moved := result.moved_columns):
            return None
        rows = [
            [
                column.title,
                f"{column.effect:.1f}",
                _number(column.move),
                f"{column.raised:.0f}",
                f"{column.lowered:.0f}",
            ]
            for column in moved[:_COLUMNS_LISTED]
        ]
        broken = result.outcomes["clean"].count("1") - result.outcomes["best_known"].count("1")
        caption = f"The attacks broke {counted(broken, 'row')} by moving these columns. Moves are in the table's units."
        if len(moved) > len(rows):
            caption += f" The result lists all {len(moved):,}."
        return FigureTable(["Column", "Effect (%)", "Mean move", "Raised (%)", "Lowered (%)"], rows, caption)

    @classmethod
    def draw(cls, result: Result, path: Path) -> None:
        if not result.moved_columns:
            return
        from bench.figures import ROBUST, panels, save_figure
        from bench.leaderboards.text import plain

        shown = result.moved_columns[:_COLUMNS_DRAWN]
        figure, ((panel,),) = panels(rows=1, columns=1, width=7, height=1.6 + 0.22 * len(shown))
        bars = panel.barh(range(len(shown)), [column.effect for column in shown], color=ROBUST)
        panel.bar_label(bars, [f"±{_number(column.move)}" for column in shown], padding=3, size=8)
        titles = [plain(column.title)[:_LONGEST_TITLE] for column in shown]
        panel.set_yticks(range(len(shown)), titles, parse_math=False)
        panel.set_axisbelow(True)
        panel.set(xlabel="share of the effect (%), beside the mean move in the table's units", ylim=(len(shown), -1))
        panel.margins(x=0.15)
        panel.grid(False, axis="y")
        save_figure(path, figure, f"{result.name}: the columns that breaks move\n{result.threat.label}")


def _number(value: float) -> str:
    """Give three digits, with no exponent for a large value such as an income."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
