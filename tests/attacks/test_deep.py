"""Annealed and evolved searches, and the deep search's budget."""

import pytest
import torch
from torch import nn

import bench
from bench.attacks.annealing import annealed_search, evolved_search
from bench.attacks.attack_model import AttackModel
from bench.attacks.fast import deep_attack
from bench.attacks.searches import gradient_search
from bench.attacks.verifier import Verifier
from bench.threats import make_threat
from tests.attacks.specimens import breakable, convolutional, examples, generator, linear, threat

NORMS = pytest.mark.parametrize("norm", ["l2", "linf"])


def trap(x):
    """Class 1 wins only once a unit that is off in nearly all of the ball is on; the plain gradient leads away."""
    total = (x - 0.5).flatten(1).sum(1, keepdim=True)
    return torch.cat([torch.ones_like(total), 10 * (total - 1.2).relu() - 0.1 * total], 1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.4)])
def test_softened_relus_find_a_break_behind_a_unit_that_is_off(norm, eps):
    x, y, ball = torch.full((16, 1, 4, 4), 0.5), torch.zeros(16, dtype=torch.int64), make_threat(norm, eps, eps / 4, 20)
    pairs = x, y, torch.tensor([[False, True]]).expand(16, 2), x

    def breaks(points, _):
        return Verifier(trap).breaks(ball, points, x, y)

    assert not breaks(*gradient_search(AttackModel(trap), ball, 50, *pairs)).any()
    assert breaks(*annealed_search(AttackModel(trap), ball, 50, generator(), *pairs)).any()


@NORMS
def test_evolution_returns_legal_points_with_their_true_margins_and_never_loses_ground(norm):
    model, ball = convolutional(), threat(norm, scale=0.3)
    x, y = examples(model, 6)
    rivals = nn.functional.one_hot((y + 1) % 10, 10).bool()
    start, before = gradient_search(AttackModel(model), ball, 20, x, y, rivals, x)
    points, margins = evolved_search(AttackModel(model), ball, 3, generator(), x, y, rivals, start)
    logits, standing = model(points), model(points).argmax(1) == y
    assert ball.contains(points, x).all()
    assert (margins >= before - 1e-6).all()
    assert standing.any()
    torch.testing.assert_close(margins[standing], (logits[rivals] - logits[range(6), y])[standing])


@pytest.mark.parametrize("budget", [10, 3000])
def test_it_keeps_to_its_budget(budget):
    model, ball, passes = linear(10), threat("linf"), []
    x, y = examples(model, 16)

    def counted(x):
        passes.append(len(x) * (2 if x.requires_grad else 1))
        return model(x)

    found = deep_attack(AttackModel(counted, 16), Verifier(model), ball, x, y, generator(), budget)
    assert sum(passes) - 16 <= found.passes <= 16 * budget
    assert budget == 10 or torch.equal(found.broken, breakable(model, ball, x, y))


def test_it_breaks_examples_that_took_a_solver(shared, tmp_path):
    folder = shared / "reference"
    given = {"arch": f"{folder}/nets.py:marabou", "data": folder / "hard-marabou.npz", "normalize": "none"}
    result = bench.evaluate_checkpoint(
        folder / "marabou.pth", tmp_path, norm="linf", eps="2/255", suite="deep", deep_budget=5000, **given
    )
    assert result.outcomes["deep"].count("1") <= 4 < result.outcomes["pgd20"].count("1")
