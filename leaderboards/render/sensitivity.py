"""Plots of accuracy against a setting, where a board has the same recipe at several values of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN, SHORT_HASH, Settings, grouped
from bench.leaderboards.labels import recipe_title
from bench.leaderboards.render.chart import Panel, Plot, Series, Shape, Style, linear_axis, ys
from bench.leaderboards.render.styles import Styles, line_style
from bench.leaderboards.render.tuning import setting_axis
from bench.leaderboards.rows import Row
from bench.leaderboards.text import assignments, joined, setting, slug
from bench.plugins.naming import plugin_in

_FEWEST_VALUES = 3  # Two values are a comparison, which the board has already.
_TUNED_MARK = 3  # A tuned value is drawn as a triangle.


def sensitivity_plots(board: Board, styles: Styles, caption: str, least_span: float) -> Iterator[Plot]:
    """Yield a plot for each such setting, with a line for each recipe. `caption` says what the figures measure."""
    rows = [row for row in board.rows if row.runs and not row.doubts and not row.repeat]
    settings = {row: _flat_settings(row) for row in rows}
    for key in sorted({key for row in rows for key in settings[row]}):
        if plot := _plot_against(key, board, styles, settings, least_span):
            yield replace(plot, caption=f"{caption} {plot.caption}")


def _plot_against(
    key: str, board: Board, styles: Styles, settings: dict[Row, Settings], least_span: float
) -> Plot | None:
    values = {row: own[key] for row, own in settings.items() if type(own.get(key)) in (int, float)}
    recipes = {row: _without(settings[row], key, *row.tuned) for row in values}
    groups = grouped(sorted(values, key=values.__getitem__), lambda row: tuple(assignments(recipes[row])))
    lines = [rows for _, rows in sorted(groups.items()) if _make_a_line(rows, key, values)]
    if not lines:
        return None
    x, place = setting_axis(key, [values[row] for line in lines for row in line])
    names = _line_names([recipes[line[0]] for line in lines])
    series: list[Series] = []
    for number, (line, name) in enumerate(zip(lines, names, strict=True)):
        points = {row: place(values[row]) for row in line}
        series += _series_of(board, key, values, points, name, line_style(styles[line[0]], number))
    label = "Accuracy (%)" if board.ranked_by in (None, CLEAN) else "Robust accuracy (%)"
    caption = "A mark is the mean over seeds, and a dot is one seed."
    if tuned := sorted({name for line in lines for row in line for name in row.tuned} - {key}):
        caption += f" Each value had its own tuning of {joined(tuned)}."
    panel = Panel(x, linear_axis(label, ys(series), least_span=least_span), series)
    return Plot(f"Accuracy against {key}", caption, [panel], f"plots/{board.id}-by-{slug(key)}.pdf")


def _flat_settings(row: Row) -> Settings:
    """Return a row's settings, its plug-ins' parameters such as `method.share`, and the hashes of its code."""
    flat = {f"{part} code": sha256[:SHORT_HASH] for part, sha256 in row.checkpoints[0].code.items()}
    for key, value in row.settings.items():
        plugin = plugin_in(value)
        flat[key] = plugin.short_target if plugin else value
        flat |= {f"{key}.{name}": given for name, given in plugin.parameters.items()} if plugin else {}
    return flat


def _without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def _make_a_line(rows: Sequence[Row], key: str, values: dict[Row, float]) -> bool:
    fixed = [values[row] for row in rows if key not in row.tuned]
    return len(set(fixed)) == len(fixed) >= _FEWEST_VALUES


def _line_names(recipes: Sequence[Settings]) -> Iterator[str]:
    """Name each line by its method and outer optimiser, and by whatever tells it from others of that name."""
    for recipe in recipes:
        title = recipe_title(recipe)
        namesakes = [other for other in recipes if recipe_title(other) == title]
        own = {key: value for key, value in recipe.items() if any(other.get(key) != value for other in namesakes)}
        yield f"{title} ({', '.join(assignments(own))})" if own else title


def _series_of(
    board: Board, key: str, values: dict[Row, float], points: dict[Row, float], name: str, style: Style
) -> Iterator[Series]:
    """Join the rows at fixed values. A row that tuned the setting too stands apart, at the value that it chose."""
    attack = board.ranked_by or CLEAN

    def shapes(rows: Sequence[Row]) -> list[Shape]:
        means = [(points[row], round(row.scores[attack].mean, 2)) for row in rows]
        readings = [f"{y:.2f} at {setting(key, values[row])}" for row, (_, y) in zip(rows, means, strict=True)]
        seeds = [(points[row], round(y, 2)) for row in rows if len(row.checkpoints) > 1 for y in row.by_seed(attack)]
        drawn = [Shape("dot", seeds, [f"one seed, {y:.2f}" for _, y in seeds])] if seeds else []
        return [*drawn, *([Shape("line", means, readings)] if len(means) > 1 else []), Shape("mark", means, readings)]

    fixed = [row for row in points if key not in row.tuned]
    yield Series(fixed[0].id, name, style, shapes(fixed))
    for row in points:
        if key in row.tuned:
            yield Series(row.id, f"{name}, {key} tuned", replace(style, corners=_TUNED_MARK, angle=0), shapes([row]))
