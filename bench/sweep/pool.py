"""Jobs spread over worker processes on this machine."""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

from bench.progress import Progress
from bench.sweep.job import Failure, Job
from bench.sweep.machine import Layout
from bench.sweep.worker import received, send

Events = SimpleQueue[tuple["_Worker", str, Any]]


class _Worker:
    """A fresh interpreter: multiprocessing would run the caller's script again, and a fork cannot use CUDA."""

    def __init__(self, gpu: str | None, threads: int, events: Events) -> None:
        self.gpu, self.threads, self.bar = gpu, threads, ExitStack()
        self.advance: Callable[[int], None] = lambda amount: None
        environment = {
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),  # or each worker starts a compiler process per core
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": str(threads),
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "bench.sweep.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
        )
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()

    def _listen(self, events: Events) -> None:
        assert self.process.stdout
        with self.process.stdout as reports:
            for kind, content in received(reports):
                events.put((self, kind, content))
        events.put((self, "died", None))

    def give(self, job: Job) -> None:
        assert self.process.stdin
        send(self.process.stdin, (job, self.threads))

    def stop(self) -> None:
        assert self.process.stdin
        self.bar.close()
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()


def run_locally(
    jobs: Sequence[Job], layout: Layout, progress: Progress
) -> Generator[tuple[Job, Failure | None], None, None]:
    """Yields each job as it ends."""
    waiting, events = deque(jobs), Events()
    busy: dict[_Worker, Job] = {}

    def assign(worker: _Worker) -> None:
        busy[worker] = waiting.popleft()
        worker.give(busy[worker])

    try:
        for gpu in layout.gpus[: len(jobs)]:
            assign(_Worker(gpu, layout.threads, events))
        while busy:
            worker, kind, content = events.get()
            if worker not in busy:
                continue
            job = busy[worker]
            if kind == "advance":
                worker.advance(content)
                continue
            worker.bar.close()
            if kind == "task":
                label, total, done = content
                worker.advance = worker.bar.enter_context(progress.task(f"{job.cell.name}: {label}", total, done))
                continue
            failure = content if kind == "done" else _death(worker.process.wait(), job)
            if waiting and not (failure and failure.spoils_process):
                assign(worker)
            else:
                worker.stop()
                del busy[worker]
                if waiting:
                    assign(_Worker(worker.gpu, layout.threads, events))
            yield job, failure
    finally:
        for worker in busy:
            worker.stop()


def _death(status: int, job: Job) -> Failure:
    cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
    hint = "If memory ran out, use fewer --workers." if status == -9 else f"See {job.cell.log_path}."
    return Failure(f"Its worker process died ({cause}). {hint}", spoils_process=True)
