"""A third norm, in one file of its own, is enough to train, attack and rank."""

import pytest
import torch

import bench
from bench.threats import THREATS, make_threat
from bench.threats.balls import Ball
from bench.threats.tensors import nonzero, peak, per_example
from bench.threats.threat import UsualSizes


class L4(Ball):
    norm, symbol, spellings = "l4", "ℓ4", ("4",)
    usual_sizes, cifar_step = UsualSizes(cifar=0.3), 0.06

    def size(self, change):
        return per_example(change.flatten(1).norm(4, dim=1), change)

    def _steepest(self, gradient):
        steepest = gradient.sign() * (gradient.abs() / nonzero(peak(gradient))) ** (1 / 3)
        return steepest / nonzero(self.size(steepest))


def test_a_new_norm_trains_attacks_and_ranks(tmp_path, monkeypatch, no_plots):
    with pytest.raises(bench.UsageError, match="--norm cannot be 'l4'"):
        bench.train(tmp_path, norm="l4")
    monkeypatch.setitem(THREATS, "l4", L4)
    given = {"norm": "L4", "arch": "fc-a", "epochs": 8, "device": "cpu"}
    results = {}
    for name, recipe in [("natural", {"method": "natural"}), ("at", {}), ("quick", {"inner": "quick"})]:
        bench.train(tmp_path / name, **given | recipe)
        results[name] = bench.evaluate_checkpoint(tmp_path / name, suite="fast", device="cpu")
    assert {(result.threat.norm, result.threat.eps) for result in results.values()} == {("l4", 0.3)}
    robust = {name: result.accuracy["best_known"] for name, result in results.items()}
    assert robust["natural"] + 3 < robust["at"] < results["at"].accuracy["clean"] - 10

    x = torch.full((1, 64), 0.5)
    assert make_threat("l4").contains(x + torch.tensor([[0.106], [0.107]]), x).tolist() == [True, False]
    (board,) = bench.leaderboard([tmp_path], out=tmp_path / "board").to_dict()["boards"]
    assert len(board["rows"]) == 3
    assert "ℓ4" in (tmp_path / "board/leaderboard.md").read_text(encoding="utf-8")
