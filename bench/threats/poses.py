"""The lattice of rotations and shifts: moving an image to a pose, and finding the pose of a moved image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.threats.threat import Threat

# The lattice has this many angles, and shifts along each axis. At 30° and 3 pixels, they are 1° and half a pixel apart.
ANGLES, SHIFTS = 61, 13
POSES = ANGLES * SHIFTS * SHIFTS
# To find a pose, each round compares this many pixels and keeps this many poses. The last round compares all pixels.
_ROUNDS = ((4, 512), (32, 8))
_EXAMPLES_AT_ONCE = 16


def coordinates(poses: Tensor) -> Tensor:
    """Return each pose's place along the lattice's three axes: the angle, the shift to the right, and downward."""
    return torch.stack([poses // SHIFTS**2, poses // SHIFTS % SHIFTS, poses % SHIFTS], -1)


def amounts(threat: Threat, poses: Tensor) -> Tensor:
    """Return each pose's anticlockwise rotation in degrees, and its shifts to the right and downward in pixels."""
    angle, right, down = coordinates(poses).unbind(-1)
    degrees, pixels = threat.eps / (ANGLES // 2), (threat.shift or 0) / (SHIFTS // 2)
    return torch.stack(
        [(angle - ANGLES // 2) * degrees, (right - SHIFTS // 2) * pixels, (down - SHIFTS // 2) * pixels], -1
    )


class Mover:
    """Rotates the images `x` about their centres and then shifts them, with bilinear interpolation."""

    def __init__(self, threat: Threat, x: Tensor) -> None:
        self._threat, self._x, self._shares = threat, x, threat.limits.shares(x)
        self._height, self._width = x.shape[2:]

    def images(self, poses: Tensor) -> Tensor:
        """Return each example in its one pose."""
        pixels = torch.arange(self._height * self._width, device=self._x.device)
        moved = self._sampled(poses[:, None], pixels[None]).view(self._x.shape)
        return moved if self._shares is None else self._threat.clip(self._x.lerp(moved, self._shares))

    def values(self, poses: Tensor, pixels: Tensor) -> Tensor:
        """Return the values at some pixels of each example, indexed by example, channel, pose and pixel."""
        moved = self._sampled(poses, pixels)
        if self._shares is None:
            return moved
        return _at(self._x, pixels).lerp(moved, _at(self._shares.expand_as(self._x), pixels))

    def _sampled(self, poses: Tensor, pixels: Tensor) -> Tensor:
        height, width, black = self._height, self._width, self._threat.limits.low
        degrees, right, down = amounts(self._threat, poses)[..., None].unbind(-2)
        cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
        # Each pixel reads the place that the pose brings to it, so the shift is undone first and then the rotation.
        across = (pixels % width - (width - 1) / 2)[:, None] - right
        along = (pixels // width - (height - 1) / 2)[:, None] - down
        grid = torch.stack(
            [(cos * across - sin * along) * (2 / width), (sin * across + cos * along) * (2 / height)], -1
        )
        sampled = F.grid_sample(self._x - black, grid.to(self._x.dtype), align_corners=False)
        return self._threat.clip(sampled.add_(black))


def grid(angles_apart: int, shifts_apart: int, place: torch.device) -> Tensor:
    """Mark the poses that have every so manyth angle and shift."""
    places = coordinates(torch.arange(POSES, device=place))
    return (places[:, 0] % angles_apart == 0) & (places[:, 1:] % shifts_apart == 0).all(1)


def nearest_poses(threat: Threat, point: Tensor, x: Tensor, among: Tensor | None = None) -> Tensor:
    """Return for each example a pose that brings `x` near `point`. If one brings it there, it is that one.

    `among` lists the poses to choose from, if not all.
    """
    among = torch.arange(POSES, device=x.device) if among is None else among
    parts = zip(point.nan_to_num(0.0).split(_EXAMPLES_AT_ONCE), x.split(_EXAMPLES_AT_ONCE), strict=True)
    return torch.cat([_nearest_poses(threat, *part, among) for part in parts])


def _nearest_poses(threat: Threat, point: Tensor, x: Tensor, among: Tensor) -> Tensor:
    """Rule poses out by a few pixels at a time. The true pose is right at every pixel, so it is never ruled out."""
    mover, telling = Mover(threat, x), _most_telling_first(point, x)
    poses = among[None]
    for count, kept in (*_ROUNDS, (None, 1)):
        pixels = telling[:, :count]
        errors = (mover.values(poses, pixels) - _at(point, pixels)).abs_().sum((1, 3))
        poses = poses.expand(len(x), -1).gather(1, errors.topk(min(kept, errors.shape[1]), largest=False).indices)
    return poses[:, 0]


def _most_telling_first(point: Tensor, x: Tensor) -> Tensor:
    """Order the pixels so that changed ones on an edge come first. Many poses agree on a pixel in a flat area."""
    padded = F.pad(point, (1, 1, 1, 1), mode="replicate")
    middle = (F.max_pool2d(padded, 3, 1) - point).minimum(point + F.max_pool2d(-padded, 3, 1))
    return (middle * (point != x)).sum(1).flatten(1).argsort(1, descending=True)


def _at(images: Tensor, pixels: Tensor) -> Tensor:
    """Pick each example's pixels, shaped to broadcast over its poses."""
    return images.flatten(2).gather(2, pixels[:, None].expand(-1, images.shape[1], -1))[:, :, None]
