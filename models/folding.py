"""A frozen copy of a model for attacks to search on: BatchNorm folded away, channels-last, perhaps in 16 bits."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bench.errors import ModelError
from bench.models.outputs import ModelFailure, failure
from bench.models.python_state import generators_state, hooks_state, python_state

_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_T = TypeVar("_T")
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

    With `fold` false the model is copied as it is, which needs no tracing. A copy freezes the model's Python state,
    and a trace its random draws too. So a model whose call changes either is refused, and once anything else
    changes the state, `refresh` hands all later calls to the model itself.
    """

    def __init__(
        self, model: nn.Module, *, fold: bool = True, channels_last: bool = True, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.channels_last = channels_last
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
            raise ModelError("The state of a TorchScript program cannot be watched.")
        self.name = getattr(model, "name", type(model).__name__)
        network = copy.deepcopy(model).eval()
        for parameter in network.parameters():
            parameter.requires_grad_(False).grad = None
        folds: dict[str, str] = {}
        if fold:
            network = _traced(network)
            folds = _remove_batch_norms(network)
        if channels_last:
            network.to(memory_format=torch.channels_last)
        layers = {name: layer for name, layer in network.named_modules() if type(layer) in _WEIGHTED}
        last = next(reversed(layers), None)
        head = last if last and isinstance(layers[last], nn.Linear) else None
        for name, layer in layers.items():
            if name != head:
                layer.to(dtype)

        self._folds = [
            (layers[name], model.get_submodule(name), model.get_submodule(norm)) for name, norm in folds.items()
        ]
        # Each original is kept as its dict and its key, since a layer may replace its buffer.
        originals = {
            f"{path}.{name}".lstrip("."): (tensors, name)
            for path, layer in model.named_modules(remove_duplicate=False)
            for tensors in (layer._parameters, layer._buffers)
            for name, _ in tensors.items()
        }
        self._copies = [
            (tensor, *originals[name])
            for name, tensor in [*network.named_parameters(), *network.named_buffers()]
            if name in originals and name.rpartition(".")[0] not in folds and not name.endswith("num_batches_tracked")
        ]
        if head and dtype != torch.float32:
            network.set_submodule(head, _FullPrecision(layers[head]))
        self.network: nn.Module = network
        self.speed_ups: tuple[str, ...] = (_PRECISIONS[dtype], *(["folded"] if folds else []))
        self._original, self._state = (model,), python_state(model)  # The tuple keeps it from being a submodule.
        self.released, self._tried = False, False
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the model's present weights. If more than its weights has changed, release the copy."""
        if self.released:
            return
        copies = [(target, tensors[name]) for target, tensors, name in self._copies]
        if python_state(*self._original) != self._state or any(ours.shape != theirs.shape for ours, theirs in copies):
            self.release()
            return
        for target, source in copies:
            target.copy_(source)
        for layer, *originals in self._folds:
            _fold(layer, *originals)

    def release(self) -> None:
        """Free the copy. All later calls go to the model itself."""
        self.released, self.speed_ups = True, (_PRECISIONS[torch.float32],)
        self.network, self._copies, self._folds = nn.Identity(), [], []

    def forward(self, x: Tensor) -> Tensor:
        if self.released:
            uncompiled: Callable[[Tensor], Tensor] = torch.compiler.disable(self._original[0].__call__)
            return uncompiled(x.clone(memory_format=torch.contiguous_format))
        if not self._tried:
            return self._first_call(x)
        try:
            return self._logits(x)
        except ModelFailure:
            raise
        except Exception as error:
            raise failure(error, self.name, x) from error

    def _first_call(self, x: Tensor) -> Tensor:
        buffers = [buffer.clone() for buffer in self.network.buffers()]
        logits = _without_effects(self.network, lambda: self._logits(x))
        if not all(map(torch.equal, buffers, self.network.buffers())):
            raise ModelError("The model changes its buffers in eval mode.")
        self._tried = True
        return logits

    def _logits(self, x: Tensor) -> Tensor:
        # A graph's __call__ prints a traceback when it fails, so nn.Module's is used.
        if self.dtype == torch.float32:
            logits: Tensor = nn.Module.__call__(self.network, x)
        else:
            with torch.autocast(x.device.type, self.dtype, cache_enabled=False):
                logits = nn.Module.__call__(self.network, x).float()
        return logits


def _without_effects(network: nn.Module, call: Callable[[], _T]) -> _T:
    """Make the call, and refuse the network if that changes its Python state or its hooks."""
    before = python_state(network), hooks_state(network)
    outcome = call()
    if (python_state(network), hooks_state(network)) != before:
        raise ModelError("The model changes its Python state when it runs.")
    return outcome


class _NothingFrozen(TorchFunctionMode):
    """Refuses what a trace would compute once and keep: anything that follows from a weight or a buffer."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._changing = {id(tensor) for tensor in [*network.parameters(), *network.buffers()]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if not isinstance(output, fx.Proxy) and any(id(part) in self._changing for part in tree_leaves((args, kwargs))):
            describes = getattr(func, "__name__", "") in ("__get__", "__hash__", "__len__", "size", "dim", "numel")
            if isinstance(output, Tensor) or not describes:
                raise ModelError("The model reads a weight in a way that a trace cannot follow.")
        return output


def _traced(network: nn.Module) -> fx.GraphModule:
    tracer, generators = fx.Tracer(), generators_state()
    tracer.proxy_buffer_attributes = True

    def trace() -> fx.Graph:
        with _NothingFrozen(network):
            return tracer.trace(network)

    graph = _without_effects(network, trace)
    if generators_state() != generators:
        raise ModelError("The model draws random numbers that a trace would keep.")
    return fx.GraphModule(network, graph)


def _remove_batch_norms(network: fx.GraphModule) -> dict[str, str]:
    """Cut out each BatchNorm that alone reads a layer's output. Return a map from the layers' names to theirs."""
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
    """Set `target` to `layer` followed by `norm`. torch's formula for a convolution serves a linear layer too."""
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics, norm.weight, norm.bias)
    target.weight.copy_(weight)
    target.bias.copy_(bias)
