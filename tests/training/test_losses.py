import pytest
import torch
from torch import nn

from bench.attacks.attack_model import AttackModel
from bench.threats import make_threat
from bench.training.inner import inner_attack
from bench.training.losses import Objective
from bench.training.settings import train_settings
from tests.training import oracles
from tests.training.helpers import batch, network
from tests.training.oracles import flat


def losses(method, *batch, **given):
    return Objective(train_settings({"method": method} | given)).losses(*batch, context=None)


def attack(method, **given):
    return inner_attack(train_settings({"method": method} | given))


@pytest.mark.parametrize(
    ("method", "oracle", "options"),
    [
        ("natural", oracles.at, {}),
        ("at", oracles.at, {}),
        ("trades", oracles.trades, {}),
        ("trades", oracles.trades, {"weight": 1.5}),
        ("mart", oracles.mart, {}),
        ("mart", oracles.mart, {"weight": 1.5}),
    ],
)
def test_losses_their_gradients_and_batch_statistics_equal_the_formulas(method, oracle, options):
    (x, y), x_adv = batch(count=12), batch(1, 12)[0] ** 3
    model, twin = network(batch_norm=True), network(batch_norm=True)
    found = losses(method, model, x, x_adv, y, kl_weight=options.get("weight"))
    expected = oracle(twin, x, x_adv, y, **options)
    torch.testing.assert_close(found, expected)
    gradients = oracles.example_gradients(model, found), oracles.example_gradients(twin, expected)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("method", ["trades", "mart"])
@pytest.mark.parametrize("label", [0, 1])
def test_gradients_are_finite_at_huge_logits(method, label):
    logits = [torch.tensor([row], requires_grad=True) for row in ([200.0, 0, 0], [0, 0, 200.0])]
    loss = losses(method, nn.Identity(), *logits, torch.tensor([label]))
    assert flat([loss, *torch.autograd.grad(loss, logits)]).isfinite().all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("method", ["at", "fat", "awp", "ft", "trades", "mart", "trades-awp"])
def test_where_attacks_start(method, norm):
    start = attack(method).start(
        make_threat(norm, 0.3, 0.1, 1), torch.zeros(2000, 50), torch.Generator().manual_seed(0)
    )
    if method in ("trades", "mart", "trades-awp"):
        assert start.std() == pytest.approx(0.001, rel=0.02)
    else:
        sizes, quarters = start.norm(dim=1) if norm == "l2" else start.abs(), torch.linspace(0, 1, 5)
        torch.testing.assert_close(sizes.quantile(quarters), 0.3 * quarters, atol=0.01, rtol=0)


@pytest.mark.parametrize("threat", [("l2", 0.6, 0.1, 8), ("linf", 0.1, 0.015, 8)])
@pytest.mark.parametrize(
    ("method", "given", "options"),
    [
        ("at", {}, {}),
        ("mart", {}, {}),
        ("trades", {}, {"climbs": "kl"}),
        ("fat", {}, {"patience": 0}),
        ("fat", {"fat_tau": 2}, {"patience": 2}),
    ],
)
def test_attacks_equal_a_loop_over_examples(method, given, options, threat):
    model, x = network().double().eval(), batch(count=12)[0].double()
    y, chosen = model(x).argmax(1), attack(method, **given)
    y[0] = (y[0] + 1) % 4
    start = chosen.start(make_threat(*threat), x, torch.Generator().manual_seed(0))
    found = chosen.search(AttackModel(model, 5), make_threat(*threat), x, start, y)
    torch.testing.assert_close(found, oracles.pgd(model, x, start, y, *threat, **options), atol=5e-4, rtol=0)
    assert torch.allclose(found, oracles.pgd(model, x, start, y, *threat), atol=5e-4) == (not options)


@pytest.mark.parametrize("method", ["at", "trades", "mart"])
def test_label_smoothing_changes_the_cross_entropy_alone(method):
    model, (x, y), x_adv = network(), batch(), batch(1)[0]
    logits = model(x if method == "trades" else x_adv)
    smooth, hard = (nn.functional.cross_entropy(logits, y, reduction="none", label_smoothing=s) for s in (0.2, 0))
    found = losses(method, model, x, x_adv, y, label_smoothing=0.2)
    torch.testing.assert_close(found, losses(method, model, x, x_adv, y) + smooth - hard)
