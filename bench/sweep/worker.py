"""A worker process: it takes jobs on standard input, reports on standard output, and ends when its sweep does."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import IO, Any

from bench.sweep.activity import Logged
from bench.sweep.cells import Cell
from bench.sweep.job import Job, perform

_SECONDS_BETWEEN_REPORTS = 0.5


def send(pipe: IO[bytes], message: Any) -> None:
    with suppress(OSError):  # the other end has died, which the reading side notices
        pickle.dump(message, pipe)
        pipe.flush()


def received(pipe: IO[bytes]) -> Iterator[Any]:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


class _Relayed(Logged):
    def __init__(self, cell: Cell, pipe: IO[bytes]) -> None:
        super().__init__(cell.log_path)
        self.pipe = pipe

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        unreported, reported = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal unreported, reported
            logged(amount)
            unreported += amount
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                send(self.pipe, ("advance", unreported))
                unreported, reported = 0, time.monotonic()

        send(self.pipe, ("task", (label, total, done)))
        with super().task(label, total, done) as logged:
            yield advance


def _listen(pipe: IO[bytes], jobs: SimpleQueue[tuple[Job, int]]) -> None:
    for message in received(pipe):
        jobs.put(message)
    # The pipe closes however the sweep ends, SIGKILL included. Every file is written so as to survive this.
    os._exit(0)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the sweep answers it
    # Private copies, since a user's code may read or print.
    orders, reports = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: SimpleQueue[tuple[Job, int]] = SimpleQueue()
    threading.Thread(target=_listen, args=(orders, jobs), daemon=True).start()
    while True:
        job, threads = jobs.get()
        job.cell.folder.mkdir(parents=True, exist_ok=True)
        with job.cell.log_path.open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        send(reports, ("done", perform(job, threads, _Relayed(job.cell, reports))))


if __name__ == "__main__":
    _serve()
