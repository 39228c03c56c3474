import csv
import json
from dataclasses import replace
from importlib.resources import files
from itertools import product
from pathlib import Path

import pytest

from bench.cli.main import main
from bench.sweep import running
from bench.sweep.grid import expand
from bench.sweep.spec import overridden, read_spec

from .helpers import cells_of

FIVE, BOTH = ("at", "trades", "mart", "awp", "ft"), ("msgd", "engm")


def values(cells, *names):
    return sorted(tuple(getattr(cell.training, name) for name in names) for cell in cells)


@pytest.mark.parametrize(
    ("preset", "data", "arch", "norms"),
    [
        ("demo", ["digits"], "small-cnn", ["l2"]),
        ("cifar10-cpu", ["cifar10"], "small-cnn", ["l2", "linf"]),
        ("engm-l2", ["cifar10", "cifar100"], "preact-resnet18", ["l2"]),
        ("ENGM_Linf", ["cifar10", "cifar100"], "preact-resnet18", ["linf"]),
    ],
)
def test_a_comparison_has_every_method_with_both_optimisers_and_autoattack(preset, data, arch, norms):
    cells = cells_of(preset)
    assert values(cells, "data", "arch", "norm", "method", "outer") == sorted(product(data, [arch], norms, FIVE, BOTH))
    assert {cell.evaluation.suite for cell in cells} <= {"standard", "all"}


def test_engm_l2_is_the_papers_table_with_its_threat():
    with files("bench.leaderboards").joinpath("published/engm-l2.csv").open() as table:
        published = list(csv.DictReader(table))
    cells = cells_of("engm-l2")
    assert len([cell for cell in cells if cell.training.method != "ft"]) == len(published) == 16
    assert set(values(cells, "eps", "step", "steps", "epochs")) == {(128 / 255, 15 / 255, 10, 200)}


def test_ft_search_is_the_papers_grid_without_an_adversary():
    grid = expand(read_spec("ft-search"), Path("out"), {})
    (candidates,) = grid.contests
    assert values([cells[0] for cells in candidates], "ft_rate", "ft_steps", "ft_confidence", "ft_ratio") == sorted(
        product([0.01, 0.1, 1, 5, 10], [10, 80, 120], [0.9, 0.95, 0.98], [0.25, 0.5, 0.85])
    )
    assert all(values(cells, "seed") == [(2,), (3,), (4,)] for cells in candidates)
    assert set(values(grid.cells, "method", "arch", "eps")) == {("ft", "cnn-b", 0)}


def test_flags_replace_a_presets_settings_and_axes(data, capsys):
    words = ["--data", str(data), "--arch", "fc-a", "--epochs", "3", "--seeds", "4,5", "6", "--suite", "pgd"]
    assert main(["sweep", "engm-l2", *words, "--method", "at", "--outer", "msgd", "--dry-run", "--json"]) == 0
    settings = [cell["settings"] for cell in json.loads(capsys.readouterr().out)["cells"]]
    assert [(s["data"], s["arch"], s["epochs"], s["seed"]) for s in settings] == [
        (str(data), "fc-a", 3, seed) for seed in (4, 5, 6)
    ]


def test_a_shrunken_demo_trains_evaluates_and_ranks_ten_cells(performed, monkeypatch, capsys):
    def shrunken(source):
        spec = overridden(read_spec(source), {"epochs": 1, "train_size": 40, "suite": "pgd", "n": 4})
        return replace(spec, train=spec.train | {"steps": 1, "ft_steps": 2})

    monkeypatch.setattr(running, "read_spec", shrunken)
    assert main(["demo", "--device", "cpu", "--json"]) == 0
    printed = capsys.readouterr()
    cells = json.loads(printed.out)["cells"]
    assert [(c["settings"]["method"], c["settings"]["outer"], c["state"]) for c in cells] == list(
        product(FIVE, BOTH, ["finished"])
    )
    assert "ENGM − MSGD" in printed.err
    page = Path("runs/demo/leaderboard/index.html").read_text(encoding="utf-8")
    assert all(cell["name"] in page for cell in cells)
