import numpy as np
import pytest
import torch

from bench.hardware.cluster import ALONE
from bench.training.outer import FastEngm
from bench.training.tally import Tally
from tests.training import oracles
from tests.training.helpers import batch, network, stepper_for, take_step
from tests.training.oracles import flat


def test_the_three_bounds_of_the_paper():
    alpha, model = 0.3, network()
    stepper = stepper_for(model, 100, method="natural", outer="engm", alpha=alpha, weight_decay=0, lr=1e-3)
    x, y = batch(count=2)
    for update in range(40):  # one batch again and again, so that momentum builds up
        rows = oracles.example_gradients(model, oracles.at(model, x, x, y))
        seen = stepper(x, y, update, torch.Generator())
        velocity = flat(state["momentum_buffer"] for state in stepper.optimizer.state.values())
        assert rows.mean(0).norm() > 2 * alpha
        assert flat(weight.grad for weight in model.parameters()).norm() <= alpha
        assert (seen.weights[:, None] * rows).var(0, correction=0).sum() <= 4 * alpha**2 < rows.var(0).sum()
        assert velocity.norm() <= alpha / (1 - 0.9)
    assert velocity.norm() > 4 * alpha


def test_only_examples_above_the_bound_are_clipped():
    model, (x, y) = network(), batch()
    norms = oracles.example_norms(model, oracles.at(model, x, x, y))
    alpha = float(norms.quantile(0.5))
    seen = take_step(stepper_for(model, method="natural", outer="engm", alpha=alpha), 0)
    torch.testing.assert_close(seen.weights, torch.where(norms > alpha, alpha / norms, 1))


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("method", ["at", "mart-awp"])
@pytest.mark.parametrize(
    "variant", [{"outer": "engm", "alpha": "inf"}, {"outer": "engm-fast", "alpha": "inf"}, {"diagnostics": True}]
)
def test_without_a_bound_it_is_msgd(variant, method, batch_norm):
    models = [network(batch_norm), network(batch_norm)]
    for model, given in zip(models, [variant, {}], strict=True):
        stepper = stepper_for(model, method=method, lr=0.02, **given)
        for update in range(3):
            take_step(stepper, update)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("outer", ["msgd", "engm"])
def test_diagnostics_equal_statistics_of_the_examples_gradients(outer):
    model, (x, y) = network(), batch(count=20)
    losses = oracles.at(model, x, x, y)
    rows = oracles.example_gradients(model, losses).numpy()
    norms = np.linalg.norm(rows, axis=1)
    alpha = float(np.quantile(norms, 0.7))
    weights = np.minimum(alpha / norms, 1) if outer == "engm" else np.ones(20)
    tally = Tally(1, 0, alpha, ALONE, [])
    tally.add(take_step(stepper_for(model, method="natural", outer=outer, alpha=alpha, diagnostics=True), 0, 20))
    expected = dict(zip(["norm_p10", "norm_median", "norm_p90"], np.quantile(norms, [0.1, 0.5, 0.9]), strict=True))
    expected |= {"loss": losses.mean().item(), "clipped_share": 0.3, "mean_weight": weights.mean()}
    expected["gradient_variance"] = (weights[:, None] * rows).var(0).sum()
    assert tally.summary() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("losses", [oracles.at, oracles.trades])
def test_fast_engm_applies_numpys_line_to_the_input_gradients(losses):
    model = network()
    outer = FastEngm(model, 5.0, ALONE)

    def weigh(seed, refit):
        x, y = batch(seed, 16)
        inputs = x.requires_grad_(), batch(seed + 10, 16)[0].requires_grad_()
        values = losses(model, *inputs, y)
        slopes = np.array([flat(oracles.gradients(value, inputs)).norm() for value in values])
        found = outer.weigh(lambda: losses(model, *inputs, y), inputs, refit)
        return found, slopes, oracles.example_norms(model, values).numpy()

    fitted, slopes, norms = weigh(0, refit=True)
    np.testing.assert_allclose(fitted.norms, norms, rtol=1e-4)
    predicted, later_slopes, _ = weigh(1, refit=False)
    expected = np.polyval(np.polyfit(slopes, norms, 1), later_slopes)
    np.testing.assert_allclose(predicted.norms, expected, rtol=1e-3)
    np.testing.assert_allclose(predicted.weights, np.minimum(5 / expected, 1), rtol=1e-3)
    assert outer.end_epoch() == {"fit_correlation": pytest.approx(np.corrcoef(slopes, norms)[0, 1], rel=1e-4)}


def test_fast_engm_measures_every_fiftieth_update_of_an_epoch():
    model, exact = network(), []
    stepper = stepper_for(model, 60, method="natural", outer="engm-fast", lr=1e-3)
    for update in (0, 1, 49, 50, 51, 60, 100):
        x, y = batch(update)
        norms = oracles.example_norms(model, oracles.at(model, x, x, y))
        exact += [update] * torch.allclose(take_step(stepper, update).norms, norms, rtol=1e-4)
    assert exact == [0, 50, 60]
