"""Holding parts of a network fixed."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from bench.errors import UsageError
from bench.models.heads import head_parameters
from bench.models.normalization import Normalized
from bench.wording import listing

_MOST_PARTS_NAMED = 12


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]


def freeze(model: nn.Module, patterns: Sequence[str], x: Tensor) -> None:
    """Stop the parts that `patterns` name from learning. A frozen BatchNorm keeps its statistics too."""
    network = model.network if isinstance(model, Normalized) else model
    tensors = [*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False)]

    def matching(pattern: str) -> set[Tensor]:
        named = {tensor for name, tensor in tensors if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not named and pattern.lower() == "backbone":
            return {tensor for _, tensor in tensors} - head_parameters(model, x[:2])
        if not named and pattern.lower() == "batchnorm":
            return {tensor for layer in batch_norms(network) for tensor in (*layer.parameters(), *layer.buffers())}
        return named

    frozen: set[Tensor] = set()
    for pattern in patterns:
        if not (found := matching(pattern)):
            parts = listing(list(dict.fromkeys(name.partition(".")[0] for name, _ in tensors)), _MOST_PARTS_NAMED)
            raise UsageError(f"--freeze {pattern} matches nothing. The network's parts are {parts}.")
        frozen |= found
    for tensor in frozen:
        tensor.requires_grad_(False)
    for layer in batch_norms(network):
        if layer.running_mean in frozen:
            layer.eval()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UsageError(f"--freeze {','.join(patterns)} leaves nothing to train.")
