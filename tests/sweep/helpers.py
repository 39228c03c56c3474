"""Small sweeps, and what they leave behind."""

import hashlib
import json
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

from bench.evaluation import recording
from bench.progress import Progress
from bench.sweep.grid import expand
from bench.sweep.job import perform
from bench.sweep.spec import overridden, read_spec
from bench.sweep.status import Logged
from bench.sweep.workers import Workers
from bench.training import loop

METHODS = Path(__file__).with_name("user_methods.py").as_posix()
# Two updates an epoch, so the rate drops after the fourth and the sixth.
TWO_SEEDS = f"[grid]\nmethod = '{METHODS}:watched'\nepochs = 4\nseed = [0, 1]"


def write_data(path, seed=0):
    """Noise, with one bright row that gives the class."""
    x, y = np.random.default_rng(seed).integers(0, 128, (100, 8, 8), dtype=np.uint8), np.arange(100) % 4
    x[np.arange(100), 2 * y] += 127
    np.savez(path, x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    return path


def write_sweep(path, data, tables, evaluation=""):
    Path(path).write_text(
        f"[train]\ndata = '{data}'\narch = 'small-cnn'\ndevice = 'cpu'\n"
        "epochs = 1\nbatch-size = 32\nval-size = 16\nsteps = 1\n"
        f"[eval]\nsuite = 'pgd'\nn = 6\n{evaluation}\n{tables}\n"
    )
    return str(path)


def grid_of(source, only=None, **overrides):
    return expand(overridden(read_spec(source), overrides), Path("out"), only or {})


def cells_of(source, only=None, **overrides):
    """The reported runs, seed by seed. A row that is still to be tuned has stand-ins."""
    sides = grid_of(source, only, **overrides).search.sides.values()
    by_row = [[side.run_stand_in(seed) for seed in side.seeds] for side in sides]
    return [cell for cells in zip_longest(*by_row) for cell in cells if cell]


class Notes(Progress):
    text = ""

    def note(self, message):
        self.text += message + "\n"


def run_in_this_process(monkeypatch):
    """Starting a worker, collecting garbage and drawing take longer than these cells do. Returns the jobs performed."""
    performed = []

    def run(self, jobs, progress):
        for job in jobs:
            performed.append(job)
            job.cell.folder.mkdir(parents=True, exist_ok=True)
            yield job, perform(job, self.allocation.threads, Logged(job.cell.log_path))

    monkeypatch.setattr(Workers, "run", run)
    monkeypatch.setattr("bench.sweep.job.gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr("bench.figures.save_plot", lambda *_: None)
    for module, name in [(loop, "plot_history"), (loop, "plot_simplified"), (recording, "plot_examples")]:
        monkeypatch.setattr(module, name, lambda *_: None)
    return performed


def learned(out):
    """By cell: the hashes of the best and last weights, and every verdict."""
    found = {}
    for path in Path(out).glob("*/results/*.result.json"):
        folder, result = path.parents[1], json.loads(path.read_bytes())
        weights = [_digest(folder / f"{name}.safetensors") for name in ("best", "last")]
        found[folder.name, path.name] = (weights, result["outcomes"], result["accuracy"])
    assert found
    return found


def contents(out):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file() and path.name != ".lock"}


def _digest(path):
    return hashlib.sha256(safetensors.numpy.save(safetensors.numpy.load_file(path))).hexdigest()
