"""How the workers share this machine's GPUs and cores."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.wording import counted

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Layout:
    device: str
    gpus: list[str | None]  # for each worker, the one GPU that it sees; None leaves its view alone
    threads: int  # of each worker

    def describe(self, jobs: int) -> str:
        workers = min(jobs, len(self.gpus))
        gpus = len(set(self.gpus[:workers]))
        place = f"{gpus} GPUs" if gpus > 1 else "the CPU" if self.device == "cpu" else self.device
        each = " each" if workers > 1 else ""
        return f"{counted(workers, 'worker')} on {place}, with {counted(self.threads, 'thread')}{each}"


def lay_out(device: str | None, workers: int) -> Layout:
    """`workers` on each GPU, or on the CPU, but no more than there are cores.

    The threads do not depend on how many cells are left, so that a resumed sweep computes what an unbroken one does.
    """
    import torch

    from bench.hardware.devices import choose_device

    chosen, cores = choose_device(device), usable_cores()
    visible: Sequence[str | None] = [None]
    if chosen.type == "cuda" and ":" not in (device or ""):
        visible = _gpu_names(torch.cuda.device_count())
    gpus = [*visible] * min(workers, max(1, cores // len(visible)))
    return Layout(str(chosen), gpus, max(1, min(cores, torch.get_num_threads()) // len(gpus)))


def usable_cores() -> int:
    """os.cpu_count alone would give a container or a Slurm job all of its host's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores
    return min(cores, math.ceil(quota / period))


def _gpu_names(count: int) -> list[str]:
    """As a worker's own CUDA_VISIBLE_DEVICES must spell them: it replaces ours, and does not index into it."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in visible.split(",")][:count]
    return [str(number) for number in range(count)]
