from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import bench
from bench.evaluation.settings import EvalSettings
from bench.records.identity import defining, differences, identity
from bench.training.settings import TrainSettings
from tests.records.conftest import NET

QUICK = {"arch": "net.py:make", "data": "d.npz", "epochs": 1, "steps": 1}


@pytest.mark.parametrize("kind", [TrainSettings, EvalSettings])
def test_every_setting_counts_unless_it_says_otherwise(kind):
    usual = identity(defining(kind()), {})
    for field in fields(kind):
        changed = differences(usual, identity(defining(replace(kind(), **{field.name: "other"})), {}))
        assert changed == ([] if field.metadata["affects"] == "nothing" else [field.name])


def stored():
    return sorted(Path("run/results").glob("*.result.json"))


def test_only_the_very_same_evaluation_takes_a_results_place():
    bench.train("run", **QUICK)
    Path("mine.py").write_text("def attack(model, x, y, threat): return x")

    def evaluate(**given):
        bench.evaluate_checkpoint("run", suite="pgd", attack="mine.py:attack", **given)
        return len(stored())

    assert [evaluate(), evaluate(), evaluate(eps="128/255", device="cpu")] == [1, 1, 1]
    assert evaluate(layout="channels-last") == 2
    Path("mine.py").write_text("def attack(model, x, y, threat): return x + 0")
    assert evaluate() == 3
    Path("net.py").write_text(NET.format("Tanh"))
    assert evaluate(arch="net.py:make") == 4


def test_other_initial_weights_under_one_name_are_another_run():
    bench.train("first", **QUICK)
    bench.train("run", **QUICK, init="first")
    Path("first").rename("gone")
    bench.train("first", **QUICK, seed=1)
    with pytest.raises(bench.UsageError, match="weights of first"):
        bench.train("run", **QUICK, init="first")


def test_losses_with_other_class_weights_are_other_runs_and_rows():
    def weighted(weights):
        return lambda model, x, x_adv, y: torch.nn.functional.cross_entropy(model(x_adv), y, weights, reduction="none")

    for seed, weights in enumerate([torch.ones(10), torch.ones(10), torch.arange(10.0)]):
        bench.evaluate_checkpoint(
            bench.train(f"runs/{seed}", **QUICK, method=weighted(weights), seed=seed).folder, eps=0
        )
    with pytest.raises(bench.UsageError, match="code"):
        bench.train("runs/0", **QUICK, method=weighted(torch.arange(10.0)))
    (board,) = bench.leaderboard(["runs"]).to_dict()["boards"]
    assert sorted(len(row["models"]) for row in board["rows"]) == [1, 2]


def test_saved_breaks_replace_no_file_but_their_own():
    bench.train("run", **QUICK)
    for _ in range(2):
        bench.evaluate_checkpoint("run", suite="pgd", save_adversarial="breaks.npz")
    before = {name: Path(name).read_bytes() for name in ("d.npz", "breaks.npz")}
    for name in before:
        with pytest.raises(bench.UsageError, match=name):
            bench.evaluate_checkpoint("run", suite="pgd", eps=0.1, save_adversarial=name)
    assert before == {name: Path(name).read_bytes() for name in before} and len(np.load("breaks.npz")["x_adv"]) == 40
