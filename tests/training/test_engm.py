import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F

import bench

from . import oracles
from .helpers import batch, network

X, Y = batch(count=8)
X_ADV = X.flip(3)


def clipped_mean(model, losses):
    """Return the oracle's gradient, and an alpha at which half of the examples are clipped."""
    rows = oracles.example_gradients(model, losses)
    lengths = rows.norm(dim=1, keepdim=True)
    alpha = float(lengths.median())
    return (rows * (alpha / lengths).clamp_max(1)).mean(0), alpha


def gradient_of(model):
    return oracles.flat(weight.grad for weight in model.parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [oracles.at, oracles.trades, oracles.mart])
def test_the_gradient_is_the_mean_of_clipped_gradients_and_the_value_the_plain_mean(loss):
    model = network()
    expected, alpha = clipped_mean(model, loss(model, X, X_ADV, Y))
    for _ in range(2):
        model.zero_grad()
        value = bench.engm(model, lambda: loss(model, X, X_ADV, Y), alpha=alpha)
        value.backward()
        torch.testing.assert_close(gradient_of(model), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(value, loss(model, X, X_ADV, Y).mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda model: F.cross_entropy(model(torch.cat([X, X_ADV])), Y.repeat(2), reduction="none").view(2, -1).sum(0),
        lambda model: F.cross_entropy(model(X), Y, reduction="none").roll(1),
        lambda model: F.cross_entropy(model(X) @ model(X_ADV).T / 9, torch.arange(8), reduction="none"),
    ],
    ids=["concatenated", "reordered", "contrastive"],
)
def test_losses_that_do_not_follow_the_rows_are_slow_and_still_exact(loss):
    model = network()
    expected, alpha = clipped_mean(model, loss(model))
    for _ in range(2):
        model.zero_grad()
        with pytest.warns(UserWarning, match="one more backward pass per example"):
            bench.engm(model, lambda: loss(model), alpha=alpha).backward()
        torch.testing.assert_close(gradient_of(model), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_gradient_scaler_change_only_the_rounding(dtype, inside):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=64)
    expected, alpha = clipped_mean(model, oracles.at(model, X, X, Y))

    def losses():
        with torch.autocast("cpu", dtype):
            return F.cross_entropy(model(X), Y, reduction="none")

    with torch.autocast("cpu", dtype, enabled=not inside):
        value = bench.engm(model, losses, alpha=alpha)
    scaler.scale(value).backward()
    assert (gradient_of(model) / 64 - expected).norm() < 0.04 * expected.norm()


@pytest.mark.filterwarnings("error")
def test_batch_norm_takes_the_quick_way_and_its_statistics_move_once():
    model = network(batch_norm=True)
    plain = copy.deepcopy(model)
    bench.engm(model, lambda: oracles.at(model, X, X, Y), alpha=1e9).backward()
    oracles.at(plain, X, X, Y).mean().backward()
    torch.testing.assert_close(gradient_of(model), gradient_of(plain))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def train_on_a_shard(folder, alpha, rank):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = []
    for options in ({}, {"find_unused_parameters": True}):
        model = nn.parallel.DistributedDataParallel(network(), **options)
        for _ in range(2):
            model.zero_grad()
            shard = [part.chunk(2)[rank] for part in (X, X_ADV, Y)]
            bench.engm(model, lambda model=model, shard=shard: oracles.trades(model, *shard), alpha=alpha).backward()
            found.append(gradient_of(model))
    torch.save(torch.stack(found), folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_processes_get_the_gradient_of_the_whole_batch(tmp_path):
    model = network()
    expected, alpha = clipped_mean(model, oracles.trades(model, X, X_ADV, Y))
    command = [sys.executable, "-m", "training.test_engm", str(tmp_path), str(alpha)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[1], env=env) for rank in "01"]
    try:
        assert [worker.wait(170) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected.expand(4, -1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("losses", "alpha", "words"),
    [
        (lambda model: oracles.at(model, X, X, Y), 5, "takes a function"),
        (lambda model: lambda: F.cross_entropy(model(X), Y), 5, 'reduction="none"'),
        (lambda model: lambda: model(X)[:, 0].detach(), 5, "no gradient"),
        (lambda model: lambda: network()(X)[:, 0], 5, "no parameter of the model"),
        (lambda model: lambda: model(X)[:, 0], 0, "above 0"),
        (lambda model: lambda: model(X)[:, 0], float("nan"), "above 0"),
    ],
)
def test_a_mistake_is_named(losses, alpha, words):
    model = network()
    with pytest.raises(bench.UsageError, match=words):
        bench.engm(model, losses(model), alpha=alpha)


if __name__ == "__main__":
    train_on_a_shard(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
