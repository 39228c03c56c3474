"""Per-example gradient norms from one extra backward pass, without building per-example gradients of the network.

While the losses are computed, each operation that has a rule gets a tap on its output. The extra pass hands every tap
the gradient at that output. A parameter that reaches the losses in any other way gets one backward pass per example:
slow, and exact.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from bench.errors import UsageError

# Examples are taken a few at a time, so that their patches stay in a CPU's cache and are small on a GPU.
_VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**27}


@dataclass(frozen=True)
class Product:
    """Per-example gradients that are sums over positions of output gradient ⊗ input, kept as their two factors."""

    upstream: Tensor  # the output gradient, as (examples, groups, positions, outputs)
    inputs: Callable[[slice], Tensor]  # some examples → (examples, groups, positions, inputs)
    width: int  # the last size of `inputs`


# A plain Tensor is shaped (examples, *the parameter's shape).
Gradients = Tensor | Product


@dataclass
class _Tap:
    gradients: dict[Tensor, Callable[[Tensor], Gradients]] = field(default_factory=dict)  # by parameter
    centred: bool = False  # the output feeds a BatchNorm in train mode
    slope: Tensor | None = None  # of such a BatchNorm, with its batch statistics held constant


class _Tapped(torch.autograd.Function):
    """It passes its input and the gradient on unchanged, except in the pass that measures."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor, x: Tensor | None, meter: "NormMeter", tap: _Tap) -> Tensor:
        ctx.mark_dirty(output)  # Then it need not be copied, and an in-place activation may follow.
        ctx.set_materialize_grads(False)
        ctx.meter, ctx.tap = meter, tap
        return output

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = output_gradients[0]
        if ctx.meter.listener and upstream is not None:
            ctx.meter.listener(ctx.tap, upstream)
            if ctx.tap.slope is not None:
                return None, None, upstream * ctx.tap.slope.to(upstream.dtype), None, None
        return upstream, None, None, None, None


class NormMeter(TorchFunctionMode):
    """Compute the losses of one batch inside `with meter:`, then ask for `meter.norms(losses)`.

    Where the number of `examples` is not known, the first layer's input tells it.
    """

    def __init__(
        self,
        model: nn.Module,
        examples: int | None,
        patch_dtype: torch.dtype | None = None,
        without_rule: Collection[Tensor] = (),
    ) -> None:
        super().__init__()
        self.listener: Callable[[_Tap, Tensor], None] | None = None  # It is set during a pass that measures.
        self.examples = examples
        self._patch_dtype = patch_dtype
        self._parameters: dict[int, Tensor] = {id(p): p for p in model.parameters() if p.requires_grad}
        self._token = next(model.parameters()).new_zeros((), requires_grad=True)
        self._ruled_uses: set[Any] = set()  # the graph nodes through which tapped operations read parameters
        self._multiplied: set[Tensor] = set()
        self._broadcast: set[Tensor] = set()
        self._waiting: Counter[Tensor] = Counter()
        self._received: defaultdict[Tensor, list[Gradients]] = defaultdict(list)
        self.slow = set(without_rule)  # the parameters that take one backward pass per example
        self._lengths: list[Tensor] = []  # one row of the examples' norms for each parameter

    def norms(self, losses: Tensor) -> Tensor:
        """Return ‖∇θ Lᵢ‖ for each example. The graph is kept for the weighted backward pass."""
        self.slow |= self.without_rule(losses)
        self._pass_back(losses, torch.ones_like(losses), self._receive)
        self._lengths += [_lengths(parts) for parts in self._received.values()]
        if slow := [p for p in self._parameters.values() if p in self.slow]:
            each = (torch.autograd.grad(loss, slow, retain_graph=True, materialize_grads=True) for loss in losses)
            self._lengths.append(torch.stack([nn.utils.get_total_norm(gradients) for gradients in each]))
        self._ruled_uses.clear()
        self._received.clear()
        if not self._lengths:
            raise UsageError("The losses depend on no parameter of the model that requires a gradient.")
        norms: Tensor = torch.linalg.vector_norm(torch.stack(self._lengths), dim=0)
        return norms.float()

    def mixing_examples(self, losses: Tensor) -> set[Tensor]:
        """Return the parameters of the layers in which row i does not belong to loss i alone. No rule fits those.

        It takes a backward pass of half the losses, which must leave the other half of the rows without a gradient.
        """
        if len(losses) != self.examples:
            return self._multiplied | self._broadcast
        chosen = (torch.randperm(len(losses), generator=torch.Generator().manual_seed(0)) % 2 == 0).to(losses.device)
        found: set[Tensor] = set()

        def look_at_the_other_rows(tap: _Tap, upstream: Tensor) -> None:
            if upstream[~chosen].nan_to_num(0, 0, 0).any():
                found.update(tap.gradients)

        self._pass_back(losses, chosen.to(losses.dtype), look_at_the_other_rows)
        return found

    def _pass_back(self, losses: Tensor, weights: Tensor, listener: Callable[[_Tap, Tensor], None]) -> None:
        self.listener = listener
        torch.autograd.grad(losses, self._token, weights, retain_graph=True, allow_unused=True)
        self.listener = None

    def without_rule(self, losses: Tensor) -> set[Tensor]:
        """Return the parameters whose gradients the taps would not see whole."""
        return set(self._reached_without_a_rule(losses)) | (self._multiplied & self._broadcast)

    def _receive(self, tap: _Tap, upstream: Tensor) -> None:
        while tap.gradients:
            parameter, gradients = tap.gradients.popitem()
            if parameter in self.slow:
                continue
            self._received[parameter].append(gradients(upstream))
            self._waiting[parameter] -= 1
            if not self._waiting[parameter]:
                self._lengths.append(_lengths(self._received.pop(parameter)))

    def _reached_without_a_rule(self, losses: Tensor) -> Iterator[Tensor]:
        seen, nodes = set(self._ruled_uses), [losses.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if id(variable := getattr(node, "variable", None)) in self._parameters:
                    yield self._parameters[id(variable)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(func) if torch.is_grad_enabled() else None
        output = rule(self, func, *args, **kwargs or {}) if rule else None
        return func(*args, **kwargs or {}) if output is None else output

    def _parameter(self, value: Any) -> Tensor | None:
        """Return the parameter that `value` is, or is a reshaping of."""
        if not isinstance(value, Tensor) or not value.requires_grad:
            return None
        base = value._base
        if base is not None and base.numel() == value.numel() and base.is_contiguous() and value.is_contiguous():
            value = base
        return self._parameters.get(id(value))

    def _register_use(
        self, tap: _Tap, value: Any, gradients: Callable[[Tensor], Gradients], product: bool = False
    ) -> Any:
        """Let `tap` measure this use of `value`, if it is a parameter. The operation must read what is returned."""
        parameter = self._parameter(value)
        if parameter is None or parameter in tap.gradients or (product and parameter is not value):
            return value
        tap.gradients[parameter] = gradients
        self._waiting[parameter] += 1
        (self._multiplied if product else self._broadcast).add(parameter)
        alias = value.view_as(value)
        self._ruled_uses.add(alias.grad_fn)
        return alias

    def _tapped(self, tap: _Tap, output: Tensor, x: Tensor | None = None) -> Tensor:
        if not output.requires_grad:
            return output
        tapped: Tensor = _Tapped.apply(output.clone() if output._is_view() else output, self._token, x, self, tap)
        return tapped

    def _by_example(self, x: Any) -> bool:
        if not isinstance(x, Tensor) or x.ndim < 2:
            return False
        self.examples = self.examples or x.shape[0]
        return x.shape[0] == self.examples

    def _linear(self, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not self._by_example(input) or weight.ndim != 2:
            return None
        tap, x = _Tap(), input.detach()

        def is_centred() -> bool:
            return tap.centred and x.ndim == 2  # With more axes, a BatchNorm's channels are not this layer's outputs.

        weight = self._register_use(
            tap, weight, lambda upstream: _linear_product(x, upstream, is_centred()), product=True
        )
        bias = self._register_use(
            tap, bias, lambda upstream: _bias_gradients(_broadcast(upstream, upstream.shape[-1:]), is_centred())
        )
        return self._tapped(tap, func(input, weight, bias))

    def _convolution(
        self,
        func: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        kernel = weight.shape[2:]
        if padding == "valid":
            padding = 0
        elif padding == "same" and all(side % 2 for side in kernel) and dilation in (1, (1, 1)):
            padding = [side // 2 for side in kernel]
        if not self._by_example(input) or input.ndim != 4 or isinstance(padding, str):
            return None
        tap, x, options = _Tap(), input.detach(), (stride, padding, dilation, groups)
        dtype = self._patch_dtype or weight.dtype
        weight = self._register_use(
            tap,
            weight,
            lambda upstream: _convolution_product(x, upstream, tap.centred, kernel, options, dtype),
            product=True,
        )
        bias = self._register_use(tap, bias, lambda upstream: _bias_gradients(_per_channel(upstream), tap.centred))
        return self._tapped(tap, func(input, weight, bias, *options))

    def _batch_norm(
        self,
        func: Any,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if not self._by_example(input):
            return None
        tap, x = _Tap(), input.detach()

        def scale_gradients(upstream: Tensor) -> Tensor:
            upstream = _widened(upstream)
            return (_per_channel(upstream * x) - mean * _per_channel(upstream)) * inverse_std

        affine = self._register_use(tap, weight, scale_gradients), self._register_use(tap, bias, _per_channel)
        # F.batch_norm calls this function, which also returns the batch statistics.
        output, mean, inverse_std, *_ = torch._batch_norm_impl_index(
            input, *affine, running_mean, running_var, training, momentum, eps, torch.backends.cudnn.enabled
        )
        if not training:
            mean, inverse_std = running_mean, (running_var + eps).rsqrt()
            return self._tapped(tap, output)
        mean, inverse_std = mean.detach(), inverse_std.detach()
        slope = inverse_std if weight is None else inverse_std * weight.detach()
        tap.slope = slope.reshape(-1, *[1] * (x.ndim - 2))
        _centre_sources(input.grad_fn)
        return self._tapped(tap, output, input)

    def _layer_norm(
        self, func: Any, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor | None:
        shape = torch.Size(normalized_shape)
        return self._normalised(
            lambda x, *affine: func(x, shape, *affine, eps=eps),
            input,
            weight,
            bias,
            lambda upstream: _broadcast(upstream, shape),
        )

    def _group_norm(
        self, func: Any, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor | None:
        return self._normalised(
            lambda x, *affine: func(x, num_groups, *affine, eps=eps), input, weight, bias, _per_channel
        )

    def _normalised(
        self, normalise: Callable[..., Tensor], input: Tensor, weight: Any, bias: Any, total: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        if not self._by_example(input):
            return None
        tap, x = _Tap(), input.detach()
        affine = (
            self._register_use(tap, weight, lambda upstream: total(upstream * normalise(_widened(x)))),
            self._register_use(tap, bias, total),
        )
        return self._tapped(tap, normalise(input, *affine))

    def _elementwise(self, func: Any, *operands: Any, **options: Any) -> Tensor | None:
        """Measure a parameter that is added to or multiplied into every example, as a position embedding is."""
        if options or len(operands) != 2:
            return None
        x, value = operands if self._parameter(operands[0]) is None else operands[::-1]
        if self._parameter(value) is None or self._parameter(x) is not None or not self._by_example(x):
            return None
        if value.ndim > x.ndim or (value.ndim == x.ndim and len(value) != 1):
            return None
        tap, shape, factor = _Tap(), value.shape, x.detach() if "mul" in func.__name__ else 1
        return self._tapped(
            tap,
            func(x, self._register_use(tap, value, lambda upstream: _broadcast(_widened(upstream) * factor, shape))),
        )

    def _expand(self, func: Any, value: Tensor, *sizes: Any, **options: Any) -> Tensor | None:
        """Measure a parameter that is repeated for every example, as a class token is."""
        if self._parameter(value) is None or value.shape[:1] != (1,):
            return None
        if not self._by_example(func(value, *sizes, **options)):
            return None
        tap, shape = _Tap(), value.shape
        return self._tapped(
            tap, func(self._register_use(tap, value, lambda upstream: _broadcast(upstream, shape)), *sizes, **options)
        )


def parameters_without_a_rule(model: nn.Module, x: Tensor) -> dict[str, Tensor]:
    """Return by name the parameters that need one backward pass per example. The model is in eval mode.

    A rule takes a first axis as long as the batch to hold the examples. It may hold as many tokens or table rows by
    chance, but not at two batch sizes.
    """
    found: set[Tensor] = set()
    for count in (2, 3):
        examples = x[torch.arange(count) % len(x)]
        with NormMeter(model, count) as meter:
            logits = model(examples)
        found |= meter.without_rule(logits)
    return {name: parameter for name, parameter in model.named_parameters() if parameter in found}


def _centre_sources(node: Any) -> None:
    """Mark the layers whose outputs a BatchNorm reads, directly or through residual sums."""
    if hasattr(node, "tap"):
        node.tap.centred = True
    elif node is not None and node.name().startswith("AddBackward"):
        for earlier, _ in node.next_functions:
            _centre_sources(earlier)


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: NormMeter._linear,
    F.conv2d: NormMeter._convolution,
    F.batch_norm: NormMeter._batch_norm,
    F.layer_norm: NormMeter._layer_norm,
    F.group_norm: NormMeter._group_norm,
    Tensor.expand: NormMeter._expand,
    **dict.fromkeys([Tensor.add, Tensor.mul, torch.add, torch.mul], NormMeter._elementwise),
}


def _lengths(parts: list[Gradients]) -> Tensor:
    """Return the norm of each example's gradient for one parameter, over all the places where it was used."""
    products = [part for part in parts if isinstance(part, Product)]
    if not products:
        return _row_lengths(_total([part.flatten(1) for part in parts if isinstance(part, Tensor)]))
    examples, groups, _, outputs = products[0].upstream.shape
    positions, width = sum(part.upstream.shape[2] for part in products), products[0].width
    gram_matrices_are_cheaper = positions * (width + outputs) < width * outputs
    budget = _VALUES_AT_ONCE["cuda" if products[0].upstream.is_cuda else "cpu"]
    # The chunks are of equal size, since each size costs the library a kernel of its own.
    count = math.ceil(examples / math.ceil(examples * groups * positions * width / budget))
    lengths = []
    for rows in (slice(first, first + count) for first in range(0, examples, count)):
        output_gradients, inputs = [part.upstream[rows] for part in products], [part.inputs(rows) for part in products]
        if positions == groups == 1:
            lengths.append(_row_lengths(output_gradients[0]) * _row_lengths(inputs[0]))
        elif gram_matrices_are_cheaper:
            upstream, patches = _joined(output_gradients), _joined(inputs)
            squares = (_widened(upstream @ upstream.mT) * (patches @ patches.mT)).sum((1, 2, 3))
            lengths.append(squares.clamp_min_(0).sqrt_())
        else:
            lengths.append(_row_lengths(_total([s.mT @ a for s, a in zip(output_gradients, inputs, strict=True)])))
    return _joined(lengths, dim=0)


def _bias_gradients(gradients: Tensor, centred: bool) -> Tensor:
    """A BatchNorm in train mode cancels any bias before it."""
    return torch.zeros_like(gradients) if centred else gradients


def _widened(values: Tensor) -> Tensor:
    """A forward pass may be in 16 bits, where sums that nearly cancel would lose everything."""
    return values.float() if values.element_size() < 4 else values


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], start=parts[0])


def _joined(parts: list[Tensor], dim: int = 2) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _row_lengths(values: Tensor) -> Tensor:
    return _widened(torch.linalg.vector_norm(values.flatten(1), dim=1))  # It sums in fp32 without making a copy.


def _linear_product(x: Tensor, upstream: Tensor, centred: bool) -> Product:
    x, upstream = _widened(x), _widened(upstream)
    x = x - x.mean(0) if centred else x
    inputs = x.reshape(len(x), 1, -1, x.shape[-1])
    return Product(upstream.reshape(len(x), 1, -1, upstream.shape[-1]), inputs.__getitem__, x.shape[-1])


def _convolution_product(
    x: Tensor, upstream: Tensor, centred: bool, kernel: torch.Size, options: Any, dtype: torch.dtype
) -> Product:
    """`centred` subtracts the batch's mean patch, which a BatchNorm that follows would cancel."""
    *per_axis, groups = options
    stride, padding, dilation = ([n, n] if isinstance(n, int) else [n[0], n[-1]] for n in per_axis)
    pixels = x.permute(0, 2, 3, 1)

    def windows(images: Tensor) -> Tensor:
        """Return a view shaped (examples, groups, rows, columns, kernel rows, kernel columns, channels)."""
        view = F.pad(images.to(dtype), (0, 0, padding[1], padding[1], padding[0], padding[0]))
        for axis in (0, 1):
            span = dilation[axis] * (kernel[axis] - 1) + 1
            view = view.unfold(axis + 1, span, stride[axis])[..., :: dilation[axis]]
        return torch.unflatten(view, 3, (groups, -1)).permute(0, 3, 1, 2, 5, 6, 4)

    every_window, mean = windows(pixels), None
    if centred:
        mean = windows(_widened(pixels).mean(0, keepdim=True)).flatten(4).flatten(2, 3).mean(2, keepdim=True)

    def patches(rows: slice) -> Tensor:
        # Copying first and subtracting afterwards is quicker than subtracting from the scattered view.
        copy = every_window[rows].clone(memory_format=torch.contiguous_format).flatten(4).flatten(2, 3)
        return copy if mean is None else copy.sub_(mean)

    by_position = upstream.to(dtype).flatten(2).unflatten(1, (groups, -1)).mT
    return Product(by_position, patches, math.prod(kernel) * x.shape[1] // groups)


def _per_channel(values: Tensor) -> Tensor:
    """Sum (examples, channels, …) over everything after the channels."""
    values = _widened(values)
    return values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values


def _broadcast(values: Tensor, shape: torch.Size) -> Tensor:
    """Sum each example's values down to the `shape` that was broadcast over them."""
    padded = (1,) * (values.ndim - len(shape)) + tuple(shape)
    return _widened(values).sum_to_size(len(values), *padded[1:])
