"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any

from rich import progress as bars
from rich.console import Console

from bench.progress import Progress

_SECONDS_BETWEEN_LINES = 30


def leads() -> bool:
    """Say whether this process reports. Under torchrun only the first one does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"


def output_console(as_json: bool) -> Console:
    """Return the console for a command's final output. Users' names pass through it, so it reads no markup."""
    return Console(stderr=as_json, markup=False, emoji=False, highlight=False, quiet=not leads())


def print_json(content: Any) -> None:
    if leads():
        print(json.dumps(content))


@contextmanager
def reporting() -> Iterator[Progress]:
    """Show progress on standard error, and send there whatever a library or the user's model prints."""
    console = output_console(as_json=True)
    with redirect_stdout(sys.stderr):
        yield _Bars(console) if console.is_terminal else _Lines(console)


class _Lines(Progress):
    def __init__(self, console: Console) -> None:
        self.console = console

    def note(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        began = reported = time.monotonic()
        at_first = done

        def advance(amount: int) -> None:
            nonlocal done, reported
            done, now = done + amount, time.monotonic()
            if now - reported > _SECONDS_BETWEEN_LINES and at_first < done < total:
                left = timedelta(seconds=round((now - began) * (total - done) / (done - at_first)))
                self.note(f"{label}: {done:,} of {total:,}, about {left} left")
                reported = now

        yield advance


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
