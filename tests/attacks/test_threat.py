import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch.nn import functional as F

from bench.attacks import output_gradients
from bench.attacks.modes import autotuned_convolutions
from bench.attacks.verifier import Verifier
from bench.errors import AttackError
from bench.threats import make_threat
from bench.threats.tensors import unit
from tests.attacks.specimens import generator

NORMS = st.sampled_from(["l2", "linf", "l1"])


@given(NORMS, st.floats(0, 3), st.floats(1e-8, 1e3), st.integers(0, 1000))
def test_a_projection_is_legal_and_keeps_legal_points(norm, eps, spread, seed):
    torch.manual_seed(seed)
    threat, x = make_threat(norm, eps, 0, 1), (1.4 * torch.rand(8, 3, 32, 32) - 0.2).clamp(0, 1)
    point = threat.project(x + spread * torch.randn_like(x), x)
    assert threat.contains(point, x).all()
    torch.testing.assert_close(threat.project(point, x), point)


@pytest.mark.parametrize("eps", [0, 0.01, 0.7, 3, 30])
@pytest.mark.parametrize("spread", [0.05, 2])
def test_the_l1_projection_is_a_general_solvers(eps, spread):
    x = (1.4 * torch.rand(3, 16) - 0.2).clamp(0, 1).round(decimals=1)
    wanted = (spread * torch.randn_like(x)).round(decimals=2)  # with ties
    found = make_threat("l1", eps, 0, 1).project(x + wanted, x) - x
    both = np.hstack([np.eye(16), -np.eye(16)])  # of the rises and the falls
    for own, change, ours in zip(x.double().numpy(), wanted.double().numpy(), found.numpy(), strict=True):
        solved = minimize(
            lambda z, change=change: (((both @ z - change) ** 2).sum() / 2, both.T @ (both @ z - change)),
            np.zeros(32),
            jac=True,
            bounds=[(0, room) for room in (*(1 - own), *own)],
            constraints={"type": "ineq", "fun": lambda z: eps - z.sum(), "jac": lambda z: -np.ones(32)},
            tol=1e-13,
        )
        np.testing.assert_allclose(ours, both @ solved.x, atol=2e-5)


def test_an_l1_step_spends_nothing_on_values_that_cannot_move():
    threat, x = make_threat("l1", 1.5, 0, 1), torch.tensor([[1.0, 0.0, 0.5, 0.2, 0.5]])
    gradient, point = torch.tensor([[9.0, -9.0, -3.0, 2.0, 1.0]]), x
    for _ in range(30):
        point = threat.project(point + threat.stride(gradient, x), x)
    torch.testing.assert_close(point, torch.tensor([[1.0, 0.0, 0.0, 1.0, 0.7]]))


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("linf", torch.inf), ("l1", 1)])
def test_starts_fill_the_ball(norm, order):
    sizes = make_threat(norm, 0.5, 0, 1).start(torch.empty(200, 30), generator()).norm(p=order, dim=1)
    assert 0.49 < sizes.max() <= 0.5 + 1e-6


@pytest.mark.parametrize("norm", ["l2", "linf", "l1"])
def test_what_is_outside(norm):
    x = torch.tensor([[0.5, 0.5], [0.5, 0.5], [0.0, 0.5], [0.5, 0.5]])
    point = torch.tensor([[0.6, 0.5], [0.6001, 0.5], [-0.01, 0.5], [torch.nan, 0.5]])
    assert make_threat(norm, 0.1, 0, 1).contains(point, x).tolist() == [True, False, False, False]


def test_a_direction_has_length_one_at_any_scale():
    gradient = torch.randn(4, 50) * torch.tensor([[1e-30], [1.0], [1e30], [0.0]])
    torch.testing.assert_close(unit(gradient).norm(dim=1), torch.tensor([1.0, 1.0, 1.0, 0.0]))


@pytest.mark.parametrize("scale", [1, 10])
def test_output_gradients_point_along_the_gradients_of_their_losses(scale):
    clean = scale * torch.randn(16, 7, dtype=torch.float64)
    logits, y = (clean + 0.1 * torch.randn_like(clean)).requires_grad_(), clean.argmax(1)
    divergence = F.kl_div(logits.log_softmax(1), clean.softmax(1), reduction="sum")
    for loss, found in [
        (F.cross_entropy(logits, y), output_gradients.cross_entropy(logits.float(), y)),
        (divergence, output_gradients.divergence(logits.float(), clean.float().softmax(1))),
    ]:
        (expected,) = torch.autograd.grad(loss, logits)
        torch.testing.assert_close(unit(found), unit(expected).float(), atol=2e-3, rtol=0)


def test_the_verifier_wants_a_legal_point_that_is_misclassified():
    verifier = Verifier(lambda x: torch.cat([x, 1 - x], dim=1))
    x, y = torch.full((4, 1), 0.55), torch.zeros(4, dtype=torch.int64)
    points = torch.tensor([[0.46], [0.52], [0.3], [torch.nan]])
    assert verifier.breaks(make_threat("linf", 0.1, 0, 1), points, x, y).tolist() == [True, False, False, False]


def test_the_verifier_refuses_undefined_logits():
    with pytest.raises(AttackError, match="NaN"):
        Verifier(lambda x: x / 0 * 0).logits(torch.rand(2, 3))


@pytest.mark.parametrize(
    ("values", "linf", "l2"),
    [(64, 8 / 255, 128 / 255), (784, 0.3, 2), (3072, 8 / 255, 128 / 255), (150528, 4 / 255, 2)],
)
def test_the_usual_radius_follows_the_data(values, linf, l2):
    assert (make_threat("linf", values=values).eps, make_threat("l2", values=values).eps) == (linf, l2)


def test_the_l1_radius_leaves_the_digits_most_of_their_ink():
    assert [make_threat("l1", values=values).eps for values in (64, 784, 3072, 150_528)] == [1.5, 10, 12, 255]


def test_the_verifier_never_lets_cudnn_time_its_algorithms():
    seen = []
    with autotuned_convolutions(True):
        Verifier(lambda x: seen.append(torch.backends.cudnn.benchmark) or x).logits(torch.rand(3, 2))
        assert (seen, torch.backends.cudnn.benchmark) == ([False], True)
