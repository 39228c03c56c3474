"""The scripts in docs/examples run, and show what they say that they show."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import bench
from tests.sweep.helpers import run_in_this_process

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name):
        with torch.random.fork_rng():
            return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_the_plain_loop_learns_to_be_robust(run):
    _, printed = run("plain_loop.py")
    clean, robust = map(float, re.findall(r"clean ([\d.]+)%, robust ([\d.]+)%", printed)[-1])
    assert 55 < robust < clean


def test_the_idea_gets_a_verdict(run, monkeypatch):
    run_in_this_process(monkeypatch)
    versus, less_work = bench.versus, {"arch": "fc-a", "epochs": 1, "trials": 2, "n": 30, "suite": "pgd"}
    monkeypatch.setattr(bench, "versus", lambda *sides, **given: versus(*sides, **given | less_work))
    variables, printed = run("idea_to_verdict.py")
    (comparison,) = variables["report"].comparisons
    assert "method.share" in comparison.row.tuned and len(comparison.row.seeds) == 3
    assert re.search("pairing .*trades", printed)


def test_the_audit_sees_through_the_defence(run):
    variables, printed = run("audit_a_defence.py")
    accuracy = variables["result"].accuracy
    assert accuracy["pgd20"] > 60 and accuracy["best_known"] < 20
    assert "BPDA" in printed and "FewerGreys" in printed
