"""Work whose files are unchanged, but which reads something that is not, is other work. Unchanged work is the same."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import bench
from bench.behaviour.sampling import CPU, Output, take_sample
from bench.records.behaviour import Probe
from tests.records.conftest import NET
from tests.sweep.helpers import run_in_this_process

QUICK = {"arch": "fc-a", "data": "d.npz", "epochs": 1, "steps": 1}
SWEEP = "[train]\ndata = 'd.npz'\narch = 'fc-a'\nepochs = 1\nsteps = 1\n{train}\n[eval]\nsuite = 'pgd'\n{eval}"
PLUGINS = """
import os, numpy, torch
from torch import nn
from torch.nn import functional as F
def knob(): return float(os.environ["KNOB"])
def plain(model, x, y): return F.cross_entropy(model(x), y, reduction="none")
def method(model, x, x_adv, y): return plain(model, x_adv, y) + 0.01 * knob() * plain(model, x, y)
def late(model, x, x_adv, y, *, context): return plain(model, x_adv, y) * (knob() if context.progress > 0.8 else 1)
def detached(model, x, x_adv, y):
    clean = model(x)
    return plain(model, x_adv, y) + (model(x_adv) - (clean if knob() == 1 else clean.detach())).square().mean(1)
def seeded(model, x, x_adv, y): return plain(model, x_adv + 0.1 * knob() * torch.randn_like(x), y)
def unseeded(model, x, x_adv, y): return plain(model, x_adv, y) * (knob() + 0.1 * numpy.random.default_rng().random())
def inside(model, x, x_adv, y): return plain(model, x_adv, y) + knob() * model.network.head.weight.square().sum()
def attack(model, x, y, threat):
    point = x.clone()
    for _ in range(int(knob()) ** 3):
        (slope,) = torch.autograd.grad(plain(model, point.requires_grad_(), y).sum(), point)
        point = threat.project(point.detach() + threat.eps / 8 * threat.direction(slope), x)
    return point
def outer(model, losses): (knob() * losses().mean()).backward()
def augment(x, y): return x ** knob(), y
def optimizer(model, *, lr): return torch.optim.SGD(model.parameters(), lr, weight_decay=1e-5 * knob())
def schedule(progress): return min(1, 50 * progress / knob() + 0.1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 16), nn.Linear(16, 10)
    def forward(self, x): return self.head(F.leaky_relu(self.body(x.flatten(1)), 0.1 * knob()))
class Noisy(Net):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x) + 0.01 * numpy.random.default_rng().random())
class Halved(Net):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16): return super().forward(x).float()
class Listed(Net):
    def __init__(self):
        super().__init__()
        self.experts = [nn.Linear(10, 10)]
    def forward(self, x): return self.experts[0](super().forward(x))
class Projected(Net):
    def __init__(self):
        super().__init__()
        self.mixing = torch.randn(10, 10)
    def forward(self, x): return super().forward(x) @ self.mixing
"""


@pytest.fixture
def turn(monkeypatch):
    """Sets the variable that every plug-in reads."""
    Path("mine.py").write_text(PLUGINS)
    monkeypatch.setenv("KNOB", "1")
    return lambda value: monkeypatch.setenv("KNOB", str(value))


def rows(folder):
    (board,) = bench.leaderboard([folder]).to_dict()["boards"]
    return sorted(len(row["models"]) for row in board["rows"])


@pytest.mark.parametrize(
    "given",
    [
        *({"method": f"mine.py:{name}"} for name in ("late", "detached", "seeded", "unseeded")),
        {"method": "mine.py:inside", "arch": "linear.py:Net"},
        {"inner": "mine.py:attack"},
        {"arch": "mine.py:Net"},
        *({role: f"mine.py:{role}"} for role in ("outer", "augment", "optimizer", "schedule")),
    ],
    ids=str,
)
def test_a_run_is_taken_up_only_while_its_code_returns_the_same(given, turn):
    Path("linear.py").write_text(PLUGINS.replace("0.1 * knob()))", "0.1))"))
    first = bench.train("run", **QUICK | given)
    assert bench.train("run", **QUICK | given).history == first.history
    turn(2)
    with pytest.raises(bench.UsageError, match=r"what mine\.py:\w+ returns has changed"):
        bench.train("run", **QUICK | given)


def test_seeds_share_a_row_only_if_their_loss_behaved_alike(turn):
    for seed, value in enumerate([1, 2, 1]):
        turn(value)
        bench.evaluate_checkpoint(
            bench.train(f"runs/{seed}", **QUICK, method="mine.py:seeded", seed=seed).folder, eps=0
        )
    assert rows("runs") == [1, 2]


def test_a_passed_function_that_logs_stays_itself_and_logs_only_real_updates():
    config, log = argparse.Namespace(logit_weight=1.0), []

    def loss(model, x, x_adv, y):
        log.append(len(x))
        return F.cross_entropy(config.logit_weight * model(x_adv), y, reduction="none")

    for seed in range(2):
        bench.evaluate_checkpoint(bench.train(f"runs/{seed}", **QUICK, method=loss, seed=seed).folder, eps=0)
    assert rows("runs") == [2] and sum(log) == 2 * 180
    log.clear()
    bench.train("runs/1", **QUICK, method=loss, seed=1)
    config.logit_weight = 2.0
    with pytest.raises(bench.UsageError, match="has changed"):
        bench.train("runs/1", **QUICK, method=loss, seed=1)


def test_saved_batches_of_an_attack_that_behaves_otherwise_are_not_reused(turn):
    bench.train("run", **QUICK | {"epochs": 10, "batch_size": 16, "eps": 0})

    def robust(out):
        result = bench.evaluate_checkpoint("run", out, suite="pgd", eps=1, attack="mine.py:attack")
        return result.accuracy["mine.py:attack"]

    weak = robust("out")
    turn(2)
    assert robust("out") == robust("fresh") < weak


def test_a_sweep_takes_up_no_cell_whose_loss_behaves_otherwise(turn, monkeypatch):
    run_in_this_process(monkeypatch)
    Path("s.toml").write_text(SWEEP.format(train="method = 'mine.py:method'", eval=""))
    for _ in range(2):
        assert not bench.run_sweep("s.toml", "out").failed
    turn(2)
    with pytest.raises(bench.UsageError, match="returns has changed"):
        bench.run_sweep("s.toml", "out")


@pytest.mark.parametrize("network", ["Net", "Noisy", "Halved"])
def test_a_checkpoint_opens_only_in_a_network_that_gives_its_logits(network, turn):
    bench.train("run", **QUICK | {"arch": f"mine.py:{network}", "eps": 0})
    Path("mine.py").write_text(PLUGINS + "def for_the_next_experiment(): ...")
    assert "other_network" not in [flag.code for flag in bench.evaluate_checkpoint("run").flags]
    turn(9)
    for use in (bench.load, bench.evaluate_checkpoint):
        with pytest.raises(bench.UsageError, match=r"no longer gives the logits.*--arch"):
            use("run")
    assert "other_network" in [flag.code for flag in bench.evaluate_checkpoint("run", arch=f"mine.py:{network}").flags]


def test_an_edited_network_is_flagged_where_the_checkpoint_kept_no_logits(project):
    shutil.copytree(Path(__file__).parents[1] / "formats/0.1.0", project, dirs_exist_ok=True)

    def flags():
        return [flag.code for flag in bench.evaluate_checkpoint("runs/own", eps=0, trust_code=True).flags]

    assert "other_network" not in flags()
    Path("net.py").write_text(NET.format("Tanh"))
    assert "other_network" in flags()


@pytest.mark.parametrize(("network", "member"), [("Listed", "experts"), ("Projected", "mixing")])
def test_what_a_checkpoint_would_lose_is_refused_before_training(network, member, turn):
    with pytest.raises(bench.UsageError, match=f"keeps {member} outside"):
        bench.train("run", **QUICK | {"arch": f"mine.py:{network}"})
    assert not Path("run").exists()


def test_test_images_that_the_initial_weights_were_trained_on_are_found():
    data = np.load("d.npz")
    x, y = data["x_train"], data["y_train"]
    np.savez("e.npz", x_train=data["x_test"], y_train=data["y_test"], x_test=x[:50], y_test=y[:50])
    bench.train("first", **QUICK, eps=0)
    bench.train("second", **QUICK | {"data": "e.npz"}, eps=0, init="first")
    bench.train("third", **QUICK | {"data": "e.npz"}, eps=0, init="second")
    assert "seen_in_training" in [flag.code for flag in bench.evaluate_checkpoint("third").flags]


def test_two_networks_that_import_as_they_run_keep_their_own_helpers():
    for name, answer in [("one", 1), ("two", 2)]:
        Path(name).mkdir()
        Path(name, "layers.py").write_text(f"ANSWER = {answer}")
        Path(name, "net.py").write_text(
            "import torch\nclass Net(torch.nn.Linear):\n def __init__(self): super().__init__(64, 10)\n"
            " def forward(self, x):\n  import layers\n"
            "  return super().forward(x.flatten(1)) + 99 * torch.eye(10)[layers.ANSWER]"
        )
        bench.train(f"{name}/run", **QUICK | {"arch": f"{name}/net.py:Net", "eps": 0, "lr": 1e-6})
    one, two = bench.load("one/run"), bench.load("two/run")
    assert [int(model(torch.zeros(1, 1, 8, 8)).argmax()) for model in (one, two, one)] == [1, 2, 1]


def test_unseeded_code_whose_first_two_draws_lie_close_is_not_taken_for_exact():
    def sample(noise):
        values = iter(noise)
        return take_sample(lambda device, number: [Output(torch.tensor([next(values)]), 1e-2)], Probe((1,), 2, 1), CPU)

    rest = [1.3, 0.7, 1.1, 0.9, 1.2, 0.8, 1.0]
    assert not sample([0.8, 0.801, *rest]).contradicts(sample([1.2, 1.201, *rest]))
    assert sample([0.8] * 9).contradicts(sample([1.2] * 9))
