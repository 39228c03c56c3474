import sys

import pytest
import torch
from pyautoattack import AutoAttack

from bench.attacks import autoattack
from bench.attacks.errors import AttackError
from bench.attacks.searcher import Searcher
from bench.attacks.verify import Judge

from .specimens import breakable, convolutional, examples, linear, threat


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_a_stage_is_the_authors_own(norm):
    model, ball = convolutional(), threat(norm, scale=2)
    x, y = examples(model, 32)
    theirs = AutoAttack(model, norm=norm.capitalize(), eps=ball.eps, seed=3)
    theirs.attacks_to_run = ["apgd-ce"]
    expected, _ = theirs.run_standard_evaluation(x, y, batch_size=32)
    assert torch.equal(autoattack.run_stage(model, ball, "apgd-ce", x, y, 10, 3)[0], expected)
    assert not torch.equal(expected, x)


@pytest.mark.parametrize(("norm", "stage", "classes"), [("l2", "apgd-t", 4), ("linf", "fab-t", 3)])
def test_targeted_stages_are_exact_on_linear_models_with_few_classes(norm, stage, classes):
    model, ball = linear(classes), threat(norm)
    x, y = examples(model, 40)
    network = autoattack.as_network(Searcher(model, 32, channels_last=True))
    points, _ = autoattack.run_stage(network, ball, stage, x, y, classes, 0)
    assert torch.equal(Judge(model).breaks(ball, points, x, y), breakable(model, ball, x, y))


def test_it_reports_warnings_and_leaves_the_process_as_it_was():
    model = linear(10)
    x, y = examples(model, 4)
    state, before = torch.get_rng_state(), sys.gettrace()
    sys.settrace(tracer := lambda *_: None)
    try:
        _, warnings = autoattack.run_stage(lambda x: model(x).softmax(1), threat("l2"), "apgd-ce", x, y, 10, 0)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert torch.equal(torch.get_rng_state(), state)
    assert any("probability" in warning for warning in warnings)


def test_vectors_are_laid_out_for_square():
    assert autoattack.image_shape((784,), "l2") == (1, 28, 28)
    assert autoattack.image_shape((7,), "linf") == (7, 1, 1)
    with pytest.raises(AttackError, match="4×4"):
        autoattack.image_shape((16,), "l2")
