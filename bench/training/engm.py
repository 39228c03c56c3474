"""ENGM (Dabouei et al. 2022) for a training loop that is not ours."""

import warnings
from collections.abc import Callable
from numbers import Real
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn

from bench.attacks.modes import no_reentrant_checkpoints
from bench.errors import UsageError
from bench.plugins.calling import shown
from bench.training.example_norms import NormMeter
from bench.training.outer import clipping_weights

# Finding the layers that mix examples takes a backward pass, so it is done once for a model, a loss and a batch size.
_mixing: WeakKeyDictionary[nn.Module, dict[tuple[object, int], set[Tensor]]] = WeakKeyDictionary()


def engm(model: nn.Module, losses: Callable[[], Tensor], *, alpha: float = 5) -> Tensor:
    """Return the mean loss, with a gradient to which no example contributes one longer than `alpha`.

    `losses()` calls `model` and returns one loss per example. It is called once. Call `.backward()` on the result,
    or give it to a `GradScaler`. The model may be wrapped in `DistributedDataParallel`.
    """
    _check_arguments(model, losses, alpha)
    meter = NormMeter(model, None, _dtype_of_patches(model))
    with no_reentrant_checkpoints(), torch.compiler.set_stance("force_eager"), meter:
        values = losses()
    _check_losses(values)

    with torch.autocast(values.device.type, enabled=False):
        known, case = _mixing.setdefault(model, {}), (getattr(losses, "__code__", type(losses)), len(values))
        if case not in known or len(values) != meter.examples:
            known[case] = meter.mixing_examples(values)
        meter.slow |= known[case]
        weights = clipping_weights(meter.norms(values), alpha)
    if meter.slow:
        name = next(name for name, parameter in model.named_parameters() if parameter in meter.slow)
        warnings.warn(
            f"There is no quick rule for the per-example gradients of {name} ({len(meter.slow)} such parameters), so "
            "bench.engm takes one more backward pass per example. A rule needs row i of a layer's input to belong to "
            "loss i alone: call the model once for each version of the batch, and do not concatenate them.",
            stacklevel=2,
        )
    # The value is the plain mean, so that a logged loss can be compared with that of a run without ENGM.
    return values.detach().mean() + (weights * (values - values.detach())).mean()


def _dtype_of_patches(model: nn.Module) -> torch.dtype:
    """Products follow an autocast to bf16. In fp16 they could overflow."""
    weight = next(model.parameters())
    kind = weight.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16:
        return torch.bfloat16
    return torch.promote_types(weight.dtype, torch.float32)


def _check_arguments(model: nn.Module, losses: object, alpha: object) -> None:
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("bench.engm needs an nn.Module with parameters that require gradients.")
    if not callable(losses):
        raise UsageError(
            "bench.engm has to watch the forward pass, so it takes a function that computes the losses, such as "
            'lambda: F.cross_entropy(model(x), y, reduction="none").'
        )
    if not isinstance(alpha, Real) or not float(alpha) > 0:
        raise UsageError(f"alpha must be a number above 0, not {alpha!r}.")
    for layer in model.modules():
        if isinstance(layer, nn.DataParallel) and len(layer.device_ids) > 1:
            raise UsageError("bench.engm cannot watch the threads of DataParallel. Use DistributedDataParallel.")
        if isinstance(layer, nn.SyncBatchNorm) and layer.training and distributed.is_initialized():
            raise UsageError("SyncBatchNorm mixes the examples of all processes. With bench.engm, use plain BatchNorm.")


def _check_losses(values: object) -> None:
    if not isinstance(values, Tensor) or values.ndim != 1 or not len(values):
        raise UsageError(f'losses() must return one loss per example; it gave {shown(values)}. Use reduction="none".')
    if not values.requires_grad:
        raise UsageError("The losses have no gradient. Compute them from model(…), without detach() or no_grad().")
