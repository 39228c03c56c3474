"""The code that people usually write, with each library at its defaults."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.errors import UsageError
from bench.threats import Threat


def torchattacks() -> Any:
    if not find_spec("torchattacks"):
        raise UsageError('bench speed needs its peer. In your clone of bench, run: pip install ".[torchattacks]"')
    with warnings.catch_warnings(action="ignore"):
        import torchattacks

    return torchattacks


def pgd(model: nn.Module, threat: Threat) -> Callable[[Tensor, Tensor], Tensor]:
    attack: Callable[[Tensor, Tensor], Tensor] = torchattacks().PGDL2(model, threat.eps, threat.step, threat.steps)
    return attack


def at_step(model: nn.Module, threat: Threat) -> Callable[[Tensor, Tensor], None]:
    attack = pgd(model, threat)
    return _step(model, lambda x, y: F.cross_entropy(model(attack(x, y)), y))


def trades_step(model: nn.Module, threat: Threat) -> Callable[[Tensor, Tensor], None]:
    """TPGD exists for ℓ∞ only."""
    attack = torchattacks().TPGD(model, threat.eps, threat.step, threat.steps)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x_adv = attack(x)
        clean = model(x)
        divergence = F.kl_div(model(x_adv).log_softmax(1), clean.softmax(1), reduction="batchmean")
        return F.cross_entropy(clean, y) + 6 * divergence

    return _step(model, loss)


def _step(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], None]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)

    def step(x: Tensor, y: Tensor) -> None:
        value = loss(x, y)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    return step


def autoattack(model: nn.Module, threat: Threat, x: Tensor, y: Tensor) -> Tensor:
    """Which examples survive the standard evaluation, in one batch."""
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, norm=threat.peer_name, eps=threat.eps, seed=0, device=x.device)
    _, predicted = attack.run_standard_evaluation(x, y, batch_size=len(x))
    survives: Tensor = predicted == y
    return survives.cpu()
