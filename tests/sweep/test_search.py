from pathlib import Path

import pytest

from bench.runs import Run
from bench.sweep.grid import expand
from bench.sweep.running import run_sweep
from bench.sweep.search import winner
from bench.sweep.spec import read_spec

from .helpers import write_sweep


def test_only_the_best_by_validation_meets_the_test_data(data, performed):
    sweep = write_sweep("s.toml", data, "[grid]\neps = 0\nepochs = 6\nseed = [0, 1]\n[search]\nlr = [1e-9, 0.05]")
    report = run_sweep(sweep)
    best = {0.05: [], 1e-9: []}
    for cell in report.cells:
        assert cell.validation == max(entry["val_robust"] for entry in Run(report.out / cell.name).history())
        best[cell.settings["lr"]].append(cell.validation)
    assert sum(best[0.05]) > sum(best[1e-9])
    assert [cell.state for cell in report.cells] == ["trained", "finished"] * 2
    tested = sorted(path.parent.name for path in report.out.glob("*/results"))
    assert tested == [cell.name for cell in report.cells if cell.settings["lr"] == 0.05]

    performed.clear()
    assert run_sweep(sweep).cells == report.cells
    assert not performed


@pytest.mark.parametrize(
    ("validation", "chosen"),
    [
        ([[(90, 95), (10, 95)], [(60, 70), (50, 70)]], 1),
        ([[(50, 60), (50, 60)], [(50, 70), (50, 60)]], 1),
        ([[(50, 60), (50, 60)], [(50, 60), (50, 60)]], 0),
        ([[(99, 99), None], [(10, 10), (10, 10)]], 1),
    ],
    ids=["mean over seeds", "then clean accuracy", "then the first listed", "every seed must be trained"],
)
def test_the_rule_that_picks(validation, chosen, data):
    spec = read_spec(write_sweep("s.toml", data, "[grid]\nseed = [0, 1]\n[search]\nlr = [0.1, 0.2]"))
    (candidates,) = expand(spec, Path("out"), {}).contests
    for cells, by_seed in zip(candidates, validation, strict=True):
        for cell, accuracies in zip(cells, by_seed, strict=True):
            if accuracies:
                cell.mark_trained(list(accuracies))
                Run(cell.folder).config_path.touch()
                Run(cell.folder).checkpoint("best").touch()
    assert winner(candidates) == candidates[chosen]


def test_each_point_of_the_grid_has_its_own_contest(data):
    spec = read_spec(write_sweep("s.toml", data, "[grid]\nouter = ['msgd', 'engm']\n[search]\nalpha = [1, 2]"))
    contests = expand(spec, Path("out"), {}).contests
    assert [[cells[0].training.alpha for cells in contest] for contest in contests] == [[None], [1, 2]]
