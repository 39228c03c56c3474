"""What a network's Python can read besides its input and weights. A copy or a trace of the network would freeze it."""

import inspect
import random
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.plugins.local_files import is_users_class
from bench.plugins.pickling import Hasher, is_users_module

_BOOKKEEPING = frozenset(vars(nn.Module()))
_STATELESS = ("torch.nn.", "bench.models.")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
# Larger values count by their identity, because the state is read before every update.
_SMALL_TENSOR, _SMALL_ARRAY = 16, 4096


def python_state(model: nn.Module) -> list[Any]:
    """Return a value that changes whenever a layer's attribute does, or a variable that the user's code reads."""
    plain, unusual = list[Any](), list[Any]()
    for layer in model.modules():
        # Tracing stores its constants on the layer.
        names = [name for name in vars(layer) if name not in _BOOKKEEPING and not name.startswith("_tensor_constant")]
        attributes = [vars(layer)[name] for name in names]
        plain += [id(layer), *(value for value in attributes if isinstance(value, _PLAIN))]
        if type(layer).__module__.startswith(_STATELESS):
            unusual += [value for value in attributes if callable(value) or isinstance(value, Tensor)]
        else:
            unusual += [type(layer), *attributes]
    return [*plain, _StateHasher(model).digest(unusual)] if unusual else plain


def hooks_state(model: nn.Module) -> str:
    """Return a value that changes whenever a forward hook does, or a variable that one reads."""
    hooks = [[*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()] for layer in model.modules()]
    return _StateHasher(model).digest(hooks)


def generators_state() -> list[Any]:
    """Return the state of the global random generators."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [random.getstate(), *map(_generator_state, [np.random, torch.default_generator, *on_gpus])]


class _StateHasher(Hasher):
    """A quick hasher whose digests mean something only within this process."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._described = {id(layer): layer for layer in model.modules()}

    def describe_module(self, module: ModuleType) -> Any:
        variables = vars(module) if is_users_module(module) else {}
        return [value for name, value in variables.items() if not name.startswith("__")]

    def describe_object(self, value: Any) -> Any:
        if id(value) in self._described:
            return id(value)
        self._described[id(value)] = value
        if isinstance(value, Tensor):
            if value.is_cpu and value.numel() <= _SMALL_TENSOR:
                return repr(value.tolist())
            return [id(value), 0 if value.is_inference() else value._version]
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes() if value.size <= _SMALL_ARRAY else id(value)
        if isinstance(value, _GENERATORS):
            return _generator_state(value)
        if inspect.isgenerator(value):
            return list(inspect.getgeneratorlocals(value).values())
        if isinstance(value, Iterator | bytearray):  # A counter shows its state.
            return repr(value)
        if isinstance(value, tuple | deque):
            return list(value)
        if isinstance(value, nn.Module) or is_users_class(type(value)) or type(value).__name__.endswith("Namespace"):
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            return [type(value), *(getattr(value, name, None) for name in names)]
        return id(value)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return repr(generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state())
