"""`bench.attack`, which gives adversarial examples as a tensor."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench import attack
from bench.threats import THREATS, make_threat
from tests.attacks.specimens import SHAPE, breakable, convolutional, examples, linear, threat


class Around(nn.Module):
    def __init__(self, net, before=None):
        super().__init__()
        self.net, self.before = net, before or nn.Identity()

    def forward(self, x):
        return self.net(self.before(x))


def changed(points, x):
    return (points != x).flatten(1).any(1)


@pytest.mark.parametrize(
    ("name", "norm", "flags"),
    [("fast", "l2", {}), ("fast", "l1", {}), ("pgd", "linf", {}), ("deep", "linf", {"deep_budget": 200})],
)
def test_it_breaks_what_can_be_broken_and_returns_the_rest_clean(name, norm, flags):
    model, ball = linear(2), threat(norm, scale=2)
    x, y = examples(model, 60)
    points = attack(model, x, y, attack=name, norm=norm, eps=ball.eps, **flags)
    assert torch.equal(changed(points, x), breakable(model, ball, x, y))
    assert torch.equal(model(points).argmax(1) != y, changed(points, x))
    assert ball.contains(points, x).all()


def test_autoattack_breaks_what_can_be_broken():
    model, ball = linear(4), threat("linf")
    x, y = examples(model, 20)
    x, y = (part[breakable(model, ball, x, y)] for part in (x, y))
    points = attack(model, x, y, attack="autoattack", norm="linf", eps=ball.eps)
    assert (model(points).argmax(1) != y).all() and ball.contains(points, x).all()
    with pytest.raises(bench.UsageError, match="define no version"):
        attack(model, x, y, attack="autoattack", mask=torch.rand(SHAPE))


@pytest.mark.parametrize("name", ["fast", "pgd"])
@pytest.mark.parametrize("norm", THREATS)
def test_it_works_under_every_threat(name, norm):
    model = linear(3)
    x, y = examples(model, 8)
    eps = {"l2": 1, "linf": 0.1, "spatial": 30}.get(norm, 3)
    points = attack(model, x, y, attack=name, norm=norm, eps=eps)
    assert changed(points, x).any()
    assert torch.equal(model(points).argmax(1) != y, changed(points, x))
    assert make_threat(norm, eps, values=x[0].numel()).contains(points, x).all()


@pytest.mark.parametrize("name", ["fast", "pgd"])
def test_it_keeps_to_a_range_and_to_each_examples_mask(name):
    model = linear(3)
    x = 2 * torch.rand(10, *SHAPE) - 1
    y, mask = model(x).argmax(1), torch.rand(x.shape) < 0.5
    points = attack(model, x, y, attack=name, norm="linf", eps=0.8, range=(-1, 1), mask=mask)
    assert changed(points, x).all() and points.min() == -1 and points.max() == 1
    assert torch.equal(points[~mask], x[~mask])


def test_for_training_pgd_gives_every_example_its_last_iterate():
    model, ball = linear(2), threat("linf")
    x, y = examples(model, 30)
    points = attack(model, x, y, attack="pgd", norm="linf", eps=ball.eps, steps=10, breaks_only=False)
    weight = model[1].weight
    assert torch.allclose(points, x + ball.eps * (weight[1 - y] - weight[y]).sign().view_as(x))


@pytest.mark.parametrize("name", ["fast", "pgd"])
def test_it_leaves_the_model_the_callers_graph_and_the_random_state_as_found(name):
    model = convolutional()
    x, y = examples(model, 16)
    model.requires_grad_().train()[0].requires_grad_(False)
    loss = model(x).sum()
    weights = copy.deepcopy(model.state_dict())

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    with torch.inference_mode(), torch.autocast("cpu"):
        points = attack(model, x.clone(), y.clone(), attack=name, eps=2)
    assert changed(points, x).any() and points.dtype == x.dtype and points.is_contiguous()
    assert not points.is_inference() and not points.requires_grad
    assert states() == before and all(layer.training for layer in model.modules())
    assert [parameter.requires_grad for parameter in model.parameters()] == [False] * 2 + [True] * 6
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    loss.backward()


def test_later_calls_spend_only_the_attacks_passes_and_follow_the_weights():
    model, passes = linear(2), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    x, y = examples(model, 32)
    given = {"attack": "pgd", "steps": 10, "norm": "linf", "eps": 0.01, "breaks_only": False}
    first = attack(model, x, y, **given)
    passes.clear()
    model[1].weight.neg_()
    assert torch.allclose(attack(model, x, y, **given) - x, x - first, atol=1e-6)
    assert passes == [32] * 10


def test_pgds_quick_copy_follows_training_and_lets_the_model_go():
    model = nn.Sequential(nn.Conv2d(3, 300, 3), nn.BatchNorm2d(300), nn.Flatten(), nn.Linear(4800, 2))
    x, y = torch.rand(8, *SHAPE), torch.arange(8) % 2
    given = {"attack": "pgd", "steps": 10, "norm": "linf", "eps": 0.01, "breaks_only": False}
    first = attack(model, x, y, **given)
    assert torch.equal(attack(model, x, y, **given), first)
    with torch.no_grad():
        model[1].weight.normal_()
    points = attack(model, x, y, **given)
    assert not torch.allclose(points, first) and torch.allclose(points, attack(model, x, y, plain=True, **given))

    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_defence_that_is_switched_on_later_is_still_seen_through():
    model, ball = Around(linear(10)), threat("linf")
    x, y = examples(model, 40)
    expected = breakable(model.net, ball, x, y)
    assert torch.equal(changed(attack(model, x, y, norm="linf", eps=ball.eps), x), expected)
    del model.before
    model.before = lambda x: torch.from_numpy(x.detach().numpy().round(6))
    assert torch.equal(changed(attack(model, x, y, norm="linf", eps=ball.eps), x), expected)
    with pytest.raises(bench.UsageError, match="No gradient"):
        attack(model, x, y, attack="pgd")


@pytest.mark.parametrize("name", ["fast", "pgd"])
def test_a_random_model_is_broken_where_most_draws_are_wrong(name):
    net, ball = linear(2), threat("linf", scale=2)
    x, y = examples(net, 12)
    model = Around(net, lambda x: x + 1e-4 * torch.randn_like(x))
    points = attack(model, x, y, attack=name, norm="linf", eps=ball.eps)
    assert torch.equal(changed(points, x), breakable(net, ball, x, y))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attack": "pdg"}, "pgd"),
        ({"epsilon": 0.1}, "no keyword 'epsilon'"),
        ({"steps": 10}, 'only for attack="pgd"'),
        ({"norm": "linf", "eps": 8}, "8/255"),
        ({"x": torch.full((2, *SHAPE), -2.0)}, "range="),
        ({"x": torch.full((2, *SHAPE), torch.nan)}, "nan"),
        ({"x": torch.zeros(2, *SHAPE, dtype=torch.uint8)}, "x / 255"),
        ({"x": torch.zeros(SHAPE)}, "one label for each"),
        ({"y": torch.tensor([1, 3])}, "classes 0 to 2"),
        ({"model": torch.relu}, "torch.nn.Module"),
        ({"model": nn.Identity()}, "one logit for each class"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(bench.UsageError, match=message):
        attack(**{"model": linear(3), "x": torch.rand(2, *SHAPE), "y": torch.tensor([0, 1])} | change)
