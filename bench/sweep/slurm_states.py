"""submitit's executor, corrected: it takes any state that it does not know for the end, and stops asking."""

import subprocess
from typing import Any

from submitit.slurm.slurm import SlurmExecutor, SlurmInfoWatcher, SlurmJob

_FINAL = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", "REVOKED")
_FINAL_UNLESS_REQUEUED = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")


class _Watcher(SlurmInfoWatcher):  # type: ignore[misc]
    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        jobs: dict[str, dict[str, str]] = super().read_info(string)
        for number, job in jobs.items():
            if job["State"].startswith(_FINAL_UNLESS_REQUEUED) and _has_left_the_queue(number):
                job["State"] += ", not requeued"
            elif not job["State"].startswith(_FINAL):
                job["State"] = "PENDING"
        return jobs


def _has_left_the_queue(number: str) -> bool:
    try:
        answer = subprocess.run(["squeue", "--noheader", "--jobs", number], capture_output=True, text=True, check=False)
    except OSError:
        return False
    return "Invalid job id" in answer.stderr if answer.returncode else not answer.stdout.strip()


class _Job(SlurmJob[Any]):  # type: ignore[misc]
    watcher = _Watcher(delay_s=60)


class Executor(SlurmExecutor):  # type: ignore[misc]
    job_class = _Job
