"""A network as a proof sees it: one input, affine maps and ReLUs.

Shapes are those of one example. Tensors have one more axis in front, for as many rows as a caller likes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

Shape = tuple[int, ...]


class LinearMap(Protocol):
    @property
    def terms(self) -> int:
        """Return the most terms in one sum of `forward`, plus the most in one of `backward`. Rounding grows with it."""

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        """Apply the map in the precision of `x`. With `absolute`, every weight is taken without its sign."""

    def backward(self, weights: Tensor) -> Tensor:
        """Apply the transposed map, which turns weights on the outputs into weights on the inputs."""


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor that depends on the input. A plain `Node` is the input itself."""

    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sources(self) -> list["Node"]:
        return []


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """A sum of linear maps of earlier nodes, plus a constant."""

    parts: list[tuple[Node, LinearMap]]
    shift: Tensor | None = None
    maximum_of: tuple[Node, Node] | None = None  # Where it equals their maximum, that gives a narrower interval.

    @property
    def sources(self) -> list[Node]:
        return [source for source, _ in self.parts]


@dataclass(frozen=True, eq=False)
class Relu(Node):
    source: Node

    @property
    def sources(self) -> list[Node]:
        return [self.source]


@dataclass(frozen=True, eq=False)
class Softmax(Node):
    """A softmax, or its logarithm. It keeps the order of the classes, so a network may end with it."""

    source: Node


@dataclass(frozen=True, eq=False)
class Sigmoid(Node):
    """The probability of class 1, or else its complement. Side by side, the two make a softmax."""

    source: Node
    is_complement: bool = False


@dataclass(frozen=True, eq=False)
class Folded(Node):
    """The rows of all examples in one matrix, as a linear layer lays out an input with more than one axis."""

    source: Node


def in_order(output: Node) -> list[Node]:
    """List the nodes that the output depends on, each after its sources. The output comes last."""
    ordered: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        if missing := [source for source in waiting[-1].sources if source not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def output_at(nodes: list[Node], x: Tensor) -> Tensor:
    """Compute the last of these nodes for a batch of inputs."""
    values: dict[Node, Tensor] = {}
    for node in nodes:
        if isinstance(node, Affine):
            shift = torch.zeros(()) if node.shift is None else node.shift
            values[node] = sum((linear.forward(values[source]) for source, linear in node.parts), shift)
        else:
            values[node] = values[node.source].relu() if isinstance(node, Relu) else x
    return values[nodes[-1]]


@dataclass(frozen=True)
class Scale:
    """Multiplies each value by its factor. Without a factor it changes nothing."""

    factor: Tensor | None = None
    terms = 0

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return x if self.factor is None else x * _cast(self.factor, x, absolute)

    def backward(self, weights: Tensor) -> Tensor:
        return self.forward(weights)


@dataclass(frozen=True)
class Matrix:
    matrix: Tensor  # It has a row for each input and a column for each output.

    @property
    def terms(self) -> int:
        return sum(self.matrix.shape)

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return x @ _cast(self.matrix, x, absolute)

    def backward(self, weights: Tensor) -> Tensor:
        return weights @ _cast(self.matrix, weights).T


@dataclass(frozen=True)
class Convolution:
    kernel: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    input_shape: Shape

    @property
    def terms(self) -> int:
        outputs, inputs, *window = self.kernel.shape
        return (inputs + outputs // self.groups) * math.prod(window)

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return self._convolve(x, _cast(self.kernel, x, absolute), False, [0] * len(self.stride))

    def backward(self, weights: Tensor) -> Tensor:
        # A stride can leave the last few inputs unread, and the transposed convolution must be told of them.
        axes = zip(self.input_shape[1:], self.kernel.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        unread = [(size + 2 * pad - gap * (width - 1) - 1) % stride for size, width, stride, pad, gap in axes]
        return self._convolve(weights, _cast(self.kernel, weights), True, unread)

    def _convolve(self, x: Tensor, kernel: Tensor, transposed: bool, unread: list[int]) -> Tensor:
        stride, padding, dilation = self.stride, self.padding, self.dilation
        return torch.convolution(x, kernel, None, stride, padding, dilation, transposed, unread, self.groups)


@dataclass(frozen=True)
class Reshape:
    input_shape: Shape
    shape: Shape
    terms = 0

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def backward(self, weights: Tensor) -> Tensor:
        return weights.reshape(len(weights), *self.input_shape)


@dataclass(frozen=True)
class Gather:
    """Each output is the input with its number in `numbers`. They count from 1, and 0 stands for a zero."""

    numbers: Tensor
    input_shape: Shape
    terms: int  # The most outputs that read one input.

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return F.pad(x.reshape(len(x), -1), (1, 0))[:, self.numbers]

    def backward(self, weights: Tensor) -> Tensor:
        rows = len(weights)
        zeros = weights.new_zeros(rows, 1 + math.prod(self.input_shape))
        summed = zeros.index_add(1, self.numbers.flatten(), weights.reshape(rows, -1))
        return summed[:, 1:].reshape(rows, *self.input_shape)


@dataclass(frozen=True)
class Pooling:
    """A sum or a mean of some values. None of its weights is negative."""

    pool: Callable[[Tensor], Tensor]
    input_shape: Shape
    terms: int

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return self.pool(x)

    def backward(self, weights: Tensor) -> Tensor:
        with torch.enable_grad():
            x = weights.new_zeros(len(weights), *self.input_shape, requires_grad=True)
            return torch.autograd.grad(self.pool(x), x, weights, create_graph=weights.requires_grad)[0]


def _cast(weights: Tensor, like: Tensor, absolute: bool = False) -> Tensor:
    return (weights.abs() if absolute else weights).to(like.dtype)
