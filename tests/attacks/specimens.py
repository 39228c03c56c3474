"""Models whose robust accuracy is known, and ways to hide their gradients."""

import torch
from torch import nn

from bench.attacks.adaptation import adapt
from bench.attacks.attack_model import AttackModel
from bench.attacks.fast import fast_attack
from bench.attacks.surrogates import Surrogate
from bench.attacks.verifier import Verifier
from bench.threats import make_threat

SHAPE = (3, 6, 6)


def threat(norm, steps=20, scale=1.0):
    eps = scale * {"l2": 0.06, "linf": 0.007, "l1": 0.25}[norm]
    return make_threat(norm, eps, eps / 4, steps)


def generator(device="cpu"):
    return torch.Generator(device).manual_seed(0)


def linear(classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(SHAPE).numel(), classes)).requires_grad_(False)
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    return model


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Flatten()
    ).append(nn.Linear(32, 10))
    model[1].momentum = 1
    with torch.no_grad():
        model[-1].bias -= model(0.25 + 0.5 * torch.rand(256, *SHAPE)).mean(0)
    return model.eval().requires_grad_(False)


def examples(model, count):
    """Labelled by the model itself, and so far inside [0, 1] that the box never binds."""
    x = 0.25 + 0.5 * torch.rand(count, *SHAPE)
    return x, model(x).argmax(1)


def worst_margins(model, threat, x, y):
    """Exactly, for a linear model: a rival gains ε times the dual norm of its weights less the label's."""
    weight, logits = model[1].weight.double(), model(x).double()
    reach = (weight[None] - weight[y][:, None]).norm(p={"l2": 2, "linf": 1, "l1": torch.inf}[threat.norm], dim=2)
    margins = logits - logits.gather(1, y[:, None]) + threat.eps * reach
    return margins.scatter(1, y[:, None], -torch.inf).amax(1)


def breakable(model, threat, x, y):
    broken = worst_margins(model, threat, x, y) > 0
    assert 0.05 < broken.float().mean() < 0.95, "the examples must be of both kinds"
    return broken


def fast(network, threat, x, y, attack_model=None):
    """Through the best surrogate, as in an evaluation."""
    attack_model, verifier = attack_model or AttackModel(network, 256), Verifier(network)
    surrogate = adapt(network, AttackModel(network), verifier, threat, x[:32], y[:32]).surrogates[0]
    attack_model = attack_model if surrogate == Surrogate() else surrogate.attack_model(network, threat, 256)
    return fast_attack(attack_model, verifier, threat, x, y, generator(x.device))


class _Misdirected(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(2, 3)


MASKS = {
    "logits × 1000": lambda model: lambda x: 1000 * model(x),
    "softmax": lambda model: lambda x: (20 * model(x)).softmax(1),
    "rounded input": lambda model: lambda x: model((x * 2**16).round() / 2**16),
    "detached input": lambda model: lambda x: model(x.detach()),
    "wrong gradients": lambda model: lambda x: model(_Misdirected.apply(x)),
}
