import pytest
import torch
from torch import nn

import bench
from bench.evaluation.figures.smallest import whole_curve
from tests.evaluation.specimens import EPS, Around, distances, examples, linear

FACTORS = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)


def exact_curve(model, x, y, norm):
    reach = distances(model, x, y, norm)
    return [[factor * EPS[norm], 100 * int((reach > factor * EPS[norm]).sum()) / len(y)] for factor in FACTORS]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 14])
def test_the_curve_of_a_linear_model_is_exact(norm, classes):
    model = linear(classes)
    x, y = examples(model, 80)
    y[::10] = (y[::10] + 1) % classes
    result = bench.evaluate(model, x, y, norm=norm, eps=EPS[norm], suite="fast", curve=True)
    assert (result.curve_attack, result.curve) == ("fast", exact_curve(model, x, y, norm))
    assert len({percent for _, percent in result.curve}) > 5


def test_the_curve_of_a_flagged_model_takes_the_whole_fast_attack_to_each_radius():
    model = linear()
    x, y = examples(model)
    softened = Around(model, after=nn.Softmax(1))
    result = bench.evaluate(softened, x, y, norm="linf", eps=EPS["linf"], suite="fast", curve=True)
    assert result.flags
    assert result.curve == exact_curve(model, x, y, "linf")


def test_the_standard_suite_gains_the_fast_attack_for_its_curve():
    model = linear()
    x, y = examples(model)
    result = bench.evaluate(model, x, y, norm="linf", eps=EPS["linf"], curve=True, autoattack_n=2)
    assert (result.curve_attack, result.curve[4][1]) == ("fast", result.accuracy["fast"])


def test_the_curve_of_a_random_model_follows_its_expected_accuracy():
    model = linear(2)
    x, y = examples(model)
    noisy = Around(model, before=lambda x: x + 0.01 * torch.randn_like(x))
    result = bench.evaluate(noisy, x, y, norm="l2", eps=EPS["l2"], suite="pgd", curve=True)
    reach = distances(model, x, y, "l2")
    expected = [100 * float(torch.special.ndtr((reach - eps) / 0.01).mean()) for eps, _ in result.curve]
    assert [percent for _, percent in result.curve] == pytest.approx(expected, abs=3)


def test_a_point_that_the_model_gets_right_does_not_lower_the_curve(monkeypatch):
    monkeypatch.setattr("bench.evaluation.attacks.smallest_breaks", lambda *given: given[-2] + 1e-6)
    model = linear()
    result = bench.evaluate(model, *examples(model), norm="linf", eps=EPS["linf"], suite="fast", curve=True)
    assert [percent for _, percent in result.curve] == [100] * 4 + [result.accuracy["fast"]] * 4


def test_the_median_and_the_whole_curve():
    radii = [0.3, 0.0, None, 0.1, 0.3, 0.0, 0.2, 0.4]
    assert whole_curve(radii) == [[0, 75], [0.1, 62.5], [0.2, 50], [0.3, 25], [0.4, 12.5]]
