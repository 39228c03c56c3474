"""`--attack torchattacks:NAME`."""

import sys

import pytest
import torch
import torchattacks

import bench
from bench.attacks.torchattacks import named_attack
from bench.threats import make_threat
from tests.evaluation.specimens import EPS, exactly_robust, examples, linear


@pytest.mark.parametrize(
    "spec",
    [
        "torchattacks:CW:c=0.5,steps=20",
        "TorchAttacks:cw:steps=20,c=1/2",
        "torchattacks:CW(c=0.5, steps=20)",
        "torchattacks:CW c = .5 steps = 20",
    ],
)
def test_spellings(spec):
    attack = named_attack(spec)
    assert (attack.kind, attack.options) == (torchattacks.CW, {"c": 0.5, "steps": 20})
    assert attack.name == "torchattacks:CW:c=0.5,steps=20"


def test_attacks_repeat_and_take_their_parameters(bench_eval, files):
    idle, working = "torchattacks:CW:lr=0,steps=2", "torchattacks:CW:c=10,lr=0.002,steps=100"
    words = ["--norm=l2", "--eps=0.05", "--suite=pgd", "--attack", idle, "--attack", working, "--json"]
    result = bench_eval(*(word for word in files.words if not str(word).startswith(("--norm=", "--eps="))), *words).json
    assert result["outcomes"][idle] == result["outcomes"]["clean"]
    assert result["accuracy"]["best_known"] <= result["accuracy"][working] < result["accuracy"]["clean"]
    assert result["accuracy"]["best_known"] >= 2.5 * exactly_robust(files.model, files.x, files.y, "l2").count("1")
    assert "torchattacks" in result["versions"]


def test_it_is_told_the_threat_and_adds_to_best_known():
    model = linear(2)
    x, y = examples(model)
    stalled = {"step": 1e-9, "suite": "pgd"}
    result = bench.evaluate(model, x, y, norm="linf", eps=EPS["linf"], attack="torchattacks:FGSM", **stalled)
    exact = exactly_robust(model, x, y, "linf")
    assert result.outcomes["torchattacks:FGSM"] == result.outcomes["best_known"] == exact != result.outcomes["pgd20"]


@pytest.mark.parametrize("name", ["PIFGSM", "PIFGSMPP", "FFGSM", "BIM"])
@pytest.mark.parametrize("eps", [0.002, 0.2])
def test_the_radius_and_the_step_reach_an_attack_under_any_name(name, eps):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    x, y = torch.full((4, 3, 8, 8), 0.5), torch.zeros(4, dtype=torch.int64)
    change = (
        named_attack(f"torchattacks:{name}").run(model.forward, make_threat("linf", eps, eps / 4, 20), x, y, 2, 0) - x
    ).abs()
    assert change.max() <= eps + 1e-6 and change.mean() > 0.7 * eps


@pytest.mark.parametrize(("norm", "spec"), [("linf", "torchattacks:FGSM:eps=0.2"), ("l2", "torchattacks:FGSM")])
def test_points_outside_the_ball_do_not_count(norm, spec, notes):
    model = linear(2)
    result = bench.evaluate(model, *examples(model), norm=norm, eps=EPS[norm], suite="pgd", attack=spec, progress=notes)
    assert result.accuracy[spec] == 100
    assert "40 points refused" in notes.text


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("CW", "Write torchattacks:CW"),
        ("torchattacks:DeepFol", "Did you mean deepfool?"),
        ("torchattacks:CW:step=5", "Did you mean steps?"),
        ("torchattacks:CW:5", "Cannot read '5'"),
        ("torchattacks:CW:steps=many", "torchattacks:CW:steps=many failed"),
    ],
)
def test_mistakes_are_explained_before_autoattack_runs(bench_eval, files, spec, message):
    finished = bench_eval(*files.words, "--attack", spec)
    assert message in finished.mistake
    assert "autoattack" not in finished.err


def test_the_missing_extra_names_its_command(bench_eval, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    assert 'pip install ".[torchattacks]"' in bench_eval(*files.words, "--attack=torchattacks:CW").mistake
    assert bench_eval(*files.words, "--suite=pgd").status == 0
