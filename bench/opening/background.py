"""ImageNet models with 1,001 outputs, of which the first stands for no class."""

import torch
from torch import Tensor, nn

from bench.data.split import Split
from bench.opening.fitting import predictions

IMAGENET_CLASSES = 1000
_EXAMPLES_COMPARED = 100


class BackgroundLast(nn.Module):
    """Moves the first output to the end, so that output k is ImageNet's class k."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.with_background_first = network

    def forward(self, x: Tensor) -> Tensor:
        return torch.roll(self.with_background_first(x), -1, dims=1)


def labels_skip_background(model: nn.Module, split: Split, rows: int | None, *, usually: bool) -> bool:
    """Say whether label k is the model's output k + 1. If its answers do not tell, return `usually`.

    Among a thousand classes, the wrong reading is almost never right by chance.
    """
    if split.labels.max() >= IMAGENET_CLASSES:
        return False
    compared = split.spread(_EXAMPLES_COMPARED)
    predicted = predictions(model, compared, rows)
    right_if_skipped, right_as_is = (int((predicted == compared.labels + shift).sum()) for shift in (1, 0))
    return usually if right_if_skipped == right_as_is else right_if_skipped > right_as_is
