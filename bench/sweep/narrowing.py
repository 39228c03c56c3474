"""The table that a contest prints as it goes, with a line for each pair in each round."""

from collections.abc import Sequence

from bench.leaderboards.comparisons import Comparison
from bench.progress import Progress

_PLOT_WIDTH = 21


class NarrowingTable:
    def __init__(self, progress: Progress, names: Sequence[str]) -> None:
        self._note, self._width = progress.note, max(map(len, ["Side", *names]))
        self._reach = 0.0  # The points at the ends of the plot. The first interval sets them for all.

    def add(self, name: str, comparison: Comparison, next_step: str | None) -> None:
        """Print one line. It ends with what the next round does for this pair, or else with the verdict."""
        if not self._reach:
            self._reach = max(1e-9, -comparison.low, comparison.high)
            self._note(f"\n{'Side':{self._width}}  Seeds  Points  {'Interval':^16}  {0:^{_PLOT_WIDTH}}".rstrip())
        interval = f"{comparison.low:+6.2f} to {comparison.high:+6.2f}"
        figures = f"{comparison.seeds:5}  {comparison.difference:+6.2f}  {interval}"
        ending = next_step or (comparison.verdict if comparison.decided or comparison.blocked else "open")
        self._note(f"{name:{self._width}}  {figures}  {self._plot(comparison)}  {ending}")

    def _plot(self, comparison: Comparison) -> str:
        low, zero, mean, high = map(self._place, (comparison.low, 0, comparison.difference, comparison.high))
        marks = dict.fromkeys(range(low, high + 1), "─")
        marks[zero] = "┼" if low <= zero <= high else "│"
        marks[mean] = "●"
        return "".join(marks.get(place, " ") for place in range(_PLOT_WIDTH))

    def _place(self, points: float) -> int:
        return round((max(-1, min(1, points / self._reach)) + 1) * (_PLOT_WIDTH - 1) / 2)
