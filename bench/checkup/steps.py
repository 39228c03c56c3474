"""What is checked. Each step returns its findings, with `passed` false if they are bad."""

import gc
import os
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from torch import Tensor, nn

import bench
from bench.errors import out_of_memory
from bench.hardware.devices import choose_device
from bench.methods import METHODS
from bench.models.normalization import NONE, Normalized
from bench.models.registry import build_network
from bench.progress import Progress
from bench.speed.specimens import SHAPE
from bench.training.settings import train_settings
from bench.training.step import Stepper

Findings = dict[str, Any]
_UPDATES = 8  # These are enough to capture a CUDA graph and replay it a few times.
_ROOM_OVER_PLAIN = 1.1


class _Notes(Progress):
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}

    def note(self, message: str) -> None:
        self.lines[message] = None


def tests(selection: list[str]) -> Findings:
    """Run pytest with the arguments in `selection`. A skipped test has shown nothing, so it is no pass."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "tests.xml")
        workers = ["-n", str(_test_workers())] if find_spec("xdist") and torch.cuda.is_available() else []
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={table}"]
        status = subprocess.run([*pytest, *workers, *selection], check=False).returncode
        cases = list(ElementTree.parse(table).iter("testcase"))
    kinds = ("failure", "error", "skipped")
    problems = {case.get("name"): part for case in cases for part in case if part.tag in kinds}
    counts = Counter(part.tag for part in problems.values())
    return {
        "passed": status == 0 and len(problems) < len(cases),
        "counts": {"passed": len(cases) - len(problems), **counts},
        "problems": {name: part.get("message", "")[:500] for name, part in problems.items()},
    }


def _test_workers() -> int:
    """Each worker gets two cores and 4 GiB of the GPU."""
    return max(1, min(8, (os.cpu_count() or 1) // 2, torch.cuda.get_device_properties().total_memory >> 32))


def agreement(device: str, arch: str, batch: int) -> Findings:
    """Tuned training must end as near to `--plain` as a plain run with other random starts does."""
    methods, notes, chosen = {}, _Notes(), choose_device(device)
    for method in METHODS:
        given = {"method": method, "outer": "engm", "batch_size": batch, "epochs": 1, "lr": 0.01, "nft_filters": 8}
        given["eps"] = 4.0  # At this large radius, a weaker attack shows in the weights.
        tuned, speed_ups = _weights_moved(given, arch, chosen, 0, notes)
        plain, other = (_weights_moved(given | {"plain": True}, arch, chosen, seed, notes)[0] for seed in (0, 1))
        gap, usual = (float((move - plain).norm() / plain.norm()) for move in (tuned, other))
        methods[method] = {
            "gap": gap,
            "gap_of_other_starts": usual,
            "agrees": gap <= 1.5 * usual + 0.1,
            "levers": speed_ups,
        }
    return {"passed": all(row["agrees"] for row in methods.values()), "methods": methods, "notes": list(notes.lines)}


def _weights_moved(
    given: dict[str, Any],
    arch: str,
    device: torch.device,
    seed: int,
    progress: Progress,
    shape: tuple[int, ...] = SHAPE,
) -> tuple[Tensor, list[str]]:
    torch.manual_seed(0)
    model = Normalized(build_network(arch, shape, 10), NONE).to(device).train()
    x, y = torch.rand(given["batch_size"], *shape).to(device), torch.randint(10, (given["batch_size"],)).to(device)
    before = _flat(model)
    stepper = Stepper(train_settings(given), model, x[:8], 10, _UPDATES, progress=progress)
    starts = torch.Generator(device).manual_seed(seed)
    for update in range(_UPDATES):
        stepper(x, y, update, starts)
    return _flat(model) - before, stepper.speed_ups


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def memory(device: str, arch: str, side: int, batch: int) -> Findings:
    """Measure training's peak memory, plain and tuned. Tuned training must also fit in a little over plain's."""
    chosen, notes = choose_device(device), _Notes()

    def peak(plain: bool) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        given = {"method": "trades", "outer": "engm", "batch_size": batch, "epochs": 1, "lr": 0.01, "plain": plain}
        _weights_moved(given, arch, chosen, 0, notes, (3, side, side))
        return torch.cuda.max_memory_reserved()

    plain, tuned = peak(True), peak(False)
    torch.cuda.set_per_process_memory_fraction(min(1.0, _ROOM_OVER_PLAIN * plain / torch.cuda.mem_get_info()[1]))
    try:
        confined = peak(False) >> 20
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        confined = None
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return {
        "passed": confined is not None,
        "peak_mib": {"plain": plain >> 20, "tuned": tuned >> 20, "tuned_with_little_room": confined},
        "summary": f"{tuned >> 20:,} MiB tuned, {plain >> 20:,} MiB plain",
        "notes": list(notes.lines),
    }


def main_job(training: dict[str, Any], evaluation: dict[str, Any]) -> Findings:
    """Train, attack and rank. It passes if the network has learnt, and the fast attack keeps up with AutoAttack."""
    notes = _Notes()
    with tempfile.TemporaryDirectory() as folder:
        run = bench.train(folder, progress=notes, method="trades", outer="engm", norm="l2", **training)
        result = bench.evaluate_checkpoint(run.folder, progress=notes, suite="all", **evaluation)
        boards = bench.leaderboard([folder]).to_dict()["boards"]
    assert result.training is not None
    both = list(zip(result.outcomes["fast"], result.outcomes["autoattack"], strict=False))
    missed = both.count(("1", "0"))
    learnt = result.accuracy["clean"] > 200 / result.data.classes
    return {
        "passed": learnt and missed <= max(1, len(both) // 50) and len(boards) == 1,
        "data": Path(result.data.name).name,
        "history": run.history,
        "examples": {"all": result.examples, "autoattack": len(both)},
        "accuracy": result.accuracy,
        "broken_by_autoattack_alone": missed,
        "seconds": result.seconds,
        "levers": {"training": result.training.levers, **result.levers},
        "flags": [flag.message for flag in result.flags],
        "notes": list(notes.lines),
    }


def speed(device: str, keys: list[str]) -> Findings:
    return {"passed": True, **bench.measure_speed(keys, device=device).to_dict()}
