"""Friendly Training (Marullo et al. 2021 and 2022): making inputs easier early in a run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench import methods
from bench.attacks.attack_model import AttackModel, Tensors
from bench.attacks.output_gradients import is_class
from bench.hardware.cluster import Cluster
from bench.models.simplifiers import Simplifier
from bench.threats import Threat, make_threat
from bench.training.inner import likeliest
from bench.training.settings import TrainSettings

Batches = Iterable[tuple[Tensor, Tensor]]
Part = nn.Module | torch.optim.Optimizer


@dataclass
class Curriculum:
    """The base class leaves inputs as they are. `update` counts the updates made so far. The model is in eval mode."""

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

    def passes(self, update: int) -> int:
        """Return the classifier's passes that `simplify` takes for each example."""
        return 0

    def after_epoch(self, batches: Callable[[], Batches], update: int) -> None:
        pass

    def parts(self) -> dict[str, Part]:
        """Return what belongs in the resume state."""
        return {}

    def _scale(self, update: int) -> float:
        """Return how strongly to simplify. It falls along a parabola from one to zero."""
        last = self.settings.value_of(methods.FT_RATIO) * self.settings.epochs * self.updates_per_epoch
        has_ended = update >= last * (1 - 1e-12)  # In floating point, 0.55 × 100 is just above 55.
        return 0 if has_ended else (1 - update / last) ** 2

    def _bounded(self, x: Tensor) -> Tensor:
        """The papers leave the change unbounded, but an attack needs inputs within their range."""
        return self.settings.threats()[0].clip(x) if self.settings.eps else x


class Friendly(Curriculum):
    """Descends the loss on the input, for fewer steps as the run goes on."""

    def steps(self, update: int) -> int:
        first_steps: int = self.settings.value_of(methods.FT_STEPS)
        return math.floor(first_steps * self._scale(update) + 1e-9)

    def simplifies(self, update: int) -> bool:
        return self.steps(update) > 0

    def simplify(self, x: Tensor, y: Tensor, update: int, batch_size: int) -> Tensor:
        settings, threat = self.settings, None
        confidence, papers_rate = settings.value_of(methods.FT_CONFIDENCE), settings.value_of(methods.FT_RATE)
        if papers_rate is None:
            values, limits = self.example.numel(), settings.threats()[0].limits
            threat = make_threat(settings.norm, settings.eps or None, values=values, limits=limits).as_ball(values)
            rate = threat.radius / max(1, settings.value_of(methods.FT_STEPS))
        else:
            rate = papers_rate / batch_size

        def descend(x: Tensor, y: Tensor) -> Tensors:
            for _ in range(self.steps(update)):
                (x,) = self.attack_model.repeated(_ease, x, y, threat, rate, confidence)
            return (x,)

        return self._bounded(self.attack_model.in_batches(descend, x, y)[0])

    def passes(self, update: int) -> int:
        return 2 * self.steps(update)


def _ease(
    attack_model: AttackModel, x: Tensor, y: Tensor, threat: Threat | None, rate: float, confidence: float
) -> Tensors:
    """Take a step of size `rate` in the threat's measure. Without a threat, step as the papers do, by the gradient."""

    def unless_confident(logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        top, prediction = probabilities.max(1)
        still_hard = (prediction != likeliest(y)) | (top <= confidence)
        goal = is_class(logits, y).to(logits.dtype) if y.ndim == 1 else y
        return (probabilities - goal) * still_hard[:, None]

    gradient = attack_model.gradient(x, unless_confident)[1]
    return (x - rate * (threat.direction(gradient) if threat else gradient),)


@dataclass
class NeuralFriendly(Curriculum):
    """A second network rewrites the inputs. It and the classifier take turns to learn, an epoch each."""

    def __post_init__(self) -> None:
        value_of = self.settings.value_of
        labels = self.classes if value_of(methods.NFT_LABELS) else 0
        filters, blocks = value_of(methods.NFT_FILTERS), value_of(methods.NFT_BLOCKS)
        self.simplifier = Simplifier(tuple(self.example.shape), labels, filters, blocks).to(self.example.device)
        rate, decay = value_of(methods.NFT_RATE), value_of(methods.NFT_WEIGHT_DECAY) or 0
        self.optimizer = torch.optim.Adam(self.simplifier.parameters(), rate, weight_decay=decay)
        self._averaged = self.cluster.averaging(self.simplifier)

    def parts(self) -> dict[str, Part]:
        return {"simplifier": self.simplifier, "simplifier_optimizer": self.optimizer}

    def simplifies(self, update: int) -> bool:
        first_of_the_epoch = update - update % self.updates_per_epoch
        return self._scale(first_of_the_epoch) > 0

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
        restraint: float = self.settings.value_of(methods.NFT_ETA) * (1 - self._scale(update))
        return F.cross_entropy(self.model(self._bounded(simple).clone()), y) + restraint * F.mse_loss(simple, x)


CURRICULA: dict[str | None, type[Curriculum]] = {None: Curriculum, "ft": Friendly, "nft": NeuralFriendly}
