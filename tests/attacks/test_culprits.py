"""An audit names the technique that got past a defence, and the step in the user's code."""

import numpy as np
import pytest
import torch
from torch import nn

from bench.attacks.adaptation import adapt
from bench.attacks.attack_model import AttackModel
from bench.attacks.culprits import random_step
from bench.attacks.verifier import Verifier
from tests.attacks.specimens import examples, linear, threat


def rescaled(x):
    return 2 * x - 0.5


def through_numpy(x):
    return torch.from_numpy(np.round(x.detach().numpy(), 5))


def rounded(x):
    return (x * 2**16).round() / 2**16


def rippled(x):
    return x + 1e-5 * torch.sin(3e6 * x)


def one_hot(logits):
    return (logits == logits.amax(1, keepdim=True)).float()


def noisy(x):
    return x + 0.01 * torch.randn_like(x)


def rolled_by_numpy(x):
    return x.roll(np.random.randint(3), 2)


def place(step):
    return f"{step.__name__} at test_culprits.py:{step.__code__.co_firstlineno + 1}"


def best_surrogate(model):
    x, y = examples(model, 16)
    return str(adapt(model, AttackModel(model), Verifier(model), threat("linf"), x, y).surrogates[0])


@pytest.mark.parametrize("step", [through_numpy, rounded])
def test_bpda_names_the_step_without_a_gradient_and_not_its_neighbour(step):
    net = linear(10)
    found = best_surrogate(lambda x: net(step(rescaled(x))))
    assert found == f"BPDA (gradients passed straight through {place(step)})"


def test_bpda_names_a_step_whose_gradient_misleads():
    net = linear(10)
    assert best_surrogate(lambda x: net(rippled(x))) == f"BPDA (gradients passed around {place(rippled)})"


def test_the_step_that_spoils_the_logits_is_named():
    net = linear(10)
    assert place(one_hot) in best_surrogate(lambda x: one_hot(net(x)))


@pytest.mark.parametrize("step", [noisy, rolled_by_numpy])
def test_the_random_step_is_named_whichever_library_draws(step):
    net, x = linear(10), torch.rand(2, 3, 6, 6)
    assert random_step(lambda x: net(step(rescaled(x))), x) == place(step)
    assert random_step(lambda x: net(rescaled(x)), x) == ""


def test_a_random_layer_of_torchs_is_named_by_its_function():
    assert random_step(nn.Sequential(nn.Dropout(), linear(10)), torch.rand(2, 3, 6, 6)) == "torch's dropout"
