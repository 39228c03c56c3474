"""Friendly Training (Marullo et al. 2021 and 2022): making inputs easier early in a run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.output_gradients import is_class
from bench.hardware.cluster import Cluster
from bench.models.simplifiers import Simplifier
from bench.norms import NORMS
from bench.training.inner import likeliest
from bench.training.settings import TrainSettings

Batches = Iterable[tuple[Tensor, Tensor]]
Part = nn.Module | torch.optim.Optimizer


@dataclass
class Curriculum:
    """Leaves inputs as they are. `update` counts the weight updates made so far; the model is in eval mode."""

    settings: TrainSettings
    model: nn.Module
    attack_model: AttackModel
    example: Tensor
    classes: int
    updates_per_epoch: int
    cluster: Cluster

    def simplifies(self, update: int) -> bool:
        return False

    def simplify(self, x: Tensor, y: Tensor, update: int, batch_size: int) -> Tensor:
        return x

    def after_epoch(self, batches: Callable[[], Batches], update: int) -> None:
        pass

    def parts(self) -> dict[str, Part]:
        """What belongs in the resume state."""
        return {}

    def _scale(self, update: int) -> float:
        last = self.settings.ft_ratio * self.settings.epochs * self.updates_per_epoch
        return (1 - update / last) ** 2 if update < last * (1 - 1e-12) else 0  # 0.55 × 100 is just above 55

    def _bounded(self, x: Tensor) -> Tensor:
        """The papers leave the change unbounded; an attack needs pixels."""
        return x.clamp(0, 1) if self.settings.eps else x


class Friendly(Curriculum):
    """Gradient descent on the input, for fewer steps as the run goes on."""

    def steps(self, update: int) -> int:
        return math.floor(self.settings.ft_steps * self._scale(update) + 1e-9)

    def simplifies(self, update: int) -> bool:
        return self.steps(update) > 0

    def simplify(self, x: Tensor, y: Tensor, update: int, batch_size: int) -> Tensor:
        settings = self.settings
        if settings.ft_rate is None:
            radius = settings.eps or NORMS[settings.norm].usual_radius(self.example.numel())
            norm, rate = settings.norm, radius / max(1, settings.ft_steps)
        else:
            norm, rate = None, settings.ft_rate / batch_size

        def descend(x: Tensor, y: Tensor) -> Tensors:
            for _ in range(self.steps(update)):
                (x,) = self.attack_model.repeated(_ease, x, y, norm, rate, settings.ft_confidence)
            return (x,)

        return self._bounded(self.attack_model.in_batches(descend, x, y)[0])


def _ease(attack_model: AttackModel, x: Tensor, y: Tensor, norm: str | None, rate: float, confidence: float) -> Tensors:
    """A step of size `rate` in `norm`. Without one it is the papers' step: `rate` times the raw gradient."""

    def unless_confident(logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        top, prediction = probabilities.max(1)
        still_hard = (prediction != likeliest(y)) | (top <= confidence)
        goal = is_class(logits, y).to(logits.dtype) if y.ndim == 1 else y
        return (probabilities - goal) * still_hard[:, None]

    gradient = attack_model.gradient(x, unless_confident)[1]
    return (x - rate * (NORMS[norm].direction(gradient) if norm else gradient),)


@dataclass
class NeuralFriendly(Curriculum):
    """A network rewrites the inputs; it and the classifier take turns, an epoch each."""

    def __post_init__(self) -> None:
        settings = self.settings
        labels = self.classes if settings.nft_labels else 0
        self.simplifier = Simplifier(tuple(self.example.shape), labels, settings.nft_filters, settings.nft_blocks)
        self.simplifier.to(self.example.device)
        self.optimizer = torch.optim.Adam(
            self.simplifier.parameters(), settings.nft_rate, weight_decay=settings.nft_weight_decay or 0
        )
        self._averaged = self.cluster.averaging(self.simplifier)

    def parts(self) -> dict[str, Part]:
        return {"simplifier": self.simplifier, "simplifier_optimizer": self.optimizer}

    def simplifies(self, update: int) -> bool:
        return self._scale(update - update % self.updates_per_epoch) > 0

    def simplify(self, x: Tensor, y: Tensor, update: int, batch_size: int) -> Tensor:
        with torch.no_grad():
            return self._bounded(self.simplifier(x, y))

    def after_epoch(self, batches: Callable[[], Batches], update: int) -> None:
        if not self.simplifies(update):
            return
        for x, y in batches():
            self.optimizer.zero_grad()
            share = len(self.cluster.shard(y)) * self.cluster.size / len(y)
            loss = self._averaged(partial(self.loss, self.cluster.shard(x), self.cluster.shard(y), update))
            (share * loss).backward(inputs=list(self.simplifier.parameters()))
            self.optimizer.step()

    def loss(self, x: Tensor, y: Tensor, update: int) -> Tensor:
        simple = self.simplifier(x, y)
        restraint = self.settings.nft_eta * (1 - self._scale(update))
        return F.cross_entropy(self.model(self._bounded(simple).clone()), y) + restraint * F.mse_loss(simple, x)


CURRICULA: dict[str | None, type[Curriculum]] = {None: Curriculum, "ft": Friendly, "nft": NeuralFriendly}
