"""A board's plots of differences and accuracies, described as data."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN, PGD, Checkpoint, grouped, weakest_first
from bench.leaderboards.comparisons import FLAGGED, Comparison
from bench.leaderboards.render.chart import Panel, Plot, Point, Series, Shape, linear_axis, xs, ys
from bench.leaderboards.render.pairs import pair_names, pairs_title, same_pairs
from bench.leaderboards.render.sensitivity import sensitivity_plots
from bench.leaderboards.render.styles import GREY, Styles
from bench.leaderboards.render.training import trained_as_tested
from bench.leaderboards.render.tuning import tuning_plot
from bench.leaderboards.rows import Row
from bench.leaderboards.text import signed
from bench.suites import attack_of
from bench.wording import counted

Curve = Sequence[Sequence[float]]  # It lists (x, y) pairs.
_RADII = 40  # The steps of a curve against ε that is made from each example's smallest radius.
_LEAST_SPAN = 5  # An axis of accuracy spans this many points or more, so that a tiny gap looks tiny.
_OVER_SEEDS = "A line is the mean over seeds, and its band runs from the lowest seed to the highest."


def saved_plots(board: Board, styles: Styles) -> list[Plot]:
    """Return every plot that is also written as a PDF."""
    plots = [
        planned_plot(board, styles),
        baseline_plot(board, board.baseline, styles),
        *accuracy_plots(board, styles),
        tuning_plot(board, styles),
    ]
    return [plot for plot in plots if plot]


def planned_plot(board: Board, styles: Styles) -> Plot | None:
    """Draw the planned pairs, unless they are just every row against the baseline."""
    if same_pairs(board.planned, board.comparisons):
        return None
    return _differences_plot(board, board.planned, styles, _file(board, "planned"))


def baseline_plot(board: Board, baseline: Row, styles: Styles) -> Plot | None:
    file = _file(board, "differences") if baseline is board.baseline else ""
    return _differences_plot(board, board.against(baseline), styles, file)


def accuracy_plots(board: Board, styles: Styles) -> list[Plot]:
    plots = [make(board, styles) for make in (_tradeoff_plot, _training_plot, _radius_plot, _kept_epochs_plot)]
    return [*sensitivity_plots(board, styles, _caption(board), _LEAST_SPAN), *filter(None, plots)]


def history_plot(row: Row, styles: Styles) -> Plot | None:
    """Draw one row's validation accuracies and loss over the epochs."""

    def line(name: str, key: str, digits: int) -> Series:
        mean = _curve_shapes(_history(row, key), digits)[-1:]
        return Series("", name, GREY if key == "val_clean" else styles[row], mean)

    lines = {
        "Validation accuracy (%)": [line("Clean", "val_clean", 1), line("Robust", "val_robust", 1)],
        "Training loss": [line("Loss", "loss", 3)],
    }
    panels = []
    for label, series in lines.items():
        if drawn := [one for one in series if one.shapes]:
            panels.append(Panel(linear_axis("Epoch", xs(drawn), whole=True), linear_axis(label, ys(drawn)), drawn))
    return Plot("", "", panels) if panels else None


def intervals_plot(pairs: Sequence[Comparison], names: Sequence[str], styles: Styles) -> Plot | None:
    """Draw each pair's difference with its interval, under its name. A pair with a flag is left out."""
    named = [(pair, name) for pair, name in zip(pairs, names, strict=True) if pair.obstacle != FLAGGED]
    if not named:
        return None
    series = []
    for pair, name in named:
        mean, low, high = (round(value, 2) for value in (pair.difference, pair.low, pair.high))
        label = f"{signed(mean)} ({signed(low)} to {signed(high)}), {pair.verdict}"
        if pair.exploratory and pair.decided:
            label += " (exploratory)"
        shapes = [Shape("bar", [(low, 0), (high, 0)]), Shape("mark", [(mean, 0)])]
        series.append(Series(pair.row.id, name, styles[pair.row], shapes, label))
    gap = min(pair.study.gap for pair, _ in named)
    caption = f"Bars are 95% intervals. Differences inside the band of ±{gap:g} do not matter."
    if any(len(side.runs) == 1 for pair, _ in named for side in pair.sides):
        caption += " With one seed, an interval leaves out seed noise."
    x = linear_axis("Difference (points)", [-gap, gap, *xs(series)])
    return Plot("", caption, [Panel(x, None, series, gap=gap)])


def _differences_plot(board: Board, pairs: Sequence[Comparison], styles: Styles, file: str) -> Plot | None:
    pairs = [pair for pair in pairs if pair.obstacle != FLAGGED]
    if not (plot := intervals_plot(pairs, pair_names(board, pairs), styles)):
        return None
    return replace(plot, title=pairs_title(pairs), caption=f"{_caption(board)} {plot.caption}", file=file)


def _tradeoff_plot(board: Board, styles: Styles) -> Plot | None:
    rows, key = _unflagged(board), board.ranked_by or CLEAN
    if key == CLEAN or len(rows) < 2:
        return None
    series = []
    for row in rows:
        clean, robust = row.scores[CLEAN], row.scores[key]
        seeds = list(zip(row.by_seed(CLEAN), row.by_seed(key), strict=True))
        shapes = [
            Shape("bar", _rounded([(clean.low, robust.mean), (clean.high, robust.mean)])),
            Shape("bar", _rounded([(clean.mean, robust.low), (clean.mean, robust.high)])),
            Shape("mark", _rounded([(clean.mean, robust.mean)]), [f"clean {clean.mean:.2f}, robust {robust.mean:.2f}"]),
        ]
        if len(seeds) > 1:
            readings = [f"one seed, clean {x:.2f}, robust {y:.2f}" for x, y in seeds]
            shapes.append(Shape("dot", _rounded(seeds), readings))
        series.append(Series(row.id, row.name, styles[row], shapes))
    x = linear_axis("Clean accuracy (%)", xs(series), least_span=_LEAST_SPAN)
    y = linear_axis("Robust accuracy (%)", ys(series), least_span=_LEAST_SPAN)
    caption = f"{_caption(board)} Bars are 95% intervals for the choice of test examples."
    if any(len(row.checkpoints) > 1 for row in rows):
        caption += " Dots are single seeds."
    return Plot("Clean against robust accuracy", caption, [Panel(x, y, series)], _file(board, "tradeoff"))


def _training_plot(board: Board, styles: Styles) -> Plot | None:
    rows = [row for row in board.rows if trained_as_tested(row.settings, board)]
    shapes = {row: _curve_shapes(_history(row, "val_robust"), digits=1) for row in rows}
    if not (panel := _curves_panel(shapes, styles, "Epoch", "Robust validation accuracy (%)")):
        return None
    if len(set(xs(panel.series))) == 1:  # A single epoch makes no curve.
        return None
    # Where several methods each ran with two optimisers, each method gets a panel, and all share their axes.
    methods = {side.id: pair.control.method for pair in board.optimisers for side in (pair.row, pair.control)}
    panels = [panel]
    if len(set(methods.values())) > 1:
        by_method = grouped(panel.series, lambda series: methods.get(series.row, "Other rows"))
        panels = [replace(panel, series=by_method[title], title=title) for title in sorted(by_method)]
    return Plot("Robust accuracy over the epochs", f"{board.title}. {_OVER_SEEDS}", panels, _file(board, "training"))


def _radius_plot(board: Board, styles: Styles) -> Plot | None:
    results = [result for seed in board.checkpoints for result in seed.results]
    attack = _strongest(result.curve_attack or PGD for result in results if result.curve)
    radii = _radii(board)
    shapes = {
        row: _curve_shapes([_against_radius(seed, attack, radii) for seed in row.checkpoints], in_all_seeds=True)
        for row in _unflagged(board)
    }
    if not (panel := _curves_panel(shapes, styles, "ε", "Accuracy (%)")):
        return None
    return Plot("Accuracy against ε", f"{_caption(board, attack)} {_OVER_SEEDS}", [panel], _file(board, "radius"))


def _kept_epochs_plot(board: Board, styles: Styles) -> Plot | None:
    kept = {
        id(seed): [entry for result in seed.results for entry in result.by_epoch or []] for seed in board.checkpoints
    }
    attack = _strongest(key for entries in kept.values() for entry in entries for key in entry if key != "epoch")
    shapes = {
        row: _curve_shapes([_by_epoch(kept[id(seed)], attack) for seed in row.checkpoints], in_all_seeds=True)
        for row in _unflagged(board)
    }
    if not (panel := _curves_panel(shapes, styles, "Epoch", "Robust test accuracy (%)")):
        return None
    return Plot("Kept epochs", f"{_caption(board, attack)} {_OVER_SEEDS}", [panel], _file(board, "epochs"))


def _curves_panel(shapes: Mapping[Row, list[Shape]], styles: Styles, x_label: str, y_label: str) -> Panel | None:
    series = [Series(row.id, row.name, styles[row], drawn) for row, drawn in shapes.items() if drawn]
    if not series:
        return None
    x = linear_axis(x_label, xs(series), whole=all(float(x).is_integer() for x in xs(series)))
    return Panel(x, linear_axis(y_label, ys(series), least_span=_LEAST_SPAN), series)


def _curve_shapes(curves: Sequence[Curve], digits: int = 2, *, in_all_seeds: bool = False) -> list[Shape]:
    """Return the band between the seeds' curves, if there are several, and then their mean.

    Each x counts the seeds that have a finite value there. With `in_all_seeds`, an x that some lack is left out.
    """
    seeds = [{x: y for x, y in curve if math.isfinite(x) and math.isfinite(y)} for curve in curves if curve]
    values: dict[float, list[float]] = defaultdict(list)
    for seed in seeds:
        for x, y in seed.items():
            values[round(x, 6)].append(y)
    shown = sorted(x for x in values if not in_all_seeds or len(values[x]) == len(seeds))
    mean = [(x, round(fmean(values[x]), digits)) for x in shown]
    if len(mean) < 2:
        return [Shape("mark", mean)] if mean else []
    if len(seeds) == 1:
        return [Shape("line", mean)]
    lower = [(x, round(min(values[x]), digits)) for x in shown]
    upper = [(x, round(max(values[x]), digits)) for x in reversed(shown)]
    return [Shape("band", lower + upper), Shape("line", mean)]


def _history(row: Row, key: str) -> list[Curve]:
    """Return each seed's curve. A run without an attack has no robust accuracy, whatever its history says."""
    return [_by_epoch(run.history, key) for run in row.runs if key != "val_robust" or run.settings.get("eps")]


def _by_epoch(entries: Iterable[Mapping[str, float]], key: str) -> Curve:
    return [(entry.get("epoch", math.nan), entry[key]) for entry in entries if key in entry]


def _radii(board: Board) -> list[float]:
    """Return even steps up to the radius that breaks nine in ten of the examples that were broken at all."""
    found = sorted(radius for seed in board.checkpoints for radius in seed.smallest if 0 < radius < math.inf)
    largest = max(found[len(found) * 9 // 10] if found else 0, board.eps)
    return [largest * step / _RADII for step in range(_RADII + 1)]


def _against_radius(seed: Checkpoint, attack: str, radii: Sequence[float]) -> Curve:
    if smallest := sorted(seed.smallest):
        return [(radius, 100 - 100 * bisect_right(smallest, radius) / len(smallest)) for radius in radii]
    curves = [result.curve for result in seed.results if result.curve and (result.curve_attack or PGD) == attack]
    return min(curves, default=[])


def _strongest(attacks: Iterable[str]) -> str:
    ordered = weakest_first(attacks)
    return ordered[-1] if ordered else PGD


def _unflagged(board: Board) -> list[Row]:
    return [row for row in board.rows if not row.doubts]


def _rounded(points: Iterable[Point]) -> list[Point]:
    return [(round(x, 2), round(y, 2)) for x, y in points]


def _caption(board: Board, attack: str = "") -> str:
    name = board.criterion.name if board.criterion and not attack else attack_of(attack).name
    if attack and board.balanced:
        name += " (over all examples)"
    return f"{board.title}: by {name} on {counted(board.examples, 'test example')}."


def _file(board: Board, name: str) -> str:
    return f"plots/{board.id}-{name}.pdf"
