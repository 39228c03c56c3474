"""Draws pictures and plots. Matplotlib is driven without pyplot, so no window opens and no state is global."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

    from bench.leaderboards.render.chart import Axis, Panel, Plot, Series, Style

CLEAN, ROBUST, OTHER = "#0072b2", "#d55e00", "#555555"
_MOST_ROWS = 20
_SHEET_COLUMNS = 8
# A leaderboard's plots fill a page's text width in 9-point type. Lengths are in inches or in characters.
_PAPER_WIDTH = 5.5
_LINE_HEIGHT = 0.17
_LINE_LENGTH = 76
_LETTERS_PER_INCH = 15
_LEGEND_SAMPLE = 0.75
# Journals refuse Type 3 fonts, and a dollar sign in a name starts no formula.
_TYPE: dict[Any, Any] = {"pdf.fonttype": 42, "font.size": 9, "text.parse_math": False}


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """Return a figure and its grid of axes, each of this width and height in inches."""
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def image_sheet(path: Path, title: str, rows: dict[str, tuple[Tensor, list[str]]], *, pdf: bool = False) -> None:
    """Save a row of captioned images, with values in [0, 1], for each label. Long rows go on in a block below."""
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
    """Turn the change to each image into a picture: mid-grey is no change, and the largest is black or white."""
    return 0.5 + change / (2 * change.abs().amax((1, 2, 3), keepdim=True)).clamp_min(1e-12)


def save_figure(path: Path, figure: Figure, title: str, *, pdf: bool = True) -> None:
    """Save a figure as a PNG and, unless `pdf` is false, as a PDF beside it."""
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
        figure.set_layout_engine("none")  # It is laid out already.
        _save_pdf(path.with_suffix(".pdf"), figure)


def save_plot(path: Path, plot: Plot, keywords: str = "", width: float = _PAPER_WIDTH) -> None:
    """Draw one of a leaderboard's plots as a PDF that is `width` inches wide, with `keywords` in its metadata."""
    with _drawn(plot, width) as figure:
        _save_pdf(path, figure, keywords)


def plot_png(plot: Plot) -> bytes:
    """Draw one of a leaderboard's plots as a picture for a notebook."""
    picture = BytesIO()
    with _drawn(plot, _PAPER_WIDTH) as figure:
        figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


@contextmanager
def _drawn(plot: Plot, width: float) -> Iterator[Figure]:
    names = list(dict.fromkeys(series.name for panel in plot.panels for series in panel.series))
    shown = names[:_MOST_ROWS]
    drawn = [replace(panel, series=[one for one in panel.series if one.name in shown]) for panel in plot.panels]
    title = plot.title if shown == names else f"{plot.title} (the first {len(shown)} rows)"
    heading = [*textwrap.wrap(title, _LINE_LENGTH), *textwrap.wrap(plot.caption, _LINE_LENGTH)]
    with rc_context(_TYPE), warnings.catch_warnings():
        # These warn of a name in another script, and of a very long one.
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        figure = _panels_figure(drawn, width) if drawn[0].y else _intervals_figure(drawn[0], width)
        if heading:
            figure.suptitle("\n".join(heading), size=9)
            figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * len(heading))
        yield figure


def _intervals_figure(panel: Panel, width: float) -> Figure:
    count = len(panel.series)
    figure, ((axes,),) = panels(1, 1, width, 0.6 + 2 * _LINE_HEIGHT * count)
    for place, series in enumerate(panel.series):
        _draw_series(axes, series, shift=place)
    axes.axvspan(-panel.gap, panel.gap, color=OTHER, alpha=0.1, linewidth=0)
    axes.axvline(0, color=OTHER, linestyle=":")
    _set_axis(axes, "x", panel.x)
    axes.set_ylim(count - 0.5, -0.5)
    # Without labels on the right, the names may take half of the width.
    letters = 24 if any(series.label for series in panel.series) else round(_LETTERS_PER_INCH * width / 2)
    axes.set_yticks(range(count), [textwrap.fill(series.name, letters, max_lines=2) for series in panel.series])
    labels = axes.secondary_yaxis("right")
    labels.set_yticks(range(count), [textwrap.fill(series.label, 28) for series in panel.series], size=8, color=OTHER)
    labels.tick_params(length=0)
    labels.spines["right"].set_visible(False)
    return figure


def _panels_figure(drawn: list[Panel], width: float) -> Figure:
    styles = {series.name: series.style for panel in drawn for series in panel.series}
    legend_columns = 2 if max(map(len, styles)) <= _LETTERS_PER_INCH * (width / 2 - _LEGEND_SAMPLE) else 1
    across = min(len(drawn), 2)
    down = math.ceil(len(drawn) / across)
    height = min(3, 0.8 * width) if len(drawn) == 1 else 1.8 * down
    names = [textwrap.fill(name, round(_LETTERS_PER_INCH * (width - _LEGEND_SAMPLE)), max_lines=2) for name in styles]
    height += _LINE_HEIGHT * math.ceil(sum(len(name.splitlines()) for name in names) / legend_columns)
    figure, grid = panels(down, across, width / across, height / down)
    for axes, panel in zip(grid.flat, drawn, strict=False):
        assert panel.y
        for series in panel.series:
            _draw_series(axes, series)
        _set_axis(axes, "x", panel.x)
        _set_axis(axes, "y", panel.y if len(drawn) == 1 else replace(panel.y, label=""))
        axes.set_title(panel.title, size=9)
    for axes in grid.flat[len(drawn) :]:
        axes.set_visible(False)
    if len(drawn) > 1 and drawn[0].y:
        figure.supylabel(drawn[0].y.label, size=9)
    samples = [Line2D([], [], **(_look("mark", style) | _look("line", style))) for style in styles.values()]
    figure.legend(samples, names, loc="outside lower center", ncols=legend_columns, frameon=False, handlelength=3)
    return figure


def _draw_series(axes: Any, series: Series, shift: float = 0) -> None:
    for shape in series.shapes:
        xs, ys = [x for x, _ in shape.points], [y + shift for _, y in shape.points]
        draw = axes.fill if shape.kind == "band" else axes.plot
        draw(xs, ys, clip_on=False, **_look(shape.kind, series.style))


def _look(kind: str, style: Style) -> dict[str, Any]:
    """Return Matplotlib's keywords for a kind of shape."""
    polygon = {"linestyle": "none", "marker": (style.corners, 0, style.angle), "markeredgewidth": 0}
    looks: dict[str, dict[str, Any]] = {
        "line": {"linestyle": (0, style.dashes) if style.dashes else "-", "linewidth": 1.2},
        "bar": {"linewidth": 1.2},
        "band": {"linewidth": 0, "alpha": 0.14},
        "mark": polygon | {"markersize": 7},
        "dot": polygon | {"markersize": 4, "alpha": 0.55},
        "cross": {"linestyle": "none", "marker": "x"},
    }
    return {"color": style.colour} | looks[kind]


def _set_axis(axes: Any, name: str, axis: Axis) -> None:
    values, texts = [value for value, _ in axis.ticks], [text for _, text in axis.ticks]
    axes.set(**{f"{name}ticks": values, f"{name}ticklabels": texts, f"{name}label": axis.label})
    axes.set(**{f"{name}lim": (axis.low, axis.high)})


def _save_pdf(path: Path, figure: Figure, keywords: str = "") -> None:
    with rc_context(_TYPE), replacing(path) as file:
        figure.savefig(file, format="pdf", metadata={"CreationDate": None, "Keywords": keywords})
