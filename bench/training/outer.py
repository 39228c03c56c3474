"""From per-example losses to the optimiser's gradient: MSGD, ENGM (Dabouei et al. 2022), a plug-in, and AWP."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bench.errors import UsageError
from bench.hardware.cluster import Cluster
from bench.plugins.calling import Bound, Context
from bench.training.example_norms import NormMeter

Losses = Callable[[], Tensor]
_UPDATES_BETWEEN_FITS = 50


@dataclass(frozen=True)
class Weighted:
    losses: Tensor
    weights: Tensor
    norms: Tensor  # NaN where they were not measured


def _unweighted(losses: Tensor) -> Weighted:
    return Weighted(losses, torch.ones_like(losses), torch.full_like(losses, torch.nan))


def clipping_weights(norms: Tensor, alpha: float) -> Tensor:
    return (alpha / norms).clamp_max(1)


class Outer(ABC):
    """The way from per-example losses to the gradients that the optimiser gets."""

    @abstractmethod
    def backward(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool, batch_size: int) -> Weighted:
        """Leave in `.grad` the gradients of the whole batch, of which `inputs` are this process's shard."""

    def refits(self, step_in_epoch: int) -> bool:
        """Say whether this update measures the gradient norms that others only predict."""
        return False

    def state(self) -> tuple[Tensor, ...]:
        """Return the tensors that it changes from one update to the next."""
        return ()

    def end_epoch(self) -> dict[str, float]:
        """Return further entries for the history of the epoch just ended, and start counting again."""
        return {}


@dataclass
class Msgd(Outer):
    model: nn.Module
    alpha: float | None  # when given, the norms are measured although nothing is clipped
    cluster: Cluster
    patch_dtype: torch.dtype | None = None
    without_rule: Collection[Tensor] = ()

    def __post_init__(self) -> None:
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._averaged = self.cluster.averaging(self.model)

    def backward(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool, batch_size: int) -> Weighted:
        weighted: list[Weighted] = []

        def mean_weighted_loss() -> Tensor:
            weighted.append(self.weigh(losses, inputs, refit))
            return (weighted[0].weights * weighted[0].losses).sum() * (self.cluster.size / batch_size)

        self._averaged(mean_weighted_loss).backward(inputs=self._parameters)
        return weighted[0]

    def weigh(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool) -> Weighted:
        if not self.alpha:
            return _unweighted(losses())
        values, norms = self._measured(losses, len(inputs[0]))
        return Weighted(values, torch.ones_like(values), norms)

    def _measured(self, losses: Losses, examples: int) -> tuple[Tensor, Tensor]:
        with NormMeter(self.model, examples, self.patch_dtype, self.without_rule) as meter:
            values = losses()
        return values, meter.norms(values)


class Engm(Msgd):
    alpha: float

    def weigh(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool) -> Weighted:
        values, norms = self._measured(losses, len(inputs[0]))
        return Weighted(values, clipping_weights(norms, self.alpha), norms)


@dataclass
class FastEngm(Msgd):
    """Predicts ‖∇θ Lᵢ‖ from ‖∇x Lᵢ‖ with a straight line, refitted to measured norms now and then."""

    alpha: float

    def __post_init__(self) -> None:
        super().__post_init__()
        like = next(self.model.parameters())
        self._line = like.new_zeros(2)  # slope, intercept
        self._correlations = like.new_zeros(2)  # their sum and count

    def refits(self, step_in_epoch: int) -> bool:
        # Updates are counted within the epoch, so that the line is no part of the resume state.
        return step_in_epoch % _UPDATES_BETWEEN_FITS == 0

    def state(self) -> tuple[Tensor, ...]:
        return self._line, self._correlations

    def end_epoch(self) -> dict[str, float]:
        total, count = self._correlations.tolist()
        self._correlations.zero_()
        return {"fit_correlation": total / count}

    def weigh(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool) -> Weighted:
        for x in inputs:
            x.requires_grad_()
        values, norms = self._measured(losses, len(inputs[0])) if refit else (losses(), None)
        gradients = torch.autograd.grad(values.sum(), inputs, retain_graph=True, materialize_grads=True)
        input_norms = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1).norm(dim=1)
        if norms is None:
            slope, intercept = self._line
            norms = (slope * input_norms + intercept).clamp_min(0)
        else:
            self._fit(input_norms, norms)
        return Weighted(values, clipping_weights(norms, self.alpha), norms)

    def _fit(self, x: Tensor, y: Tensor) -> None:
        """Fit the line by least squares, over the examples of all processes."""
        count, sum_x, sum_y = self.cluster.sum(torch.stack([torch.ones_like(x), x, y]).sum(1))
        x, y = x - sum_x / count, y - sum_y / count
        xx, xy, yy = self.cluster.sum(torch.stack([x * x, x * y, y * y]).sum(1))
        slope = (xy / xx).nan_to_num(0, 0, 0)
        self._line.copy_(torch.stack([slope, (sum_y - slope * sum_x) / count]))
        correlation = (xy / (xx * yy).sqrt()).nan_to_num(0, 0, 0)
        self._correlations += torch.stack([correlation, torch.ones_like(correlation)])


OUTERS: dict[str, type[Msgd]] = {"msgd": Msgd, "engm": Engm, "engm-fast": FastEngm}


@dataclass
class OwnOuter(Outer):
    model: nn.Module
    cluster: Cluster
    plugin: Bound
    context: Callable[[], Context]

    def backward(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool, batch_size: int) -> Weighted:
        """Only the plug-in's first pass counts for the history and for BatchNorm's running statistics."""
        first: list[Tensor] = []
        with ExitStack() as after_the_first_pass:

            def watched_losses() -> Tensor:
                values = losses()
                if not first:
                    first.append(values.detach().clone())
                    after_the_first_pass.enter_context(keeping_buffers(self.model))
                return values

            returned = self.plugin(self.model, watched_losses, context=self.context)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not first or all(parameter.grad is None for parameter in parameters):
            hint = " It returned a value instead." if returned is not None else ""
            raise UsageError(f"{self.plugin.where} must leave gradients, as losses().mean().backward() does.{hint}")
        (values,) = first
        for parameter in parameters:
            if parameter.grad is not None or self.cluster.size > 1:
                self._average_gradient(parameter, len(values) / batch_size)
        return _unweighted(values)

    @torch.no_grad()
    def _average_gradient(self, parameter: Tensor, share: float) -> None:
        """Average over the processes, into the parameter's memory layout, which fused optimisers insist on."""
        part = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad * share
        parameter.grad = torch.empty_like(parameter).copy_(self.cluster.sum(part))


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what further passes over the same batch do to BatchNorm's running statistics."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    with torch.no_grad():
        for buffer, before in saved:
            buffer.copy_(before)


@contextmanager
def perturbed_weights(
    model: nn.Module, losses: Callable[[], Tensor], gamma: float, cluster: Cluster
) -> Iterator[Tensor | None]:
    """Move each weight tensor uphill by `gamma` of its length, for the duration (AWP; Wu, Xia and Wang 2020).

    Yield how far that raises the summed loss, to first order.
    """
    weights: list[Tensor] = [w for w in model.parameters() if w.ndim > 1 and w.requires_grad] if gamma else []
    if not weights:
        yield None
        return
    with keeping_buffers(model):
        gradients = [cluster.sum(g) for g in torch.autograd.grad(losses().sum(), weights, materialize_grads=True)]
    with torch.no_grad():
        lengths, slopes = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(gradients))
        # This is not done in place, since two weights may have been handed the same gradient tensor.
        shifts = torch._foreach_mul(gradients, torch.where(slopes == 0, 0, gamma * lengths / slopes).unbind())
        torch._foreach_add_(weights, shifts)
    try:
        yield gamma * (lengths * slopes).sum() / cluster.size
    finally:
        with torch.no_grad():
            # The shifts are subtracted, because restoring a saved copy would undo the optimiser's step.
            torch._foreach_sub_(weights, shifts)
