"""How each of torch's operations is written with affine maps and ReLUs.

A rule takes the operation's arguments by their names in torch. A tensor that depends on the input comes as a `Node`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bench.proofs.graph import (
    Affine,
    Convolution,
    Folded,
    Gather,
    LinearMap,
    Matrix,
    Node,
    Pooling,
    Relu,
    Reshape,
    Scale,
    Shape,
    Sigmoid,
    Softmax,
)

# A network is traced on this many examples. With only one, an operation that mixes examples would look harmless.
TRACED_EXAMPLES = 2
Operand = Node | Tensor | float
_ACROSS_EXAMPLES = "across the examples of a batch"

# These operations only move, copy or drop values.
_REARRANGING = {
    *("squeeze", "unsqueeze", "permute", "transpose", "t", "flip", "roll", "slice", "select"),
    *("index", "index_select", "expand", "repeat", "cat", "stack", "pixel_unshuffle", "pixel_shuffle"),
    *("constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
}


class Unsupported(Exception):
    """A rule cannot serve these arguments. The message continues the operation's name."""


def rule_for(name: str, operation: Callable[..., Any]) -> Callable[..., Node] | None:
    """Return the rule for an operation. `operation` computes it, without changing its arguments."""
    if name in ("view", "_unsafe_view"):
        return _view
    if name in _REARRANGING:
        return lambda **arguments: _rearranged(lambda given: operation(**given), arguments)
    if name in ("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "mean", "sum"):
        return partial(_pooled, operation)
    return _RULES.get(name)


def _affine(source: Node, linear: LinearMap, shift: Tensor | None = None) -> Affine:
    return Affine(tuple(linear.forward(torch.zeros(1, *source.shape)).shape[1:]), [(source, linear)], shift)


def _variable(operand: Any, *weights: Any) -> Node:
    if not isinstance(operand, Node) or any(isinstance(weight, Node) for weight in weights):
        raise Unsupported("with weights that depend on the input")
    return operand


def _for_one_example(constant: Tensor | float, shape: Shape) -> Tensor:
    """Spread a constant over a batch of this shape, and return what it is for one example."""
    values = torch.as_tensor(constant, dtype=torch.float64).expand(TRACED_EXAMPLES, *shape)
    if (values != values[:1]).any():
        raise Unsupported("with a constant that differs between the examples of a batch")
    return values[0]


def _rearranged(move: Callable[[Any], Tensor], arguments: Any) -> Affine:
    """Learn where an operation moves each value, by running it on numbered values."""

    def moved(numbered: Node | None) -> Tensor:
        def stand_in(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return argument
            numbers = torch.arange(1, TRACED_EXAMPLES * argument.size + 1, dtype=torch.float64)
            return (numbers if argument is numbered else 0 * numbers).view(TRACED_EXAMPLES, *argument.shape)

        return move(tree_map(stand_in, arguments))

    constants = moved(None)
    if constants.shape[:1] != (TRACED_EXAMPLES,):
        raise Unsupported(_ACROSS_EXAMPLES)
    if not constants.isfinite().all():
        raise Unsupported("with an infinite constant")
    shape, parts = tuple(constants.shape[1:]), list[tuple[Node, LinearMap]]()
    for source in dict.fromkeys(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)):
        first, second = (moved(source) - constants).round().long()
        if (first > source.size).any() or not torch.equal(second, first + source.size * (first > 0)):
            raise Unsupported(_ACROSS_EXAMPLES)
        parts.append((source, _picking(source, first)))
    return Affine(shape, parts, _for_one_example(constants, shape))


def _view(self: Node, size: list[int]) -> Node:
    shape = torch.empty(TRACED_EXAMPLES * self.size, device="meta").view(size).shape
    if shape[:1] == (TRACED_EXAMPLES,):
        return _affine(self, Reshape(self.shape, tuple(shape[1:])))
    if len(shape) != 2 or shape[0] % TRACED_EXAMPLES:
        raise Unsupported(_ACROSS_EXAMPLES)
    rows = (shape[0] // TRACED_EXAMPLES, shape[1])
    return Folded(rows, _affine(self, Reshape(self.shape, rows)))


def on_folded_rows(name: str, rule: Callable[..., Node], /, **arguments: Any) -> Node:
    """Apply an operation to a `Folded` matrix. Only a linear layer is served, and the view that follows it."""
    if name not in ("mm", "addmm", "view", "_unsafe_view"):
        raise Unsupported(_ACROSS_EXAMPLES)
    node = rule(**{key: value.source if isinstance(value, Folded) else value for key, value in arguments.items()})
    return Folded(node.shape, node) if name in ("mm", "addmm") else node


def _picking(source: Node, numbers: Tensor) -> LinearMap:
    """Return the map that picks the source's values by their numbers, which count from 1."""
    if torch.equal(numbers.flatten(), _numbers(source).flatten()):
        return Reshape(source.shape, tuple(numbers.shape))
    return Gather(numbers, source.shape, int(numbers.flatten().bincount(minlength=2)[1:].max()))


def _numbers(node: Node) -> Tensor:
    return torch.arange(1, node.size + 1).view(node.shape)


def _weighted_sum(*terms: tuple[Tensor | float, Operand]) -> Affine:
    """Add up factor × operand for each term, broadcasting as torch does."""
    shapes = [
        (TRACED_EXAMPLES, *value.shape) if isinstance(value, Node) else torch.as_tensor(value).shape
        for term in terms
        for value in term
    ]
    shape = tuple(torch.broadcast_shapes(*shapes))[1:]
    parts, shift = list[tuple[Node, LinearMap]](), None
    for factor, operand in terms:
        factors = _for_one_example(factor, shape)
        if not isinstance(operand, Node):
            shift = factors * _for_one_example(operand, shape)
            continue
        if operand.shape != shape:
            operand = _rearranged(lambda x: x.expand(TRACED_EXAMPLES, *shape), operand)
        parts.append((operand, Scale(None if (factors == 1).all() else factors)))
    return Affine(shape, parts, shift)


def _multiply(self: Operand, other: Operand) -> Node:
    node, factor = (self, other) if isinstance(self, Node) else (other, self)
    if isinstance(factor, Node):
        raise Unsupported("of two values that depend on the input")
    return _weighted_sum((factor, node))


def _divide(self: Operand, other: Operand, rounding_mode: str | None = None) -> Node:
    if isinstance(other, Node):
        raise Unsupported("by a value that depends on the input")
    if rounding_mode:
        raise Unsupported("with rounding")
    return _weighted_sum((1 / torch.as_tensor(other, dtype=torch.float64), self))


def _matrix_product(self: Operand, mat2: Tensor) -> Affine:
    return _affine(_variable(self, mat2), Matrix(mat2))


def _linear(self: Operand, mat1: Operand, mat2: Tensor, beta: float, alpha: float) -> Node:
    if isinstance(self, Node) or (beta, alpha) != (1, 1):
        raise Unsupported("other than as a linear layer")
    product = _matrix_product(mat1, mat2)
    return Affine(product.shape, product.parts, _for_one_example(self, product.shape))


def _convolution(
    input: Operand, weight: Tensor, bias: Tensor | None, transposed: bool, groups: int, **how: Any
) -> Node:
    source, axes = _variable(input, weight, bias), len(weight.shape) - 2
    if transposed:
        raise Unsupported("that is transposed")
    stride, padding, dilation = (_for_each_axis(how[name], axes) for name in ("stride", "padding", "dilation"))
    shift = None if bias is None else bias.double().view(-1, *[1] * axes)
    return _affine(source, Convolution(weight, stride, padding, dilation, groups, source.shape), shift)


def _for_each_axis(values: list[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


def _batch_norm(input: Operand, eps: float = 0, training: bool = False, **given: Any) -> Node:
    if training:
        raise Unsupported("with the statistics of the batch")
    names = ("running_mean", "running_var", "weight", "bias")
    source = _variable(input, *(given[name] for name in names))
    mean, variance, weight, bias = (
        None if given[name] is None else given[name].double().view(-1, *[1] * (len(source.shape) - 1)) for name in names
    )
    assert mean is not None and variance is not None
    factor = (1 if weight is None else weight) / (variance + (eps or given.get("epsilon", 0))).sqrt()
    # The mean is subtracted in a step of its own, so that a bias that cancels it cannot hide its rounding.
    return _affine(_affine(source, Scale(), -mean), Scale(factor), bias)


def _relu(self: Node) -> Node:
    return Relu(self.shape, self)


def _leaky_relu(self: Node, negative_slope: float) -> Node:
    return _weighted_sum((1 - negative_slope, _relu(self)), (negative_slope, self))


def _clamp(self: Operand, min: Operand | None = None, max: Operand | None = None) -> Node:
    node = _variable(self, min, max)
    for sign, limit in [(1, min), (-1, max)]:
        if limit is not None and not (isinstance(limit, float) and limit == -sign * math.inf):
            node = _weighted_sum((sign, _relu(_weighted_sum((sign, node), (-sign, limit)))), (1, limit))
    return node


def _pooled(operation: Callable[..., Tensor], self: Node, **how: Any) -> Node:
    if how.pop("dtype", None) or (how.get("divisor_override") or 1) < 0:
        raise Unsupported("with these arguments")
    if "kernel_size" in how:
        terms = 2 * max(how["kernel_size"]) ** (len(self.shape) - 1)
    elif "output_size" in how:
        terms = math.prod(self.shape[-2:]) + math.prod(how["output_size"])
    else:
        terms = math.prod(self.shape[axis] for axis in _axes_of_one_example(self, how.get("dim")))
    return _affine(self, Pooling(lambda x: operation(x, **how), self.shape, terms))


def _axes_of_one_example(node: Node, axes: list[int] | None) -> list[int]:
    """Translate the axes of a batch. Naming none means all of them."""
    found = [axis % (len(node.shape) + 1) - 1 for axis in axes or [0]]
    if -1 in found:
        raise Unsupported(_ACROSS_EXAMPLES)
    return found


def _maximum_in_windows(source: Node, windows: Tensor) -> Node:
    """The last axis of `windows` holds the numbers of the values to compare. Each round halves it.

    A round uses max(a, b) = b + relu(a − b).
    """
    while (width := windows.shape[-1]) > 1:
        half = math.ceil(width / 2)
        first, second = (
            _affine(source, _picking(source, part)) for part in (windows[..., :half], windows[..., -half:])
        )
        excess = _relu(_weighted_sum((1, first), (-1, second)))
        source = Affine(excess.shape, [(second, Scale()), (excess, Scale())], maximum_of=(first, second))
        windows = _numbers(source)
    return _affine(source, _picking(source, windows[..., 0]))


def _maximum_in_rectangles(source: Node, rows: list[list[int]], columns: list[list[int]]) -> Node:
    """Each output has a list of rows and a list of columns. A short list repeats its last, which changes nothing."""
    down, across = (
        torch.tensor([places + places[-1:] * (max(map(len, axis)) - len(places)) for places in axis])
        for axis in (rows, columns)
    )
    return _maximum_in_windows(source, _numbers(source)[..., down[:, None, :, None], across[:, None]].flatten(-2))


def _max_pool(self: Node, **how: Any) -> Node:
    pooled = torch.max_pool2d(torch.zeros(1, *self.shape), **how)
    how["stride"] = how["stride"] or how["kernel_size"]
    settings = (_for_each_axis(how[name], 2) for name in ("kernel_size", "stride", "padding", "dilation"))
    axes = []
    for size, outputs, width, stride, padding, gap in zip(self.shape[-2:], pooled.shape[-2:], *settings, strict=True):
        windows = (
            range(start, start + width * gap, gap) for start in range(-padding, outputs * stride - padding, stride)
        )
        axes.append([[place for place in window if 0 <= place < size] for window in windows])
    return _maximum_in_rectangles(self, *axes)


def _adaptive_max_pool(self: Node, output_size: list[int]) -> Node:
    rows, columns = (
        [list(range(place * size // outputs, math.ceil((place + 1) * size / outputs))) for place in range(outputs)]
        for size, outputs in zip(self.shape[-2:], output_size, strict=True)
    )
    return _maximum_in_rectangles(self, rows, columns)


def _softmax(self: Node, dim: int, half_to_float: bool) -> Node:
    if len(self.shape) != 1:
        raise Unsupported("before the last layer")
    _axes_of_one_example(self, [dim])
    return Softmax(self.shape, self)


def _sigmoid(self: Node) -> Node:
    if self.size != 1:
        raise Unsupported("of more than one value")
    return Sigmoid(self.shape, self)


def after_probabilities(name: str, rule: Callable[..., Node], /, **arguments: Any) -> Node:
    """Apply an operation to a softmax or a sigmoid. Only the steps that turn one into a model's output are served."""
    match name, arguments:
        case "detach" | "alias" | "clone", {"self": Softmax() | Sigmoid() as node}:
            return node
        case "view" | "squeeze" | "unsqueeze" | "select", {"self": Sigmoid() as node}:
            return replace(node, shape=rule(**arguments).shape)
        case "rsub", {"self": Sigmoid(is_complement=False) as node, "other": 1, "alpha": 1}:
            return replace(node, is_complement=True)
        case "cat", {"tensors": [Sigmoid((1,), logit, True), Sigmoid((1,), same, False)], "dim": 1} if logit is same:
            return Softmax((2,), _affine(logit, Gather(torch.tensor([0, 1]), logit.shape, terms=1)))
    raise Unsupported("after a softmax or a sigmoid")


def _same(self: Node, **_: Any) -> Node:
    return self


_RULES: dict[str, Callable[..., Node]] = {
    "add": lambda self, other, alpha: _weighted_sum((1, self), (alpha, other)),
    "sub": lambda self, other, alpha: _weighted_sum((1, self), (-alpha, other)),
    "rsub": lambda self, other, alpha: _weighted_sum((-alpha, self), (1, other)),
    "neg": lambda self: _weighted_sum((-1, self)),
    "mul": _multiply,
    "div": _divide,
    "mm": _matrix_product,
    "addmm": _linear,
    "relu": _relu,
    "sigmoid": _sigmoid,
    "leaky_relu": _leaky_relu,
    "hardtanh": lambda self, min_val, max_val: _clamp(self, min_val, max_val),
    "max_pool2d_with_indices": _max_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamp),
    **dict.fromkeys(["_softmax", "_log_softmax"], _softmax),
    **dict.fromkeys(["clone", "detach", "alias", "_to_copy"], _same),
    **dict.fromkeys(
        ["native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit_no_training", "_batch_norm_no_update"],
        _batch_norm,
    ),
}
