"""Which networks a proof serves, and that it sees what each of them really computes."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bench.attacks.verifier import Verifier
from bench.errors import ModelError
from bench.models.outputs import as_rows
from bench.proofs.graph import in_order, output_at
from bench.proofs.prover import Prover
from bench.proofs.tracing import trace
from bench.threats import make_threat
from tests.proofs.test_soundness import drops_by_stage

SHAPE = (2, 6, 5)


class Doing(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def residual(x, convolution):
    inner = convolution(x.relu())
    inner += x
    return F.relu(inner, inplace=True)


def hooked(layer):
    layer.register_forward_hook(lambda layer, inputs, output: 1 - 3 * output)
    return layer


def batch_norm(kind):
    layer = kind(4)
    for tensor in (layer.running_mean, layer.running_var, layer.bias):
        nn.init.uniform_(tensor, 0.2, 1)
    nn.init.normal_(layer.weight)
    return layer


def network(*middle):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *middle, nn.Flatten(), nn.LazyLinear(3)).eval()
    model(torch.zeros(2, *SHAPE))
    return model.requires_grad_(False)


SERVED = {
    "strides and groups": lambda: [nn.ReLU(), nn.Conv2d(4, 4, (3, 2), 2, (1, 0), (1, 2), groups=2), nn.ReLU()],
    "padding": lambda: [nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), nn.ConstantPad2d(1, 0.3)],
    "BatchNorm": lambda: [batch_norm(nn.BatchNorm2d), nn.ReLU(inplace=True), nn.Dropout()],
    "signals": lambda: [
        nn.Flatten(2),
        nn.Conv1d(4, 4, 3),
        batch_norm(nn.BatchNorm1d),
        nn.MaxPool1d(2),
        nn.AvgPool1d(2),
    ],
    "max pooling": lambda: [nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool2d(3)],
    "mean pooling": lambda: [nn.ReLU(), nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(3), nn.AdaptiveAvgPool2d(1)],
    "residual sums": lambda: [Doing(residual, nn.Conv2d(4, 4, 1)), Doing(lambda x: torch.cat([x, -x[:, :1]], 1))],
    "relatives of ReLU": lambda: [nn.LeakyReLU(0.2), nn.Hardtanh(-0.02, 0.2), nn.ReLU6()],
    "a linear layer on rows": lambda: [nn.Linear(5, 2, bias=False), nn.ReLU(), nn.Linear(2, 2)],
    "hooks and weight norms": lambda: [hooked(nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1))), nn.ReLU()],
}


@pytest.mark.parametrize(("kind", "norm"), list(zip(SERVED, 4 * ["linf", "l2", "l1"], strict=False)))
def test_no_point_that_an_attack_finds_lies_beyond_a_bound(kind, norm):
    model, x = network(*SERVED[kind]()), torch.rand(1, *SHAPE)
    assert torch.allclose(output_at(in_order(trace(model, x[0])), x.double()).float(), model(x), atol=1e-5)

    threat, weights = make_threat(norm, {"linf": 0.01, "l2": 0.05, "l1": 0.1}[norm]), torch.randn(6, 3)
    clean = x.expand(len(weights), *SHAPE)
    points = threat.random_point(clean)
    for _ in range(10):
        (gradient,) = torch.autograd.grad(-(model(points.requires_grad_()) * weights).sum(), points)
        points = threat.project(points.detach() + threat.eps * threat.stride(gradient, clean), clean)
    found = ((model(x) - model(points)) * weights).sum(1)
    drops = torch.stack(drops_by_stage(model, threat, x, weights))
    assert (drops >= found).all()
    assert drops[-1].sum() < 2 * found.sum()


@pytest.mark.parametrize(
    "ending",
    [lambda z: z.softmax(1), lambda z: z.log_softmax(1), lambda z: as_rows(z[:, 0].sigmoid(), z, sigmoid=True)],
    ids=["softmax", "its logarithm", "one probability"],
)
def test_a_network_may_end_in_probabilities(ending):
    model, x = nn.Sequential(network(nn.ReLU()), Doing(ending)), torch.rand(1, *SHAPE)
    prover, label = Prover(Verifier(model), x[0]), int(model(x).argmax())
    prover.check_against_model(x)
    assert prover.attempt(make_threat("linf", 1e-4), x, label).proved_by
    assert not prover.attempt(make_threat("linf", 1e-4), x, (label + 1) % 2).proved_by
    assert not prover.attempt(make_threat("linf", 1), x, label).proved_by


def changed_through_a_view(x):
    x[:, 0].mul_(2)
    return x


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (lambda x: F.gelu(x).tanh(), "gelu, tanh"),
        (lambda x: x * x, "mul of two values"),
        (lambda x: x.sigmoid(), "sigmoid"),
        (lambda x: x.flatten(1).softmax(1), "after a softmax"),
        (lambda x: x - x.mean(0), "across the examples"),
        (lambda x: x.view(-1, 5).flip(0).view(x.shape), "across the examples"),
        (lambda x: x.flip(0), "across the examples"),
        (lambda x: F.batch_norm(x, None, None, training=True), "statistics of the batch"),
        (lambda x: x + 1e-9 * torch.randn_like(x), "random"),
        (lambda x: x if x.max() < 100 else -x, "branch"),
        (lambda x: x * float(x.detach().numpy().max() < 100), "numpy"),
        (lambda x: x.half().float(), "float16"),
        (changed_through_a_view, "another view"),
        (lambda x: x + random.random(), "same function"),
        (lambda x: x if len(x) > 1 else -x, "same function"),
    ],
)
def test_anything_else_is_named_and_refused(step, named):
    model, x = network(Doing(step)), torch.rand(3, *SHAPE)
    with pytest.raises(ModelError, match=named):
        Prover(Verifier(model), x[0]).check_against_model(x)
