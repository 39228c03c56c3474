"""The parts from which a threat's own search is built: what it climbs, its luck, and its best point so far."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.threats.masks import fingerprints, scrambled
from bench.threats.tensors import per_example


@dataclass(frozen=True)
class Aim:
    """What a search climbs. Both take the logits: `score` rates a point, and `gradient` is sent back to it."""

    score: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor], Tensor]


def luck_from(start: Tensor, count: int) -> Tensor:
    """Derive that many uniform numbers in [0, 1) for each example from its random perturbation."""
    numbers = scrambled(fingerprints(start)[:, None] + torch.arange(count, device=start.device))
    return (numbers & (2**24 - 1)) / 2**24


def luck_like(start: Tensor) -> Tensor:
    """Derive one such number for each value of the perturbation."""
    return luck_from(start, start[0].numel()).view(start.shape)


class Best:
    """Keeps each row's highest score, and what went with it."""

    def __init__(self, *kept: Tensor) -> None:
        self.kept, self.scores = kept, torch.full((len(kept[0]),), -torch.inf, device=kept[0].device)

    def offer(self, scores: Tensor, *candidates: Tensor) -> None:
        better = scores > self.scores
        self.scores = scores.where(better, self.scores)
        pairs = zip(candidates, self.kept, strict=True)
        self.kept = tuple(new.where(per_example(better, new), old) for new, old in pairs)
