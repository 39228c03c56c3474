"""Linear models, on which the best attack can be worked out one example and one rival at a time."""

import itertools

import numpy as np
import torch
from torch import nn


def linear_problem(shape, examples=60, classes=4, low=0.0, high=1.0, seed=0):
    """Return a linear model, inputs in the range, and the labels that the model gives them."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(int(np.prod(shape)), classes)
    x = low + (high - low) * torch.rand(examples, *shape, generator=generator)
    with torch.no_grad():
        layer.weight.normal_(generator=generator)
        layer.bias.copy_(-layer.weight.sum(1) * (low + high) / 2)
    model = nn.Sequential(nn.Flatten(), layer).eval()
    return model, x, model(x).argmax(1)


def exact_outcomes(model, x, y, greatest_rise):
    """Spell a result's outcomes. `greatest_rise(weights, example)` is how far an attack can raise a linear function."""
    weights, logits = model[1].weight.detach().double().numpy(), model(x).detach().double().numpy()
    outcomes = ""
    for example, label in enumerate(y.tolist()):
        falls = any(
            greatest_rise((weights[rival] - weights[label]).reshape(x.shape[1:]), example)
            > logits[example, label] - logits[example, rival]
            for rival in range(len(weights))
            if rival != label
        )
        outcomes += "0" if falls else "1"
    return outcomes


def rise_in_a_ball(norm, eps, weights, x, shares, low, high):
    """Work in units of each value's share, in which the ball is a plain one."""
    free = shares > 0
    slopes = np.abs(weights * shares)[free]
    room = np.where(weights > 0, high - x, x - low)[free] / shares[free]
    if norm == "linf":
        return slopes @ np.minimum(room, eps)
    if norm == "l1":
        rise = 0
        for slope, most in sorted(zip(slopes, room, strict=True), reverse=True):
            rise, eps = rise + slope * min(most, eps), eps - min(most, eps)
        return rise
    below, above = 0, 1e6
    for _ in range(60):
        middle = (below + above) / 2
        below, above = (middle, above) if np.linalg.norm(np.minimum(room, middle * slopes)) < eps else (below, middle)
    return slopes @ np.minimum(room, below * slopes)


def rise_in_a_region(norm, size, weights, x, shares, low, high):
    """Try every place of a patch, or take the best pixels."""
    room = np.minimum(np.where(weights > 0, high - x, x - low), shares * (high - low))
    by_pixel = (np.abs(weights) * room).sum(0)
    if norm == "l0":
        return np.sort(by_pixel, axis=None)[-size:].sum()
    corners = itertools.product(*(range(side - size + 1) for side in by_pixel.shape))
    return max(by_pixel[top : top + size, left : left + size].sum() for top, left in corners)
