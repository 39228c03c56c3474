"""Jobs spread over a Slurm cluster, through submitit."""

import hashlib
import io
import math
import os
import re
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.errors import RunError, UsageError
from bench.progress import Progress
from bench.sweep.job import Failure, Job, perform
from bench.sweep.status import Logged
from bench.wording import guess_or_choices

_EXECUTORS = ("slurm", "local")
_MOST_REQUEUES = 20
_UNLIMITED_MINUTES = 10**6
_OLDEST_SUBMITIT = (1, 5, 3)
# Results are files, and cheap to look for. Asking the controller is not.
_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_QUESTIONS = 1, 30
_GONE = "no longer in the queue"
_FAILURES = ("BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
_ENDED = (*_FAILURES, "COMPLETED", _GONE)
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit")  # Slurm says QOSMaxSubmitJobPerUserLimit, for example.


@dataclass(frozen=True)
class _Requeued:
    job: Job

    def __call__(self) -> Failure | None:
        return perform(self.job, None, Logged(self.job.cell.log_path))

    def checkpoint(self) -> Any:
        """Have submitit queue the same cell again when time runs out or the job is preempted. It then resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class Slurm:
    def __init__(self, out: Path, options: Mapping[str, Any]) -> None:
        self.folder, self.options = out.resolve() / "slurm", dict(map(_option, options, options.values()))
        self.executor = str(self.options.pop("executor", "slurm")).lower()
        if self.executor not in _EXECUTORS:
            raise UsageError(f"There is no executor {self.executor!r}. {guess_or_choices(self.executor, _EXECUTORS)}")
        if not find_spec("submitit") or tuple(map(int, re.findall(r"\d+", version("submitit")))) < _OLDEST_SUBMITIT:
            raise UsageError('--slurm needs submitit 1.5.3 or later. In the source folder, run: pip install ".[slurm]"')
        if not str(self.folder).isprintable():
            raise UsageError(f"A job's script cannot hold the path {str(self.folder)!r}. Choose another --out.")
        for name in ("array", "nodes", "ntasks", "ntasks_per_node"):
            if name in self.options and (name == "array" or self.options[name] != "1"):
                raise UsageError(f"Each cell is one job with one task. Leave out Slurm's {name.replace('_', '-')}.")
        self.options["time"] = self.options.get("time") or "24:00:00"
        self.minutes = minutes(str(self.options["time"]))

    def check(self) -> None:
        if self.executor == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
            raise UsageError("This machine has no sbatch and srun. Run the sweep on a login node, or drop --slurm.")

    def describe(self, jobs: int) -> str:
        return "a Slurm job each" if self.executor == "slurm" else "all at once, on submitit's local executor"

    def run(self, jobs: Sequence[Job], progress: Progress) -> Generator[tuple[Job, Failure | None], None, None]:
        """Yield each job as it ends, and keep as many in the queue as Slurm takes."""
        waiting, queued, states = deque(jobs), dict[Job, Any](), dict[Job, str]()
        began = asked = time.monotonic()
        try:
            if refusal := self._fill(waiting, queued, accepted=False):
                progress.note(
                    f"Slurm took {len(queued)} of {len(jobs)} jobs. The rest follow as it has room. {refusal}"
                )
            while waiting or queued:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                now, lost = time.monotonic(), {}
                if due := now - asked >= min(_MOST_SECONDS_BETWEEN_QUESTIONS, (now - began) / 4):
                    # A job that Slurm requeues may look ended for a moment, so it must look so twice.
                    asked, before, states = now, states, self._ended(queued)
                    lost = {job: state for job, state in states.items() if job in before}
                ended = [job for job, handle in queued.items() if job in lost or handle.paths.result_pickle.exists()]
                for job in ended:
                    yield job, _outcome(queued.pop(job), lost.get(job, "FAILED"))
                if due or ended:
                    self._fill(waiting, queued, accepted=len(waiting) < len(jobs))
        finally:
            for handle in queued.values():
                handle.cancel(check=False)

    def _fill(self, waiting: deque[Job], queued: dict[Job, Any], accepted: bool) -> str | None:
        """Submit until Slurm refuses, and return its reason. A refusal is final unless a job's end may lift it."""
        from submitit.core.utils import FailedJobError

        while waiting:
            try:
                queued[waiting[0]] = self._submit(waiting[0])
            except FailedJobError as error:
                reason = " ".join(str(error).split())
                for left in [*self.folder.glob("?" * 32 + ".pkl"), *self.folder.glob(".submission_file_*")]:
                    left.unlink()
                if queued or (_SUBMIT_LIMIT.search(reason) and (accepted or self._has_other_jobs())):
                    return reason
                raise RunError(f"Slurm refused the job for {waiting[0].cell.name}: {reason}") from None
            waiting.popleft()
        return None

    def _has_other_jobs(self) -> bool:
        return any(state not in _ENDED for state in (self._queue() or {}).values())

    def _ended(self, queued: Mapping[Job, Any]) -> dict[Job, str]:
        if self.executor == "local":
            return {job: handle.state for job, handle in queued.items() if handle.done()}
        if (queue := self._queue()) is None:
            return {}
        states = {job: queue.get(handle.job_id, _GONE) for job, handle in queued.items()}
        return {job: state for job, state in states.items() if state in _ENDED}

    def _queue(self) -> dict[str, str] | None:
        """Ask squeue for the states of the user's jobs. submitit would ask sacct, which needs accounting."""
        command = ["squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i %T"]
        command += [f"--clusters={self.options['clusters']}"] if "clusters" in self.options else []
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        try:
            lines = subprocess.run(command, capture_output=True, text=True, check=True, env=unfiltered).stdout
        except (OSError, subprocess.CalledProcessError):
            return None
        return {words[0]: words[-1] for words in map(str.split, lines.splitlines()) if words}

    def _submit(self, job: Job) -> Any:
        import submitit

        job.cell.folder.mkdir(parents=True, exist_ok=True)
        options = self._sbatch_options(job)
        if self.executor == "local":
            executor = submitit.LocalExecutor(self.folder)
            executor.update_parameters(timeout_min=_UNLIMITED_MINUTES)
        else:
            executor = submitit.SlurmExecutor(self.folder, max_num_timeout=_MOST_REQUEUES)
            # Slurm 22.05's srun does not inherit the CPUs of its job.
            cpus = [f"--cpus-per-task={options['cpus_per_task']}"] if "cpus_per_task" in options else []
            # From `time`, submitit tells a job that ran out of it, whose requeues count, from a preempted one.
            executor.update_parameters(time=self.minutes, srun_args=cpus, additional_parameters=options)
        # A job that we run in must not pass on its own variables. Those that say how to reach Slurm must stay.
        kept = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"))
            or (name.startswith("SBATCH_") and name.removeprefix("SBATCH_").lower() not in options)
        }
        with submitit.helpers.clean_env(), redirect_stderr(io.StringIO()):  # submitit prints each refusal.
            os.environ.update(kept)
            return executor.submit(_Requeued(job))

    def _sbatch_options(self, job: Job) -> dict[str, Any]:
        name = re.sub(r"[^\w./-]", "_", job.cell.name) + "-" + hashlib.sha256(bytes(self.folder)).hexdigest()[:6]
        usual: dict[str, Any] = {"job_name": name, "ntasks": 1}  # --gpus-per-task needs a count of tasks.
        if not self.options.get("no_requeue"):
            usual["requeue"] = True  # Some clusters requeue a job only if it asks.
        if not any(key.startswith("cpus") for key in self.options):
            usual["cpus_per_task"] = 4
        wants_gpu = (job.cell.training.device or "").lower() != "cpu"
        if wants_gpu and not any(key.startswith(("gpus", "gres")) for key in self.options):
            usual["gpus_per_node"] = 1
        # A sweep that is killed leaves its jobs queued. Those of the next one then wait for their namesakes.
        if "job_name" not in self.options:
            usual["dependency"] = "singleton"
        return {key: value for key, value in (usual | self.options).items() if value is not False}


def _option(name: str, value: Any) -> tuple[str, str | bool]:
    """Check an option, which becomes a line of a shell script. True gives it no value, and false leaves it out."""
    name = name.lstrip("_")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UsageError(f"sbatch has no option {name!r}. Give its long name, as in partition=gpu.")
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not text.isprintable():
        raise UsageError(f"Slurm's {name.replace('_', '-')} cannot be {text!r}. Give one line of text.")
    return name, value is not None and {"true": True, "false": False}.get(text.lower(), text)


def minutes(limit: str) -> int:
    """Convert a time limit, in any of sbatch's spellings, to minutes."""
    if limit.lower() in ("infinite", "unlimited", "-1"):
        return _UNLIMITED_MINUTES
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise UsageError(f"Slurm's time cannot be {limit!r}. Give minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) or _UNLIMITED_MINUTES


def _outcome(handle: Any, state: str) -> Failure | None:
    from submitit.core.utils import pickle_load

    if handle.paths.result_pickle.exists():
        kind, failure = pickle_load(handle.paths.result_pickle)
        if kind == "success":
            return failure if isinstance(failure, Failure) else None
    return Failure(f"Job {handle.job_id} ended early ({state}). See {handle.paths.stderr}.")
