import json
from types import SimpleNamespace

import pytest
import torch

import bench
from bench.attacks import autoattack
from bench.checkup import steps as checkup
from bench.cli.main import main
from bench.hardware import tuning
from bench.models.registry import build_network
from bench.speed import STEPS_AND_ATTACKS, peers, races, runs, specimens, timing
from bench.speed.timing import Contender, Race, interleaved


def test_rounds_alternate_leave_out_the_warm_up_and_end_within_the_budget(monkeypatch):
    turns = []

    def lasting(name, seconds):
        return lambda: turns.append(name) or seconds

    monkeypatch.setattr(timing, "seconds", lambda work, device: work())
    contenders = {"a": Contender(lasting("a", 1), lasting("A", 50)), "b": Contender(lasting("b", 3), lasting("B", 7))}
    times = interleaved(contenders, torch.device("cpu"), budget=13)
    assert "".join(turns) == "ABabbaab"
    assert (times["a"].warm_up, Race("", "", times["b"], times["a"]).ratios) == (50, [3, 3, 3])


def test_a_shrunken_run_reports_every_ratio_and_the_survivors(monkeypatch, capsys):
    monkeypatch.setattr(races, "build_network", lambda _, *rest: build_network("small-cnn", *rest))
    monkeypatch.setitem(tuning._FLOPS_THAT_REPAY_COMPILING, "cpu", float("inf"))
    monkeypatch.setitem(races._AUTOATTACK_EXAMPLES, "cpu", 12)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(specimens, "_UPDATES", 30)
    monkeypatch.setattr(autoattack, "stages", lambda *_: ("apgd-ce",))
    monkeypatch.setattr(peers, "autoattack", lambda model, threat, x, y: torch.zeros(len(y), dtype=torch.bool))
    assert main(["speed", "--device", "cpu", "--json", "--only", *STEPS_AND_ATTACKS]) == 0
    report = json.loads(capsys.readouterr().out)
    assert set(report["ratios"]) == {*STEPS_AND_ATTACKS, "engm_fast_cost"}
    assert 1 <= report["engm_memory"] < 3
    assert checkup.speed("cpu", ["quick_step"])["ratios"].keys() == {"quick_step"}
    for counts in report["survivors"].values():
        assert counts["attacked"] >= counts["ours"] == counts["different"] > counts["peer"] == 0


@pytest.mark.parametrize(("accuracies", "epochs", "ratios"), [([40, 39, 40], 2, {"rapid": 3}), ([40, *[9] * 6], 8, {})])
def test_rapid_trains_ever_longer_until_it_is_as_robust_or_slower(monkeypatch, no_plots, accuracies, epochs, ratios):
    scores, train = iter([*accuracies, 9]), bench.train
    monkeypatch.setattr(specimens, "_SAVED", {"train": 30, "test": 10})
    monkeypatch.setattr(bench, "train", lambda out, **given: train(out, **given | {"epochs": 1, "steps": 1}))
    monkeypatch.setattr(bench, "evaluate_checkpoint", lambda *_, **__: SimpleNamespace(accuracy={"fast": next(scores)}))
    monkeypatch.setattr(
        runs, "seconds", lambda work, _: work() and work.keywords["epochs"] * (1 + ("lr" in work.keywords))
    )
    report = bench.measure_speed(["rapid"], device="cpu").to_dict()
    assert (report["ratios"], report["rapid_epochs"], report["usual_accuracy"]) == (ratios, epochs, 40)


def test_whole_runs_are_priced_from_their_parts(monkeypatch):
    def train(out, outer="msgd", arch=None, **given):
        return SimpleNamespace(history=[{"seconds": {"msgd": 2, "engm": 3}[outer]}], cost=30 if arch else 20)

    monkeypatch.setattr(specimens, "_SAVED", {"train": 200, "test": 80})
    monkeypatch.setattr(bench, "train", train)
    monkeypatch.setattr(bench, "evaluate_checkpoint", lambda _, suite, **__: SimpleNamespace(cost=len(suite)))
    monkeypatch.setattr(runs, "seconds", lambda work, _: work().cost)
    report = bench.measure_speed(["engm_epoch", "versus"], device="cpu").to_dict()
    # A trial trains on four fifths of the images, and is scored on half as many as a seed.
    tuned = 16 * (0.8 * 20 + len("verdict") / 2) + 3 * (20 + len("verdict"))
    five_trials = 5 * (0.8 * 30 + len("fast") / 2) + 3 * (30 + len("fast"))
    assert report["ratios"] == pytest.approx({"engm_epoch": 1.5, "versus": tuned / five_trials})
    assert report["rapid_epoch_gain"] == 1.5
