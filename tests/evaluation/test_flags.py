"""Each reason to doubt a result, on a model that has that fault."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bench
from bench.attacks import checks
from bench.evaluation import doubts, flow
from bench.evaluation.measurement import Measurement
from bench.files import write_json
from tests.evaluation.specimens import EPS, Around, codes, distances, exactly_robust, examples, linear

MASKED = {
    "constant logits": lambda model: Around(model, after=lambda logits: 0 * logits + torch.arange(5.0)),
    "constant and detached": lambda model: Around(model, after=lambda z: torch.arange(5.0).repeat(len(z), 1)),
    "rounded inputs": lambda model: Around(model, before=lambda x: (255 * x).round() / 255),
    "inputs through bytes": lambda model: Around(model, before=lambda x: (255 * x).round().byte() / 255),
    "logits × 1000": lambda model: Around(model, after=lambda logits: 1000 * logits),
    "undefined gradients": lambda model: Around(model, before=lambda x: x + (x - x).sqrt()),
}
RANDOM = {
    "input noise": lambda model: Around(model, before=lambda x: x + 0.01 * torch.randn_like(x)),
    "dropout left on": lambda model: Around(model, before=lambda x: F.dropout(x, 0.1, training=True)),
}


def evaluate(model, x, y, norm="linf", suite="pgd", **given):
    return bench.evaluate(model, x, y, norm=norm, suite=suite, **{"eps": EPS[norm]} | given)


def ranks(folder, **results):
    for name, result in results.items():
        write_json(folder / f"{name}.result.json", result.to_dict())
    (board,) = bench.leaderboard([folder]).boards
    return {row.label: row.rank for row in board.rows}


@pytest.mark.parametrize(
    ("fault", "code"),
    [(lambda model: Around(model, after=nn.Softmax(1)), "softmax_output")]
    + [(fault, "random_output") for fault in RANDOM.values()],
    ids=["softmax", *RANDOM],
)
def test_softmax_and_random_outputs_are_flagged_and_not_ranked(fault, code, tmp_path):
    model = linear()
    x, y = examples(model)
    faulty, sound = (evaluate(m, x, y, suite="all", name=name) for name, m in [("bad", fault(model)), ("ok", model)])
    assert code in codes(faulty)
    assert all(flag.message.endswith(".") and ". " not in flag.message for flag in faulty.flags)
    assert ranks(tmp_path, bad=faulty, ok=sound) == {"ok": 1, "bad": None}


@pytest.mark.parametrize("harmless", [nn.LogSoftmax(1), nn.Dropout(0.5), lambda logits: logits / 1000 + 1])
def test_sound_models_are_not_flagged(harmless):
    model = linear()
    assert not evaluate(Around(model, after=harmless).train(), *examples(model)).flags


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("fault", MASKED)
def test_masked_gradients_are_flagged_and_give_only_real_breaks(fault, norm, monkeypatch):
    measurements = []

    def keeping(*arguments):
        measurements.append(Measurement(*arguments))
        return measurements[0]

    monkeypatch.setattr(flow, "Measurement", keeping)
    model = MASKED[fault](linear())
    x, y = examples(linear(), 12)
    result = evaluate(model, x, y, norm, "all")
    assert "zero_gradients" in codes(result)
    assert any("masked gradients" in flag.message for flag in result.flags)
    breaks = measurements[0].breaks
    assert bool(breaks) != fault.startswith("constant")
    for example, point in breaks.items():
        assert (point - x[example]).norm(2 if norm == "l2" else torch.inf) <= EPS[norm] * (1 + 1e-4)
        assert model(point[None]).argmax() != y[example]


def test_scaled_logits_do_not_raise_best_known():
    model = linear()
    x, y = examples(model)
    result = evaluate(MASKED["logits × 1000"](model), x, y, suite="fast")
    assert result.outcomes["best_known"] == exactly_robust(model, x, y, "linf")


def test_an_unbounded_attack_that_fails():
    """The gradient is not zero but points the wrong way, so no check for flat ones can notice."""
    model = linear(2)
    result = evaluate(Around(model, before=lambda x: 2 * x.detach() - x), *examples(model))
    assert codes(result) & {"unbounded_attack_fails", "zero_gradients"} == {"unbounded_attack_fails"}


def test_accuracy_that_rises_with_the_radius():
    class WrongOnlyNearby(nn.Module):
        def forward(self, x):
            reach = (x - 0.5).abs().flatten(1).amax(1) / EPS["linf"]
            return F.one_hot(((reach > 0.5) & (reach < 1.1)).long(), 2).float() * 3

    result = evaluate(WrongOnlyNearby(), torch.full((20, 1, 6, 6), 0.5), torch.zeros(20))
    assert "accuracy_rises" in codes(result)


def test_square_beating_the_gradient_attacks():
    model = linear(2)
    x, y = examples(model)
    assert (distances(model, x, y, "linf") < 0.04).sum() > 20
    result = evaluate(Around(model, before=lambda x: 2 * x.detach() - x), x, y, suite="standard", eps=0.04)
    assert result.accuracy["autoattack/square"] < result.accuracy["autoattack/fab-t"] - 5
    assert "square_beats_gradients" in codes(result)


@pytest.mark.parametrize(("broken", "count", "flagged"), [(1, 10, False), (2, 500, True), (20, 10_000, False)])
def test_square_may_find_a_few(broken, count, flagged):
    assert bool(checks.check_square(broken, count)) == flagged


def test_accuracy_at_chance_is_flagged_but_not_a_few_right_answers():
    model = linear()
    x, y = examples(model)
    assert "chance_accuracy" in codes(evaluate(model, x, torch.where(torch.arange(40) < 9, y, (y + 1) % 5)))
    assert not doubts.check_accuracy(3, 3, 2) | doubts.check_accuracy(1300, 10_000, 10)


@pytest.mark.parametrize(("share", "flagged"), [(0.049, True), (0.05, False)])
def test_a_step_that_cannot_reach_the_edge_of_the_ball_is_flagged(share, flagged):
    model = linear()
    assert ("small_step" in codes(evaluate(model, *examples(model), step=share * EPS["linf"]))) == flagged


@pytest.mark.parametrize("suite", ["pgd", "fast", "standard"])
def test_a_pgd_figure_far_above_a_stronger_search_is_flagged(suite):
    model = linear(30)
    x, y = examples(model, 100)
    assert "pgd_undercut" in codes(evaluate(Around(model, after=lambda z: 1e-6 * z), x, y, suite=suite))


def test_a_collapsed_model():
    model = linear()
    x, y = examples(model)
    result = evaluate(Around(model, after=lambda logits: logits + torch.tensor([0, 0, 12.0, 0, 0])), x, y)
    assert "predicts class 2 for 40 of 40" in {flag.code: flag.message for flag in result.flags}["collapsed"]


@pytest.mark.parametrize(
    ("rare", "found", "flagged"),
    [(9, 0, True), (1, 0, True), (20, 1, True), (0, 0, False), (2, 2, False), (9, 4, False)],
)
def test_a_constant_answer_is_flagged_however_common_its_class(rare, found, flagged):
    """Of 100 examples a few are of the rare class, and the model finds some of those."""
    x, y = torch.zeros(100, 2), torch.zeros(100)
    x[:found, 1], x[found:, 0], y[:rare] = 1, 1, 1
    assert ("collapsed" in codes(bench.evaluate(nn.Identity(), x, y, eps=0))) == flagged


def test_a_flag_on_pgd_leaves_the_fast_attacks_figure_alone():
    model = linear()
    weak_step = evaluate(model, *examples(model), suite="fast", step=1e-6)
    for flag in bench.Result.from_dict(weak_step.to_dict()).flags:
        assert [key for key in ("clean", "pgd20", "fast", "autoattack") if flag.doubts(key)] == ["pgd20"]
        assert flag.doubts_best_of(["pgd20", "mine.py:attack"]) and not flag.doubts_best_of(["pgd20", "fast"])
    assert codes(weak_step) == {"small_step", "pgd_undercut"}
    softmax = evaluate(Around(model, after=nn.Softmax(1)), *examples(model), suite="fast")
    assert any(flag.doubts_best_of(["pgd20", "fast"]) for flag in softmax.flags)


@pytest.mark.parametrize("mask", [-torch.inf, -1e9])
def test_masked_classes_count_as_absent(mask):
    model = linear(4)
    x, y = examples(model)
    masked = Around(model, after=lambda z: torch.cat([torch.full_like(z[:, :2], mask), z], 1))
    result = evaluate(masked, x, y + 2, suite="fast")
    assert (result.outcomes["fast"], result.flags) == (exactly_robust(model, x, y, "linf"), [])


def test_a_warning_of_autoattack_does_not_outlive_its_model():
    model = linear()
    x, y = examples(model)
    warned = evaluate(Around(model, after=nn.Softmax(1)), x, y, suite="standard")
    assert "probability distribution" in {flag.code: flag.message for flag in warned.flags}["autoattack_warning"]
    assert not evaluate(model, x, y, suite="standard").flags
