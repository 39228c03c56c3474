import pytest
import torch

from bench.attacks.modes import full_precision
from bench.hardware import tuning
from bench.methods import METHODS
from bench.records.run import Run
from bench.training.example_norms import NormMeter
from bench.training.flow import train
from tests.training import oracles
from tests.training.helpers import QUICK, batch, interrupt, network, stepper_for, take_step, weights
from tests.training.oracles import flat

pytestmark = pytest.mark.cuda


def assert_tuned_is_near_plain(tolerance=0.05, **given):
    """Sixteen updates pass the graph's capture and both drops of the learning rate."""
    moves, statistics, passes = [], [], []
    for plain in (False, True):
        model = network(batch_norm=True).cuda()
        before = flat(model.parameters())
        stepper = stepper_for(model, 16, epochs=1, batch_size=32, plain=plain, **given)
        assert stepper.attack_model.replays != plain
        with full_precision(before.device):
            for update in range(16):
                take_step(stepper, update, 32)
        assert plain or stepper.has_replayed, "the update was never captured"
        moves.append(flat(model.parameters()) - before)
        statistics.append(flat(model.buffers()))
        passes.append(stepper.passes)
    assert passes[0] == passes[1] > 0
    assert (moves[0] - moves[1]).norm() < tolerance * moves[1].norm()
    torch.testing.assert_close(*statistics, rtol=0.02, atol=0.4 * tolerance)


@pytest.mark.parametrize("outer", ["msgd", "engm", "engm-fast"])
@pytest.mark.parametrize("method", METHODS)
def test_replayed_updates_are_near_plain_ones(method, outer):
    assert_tuned_is_near_plain(method=method, outer=outer, lr=0.01)


@pytest.mark.parametrize(
    "given",
    [
        {"optimizer": "adam", "backbone_lr_ratio": 0.5},
        {"norm": "linf", "lr": 0.01, "schedule": "cosine"},
        {"optimizer": "muon", "lr": 0.005, "warmup": 0.5, "eps_warmup": 0.2, "norm": "l2,linf"},
    ],
)
def test_so_are_they_with_other_settings(given):
    assert_tuned_is_near_plain(**given)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize(("patch_dtype", "tolerance"), [(None, 5e-3), (torch.bfloat16, 3e-2)])
def test_norms_are_near_the_cpus(batch_norm, patch_dtype, tolerance):
    norms = []
    for device, dtype in [("cpu", None), ("cuda", patch_dtype)]:
        model, (x, y) = network(batch_norm).to(device), (part.to(device) for part in batch(count=16))
        with NormMeter(model, 16, dtype) as meter:
            losses = oracles.trades(model, x, x.flip(3), y)
        norms.append(meter.norms(losses).cpu())
    torch.testing.assert_close(*norms, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    "given",
    [
        {"outer": "engm", "lr": 0.01, "ema": 0.9},
        {"optimizer": "adam", "method": "nft"},
        {"preset": "rapid", "arch": "small-cnn", "augment": "resized-crop,cutmix"},
    ],
)
def test_a_resumed_run_ends_near_an_unbroken_one(tmp_path, monkeypatch, no_plots, given):
    given = QUICK | {"device": "cuda", "train_size": 284, "epochs": 3, "schedule": "constant"} | given
    train(tmp_path / "whole", **given)
    interrupt(monkeypatch, 10)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", **given)
    early = weights(tmp_path / "broken")["0.weight"]
    assert len(train(tmp_path / "broken", **given).history) == 3
    whole, resumed = (weights(tmp_path / name)["0.weight"] for name in ("whole", "broken"))
    assert (whole - resumed).norm() < 0.2 * (whole - early).norm()


@pytest.mark.parametrize("outer", ["msgd", "engm"])
def test_updates_in_16_bits_are_near_plain_ones(monkeypatch, outer):
    monkeypatch.setitem(tuning._FLOPS_THAT_REPAY_HALF, "cuda", 0)
    assert_tuned_is_near_plain(method="trades", inner="quick", outer=outer, lr=0.01, tolerance=0.15)


def test_updates_are_replayed_again_after_a_collapse(tmp_path, monkeypatch, no_plots, notes):
    symptoms = iter(["It collapsed."])
    monkeypatch.setattr("bench.training.loop.collapse_in", lambda *_: next(symptoms, None))
    train(tmp_path, progress=notes, **QUICK | {"device": "cuda", "train_size": 284, "inner": "quick", "epochs": 1})
    assert "made again" in notes.text and "without CUDA graphs" not in notes.text
    assert "update as a graph" in Run(tmp_path).config().levers
