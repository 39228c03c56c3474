import re
from pathlib import Path

import pytest
import torch
from torch import nn

from bench.attacks.searcher import Searcher
from bench.attacks.threat import Threat
from bench.cli.main import main
from bench.errors import UsageError
from bench.runs import Run
from bench.training.inner import inner_attack
from bench.training.objectives import Objective
from bench.training.settings import train_settings

from . import oracles
from .helpers import QUICK_FLAGS, batch, network, stepper_for, take_step
from .oracles import flat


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
    start = attack(method).start(Threat(norm, 0.3, 0.1, 1), torch.zeros(2000, 50), torch.Generator().manual_seed(0))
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
    start = chosen.start(Threat(*threat), x, torch.Generator().manual_seed(0))
    found = chosen.search(Searcher(model, 5), Threat(*threat), x, start, y)
    torch.testing.assert_close(found, oracles.pgd(model, x, start, y, *threat, **options))
    assert torch.allclose(found, oracles.pgd(model, x, start, y, *threat)) == (not options)


def logit_pairing(model, x, x_adv, y):
    rows = zip(model(x), model(x_adv), y, strict=True)
    each = [(oracles.cross_entropy(a, k) + oracles.cross_entropy(b, k) + ((a - b) ** 2).mean()) / 2 for a, b, k in rows]
    return torch.stack(each)


def test_the_method_in_the_docs_runs_under_engm_and_awp(tmp_path, monkeypatch, no_plots):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8").partition("## Your own")[2]
    code, command = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "sh"))
    (tmp_path / "pairing.py").write_text(code, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert main([*command.split()[1:], *QUICK_FLAGS, "--out", "run"]) == 0
    assert Run(tmp_path / "run").history()[-1]["mean_weight"] < 1

    model, twin, (x, y) = network(), network(), batch()
    seen = take_step(stepper_for(model, method="pairing.py:logit_pairing", outer="engm", awp_gamma=0.05), 0)
    threat = ("l2", 128 / 255, 15 / 255, 3)
    x_adv = oracles.pgd(twin, x, Threat(*threat).start(x, torch.Generator().manual_seed(0)), y, *threat)
    shifts = oracles.awp_shifts(twin, logit_pairing(twin, x, x_adv, y).mean(), 0.05)
    nn.utils.vector_to_parameters(flat(twin.parameters()) + flat(shifts), twin.parameters())
    expected = oracles.example_norms(twin, logit_pairing(twin, x, x_adv, y))
    torch.testing.assert_close(seen.norms, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def loss(model, x, y): pass", r"must take \(model, x, x_adv, y\)"),
        ("def loss(model, x, x_adv, y): return model(x).mean()", r'gave shape \(\). Use reduction="none"'),
        ("def loss(model, x, x_adv, y): return model(x).sum(1).detach()", "have no gradient"),
    ],
)
def test_a_users_method_of_the_wrong_form_is_explained(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UsageError, match=message):
        take_step(stepper_for(network(), method=f"{tmp_path}/mine.py:loss"), 0)
