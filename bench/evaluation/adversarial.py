"""Saving the breaks, so that anyone can check them."""

import math
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from bench.errors import UsageError
from bench.evaluation.subject import Subject
from bench.files import replacing

# The breaks of up to three attacks, and the array to be saved.
_COPIES = 4


def check_room(subject: Subject, path: str | None) -> None:
    if path is None:
        return
    if Path(path).suffix.lower() != ".npz":
        raise UsageError(f"--save-adversarial writes an .npz file, so {path} needs that ending.")
    size = 4 * len(subject.examples) * math.prod(subject.examples.shape)
    if _COPIES * size > psutil.virtual_memory().available:
        raise UsageError(f"--save-adversarial would hold {size / 2**30:.1f} GiB, too much for this machine. Lower --n.")


def save_adversarial(path: Path, subject: Subject, breaks: dict[int, Tensor]) -> None:
    x = torch.cat([subject.examples.inputs(part).cpu() for part in torch.arange(len(subject.examples)).split(256)])
    for example, point in breaks.items():
        x[example] = point
    with replacing(path.expanduser()) as file:
        np.savez(file, x_adv=x.numpy(), y=subject.examples.labels.numpy())
