import pytest
import torch

from bench.data.split import ArraySplit
from bench.training import validation
from bench.training.validation import attack_close_calls, validate
from tests.training import oracles
from tests.training.helpers import batch, network, stepper_for

MARGINS = torch.randn(400, generator=torch.Generator().manual_seed(0))


def attacked_rows(falls):
    seen = []
    found = attack_close_calls(MARGINS, lambda rows: seen.extend(rows.tolist()) or falls[rows])
    assert torch.equal(found, falls)
    assert len(seen) == len(set(seen))
    return len(seen)


def test_where_one_step_foretells_the_attack_few_examples_are_attacked():
    assert attacked_rows(MARGINS > 0) < 120
    assert 120 < attacked_rows(MARGINS > -0.3) < 240


@pytest.mark.parametrize("falls", [MARGINS > -9, MARGINS > 9, (MARGINS > 0) | (MARGINS < -1.5)])
def test_where_one_step_misleads_every_example_is_attacked(falls):
    assert attacked_rows(falls) == 400


@pytest.fixture
def examples():
    x = batch(count=400)[0]
    return ArraySplit(x, network()(x).argmax(1))


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.15), ("linf", 0.02)])
def test_accuracy_equals_that_of_pgd_on_every_example(examples, norm, eps, monkeypatch):
    stepper = stepper_for(network().eval(), norm=norm, eps=eps)
    (threat,) = stepper.threats
    monkeypatch.setattr(type(threat), "start", lambda _, x, generator: torch.zeros_like(x))
    stepper.attack_model.rows = 400
    found = validate(stepper, examples, 0)
    monkeypatch.setattr(validation, "_FEWEST_CLOSE_CALLS", 400)
    assert found == validate(stepper, examples, 0)
    assert 20 < found["val_robust"] < 80


def test_one_step_accuracy_is_fgsms_unless_the_quick_attack_leaves_more(examples, monkeypatch):
    model = network().eval()
    stepper = stepper_for(model, norm="linf", eps=0.02, inner="quick")
    stepper.attack_model.rows = 400
    x, y = examples.inputs(torch.arange(400)), examples.labels
    points = oracles.pgd(model, x, torch.zeros_like(x), y, "linf", 0.02, 0.02, 1)
    after_fgsm = 100 * float((model(points).argmax(1) == y).float().mean())
    quick = stepper.inner(stepper.threats[0])
    for search, expected in [(lambda *given: 1 - given[2], after_fgsm), (lambda *given: given[2], 100)]:
        monkeypatch.setattr(stepper, "inner", lambda _, search=search: type(quick)(quick.threat, search))
        assert validate(stepper, examples, 0, True)["val_one_step"] == pytest.approx(expected)
