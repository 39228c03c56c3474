"""A frozen copy of a model for attacks to search on: BatchNorm folded away, channels-last, perhaps in 16 bits."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn

_WEIGHTED = (nn.Conv2d, nn.Linear)
_FOLDS_INTO: dict[type, type] = {nn.BatchNorm2d: nn.Conv2d, nn.BatchNorm1d: nn.Linear}


class _FullPrecision(nn.Module):
    """Keeps the last layer in fp32: in 16 bits, nearby inputs would give identical logits."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            logits: Tensor = self.layer(x.float())
        return logits


class FoldedCopy(nn.Module):
    """Computes what `model` does in eval mode. `refresh` follows the model's weights in place, so it compiles once.

    With `fold` false the model is copied as it is, which needs no tracing.
    """

    def __init__(
        self, model: nn.Module, *, fold: bool = True, channels_last: bool = True, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.channels_last = channels_last
        network = copy.deepcopy(model).eval().requires_grad_(False)
        network.zero_grad()
        folds: dict[str, str] = {}
        if fold:
            network = fx.symbolic_trace(network)
            folds = _remove_batch_norms(network)
        if channels_last:
            network.to(memory_format=torch.channels_last)
        layers = {name: layer for name, layer in network.named_modules() if type(layer) in _WEIGHTED}
        head = next((name for name, layer in list(layers.items())[-1:] if isinstance(layer, nn.Linear)), None)
        for name, layer in layers.items():
            if name != head:
                layer.to(dtype)

        self._folds = [(layers[a], model.get_submodule(a), model.get_submodule(b)) for a, b in folds.items()]
        originals = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        self._copies = [
            (tensor, originals[name])
            for name, tensor in [*network.named_parameters(), *network.named_buffers()]
            if name in originals and name.rpartition(".")[0] not in folds and tensor.is_floating_point()
        ]
        if head and dtype != torch.float32:
            network.set_submodule(head, _FullPrecision(layers[head]))
        self.network = network
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        for target, source in self._copies:
            target.copy_(source)
        for layer, *originals in self._folds:
            _fold(layer, *originals)

    def forward(self, x: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            logits: Tensor = self.network(x)
        else:
            with torch.autocast(x.device.type, self.dtype, cache_enabled=False):
                logits = self.network(x).float()
        return logits


def _remove_batch_norms(network: fx.GraphModule) -> dict[str, str]:
    """Cut out each BatchNorm that alone reads a layer's output; returns their names by the layer's."""
    calls = [node for node in network.graph.nodes if node.op == "call_module"]
    uses = Counter(node.target for node in calls)
    folds = {}
    for node in calls:
        norm, before = network.get_submodule(node.target), node.all_input_nodes[0]
        if type(norm) not in _FOLDS_INTO or norm.running_var is None or before.op != "call_module":
            continue
        layer = network.get_submodule(before.target)
        if type(layer) is _FOLDS_INTO[type(norm)] and len(before.users) == 1 and uses[before.target] == 1:
            layer.bias = nn.Parameter(torch.zeros_like(norm.running_var), requires_grad=False)  # type: ignore[arg-type]
            node.replace_all_uses_with(before)
            network.graph.erase_node(node)
            folds[before.target] = node.target
    network.delete_all_unused_submodules()
    network.recompile()
    return folds


def _fold(target: Any, layer: Any, norm: Any) -> None:
    scale = (norm.running_var + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = scale * (-norm.running_mean if layer.bias is None else layer.bias - norm.running_mean)
    torch.mul(layer.weight, scale.reshape(-1, *[1] * (layer.weight.ndim - 1)), out=target.weight)
    target.bias.copy_(shift if norm.bias is None else shift + norm.bias)
