"""Counting the passes that attack models make, so that a long search can show how far it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[int], None] | None] = ContextVar("listener", default=None)


@contextmanager
def counting_passes(listener: Callable[[int], None]) -> Iterator[None]:
    """Tell the listener of the passes, forward or backward, as they are made. A replayed CUDA graph goes uncounted."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def count_passes(passes: int) -> None:
    if listener := _listener.get():
        listener(passes)
