"""Naming the step of a user's model that an attack had to get past, as in "Jpeg.prepare at defences.py:58".

These functions only describe. Each watches a pass or a few, and gives "" where it cannot tell.
"""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from bench.attacks.attack_model import Network
from bench.attacks.bpda import Bpda, kind_of
from bench.attacks.modes import seeded
from bench.attacks.surrogates import InnerLogits, Surrogate
from bench.threats.tensors import length, unit
from bench.wording import listing

_MOST_NAMED = 3
_OTHER_DIRECTION = 0.15  # Two gradients of length one that are this far apart lead different ways.
# A model may seldom draw anything else, so it is run up to this many times.
_MOST_DRAWS = 16
_VALUES_COMPARED = 4096


@dataclass(frozen=True)
class _Call:
    """A call of torch's function `name`, from the user's `function`. That is empty if only torch's layers ran."""

    name: str
    function: str = ""
    line: str = ""
    cuts: bool = False  # Its input has a gradient, and its output has none.

    def __str__(self) -> str:
        return f"{self.function} at {self.line}" if self.function else f"torch's {self.name}"


def with_steps_named(surrogate: Surrogate, model: Network, x: Tensor) -> Surrogate:
    """Return the surrogate with the names of the steps that it gets past, which its description then uses."""
    with suppress(Exception), seeded(0):  # A model may object to being watched in any way.
        if surrogate.bridges:
            surrogate = replace(surrogate, bridged_steps=_bridged_steps(surrogate, model, x))
        if surrogate.inner_logits is not None:
            watcher = _AfterTheLogits(len(x), surrogate.classes, surrogate.inner_logits)
            with torch.no_grad():
                Surrogate().run(model, x, watcher)
            surrogate = replace(surrogate, last_step=_named(watcher.later_calls[:1]))
    return surrogate


def random_step(model: Network, x: Tensor) -> str:
    """Name the first step whose output differs between runs on the same input."""

    def outputs() -> list[tuple[_Call, Tensor]]:
        with torch.no_grad(), _Outputs() as watcher:
            Surrogate().run(model, x, None)
        return watcher.outputs

    with suppress(Exception):  # A model may object to being watched in any way.
        first, earliest = outputs(), []
        for _ in range(_MOST_DRAWS):
            for position, ((call, values), (other_call, others)) in enumerate(zip(first, outputs(), strict=False)):
                if call != other_call or values.shape != others.shape or not _close(values, others):
                    earliest.append(position)
                    break
        return str(first[min(earliest)][0]) if earliest else ""
    return ""


def _close(first: Tensor, second: Tensor) -> bool:
    """Allow for a GPU's kernels, which may round differently each time."""
    return torch.allclose(first, second, atol=1e-5 * float(first.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)


def _bridged_steps(surrogate: Surrogate, model: Network, x: Tensor) -> str:
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        bpda = _WatchedBpda(leaf, surrogate.bridges == "everywhere", surrogate.forced)
        surrogate.run(model, leaf, None, bpda)
    return _named(bpda.culprits)


def _named(calls: Iterable[_Call]) -> str:
    """List the first call in each of the user's functions. Torch's own layers are named only for want of any."""
    first_in: dict[str, _Call] = {}
    for call in calls:
        first_in.setdefault(call.function, call)
    named = [call for call in first_in.values() if call.function] or list(first_in.values())
    return listing([str(call) for call in named[:_MOST_NAMED]]) if named else ""


def _call_of(func: Any) -> _Call:
    """Find the innermost frame of the model's that belongs neither to torch nor to this package."""
    name, frame = getattr(func, "__name__", ""), inspect.currentframe()
    while frame and frame.f_code is not Surrogate.run.__code__:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "bench"):
            function = frame.f_code.co_qualname.removesuffix(".<locals>.<listcomp>").rpartition("<locals>.")[2]
            return _Call(name, function, f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        frame = frame.f_back
    return _Call(name)


class _WatchedBpda(Bpda):
    """Collects in `culprits` the calls whose gradient it replaces by another."""

    def __init__(self, x: Tensor, everywhere: bool, forced: bool) -> None:
        super().__init__(x, everywhere, forced)
        self.culprits: list[_Call] = []
        self._calls: list[_Call] = []
        self._calls_before = WeakIdKeyDictionary()  # For each trusted tensor, how many calls preceded it.
        self._was_forcing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = _call_of(func)
        sizes = [value.numel() for value in tree_leaves(args) if isinstance(value, Tensor) and value.requires_grad]
        is_forcing = self._forced and not torch.is_grad_enabled()
        output = super().__torch_function__(func, types, args, kwargs)
        if not isinstance(output, Tensor | np.ndarray):
            return output
        if sizes:
            if kind_of(call.name) == "rounding" or (is_forcing and not self._was_forcing):
                self.culprits.append(call)
            self._was_forcing = is_forcing
        if not (isinstance(output, Tensor) and output in self._calls_before):
            loses_gradient = isinstance(output, np.ndarray) or not (output.requires_grad or output.dtype == torch.bool)
            self._calls.append(replace(call, cuts=loses_gradient and int(np.prod(output.shape)) in sizes))
        return output

    def trust(self, value: Tensor) -> Tensor:
        self._calls_before[value] = len(self._calls)
        return super().trust(value)

    def bridge(self, value: Tensor, source: Tensor, slope: Tensor) -> Tensor:
        if _changes_the_gradient(value, source, slope):
            between = self._calls[self._calls_before.get(source, 0) :]
            self.culprits += [call for call in between if call.cuts][:1] or between
        return super().bridge(value, source, slope)


def _changes_the_gradient(value: Tensor, source: Tensor, slope: Tensor) -> bool:
    """Say whether a bridge matters. One over a plain normalisation, for example, does not."""
    if not value.requires_grad:
        return True
    sent = torch.randn_like(value)
    (true,) = torch.autograd.grad(value, source, sent, retain_graph=True, materialize_grads=True)
    return bool(length(unit(true.nan_to_num()) - unit(slope * sent)).median() > _OTHER_DIRECTION)


class _AfterTheLogits(InnerLogits):
    """Lets the model run on past its inner logits number `which`, and collects the calls that follow."""

    def __init__(self, examples: int, width: int, which: int) -> None:
        super().__init__(examples, None, width)
        self._logits_number = which
        self.later_calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_later = len(self.seen) > self._logits_number
        output = super().__torch_function__(func, types, args, kwargs)
        if is_later:
            self.later_calls.append(_call_of(func))
        return output


class _Outputs(TorchFunctionMode):
    """Keeps some values of every call's output."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[tuple[_Call, Tensor]] = []

    def __enter__(self) -> "_Outputs":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, call = func(*args, **kwargs or {}), _call_of(func)
        # An empty tensor holds whatever the memory did.
        if isinstance(output, Tensor) and output.numel() and "empty" not in call.name:
            values = output.detach().flatten()[:: 1 + output.numel() // _VALUES_COMPARED]
            self.outputs.append((call, values.to(torch.float32, copy=True)))
        return output
