"""Adversarial training in a loop of your own, with ENGM's gradient and a robustness monitor.

Run it with `python docs/examples/plain_loop.py`. It takes seconds on a CPU.
"""

from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import bench

THREAT = {"norm": "linf", "eps": 0.1}

digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
x_train, y_train, x_held_out, y_held_out = images[:1500], labels[:1500], images[1500:], labels[1500:]

torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def losses(x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def accuracy(x, y):
    return 100 * (model(x).argmax(1) == y).float().mean().item()


for epoch in range(1, 6):
    model.train()
    for batch in torch.randperm(len(x_train)).split(64):
        x, y = x_train[batch], y_train[batch]
        # Without breaks_only=False, an example that PGD cannot break would stay clean.
        x_attacked = bench.attack(model, x, y, attack="pgd", steps=5, breaks_only=False, **THREAT)
        optimizer.zero_grad()
        # This replaces losses(x_attacked, y).mean(). No example's gradient counts with a norm above alpha.
        bench.engm(model, partial(losses, x_attacked, y), alpha=5).backward()
        optimizer.step()

    # The monitor uses the fast attack, which is far stronger than the PGD that the model trains against.
    model.eval()
    x_broken = bench.attack(model, x_held_out, y_held_out, **THREAT)
    clean, robust = accuracy(x_held_out, y_held_out), accuracy(x_broken, y_held_out)
    print(f"epoch {epoch}: clean {clean:.1f}%, robust {robust:.1f}%")
