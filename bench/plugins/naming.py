"""How a plug-in is spelled: `FILE.py:callable:key=value,key=value`. Nothing here imports torch or the user's code."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from bench.errors import UsageError

_SPEC = re.compile(r"(?P<location>.+?\.py|[\w.]+):(?P<name>[\w.]+)(?::(?P<parameters>.*))?", re.IGNORECASE)
_PARAMETER = re.compile(r"""\s*(\w+)\s*=\s*('[^']*'|"[^"]*"|.+?)\s*(?:[,:](?=\s*\w+\s*=)|,?$)""")
_OTHER_KINDS = ("timm:", "torchvision:", "torchattacks:", "robustbench:", "hf:", "transfer:")
_WORDS = {"true": True, "false": False, "none": None}


class Plugin(str):
    """A spec in its one spelling, so that it is stored and compared as the text that it is."""

    location: str
    name: str
    parameters: dict[str, Any]
    function: Callable[..., Any] | None  # A function that was passed from Python needs no import.

    def __new__(
        cls, location: str, name: str, parameters: Mapping[str, Any], function: Callable[..., Any] | None = None
    ) -> Self:
        parameters = dict(sorted(parameters.items()))
        self = super().__new__(cls, ":".join(filter(None, [location, name, _listed(parameters)])))
        self.location, self.name, self.parameters, self.function = location, name, parameters, function
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Plugin, (self.location, self.name, self.parameters, self.function)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def target(self) -> str:
        """Return the spec without its parameters."""
        return f"{self.location}:{self.name}"

    @property
    def short_target(self) -> str:
        return f"{PureWindowsPath(self.location).name}:{self.name}"

    @property
    def label(self) -> str:
        """Return the spec without folders, which differ between machines."""
        paths = {key: PureWindowsPath(value) for key, value in self.parameters.items() if isinstance(value, str)}
        names = {key: path.name for key, path in paths.items() if path.anchor}
        return str(Plugin(PureWindowsPath(self.location).name, self.name, self.parameters | names))

    @property
    def is_file(self) -> bool:
        """Say whether the spec names a file, as opposed to a module."""
        return self.location.lower().endswith(".py")

    def given(self, parameters: Mapping[str, Any]) -> "Plugin":
        """Return the plug-in with these parameters added."""
        values = {
            key: parameter_value(value) if isinstance(value, str) else _literal(key, value)
            for key, value in parameters.items()
        }
        return Plugin(self.location, self.name, self.parameters | values, self.function)

    def beside(self, folder: Path) -> "Plugin":
        """Return the plug-in with its file taken as relative to `folder`."""
        if not self.is_file:
            return self
        return Plugin(str(folder / Path(self.location).expanduser()), self.name, self.parameters, self.function)


def is_own(value: object) -> bool:
    """Say whether a setting's value is a user's plug-in, and not a built-in name."""
    return callable(value) or ":" in str(value) or str(value).strip().lower().endswith(".py")


def plugin_in(value: object) -> Plugin | None:
    """Return the plug-in that `value` names. A built-in name, timm:NAME or a path gives None."""
    if isinstance(value, str) and ":" in value and not value.strip().lower().startswith(_OTHER_KINDS):
        with suppress(UsageError):
            return plugin_from(value)
    return None


def plugin_from(value: object) -> Plugin:
    """Make a plug-in from a spec, a function, a partial or a callable object."""
    if isinstance(value, Plugin):
        return value
    if callable(value):
        return _passed(value)
    spec = str(value).strip()
    if not (parts := _SPEC.fullmatch(spec)):
        if spec.lower().endswith(".py"):
            raise UsageError(f"Name the function too, as in {spec}:my_loss.")
        raise UsageError("Write FILE.py:callable, or FILE.py:callable:key=value,key=value.")
    rest, parameters = parts["parameters"] or "", {}
    while rest:
        if not (found := _PARAMETER.match(rest)):
            raise UsageError(f"Write each parameter as key=value, which {rest!r} is not.")
        if found[1] in parameters:
            raise UsageError(f"It gives {found[1]} twice.")
        parameters[found[1]], rest = parameter_value(found[2]), rest[found.end() :]
    return Plugin(parts["location"], parts["name"], parameters)


def _passed(function: Callable[..., Any]) -> Plugin:
    inner, parameters = function, {}
    if isinstance(function, partial):
        inner = function.func
        for key, value in function.keywords.items():
            with suppress(UsageError):  # Such a value has no spelling, and counts as code.
                parameters[key] = _literal(key, value)
    named = inspect.unwrap(inner) if hasattr(inner, "__name__") else type(inner)
    file = getattr(getattr(named, "__code__", None), "co_filename", "")
    location = file if file.endswith(".py") and Path(file).is_file() else named.__module__ or "__main__"
    if Path(file).parent.name.startswith("ipykernel"):  # A notebook's cell has a new file name in every kernel.
        location = "__main__"
    return Plugin(location, named.__name__.strip("<>"), parameters, function)


def parameter_value(text: str) -> Any:
    """Read a word such as true, a Python literal or a fraction. Anything else stays text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    with suppress(ValueError, ZeroDivisionError):
        return fraction(text)
    return text


def fraction(text: str) -> float:
    """Read a decimal, or a fraction such as 8/255."""
    top, slash, bottom = text.partition("/")
    return float(top) / float(bottom) if slash else float(top)


def _literal(key: str, value: Any) -> Any:
    if getattr(value, "shape", None) == () and not getattr(value, "requires_grad", False):
        value = value.item()  # It may come from numpy.linspace, for example.
    if not isinstance(value, str | float | int | list | tuple | None) or parameter_value(repr(value)) != value:
        raise UsageError(f"The parameter {key} cannot be {value!r}: give a number, text, true, false or a list.")
    return value


def _listed(parameters: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={_spelled(value)}" for key, value in parameters.items())


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return repr(value).replace(", ", ",")
    needs_no_quotes = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and parameter_value(value) == value
    return str(value) if needs_no_quotes else repr(value)
