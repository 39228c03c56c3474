"""Hashing and copying a function as it is in memory, with the variables that it reads."""

import copy
import hashlib
import io
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _extract_code_globals

from bench.plugins.local_files import is_local, is_users_class
from bench.plugins.user_code import code_digest

_PLAIN = (bool, int, float, type(None))
_ALWAYS_OPENED = (list, dict, partial, MethodType, SimpleNamespace, staticmethod, classmethod, property)


class Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is the same in every process. Nobody can unpickle it.

    An ordinary pickle also holds line numbers, file names, memory addresses and the order of sets.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # The values are kept, or a later one could be given the same id.
        self._met: dict[int, tuple[int, Any]] = {}
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=4)

    def digest(self, value: Any) -> str:
        self.dump(value)
        return self._hash.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """Return what is pickled in place of `value`, or None to pickle it as it is."""
        if type(value) in _PLAIN or type(value) is bytes:
            return None
        # Pickle would refer back to a text or tuple that it has met, and Python shares those as it sees fit.
        if isinstance(value, str):
            return value.encode(errors="surrogatepass")
        if type(value) is tuple:
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(Hasher().digest(item) for item in value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, FunctionType | type | ModuleType):
            if id(value) in self._met:
                return self._met[id(value)][0]
            self._met[id(value)] = len(self._met), value
            return self.describe_module(value) if isinstance(value, ModuleType) else _definition(value)
        if isinstance(value, _ALWAYS_OPENED):
            return None
        return self.describe_object(value)

    def describe_module(self, module: ModuleType) -> Any:
        return [code_digest(f"{module.__file__}:_") if is_users_module(module) else module.__name__]

    def describe_object(self, value: Any) -> Any:
        classes = [kind.__name__ for kind in type(value).__mro__]
        if "Tensor" in classes and hasattr(value, "requires_grad"):  # Its pickle would hold its address and device.
            dense = value.detach().cpu().to_dense()
            return [str(value.dtype), (dense.double() if dense.is_floating_point() else dense).numpy()]
        if "Module" in classes or is_users_class(type(value)):
            return None
        if classes[0] == "device":  # A run may go on with other hardware.
            return ["device"]
        if "__wrapped__" in getattr(value, "__dict__", ()):  # A cached function would be pickled by its name alone.
            return [value.__wrapped__]
        try:
            cloudpickle.dump(value, SimpleNamespace(write=len), protocol=4)
        except Exception:  # An open file, a lock or a generator counts only by the plug-in's behaviour.
            return [type(value).__name__]
        return [type(value).__name__] if isinstance(value, io.IOBase) else None


def _definition(value: FunctionType | type) -> list[Any]:
    """Describe a user's function or class by its content, and a library's by its name."""
    if isinstance(value, FunctionType):
        if is_users_function(value):
            return sorted(parts_of(value).items())
        return [value.__module__, value.__qualname__, getattr(value, "__wrapped__", None)]
    if not is_users_class(value):
        return [value.__module__, value.__qualname__]
    members = [
        (name, member)
        for name, member in vars(value).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc"))
    ]
    return [value.__name__, value.__bases__, members]


def parts_of(function: FunctionType) -> dict[str, Any]:
    """Return the function's code and defaults, and by name the global and enclosing variables that it uses."""
    parts = {"<code>": function.__code__, "<defaults>": (function.__defaults__, function.__kwdefaults__)}
    return parts | vars(function) | _used_globals(function) | _enclosed(function)


def _used_globals(function: FunctionType) -> dict[str, Any]:
    names = _extract_code_globals(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _enclosed(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def is_users_function(function: FunctionType) -> bool:
    return not str(function.__module__).startswith("bench.") and is_local("", function.__code__.co_filename)


def is_users_module(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    return file.endswith(".py") and is_local(module.__name__, file)


def isolated_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy a callable with the variables that it uses, so that calling the copy leaves counters and logs alone.

    Classes, modules and whatever cannot be copied, such as an open file, stay shared.
    """
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, partial):
        arguments, keywords = isolated_copy(value.args, copies), isolated_copy(value.keywords, copies)
        return partial(isolated_copy(value.func, copies), *arguments, **keywords)
    if isinstance(value, FunctionType) and (is_users_function(value) or hasattr(value, "__wrapped__")):
        return _copy_of_function(value, copies)
    try:
        completed = dict(copies)  # A copy that fails would leave unfinished parts behind.
        copied = copy.deepcopy(value, completed)
    except Exception:
        return value
    copies.update(completed)
    return copied


def _copy_of_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    originals = function.__closure__ or ()
    cells = tuple(copies.setdefault(id(cell), CellType()) for cell in originals)
    namespace = copies.setdefault(id(function.__globals__), dict(function.__globals__))
    copied = copies[id(function)] = FunctionType(function.__code__, namespace, function.__name__, closure=cells)
    copied.__defaults__ = isolated_copy(function.__defaults__, copies)
    copied.__kwdefaults__ = isolated_copy(function.__kwdefaults__, copies)
    vars(copied).update(isolated_copy(vars(function), copies))
    for original, cell in zip(originals, cells, strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = isolated_copy(original.cell_contents, copies)
    if is_users_function(function):
        namespace.update({name: isolated_copy(value, copies) for name, value in _used_globals(function).items()})
    return copied
