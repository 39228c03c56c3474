"""The plots as data, which both the page and the PDF files draw."""

import math
import shutil
import subprocess
from dataclasses import replace

import pytest

from bench.figures import save_plot
from bench.leaderboards.boards import make_boards
from bench.leaderboards.render.plots import history_plot, saved_plots
from bench.leaderboards.render.styles import row_styles
from bench.records.tuning import SearchInfo
from tests.leaderboards.synthetic import ones, recipe, result, searched, training
from tests.leaderboards.tuned import tuned_sides


def plot_of(name, *results):
    (board,) = make_boards(results)
    (plot,) = [plot for plot in saved_plots(board, row_styles([board])) if plot.file.endswith(f"-{name}.pdf")]
    return plot


def points(series, kind):
    return [point for shape in series.shapes if shape.kind == kind for point in shape.points]


def test_a_curve_is_the_mean_over_the_seeds_that_reached_an_epoch_inside_their_band():
    first = [{"epoch": 1.0, "val_robust": 10.0}, {"epoch": 2.0, "val_robust": 30.04}]
    runs = [training(first), training([{"epoch": 1.0, "val_robust": 15.0}], seed=1)]
    (series,) = plot_of("training", *(result(run=run) for run in runs)).panels[0].series
    assert points(series, "line") == [(1, 12.5), (2, 30)]
    assert points(series, "band") == [(1, 10), (2, 30), (2, 30), (1, 15)]


def test_seeds_with_smallest_radii_of_their_own_make_one_curve():
    radii = [[0.0, 0.31, 1.0, None], [0.12, 0.43, 0.66, 2.0]]
    seeds = [replace(result(run=training(seed=seed)), smallest=smallest) for seed, smallest in enumerate(radii)]
    curve = dict(points(plot_of("radius", *seeds).panels[0].series[0], "line"))
    assert [curve[eps] for eps in (0, 0.2, 0.5, 1, 2)] == [87.5, 75, 50, 25, 12.5]


def test_training_curves_show_only_accuracy_under_the_boards_threat():
    history = [{"epoch": epoch, "val_clean": 80.0, "val_robust": 50.0} for epoch in (1, 2)]
    recipes = {"at": {}, "ft": {"eps": 0.0}, "mart": {"eps": 0.1}, "trades": {"norm": "linf"}}
    results = [result(name, training(history, method=name, **changes)) for name, changes in recipes.items()]
    assert [series.name.split()[0] for series in plot_of("training", *results).panels[0].series] == ["AT"]
    (board,) = make_boards(results)
    curves = {row.method: len(history_plot(row, row_styles([board])).panels[0].series) for row in board.rows}
    assert curves == {"AT": 2, "FT": 1, "MART": 2, "TRADES": 2}


def test_a_tenth_of_a_point_is_a_fiftieth_of_the_trade_offs_axis_and_lies_inside_the_bars():
    rows = [result(str(lead), clean=ones(8000 + lead, 10_000), fast=ones(5000 + lead, 10_000)) for lead in (0, 10)]
    (panel,) = plot_of("tradeoff", *rows).panels
    assert min(axis.high - axis.low for axis in (panel.x, panel.y)) >= 5
    assert points(panel.series[1], "mark") == [(80, 50)]
    assert points(panel.series[1], "bar") == [(79.2, 50), (80.77, 50), (80, 49.02), (80, 50.98)]


def test_trials_stand_at_their_settings_ticks_and_the_best_score_never_falls():
    by_rate, by_decay, progress = plot_of("tuning", *tuned_sides()).panels
    at = {text: value for value, text in by_rate.x.ticks}
    assert (at["0.1"], 31) in points(by_rate.series[0], "dot")
    assert points(by_rate.series[0], "mark") == [(pytest.approx(math.log10(0.03), abs=1e-3), 35)]
    assert points(by_rate.series[0], "cross") == [(at["1"], by_rate.y.low)]
    assert by_decay.x.ticks[0] == (points(by_decay.series[0], "dot")[0][0], "0")
    assert points(progress.series[0], "line") == [(1, 31), (2, 35), (3, 35), (4, 35)]


def test_a_recipe_keeps_its_colour_whatever_its_rank_and_board():
    results = [
        result("r", training(method=method, outer=outer), norm=norm, fast=ones(count))
        for norm, counts in {"l2": (1, 2, 3), "linf": (3, 2, 1)}.items()
        for (method, outer), count in zip([("at", "msgd"), ("at", "engm"), ("mart", "msgd")], counts, strict=True)
    ]
    styles = {(row.label, style) for row, style in row_styles(make_boards(results)).items()}
    engm, msgd, mart = (style for _, style in sorted(styles, key=lambda item: item[0]))
    assert engm.colour == msgd.colour != mart.colour and engm.dashes != msgd.dashes


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext on the PATH")
@pytest.mark.parametrize("name", ["differences", "tradeoff"])
def test_a_pdf_shows_names_as_typed_and_can_do_without_its_title(tmp_path, name):
    plot = plot_of(name, result("best", pgd20="1111"), result(r"_a $5 \b $6"))
    save_plot(tmp_path / "plot.pdf", replace(plot, title="", caption=""))
    text = subprocess.check_output(["pdftotext", tmp_path / "plot.pdf", "-"], text=True)
    assert r"_a $5 \b $6" in text and "cifar10" not in text


def test_a_plot_of_several_panels_and_every_kind_of_mark_becomes_a_pdf(tmp_path):
    save_plot(tmp_path / "plot.pdf", plot_of("tuning", *tuned_sides()), "a keyword")
    assert b"a keyword" in (tmp_path / "plot.pdf").read_bytes()


def test_one_recipe_at_three_values_makes_a_line_and_a_row_that_tuned_the_value_stands_apart():
    both = {"lr": 0.03, "weight_decay": 0.02}
    search = SearchInfo(both, {key: [value] for key, value in both.items()}, 4, [100], {}, 50.0)
    results = recipe("at", 72, 74, settings=both | {"search": search})
    for decay, rate, robust in [(0.001, 0.3, 60), (0.1, 0.03, 50), (0.01, 0.1, 70)]:
        results += recipe("at", robust, robust + 2, settings={"weight_decay": decay, **searched(rate)})
        results += recipe("at", 40, settings={"weight_decay": decay, "outer": "engm"})
    results += recipe("at", 90, settings={"weight_decay": 0.003, "epochs": 400, **searched(0.1)})
    plot = plot_of("by-weight-decay", *results)
    lines = {series.name: series for series in plot.panels[0].series}
    assert set(lines) == {"AT + MSGD", "AT + ENGM", "AT + MSGD, weight_decay tuned"}
    assert lines["AT + ENGM"].style.dashes and not lines["AT + MSGD"].style.dashes
    assert points(lines["AT + MSGD"], "line") == [(-3, 30.5), (-2, 35.5), (-1, 25.5)]
    assert points(lines["AT + MSGD"], "dot")[:2] == [(-3, 30), (-3, 31)]
    assert points(lines["AT + ENGM"], "line") == [(-3, 20), (-2, 20), (-1, 20)]
    assert points(lines["AT + MSGD, weight_decay tuned"], "mark") == [(pytest.approx(math.log10(0.02), abs=1e-3), 36.5)]


def test_a_plug_ins_parameter_makes_a_line_for_each_value_of_a_setting_that_has_only_two():
    results = [
        made
        for epochs in (10, 20)
        for share in (1, 2, 3)
        for made in recipe(f"mine.py:loss:share={share}", epochs + 2 * share, settings={"epochs": epochs})
    ]
    (board,) = make_boards(results)
    (plot,) = [plot for plot in saved_plots(board, row_styles([board])) if "-by-" in plot.file]
    assert {series.name: points(series, "line") for series in plot.panels[0].series} == {
        "mine.py:loss + MSGD (epochs=10)": [(1, 6), (2, 7), (3, 8)],
        "mine.py:loss + MSGD (epochs=20)": [(1, 11), (2, 12), (3, 13)],
    }
