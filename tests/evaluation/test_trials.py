"""Scoring a tuning trial, which does only what the tuner reads."""

import pytest

import bench
from bench.evaluation.flow import evaluate_held_out
from bench.evaluation.settings import EvalSettings
from bench.records.run import Run

NETWORK = """from torch import nn
class Network(nn.Sequential):
    def forward(self, x):
        return super().forward({} if not self.training else x)
def make(num_classes=10):
    return Network(nn.Flatten(), nn.Linear(64, num_classes))
"""


def trained(folder, inputs):
    (folder / "net.py").write_text(NETWORK.format(inputs))
    recipe = {"epochs": 2, "steps": 1, "train_size": 400, "optimizer": "adam", "lr": 0.03, "batch_size": 32}
    bench.train(folder / "run", arch=f"{folder}/net.py:make", data="digits", norm="linf", eps=0.1, **recipe)
    return Run(folder / "run")


def scored(run, suite):
    return evaluate_held_out(run, lambda dataset: dataset.test, EvalSettings(suite=suite, n=60, device="cpu"))


@pytest.mark.usefixtures("no_plots")
def test_a_trial_meets_only_the_suites_strongest_own_attack(tmp_path):
    run = trained(tmp_path, "x")
    trial = scored(run, "standard")
    assert list(trial.outcomes) == ["clean", "fast", "best_known"]
    assert list(scored(run, "pgd").outcomes) == ["clean", "pgd20", "best_known"]
    assert not (run.folder / "results").exists()
    assert trial.outcomes["fast"] == bench.evaluate_checkpoint(run.folder, suite="fast", n=60).outcomes["fast"]


@pytest.mark.usefixtures("no_plots")
def test_a_false_defence_cannot_win_a_trial_that_pgd_scores(tmp_path):
    accuracy = scored(trained(tmp_path, "(16 * x).round() / 16"), "pgd").accuracy
    assert accuracy["best_known"] == accuracy["fast"] < accuracy["pgd20"] - 10


def test_a_seed_stores_only_what_a_verdict_reads_and_a_later_evaluation_adds_the_rest(tmp_path, pictures):
    run = trained(tmp_path, "(16 * x).round() / 16")
    seed = bench.evaluate_checkpoint(run.folder, suite="verdict", n=60)
    assert list(seed.outcomes) == ["clean", "fast", "best_known"]
    assert seed.training.last_outcomes is None
    assert [path.suffix for path in (run.folder / "results").iterdir()] == [".json"]

    whole = bench.evaluate_checkpoint(run.folder, suite="fast", n=60)
    assert (whole.outcomes["fast"], whole.seconds["fast"]) == (seed.outcomes["fast"], seed.seconds["fast"])
    assert whole.training.overfit is not None
    assert list((run.folder / "results").glob("*.examples.png"))
    assert seed.flags == [flag for flag in whole.flags if flag.doubts("fast")] != []
