"""Jobs spread over worker processes, which share this machine's GPUs and cores."""

import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.progress import Progress
from bench.sweep.job import Failure, Job, perform
from bench.sweep.status import Logged, read_status
from bench.wording import counted


@dataclass(frozen=True)
class Allocation:
    device: str
    gpus: list[str | None]  # For each worker, the one GPU that it sees. None leaves its view alone.
    threads: int  # Each worker has this many.


def allocate(device: str | None, workers: int | None, side_by_side: int = 1) -> Allocation:
    """Place `workers` on each GPU, or on the CPU, but no more than there are cores.

    Without a number, a GPU gets one. A CPU gets one for each run that can always go `side_by_side`, because two runs
    on a thread each end sooner than two in turn on both.

    The threads do not depend on how many cells are left, so that a resumed sweep computes what an unbroken one does.
    """
    import loky
    import torch

    from bench.hardware.devices import choose_device

    chosen, cores = choose_device(device), loky.cpu_count()
    visible: Sequence[str | None] = [None]
    if chosen.type == "cuda" and ":" not in (device or ""):
        # A worker's CUDA_VISIBLE_DEVICES replaces ours, and does not index into it.
        count, ours = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = [name.strip() for name in ours.split(",")][:count] if ours else list(map(str, range(count)))
    workers = workers or (min(side_by_side, torch.get_num_threads()) if chosen.type == "cpu" else 1)
    gpus = [*visible] * min(workers, max(1, cores // len(visible)))
    return Allocation(str(chosen), gpus, max(1, min(cores, torch.get_num_threads()) // len(gpus)))


class Workers:
    """The worker processes start when first needed, and stay until `close`, since loading torch takes seconds."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation, self.lanes = allocation, len(allocation.gpus)
        self._workers = [_Worker(gpu, allocation.threads) for gpu in allocation.gpus]
        self._earlier_threads = set(threading.enumerate())

    def describe(self, jobs: int) -> str:
        workers, device = min(jobs, self.lanes), self.allocation.device
        gpus = len(set(self.allocation.gpus[:workers]))
        place = f"{gpus} GPUs" if gpus > 1 else "the CPU" if device == "cpu" else device
        each = " each" if workers > 1 else ""
        return f"{counted(workers, 'worker')} on {place}, with {counted(self.allocation.threads, 'thread')}{each}"

    def run(self, jobs: Sequence[Job], progress: Progress) -> Generator[tuple[Job, Failure | None], None, None]:
        """Yield each job as it ends."""
        waiting, idle, busy = deque(jobs), deque(self._workers), dict[Future[Failure | None], tuple[_Worker, Job]]()
        while waiting or busy:
            while waiting and idle:
                worker, job = idle.popleft(), waiting.popleft()
                busy[worker.start(job)] = worker, job
            ended, _ = wait(busy, timeout=1, return_when=FIRST_COMPLETED)
            for future, (worker, job) in list(busy.items()):
                if future in ended:
                    idle.append(busy.pop(future)[0])
                    yield job, worker.finish(job, future)
                else:
                    worker.show(job, progress)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        # A pool does not wait for the thread that feeds its queue. If Python exits while that thread is freeing
        # its semaphores, loky reports them as leaked.
        for thread in set(threading.enumerate()) - self._earlier_threads:
            if thread.name == "QueueFeederThread":
                thread.join(timeout=5)


class _Worker:
    """A pool of one process, so that it has its own GPU, and its death fails one cell."""

    def __init__(self, gpu: str | None, threads: int) -> None:
        self.gpu, self.threads = gpu, threads
        self._pool: Any = None
        self._output: _Output | None = None
        self._bar, self._task, self._done = ExitStack(), "", 0
        self._advance: Callable[[int], None]

    def start(self, job: Job) -> Future[Failure | None]:
        import loky

        if self._pool is None:
            # loky replaces a process whose memory has grown, as any cell's does, and says so.
            warnings.filterwarnings("ignore", message="A worker (stopped|was restarted) while some jobs")
            # Without the second, each worker starts a compiler process for every core.
            environment = dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], str(self.threads))
            environment |= {"CUDA_VISIBLE_DEVICES": self.gpu} if self.gpu else {}
            self._pool = loky.ProcessPoolExecutor(1, initializer=_serve, initargs=[os.getpid()], env=environment)
        self._output = _Output(job)
        future: Future[Failure | None] = self._pool.submit(_perform_into_file, job, self.threads, self._output.file)
        return future

    def show(self, job: Job, progress: Progress) -> None:
        """Bring the cell's log and its progress bar up to date."""
        if self._output:
            self._output.copy_to_log()
        if "task_total" not in (status := read_status(job.cell.folder)):
            return
        if status["task"] != self._task:
            self._bar.close()
            self._task, self._done = status["task"], status["task_done"]
            bar = progress.task(f"{job.cell.short_name}: {self._task}", status["task_total"], self._done)
            self._advance = self._bar.enter_context(bar)
        self._advance(status["task_done"] - self._done)
        self._done = status["task_done"]

    def finish(self, job: Job, future: Future[Failure | None]) -> Failure | None:
        from loky import BrokenProcessPool

        self._close_job()
        try:
            failure = future.result()
        except BrokenProcessPool:
            message = f"Its worker process died. If memory ran out, use fewer --workers. See {job.cell.log_path}."
            failure = Failure(message, spoils_process=True)
        if failure and failure.spoils_process:
            self.stop()
        return failure

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)  # Every file is written so as to survive this.
            self._pool = None
        self._close_job()

    def _close_job(self) -> None:
        self._bar.close()
        if self._output:
            self._output.close()
        self._task, self._output = "", None


class _Output:
    """What a worker prints may name the user's folders. So it reaches the log through a temporary file."""

    def __init__(self, job: Job) -> None:
        job.cell.folder.mkdir(parents=True, exist_ok=True)
        descriptor, self.file = tempfile.mkstemp(prefix="bench-", suffix=".log")
        self._reader, self._log = os.fdopen(descriptor, "rb"), Logged(job.cell.log_path)
        self._unfinished_line = b""

    def copy_to_log(self, ending: bytes = b"") -> None:
        lines, _, self._unfinished_line = (self._unfinished_line + self._reader.read() + ending).rpartition(b"\n")
        if lines:
            with suppress(OSError):  # The cell reports a full disk itself.
                self._log.note(lines.decode(errors="replace").rstrip("\n"))

    def close(self) -> None:
        self.copy_to_log(ending=b"\n")
        self._reader.close()
        with suppress(OSError):  # Windows keeps a file that the worker still has open.
            Path(self.file).unlink()


def _serve(sweep: int) -> None:
    """Prepare a worker process, which must not outlive the process `sweep`."""

    def end_with_the_sweep() -> None:
        import psutil

        while psutil.pid_exists(sweep) and os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the sweep answers it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=end_with_the_sweep, daemon=True).start()


def _perform_into_file(job: Job, threads: int, file: str) -> Failure | None:
    with Path(file).open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    try:
        return perform(job, threads, Logged(job.cell.log_path))
    finally:
        sys.stdout.flush()
