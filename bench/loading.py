"""A run or checkpoint as a module, for the user's own code."""

from pathlib import Path

from torch import nn

from bench.errors import ModelError
from bench.models.normalization import Normalized
from bench.models.sources import open_model
from bench.runs import Run


def load(path: Path | str) -> nn.Module:
    """A run's best epoch, or one of our checkpoints: on the CPU, in eval mode, and taking pixels in [0, 1]."""
    file = Path(path).expanduser()
    source = open_model(str(Run(file).checkpoint("best") if file.is_dir() else path))
    if source.card is None:
        raise ModelError(f"{path} was not written by bench train, so it does not say how to build its network.")
    network, _ = source.build(source.card.shape, source.card.classes)
    return Normalized(network, source.card.normalization).eval()
