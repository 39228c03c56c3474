"""What every picture shares. Matplotlib is driven without pyplot, so no window opens and no state is global."""

from __future__ import annotations

import math
import textwrap
import warnings
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bench.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

    from bench.leaderboards.render.plots import Plot, Series

CLEAN, ROBUST, OTHER = "#0072b2", "#d55e00", "#555555"
# Marks and dashes tell a leaderboard's rows apart in black and white too.
_MARKS, _DASHES = "osD^v<>PX", ["-", "--", ":", "-."]
_MOST_ROWS, _SHEET_COLUMNS = 20, 8
_PAPER_WIDTH = 5.5  # inches of text on a page, at which the type is 9 points
_TYPE: dict[Any, Any] = {"pdf.fonttype": 42, "font.size": 9, "text.parse_math": False}  # journals refuse Type 3 fonts


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def image_sheet(path: Path, title: str, rows: dict[str, tuple[Tensor, list[str]]], *, pdf: bool = False) -> None:
    """One row of captioned images, in [0, 1], under each label. Further images go on in a block of rows below."""
    count = max(len(images) for images, _ in rows.values())
    starts = range(0, max(count, 1), _SHEET_COLUMNS)
    figure, axes = panels(len(rows) * len(starts), min(max(count, 4), _SHEET_COLUMNS), 1.3, 1.9)
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for row, (start, (label, (images, captions))) in zip(axes, product(starts, rows.items()), strict=True):
        row[0].set_ylabel(label)
        for panel, image, caption in zip(
            row, images[start:].detach().cpu().clamp(0, 1), captions[start:], strict=False
        ):
            pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
            # With no interpolation, a PDF holds the very pixels at any size.
            panel.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="none")
            panel.set_title(caption, fontsize=9)
    save_figure(path, figure, title, pdf=pdf)


def stretched(change: Tensor) -> Tensor:
    """A change to each image, around mid-grey and magnified to fill the range."""
    return 0.5 + change / (2 * change.abs().amax((1, 2, 3), keepdim=True)).clamp_min(1e-12)


def save_figure(path: Path, figure: Figure, title: str, *, pdf: bool = True) -> None:
    """As a PNG, and for a paper as a PDF beside it."""
    figure.suptitle(title, parse_math=False)
    # Titles and labels may hold users' text, in which dollar signs start no formula. Log axes' ticks are formulas.
    for panel in figure.axes:
        legend = panel.get_legend()
        for text in [
            panel.title,
            panel.xaxis.label,
            panel.yaxis.label,
            *panel.texts,
            *(legend.texts if legend else []),
        ]:
            text.set_parse_math(False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
    if pdf:
        figure.set_layout_engine("none")  # it is laid out already
        _save_pdf(path.with_suffix(".pdf"), figure)


def save_plot(path: Path, plot: Plot, keywords: str) -> None:
    """One of a leaderboard's plots, as a PDF."""
    series = plot.series[:_MOST_ROWS]
    with rc_context(_TYPE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")  # a name in another script, or a very long one
        figure = (_intervals if plot.kind == "intervals" else _curves)(plot, series)
        title = plot.title + f" (the first {len(series)} rows)" * (len(series) < len(plot.series))
        figure.suptitle("\n".join([*textwrap.wrap(title, 76), *textwrap.wrap(plot.caption, 76)]), size=9)
        _save_pdf(path, figure, keywords)


def _intervals(plot: Plot, series: list[Series]) -> Figure:
    figure, ((panel,),) = panels(1, 1, _PAPER_WIDTH, 1.4 + 0.3 * len(series))
    for index, one in enumerate(series):
        panel.plot(one.points[0], [index] * 3, markevery=[0], **_look(one))
    panel.axvspan(-plot.gap, plot.gap, color=OTHER, alpha=0.1, linewidth=0)
    panel.axvline(0, color=OTHER, linestyle=":")
    panel.set_yticks(range(len(series)), [textwrap.fill(one.name, 28, max_lines=2) for one in series])
    verdicts = panel.secondary_yaxis("right")
    verdicts.set_yticks(range(len(series)), [textwrap.fill(one.verdict, 19) for one in series], size=8, color=OTHER)
    verdicts.tick_params(length=0)
    verdicts.spines["right"].set_visible(False)
    panel.set(xlabel=plot.x, ylim=(len(series) - 0.5, -0.5))
    return figure


def _curves(plot: Plot, series: list[Series]) -> Figure:
    titles = list(dict.fromkeys(one.panel for one in series))
    across, columns = min(len(titles), 3), 2 if max(len(one.name) for one in series) <= 32 else 1
    down = math.ceil(len(titles) / across)
    height = (3.4 if down == 1 else 0.8 + 1.5 * down) + 0.19 * len(series) / columns
    figure, axes = panels(down, across, _PAPER_WIDTH / across, height / down)
    first, lines = axes[0, 0], []
    for one in series:
        dashes = _DASHES[one.style[1] % len(_DASHES)] if plot.kind == "lines" else "none"
        look = {"linestyle": dashes, "markevery": max(len(one.points) // 6, 1), "markersize": 4.5, **_look(one)}
        lines += axes.flat[titles.index(one.panel)].plot(*zip(*one.points, strict=True), **look)
    for panel, title in zip(axes.flat, titles, strict=False):
        panel.sharey(first)
        panel.set(xlabel=plot.x)
        panel.set_title(title, size=9)
        if all(float(x).is_integer() for one in series for x, _ in one.points):
            panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    for panel in axes.flat[len(titles) :]:
        panel.set_visible(False)
    first.autoscale()
    (figure.supylabel if down > 1 else first.set_ylabel)(plot.y, size=9)
    figure.legend(lines, [one.name for one in series], loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _look(one: Series) -> dict[str, Any]:
    return {"color": one.style[0], "marker": _MARKS[one.style[1] % len(_MARKS)]}


def _save_pdf(path: Path, figure: Figure, keywords: str = "") -> None:
    with rc_context(_TYPE), replacing(path) as file:
        figure.savefig(file, format="pdf", metadata={"CreationDate": None, "Keywords": keywords})
