"""A run's loss. The built-in ones have the form that a user's takes: one value per example.

`y` holds class numbers, or one row of probabilities per example. Then a loss is its mean over that row's classes.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.errors import UsageError
from bench.methods import method_named
from bench.plugins.calling import LOSS, Bound, Context, shown
from bench.plugins.naming import plugin_from
from bench.training.settings import TrainSettings


def adversarial_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, *, label_smoothing: float = 0) -> Tensor:
    return F.cross_entropy(model(x_adv), y, reduction="none", label_smoothing=label_smoothing)


def trades_loss(
    model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, *, kl_weight: float, label_smoothing: float = 0
) -> Tensor:
    clean, adversarial = model(x).log_softmax(1), model(x_adv).log_softmax(1)
    return _cross_entropy(clean, y, label_smoothing) + kl_weight * _divergence(clean, adversarial)


def mart_loss(
    model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, *, kl_weight: float, label_smoothing: float = 0
) -> Tensor:
    clean, adversarial = model(x).log_softmax(1), model(x_adv).log_softmax(1)
    top = adversarial.exp().topk(2)
    is_top = torch.arange(adversarial.shape[1], device=y.device) == top.indices[:, :1]
    rivals = torch.where(is_top, top.values[:, 1:], top.values[:, :1])  # Each class has a rival if it is the label.
    boosted = _cross_entropy(adversarial, y, label_smoothing) - _at_label(torch.log(1.0001 - rivals), y)
    doubt: Tensor = 1 - _at_label(clean.exp(), y)
    return boosted + kl_weight * _divergence(clean, adversarial) * doubt


def _at_label(values: Tensor, y: Tensor) -> Tensor:
    return values.gather(1, y[:, None])[:, 0] if y.ndim == 1 else (values * y).sum(1)


def _cross_entropy(log_p: Tensor, y: Tensor, smoothing: float) -> Tensor:
    hard = -_at_label(log_p, y)
    return hard.lerp(-log_p.mean(1), smoothing) if smoothing else hard


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) from logarithms on both sides: from probabilities, its gradient is NaN where p underflows."""
    return (log_p.exp() * (log_p - log_q)).sum(1)


class Objective:
    """The user's loss `plugin`, or else the method's function in this file."""

    def __init__(self, settings: TrainSettings, plugin: Bound | None = None) -> None:
        self.plugin = plugin or _built_in_loss(settings)

    def losses(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, context: Callable[[], Context]) -> Tensor:
        # The inputs are cloned, since a model may normalise its input in place.
        values = self.plugin(model, x.clone(), x_adv.clone(), y, context=context)
        if not isinstance(values, Tensor) or values.shape != y.shape[:1]:
            raise UsageError(
                f"{self.plugin.where} must return one loss per example, shape {(len(y),)}; "
                f'it gave {shown(values)}. Use reduction="none".'
            )
        if torch.is_grad_enabled() and not values.requires_grad:
            raise UsageError(
                f"The losses of {self.plugin.where} have no gradient: compute them from model(…), without detaching."
            )
        return values


def _built_in_loss(settings: TrainSettings) -> Bound:
    """Bind a built-in loss as a plug-in is bound. Each keyword takes the setting of the same name."""
    plugin = plugin_from(globals()[method_named(settings.method).loss])
    values = {name: getattr(settings, name) for name in Bound(plugin, LOSS).keywords}
    return Bound(plugin.given({name: value for name, value in values.items() if value is not None}), LOSS).checked()
