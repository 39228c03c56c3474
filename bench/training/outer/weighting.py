"""MSGD, ENGM (Dabouei et al. 2022) and its cheaper estimate: each gives every example's loss a weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bench.hardware.cluster import Cluster
from bench.training.outer.norms import NormMeter

Losses = Callable[[], Tensor]


@dataclass(frozen=True)
class Weighted:
    losses: Tensor
    weights: Tensor
    norms: Tensor  # NaN where they were not measured


def clipping_weights(norms: Tensor, alpha: float) -> Tensor:
    return (alpha / norms).clamp_max(1)


class Outer(ABC):
    """The way from per-example losses to the gradients that the optimiser gets."""

    @abstractmethod
    def backward(self, losses: Losses, inputs: tuple[Tensor, ...], refit: bool, batch_size: int) -> Weighted:
        """Leave in `.grad` the gradients of the whole batch, of which `inputs` are this process's shard."""

    def refits(self, step_in_epoch: int) -> bool:
        return False

    def state(self) -> tuple[Tensor, ...]:
        """The tensors that it changes from one update to the next."""
        return ()

    def summary(self) -> dict[str, float]:
        """Further entries for the history of the epoch just ended."""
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
        values, norms = self._measured(losses, len(inputs[0])) if self.alpha else (losses(), None)
        weights = torch.ones_like(values)
        return Weighted(values, weights, weights * torch.nan if norms is None else norms)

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
        # Counted within the epoch, so the line is no part of the resume state.
        return step_in_epoch % 50 == 0

    def state(self) -> tuple[Tensor, ...]:
        return self._line, self._correlations

    def summary(self) -> dict[str, float]:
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
            norms = (self._line[0] * input_norms + self._line[1]).clamp_min(0)
        else:
            self._fit(input_norms, norms)
        return Weighted(values, clipping_weights(norms, self.alpha), norms)

    def _fit(self, x: Tensor, y: Tensor) -> None:
        count, sum_x, sum_y = self.cluster.sum(torch.stack([torch.ones_like(x), x, y]).sum(1))
        x, y = x - sum_x / count, y - sum_y / count
        xx, xy, yy = self.cluster.sum(torch.stack([x * x, x * y, y * y]).sum(1))
        slope = (xy / xx).nan_to_num(0, 0, 0)
        self._line.copy_(torch.stack([slope, (sum_y - slope * sum_x) / count]))
        self._correlations += torch.stack([(xy / (xx * yy).sqrt()).nan_to_num(0, 0, 0), torch.ones_like(xy)])


OUTERS: dict[str, type[Msgd]] = {"msgd": Msgd, "engm": Engm, "engm-fast": FastEngm}
