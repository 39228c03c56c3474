"""How far a sweep or a run is: what its cells leave on the disk as they work, and what `bench status` makes of it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.errors import UsageError
from bench.files import is_locked, write_json
from bench.progress import Progress
from bench.records.paths import without_folders
from bench.records.run import FORMAT, Run, check_format
from bench.records.store import SUPERSEDED, TRIALS
from bench.sweep.cells import stored_results

_FILE = "status.json"
_SECONDS_BETWEEN_WRITES = 2
_WORKING, _UNFINISHED = ("training", "evaluating"), ("training", "evaluating", "waiting", "stopped")
Entry = dict[str, Any]  # This is what a sweep planned for one cell.


def read_status(folder: Path) -> dict[str, Any]:
    try:
        status: dict[str, Any] = json.loads((folder / _FILE).read_bytes())
        found = status["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    check_format(found, folder / _FILE)
    return status


def write_status(folder: Path, **facts: Any) -> None:
    """A sweep's folder gets shared whole, so its errors name no folders."""
    for entry in [facts, *facts.get("cells", [])]:
        if entry.get("error"):
            entry["error"] = without_folders(entry["error"])
    write_json(folder / _FILE, {"format": FORMAT} | facts)


def clear_status(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)


class Logged(Progress):
    """Notes go to a cell's log, and how far it is to its status."""

    def __init__(self, log: Path) -> None:
        self._log = log

    def note(self, message: str) -> None:
        with self._log.open("a", encoding="utf-8") as log:
            log.write(without_folders(message) + "\n")

    def enter(self, state: str, **facts: Any) -> None:
        write_status(self._log.parent, state=state, since=time.time(), **facts)

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        began = written = time.monotonic()
        at_first = done

        def advance(amount: int) -> None:
            nonlocal done, written
            done, now = done + amount, time.monotonic()
            if now - written > _SECONDS_BETWEEN_WRITES and done > at_first:
                pace = (now - began) / (done - at_first)
                seconds = {"task_seconds": round(pace * total, 1), "task_seconds_left": round(pace * (total - done), 1)}
                task = {"task": label, "task_total": total, "task_done": done}
                write_status(self._log.parent, **read_status(self._log.parent) | seconds | task)
                written = now

        yield advance


@dataclass(frozen=True)
class CellStatus:
    name: str
    state: str  # It is waiting, training, evaluating, stopped, trained, finished, diverged or failed.
    epoch: int  # This is the last epoch that has ended.
    epochs: int
    validation: float | None = None  # This is the robust accuracy on the validation images after that epoch.
    best_validation: float | None = None
    robust: float | None = None  # This is the accuracy on the test data under all attacks together.
    seconds_left: float | None = None
    task: str | None = None  # This names the attack that is running.
    error: str | None = None


@dataclass(frozen=True)
class Status:
    folder: Path
    running: bool
    cells: list[CellStatus]
    seconds_left: float | None  # This is on the clock, with the workers side by side.
    counts_evaluation: bool  # Until one evaluation has ended, nothing says how long they take.

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "bench-status", "format": FORMAT} | asdict(self) | {"folder": str(self.folder)}


def status(folder: Path | str) -> Status:
    """Say how far the work is in a sweep's folder, a run's folder, or a folder of runs."""
    folder = Path(folder).expanduser()
    plan, locked = read_status(folder), is_locked(folder)
    if "cells" in plan:
        views = [_View(folder / entry["name"], entry, locked) for entry in plan["cells"]]
    elif Run(folder).config_path.exists():
        views = [_View(folder, _entry(folder, folder.resolve().name), is_locked(folder.resolve().parent))]
    else:
        runs = [path.parent for home in (folder / TRIALS, folder) for path in sorted(home.glob("*/config.json"))]
        views = [_View(run, _entry(run, run.relative_to(folder).as_posix()), locked) for run in runs]
    if not views and not locked:
        problem = "holds no sweep and no run" if folder.is_dir() else "is not a folder"
        raise UsageError(f"{folder} {problem}. Give the --out of bench sweep or bench train.")

    paces: dict[str, list[float]] = {}
    for view in views:
        if view.epoch_seconds:
            paces.setdefault(view.entry["kind"], []).append(view.epoch_seconds / view.entry["cost"])
    evaluations = [view.seen["evaluation_seconds"] for view in views if "evaluation_seconds" in view.seen]
    evaluation = fmean(evaluations) if evaluations else None
    cells = [replace(v.cell, seconds_left=v.seconds_left(paces.get(v.entry["kind"]), evaluation)) for v in views]
    left = [cell.seconds_left for cell in cells if cell.state in _UNFINISHED]
    known = [seconds for seconds in left if seconds is not None]
    working = sum(cell.state in _WORKING for cell in cells)
    side_by_side = max([*known, sum(known) / max(working, plan.get("workers", 1))])
    to_evaluate = any(view.entry["evaluates"] and view.cell.state in _UNFINISHED for view in views)
    total = round(side_by_side, 1) if len(known) == len(left) else None
    return Status(folder, locked or working > 0, cells, total, evaluation is not None or not to_evaluate)


def _entry(folder: Path, name: str) -> Entry:
    epochs = Run(folder).config().history_length
    return {"name": name, "epochs": epochs, "evaluates": False, "kind": name, "cost": 1}


class _View:
    """One cell, as its folder and the sweep's plan describe it."""

    def __init__(self, folder: Path, entry: Entry, in_running_sweep: bool) -> None:
        self.folder, self.entry, self.seen, self.history = folder, entry, read_status(folder), Run(folder).history()
        epochs, state = entry["epochs"], self._state(in_running_sweep)
        scores = [epoch.get("val_robust", epoch["val_clean"]) for epoch in self.history]
        eligible = [score for score, epoch in zip(scores, self.history, strict=True) if epoch["eligible"]]
        self.cell = CellStatus(
            entry["name"],
            state,
            epochs if state in ("trained", "finished") else len(self.history),
            epochs,
            scores[-1] if scores else entry.get("validation"),
            max(eligible, default=entry.get("validation")),
            self._robust() if state == "finished" else None,
            task=self.seen.get("task") if state == "evaluating" else None,
            error=entry.get("error") or self.seen.get("error") if state in ("failed", "diverged") else None,
        )

    def _state(self, in_running_sweep: bool) -> str:
        if planned := self.entry.get("state"):
            return str(planned)
        seen, trained = self.seen.get("state"), len(self.history) >= self.entry["epochs"]
        if is_locked(self.folder):
            return "evaluating" if trained and seen != "training" else "training"
        if seen and (in_running_sweep or seen not in _WORKING):
            return str(seen)
        if trained and not self.entry["evaluates"]:
            return "finished" if self._robust() is not None else "trained"
        return "waiting" if in_running_sweep or not Run(self.folder).config_path.exists() else "stopped"

    def _robust(self) -> float | None:
        if accuracy := self.entry.get("accuracy") or self.seen.get("accuracy"):
            return float(accuracy["best_known"])
        results = {path: result for path, result in stored_results(self.folder) if not path.name.endswith(SUPERSEDED)}
        newest = max(results, key=lambda path: path.stat().st_mtime, default=None)
        return results[newest].accuracy["best_known"] if newest else None

    @property
    def epoch_seconds(self) -> float | None:
        if self.history:
            return fmean(epoch["seconds"] for epoch in self.history)
        whole = self.seen.get("task_seconds") if self.cell.state == "training" else None
        return whole and whole / self.entry["epochs"]

    def seconds_left(self, paces: list[float] | None, evaluation: float | None) -> float | None:
        """Estimate the time left from the cell's own pace, or else from that of cells with its data and network."""
        cell, task_left = self.cell, self.seen.get("task_seconds_left")
        if cell.state not in _UNFINISHED:
            return None
        if cell.state == "evaluating":
            usual = evaluation and max(0, evaluation - (time.time() - self.seen.get("since", 0)))
            return round(max(usual or 0, task_left or 0), 1) if usual or task_left else usual
        each = self.epoch_seconds or (fmean(paces) * self.entry["cost"] if paces else None)
        if cell.state == "training" and task_left is not None:
            training = task_left
        elif each is None:
            return None
        else:
            training = each * (cell.epochs - cell.epoch)
        if evaluation and self.entry["evaluates"]:
            training += evaluation
        return round(float(training), 1)
