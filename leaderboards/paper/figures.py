"""A paper's figures: the boards' plots without their titles, which go into LaTeX's captions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from bench.leaderboards.boards import Board
from bench.leaderboards.paper.groups import Group, comparison_names
from bench.leaderboards.paper.typesetting import COLUMN_WIDTH, PAGE_WIDTH, breakable
from bench.leaderboards.render.chart import Panel, Plot
from bench.leaderboards.render.plots import accuracy_plots, intervals_plot
from bench.leaderboards.render.styles import row_styles
from bench.leaderboards.render.tuning import tuning_plot
from bench.leaderboards.text import once_each

_POINTS_PER_INCH = 72.27
_MOST_ROWS = 20  # More would not be legible.
_MOST_ROWS_IN_A_COLUMN = 6
_LONGEST_NAME_IN_A_COLUMN = 32


@dataclass(frozen=True)
class Figure:
    name: str
    plot: Plot  # It has no title and no caption.
    caption: str

    @property
    def file(self) -> str:
        return f"figures/{self.name}.pdf"

    @property
    def is_wide(self) -> bool:
        first, *others = self.plot.panels
        longest = max(len(series.name) for series in first.series)
        return bool(others) or len(first.series) > _MOST_ROWS_IN_A_COLUMN or longest > _LONGEST_NAME_IN_A_COLUMN

    @property
    def inches(self) -> float:
        """Return the width at which it is drawn. It is included at that size, so its type stays at 9 points."""
        return round((PAGE_WIDTH if self.is_wide else COLUMN_WIDTH) / _POINTS_PER_INCH - 0.01, 2)

    @property
    def latex(self) -> str:
        environment = "figure*" if self.is_wide else "figure"
        lines = [rf"\begin{{{environment}}}[tp]", r"\centering", rf"\includegraphics{{{self.file}}}"]
        lines += [rf"\caption{{{breakable(self.caption)}}}\label{{fig:{self.name}}}", rf"\end{{{environment}}}"]
        return "\n".join(lines) + "\n"


def paper_figures(boards: Sequence[Board], groups: Sequence[Group]) -> Iterator[Figure]:
    styles = row_styles(boards)
    places = [group.heading for group in groups for _ in group.pairs]
    pairs = [pair for group in groups for pair in group.pairs]
    names, baseline = comparison_names(boards, pairs)
    labels = [f"{name} ({place})" if place else name for name, place in zip(names, places, strict=True)]
    if plot := intervals_plot(pairs, labels, styles):
        # The table of differences has the figures that a leaderboard prints beside each interval.
        (panel,) = plot.panels
        bare = replace(panel, series=[replace(series, label="") for series in panel.series])
        title = "Differences in robust accuracy" if any(board.eps for board in boards) else "Differences in accuracy"
        yield _figure(
            "differences", replace(plot, title=f"{title} from {baseline}" if baseline else title, panels=[bare])
        )
    for board in boards:
        shown = {
            row.name: f"{name}, {group.network}" if group.network else name
            for group in groups
            if group.board is board
            for name, row in group.rows.items()
        }
        for plot in filter(None, [*accuracy_plots(board, styles), tuning_plot(board, styles)]):
            caption = (
                f"On {plot.caption}" if plot.caption.startswith(board.title) else f"On {board.title}. {plot.caption}"
            )
            if details := next(group.details for group in groups if group.board is board):
                caption += f" Every row has {details}."
            panels = [_renamed(panel, shown) for panel in plot.panels]
            yield _figure(PurePosixPath(plot.file).stem, replace(plot, caption=caption, panels=panels))


def _renamed(panel: Panel, names: Mapping[str, str]) -> Panel:
    """A line that joins several rows keeps its own name."""
    return replace(panel, series=[replace(one, name=names.get(one.name, one.name)) for one in panel.series])


def _figure(name: str, plot: Plot) -> Figure:
    rows = once_each(series.name for panel in plot.panels for series in panel.series)
    panels = [
        replace(panel, series=[series for series in panel.series if series.name in rows[:_MOST_ROWS]])
        for panel in plot.panels
    ]
    caption = f"{plot.title}. {plot.caption}"
    if len(rows) > _MOST_ROWS:
        caption += f" These are the first {_MOST_ROWS} of {len(rows)} rows."
    return Figure(name, Plot("", "", [panel for panel in panels if panel.series]), caption)
