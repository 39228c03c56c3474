"""No bound may be tighter than the truth. The bounds must also be tight enough for that to be a real test."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.attacks.verifier import Verifier
from bench.proofs import prover
from bench.proofs.bounds import Bounds, CrownBounds
from bench.proofs.graph import in_order
from bench.proofs.prover import STAGES, Prover
from bench.proofs.region import Region
from bench.proofs.slopes import OptimisedBounds, optimised_drop
from bench.proofs.tracing import trace
from bench.threats import Limits, Table, make_threat
from bench.threats.masks import Mask
from tests.proofs.exact import graded, least_margin, perceptron

SHARES = torch.tensor([1, 0.5, 0, 1, 0.25])
LIMITS = {
    "pixels": Limits(),
    "range": Limits(-2, 3),
    "mask": Limits(mask=Mask("shares").for_all(SHARES)),
    "table": Limits(table=Table(tuple(SHARES.tolist()))),
}


def near_the_ends(limits, *shape):
    """Draw inputs of which a third lie on an end of the range."""
    return (limits.low + limits.width * (1.5 * torch.rand(shape) - 0.25)).clamp(limits.low, limits.high)


@torch.no_grad()
def drops_by_stage(model, threat, x, weights):
    nodes, region = in_order(trace(model, x[0])), Region(threat, x)
    crown = CrownBounds(nodes, region)
    return [
        Bounds(nodes, region).largest_drop(nodes[-1], weights, by_intervals=True),
        crown.largest_drop(nodes[-1], weights),
        optimised_drop(OptimisedBounds(crown), nodes[-1], weights),
    ]


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l1", 0.8)])
def test_every_stage_allows_the_drop_that_a_solver_finds(norm, eps, limits):
    shares, limits = SHARES if limits in ("mask", "table") else 1.0, LIMITS[limits]
    threat, excess = make_threat(norm, eps * limits.width, limits=limits), []
    for widths in [(5, 2), (5, 8, 2), (5, 8, 6, 2), (5, 6, 6, 6, 2)]:
        model, x = perceptron(*widths).requires_grad_(False), near_the_ends(limits, 1, 5)
        least = least_margin(model, x, 0, norm, threat.eps, shares=shares, low=limits.low, high=limits.high)
        true_drop = float(model(x)[0] @ torch.tensor([1.0, -1.0])) - least
        drops = torch.cat(drops_by_stage(model, threat, x, torch.tensor([[1.0, -1.0]])))
        assert drops.min() >= true_drop - 1e-6  # The solver has a tolerance.
        excess.append(drops - true_drop)
    assert excess[0].max() < 2e-3  # A linear model's bound is exact.
    by_intervals, by_crown, by_slopes = torch.stack(excess).sum(0)
    assert by_slopes < by_crown and by_slopes < by_intervals / 2


@pytest.mark.parametrize("limits", LIMITS)
def test_the_l2_ball_is_cut_by_the_range_and_the_mask(limits):
    limits = LIMITS[limits]
    threat, x, weights = (
        make_threat("l2", 0.4 * limits.width, limits=limits),
        near_the_ends(limits, 1, 5),
        torch.randn(20, 5),
    )
    shares = torch.ones(5) if limits.shares(x) is None else SHARES
    # The best move is the weights times some factor, cut by the range. So try a great many factors.
    moves = -torch.logspace(-2, 4, 4000)[:, None, None] * weights * shares**2
    moves = (x + moves).clamp(limits.low, limits.high) - x
    allowed = (moves / shares.clamp_min(1e-9)).norm(dim=2) <= threat.eps
    best = (-(moves * weights).sum(2) * allowed).amax(0)
    bound = Region(threat, x).largest_drop(weights)
    assert (bound >= best - 1e-6).all() and bound.sum() < 1.03 * best.sum()


def test_a_row_outside_a_tables_range_may_move_only_toward_it():
    threat, x = make_threat("linf", 0.1, limits=Limits(table=Table())), torch.tensor([[1.5, -0.5]])
    drops = Region(threat, x).largest_drop(torch.cat([torch.eye(2), -torch.eye(2)]))
    assert drops.tolist() == pytest.approx([0.1, 0, 0, 0.1], abs=1e-5)


def test_only_what_the_solver_finds_robust_is_proved_and_each_stage_proves_some():
    model, threat, found = perceptron(4, 8, 8, 2).requires_grad_(False), make_threat("linf", 0.1), Counter()
    x = torch.rand(40, 4)
    model[-1].bias -= model(x).median(0).values
    proving = Prover(Verifier(model), x[0])
    for example, label in zip(x, model(x).argmax(1).tolist(), strict=True):
        found[
            proving.attempt(threat, example[None], label).proved_by,
            least_margin(model, example, label, "linf", 0.1) > 0,
        ] += 1
    assert {stage for stage, is_robust in found if not is_robust} == {None}
    assert all(found[stage, True] for stage in STAGES)
    assert found[None, True] <= 3


def test_the_proofs_and_the_fast_attack_close_in_on_the_truth():
    counts = graded([8], "linf", 0.1, 16, suite="verdict", solves_proved=True)
    assert 0 < counts["true"] - 2 <= counts["proved"] <= counts["true"] == counts["fast"] < counts["clean"]


def test_a_lead_that_fp32_can_round_away_is_not_proved():
    model = perceptron(1, 1, 2).requires_grad_(False)
    for layer, weight, bias in [(model[0], [[1.0]], [4096.0]), (model[2], [[0.0], [1.0]], [0.0, -4096.5])]:
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    # With real numbers, class 1 leads wherever the input is above 0.5.
    x, threat = torch.tensor([[0.6]]), make_threat("linf", 0.0999)
    assert Verifier(model).breaks(threat, x - threat.eps, x, torch.tensor([1]))
    proving = Prover(Verifier(model), x[0])
    assert not proving.attempt(threat, x, 1).proved_by
    assert proving.attempt(make_threat("linf", 0.05), x, 1).proved_by


@pytest.mark.parametrize("weight", [1e30, 1e-30])
def test_bounds_that_overflow_or_underflow_prove_nothing_false(weight):
    model = perceptron(1, 1, 1, 2).requires_grad_(False)
    for layer in model[::2]:
        nn.init.constant_(layer.weight, weight)
        nn.init.zeros_(layer.bias)
    model[-1].weight[0] = 0
    x = torch.tensor([[0.5]])
    assert not Prover(Verifier(model), x[0]).attempt(make_threat("linf", 0.1), x, 1).proved_by


@pytest.mark.parametrize(("name", "eps", "count"), [("marabou", 2 / 255, 4), ("mnist_cnn", 0.3, 1)])
def test_no_image_that_took_a_solver_to_break_is_proved(shared, monkeypatch, name, eps, count):
    monkeypatch.setattr(prover, "_WORTH_CROWN", math.inf)
    folder = shared / "reference"
    with np.load(folder / f"hard-{name}.npz") as hard:
        x, labels = torch.from_numpy(hard["x_test"][:count]), hard["y_test"][:count].tolist()
    x = x.reshape(*x.shape[:3], -1).permute(0, 3, 1, 2) / 255
    model = bench.load(folder / f"{name}.pth", arch=f"{folder}/nets.py:{name}", normalize="none", shape=x.shape[1:])
    proving = Prover(Verifier(model), x[0])
    for example, label in zip(x.split(1), labels, strict=True):
        assert 1 < proving.attempt(make_threat("linf", eps), example, label).looseness < math.inf
