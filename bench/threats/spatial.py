"""The spatial threat of Engstrom et al. (2019): the whole image is rotated and shifted, and filled with black."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Self

from bench.errors import UsageError
from bench.threats.threat import Threat, UsualSizes
from bench.wording import dimensions

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from bench.attacks.aims import Aim
    from bench.attacks.attack_model import AttackModel
    from bench.attacks.hunt import Hunt

_USUAL_SHIFTS = UsualSizes(cifar=3.0, imagenet=24.0, tiny=1.0)
_HALF_TURN = 180
_COARSE_GRID = (10, 6)  # It has every tenth angle and every sixth shift.
# Rounding in fp32 moves a sampled value by less than this share of the range.
_SLACK = 2e-4


class Spatial(Threat):
    """`eps` is the greatest rotation in degrees, and `shift` the greatest shift along each axis in pixels.

    The poses lie on a lattice, so that any point can be checked by finding its pose. Under a mask, each value goes
    its share of the way to the moved image.
    """

    norm, symbol = "spatial", "spatial"
    usual_sizes, cifar_step = UsualSizes(cifar=30.0), 1.0
    has_search = True
    in_place_of_pgd = "the worst of {steps} random poses, since gradients say little about a pose"

    def _size_in_words(self) -> str:
        return f"±{self.eps:g}°, ±{self.shift:g} px"

    def described(self, point: Tensor, x: Tensor) -> list[str]:
        amounts = self._amounts(point, x).tolist()
        return [f"{right:+.2g}, {down:+.2g} px\n{angle:+.3g}°" for angle, right, down in amounts]

    @property
    def passes(self) -> int:
        return self.steps

    def with_shift(self, shift: float | None, values: int) -> Self:
        if shift is None:
            shift = _USUAL_SHIFTS.on(values, self.limits) if self.eps else 0.0
        return replace(self, shift=shift)

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=factor * self.eps, shift=factor * (self.shift or 0))

    def check(self) -> None:
        if self.limits.table:
            raise UsageError("A table cannot be rotated or shifted. Choose another --norm.")
        if self.eps > _HALF_TURN:
            raise UsageError(f"Under --norm spatial, --eps is a rotation in degrees, of at most {_HALF_TURN}.")
        if self.shift and not self.eps:
            raise UsageError("--eps 0 means no attack at all. For shifts alone, give a tiny rotation: --eps 0.001.")

    def warning(self) -> str | None:
        if 0 < self.eps < 1 and self.eps != 0.001:
            return f"Warning: under --norm spatial, --eps is in degrees, and {self.eps:.3g}° turns next to nothing."
        return None

    def check_inputs(self, shape: tuple[int, ...], laid_out: bool = False) -> None:
        if len(shape) != 3 or min(shape[1:]) < 2:
            raise UsageError(f"--norm spatial is for images, and these examples are {dimensions(shape)}.")
        if laid_out:
            raise UsageError("Training under --norm spatial needs the channels first. Leave --layout out.")

    def posed(self, x: Tensor, poses: Tensor) -> Tensor:
        """Return each example in its pose, which is a number on the lattice of `bench.threats.poses`."""
        from bench.threats.poses import Mover

        return Mover(self, x).images(poses)

    def _nearest(self, point: Tensor, x: Tensor) -> Tensor:
        from bench.threats.poses import nearest_poses

        return nearest_poses(self, point, x)

    def _amounts(self, point: Tensor, x: Tensor) -> Tensor:
        from bench.threats.poses import amounts

        return amounts(self, self._nearest(point, x))

    def _allows(self, point: Tensor, x: Tensor) -> Tensor:
        from bench.threats.poses import grid, nearest_poses

        def is_posed(point: Tensor, x: Tensor, among: Tensor | None = None) -> Tensor:
            error = point - self.posed(x, nearest_poses(self, point, x, among))
            return (error.abs() <= _SLACK * self.limits.width).flatten(1).all(1)

        # Searching the whole lattice takes longer than a small network does, and most breaks lie on a coarse grid.
        point, x = point.float(), x.float()
        allowed = is_posed(point, x, among=grid(*_COARSE_GRID, x.device).nonzero()[:, 0])
        if (rest := ~allowed).any():
            allowed[rest] = is_posed(point[rest], x[rest])
        shares = self.limits.shares(x)
        return allowed if shares is None else allowed & ((point == x) | (shares > 0)).flatten(1).all(1)

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return self._amounts(point, x)[:, 0].abs()

    def largest_eps(self, x: Tensor) -> float:
        return _HALF_TURN

    @property
    def radius(self) -> float:
        return self.limits.width

    def random_point(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        import torch

        from bench.threats.poses import POSES

        return self.posed(x, torch.randint(POSES, (len(x),), generator=generator, device=x.device))

    def start(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self.random_point(x, generator) - x

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0).sign()

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        return self.posed(x, self._nearest(point, x))

    def search(self, attack_model: AttackModel, x: Tensor, start: Tensor, aim: Aim) -> Tensor:
        from bench.attacks import spatial

        return spatial.search(attack_model, self, x, start, aim)

    def hunt(self, hunt: Hunt) -> None:
        from bench.attacks import spatial

        spatial.find_breaks(hunt, self)
