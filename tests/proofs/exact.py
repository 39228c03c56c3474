"""The true robustness of a tiny ReLU network, from a mixed-integer program (Tjeng et al. 2019) that SciPy solves.

The program shares no code with `bench.proofs`. Run as a script, this file prints the last table of docs/proofs.md.
"""
# ruff: noqa: T201

from collections import Counter
from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import bench

TRAINED_ON = 1400  # digits


def perceptron(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)  # With torch's smaller default, few ReLUs would ever switch.
    return nn.Sequential(*layers[:-1])


def least_margin(model, x, label, norm, eps, *, shares=1.0, low=0.0, high=1.0, rivals=None):
    """Return the label's least lead over any rival within an ℓ∞ or ℓ1 ball around `x`, a single example."""
    *hidden, (head, head_bias) = [
        (layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy())
        for layer in model
        if isinstance(layer, nn.Linear)
    ]
    x = x.flatten().double().numpy()
    radii = eps * np.broadcast_to(np.asarray(shares, dtype=float), x.shape)
    fall, rise = np.minimum(radii, x - low), np.minimum(radii, high - x)

    # The variables are each input's rise, then each input's fall, and then each ReLU's output and its switch.
    count = 2 * len(x) + 2 * sum(len(bias) for _, bias in hidden)
    variables, upper, integral, constraints = np.eye(count), [rise, fall], [np.zeros(2 * len(x))], []
    rises, falls, variables = np.split(variables, [len(x), 2 * len(x)])
    if norm == "l1":
        constraints.append(LinearConstraint(1 / np.where(radii > 0, radii, 1) @ (rises + falls), ub=1))

    # A layer's values are `terms` times the variables plus `constant`, and lie between `least` and `most`.
    terms, constant, least, most = rises - falls, x, x - fall, x + rise
    for weight, bias in hidden:
        terms, constant = weight @ terms, weight @ constant + bias
        middle, spread = weight @ (least + most) / 2 + bias, abs(weight) @ (most - least) / 2
        least, most = middle - spread, middle + spread
        outputs, switches, variables = np.split(variables, [len(bias), 2 * len(bias)])
        constraints += [
            LinearConstraint(outputs - terms, lb=constant),
            LinearConstraint(outputs - terms - least[:, None] * switches, ub=constant - least),
            LinearConstraint(outputs - most[:, None] * switches, ub=0),
        ]
        terms, constant, least, most = outputs, 0 * bias, least.clip(0), most.clip(0)
        upper += [most, np.ones(len(bias))]
        integral += [np.zeros(len(bias)), np.ones(len(bias))]

    program = {
        "constraints": constraints,
        "integrality": np.concatenate(integral),
        "bounds": Bounds(0, np.concatenate(upper)),
        "options": {"mip_rel_gap": 0},
    }
    margins = []
    for rival in rivals or set(range(len(head))) - {label}:
        lead = head[label] - head[rival]
        solved = milp(lead @ terms, **program)
        assert solved.success, solved.message
        margins.append(solved.fun + lead @ constant + head_bias[label] - head_bias[rival])
    return min(margins)


def digits_network(widths, seed):
    """Train a tiny network against one-step attacks, and return it with the digits that it has not seen."""
    torch.manual_seed(seed)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, model = x.float() / 16, perceptron(64, *widths, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(TRAINED_ON, (300, 64)):
        batch = x[rows].requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(batch), y[rows]), batch)
        optimizer.zero_grad()
        F.cross_entropy(model((x[rows] + 0.05 * gradient.sign()).clamp(0, 1)), y[rows]).backward()
        optimizer.step()
    return model, x[TRAINED_ON:], y[TRAINED_ON:]


def graded(widths, norm, eps, count, *, seed=0, suite="deep", solves_proved=False):
    """Count the examples that each method leaves, and those that are truly robust."""
    model, x, y = digits_network(widths, seed)
    result = bench.evaluate(model, x[:count], y[:count], norm=norm, eps=eps, suite=suite, prove=True, normalize="none")
    counts = Counter({key: kept.count("1") for key, kept in result.outcomes.items()})
    for example, (survived, proved) in enumerate(
        zip(result.outcomes["best_known"], result.proved.outcomes, strict=True)
    ):
        is_robust = proved == "1"
        if survived == "1" and (solves_proved or not is_robust):  # A verified break needs no solver.
            margins = (
                least_margin(model, x[example], int(y[example]), norm, eps, rivals=[rival])
                for rival in set(range(10)) - {int(y[example])}
            )
            is_robust = all(margin > 0 for margin in margins)
        assert is_robust or proved == "0"
        counts.update(true=is_robust, proved=proved == "1")
    return counts


if __name__ == "__main__":
    for case in [([16], "linf", 0.1), ([12, 12], "linf", 0.1), ([10, 10, 10], "linf", 0.1), ([16], "l1", 1.5)]:
        print(*case, dict(graded(*case, count=200)), flush=True)
