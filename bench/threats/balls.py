"""Threats that bound a norm of the perturbation: ℓ2, ℓ∞ and ℓ1."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from bench.errors import UsageError
from bench.threats.limits import Limits
from bench.threats.tensors import length, nonzero, peak, per_example, unit
from bench.threats.threat import CIFAR_VALUES, Threat, UsualSizes, spelled_number

if TYPE_CHECKING:
    from torch import Generator, Tensor

# Rounding in fp32 can leave a point that was projected onto a ball this far outside it.
_SLACK_OF_THE_RADIUS = 1e-5
_SLACK_OF_EACH_VALUE = 2**-23
# An ℓ1 projection halves the interval that holds its threshold this many times.
_HALVINGS = 16


class Ball(Threat):
    """The inputs within a distance `eps` of the clean one. A norm gives `size`, `_noise` and `_steepest`.

    Under a mask, the norm is taken of each value's change divided by its share. The methods that a norm gives work
    on changes in that measure, and need not know of masks.
    """

    order: ClassVar[float]  # The p of an ℓp norm.

    @classmethod
    def usual_eps(cls, values: int, limits: Limits) -> float:
        return super().usual_eps(values, limits) * limits.width

    @classmethod
    def usual_step(cls, eps: float, limits: Limits) -> float:
        return cls.cifar_step * (eps / cls.usual_sizes.cifar)

    def _size_in_words(self) -> str:
        words = super()._size_in_words()
        return f"{words} of each column's range" if self.limits.table else words

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=factor * self.eps, step=factor * self.step)

    def as_ball(self, values: int) -> Threat:
        return self.unmasked()

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """Return each example's norm, shaped to broadcast over it."""

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return self.size_of(point - x, x)

    def size_of(self, change: Tensor, x: Tensor) -> Tensor:
        """Return for each example the radius that a change of `x` takes up."""
        return self.size(_per_share(change, self.limits.shares(x))).flatten()

    def _allows(self, point: Tensor, x: Tensor) -> Tensor:
        shares = self.limits.shares(x)
        change = _per_share(((point - x).abs() - self._slack(x)).clamp_min(0), shares)
        allowed = self.size(change).flatten() <= self.eps * (1 + _SLACK_OF_THE_RADIUS)
        return allowed if shares is None else allowed & ((point == x) | (shares > 0)).flatten(1).all(1)

    def _slack(self, x: Tensor) -> float | Tensor:
        """Return how far rounding can move each value. It grows with the largest numbers that occur."""
        if self.limits.table:
            return _SLACK_OF_EACH_VALUE * x.abs().clamp_min(1)
        return _SLACK_OF_EACH_VALUE * max(-self.limits.low, self.limits.high)

    def extent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Describe for a proof all that `contains` accepts, by each value's radius and slack in fp64.

        Each such point is x + d + e, where d / radii has a norm of at most one, x + d lies between `limits.ends(x)`,
        and e is within the slack.
        """
        ones = x.double().new_ones(x.shape)
        radii = _times_share(ones * (self.eps * (1 + _SLACK_OF_THE_RADIUS)), self.limits.shares(x))
        return radii, ones * self._slack(x.double())

    def largest_eps(self, x: Tensor) -> float:
        import torch

        widths = torch.full((1, *x.shape[1:]), self.limits.width, dtype=torch.float64)
        return float(self.size(widths)) / (self.limits.mask.least_share if self.limits.mask else 1)

    @property
    def radius(self) -> float:
        return self.eps

    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return _times_share(self._noise(x, generator), self.limits.shares(x))

    def _noise(self, x: Tensor, generator: Generator | None) -> Tensor:
        """Draw a random direction, and a distance that is uniform between zero and the radius."""
        import torch

        distances = x.new_empty(len(x)).uniform_(0, self.eps, generator=generator)
        noise = _times_share(torch.empty_like(x).normal_(generator=generator), self.limits.shares(x))
        return self._steepest(noise) * per_example(distances, x)

    def direction(self, gradient: Tensor) -> Tensor:
        return self._steepest_with(self.limits.greatest_shares(gradient), gradient)

    def direction_at(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Return `direction` around the clean input `x`, whose mask may differ from the other examples'."""
        return self._steepest_with(self.limits.shares(x), gradient)

    def _steepest_with(self, shares: Tensor | None, gradient: Tensor) -> Tensor:
        return _times_share(self._steepest(_times_share(gradient, shares)), shares)

    @abstractmethod
    def _steepest(self, gradient: Tensor) -> Tensor:
        """Return the steepest move of size one. An undefined gradient moves nothing."""

    def with_room(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Return the gradient without the entries that push a value of `x` out of the range."""
        return gradient * (x < self.limits.high).where(gradient > 0, x > self.limits.low)

    def stride(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.stride_within(self.eps, gradient, x)

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        return self.project_within(self.eps, point, x)

    def stride_within(self, radius: float | Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Return `stride` for a ball of another radius, which may differ between examples."""
        return self.direction_at(gradient, x)

    def project_within(self, radius: float | Tensor, point: Tensor, x: Tensor) -> Tensor:
        """Project onto a ball of another radius, which may differ between examples."""
        shares = self.limits.shares(x)
        change = _times_share(self._shrink(_per_share(point - x, shares), radius), shares)
        return self.limits.confine(change.add_(x), x)

    def _shrink(self, change: Tensor, radius: float | Tensor) -> Tensor:
        """Bring `change` into the ball, in place."""
        return change.mul_((radius / nonzero(self.size(change))).clamp_max(1))

    def single_step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Step by the whole radius and do not return to the ball, as N-FGSM does (de Jorge et al. 2022)."""
        return self.limits.confine(point.add(self.direction_at(gradient, x), alpha=self.eps), x)

    def random_corner(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self.project(x + self.eps * self.direction_at(self.start(x, generator), x), x)

    def repainted(self, point: Tensor, x: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        """Push the window by a fraction of the radius, then return to the ball's surface."""
        change = point - x + 0.25 * self.eps * self.direction_at(window * signs, x)
        size = self.size(_per_share(change, self.limits.shares(x)))
        return self.project(x + change * (self.eps / size.clamp_min(1e-30)), x)


def _times_share(values: Tensor, shares: Tensor | None) -> Tensor:
    return values if shares is None else values * shares


def _per_share(change: Tensor, shares: Tensor | None) -> Tensor:
    """Divide each change by its value's share. The change of a fixed value is dropped."""
    return change if shares is None else change / shares.where(shares > 0, math.inf)


class L2(Ball):
    norm, symbol, spellings, name_among_peers, order = "l2", "ℓ2", ("2", "ℓ2"), "L2", 2
    usual_sizes, cifar_step = UsualSizes(cifar=128 / 255, mnist=2.0, imagenet=2.0, table=0.1), 15 / 255
    square_tiles = 5

    def size(self, change: Tensor) -> Tensor:
        return length(change)

    def _steepest(self, gradient: Tensor) -> Tensor:
        return unit(gradient.nan_to_num(0.0))

    def linear_gain(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.eps * length(_times_share(gradient, self.limits.shares(x))).flatten()

    def stirred(self, x: Tensor, generator: Generator) -> Tensor:
        """Go beyond the ball: noise spreads its length over all values, where an attack spends it on a unit's few."""
        return self.scaled(4).random_corner(x, generator)


class Linf(Ball):
    norm, symbol, spellings, name_among_peers, order = "linf", "ℓ∞", ("inf", "linfinity", "ℓ∞"), "Linf", math.inf
    usual_sizes, cifar_step = UsualSizes(cifar=8 / 255, mnist=0.3, imagenet=4 / 255, table=0.05), 2 / 255

    def check(self) -> None:
        limits = self.limits
        for name, size in [("radius", self.eps), ("step", self.step)]:
            if size <= limits.width * (1 + _SLACK_OF_EACH_VALUE):
                continue
            too_large = f"so an {self.symbol} {name} of {size:g} is too large"
            if limits.table:
                raise UsageError(f"A radius is a share of each column's range, {too_large}: 0.05 means 5%.")
            if not limits.is_unit_range:
                raise UsageError(f"The inputs lie in {limits.range_label}, {too_large}.")
            raise UsageError(f"Pixels lie in [0, 1], {too_large}: did you mean {size:g}/255?")

    def warning(self) -> str | None:
        if self.eps < 0.5 * self.limits.width or self.limits.mask:
            return None
        effect = "can paint any image grey" if self.limits == Limits() else "can move any input to the range's middle"
        return (
            f"Warning: an {self.symbol} radius of {spelled_number(self.eps)} {effect}. "
            f"The usual one is {spelled_number(self.usual_eps(CIFAR_VALUES, self.limits))}."
        )

    def size(self, change: Tensor) -> Tensor:
        return peak(change)

    def _noise(self, x: Tensor, generator: Generator | None) -> Tensor:
        import torch

        return torch.empty_like(x).uniform_(-self.eps, self.eps, generator=generator)

    def _steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def linear_best(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.limits.confine(x.add(self.direction_at(gradient, x), alpha=self.eps), x)

    def _shrink(self, change: Tensor, radius: float | Tensor) -> Tensor:
        return change.clamp_(-radius, radius)  # type: ignore[arg-type]

    def repainted(self, point: Tensor, x: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        """Move the window to a corner of the ball."""
        corner = x + self.eps * _times_share(signs, self.limits.shares(x))
        return self.limits.confine(corner, x).where(window, point)


class L1(Ball):
    """The ℓ1 ball, searched together with the inputs' range, after Croce and Hein (2021), "Mind the box"."""

    norm, symbol, spellings, name_among_peers, order = "l1", "ℓ1", ("1", "ℓ1"), "L1", 1
    # The field has no radius for the 8×8 digits, and CIFAR's would erase most of their ink.
    usual_sizes, cifar_step = UsualSizes(cifar=12.0, mnist=10.0, imagenet=255.0, tiny=1.5, table=0.2), 3.0
    square_tiles = 5
    pgd_is_weak = True
    wider_sizes = (4, 2)

    def size(self, change: Tensor) -> Tensor:
        return change.abs().sum(tuple(range(1, change.ndim)), keepdim=True)

    def _steepest(self, gradient: Tensor) -> Tensor:
        """Share the move between the largest few values. The very steepest move would soon leave the range."""
        gradient = gradient.nan_to_num(0.0)
        largest = gradient.sign() * (gradient.abs() >= 0.5 * peak(gradient))
        return largest / self.size(largest).clamp_min(1)

    def stride_within(self, radius: float | Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Follow the gradient where `x` has room, large entries first. The projection keeps as many as pay.

        A perturbation that spends ε on changes of about one has an ℓ2 length of √ε, and so has a step of size ε.
        """
        limits, shares = self.limits, self.limits.shares(x)
        # This is 1 where a value can move the way that its gradient points, and else 0. It is quicker than comparing.
        signs = gradient.sign()
        has_room = signs.clamp_min(0).mul_(limits.width).add_(limits.low).sub_(x).mul_(signs).sign_().clamp_min_(0)
        movable = _times_share(gradient.mul(has_room).nan_to_num_(0.0), shares)
        movable = movable.div_(nonzero(peak(movable))).mul_(movable.abs())
        return _times_share(movable.div_(nonzero(length(movable)) * (radius / limits.width + 0.25) ** 0.5), shares)

    def project_within(self, radius: float | Tensor, point: Tensor, x: Tensor) -> Tensor:
        """Return the nearest point that is both in the ball and in range. Clipping afterwards would waste the radius.

        Each value moves by its wanted change less one common threshold, but no further than it has room to.
        """
        shares = self.limits.shares(x)
        change = _per_share(point - x, shares)
        wanted = change.abs()
        out_of_range = _per_share(point - self.limits.confine(point, x), shares).abs_()
        axes, excess = tuple(range(1, x.ndim)), self.size(wanted) - radius
        low, width = 0 * excess, peak(wanted)
        for _ in range(_HALVINGS):  # The count is fixed, so that a GPU is never waited for.
            width = width / 2
            middle = low + width
            low = middle.where(middle.clamp(out_of_range, wanted).sum(axes, keepdim=True) < excess, low)
        outer, inner = (wanted - threshold.clamp(out_of_range, wanted) for threshold in (low, low + width))
        share = (radius - self.size(inner)) / nonzero(self.size(outer - inner))
        kept = self._shrink(inner.lerp_(outer, share.clamp_(0, 1)), radius)  # This only mends rounding.
        return self.limits.confine(_times_share(kept.copysign_(change), shares).add_(x), x)

    def single_step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """Return to the ball after the step, since only the projection knows which values have room to move."""
        return Threat.single_step(self, point, gradient, x)

    def stirred(self, x: Tensor, generator: Generator) -> Tensor:
        """Move all values, beyond the ball, since an attack could move any one of them far."""
        radius = min(0.3 * self.limits.width, self.eps / 10)
        return Linf(radius, step=0, steps=0, limits=self.limits).random_corner(x, generator)
