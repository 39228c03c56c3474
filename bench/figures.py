"""What every picture shares. Matplotlib is driven without pyplot, so no window opens and no state is global."""

from __future__ import annotations

import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bench.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

    from bench.leaderboards.render.plots import Plot

CLEAN, ROBUST, OTHER = "#0072b2", "#d55e00", "#555555"
# The leaderboard page's colours. Marks and dashes tell the rows apart in black and white too.
_ROWS = ["#2f74d0", "#e07b12", "#1a9c6b", "#c9479a", "#8461d6", "#b39500", "#12a3b8", "#d6453d", "#8a6a4f", "#6b9e1f"]
_MARKS, _DASHES = "os^Dv<>PX", ["-", "--", "-.", ":"]
_MOST_ROWS = 20
_PAPER_WIDTH = 5.5  # inches of text on a page, at which the type is 9 points
_TYPE: dict[Any, Any] = {"pdf.fonttype": 42, "font.size": 9, "text.parse_math": False}  # journals refuse Type 3 fonts


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def image_sheet(path: Path, title: str, rows: dict[str, tuple[Tensor, list[str]]]) -> None:
    """One row of captioned images, in [0, 1], under each label."""
    count = max(len(images) for images, _ in rows.values())
    figure, axes = panels(len(rows), max(count, 4), 1.3, 1.6)
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for row, (label, (images, captions)) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(label)
        for panel, image, caption in zip(row, images.detach().cpu().clamp(0, 1), captions, strict=False):
            pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
            panel.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            panel.set_title(caption, fontsize=9)
    save_figure(path, figure, title, pdf=False)


def stretched(change: Tensor) -> Tensor:
    """A change to each image, around mid-grey and magnified to fill the range."""
    return 0.5 + change / (2 * change.abs().amax((1, 2, 3), keepdim=True)).clamp_min(1e-12)


def save_figure(path: Path, figure: Figure, title: str, *, pdf: bool = True) -> None:
    """As a PNG, and for a paper as a PDF beside it."""
    figure.suptitle(title, parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
    if pdf:
        figure.set_layout_engine("none")  # it is laid out already
        _save_pdf(path.with_suffix(".pdf"), figure)


def save_plot(path: Path, plot: Plot, keywords: str) -> None:
    """One of a leaderboard's plots, as a PDF."""
    series = plot.series[:_MOST_ROWS]
    columns = 2 if max(len(one.name) for one in series) <= 32 else 1
    height = 1.3 + 0.24 * len(series) if plot.kind == "intervals" else 3.3 + 0.19 * len(series) / columns
    with rc_context(_TYPE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")  # a name in another script, or a very long one
        figure, ((panel,),) = panels(1, 1, _PAPER_WIDTH, height)
        for index, one in enumerate(series):
            style = {"color": _ROWS[one.place % len(_ROWS)], "marker": _MARKS[one.place % len(_MARKS)]}
            if plot.kind == "intervals":
                panel.plot(one.points[0], [index] * 3, markevery=[0], **style)
            else:
                dashes = _DASHES[one.place % len(_DASHES)] if plot.kind == "lines" else "none"
                every = max(len(one.points) // 8, 1)
                panel.plot(*zip(*one.points, strict=True), linestyle=dashes, markevery=every, markersize=5, **style)
        if plot.kind == "intervals":
            panel.axvline(0, color=OTHER, linestyle=":")
            panel.set_yticks(range(len(series)), [textwrap.fill(one.name, 36, max_lines=2) for one in series])
            panel.set_ylim(len(series) - 0.5, -0.5)
        else:
            names = [one.name for one in series]
            figure.legend(panel.lines, names, loc="outside lower center", ncols=columns, frameon=False)
        if plot.x == "Epoch":
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.set(xlabel=plot.x, ylabel=plot.y)
        panel.set_title(textwrap.fill(plot.caption, 60), size=8, color=OTHER)
        figure.suptitle(plot.title + f" (the top {len(series)} rows)" * (len(series) < len(plot.series)), size=10)
        _save_pdf(path, figure, keywords)


def _save_pdf(path: Path, figure: Figure, keywords: str = "") -> None:
    with rc_context(_TYPE), replacing(path) as file:
        figure.savefig(file, format="pdf", metadata={"CreationDate": None, "Keywords": keywords})
