"""The true robustness of a tiny ReLU network, from a mixed-integer program (Tjeng et al. 2019) that SciPy solves.

It shares no code with `bench.proofs`.
"""

from itertools import pairwise

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn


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
