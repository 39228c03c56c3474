"""What every figure does: it declares its flags, and it measures, stores and describes itself.

The command line reads the flags before torch is loaded. So a figure imports torch and Matplotlib inside its methods.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from bench.records.result import Result
from bench.settings import Parser, setting

if TYPE_CHECKING:
    from bench.evaluation.measurement import Measurement
    from bench.evaluation.settings import EvalSettings
    from bench.evaluation.target import Target
    from bench.progress import Progress

ResultFields = dict[str, Any]


def figure_flag(default: Any, parse: Parser, help: str, *, path: bool = False) -> Any:
    """Declare a flag of `bench eval`. It only adds work, so finished batches are reused with or without it."""
    return setting(default, parse, help, "profile", path=path, affects="scope")


@dataclass(frozen=True)
class FigureTable:
    """A table for the terminal. The first column names the rows, and the others hold numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass
class Figure:
    """A subclass's fields are its flags, and also keywords of `bench.evaluate`.

    An evaluation calls `check_files`, `prepare`, `search` and `measure` in that order. Only `measure` must be written.
    The class methods describe a finished result, and return nothing for one that lacks the figure.
    """

    key: ClassVar[str]  # Its name in a result's `seconds` and `notes`.
    title: ClassVar[str]  # The same name as the terminal shows it.
    result_field: ClassVar[str]  # The field of `Result` that stores it.
    picture: ClassVar[str | None] = None  # The word in the file name of what `draw` draws.
    serves_one_evaluation: ClassVar[bool] = False  # Its flags make no sense for several models or threats.
    # A new figure leaves this off, so that results without the figure keep their file names.
    absence_is_in_identity: ClassVar[bool] = False

    @classmethod
    def from_settings(cls, settings: object) -> Self:
        return cls(**{flag.name: getattr(settings, flag.name) for flag in fields(cls)})

    def is_asked(self) -> bool:
        return any(getattr(self, flag.name) != flag.default for flag in fields(self))

    def check_files(self) -> None:
        """Refuse a mistake that shows before any model is loaded."""

    def prepare(self, target: Target, settings: EvalSettings, progress: Progress) -> None:
        """Get ready for this model, or refuse it, before any attack runs."""

    def passes(self, target: Target, correct: int) -> int:
        """Estimate its cost in passes, given how many examples the model classifies correctly."""
        return 0

    def seconds(self, survivors: int) -> float:
        """Estimate the time of any work that is not passes of the model, given how many examples survive."""
        return 0.0

    def search(self, measurement: Measurement) -> None:
        """Run any attack whose breaks count toward the best known accuracy."""

    def measure(self, measurement: Measurement) -> ResultFields:
        """Return the fields of the result that it fills. By now the best known accuracy is final."""
        raise NotImplementedError

    @classmethod
    def identity(cls, result: Result) -> list[object]:
        """Return what it adds to the hash in the result's file name."""
        found = getattr(result, cls.result_field)
        return [found] if found is not None or cls.absence_is_in_identity else []

    @classmethod
    def sentence(cls, result: Result) -> str | None:
        """Return a sentence to print under the robust accuracy."""
        return None

    @classmethod
    def table(cls, result: Result) -> FigureTable | None:
        """Return a table to print above the attacks."""
        return None

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        """Return its keys for the short JSON that lists several evaluations."""
        return {}

    @classmethod
    def draw(cls, result: Result, path: Path) -> None:
        """Save its `picture` at this path."""
