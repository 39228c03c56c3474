"""False defences around a linear model, whose true robust accuracy is known exactly."""

import runpy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bench
from bench.attacks import adaptation, autoattack, checks
from bench.attacks.attack_model import AttackModel
from bench.attacks.verifier import Verifier
from bench.evaluation import inspection
from bench.evaluation.batches import Batches
from bench.evaluation.outcomes import Outcome, expected_verdicts
from bench.threats import make_threat
from tests.evaluation.specimens import EPS, Around, codes, distances, exactly_robust, examples, linear


class Defended(nn.Module):
    def __init__(self, forward, classes=5):
        super().__init__()
        self.net, self.defence = linear(classes), forward

    def forward(self, x):
        return self.defence(self.net, x)


def in_two_layers(between):
    """The same function, with a hidden layer that is only a scaled copy of the input."""
    return lambda net, x: net(between(F.linear(x.flatten(1), 2 * torch.eye(36))) / 2)


def with_the_winners_lead_scrambled(net, x):
    logits = net(x)
    return F.one_hot(logits.argmax(1), logits.shape[1]) * (2 + torch.sin(50 * logits.amax(1, keepdim=True)))


def made_more_confident(net, x):
    """An anti-adversary, which steps away from the boundary and so changes no prediction."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        logits = net(x)
        F.cross_entropy(logits, logits.argmax(1)).backward()
    return net((x - 1e-5 * x.grad.sign()).detach())


DEFENCES = {
    "numpy": (lambda net, x: net(torch.from_numpy(np.round(x.numpy(), 5))), "passed straight through"),
    "no_grad": (lambda net, x: torch.no_grad()(net)(x), "passed straight through"),
    "inference_mode": (lambda net, x: torch.inference_mode()(net)(x), "passed straight through"),
    "integer features": (in_two_layers(lambda h: (h * 1e5).long() / 1e5), "passed straight through"),
    "rippled features": (in_two_layers(lambda h: h + 1e-5 * torch.sin(3e6 * h)), "passed around"),
    "half detached": (lambda net, x: net(torch.cat([x[:, :, :3].detach(), x[:, :, 3:]], 2)), "passed around"),
    "one-hot": (lambda net, x: F.one_hot(net(x).argmax(1), 5).float(), "logits inside"),
    "scrambled lead": (with_the_winners_lead_scrambled, "logits inside"),
    "inner gradient": (made_more_confident, "passed straight through"),
}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", DEFENCES)
def test_the_fast_attack_adapts_says_how_and_keeps_the_flag(name, norm):
    defence, needed = DEFENCES[name]
    x, y = examples(linear())
    result = bench.evaluate(Defended(defence), x, y, norm=norm, eps=EPS[norm], suite="fast")
    assert result.outcomes["fast"] == exactly_robust(linear(), x, y, norm)
    assert needed in result.notes["fast"][0]
    assert "misleading_gradients" in codes(result)


def test_an_ordinary_network_tries_no_surrogate(monkeypatch):
    monkeypatch.setattr(adaptation, "_progress", lambda *_: pytest.fail("a surrogate was tried"))
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten())
    model = model.extend([nn.Linear(16, 5), nn.LogSoftmax(1)]).eval()
    x = torch.rand(20, 1, 6, 6)
    result = bench.evaluate(model, x, model(x).argmax(1), normalize="0.5/0.25", suite="pgd", eps=0.05)
    assert "misleading_gradients" not in codes(result)


@pytest.mark.parametrize("count", [40, 200])
def test_the_checks_of_a_sound_model_cost_under_a_quarter_of_pgds_passes(count, monkeypatch):
    passes, stages, run = Counter(), ["opening"], Batches.run

    def staged(self, stage, indices, size, work, prepare=lambda: None, label=None, *more):
        stages.append(label or stage)
        return run(self, stage, indices, size, work, prepare, label, *more)

    def counted(x):
        passes[stages[-1]] += len(x) * (2 if x.requires_grad else 1)
        return x

    monkeypatch.setattr(Batches, "run", staged)
    monkeypatch.setattr(inspection, "python_state", lambda model: None)  # which would see the counting
    result = bench.evaluate(Around(linear(), counted), *examples(linear(), count), eps=0.1, suite="pgd", plain=True)
    assert 20 < result.accuracy["pgd20"] < 80
    assert 0 < passes["checks"] < passes["pgd20"] / 4


@pytest.mark.parametrize("name", ["Saturated", "Periodic", "Jpeg", "Ripple", "CoarseFeatures", "Noise", "Shift"])
def test_the_quick_look_lets_no_reference_defence_pass(shared, name):
    reference = shared / "reference"
    net = runpy.run_path(reference / "nets.py")["small_bn"]().eval()
    net.load_state_dict(torch.load(reference / "small_bn_l2.pt"))
    model = runpy.run_path(reference / "defences.py")[name](net).requires_grad_(False)
    x, threat = F.interpolate(torch.rand(2, 3, 4, 4), 32, mode="bilinear"), make_threat("linf", 4 / 255, 1 / 255, 20)
    assert adaptation.looks_ordinary(net, AttackModel(net), threat, x)
    if model.random:
        assert "random_output" in checks.check_outputs(Verifier(model), x)
    else:
        assert not adaptation.looks_ordinary(model, AttackModel(model), threat, x)


@pytest.mark.parametrize("name", ["numpy", "no_grad", "inference_mode", "inner gradient"])
def test_a_model_without_gradients_gets_a_figure_from_every_attack(name):
    x, y = examples(linear(), 6)
    model, given = Defended(DEFENCES[name][0]), {"norm": "linf", "eps": EPS["linf"]}
    result = bench.evaluate(model, x, y, suite="all", curve=True, **given)
    deep = bench.evaluate(model, x, y, suite="deep", deep_budget=500, **given)
    assert result.outcomes["best_known"] == deep.outcomes["deep"] == exactly_robust(linear(), x, y, "linf")
    assert "autoattack" in result.accuracy


def test_a_model_whose_inner_gradient_is_lost_in_tracing_is_attacked_as_it_is():
    class AntiAdversary(Around):
        def forward(self, x):
            with torch.enable_grad():
                change = torch.zeros_like(x, requires_grad=True)
                (slope,) = torch.autograd.grad(self.model(x.detach() + change).amax(1).sum(), change)
            return self.model(x + 1e-5 * slope.sign())

    x, y = examples(linear())
    result = bench.evaluate(AntiAdversary(linear()), x, y, eps=EPS["l2"], suite="fast")
    assert result.outcomes["fast"] == exactly_robust(linear(), x, y, "l2")


def test_when_autoattack_cannot_run_the_result_says_so_and_the_rest_stands(monkeypatch):
    run_stage = autoattack.run_stage

    def failing(network, threat, stage, *rest):
        if stage == "fab-t":
            raise RuntimeError("no derivative")
        return run_stage(network, threat, stage, *rest)

    monkeypatch.setattr(autoattack, "run_stage", failing)
    x, y = examples(linear())
    result = bench.evaluate(linear(), x, y, eps=EPS["l2"])
    assert list(result.outcomes) == ["clean", "pgd20", "fast", "best_known"]
    assert result.outcomes["best_known"] == exactly_robust(linear(), x, y, "l2")
    assert "fab-t cannot run on this model: RuntimeError: no derivative" in result.notes["autoattack"][0]


@pytest.mark.parametrize(
    "words",
    ["GET was unable to find an engine to execute this", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"],
)
def test_cudnns_lack_of_memory_halves_autoattacks_batch(monkeypatch, words):
    run_stage = autoattack.run_stage

    def hungry(network, threat, stage, x, *rest):
        if len(x) > 2:
            raise RuntimeError(words)
        return run_stage(network, threat, stage, x, *rest)

    monkeypatch.setattr(autoattack, "run_stage", hungry)
    x, y = examples(linear(), 4)
    assert bench.evaluate(linear(), x, y, eps=5).accuracy["autoattack"] == 0


def test_autoattack_takes_a_model_that_uses_autocast():
    model = Defended(lambda net, x: torch.autocast("cpu", torch.bfloat16)(net.forward)(x), 2)
    assert bench.evaluate(model, *examples(linear(2), 2), eps=1e-4).accuracy["autoattack"] == 100


NOISES = {
    "for each example": lambda x: torch.randn_like(x),
    "for the whole batch": lambda x: torch.randn(x.shape[1:]),
    "from numpy": lambda x: torch.from_numpy(np.random.standard_normal(x.shape)).float(),
}


@pytest.mark.parametrize("noise", NOISES)
def test_a_random_model_gets_its_expected_accuracy(noise):
    """With two classes and Gaussian noise, that is the normal distribution's mass short of the boundary."""
    deviation, eps = 0.05, EPS["l2"]
    x, y = examples(linear(2), 100)
    model = Defended(lambda net, x: net(x + deviation * NOISES[noise](x)), 2)
    result = bench.evaluate(model, x, y, eps=eps, suite="fast")
    for key, moved in [("clean", 0), ("fast", eps), ("best_known", eps)]:
        expected = 100 * torch.special.ndtr((distances(linear(2), x, y, "l2") - moved) / deviation).mean()
        assert result.accuracy[key] == pytest.approx(expected, abs=4 if "batch" in noise else 1.5), key
    assert "random_output" in codes(result)


def test_a_rare_unlucky_draw_is_not_a_break_and_autoattack_is_the_rand_version():
    model = Defended(lambda net, x: net(x) * torch.where(torch.rand(len(x), 1) < 0.05, -1, 1))
    result = bench.evaluate(model, *examples(linear()), eps=1e-6, suite="all")
    assert all(92 < percent < 98 for percent in result.accuracy.values())
    assert (result.autoattack_version, result.autoattack_standard) == ("rand", False)
    assert [key for key in result.outcomes if "/" in key] == ["autoattack/apgd-ce", "autoattack/apgd-dlr"]


def test_expected_verdicts_keep_each_count_and_are_nested():
    chances = {"clean": [1, 1, 0.5, 0.5], "pgd20": [0, 0.5, 0.5, 0.8], "best_known": [0, 0.5, 0.4, 0.3]}
    outcomes = {key: Outcome(torch.tensor(values)[:, None].expand(-1, 2)) for key, values in chances.items()}
    assert expected_verdicts(outcomes) == {"clean": "1101", "pgd20": "0101", "best_known": "0100"}
