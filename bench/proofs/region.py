"""The inputs that a proof must cover for one example: a ball, cut by the inputs' range."""

import math

import torch
from torch import Tensor

from bench.threats.balls import Ball

_TINY = 1e-30
_L2_CORRECTIONS, _L1_HALVINGS = 2, 10


class Region:
    """It holds every point that the threat accepts for `x`, a batch of one example."""

    def __init__(self, threat: Ball, x: Tensor) -> None:
        radii, slack = threat.extent(x.cpu())
        self.clean, lowest, highest, radii, self.slack = (
            values[0].cpu().double() for values in (x, *threat.limits.ends(x), radii, slack)
        )
        fall, rise = radii.minimum(self.clean - lowest), radii.minimum(highest - self.clean)
        self.low, self.high = self.clean - fall - self.slack, self.clean + rise + self.slack
        self._order, self._radii = threat.order, radii.flatten().float()
        # These say how far each value can move before it leaves the range, as a share of its radius.
        self._fall, self._rise = ((room / radii.clamp_min(_TINY)).flatten().float() for room in (fall, rise))

    def largest_drop(self, weights: Tensor) -> Tensor:
        """Bound from above how far each row's weighted sum of the inputs can fall. The `slack` is left to the caller.

        Under ℓ2 and ℓ1, a price is put on using the ball, and each value then moves as far as pays within its range.
        By weak duality any price gives a valid bound, so it need not be found exactly.
        """
        weights = weights.reshape(len(weights), -1)
        if self._order == math.inf:
            positive = weights.clamp_min(0)
            return positive @ (self._radii * self._fall) + (positive - weights) @ (self._radii * self._rise)
        gains, room = weights.abs() * self._radii, torch.where(weights > 0, self._fall, self._rise)
        if self._order == 2:
            price = _price_in_l2(gains.detach(), room)
            moves = torch.minimum(gains.detach() / price, room)
            return price[:, 0] / 2 + (moves * (gains - price / 2 * moves)).sum(1)
        assert self._order == 1
        price = _price_in_l1(gains.detach(), room)
        return price[:, 0] + ((gains - price).clamp_min(0) * room).sum(1)


def _price_in_l2(gains: Tensor, room: Tensor) -> Tensor:
    """Start from the best price without a range, and lower it by the share of the ball that goes unused."""
    price: Tensor = gains.norm(dim=1, keepdim=True).clamp_min(_TINY)
    for _ in range(_L2_CORRECTIONS):
        price = (price * torch.minimum(gains / price, room).norm(dim=1, keepdim=True)).clamp_min(_TINY)
    return price


def _price_in_l1(gains: Tensor, room: Tensor) -> Tensor:
    """Find by bisection the price at which the values that are worth moving just use up the ball."""
    price = step = gains.amax(1, keepdim=True)
    for _ in range(_L1_HALVINGS):
        step = step / 2
        used = (room * (gains > price - step)).sum(1, keepdim=True)
        price = torch.where(used <= 1, price - step, price)
    return price
