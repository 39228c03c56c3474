"""Threats that bound a norm of the perturbation: ℓ2, ℓ∞ and ℓ1."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from bench.errors import UsageError
from bench.threats.tensors import length, nonzero, peak, per_example, unit
from bench.threats.threat import Threat, spelled_number

if TYPE_CHECKING:
    from torch import Generator, Tensor

_MOST_VALUES_OF_A_TINY_IMAGE = 16 * 16
_MNIST_VALUES = 28 * 28
_MOST_VALUES_OF_A_SMALL_IMAGE = 3 * 128 * 128
# Rounding in fp32 can leave a point that was projected onto a ball this far outside it.
_SLACK_OF_THE_RADIUS = 1e-5
_SLACK_OF_EACH_VALUE = 2**-23
# An ℓ1 projection halves the interval that holds its threshold this many times.
_HALVINGS = 16


class Ball(Threat):
    """The inputs within a distance `eps` of the clean one. A norm gives `size`, `start` and `direction`."""

    mnist_eps: ClassVar[float | None] = None
    imagenet_eps: ClassVar[float | None] = None

    @classmethod
    def usual_eps(cls, values: int) -> float:
        if values > _MOST_VALUES_OF_A_SMALL_IMAGE and cls.imagenet_eps:
            return cls.imagenet_eps
        if values == _MNIST_VALUES and cls.mnist_eps:
            return cls.mnist_eps
        return cls.cifar_eps

    @classmethod
    def usual_step(cls, eps: float) -> float:
        return cls.cifar_step * (eps / cls.cifar_eps)

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=factor * self.eps, step=factor * self.step)

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """Return each example's norm, shaped to broadcast over it."""

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return self.size(point - x).flatten()

    def _allows(self, point: Tensor, x: Tensor) -> Tensor:
        change = ((point - x).abs() - _SLACK_OF_EACH_VALUE).clamp_min(0)
        return self.size(change).flatten() <= self.eps * (1 + _SLACK_OF_THE_RADIUS)

    def largest_eps(self, x: Tensor) -> float:
        import torch

        return float(self.size(torch.ones(1, x[0].numel(), dtype=torch.float64)))

    @property
    def radius(self) -> float:
        return self.eps

    def stride(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.stride_within(self.eps, gradient, x)

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        return self.project_within(self.eps, point, x)

    def stride_within(self, radius: float | Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Return `stride` for a ball of another radius, which may differ between examples."""
        return self.direction(gradient)

    def project_within(self, radius: float | Tensor, point: Tensor, x: Tensor) -> Tensor:
        """Project onto a ball of another radius, which may differ between examples."""
        return self.clip(self._shrink(point - x, radius).add_(x))

    def _shrink(self, change: Tensor, radius: float | Tensor) -> Tensor:
        """Bring `change` into the ball, in place."""
        return change.mul_((radius / nonzero(self.size(change))).clamp_max(1))

    def single_step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Step by the whole radius and do not return to the ball, as N-FGSM does (de Jorge et al. 2022)."""
        return self.clip(point.add(self.direction(gradient), alpha=self.eps))

    def repainted(self, point: Tensor, x: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        """Push the window by a fraction of the radius, then return to the ball's surface."""
        change = point - x + 0.25 * self.eps * self.direction(window * signs)
        return self.project(x + change * (self.eps / self.size(change).clamp_min(1e-30)), x)

    def _start_along_noise(self, x: Tensor, generator: Generator | None) -> Tensor:
        """Draw a random direction, and a distance that is uniform between zero and the radius."""
        import torch

        distances = x.new_empty(len(x)).uniform_(0, self.eps, generator=generator)
        return self.direction(torch.empty_like(x).normal_(generator=generator)) * per_example(distances, x)


class L2(Ball):
    norm, symbol, spellings, peer_name = "l2", "ℓ2", ("2", "ℓ2"), "L2"
    cifar_eps, cifar_step = 128 / 255, 15 / 255
    mnist_eps, imagenet_eps = 2.0, 2.0
    square_tiles = 5

    def size(self, change: Tensor) -> Tensor:
        return length(change)

    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self._start_along_noise(x, generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return unit(gradient.nan_to_num(0.0))

    def linear_gain(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.eps * length(gradient).flatten()

    def stirred(self, x: Tensor, generator: Generator) -> Tensor:
        """Go beyond the ball: noise spreads its length over all values, where an attack spends it on a unit's few."""
        return self.scaled(4).random_corner(x, generator)


class Linf(Ball):
    norm, symbol, spellings, peer_name = "linf", "ℓ∞", ("inf", "linfinity", "ℓ∞"), "Linf"
    cifar_eps, cifar_step = 8 / 255, 2 / 255
    mnist_eps, imagenet_eps = 0.3, 4 / 255

    def check(self) -> None:
        for name, size in [("radius", self.eps), ("step", self.step)]:
            if size > 1:
                raise UsageError(
                    f"Pixels lie in [0, 1], so an {self.symbol} {name} of {size:g} is too large: "
                    f"did you mean {size:g}/255?"
                )

    def warning(self) -> str | None:
        if self.eps < 0.5:
            return None
        return (
            f"Warning: an {self.symbol} radius of {spelled_number(self.eps)} can paint any image grey. "
            f"The usual one is {spelled_number(self.cifar_eps)}."
        )

    def size(self, change: Tensor) -> Tensor:
        return peak(change)

    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        import torch

        return torch.empty_like(x).uniform_(-self.eps, self.eps, generator=generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def linear_best(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.clip(x.add(gradient.sign(), alpha=self.eps))

    def _shrink(self, change: Tensor, radius: float | Tensor) -> Tensor:
        return change.clamp_(-radius, radius)  # type: ignore[arg-type]

    def repainted(self, point: Tensor, x: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        """Move the window to a corner of the ball."""
        return self.clip(x + self.eps * signs).where(window, point)


class L1(Ball):
    """The ℓ1 ball, searched together with the inputs' range, after Croce and Hein (2021), "Mind the box"."""

    norm, symbol, spellings, peer_name = "l1", "ℓ1", ("1", "ℓ1"), "L1"
    cifar_eps, cifar_step = 12.0, 3.0
    mnist_eps, imagenet_eps = 10.0, 255.0
    square_tiles = 5
    pgd_is_weak = True
    wider_sizes = (4, 2)

    @classmethod
    def usual_eps(cls, values: int) -> float:
        # The field has no radius for the 8×8 digits, and CIFAR's would erase most of their ink.
        return 1.5 if values <= _MOST_VALUES_OF_A_TINY_IMAGE else super().usual_eps(values)

    def size(self, change: Tensor) -> Tensor:
        return change.abs().sum(tuple(range(1, change.ndim)), keepdim=True)

    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self._start_along_noise(x, generator)

    def direction(self, gradient: Tensor) -> Tensor:
        """Share the move between the largest few values. The very steepest move would soon leave the range."""
        gradient = gradient.nan_to_num(0.0)
        largest = gradient.sign() * (gradient.abs() >= 0.5 * peak(gradient))
        return largest / self.size(largest).clamp_min(1)

    def stride_within(self, radius: float | Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Follow the gradient where `x` has room, large entries first. The projection keeps as many as pay.

        A perturbation that spends ε on changes of about one has an ℓ2 length of √ε, and so has a step of size ε.
        """
        room = (gradient.sign().clamp_min_(0) - x).abs_()
        movable = gradient.nan_to_num(0.0).mul_(room.ceil_())
        movable = movable.div_(nonzero(peak(movable))).mul_(movable.abs())
        return movable.div_(nonzero(length(movable)) * (radius + 0.25) ** 0.5)

    def project_within(self, radius: float | Tensor, point: Tensor, x: Tensor) -> Tensor:
        """Return the nearest point that is both in the ball and in range. Clipping afterwards would waste the radius.

        Each value moves by its wanted change less one common threshold, but no further than it has room to.
        """
        change = point - x
        wanted = change.abs()
        out_of_range = (point - self.clip(point)).abs_()
        axes, excess = tuple(range(1, x.ndim)), self.size(wanted) - radius
        low, width = 0 * excess, peak(wanted)
        for _ in range(_HALVINGS):  # The count is fixed, so that a GPU is never waited for.
            width = width / 2
            middle = low + width
            low = middle.where(middle.clamp(out_of_range, wanted).sum(axes, keepdim=True) < excess, low)
        outer, inner = (wanted - threshold.clamp(out_of_range, wanted) for threshold in (low, low + width))
        share = (radius - self.size(inner)) / nonzero(self.size(outer - inner))
        kept = self._shrink(inner.lerp_(outer, share.clamp_(0, 1)), radius)  # This only mends rounding.
        return self.clip(kept.copysign_(change).add_(x))

    def single_step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Return to the ball after the step, since only the projection knows which values have room to move."""
        return Threat.single_step(self, point, gradient, x)

    def stirred(self, x: Tensor, generator: Generator) -> Tensor:
        """Move all values, beyond the ball, since an attack could move any one of them far."""
        return Linf(min(0.3, self.eps / 10), step=0, steps=0).random_corner(x, generator)
