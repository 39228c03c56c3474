"""The device to work on, and random generators on it."""

import hashlib
import os
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from bench.errors import UsageError
from bench.wording import counted


def choose_device(name: str | None) -> torch.device:
    """By default CUDA, then MPS, then the CPU. Under torchrun, each process takes its own GPU."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name is None:
        name = next(kind for kind, present in available.items() if present)
    kind, _, index = name.lower().partition(":")
    if not available.get(kind) or not (index or "0").isdecimal():
        present = ", ".join(kind for kind, present in available.items() if present)
        raise UsageError(f"There is no device {name!r} here. This machine has: {present}.")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if number >= torch.cuda.device_count():
        raise UsageError(f"There is no GPU number {number}: this machine has {torch.cuda.device_count()}.")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"CPU ({name}, {counted(torch.get_num_threads(), 'thread')})"


def derived_seed(*parts: object) -> int:
    """A seed for one purpose, so that drawing more for another purpose changes nothing here."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def generator_for(device: torch.device | str, *parts: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(derived_seed(*parts))


def seed_all(seed: int) -> None:
    """A user's code may draw from any of the global generators."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    """Inside, the global generators may be reseeded; the caller finds them as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    if device.type == "mps":
        gpu_and_cpu = torch.random.fork_rng([0], device_type="mps")
    else:
        gpu_and_cpu = torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else [])
    try:
        with gpu_and_cpu:
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
