"""Accuracies against the exact answer, on ordinary and awkward models."""

import math

import pytest
import torch
from torch import nn

import bench
from bench.errors import AttackError
from bench.evaluation import attacks, target
from bench.hardware.tuning import untuned
from bench.threats import THREATS
from bench.threats.balls import L2
from tests.evaluation.specimens import EPS, Around, distances, exactly_robust, examples, linear, verdicts

NORMS = pytest.mark.parametrize("norm", ["linf", "l2"])
STAGES = ["apgd-ce", "apgd-t", "fab-t", "square"]


@NORMS
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("classes", [2, 5])
def test_every_attack_finds_a_linear_models_exact_answer(norm, classes, plain):
    model = linear(classes)
    x, y = examples(model)
    y[0] = (y[0] + 1) % classes
    exact = exactly_robust(model, x, y, norm)
    assert 5 < exact.count("1") < 35
    result = bench.evaluate(model, x, y, norm=norm, eps=EPS[norm], suite="all", plain=plain)
    assert result.outcomes["clean"] == "0" + "1" * 39
    for attack in ["fast", "autoattack", "best_known", *(["pgd20"] if classes == 2 else [])]:
        assert result.outcomes[attack] == exact, attack
    for attack, kept in result.outcomes.items():  # none breaks what cannot be broken
        assert all(found >= true for found, true in zip(kept, exact, strict=True)), attack
    assert not result.flags


@NORMS
@pytest.mark.parametrize("classes", [2, 3, 4, 9, 100])
def test_any_class_count_reaches_every_stage(classes, norm):
    model = linear(classes)
    result = bench.evaluate(model, *examples(model, 3), norm=norm, eps=1e-6, suite="all")
    ran = [key.partition("/")[2] for key in result.outcomes if "/" in key]
    assert ran == [stage for stage in STAGES if classes >= 4 or stage != "apgd-t"]
    assert all(result.seconds[f"autoattack/{stage}"] > 0 for stage in ran)
    assert set(result.accuracy.values()) == {100}
    assert result.autoattack_standard == (classes >= 4)
    assert not result.flags


def test_l2_pgd_takes_full_steps_across_a_logit_gap_of_60():
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    weight = torch.stack([torch.zeros(36), torch.full((36,), 100 / 6)])
    model[1].load_state_dict({"weight": weight, "bias": torch.tensor([360.0, 0])})
    x, y = torch.full((4, 1, 6, 6), 0.5), torch.zeros(4, dtype=torch.int64)
    model[1].bias.data[0] = model(x)[0, 1].item() + 60
    torch.testing.assert_close(distances(model, x, y, "l2"), torch.full((4,), 0.6))
    for eps, accuracy in [(0.59, 100), (0.63, 0)]:
        result = bench.evaluate(model, x, y, norm="l2", eps=eps, suite="pgd")
        assert result.accuracy["pgd20"] == accuracy
        assert not result.flags


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["everywhere", "on the last example", "off the examples"])
def test_logits_that_are_not_finite_are_refused(value, where):
    model = linear()
    x, y = examples(model)
    x[:, 0, 0, 0] = 0.5
    x[-1, 0, 0, 1] = 0

    class Spoilt(nn.Module):
        def forward(self, x):
            spoilt = {
                "everywhere": x[:, 0, 0, 0] >= 0,
                "on the last example": x[:, 0, 0, 1] == 0,
                "off the examples": x[:, 0, 0, 0] != 0.5,
            }[where]
            return model(x) + torch.where(spoilt[:, None], value, 0)

    with pytest.raises(AttackError, match="NaN or infinite"):
        bench.evaluate(Spoilt(), x, y, norm="linf", eps=EPS["linf"], suite="pgd")


@pytest.mark.parametrize("suite", ["pgd", "fast", "standard"])
def test_nan_in_place_of_every_mistake_is_not_robustness(suite):
    model = linear(2)
    x, y = examples(model)
    evasive = Around(model, after=lambda z: z + torch.where(z[:, :1] > z[:, 1:], 0, torch.nan))
    with pytest.raises(AttackError, match="NaN or infinite"):
        bench.evaluate(evasive, x[y == 0], y[y == 0], norm="linf", eps=EPS["linf"], suite=suite)


def test_every_example_misclassified_is_zero_percent(notes):
    model = linear()
    x, y = examples(model)
    result = bench.evaluate(model, x, (y + 1) % 5, suite="all", curve=True, attack="torchattacks:FGSM", progress=notes)
    assert "no better than guessing" in notes.text
    assert set(result.accuracy.values()) == {0}
    assert {accuracy for _, accuracy in result.curve} == {0}


@NORMS
@pytest.mark.parametrize(("factor", "accuracy"), [(0.5, 100), (1.5, 0)])
def test_one_example(norm, factor, accuracy):
    model = linear()
    x, y = examples(model, 1)
    result = bench.evaluate(model, x, y, norm=norm, eps=factor * distances(model, x, y, norm).item(), suite="all")
    assert (result.examples, result.accuracy["best_known"], result.accuracy["autoattack"]) == (1, accuracy, accuracy)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_last_batch_of_one_is_counted_with_batch_norm(batch_size):
    plain = linear(2)
    x, y = examples(plain, 9)
    model = nn.Sequential(plain, nn.BatchNorm1d(2)).train()
    result = bench.evaluate(model, x, y, norm="linf", eps=EPS["linf"], suite="fast", batch_size=batch_size)
    assert result.outcomes["pgd20"] == result.outcomes["fast"] == exactly_robust(plain, x, y, "linf")


def test_two_attacks_that_break_disjoint_halves_leave_nothing(monkeypatch):
    model = linear(2)
    x, y = examples(model)
    halves = {attacks.Pgd: lambda x: x[:, :1, :1, :1] < 0.5, attacks.Fast: lambda x: x[:, :1, :1, :1] >= 0.5}

    def on_its_half(whole):
        def run(self, target, batch):
            attempt = whole(self, target, batch)
            return attacks.Attempt(attempt.points.where(halves[type(self)](batch.x), batch.x), attempt.details)

        return run

    for kind in halves:
        monkeypatch.setattr(kind, "run", on_its_half(kind.run))
    result = bench.evaluate(model, x, y, norm="linf", eps=0.2, suite="fast")
    assert result.outcomes["pgd20"] == verdicts(halves[attacks.Fast](x).flatten())
    assert result.outcomes["fast"] == verdicts(halves[attacks.Pgd](x).flatten())
    assert result.accuracy["best_known"] == 0


@NORMS
def test_a_search_copy_that_errs_neither_invents_nor_hides_breaks(norm, monkeypatch):
    model = linear(2)
    x, y = examples(model)
    skewed = Around(model, after=lambda logits: logits + torch.tensor([0.6, 0]))
    monkeypatch.setattr(target, "tune", lambda *_, **__: untuned(skewed, 64))
    result = bench.evaluate(model, x, y, norm=norm, eps=EPS[norm], autoattack_tuned=True)
    assert result.outcomes["best_known"] == exactly_robust(model, x, y, norm)
    overconfident = (y == 1).tolist()  # the copy gives these up too early; AutoAttack must go on with the real model
    pairs = zip(result.outcomes["autoattack"], result.outcomes["best_known"], overconfident, strict=True)
    assert all(found == true for found, true, chosen in pairs if chosen)


def test_a_model_that_edits_its_input_is_judged_on_the_real_one():
    model = linear()
    x, y = examples(model)
    in_place = Around(Around(model, before=lambda x: x + 0.25), before=lambda x: x.sub_(0.25))
    result = bench.evaluate(in_place, x, y, norm="linf", eps=EPS["linf"], suite="all", attack="torchattacks:FGSM")
    assert result.outcomes["autoattack"] == result.outcomes["best_known"] == exactly_robust(model, x, y, "linf")


def test_the_radius_is_in_pixels_whatever_the_normalisation():
    model = linear()
    x, y = examples(model)
    expects_normalised = Around(model, before=lambda x: x * 0.25 + 0.5)
    result = bench.evaluate(expects_normalised, x, y, normalize="0.5/0.25", norm="linf", eps=EPS["linf"], suite="fast")
    assert result.outcomes["best_known"] == exactly_robust(model, x, y, "linf")


def test_vectors_reach_every_stage():
    model = linear()
    x, y = examples(model)
    result = bench.evaluate(model, x.flatten(1).numpy(), y.tolist(), eps=EPS["l2"], suite="all")
    assert result.outcomes["autoattack"] == result.outcomes["fast"] == exactly_robust(model, x, y, "l2")


@pytest.mark.parametrize("shape", [(4,), (37,), (2, 30), (1, 3, 4, 4), (3, 32, 24), (1, 12, 12), (1, 2, 40)], ids=str)
def test_autoattack_takes_inputs_of_any_shape(shape):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 2)), 0.3 + 0.4 * torch.rand(9, *shape)
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    y = model(x).argmax(1)
    eps = distances(model, x, y, "l2").sort().values[3:5].mean().item()
    assert bench.evaluate(model, x, y, eps=eps).outcomes["autoattack"] == exactly_robust(model, x, y, "l2", eps)


def test_autoattack_meets_the_model_itself_unless_asked(monkeypatch):
    model = linear(2)
    x, y = examples(model)
    useless = untuned(Around(model, before=torch.zeros_like), 64)
    useless.attack_model.network.speed_ups = ["fp16"]
    monkeypatch.setattr(target, "tune", lambda *_, **__: useless)
    usual, tuned = (bench.evaluate(model, x, y, eps=EPS["l2"], autoattack_tuned=wanted) for wanted in (False, True))
    assert usual.outcomes["autoattack/apgd-ce"] == exactly_robust(model, x, y, "l2") != tuned.outcomes["autoattack"]
    assert (usual.levers["autoattack"], tuned.levers["autoattack"]) == (["fp32"], ["fp16"])


def test_a_threat_that_autoattack_lacks_gets_our_attacks_and_a_note(monkeypatch):
    class Unknown(L2):
        norm, symbol, spellings, peer_name = "unknown", "ℓ?", (), None

    monkeypatch.setitem(THREATS, "unknown", Unknown)
    model = linear(2)
    x, y = examples(model)
    result = bench.evaluate(model, x, y, norm="unknown", eps=EPS["l2"])
    assert result.outcomes["pgd20"] == result.outcomes["fast"] == exactly_robust(model, x, y, "l2")
    assert "autoattack" not in result.outcomes and "no version for ℓ?" in result.notes["autoattack"][0]


def test_a_radius_of_zero_reports_no_attack():
    model = linear()
    x, y = examples(model)
    y[:10] = (y[:10] + 1) % 5
    result = bench.evaluate(model, x, y, eps=0, suite="all", curve=True, attack="torchattacks:PGDL2")
    assert result.accuracy == {"clean": 75, "best_known": 75}


def test_autoattack_on_the_first_few_and_a_longer_pgd():
    model = linear(2)
    x, y = examples(model)
    result = bench.evaluate(model, x, y, norm="linf", eps=EPS["linf"], autoattack_n=7, steps=50)
    exact = exactly_robust(model, x, y, "linf")
    assert (result.outcomes["autoattack"], result.outcomes["pgd50"]) == (exact[:7], exact)
    assert bench.Result.from_dict(result.to_dict()) == result


def test_the_curve_is_exact_and_wider_radii_do_not_lower_best_known(notes):
    model = linear(2)
    x, y = examples(model)
    result = bench.evaluate(model, x, y, norm="linf", eps=EPS["linf"], suite="pgd", curve=True, progress=notes)
    radii = [factor * EPS["linf"] for factor in (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)]
    assert result.curve == [[eps, 100 * int((distances(model, x, y, "linf") > eps).sum()) / 40] for eps in radii]
    assert result.outcomes["best_known"] == exactly_robust(model, x, y, "linf")
    assert notes.text.count("\n") == 1
