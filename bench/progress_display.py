"""Showing progress: bars on a terminal, one changing line in a notebook, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from bench.errors import UsageError
from bench.progress import SILENT, Progress


def as_progress(asked: Progress | bool | None) -> Progress:
    """Read the `progress` keyword of a public function. True shows the progress, and False shows nothing."""
    if isinstance(asked, Progress):
        return asked
    if asked not in (True, False, None):
        raise UsageError(f"progress cannot be {asked!r}. Give True or False.")
    if not asked:
        return SILENT
    if Console().is_jupyter:
        return _ChangingLine()
    return shown_on(Console(stderr=True, markup=False, emoji=False, highlight=False))


def shown_on(console: Console) -> Progress:
    return _Bars(console) if console.is_terminal else _Lines(console)


class _Counting(Progress):
    """Puts each task's count, and the time that is left, into words now and then."""

    seconds_between_counts: float

    def show_count(self, line: str) -> None:
        self.note(line)

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        began = reported = time.monotonic()
        at_first = done

        def advance(amount: int) -> None:
            nonlocal done, reported
            done, now = done + amount, time.monotonic()
            if now - reported > self.seconds_between_counts and at_first < done < total:
                left = timedelta(seconds=round((now - began) * (total - done) / (done - at_first)))
                self.show_count(f"{label}: {done:,} of {total:,}, about {left} left")
                reported = now

        yield advance


class _Lines(_Counting):
    seconds_between_counts = 30

    def __init__(self, console: Console) -> None:
        self.console = console

    def note(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)


class _ChangingLine(_Counting):
    """A notebook cannot move the cursor, as bars need. But it does overwrite a line after a carriage return."""

    seconds_between_counts = 0.5

    def __init__(self) -> None:
        self._count = ""

    def show_count(self, line: str) -> None:
        self._count = line.ljust(len(self._count))
        _write(f"\r{self._count}")

    def _erase_count(self) -> None:
        if self._count:
            _write(f"\r{' ' * len(self._count)}\r")
        self._count = ""

    def note(self, message: str) -> None:
        self._erase_count()
        _write(f"{message}\n")

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        try:
            with super().task(label, total, done) as advance:
                yield advance
        finally:
            self._erase_count()


def _write(text: str) -> None:
    """Write to standard output, because a notebook paints standard error red."""
    sys.stdout.write(text)
    sys.stdout.flush()


class _Bars(_Lines):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
        )

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        task = self._bars.add_task(label, total=total, completed=done)
        self._bars.start()
        try:
            yield lambda amount: self._bars.advance(task, amount)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()
