from copy import deepcopy

import pytest
import torch
from torch import nn

from bench.methods import METHODS
from tests.training import oracles
from tests.training.helpers import batch, network, stepper_for, take_step
from tests.training.oracles import flat

THREATS = {"l2": (128 / 255, 15 / 255), "linf": (8 / 255, 2 / 255)}
# The loss, how the attack differs from PGD on the cross-entropy, and AWP's γ.
RECIPES = {
    "natural": (oracles.at, None, 0),
    "at": (oracles.at, {}, 0),
    "trades": (oracles.trades, {"climbs": "kl"}, 0),
    "mart": (oracles.mart, {}, 0),
    "awp": (oracles.at, {}, 0.01),
    "trades-awp": (oracles.trades, {"climbs": "kl"}, 0.005),
    "mart-awp": (oracles.mart, {}, 0.01),
    "fat": (oracles.at, {"patience": 0}, 0),
    "ft": (oracles.at, {}, 0),
}
ALPHA = 4


def plain_update(model, velocity, method, norm, alpha, x, y, start, update):
    losses, attack, gamma = RECIPES[method]
    parameters = list(model.parameters())
    model.eval()
    if method == "ft":
        x = oracles.friendly(model, x, y, oracles.friendly_steps(update + 1, 10, 4), 0.1, 0.98).clamp(0, 1)
    x_adv = x if attack is None else oracles.pgd(model, x, start, y, norm, *THREATS[norm], 3, **attack)
    model.train()
    twin = deepcopy(model)
    shifts = oracles.awp_shifts(twin, losses(twin, x, x_adv, y).mean(), gamma)
    for parameter, shift in zip(parameters, shifts, strict=True):
        parameter.data += shift
    rows = oracles.example_gradients(model, losses(model, x, x_adv, y))
    gradient = torch.stack([row * min(1, alpha / row.norm()) for row in rows]).mean(0)
    velocity.mul_(0.9).add_(gradient + 5e-4 * flat(parameters))
    nn.utils.vector_to_parameters(flat(parameters) - 0.02 * velocity - flat(shifts), parameters)


def assert_follows_the_plain_loop(model, method, outer, norm):
    twin = deepcopy(model).double()
    velocity, alpha = 0 * flat(twin.parameters()), ALPHA if outer == "engm" else torch.inf
    stepper = stepper_for(model, method=method, outer=outer, norm=norm, alpha=ALPHA, lr=0.02, ft_rate=0.1)
    weights = []
    for update in range(2):
        x, y = batch(update)
        inner = stepper.inner(stepper.threats[0])
        start = inner.start(inner.threat, x, torch.Generator().manual_seed(update)) if inner else x
        plain_update(twin, velocity, method, norm, alpha, x.double(), y, start.double(), update)
        weights.append(take_step(stepper, update).weights)
    torch.testing.assert_close(model.state_dict(), twin.float().state_dict(), atol=1e-5, rtol=1e-4)
    assert (torch.cat(weights).min() < 0.95) == (outer == "engm")


@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.parametrize("outer", ["msgd", "engm"])
@pytest.mark.parametrize("method", RECIPES)
def test_two_updates_equal_a_plain_loop(method, outer, norm):
    assert_follows_the_plain_loop(network(), method, outer, norm)


@pytest.mark.parametrize("method", RECIPES)
def test_with_batch_norm_the_running_statistics_match_too(method):
    assert_follows_the_plain_loop(network(batch_norm=True), method, "msgd", "l2")


@pytest.mark.parametrize("outer", ["msgd", "engm", "engm-fast"])
@pytest.mark.parametrize("method", METHODS)
def test_tuned_and_plain_agree(method, outer):
    models = []
    for plain in (False, True):
        models.append(network(batch_norm=True))
        stepper = stepper_for(models[-1], method=method, outer=outer, lr=0.02, plain=plain)
        assert stepper.attack_model.channels_last != plain
        for update in range(3):
            take_step(stepper, update)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-4, rtol=1e-3)
    assert (flat(models[0].parameters()) - flat(network(batch_norm=True).parameters())).norm() > 0.05


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_adam_equals_torchs_on_the_mean_loss(name, kind):
    model, twin = network(), network()
    stepper = stepper_for(model, method="natural", optimizer=name, weight_decay=0.5)
    optimizer = kind(twin.parameters(), 1e-3, weight_decay=0.5)
    for update in range(3):
        take_step(stepper, update)
        x, y = batch(update)
        optimizer.zero_grad()
        oracles.at(twin, x, x, y).mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_radius_zero_is_natural_training():
    models = network(), network()
    take_step(stepper_for(models[0], method="at", eps=0), 0)
    take_step(stepper_for(models[1], method="natural"), 0)
    assert torch.equal(*(flat(model.parameters()) for model in models))


class Centre(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, x):
        return x.sub_(0.5) if self.in_place else x - 0.5


@pytest.mark.parametrize("outer", ["msgd", "engm", "engm-fast"])
def test_a_model_may_normalise_its_input_in_place(outer):
    models = [nn.Sequential(Centre(in_place), network()) for in_place in (True, False)]
    for model in models:
        take_step(stepper_for(model, method="trades-awp", outer=outer, lr=0.02, plain=True), 0)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("outer", ["msgd", "engm", "engm-fast"])
def test_frozen_and_unused_parameters_stay_as_they_are(outer):
    model = network(batch_norm=True)
    model.unused = nn.Parameter(torch.ones(2, 2))
    model[0].requires_grad_(False)
    model[1].requires_grad_(False).eval()
    before = deepcopy(model.state_dict())
    take_step(stepper_for(model, method="awp", outer=outer), 0)
    same = {name.partition(".")[0] for name, value in model.state_dict().items() if torch.equal(value, before[name])}
    assert same == {"unused", "0", "1"}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("step", {0: 1, 7: 1, 8: 0.1, 11: 0.1, 12: 0.01, 15: 0.01}),
        ("cosine", {0: 1, 4: 0.5 + 0.5**1.5, 8: 0.5, 12: 0.5 - 0.5**1.5}),
        ("one-cycle", {0: 0.5 / 6.4, 5: 5.5 / 6.4, 6: 9.5 / 9.6, 15: 0.5 / 9.6}),
        ("constant", {0: 1, 15: 1}),
        ("linear", {0: 15.5 / 16, 15: 0.5 / 16}),
        (lambda progress: 2 - progress, {0: 2, 4: 1.75}),
    ],
)
def test_each_update_moves_by_the_scheduled_rate(schedule, expected):
    for update, share in expected.items():
        model = network()
        before = flat(model.parameters())
        stepper = stepper_for(model, method="natural", schedule=schedule, lr=0.3, weight_decay=0)
        gradient_norm = take_step(stepper, update).gradient_norm
        assert (flat(model.parameters()) - before).norm() / gradient_norm == pytest.approx(0.3 * share, rel=1e-3)
