"""Sweeps with real worker processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from loky.backend.queues import Queue

from bench.records.run import Run
from bench.sweep import runner
from bench.sweep.sweeping import run_sweep
from bench.sweep.workers import Allocation, Workers
from tests.sweep.helpers import METHODS, learned, write_sweep

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# A shell starts its background jobs, perhaps these tests among them, with Ctrl-C ignored.
BENCH = """
import signal, sys
from bench.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("gave up waiting")


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_two_workers_each_see_their_own_gpu_and_compute_what_one_does(two_seeds, unbroken, monkeypatch):
    Path("gpus").mkdir()
    monkeypatch.setenv("SWEEP_TEST_GPUS", "gpus")
    monkeypatch.setattr(runner, "allocate", lambda *_: Allocation("cpu", ["3", "5"], 1))
    report = run_sweep(two_seeds, "out")
    assert sorted(path.name for path in Path("gpus").iterdir()) == ["3", "5"]
    assert learned("out") == learned(unbroken)
    assert all("what a user prints" in Path("out", cell.name, "sweep.log").read_text() for cell in report.cells)


def test_a_worker_that_dies_fails_its_cell_and_is_replaced(data):
    report = run_sweep(write_sweep("s.toml", data, f"[grid]\nmethod = ['{METHODS}:dies', 'at', 'natural']"))
    assert [cell.state for cell in report.cells] == ["failed", "finished", "finished"]
    assert "Its worker process died" in report.failed[0].error


def test_a_sweep_waits_for_the_threads_that_free_its_semaphores(data, monkeypatch):
    feeders, feed = [], Queue._feed

    def feed_and_linger(*arguments):
        feeders.append(threading.current_thread())
        feed(*arguments)
        time.sleep(2)

    monkeypatch.setattr(Queue, "_feed", staticmethod(feed_and_linger))
    close, outlived = Workers.close, []

    def close_and_look(workers):
        close(workers)
        outlived.extend(feeder.is_alive() for feeder in feeders)

    monkeypatch.setattr(Workers, "close", close_and_look)
    run_sweep(write_sweep("s.toml", data, "[grid]\nmethod = ['natural']"))
    assert outlived == [False]


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.kill, signal.SIGTERM, 130), (getattr(os, "killpg", None), signal.SIGINT, 130), (os.kill, 9, -9)],
    ids=["SIGTERM", "Ctrl-C", "SIGKILL"],
)
def test_a_stopped_sweep_leaves_no_worker_and_resumes_bit_for_bit(send, number, status, two_seeds, unbroken, performed):
    given = {"OMP_NUM_THREADS": "1", "SWEEP_TEST_WAITS_AT": "4", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", BENCH, "sweep", two_seeds, "--out", "out"]
    with subprocess.Popen(
        command, env=os.environ | given, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as sweep:
        try:
            wait_until(lambda: Path("waiting").exists() or sweep.poll() is not None)
            workers = psutil.Process(sweep.pid).children()
            send(sweep.pid, number)
            printed = sweep.communicate(timeout=120)[1]
        finally:
            sweep.kill()
    assert workers and sweep.returncode == status
    assert status < 0 or printed.endswith("Stopped. Run the same command again to continue.\n")
    assert "Traceback" not in printed
    wait_until(lambda: all(map(has_ended, workers)))
    (begun,) = Path("out").glob("*seed*")
    (first_epoch,) = Run(begun).history()

    run_sweep(two_seeds, "out")
    assert Run(begun).history()[0] == first_epoch  # with its seconds, so it was not trained again
    assert learned("out") == learned(unbroken)
