import json

import torch

from bench.attacks import autoattack
from bench.checkup import steps as checkup
from bench.cli.main import main
from bench.hardware import tuning
from bench.models.registry import build_network
from bench.speed import attacks, peers, specimens, steps, timing
from bench.speed.keys import KEYS
from bench.speed.timing import Comparison, Contender, interleaved


def test_rounds_alternate_leave_out_the_warm_up_and_end_within_the_budget(monkeypatch):
    turns = []

    def lasting(name, seconds):
        return lambda: turns.append(name) or seconds

    monkeypatch.setattr(timing, "seconds", lambda work, device: work())
    contenders = {"a": Contender(lasting("a", 1), lasting("A", 50)), "b": Contender(lasting("b", 3), lasting("B", 7))}
    times = interleaved(contenders, torch.device("cpu"), budget=13)
    assert "".join(turns) == "ABabbaab"
    assert (times["a"].warm_up, Comparison("", "", times["b"], times["a"]).ratios) == (50, [3, 3, 3])


def test_a_shrunken_run_reports_every_ratio_and_the_survivors(monkeypatch, capsys):
    for module in (attacks, steps):
        monkeypatch.setattr(module, "build_network", lambda _, *rest: build_network("small-cnn", *rest))
    monkeypatch.setitem(tuning._FLOPS_THAT_REPAY_COMPILING, "cpu", float("inf"))
    monkeypatch.setitem(attacks._AUTOATTACK_EXAMPLES, "cpu", 12)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(specimens, "_UPDATES", 30)
    monkeypatch.setattr(autoattack, "stages", lambda *_: ("apgd-ce",))
    monkeypatch.setattr(peers, "autoattack", lambda model, threat, x, y: torch.zeros(len(y), dtype=torch.bool))
    assert main(["speed", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert set(report["ratios"]) == {*KEYS, "engm_fast_cost"}
    assert 1 <= report["engm_memory"] < 3
    assert checkup.speed("cpu", ["quick_step"])["ratios"].keys() == {"quick_step"}
    for counts in report["survivors"].values():
        assert counts["attacked"] >= counts["ours"] == counts["different"] > counts["peer"] == 0
