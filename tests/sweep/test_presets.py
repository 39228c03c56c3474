import csv
import json
from dataclasses import replace
from importlib.resources import files
from itertools import product
from pathlib import Path

import pytest

from bench.cli.main import main
from bench.sweep import sweeping
from bench.sweep.spec import overridden, read_spec
from tests.sweep.helpers import cells_of, grid_of

FIVE, BOTH = ("at", "trades", "mart", "awp", "ft"), ("msgd", "engm")


def values(cells, *names):
    return sorted(tuple(getattr(cell.training, name) for name in names) for cell in cells)


@pytest.mark.parametrize(
    ("preset", "data", "arch", "norms"),
    [
        ("cifar10-tuned", ["cifar10"], "small-cnn", ["l2", "linf"]),
        ("engm-l2", ["cifar10", "cifar100"], "preact-resnet18", ["l2"]),
        ("ENGM_Linf", ["cifar10", "cifar100"], "preact-resnet18", ["linf"]),
    ],
)
def test_a_comparison_tunes_every_row_alike_and_reports_three_seeds(preset, data, arch, norms):
    search, cells = grid_of(preset).search, cells_of(preset)
    rows = product(data, [arch], norms, FIVE, BOTH, [0, 1, 2])
    assert values(cells, "data", "arch", "norm", "method", "outer", "seed") == sorted(rows)
    assert {cell.evaluation.suite for cell in cells} <= {"standard", "all"}
    for side in search.sides.values():
        of_method = {"trades": ["kl_weight"], "mart": ["kl_weight"], "awp": ["awp_gamma"], "ft": ["ft_ratio"], "at": []}
        of_outer = ["alpha"] if side.settings.outer == "engm" else []
        assert side.tuned == ["lr", "weight_decay", *of_method[side.settings.method], *of_outer]
    assert list(search.budgets.values()) == [20] * len(search.sides)


def test_the_untuned_cpu_preset_has_one_seed_of_every_row():
    assert values(cells_of("cifar10-cpu"), "norm", "method", "outer") == sorted(product(["l2", "linf"], FIVE, BOTH))


def test_engm_l2_is_the_papers_table_with_its_threat():
    with files("bench.leaderboards").joinpath("published/engm-l2.csv").open() as table:
        published = list(csv.DictReader(table))
    cells = [cell for cell in cells_of("engm-l2") if cell.training.seed == 0]
    assert len([cell for cell in cells if cell.training.method != "ft"]) == len(published) == 16
    assert set(values(cells, "eps", "step", "steps", "epochs")) == {(128 / 255, 15 / 255, 10, 200)}


def test_ft_search_is_the_papers_grid_without_an_adversary():
    (side,) = grid_of("ft-search").search.sides.values()
    candidates = [[job.cell for job in side.trial_jobs(point)] for point, _ in side.plan.opening]
    assert values([cells[0] for cells in candidates], "ft_rate", "ft_steps", "ft_confidence", "ft_ratio") == sorted(
        product([0.01, 0.1, 1, 5, 10], [10, 80, 120], [0.9, 0.95, 0.98], [0.25, 0.5, 0.85])
    )
    assert all(values(cells, "seed") == [(2,), (3,), (4,)] for cells in candidates)
    assert set(values(candidates[0], "method", "arch", "eps")) == {("ft", "cnn-b", 0)}


def test_flags_replace_a_presets_settings_and_axes(data, capsys):
    words = ["--data", str(data), "--arch", "fc-a", "--epochs", "3", "--seeds", "4,5", "6", "--suite", "pgd"]
    assert main(["sweep", "engm-l2", *words, "--method", "at", "--outer", "msgd", "--dry-run", "--json"]) == 0
    settings = [cell["settings"] for cell in json.loads(capsys.readouterr().out)["cells"]]
    assert [(s["data"], s["arch"], s["epochs"], s["seed"]) for s in settings] == [
        (str(data), "fc-a", 3, seed) for seed in [100] * 12 + [4, 5, 6]
    ]


def test_a_shrunken_demo_ends_with_a_sentence_for_each_side_and_the_page(performed, monkeypatch, capsys):
    def shrunken(source):
        spec = overridden(read_spec(source), {"epochs": 1, "train_size": 40, "suite": "pgd", "n": 4, "arch": "fc-a"})
        return replace(spec, train=spec.train | {"steps": 1}, versus=replace(spec.versus, trials=1, max_seeds=3))

    monkeypatch.setattr(sweeping, "read_spec", shrunken)
    assert main(["demo", "--device", "cpu", "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert [cell["settings"]["method"] for cell in report["cells"]] == ["at", "natural", "trades"] * 3
    assert [pair["name"] for pair in report["comparisons"]] == ["Natural training", "TRADES"]
    assert all(pair["sentence"] in printed.err for pair in report["comparisons"])
    assert printed.err.endswith("The page: runs/demo/leaderboard/index.html\n")
    assert Path("runs/demo/leaderboard/index.html").exists()
