"""How long work tells its caller what is going on. This base class says nothing; the command line's does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    def note(self, message: str) -> None:
        """One line worth reading."""

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """A countable piece of work; call what this yields with each amount completed."""
        yield lambda amount: None


SILENT = Progress()
