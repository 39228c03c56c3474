from copy import deepcopy
from fractions import Fraction

import pytest
import torch
from torch.nn import functional as F

from bench.models.simplifiers import Simplifier
from bench.training.flow import train
from tests.training import oracles
from tests.training.helpers import QUICK, batch, network, stepper_for, take_step, weights
from tests.training.oracles import flat


@pytest.mark.parametrize(("first", "ratio"), [(10, "0.25"), (80, "0.5"), (120, "0.85"), (100, "1")])
def test_friendly_steps_follow_the_schedule_in_exact_arithmetic(first, ratio):
    curriculum = stepper_for(network(), 50, method="ft", ft_steps=first, ft_ratio=ratio).curriculum
    expected = [oracles.friendly_steps(xi, first, 200 * Fraction(ratio)) for xi in range(1, 201)]
    assert [curriculum.steps(update) for update in range(200)] == expected
    assert [curriculum.simplifies(update) for update in range(200)] == [steps > 0 for steps in expected]


@pytest.mark.parametrize("eps", [0, 0.5])
def test_friendly_inputs_descend_the_batch_mean_and_are_clamped_only_for_an_attack(eps):
    model, (x, y) = network(batch_norm=True).eval(), batch(count=20)
    top, predicted = model(x).softmax(1).max(1)
    y[:10], confidence = predicted[:10], top[:10].quantile(0.5).item()
    curriculum = stepper_for(model, method="ft", eps=eps, ft_rate=2, ft_confidence=confidence).curriculum
    expected = oracles.friendly(model, x, y, 5, 2, confidence)
    torch.testing.assert_close(curriculum.simplify(x, y, 1, 20), expected.clamp(0, 1) if eps else expected)
    assert 5 <= (expected == x).flatten(1).all(1).sum() < 20
    assert expected.min() < 0


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("linf", torch.inf)])
@pytest.mark.parametrize(("count", "scale"), [(4, 1), (200, 0.01)])
def test_by_default_an_input_moves_about_one_radius_whatever_the_batch_and_the_gradients_size(
    norm, order, count, scale
):
    model, (x, y) = network().eval(), batch(count=count)
    model[-1].weight.data *= scale
    simple = stepper_for(model, method="ft", norm=norm, eps=0.02).curriculum.simplify(x, y, 0, count)
    moved = (simple - x).flatten(1).norm(order, 1)
    assert moved.max() <= 0.02 + 1e-6 and moved.median() > 0.018
    assert F.cross_entropy(model(simple), y) < F.cross_entropy(model(x), y)


def neural(model, **given):
    stepper = stepper_for(model, method="nft", ft_ratio=0.5, **given)
    torch.nn.init.normal_(stepper.curriculum.simplifier.head.weight)
    return stepper


@pytest.mark.parametrize("eps", [0, 0.5])
def test_the_simplifier_trains_by_adam_on_the_papers_loss_with_the_classifier_fixed(eps):
    model, batches = network(batch_norm=True).eval(), [batch(seed) for seed in range(3)]
    curriculum, before = neural(model, eps=eps, nft_rate=0.003, nft_eta=7).curriculum, deepcopy(model.state_dict())
    twin = deepcopy(curriculum.simplifier)
    optimizer = torch.optim.Adam(twin.parameters(), 0.003)
    for x, y in batches:
        simple = twin(x, y)
        loss = F.cross_entropy(network(True).eval()(simple.clamp(0, 1) if eps else simple), y)
        optimizer.zero_grad()
        (loss + 7 * (1 - (1 - 4 / 8) ** 2) * (simple - x).square().mean()).backward()
        optimizer.step()
    curriculum.after_epoch(lambda: batches, 4)
    torch.testing.assert_close(curriculum.simplifier.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("update", "simplified"), [(0, True), (7, True), (8, False)])
def test_the_classifier_trains_on_the_simplifiers_output_until_the_schedule_ends(update, simplified):
    stepper, (x, y) = neural(network(), eps=0), batch(update)
    simplifier = stepper.curriculum.simplifier
    before, expected = flat(simplifier.parameters()), network()(simplifier(x, y) if simplified else x)
    torch.testing.assert_close(take_step(stepper, update).losses, F.cross_entropy(expected, y, reduction="none"))
    assert torch.equal(flat(simplifier.parameters()), before)


def test_rounding_adds_no_epoch_of_simplification():
    curriculum = stepper_for(network(), 10, method="nft", epochs=100, ft_ratio=0.55).curriculum
    assert curriculum.simplifies(549)
    assert not curriculum.simplifies(550)


@pytest.mark.parametrize("classes", [0, 4])
@pytest.mark.parametrize("shape", [(3, 7, 10), (1, 2, 2), (13,)])
def test_simplifiers_start_as_the_identity_and_see_labels_only_if_asked(shape, classes):
    simplifier, (x, y) = Simplifier(shape, classes, 8, 4), batch(shape=shape)
    assert torch.equal(simplifier(x, y), x)
    torch.nn.init.normal_(simplifier.head.weight)
    assert torch.equal(simplifier(x, y), simplifier(x, (y + 1) % 4)) == (classes == 0)


def test_the_simplifiers_sizes():
    assert [tuple(p.shape) for p in Simplifier((13,), 4, 8, 4).parameters() if p.ndim > 1] == [(256, 17), (13, 256)]
    unet = neural(network(), nft_filters=8, nft_blocks=4, nft_labels=True).curriculum.simplifier
    kernels = [p for p in unet.parameters() if p.ndim > 1]
    assert [len(kernel) for kernel in kernels] == [8, 8, 16, 16, 32, 32, 16, 16, 8, 8, 2]
    assert kernels[0].shape[1] == 2 + 4


@pytest.mark.parametrize("method", ["ft", "nft"])
def test_a_run_draws_simplified_inputs_and_chooses_among_later_epochs(tmp_path, monkeypatch, method):
    scores = iter([90, 80, 20, 10])
    monkeypatch.setattr("bench.training.loop.validate", lambda *_: {"val_clean": 99, "val_robust": next(scores)})
    monkeypatch.setattr("bench.training.loop.plot_history", lambda *_: None)
    trained = train(tmp_path, **QUICK | {"method": method, "epochs": 4, "ft_ratio": 0.5})
    assert trained.best_epoch == 3
    assert sorted(path.name for path in (tmp_path / "simplified").iterdir()) == ["epoch-001.png", "epoch-002.png"]
    assert all(name[0].isdigit() for name in weights(tmp_path, "best"))
