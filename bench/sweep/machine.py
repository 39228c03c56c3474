"""How the workers share this machine's GPUs and cores."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    device: str
    seats: list[str | None]  # for each worker, the one GPU that it sees; None leaves its view alone
    threads: int  # of each worker

    def describe(self, jobs: int) -> str:
        workers = min(jobs, len(self.seats))
        gpus = len(set(self.seats[:workers]))
        place = f"{gpus} GPUs" if gpus > 1 else "the CPU" if self.device == "cpu" else self.device
        return f"{counted(workers, 'worker')} on {place}, with {counted(self.threads, 'thread')}" + " each" * (
            workers > 1
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def lay_out(device: str | None, workers: int) -> Layout:
    """`workers` on each GPU, or on the CPU, but no more than there are cores.

    The threads do not depend on how many cells are left, so that a resumed sweep computes what an unbroken one does.
    """
    import torch
    from joblib import cpu_count  # type: ignore[import-untyped, unused-ignore]

    from bench.devices import choose_device

    chosen, cores = choose_device(device), cpu_count()  # unlike os.cpu_count, this knows a container's quota
    gpus: list[str | None] = [None]
    if chosen.type == "cuda" and ":" not in (device or ""):
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [name.strip() for name in (visible.split(",") if visible else map(str, range(count)))][:count]  # type: ignore[assignment]
    seats = gpus * min(workers, max(1, cores // len(gpus)))
    return Layout(str(chosen), seats, max(1, min(cores, torch.get_num_threads()) // len(seats)))
