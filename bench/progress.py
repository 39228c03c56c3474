"""Long work reports to its caller through a `Progress`. This base class is silent; the command line's prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    def note(self, message: str) -> None:
        """Tell the user one line that is worth reading."""

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Begin a piece of work of `total` units. Call the function that this yields with each amount completed."""
        yield lambda amount: None


SILENT = Progress()
