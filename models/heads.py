"""Finding a network's head, the layer that turns features into logits, and replacing it for other classes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.errors import ModelError
from bench.models.huggingface import HuggingFaceNetwork
from bench.models.outputs import in_eval_mode, tensors_in
from bench.models.registry import build_network, is_hub_model
from bench.models.state_dicts import copy_what_fits
from bench.wording import cause

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


@torch.no_grad()
def head_parameters(network: nn.Module, x: Tensor) -> set[Tensor]:
    """Find the last weights that the inputs `x` meet on their way to the logits, with the biases and scales after them.

    The operations are followed, and not the layers, because a cosine head reads its weight without calling a layer.
    """
    with in_eval_mode(network):
        outputs = tensors_in(network(x.clone()))
        # Of several outputs, the logits are the narrowest, since features are wider.
        widths = {place: part.numel() // len(x) for place, part in outputs.items() if _has_rows(part, len(x))}
        place = min(widths, key=widths.__getitem__)
        inputs = x.clone()
        with _LastWeights(network, inputs, widths[place]) as last_weights:
            logits = tensors_in(network(inputs))[place]
    head: set[Tensor] = last_weights.met_by(logits)
    if not head:
        raise ModelError("Cannot find the network's last layer: its logits depend on none of its parameters.")
    return head


def head_layers(network: nn.Module, x: Tensor) -> list[Layer]:
    """List the linear and convolutional layers of the head. A distilled network has two, whose logits it averages."""
    head = head_parameters(network, x)
    return [layer for layer in network.modules() if isinstance(layer, Layer) and head & set(layer.parameters())]


def with_new_head(network: nn.Module, arch: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """Give the network fresh weights wherever the class count shapes them. `network` itself may be changed."""
    if isinstance(network, HuggingFaceNetwork):
        return network.with_classes(classes)
    if arch.lower().startswith("timm:"):
        network.reset_classifier(classes)  # type: ignore[operator]
        return network
    device = next(network.parameters()).device
    if not is_hub_model(arch):
        fresh = build_network(arch, shape, classes).float().to(device)
        if fresh.state_dict().keys() == network.state_dict().keys() and copy_what_fits(network, fresh):
            return fresh
    # The network's code takes no class count, or the count is the same.
    try:
        resize_head(network, shape, classes)
    except Exception as error:
        raise ModelError(
            f"Cannot give {arch} a last layer for {classes} classes ({cause(error)}). Let it take num_classes."
        ) from error
    return network


def resize_head(network: nn.Module, shape: tuple[int, ...], outputs: int) -> None:
    """Give the head that many outputs, with fresh weights. Its layers change in place, so references to them hold."""
    x = torch.zeros(2, *shape, device=next(network.parameters()).device)
    if not (layers := head_layers(network, x)):
        raise ModelError("its head is no linear or convolutional layer")
    for layer in layers:
        layer.weight = nn.Parameter(layer.weight.new_empty(outputs, *layer.weight.shape[1:]))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.new_empty(outputs))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", outputs)
        layer.reset_parameters()
    with torch.no_grad(), in_eval_mode(network):
        network(x)  # This raises if a later layer still expects the old count.


class _LastWeights(TorchDispatchMode):
    """Records, for each tensor that is computed from the inputs, the weights that it met last."""

    def __init__(self, network: nn.Module, inputs: Tensor, classes: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._classes = classes
        self._weights_last_met: dict[int, set[Tensor]] = {_address(inputs): set()}
        # Parameters, and what is computed from them alone, such as a normalised weight.
        self._parameters_in: dict[int, set[Tensor]] = {}
        for parameter in network.parameters():
            self._parameters_in.setdefault(_address(parameter), set()).add(parameter)
        self._kept_alive: list[Tensor] = []  # While they live, no address is used twice.

    def met_by(self, tensor: Tensor) -> set[Tensor]:
        return self._weights_last_met.get(_address(tensor), set())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        operands = [_address(tensor) for tensor in _tensors((args, kwargs))]
        parameters = {parameter for operand in operands for parameter in self._parameters_in.get(operand, ())}
        earlier = [self._weights_last_met[operand] for operand in operands if operand in self._weights_last_met]
        # A layer's weight has more values than there are classes. A bias or a scale only adds to the layer before it.
        is_new_layer = any(parameter.numel() > self._classes for parameter in parameters)
        for tensor in _tensors(output):
            self._kept_alive.append(tensor)
            if earlier:
                self._weights_last_met[_address(tensor)] = parameters if is_new_layer else parameters.union(*earlier)
                self._parameters_in.pop(_address(tensor), None)
            elif parameters:
                self._parameters_in[_address(tensor)] = parameters
        return output


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor) and leaf.numel()]


def _address(tensor: Tensor) -> int:
    """A tensor and its views share an address, so that writing to a view counts for the whole."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def _has_rows(tensor: Tensor, rows: int) -> bool:
    return tensor.is_floating_point() and tensor.shape[:1] == (rows,)
