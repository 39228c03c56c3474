import numpy as np
import pytest
import torch
from torch.nn import functional as F

import bench
from bench.attacks.attack_model import AttackModel
from bench.data.loading import load_dataset
from bench.methods import METHODS
from bench.records.run import Run
from bench.training import loop
from bench.training.inner import inner_attack
from bench.training.settings import train_settings
from tests.training.helpers import QUICK, batch, interrupt, network, stepper_for, take_step, weights

NETWORK = """from torch import nn
def net():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10),
    )
"""
SEEDS = range(5)  # whether and how far one run collapses hangs on the processor's rounding


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_quick_attack_is_one_step_of_the_radius_from_wide_noise(norm):
    model, (x, y) = network().double().eval(), batch(count=200)
    x, inner = x.double(), inner_attack(train_settings({"inner": "quick", "norm": norm, "eps": 0.1}))
    noise = inner.start(inner.threat, x, torch.Generator().manual_seed(0))
    assert noise.flatten(1).norm(2 if norm == "l2" else torch.inf, 1).max() == pytest.approx(0.2, rel=0.03)
    noisy = (x + noise).clamp(0, 1).requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model(noisy), y), noisy)
    move = F.normalize(slope.flatten(1)).view_as(x) if norm == "l2" else slope.sign()
    found = inner.search(AttackModel(model, 64), inner.threat, x, noise, y)
    torch.testing.assert_close(found, (noisy + 0.1 * move).clamp(0, 1))


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "natural"])
def test_every_method_attacks_with_one_gradient(method, norm, monkeypatch):
    stepper, calls = stepper_for(network(), method=method, norm=norm, inner="quick", outer="engm"), []
    gradient = stepper.attack_model.gradient
    monkeypatch.setattr(stepper.attack_model, "gradient", lambda *given: calls.append(1) or gradient(*given))
    assert take_step(stepper, 15).losses.isfinite().all()
    assert len(calls) == 1


def test_quick_is_in_the_runs_name_unless_nothing_is_attacked():
    assert train_settings({"inner": "quick"}).name() == "digits-at-quick-msgd-l2-seed0"
    assert train_settings({"inner": "quick", "method": "natural"}) == train_settings({"method": "natural"})


def test_a_sound_run_stays_at_one_step(tmp_path, no_plots):
    run = bench.train(tmp_path, inner="quick", epochs=3, device="cpu")
    assert [entry["attack_steps"] for entry in run.history] == [1, 1, 1]
    assert not Run(tmp_path).config().notes


@pytest.fixture
def collapsing(tmp_path, no_plots):
    """Digits at twice their size, under a radius so large that one step learns to carry the label."""
    digits = load_dataset("digits").train
    x = F.interpolate(digits.inputs(torch.arange(len(digits))), 16, mode="bilinear")
    np.savez(tmp_path / "d.npz", x_train=x, y_train=digits.labels, x_test=x[:9], y_test=digits.labels[:9])
    (tmp_path / "net.py").write_text(NETWORK)
    recipe = {"optimizer": "adam", "lr": 0.005, "schedule": "constant", "batch_size": 32, "augment": "none"}
    threat = {"norm": "linf", "eps": 0.4, "inner": "quick", "steps": 5, "step": 0.15}
    return (
        recipe | threat | {"data": tmp_path / "d.npz", "arch": f"{tmp_path}/net.py:net", "epochs": 10, "device": "cpu"}
    )


def widest_gap(history):
    return max(entry["val_one_step"] - entry["val_robust"] for entry in history)


def test_a_real_collapse_is_noticed_and_undone(collapsing, tmp_path, monkeypatch, notes):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "more_steps", lambda *_: None)
        unguarded = (bench.train(tmp_path / str(seed), seed=seed, **collapsing).history for seed in SEEDS)
        seed = next((seed for seed, history in zip(SEEDS, unguarded, strict=True) if widest_gap(history) > 30), None)
    assert seed is not None

    history = bench.train(tmp_path / "run", progress=notes, seed=seed, **collapsing).history
    steps = [entry["attack_steps"] for entry in history]
    assert steps == sorted(steps) and steps[0] == 1 < steps[-1]
    assert widest_gap(history) < 25
    assert f"collapsed in epoch {steps.count(1) + 1}" in notes.text
    assert Run(tmp_path / "run").config().notes[0] in notes.text


def test_a_collapsed_epoch_leaves_no_trace_and_a_resumed_run_keeps_the_further_steps(tmp_path, monkeypatch, no_plots):
    given = QUICK | {"ema": 0.9, "optimizer": "adam"}
    bench.train(tmp_path / "pgd", **given)
    symptoms = iter(["It collapsed."])
    monkeypatch.setattr(loop, "collapse_in", lambda *_: next(symptoms, None))
    interrupt(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        bench.train(tmp_path / "quick", **given, inner="quick")
    bench.train(tmp_path / "quick", **given, inner="quick")
    torch.testing.assert_close(weights(tmp_path / "quick"), weights(tmp_path / "pgd"), rtol=0, atol=0)
    one_step, two_steps = 72 * 4, 72 * 6
    assert [entry["passes"] for entry in Run(tmp_path / "quick").history()] == [one_step + two_steps, two_steps]


def test_a_collapse_under_a_bare_step_draws_a_warning(collapsing, tmp_path, notes):
    bare = collapsing | {"inner": "pgd", "steps": 1, "step": 0.8, "epochs": 6}
    for seed in SEEDS:
        bench.train(tmp_path / str(seed), progress=notes, seed=seed, **bare)
        if "collapsed" in notes.text:
            break
    assert notes.text.count("Train with more attack steps") == 1


def test_a_collapse_under_l1_is_noticed_and_never_scored_by_pgd_alone(collapsing, tmp_path, notes):
    given = collapsing | {"norm": "l1", "eps": 20, "step": None, "arch": "small-cnn", "epochs": 1}
    (entry,) = bench.train(tmp_path / "run", progress=notes, **given).history
    assert "collapsed in epoch 1" in notes.text and entry["attack_steps"] > 1
    assert entry["val_robust"] < entry["val_pgd"]
