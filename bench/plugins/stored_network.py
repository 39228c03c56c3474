"""Storing a network that has no name to be built from, because a user's own loop returned it.

Its tensors are the checkpoint's usual weights. One more entry holds a pickle of all the rest: the layers, and the
user's classes and functions themselves, so that editing their files later cannot change the network. Unpickling can run
anything, so it needs consent.
"""

import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from bench.errors import ModelError
from bench.plugins.consent import refuse_unknown_pickle, remember_pickle
from bench.plugins.pickling import is_users_module
from bench.plugins.projects import local_modules
from bench.wording import cause

ENTRY = "bench:network"
_ARCH_ENDING = " (stored)"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_ANY_PYTHON = "any"
_NAME_IT = "name the network's class with --arch FILE.py:callable, which reads only the weights"


class WithMembers(nn.Module):
    """Registers the layers and tensors that a network keeps in plain lists, attributes or global variables.

    They are then saved and hashed with its weights, and `eval()` reaches them.
    """

    def __init__(self, network: nn.Module, layers: list[nn.Module], tensors: list[Tensor]) -> None:
        super().__init__()
        self.network, self.members = network, nn.ModuleList(layers)
        for number, tensor in enumerate(tensors):
            register: Any = self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer
            register(f"tensor{number}", tensor)

    def forward(self, x: Tensor) -> Any:
        return self.network(x)


def stored_arch(network: nn.Module) -> str:
    """Return what a card calls the network, in place of a name that builds it."""
    return type(network).__name__ + _ARCH_ENDING


def is_stored_arch(arch: str) -> bool:
    return arch.endswith(_ARCH_ENDING)


def with_all_registered(network: nn.Module) -> nn.Module:
    """Return the network, in a wrapper if its state dict lacks anything that it uses."""
    met = _pickled(network).met.values()
    registered = set(network.modules())
    layers = [layer for layer in met if isinstance(layer, nn.Module) and layer not in registered]
    saved = _names_by_id(WithMembers(network, layers, []))
    tensors = [tensor for tensor in met if isinstance(tensor, Tensor) and id(tensor) not in saved]
    return WithMembers(network, layers, tensors) if layers or tensors else network


def structure_entry(network: nn.Module) -> dict[str, Tensor]:
    """Return the entry to store beside the weights, and note this user's consent to it: it is their own code."""
    pickler = _pickled(network)
    # Compiled functions load only in the Python that compiled them.
    content = f"{_PYTHON if pickler.has_code else _ANY_PYTHON}\n".encode() + pickler.output.getvalue()
    remember_pickle(hashlib.sha256(content).hexdigest())
    return {ENTRY: torch.frombuffer(bytearray(content), dtype=torch.uint8)}


def consented_structure(weights: Mapping[str, Tensor], checkpoint: Path, trusted: bool) -> bytes:
    """Return a checkpoint's pickle, and refuse it without consent. Nothing in it is run."""
    if ENTRY not in weights or weights[ENTRY].dtype != torch.uint8:
        raise ModelError(f"{checkpoint} has lost the layers of its network. To open it, {_NAME_IT}.")
    content = weights[ENTRY].numpy().tobytes()
    refuse_unknown_pickle(hashlib.sha256(content).hexdigest(), checkpoint, trusted, otherwise=_NAME_IT)
    python, _, structure = content.partition(b"\n")
    if python.decode(errors="replace") not in (_PYTHON, _ANY_PYTHON):
        raise ModelError(
            f"{checkpoint} holds code for Python {python[:8].decode(errors='replace')}, and this is {_PYTHON}. "
            f"Use that Python, or {_NAME_IT}."
        )
    return structure


def rebuilt(structure: bytes, weights: Mapping[str, Tensor], checkpoint: Path) -> nn.Module:
    """Unpickle the network around copies of its weights."""
    try:
        network: nn.Module = _Unpickler(structure, weights).load()
    except Exception as error:
        raise ModelError(f"The network in {checkpoint} cannot be rebuilt ({cause(error)}).") from error
    return network


def without_structure(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.items() if name != ENTRY}


def _names_by_id(network: nn.Module) -> dict[int, str]:
    return {id(value): name for name, value in network.state_dict(keep_vars=True).items()}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a network without its tensors. Of a user's module it takes only the variables in `used_names`."""

    def __init__(self, network: nn.Module, used_names: set[str]) -> None:
        self.output, self.has_code = io.BytesIO(), False
        self.used_names = set(used_names)
        self.met: dict[int, nn.Module | Tensor] = {}
        self._tensor_names = _names_by_id(network)
        super().__init__(self.output, protocol=4)

    def persistent_id(self, value: Any) -> Any:
        """Return what is pickled in place of `value`, or None to pickle it as it is."""
        if isinstance(value, nn.Module | Tensor):
            self.met[id(value)] = value
        if isinstance(value, Tensor):
            name, is_parameter = self._tensor_names.get(id(value)), isinstance(value, nn.Parameter)
            return name, is_parameter, value.requires_grad, value.device.type
        # An absolute path would tell whoever gets the checkpoint its owner's name and folders.
        if isinstance(value, str | PurePath) and PurePath(value).is_absolute():
            is_a_path = str(value).endswith(".py") or os.path.exists(value)  # noqa: PTH110
            return [PurePath(value).name] if is_a_path and PurePath(value).name else None
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.has_code = True
            self.used_names.update(value.co_names, (text for text in value.co_consts if isinstance(text, str)))
        elif isinstance(value, ModuleType) and (is_users_module(value) or local_modules([value.__name__])):
            used = {name: part for name, part in vars(value).items() if name in self.used_names}
            return ModuleType, (value.__name__,), {name: used[name] for name in used if not name.startswith("__")}
        elif isinstance(value, nn.Module) and is_parametrized(value):  # Such a layer refuses to give its state.
            return object.__new__, (type(value),), vars(value)
        elif isinstance(value, functools._lru_cache_wrapper):  # It would be pickled by its name alone.
            return functools.cache, (value.__wrapped__,)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced[1]) > 2:
            # With its tracking id, loading a class would overwrite the methods of the user's live one.
            *definition, _tracking_id, extra = reduced[1]
            return reduced[0], (*definition, None, extra), *reduced[2:]
        return reduced


def _pickled(network: nn.Module) -> _Pickler:
    """Pickle again until no function turns up that may use a further variable of one of the user's modules."""
    used_names: set[str] = set()
    with _users_code_by_value():
        while True:
            pickler = _Pickler(network, used_names)
            pickler.dump(network)
            if pickler.used_names == used_names:
                return pickler
            used_names = pickler.used_names


@contextmanager
def _users_code_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    modules = {module for name, module in local_modules(list(sys.modules)).items() if name == module.__name__}
    modules = {module for module in modules if module.__name__ not in already}
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, weights: Mapping[str, Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._weights = weights
        self._made: dict[str, Tensor] = {}  # Tied weights stay one tensor.

    def persistent_load(self, stand_in: Any) -> Any:
        if len(stand_in) == 1:  # It is the last name of a path.
            return stand_in[0]
        name, is_parameter, requires_grad, device = stand_in
        if name not in self._made:
            # Moving the network later does not move a tensor in a plain attribute, so each goes back to where it was.
            is_here = torch.get_device_module(device).is_available()
            tensor = self._weights[name].to(device if is_here else "cpu", copy=True)
            self._made[name] = nn.Parameter(tensor, requires_grad) if is_parameter else tensor
        return self._made[name]

    def find_class(self, module: str, name: str) -> Any:
        """Refuse what only this process could import, so that the fault shows while the trained network is at hand."""
        if module == "__main__" or (module in sys.modules and is_users_module(sys.modules[module])):
            raise pickle.UnpicklingError(f"{name} can be pickled only by its name")
        return super().find_class(module, name)
