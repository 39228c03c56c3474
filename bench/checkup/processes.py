"""Running the steps, each in a process of its own: after a fault on the device, CUDA is of no more use to a process."""

import json
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.files import write_json
from bench.progress import Progress
from bench.speed import WHOLE_RUNS

_CHARACTERS_KEPT = 6000


@dataclass(frozen=True)
class Step:
    name: str
    function: str  # It is written module:name.
    arguments: dict[str, Any]
    most_seconds: float


def plan(device: str, data: str | None) -> list[list[Step]]:
    """List the stages, the most important first. A stage's steps run together, so a timed step is alone in its."""

    def step(name: str, function: str, most_seconds: float, **arguments: Any) -> Step:
        return Step(name, f"bench.checkup.steps:{function}", arguments, most_seconds)

    network = {"device": device, "arch": "preact-resnet18"}
    training = network | {"schedule": "one-cycle", "data": data or "digits", "epochs": 3 if data else 20}
    evaluation = {"device": device, "n": 1000 if data else None, "autoattack_n": 100}
    speeds = [["at_step", "engm_cost", "quick_step"], ["pgd20"], ["fast"], ["trades_step"], ["autoattack"]]
    speeds += [[key] for key in WHOLE_RUNS]
    return [
        [
            step("CUDA tests", "tests", 150, selection=["-m", "cuda"]),
            step("tuned against plain", "agreement", 150, batch=64, **network),
        ],
        [step("train, attack and rank", "main_job", 180, training=training, evaluation=evaluation)],
        [
            step("peak memory at 32 pixels", "memory", 90, side=32, batch=128, **network),
            step("peak memory at 224 pixels", "memory", 90, side=224, batch=16, device=device, arch="timm:resnet50"),
        ],
        *([step(f"speed: {', '.join(keys)}", "speed", 180, device=device, keys=keys)] for keys in speeds),
    ]


def run_steps(
    stages: Sequence[Sequence[Step]], report: dict[str, Any], path: Path, seconds: float, progress: Progress
) -> bool:
    """Run the stages, saving `report` after each step. Return whether every step passed."""
    deadline = time.monotonic() + seconds
    steps = report["steps"] = {step.name: {"status": "not run"} for stage in stages for step in stage}
    write_json(path, report)
    for stage in stages:
        if (left := deadline - time.monotonic()) <= 0:
            break
        with ThreadPoolExecutor() as pool:
            running = {pool.submit(_outcome, step, left): step for step in stage}
            for finished in as_completed(running):
                step, outcome = running[finished], finished.result()
                steps[step.name] = outcome
                write_json(path, report)
                summary = f": {outcome['summary']}" if "summary" in outcome else ""
                progress.note(f"{step.name}: {outcome['status']} ({outcome['seconds']:.0f} s){summary}")
    return all(outcome["status"] == "passed" for outcome in steps.values())


def _outcome(step: Step, left: float) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        saved = Path(folder, "findings.json")
        words = [sys.executable, "-u", "-m", __name__, step.function, json.dumps(step.arguments), str(saved)]
        child, status = subprocess.Popen(words, stdout=log, stderr=log), "failed"
        try:
            child.wait(min(step.most_seconds, left))
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            _end(child)
        findings = json.loads(saved.read_bytes()) if saved.exists() else {}
        log.seek(0)
        if findings.pop("passed", False):
            status = "passed"
        else:
            findings["output"] = log.read()[-_CHARACTERS_KEPT:]
    text = json.dumps(findings)
    # The report is meant to be passed on, so it names none of the user's folders.
    for private, name in [
        (sys.prefix, "PYTHON"),
        (Path.cwd(), "."),
        (tempfile.gettempdir(), "TMP"),
        (Path.home(), "~"),
    ]:
        text = text.replace(f"{private}/", f"{name}/")
    return {"status": status, "seconds": round(time.monotonic() - began, 1), **json.loads(text)}


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        for process in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.kill()
        child.wait()


if __name__ == "__main__":
    write_json(Path(sys.argv[3]), pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[2])))
