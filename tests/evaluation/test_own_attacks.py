"""`--attack FILE.py:callable`, and functions passed from Python."""

import re
from pathlib import Path

import pytest
import torch

import bench
from bench.records.store import read_results
from tests.evaluation.specimens import EPS, exactly_robust, examples, linear

THREAT = {"norm": "linf", "eps": EPS["linf"], "suite": "pgd"}
ONE_STEP = """import torch
def attack(model, x, y, threat, *, share=1.0):
    loss = torch.nn.functional.cross_entropy(model(x.requires_grad_()), y)
    return threat.project(x + SIGN * share * threat.eps * threat.direction(torch.autograd.grad(loss, x)[0]), x)
"""


@pytest.fixture
def binary(files):
    files.model = linear(2)
    files.x, files.y = examples(files.model)
    files.save()
    return files


def measured(attack):
    model = linear(2)
    x, y = examples(model)
    result = bench.evaluate(model, x, y, attack=attack, **THREAT)
    assert result.outcomes["best_known"] == exactly_robust(linear(2), x, y, "linf")
    return result


def test_the_manuals_torchattacks_wrapper_finds_the_exact_answer(bench_eval, binary):
    manual = (Path(__file__).parents[2] / "docs/evaluating.md").read_text(encoding="utf-8")
    Path("mine.py").write_text(re.search(r"```python\n(# mine\.py.*?)```", manual, re.DOTALL)[1])
    spec = re.search(r"--attack (mine\.py\S+)", manual)[1]
    result = bench_eval(*binary.words, "--suite=pgd", "--attack", spec, "--json").json
    assert result["outcomes"][spec] == binary.robust
    assert (result["refused"], list(result["code"])[-1]) == ({spec: 0}, spec)
    assert "mine.py" in result["invocation"]["files"]


def test_an_edited_helper_or_another_parameter_is_measured_again(binary):
    def outcome(spec):
        return bench.evaluate_checkpoint(binary.weights, attack=spec, suite="pgd", **binary.given).outcomes[spec]

    Path("mine.py").write_text("from direction import SIGN\n" + ONE_STEP)
    Path("direction.py").write_text("SIGN = -1")
    assert outcome("mine.py:attack") == "1" * 40
    Path("direction.py").write_text("SIGN = 1")
    assert outcome("mine.py:attack") == binary.robust
    assert outcome("mine.py:attack:share=0") == "1" * 40


def far(model, x, y, threat):
    return 1 - x


def moves_the_input(model, x, y, threat):
    return x.neg_().add_(1)


def widens_the_ball(model, x, y, threat):
    object.__setattr__(threat, "eps", 1.0)
    return 1 - x


def relabels(model, x, y, threat):
    y.neg_().add_(1)
    return x + 1e-6


def edits_the_model(model, x, y, threat):
    model.register_forward_hook(lambda module, inputs, logits: -logits)
    for parameter in model.parameters():
        parameter.data.mul_(0)
    return x + 1e-6


@pytest.mark.parametrize(
    ("cheat", "refused"), [(far, 40), (moves_the_input, 40), (widens_the_ball, 40), (relabels, 0), (edits_the_model, 0)]
)
def test_an_attack_that_cheats_gains_nothing(cheat, refused):
    result, key = measured(cheat), f"test_own_attacks.py:{cheat.__name__}"
    assert (result.accuracy[key], result.refused, result.threat.eps) == (100, {key: refused}, EPS["linf"])
    assert [(flag.code, flag.attack) for flag in result.flags] == ([("points_refused", key)] if refused else [])


@pytest.mark.parametrize(("outside", "flagged"), [(40, True), (15, True), (2, False)])
def test_an_attack_whose_points_were_often_refused_shows_no_accuracy(bench_eval, binary, outside, flagged):
    Path("mine.py").write_text(f"def attack(model, x, y, threat):\n    x[:{outside}] += 0.2\n    return x\n")
    finished = bench_eval(*binary.words, "--suite=pgd", "--attack=mine.py:attack")
    shown = " ".join(finished.out.split())
    assert ("mine.py:attack refused 40" in shown, "No check raised a doubt" in shown) == (flagged, not flagged)
    (stored,) = read_results([Path("runs")])
    assert [flag.doubts("mine.py:attack") and not flag.doubts("pgd20") for flag in stored.flags] == [True] * flagged


def test_a_point_in_the_ball_but_outside_the_unit_box_is_refused():
    model, x = linear(2), torch.zeros(3, 1, 6, 6)
    result = bench.evaluate(model, x, model(x).argmax(1), attack=lambda model, x, y, threat: x - threat.eps, **THREAT)
    assert list(result.refused.values()) == [3]


def test_an_attack_that_edits_the_original_model_by_another_name_is_stopped():
    original = linear(2)

    def attack(model, x, y, threat):
        original[1].bias.data[0] += 100
        return x

    with pytest.raises(bench.UsageError, match="changed the model"):
        bench.evaluate(original, *examples(original), attack=attack, **THREAT)


def test_two_functions_of_one_name_get_a_figure_each_and_a_seeded_context():
    seen = []

    def noting(model, x, y, threat, context):
        seen.append((context.indices.tolist(), context.classes, torch.rand(1, generator=context.generator).item()))
        return x

    result = measured([lambda model, x, y, threat: x, lambda model, x, y, threat: 1 - x, noting])
    measured(noting)
    assert list(result.refused.values()) == [0, 40, 0]
    assert seen[0] == seen[1]
    assert seen[0][:2] == (list(range(40)), 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [("x[:, 0]", r"mine\.py, line 1.*36×1×6×6"), ("x / 0 * 0", r"mine\.py, line 1.*NaN"), ("z", r"mine\.py, line 2")],
)
def test_a_failing_attack_names_its_line_and_loses_nothing(bench_eval, files, tmp_path, body, message):
    stored = bench_eval(*files.words, "--suite=pgd", "--json").json
    Path("mine.py").write_text(f"def attack(model, x, y, threat):\n    return {body}\n")
    finished = bench_eval(*files.words, "--suite=pgd", "--attack=mine.py:attack")
    assert finished.status
    assert re.search(message, " ".join(finished.err.split()))
    assert [result.to_dict() for result in read_results([tmp_path])] == [stored]
