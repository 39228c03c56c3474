"""Objectives that a sweep loads as a user's own."""

import itertools
import os
import signal
import time
from pathlib import Path

from torch.nn import functional as F

_calls = itertools.count(1)


def watched(model, x, x_adv, y):
    """Vanilla AT that tells the test where it runs and, on request, waits in one update to be stopped."""
    call = next(_calls) if len(x) == 32 else 0  # A smaller batch is the probe that samples what this code does.
    if folder := os.environ.get("SWEEP_TEST_GPUS"):
        print("what a user prints")  # noqa: T201
        Path(folder, os.environ["CUDA_VISIBLE_DEVICES"]).touch()
    if str(call) == os.environ.get("SWEEP_TEST_WAITS_AT"):
        Path("waiting").touch()
        time.sleep(600)
    return F.cross_entropy(model(x_adv), y, reduction="none")


def raises(model, x, x_adv, y):
    raise ZeroDivisionError("a bug of the user's")


def dies(model, x, x_adv, y):
    os.kill(os.getpid(), signal.SIGKILL)


def diverges(model, x, x_adv, y):
    losses = F.cross_entropy(model(x_adv), y, reduction="none")
    return losses if Path("mended").exists() else losses * float("nan")


def bounded(model, x, x_adv, y, *, share=0.5):
    if not 0.4 <= share <= 0.6:
        raise ValueError("share is out of bounds")
    return F.cross_entropy(model(x_adv), y, reduction="none") * share
