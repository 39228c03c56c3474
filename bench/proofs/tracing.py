"""Recording what a network really computes, as a graph of affine maps and ReLUs.

The network is run while every operation that reaches torch's dispatcher is watched. So hooks, overridden methods,
functional calls and TorchScript are all seen as they act. Whatever is not understood is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from bench.errors import ModelError
from bench.proofs.graph import Folded, Node, Sigmoid, Softmax
from bench.proofs.operations import TRACED_EXAMPLES, Unsupported, after_probabilities, on_folded_rows, rule_for
from bench.wording import listing

# These read only a tensor's shape.
_CONSTANT = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
# These hand a tensor's values to Python without passing the dispatcher.
_ESCAPES = ("numpy", "tolist", "data_ptr", "storage", "untyped_storage", "apply_", "map_", "__array__", "__dlpack__")
_PLAIN_NAMES = {
    "_local_scalar_dense": "a Python value or branch that depends on the input",
    "copy": "an assignment to part of a tensor",
}


@dataclass(frozen=True)
class _Unknown:
    """A tensor that these operations have put beyond a proof. That matters only if the logits depend on it."""

    causes: tuple[str, ...]


def trace(network: Callable[[Tensor], Tensor], example: Tensor) -> Node:
    """Return the node of the network's output, or refuse the network."""
    x = torch.stack([example] * TRACED_EXAMPLES)
    recorder = _Recorder(x)
    with torch.no_grad(), _EscapeWatcher(recorder), recorder:
        logits = network(x)
    output = recorder.lookup(logits)
    causes = [*recorder.escapes, *(output.causes if isinstance(output, _Unknown) else ())]
    if causes:
        raise refusal(f"uses {listing(list(dict.fromkeys(causes)))}")
    if not isinstance(output, Node) or len(output.shape) != 1 or isinstance(output, Sigmoid):
        raise refusal("does not compute its logits from its input with torch's operations")
    return output


def refusal(what_it_does: str) -> ModelError:
    return ModelError(
        f"--prove cannot bound this network, which {what_it_does}. It serves linear layers, convolutions, BatchNorm, "
        "ReLUs, pooling and residual sums. Leave --prove out."
    )


class _Recorder(TorchDispatchMode):
    """Knows each tensor by the memory that it shows, so that it sees a change made through any other name."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.escapes: list[str] = []  # These are the ways in which the input's values have reached Python.
        self.is_recording = False  # The recorder's own calls are not the network's.
        self._by_storage: dict[int, dict[tuple[Any, ...], Node | _Unknown]] = {}
        self._kept: list[Tensor] = []  # A tensor that was freed could pass its address on to another.
        self._remember(x, Node(tuple(x.shape[1:])))

    def lookup(self, tensor: Tensor) -> Node | _Unknown | None:
        """Return None for a tensor that does not depend on the input."""
        if (views := self._by_storage.get(_storage_of(tensor))) is None:
            return None
        return views.get(_view_of(tensor), _Unknown(("a tensor that was changed through another view of it",)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_recording = True
        try:
            return self._record(func, args, kwargs or {})
        finally:
            self.is_recording = False

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, parameters = func.overloadpacket.__name__.removesuffix("_"), func._schema.arguments
        arguments = {parameter.name: parameter.default_value for parameter in parameters}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        written = _tensors([arguments[p.name] for p in parameters if p.alias_info and p.alias_info.is_write])

        found: Node | _Unknown
        if torch.Tag.nondeterministic_seeded in func.tags:
            found = _Unknown((f"{name}, which is random",))
        elif name in _CONSTANT or not any(self.lookup(tensor) for tensor in _tensors(arguments)):
            return func(*args, **kwargs)
        else:
            found = self._node_for(name, func, arguments)  # It comes first, since the operation may work in place.
        output = func(*args, **kwargs)

        results = _tensors(output)
        shapes_could_leak = torch.Tag.dynamic_output_shape in func.tags or func.namespace != "aten"
        if isinstance(found, _Unknown) and (shapes_could_leak or not results):
            self.escapes += found.causes
        if isinstance(found, Node) and results[0].dtype not in (torch.float32, torch.float64):
            found = _Unknown((f"values of type {results[0].dtype}",))
        if isinstance(found, Node) and results[0].shape != _shape_in_torch(found):
            found = _Unknown((f"{name} across the examples of a batch",))
        for tensor in written:
            self._kept.append(tensor)
            self._by_storage[_storage_of(tensor)] = {}
        for place, tensor in enumerate(results):
            is_extra = place > 0 and isinstance(found, Node)
            self._remember(tensor, _Unknown((f"a further output of {name}",)) if is_extra else found)
        return output

    def _node_for(self, name: str, func: Any, arguments: dict[str, Any]) -> Node | _Unknown:
        def operand(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            return self.lookup(argument) or argument.detach().to("cpu", copy=True)

        operands = tree_map(operand, arguments)
        causes = [cause for leaf in tree_leaves(operands) if isinstance(leaf, _Unknown) for cause in leaf.causes]
        if name == "as_strided" and _keeps_every_value_in_place(**arguments):
            name = "alias"
        is_ordinary = func.namespace == "aten" and "out" not in arguments and func != torch.ops.aten.view.dtype
        rule = rule_for(name, getattr(torch.ops.aten, name)) if is_ordinary else None
        if not rule:
            causes.append(_PLAIN_NAMES.get(name, name.strip("_")))
        elif any(isinstance(leaf, Softmax | Sigmoid) for leaf in tree_leaves(operands)):
            rule = partial(after_probabilities, name, rule)
        elif any(isinstance(leaf, Folded) for leaf in tree_leaves(operands)):
            rule = partial(on_folded_rows, name, rule)
        if causes or not rule:
            return _Unknown(tuple(dict.fromkeys(causes)))
        try:
            return rule(**operands)
        except Unsupported as reason:
            return _Unknown((f"{name.strip('_')} {reason}",))
        except (RuntimeError, TypeError, ValueError, IndexError):  # An operation has many forms, and a rule knows few.
            return _Unknown((f"an unusual form of {name.strip('_')}",))

    def _remember(self, tensor: Tensor, found: Node | _Unknown) -> None:
        self._kept.append(tensor)
        if storage := _storage_of(tensor):
            self._by_storage.setdefault(storage, {})[_view_of(tensor)] = found


class _EscapeWatcher(TorchFunctionMode):
    """Notices when values that depend on the input leave torch. What Python then does with them cannot be followed."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, recorder = getattr(func, "__name__", ""), self._recorder
        if name in _ESCAPES and not recorder.is_recording and any(map(recorder.lookup, _tensors(args))):
            recorder.escapes.append(f"{name.strip('_')}, which takes values out of torch")
        return func(*args, **kwargs or {})


def _shape_in_torch(node: Node) -> tuple[int, ...]:
    if isinstance(node, Folded):
        return TRACED_EXAMPLES * node.shape[0], node.shape[1]
    return TRACED_EXAMPLES, *node.shape


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _storage_of(tensor: Tensor) -> int:
    """Return the address of its memory, or 0 if it is empty."""
    if tensor.layout != torch.strided:
        raise refusal("uses sparse tensors")
    return tensor.untyped_storage().data_ptr()


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _keeps_every_value_in_place(self: Tensor, size: list[int], stride: list[int], storage_offset: int | None) -> bool:
    """Global pooling in the channels-last format ends by changing only the strides of axes of length one."""
    same_shape = list(self.shape) == list(size) and storage_offset is None
    return same_shape and all(n == 1 or old == new for n, old, new in zip(size, self.stride(), stride, strict=True))
