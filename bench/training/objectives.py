"""What each method attacks, and the loss it gives each example."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.attacks import pgd, signals
from bench.attacks.searcher import Searcher
from bench.attacks.threat import Threat
from bench.errors import UsageError
from bench.models.user_code import load_callable
from bench.training.methods import method_row
from bench.training.settings import TrainSettings

Attack = Callable[[Searcher, Threat, Tensor, Tensor, Tensor], Tensor]  # (…, x, start, y) → x′
Start = Callable[[Threat, Tensor, torch.Generator], Tensor]
Losses = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]  # (model, x, x′, y) → one value per example


def adversarial_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x_adv), y, reduction="none")


def trades_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, *, kl_weight: float) -> Tensor:
    clean, adversarial = model(x).log_softmax(1), model(x_adv).log_softmax(1)
    return F.nll_loss(clean, y, reduction="none") + kl_weight * _divergence(clean, adversarial)


def mart_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, *, kl_weight: float) -> Tensor:
    clean, adversarial = model(x).log_softmax(1), model(x_adv).log_softmax(1)
    rival = adversarial.exp().masked_fill(signals.is_class(adversarial, y), 0).amax(1)
    boosted = F.nll_loss(adversarial, y, reduction="none") - torch.log(1.0001 - rival)
    doubt: Tensor = 1 - clean.gather(1, y[:, None])[:, 0].exp()
    return boosted + kl_weight * _divergence(clean, adversarial) * doubt


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) from logarithms on both sides: from probabilities, its gradient is NaN where p underflows."""
    return (log_p.exp() * (log_p - log_q)).sum(1)


def _climb_cross_entropy(searcher: Searcher, threat: Threat, x: Tensor, start: Tensor, y: Tensor) -> Tensor:
    return pgd.last_iterate(searcher, threat, x, start, signals.cross_entropy, y)


def _climb_divergence(searcher: Searcher, threat: Threat, x: Tensor, start: Tensor, y: Tensor) -> Tensor:
    (clean,) = searcher.in_batches(lambda part: (searcher.logits(part).softmax(1),), x)
    return pgd.last_iterate(searcher, threat, x, start, signals.divergence, clean)


def _beside_the_input(threat: Threat, x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(x).normal_(std=0.001, generator=generator)


@dataclass(frozen=True)
class Objective:
    losses: Losses
    attack: Attack | None = _climb_cross_entropy
    start: Start = Threat.start


def build_objective(settings: TrainSettings) -> Objective:
    weight = settings.kl_weight
    built_in = {
        "natural": Objective(adversarial_loss, attack=None),
        "at": Objective(adversarial_loss),
        "trades": Objective(partial(trades_loss, kl_weight=weight), _climb_divergence, _beside_the_input),
        "mart": Objective(partial(mart_loss, kl_weight=weight), start=_beside_the_input),
        "fat": Objective(adversarial_loss, partial(pgd.early_stopped, patience=settings.fat_tau)),
    }
    name = method_row(settings.method).objective
    return built_in.get(name) or Objective(_users_losses(name))


def code_digest(method: str) -> str | None:
    """Of the FILE.py that holds a user's method, without its comments and layout."""
    location = method.rpartition(":")[0]
    if not location.lower().endswith(".py"):
        return None
    return hashlib.sha256(ast.unparse(ast.parse(Path(location).expanduser().read_bytes())).encode()).hexdigest()


def _users_losses(spec: str) -> Losses:
    function = load_callable(spec)
    expected = f"{spec} must take (model, x, x_adv, y) and return one loss per example"
    try:
        inspect.signature(function).bind(*range(4))
    except TypeError:
        raise UsageError(f"{expected}.") from None

    def losses(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        values = function(model, x, x_adv, y)
        if not isinstance(values, Tensor) or values.shape != y.shape:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise UsageError(f'{expected}, shape {tuple(y.shape)}; it gave {found}. Use reduction="none".')
        if torch.is_grad_enabled() and not values.requires_grad:
            raise UsageError(f"The losses of {spec} have no gradient: compute them from model(…), without detaching.")
        return values

    return losses
