"""The smallest radius and the targeted attack on linear models, against linear and quadratic programs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize
from torch import nn

from bench.attacks.attack_model import AttackModel
from bench.attacks.fast import targeted_attack
from bench.attacks.smallest import smallest_breaks
from bench.attacks.verifier import Verifier
from bench.threats import make_threat
from tests.attacks.specimens import generator

VALUES = 24
EACH_NORM = pytest.mark.parametrize("norm", ["l1", "l2", "linf"])


def specimen(classes, count, scale=1):
    """A third of the values lie on the edge of [0, 1], as in digits."""
    model = nn.Linear(VALUES, classes).requires_grad_(False)
    model.weight.normal_(std=scale)
    model.bias.copy_(-model.weight.sum(1) / 2)
    x = (1.5 * torch.rand(count, VALUES) - 0.25).clamp(0, 1)
    return model, x, model(x).argmax(1)


def exact_radius(model, norm, x, winner, losers):
    """The least change within [0, 1] that lifts `winner` to the level of every loser."""
    weight, logits, x = model.weight.double().numpy(), model(x).double().numpy(), x.double().numpy()
    slopes, needed = weight[winner] - weight[losers], logits[losers] - logits[winner]
    slopes, needed = slopes / np.abs(weight).max(), needed / np.abs(weight).max()
    both, bounds = np.hstack([slopes, -slopes]), [(0, room) for room in (*(1 - x), *x)]  # rises, then falls
    if norm == "l1":
        solved = linprog(np.ones(2 * VALUES), -both, -needed, bounds=bounds)
    elif norm == "linf":
        rows = np.block([[-both, np.zeros((len(losers), 1))], [np.eye(2 * VALUES), -np.ones((2 * VALUES, 1))]])
        solved = linprog(np.eye(2 * VALUES + 1)[-1], rows, [*-needed, *[0] * 2 * VALUES], bounds=[*bounds, (0, 1)])
    else:
        reaches = {"type": "ineq", "fun": lambda z: both @ z - needed, "jac": lambda z: both}
        solved = minimize(
            lambda z: (z @ z, 2 * z), np.zeros(2 * VALUES), jac=True, bounds=bounds, constraints=reaches, tol=1e-12
        )
        solved.fun **= 0.5
    return solved.fun if solved.success else np.inf


@EACH_NORM
@pytest.mark.parametrize(
    ("classes", "device"), [(2, "cpu"), (12, "cpu"), pytest.param(3, "cuda", marks=pytest.mark.cuda)]
)
def test_the_smallest_radius_is_within_two_percent_of_the_exact_one(norm, classes, device):
    model, x, y = specimen(classes, 20)
    exact = torch.tensor(
        [
            min(exact_radius(model, norm, one, rival, [label]) for rival in range(classes) if rival != label)
            for one, label in zip(x, y.tolist(), strict=True)
        ]
    )
    model, x, y = (own.to(device) for own in (model, x, y))
    attack_model = AttackModel(model, 64, graphs=device == "cuda")
    points = smallest_breaks(attack_model, Verifier(model), make_threat(norm), x, y)
    ratios = make_threat(norm).size(points - x)[:, 0].cpu() / exact
    assert (model(points).argmax(1) != y).all() and points.min() >= 0 and points.max() <= 1
    assert 0.999 < ratios.min() <= ratios.max() < 1.02
    assert attack_model.has_replayed == (device == "cuda")


def test_only_the_verifier_says_where_the_boundary_is():
    model, x, y = specimen(2, 20)
    true = smallest_breaks(AttackModel(model), Verifier(model), make_threat("l2"), x, y)
    found = smallest_breaks(
        AttackModel(lambda x: model(x) + 0.1 * torch.arange(2)), Verifier(model), make_threat("l2"), x, y
    )
    torch.testing.assert_close((found - x).norm(dim=1), (true - x).norm(dim=1), rtol=0.02, atol=0.02)


def test_an_example_that_nothing_breaks_comes_back_unchanged():
    model, x, _ = specimen(3, 4)
    model.bias[0] += 100
    y = torch.zeros(4, dtype=torch.int64)
    assert torch.equal(smallest_breaks(AttackModel(model), Verifier(model), make_threat("linf"), x, y), x)


@EACH_NORM
@pytest.mark.parametrize("scale", [0.01, 10])
def test_the_targeted_attack_reaches_the_goals_that_can_be_reached(norm, scale):
    model, x, y = specimen(10, 60, scale)
    goals = (y + torch.randint(1, 10, y.shape)) % 10
    exact = torch.tensor(
        [
            exact_radius(model, norm, one, goal, [other for other in range(10) if other != goal])
            for one, goal in zip(x, goals.tolist(), strict=True)
        ]
    )
    threat = replace(make_threat(norm, eps := float(exact.median()) * 1.001), targeted=True)
    found = targeted_attack(AttackModel(model), Verifier(model), threat, x, goals, generator())
    assert found.broken[exact < 0.98 * eps].all() and not found.broken[exact > eps].any()
    assert torch.equal(model(found.points).argmax(1) == goals, found.broken)
    assert threat.contains(found.points, x).all()
