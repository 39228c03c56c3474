"""The audit of a defence that only looks robust.

Run it with `python docs/examples/audit_a_defence.py`. It takes seconds on a CPU.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import bench


class FewerGreys(nn.Module):
    """The defence rounds each pixel to five levels of grey. That hides the gradient, but removes no weakness."""

    def forward(self, x):
        return (4 * x).round() / 4


digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)

torch.manual_seed(0)
defended = nn.Sequential(FewerGreys(), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(defended.parameters(), lr=0.02)
for _ in range(60):
    optimizer.zero_grad()
    F.cross_entropy(defended(images[:1500]), labels[:1500]).backward()
    optimizer.step()

# The fast suite runs PGD-20, which the defence fools, and then the fast attack, which adapts to it.
result = bench.evaluate(defended, images[1500:1700], labels[1500:1700], norm="linf", eps=0.2, suite="fast")

for attack, accuracy in result.accuracy.items():
    print(f"{attack}: {accuracy:.1f}%")
print("The fast attack:", *result.notes["fast"])
for flag in result.flags:
    print(f"Flag: {flag.message}")
