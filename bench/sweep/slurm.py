"""Jobs spread over a Slurm cluster, through submitit."""

import hashlib
import math
import re
import shutil
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.errors import RunError, UsageError
from bench.sweep.activity import Logged
from bench.sweep.job import Failure, Job, perform
from bench.wording import guess_or_choices

_EXECUTORS = ("slurm", "local")
_MOST_REQUEUES = 20
_UNLIMITED_MINUTES = 10**6
_OLDEST_SUBMITIT = (1, 5, 3)
_SECONDS_BETWEEN_LOOKS = 1


@dataclass(frozen=True)
class _Requeued:
    job: Job

    def __call__(self) -> Failure | None:
        return perform(self.job, None, Logged(self.job.cell.log_path))

    def checkpoint(self) -> Any:
        """What submitit queues when the time limit nears or the job is preempted: the same cell, which resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class Slurm:
    def __init__(self, out: Path, options: dict[str, Any]) -> None:
        self.folder, self.options = out.resolve() / "slurm", dict(options)
        self.executor = str(self.options.pop("executor", "slurm")).lower()
        if self.executor not in _EXECUTORS:
            raise UsageError(f"There is no executor {self.executor!r}. {guess_or_choices(self.executor, _EXECUTORS)}")
        if not find_spec("submitit") or tuple(map(int, re.findall(r"\d+", version("submitit")))) < _OLDEST_SUBMITIT:
            raise UsageError('--slurm needs submitit 1.5.3 or later. In the source folder, run: pip install ".[slurm]"')
        self.options["time"] = self.options.get("time") or "24:00:00"
        self.minutes = minutes(str(self.options["time"]))

    def check(self) -> None:
        if self.executor == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
            raise UsageError("This machine has no sbatch and srun. Run the sweep on a login node, or drop --slurm.")

    def describe(self) -> str:
        return "a Slurm job each" if self.executor == "slurm" else "all at once, on submitit's local executor"

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Failure | None], None, None]:
        """Yields each job as it ends."""
        queued: dict[Job, Any] = {}
        try:
            for job in jobs:
                queued[job] = self._submit(job)
            while queued:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                for job in [job for job, handle in queued.items() if handle.done()]:
                    yield job, _outcome(queued.pop(job))
        finally:
            for handle in queued.values():
                handle.cancel(check=False)

    def _submit(self, job: Job) -> Any:
        import submitit
        from submitit.core.utils import FailedJobError

        from bench.sweep.slurm_states import Executor

        job.cell.folder.mkdir(parents=True, exist_ok=True)
        if self.executor == "local":
            executor = submitit.LocalExecutor(self.folder)
            executor.update_parameters(timeout_min=_UNLIMITED_MINUTES)
        else:
            executor = Executor(self.folder, max_num_timeout=_MOST_REQUEUES)
            # From `time`, submitit tells a job that ran out of it, whose requeues count, from a preempted one.
            executor.update_parameters(time=self.minutes, additional_parameters=self._sbatch_options(job))
        try:
            return executor.submit(_Requeued(job))
        except FailedJobError as error:
            raise RunError(f"Slurm refused the job for {job.cell.name}: {str(error).strip()}") from None

    def _sbatch_options(self, job: Job) -> dict[str, Any]:
        # A sweep that is killed leaves its jobs queued. Those of the next one then wait for their namesakes.
        name = f"{job.cell.name}-{hashlib.sha256(bytes(self.folder)).hexdigest()[:6]}"
        usual: dict[str, Any] = {"job_name": name, "dependency": "singleton"}
        if "no_requeue" not in self.options:
            usual["requeue"] = True  # some clusters forbid it unless asked
        if not any(key.startswith("cpus") for key in self.options):
            usual["cpus_per_task"] = 4
        wants_gpu = (job.cell.training.device or "").lower() != "cpu"
        if wants_gpu and not any(key.startswith(("gpus", "gres")) for key in self.options):
            usual["gpus_per_node"] = 1
        return usual | {key: value for key, value in self.options.items() if value is not False}


def minutes(limit: str) -> int:
    """Of a time limit in one of sbatch's spellings."""
    if limit.lower() in ("infinite", "unlimited", "-1"):
        return _UNLIMITED_MINUTES
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise UsageError(f"Slurm's time cannot be {limit!r}. Give minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) or _UNLIMITED_MINUTES


def _outcome(handle: Any) -> Failure | None:
    if handle.exception():
        return Failure(f"Job {handle.job_id} ended early ({handle.state}). See {handle.paths.stderr}.")
    failure: Failure | None = handle.result()
    return failure
