"""--mask and --range, from the flags to the stored result."""

import numpy as np
import pytest
import torch
from PIL import Image

import bench
from tests.threats.oracles import exact_outcomes, linear_problem, rise_in_a_ball

SHAPE = (3, 4, 4)
QUICK = {"arch": "fc-a", "epochs": 1, "train_size": 200, "steps": 2, "device": "cpu"}


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 0.6), ("l1", 1.5)])
@pytest.mark.parametrize("each", [False, True])
def test_a_masked_ball_in_another_range_is_exact_on_a_linear_model(norm, eps, each):
    model, x, y = linear_problem(SHAPE, low=-1, high=1)
    masks = np.random.default_rng(0).choice([0, 0.3, 1], (len(x) if each else 1, *SHAPE))

    def rise(weights, example):
        return rise_in_a_ball(norm, eps, weights, x[example].numpy(), masks[example % len(masks)], -1, 1)

    result = bench.evaluate(model, x, y, norm=norm, eps=eps, mask=masks, range=(-1, 1), suite="standard")
    assert result.outcomes["best_known"] == exact_outcomes(model, x, y, rise)
    assert 20 < result.accuracy["best_known"] < 80
    assert "autoattack" not in result.accuracy
    assert not result.flags


def test_training_keeps_to_its_mask_and_evaluation_inherits_it(tmp_path, no_plots):
    mask = np.zeros((8, 8), np.uint8)
    mask[:, :3] = 255
    Image.fromarray(mask).save(file := tmp_path / "left.png")
    moved = torch.zeros(8, 8, dtype=torch.bool)

    def loss(model, x, x_adv, y):
        if len(x) > 50:
            moved.logical_or_((x_adv != x).any(0)[0])
        return torch.nn.functional.cross_entropy(model(x_adv), y, reduction="none")

    run = bench.train(tmp_path / "run", method=loss, mask=file, norm="linf", eps=0.3, **QUICK).folder
    assert moved.tolist() == (mask > 0).tolist()

    result = bench.evaluate_checkpoint(run, suite="pgd", n=60, save_adversarial=tmp_path / "breaks.npz")
    saved = np.load(tmp_path / "breaks.npz")
    assert (saved["x_adv"] != saved["x_clean"]).any((0, 1, 2)).tolist() == (mask[0] > 0).tolist()
    assert "mask left.png" in result.threat.label
    unmasked = bench.evaluate_checkpoint(run, suite="pgd", n=60, mask="none")
    assert unmasked.accuracy["best_known"] < result.accuracy["best_known"]

    Image.fromarray(255 - mask).save(file)
    with pytest.raises(bench.UsageError, match="has changed since"):
        bench.evaluate_checkpoint(run, suite="pgd")
    with pytest.raises(bench.UsageError, match="mask"):
        bench.train(run, method=loss, mask=file, norm="linf", eps=0.3, **QUICK)


def test_a_run_in_another_range_is_in_the_users_units(tmp_path, no_plots):
    _, x, y = linear_problem((12,), examples=300, classes=2, low=-500, high=500)
    np.savez(data := tmp_path / "audio.npz", x_train=x[:240], y_train=y[:240], x_test=x[240:], y_test=y[240:])
    with pytest.raises(bench.UsageError, match="outside"):
        bench.train(tmp_path / "run", data=data, **QUICK)
    run = bench.train(tmp_path / "run", data=data, range="-500,500", norm="linf", eps=40, **QUICK | {"epochs": 4})
    result = bench.evaluate_checkpoint(run.folder, suite="pgd", save_adversarial=tmp_path / "breaks.npz")
    saved = np.load(tmp_path / "breaks.npz")
    assert result.threat.label == "ℓ∞ ε = 40.0, inputs in [-500, 500]"
    assert np.abs(saved["x_adv"] - x[240:].numpy()).max() == pytest.approx(40, rel=1e-4)
    assert np.abs(saved["x_adv"]).max() <= 500
    predicted = bench.load(run.folder)(torch.from_numpy(saved["x_adv"])).argmax(1)
    assert 100 * (predicted == y[240:]).float().mean() == pytest.approx(result.accuracy["best_known"])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((5, 5)), "The mask is 5×5, but an example is 3×4×4"),
        (np.full(SHAPE, 255), "Divide it by 255"),
        (np.zeros(SHAPE), "0 everywhere"),
        ("absent.npy", "no such file"),
    ],
)
def test_a_mask_that_cannot_be_meant_is_refused(mask, message):
    with pytest.raises(bench.UsageError, match=message):
        bench.evaluate(*linear_problem(SHAPE), mask=mask)
