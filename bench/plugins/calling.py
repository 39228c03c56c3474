"""Calling a plug-in with its parameters and its context, and saying where it went wrong."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.errors import BenchError, RunError, UsageError, out_of_memory
from bench.plugins.local_files import is_local
from bench.plugins.naming import Plugin
from bench.plugins.pickling import isolated_copy
from bench.plugins.user_code import load_callable, project_needed_by_calls
from bench.wording import cause, did_you_mean, dimensions, listing

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from bench.threats import Threat

LOSS = ("model", "x", "x_adv", "y")
ATTACK = ("model", "x", "y", "threat")
OUTER = ("model", "losses")
TRAINER = ("x", "y", "threat")
_PACKAGE = Path(__file__).parents[1]
_OURS = tuple(
    str(path) for part in ("", "attacks", "models") for path in (_PACKAGE / part, (_PACKAGE / part).resolve())
)


@dataclass(frozen=True)
class Context:
    """A plug-in gets this by naming a parameter `context`. The defaults are those of an evaluation."""

    threat: Threat
    indices: Tensor  # The numbers of this batch's examples, each below `examples`.
    examples: int
    classes: int
    generator: Generator
    state: dict[str, Any] = field(default_factory=dict)
    epoch: int = 0  # Training counts from 1.
    progress: float = 1.0  # The share of training's updates that have been made.
    repeat: bool = False  # This is a further call on the same batch, for AWP or an outer step.


class Bound:
    """A plug-in, loaded and checked against the positional `arguments` that it is going to get."""

    def __init__(self, plugin: Plugin, arguments: Sequence[str]) -> None:
        self.plugin = plugin
        self._function = plugin.function or load_callable(plugin.target)
        self._project = None if plugin.function else project_needed_by_calls(plugin.target)
        others = self._other_parameters(arguments)
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in others)
        named = (parameter for parameter in others if parameter.kind != parameter.VAR_KEYWORD)
        self.keywords = {parameter.name: parameter for parameter in named}
        self.takes_context = self.keywords.pop("context", None) is not None

    def _other_parameters(self, arguments: Sequence[str]) -> list[inspect.Parameter]:
        """List the parameters that the positional arguments leave open."""
        signature = inspect.signature(getattr(self._function, "forward", self._function))
        message = f"{self.where} must take ({', '.join(arguments)}), and then any keywords."
        if arguments == LOSS and tuple(signature.parameters)[: len(TRAINER)] == TRAINER:
            message += f" A whole training loop is given as trainer={self.plugin.target}."
        mismatch = UsageError(message)
        try:
            taken = signature.bind_partial(*arguments).arguments
        except TypeError:
            raise mismatch from None
        if "context" in taken:
            raise mismatch
        left = (parameter for name, parameter in signature.parameters.items() if name not in taken)
        return [parameter for parameter in left if parameter.kind != parameter.VAR_POSITIONAL]

    def takes(self, parameter: str) -> bool:
        return parameter in self.keywords or (self._takes_any and parameter != "context")

    def checked(self) -> Bound:
        """Refuse a value for a parameter that the function lacks, and the lack of a value that it needs."""
        for name in self.plugin.parameters:
            if not self.takes(name):
                hint = did_you_mean(name, self.keywords) or f" It has {listing(list(self.keywords)) or 'none'}."
                raise UsageError(f"{self.where} has no parameter {name!r}.{hint}")
        for name, parameter in self.keywords.items():
            if parameter.default is parameter.empty and name not in self.plugin.parameters:
                raise UsageError(f"{self.where} needs a value for {name}, as in {self.plugin.target}:{name}=1.")
        return self

    def copy(self) -> Bound:
        """Return a copy whose calls leave this one's counters and logs alone."""
        copied = copy.copy(self)
        copied._function = isolated_copy(self._function)
        return copied

    @property
    def where(self) -> str:
        """Name the plug-in, with the file and line that define it."""
        function = self._function.func if isinstance(self._function, partial) else self._function
        function = function if hasattr(function, "__name__") else getattr(function, "forward", type(function).__call__)
        code = getattr(inspect.unwrap(function), "__code__", None)
        return f"{self.plugin.name} ({code.co_filename}, line {code.co_firstlineno})" if code else self.plugin.label

    def __call__(self, *arguments: Any, context: Callable[[], Context]) -> Any:
        extra = {"context": context()} if self.takes_context else {}
        try:
            with self._project.importing() if self._project else nullcontext():
                return self._function(*arguments, **self.plugin.parameters, **extra)
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
            if isinstance(error, BenchError) or out_of_memory(error) or not frames:
                raise
            place = f"{frames[-1].filename}, line {frames[-1].lineno}"
            raise RunError(f"{self.plugin.label} failed in {place}, with {cause(error)}.") from error

    def points(self, found: Any, x: Tensor, *, finite: bool = True) -> Tensor:
        """Check what an attack returned, and make it a tensor like `x`. The test for NaN waits for the device."""
        import torch

        if not isinstance(found, torch.Tensor) or found.shape != x.shape:
            raise UsageError(
                f"{self.where} must return one point per example, {dimensions(x.shape)} like x; it gave {shown(found)}."
            )
        if finite and not found.isfinite().all():
            raise RunError(f"{self.where} returned points that are NaN or infinite.")
        return found.detach().to(x)


def shown(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if hasattr(value, "requires_grad") else type(value).__name__


def _is_users(file: str) -> bool:
    return is_local("", file) and not any(Path(file).is_relative_to(folder) for folder in _OURS)
