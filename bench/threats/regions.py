"""Threats that give an attack a few pixels to repaint as it likes: any few under ℓ0, and one square for a patch."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING

from bench.errors import UsageError
from bench.threats.limits import Limits
from bench.threats.tensors import nonzero, peak, per_example
from bench.threats.threat import Threat, UsualSizes, spelled_number
from bench.wording import counted, dimensions

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from bench.attacks.aims import Aim
    from bench.attacks.attack_model import AttackModel
    from bench.attacks.hunt import Hunt

# A masked value's reach is rounded in fp32, which can overshoot by this share of the largest number.
_SLACK = 2**-22


def as_images(x: Tensor) -> Tensor:
    """View examples as channels, rows and columns. A vector is one row, and a volume's slices lie one under another."""
    return x[:, None, None] if x.ndim == 2 else x.flatten(2, -2)


class Region(Threat):
    """The inputs that differ from the clean one only in a region, which the attack chooses for each example.

    A pixel of the region may take any value in all its channels. Under a mask, each value may cross its share of the
    range. A kind of region gives `region` and `distance`.
    """

    cifar_step = 0.25
    has_search = True
    in_place_of_pgd = "{steps} gradient steps that also choose which pixels to change"

    @property
    def size(self) -> int:
        """A curve or a warm-up asks for sizes between whole numbers, which allow no more than the one below."""
        return math.floor(self.eps + 1e-9)

    @classmethod
    def usual_step(cls, eps: float, limits: Limits) -> float:
        return cls.cifar_step * limits.width

    @property
    def passes(self) -> int:
        return 2 * self.steps + 1

    def _refuse_a_fraction(self, meaning: str) -> None:
        if self.eps != self.size:
            raise UsageError(
                f"Under --norm {self.norm}, --eps is {meaning}, so it cannot be {spelled_number(self.eps)}. "
                f"The usual one for CIFAR is {self.usual_sizes.cifar:g}."
            )

    def check_inputs(self, shape: tuple[int, ...], laid_out: bool = False) -> None:
        if laid_out:
            raise UsageError(f"Training under --norm {self.norm} needs the channels first. Leave --layout out.")

    @abstractmethod
    def region(self, worth: Tensor) -> Tensor:
        """Mark the allowed region whose pixels are worth most in all. `worth` is an image with one channel."""

    def repaint(self, x: Tensor, content: Tensor, worth: Tensor) -> Tensor:
        """Put `content` into the region where its values are worth most. All three have the same shape."""
        region = self.region(as_images(worth).sum(1, keepdim=True))
        return as_images(content).where(region, as_images(x)).reshape(x.shape)

    def _allows(self, point: Tensor, x: Tensor) -> Tensor:
        low, high = self.limits.reach(x)
        slack = (high > low) * _SLACK * high.maximum(-low).clamp_min(self.limits.width)
        in_reach = ((low - slack <= point) & (point <= high + slack)).flatten(1).all(1)
        return in_reach & (self.distance(point, x) <= self.size)

    @property
    def radius(self) -> float:
        return self.limits.width

    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        low, high = self.limits.reach(x)
        shares, luck = x.new_empty(2, *x.shape).uniform_(generator=generator)
        return self.repaint(x, low.lerp(high, shares), luck * (high > low)) - x

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0).sign()

    def stride(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Move the steepest values furthest, so that `project` can tell which pixels to keep."""
        gradient = gradient.nan_to_num(0.0)
        return 4 * gradient / nonzero(peak(gradient))

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        content = point.clamp(*self.limits.reach(x))
        return self.repaint(x, content, (point - x).square() - (point - content).square())

    def linear_best(self, gradient: Tensor, x: Tensor) -> Tensor:
        low, high = self.limits.reach(x)
        content = high.where(gradient > 0, low)
        return self.repaint(x, content, (content - x) * gradient.nan_to_num(0.0))


def _changed_pixels(point: Tensor, x: Tensor) -> Tensor:
    return as_images(point != x).any(1)


class L0(Region):
    """`eps` is the number of pixels. In a table or a vector, each value counts as one."""

    norm, symbol, spellings = "l0", "ℓ0", ("0", "ℓ0")
    # CIFAR's is that of Sparse-PGD (Zhong et al. 2024).
    usual_sizes = UsualSizes(cifar=20.0, mnist=12.0, imagenet=50.0, tiny=2.0, table=1.0)

    def _size_in_words(self) -> str:
        return f"ε = {self._counted(self.size)}"

    def _counted(self, count: int) -> str:
        return counted(count, "column" if self.limits.table else "pixel")

    def described(self, point: Tensor, x: Tensor) -> list[str]:
        return [self._counted(int(count)) for count in self.distance(point, x).tolist()]

    def check(self) -> None:
        self._refuse_a_fraction("the number of pixels that may change")

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return _changed_pixels(point, x).sum((1, 2)).to(x.dtype)

    def largest_eps(self, x: Tensor) -> float:
        return as_images(x)[0, 0].numel()

    def region(self, worth: Tensor) -> Tensor:
        flat = worth.flatten(1)
        best = flat.topk(min(self.size, flat.shape[1]), sorted=False).indices
        return flat.new_zeros(flat.shape).scatter_(1, best, 1).view(worth.shape) > 0

    def search(self, attack_model: AttackModel, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
        from bench.attacks import sparse

        return sparse.search(attack_model, self, x, start, aim)

    def hunt(self, hunt: Hunt) -> None:
        from bench.attacks import sparse

        sparse.find_breaks(hunt, self)


class Patch(Region):
    """`eps` is the square's side. In a vector or a single row, the patch is that many values on end."""

    norm, symbol = "patch", "patch"
    usual_sizes = UsualSizes(cifar=5.0, imagenet=32.0, tiny=2.0)

    def _size_in_words(self) -> str:
        return f"{self.size}×{self.size}"

    def described(self, point: Tensor, x: Tensor) -> list[str]:
        return [dimensions(sides) for sides in _extent(_changed_pixels(point, x)).tolist()]

    def check(self) -> None:
        self._refuse_a_fraction("the square's side in pixels")
        if self.limits.table:
            raise UsageError("A table's columns have no neighbours, so it takes no patch. Use --norm l0.")

    def check_inputs(self, shape: tuple[int, ...], laid_out: bool = False) -> None:
        super().check_inputs(shape, laid_out)
        if len(shape) > 3:
            raise UsageError(f"A patch is for images, and these examples are {dimensions(shape)}.")
        if self.size > max(shape[-2:]):
            raise UsageError(f"A patch of side {self.size} does not fit on examples of {dimensions(shape)}.")

    def sides(self, x: Tensor) -> tuple[int, int]:
        """Return the height and the width of the patch on these examples."""
        height, width = as_images(x).shape[2:]
        return min(self.size, height), min(self.size, width)

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return _extent(_changed_pixels(point, x)).amax(1).to(x.dtype)

    def largest_eps(self, x: Tensor) -> float:
        return max(as_images(x).shape[2:])

    def worth_by_place(self, worth: Tensor) -> Tensor:
        """Sum up each square that fits in the image. The result is indexed by the square's top left corner."""
        height, width = self.sides(worth)
        return worth.unfold(2, height, 1).sum(-1).unfold(3, width, 1).sum(-1)

    def region(self, worth: Tensor) -> Tensor:
        import torch

        if not self.size:
            return torch.zeros_like(worth, dtype=torch.bool)
        (height, width), by_place = self.sides(worth), self.worth_by_place(worth)
        place = per_example(by_place.flatten(1).argmax(1), worth)
        down = torch.arange(worth.shape[2], device=worth.device)[:, None] - place // by_place.shape[3]
        across = torch.arange(worth.shape[3], device=worth.device) - place % by_place.shape[3]
        return (down >= 0) & (down < height) & (across >= 0) & (across < width)

    def search(self, attack_model: AttackModel, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
        from bench.attacks import patch

        return patch.search(attack_model, self, x, start, aim) if self.size else x

    def hunt(self, hunt: Hunt) -> None:
        from bench.attacks import patch

        if self.size:
            patch.find_breaks(hunt, self)


def _extent(changed: Tensor) -> Tensor:
    """Return the height and the width of the smallest box around each example's changed pixels."""
    import torch

    def span(lines: Tensor) -> Tensor:
        return ((lines.cumsum(1) > 0) & (lines.flip(1).cumsum(1).flip(1) > 0)).sum(1)

    return torch.stack([span(changed.any(2)), span(changed.any(1))], 1)
