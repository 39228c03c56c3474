"""All the comparisons of one run."""

import gc
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench import __version__
from bench.errors import UsageError
from bench.hardware.devices import choose_device, describe_device, own_random_state
from bench.progress import Progress
from bench.progress_display import as_progress
from bench.speed import KEYS, STEPS_AND_ATTACKS, peers
from bench.speed.races import AttackBench, StepBench
from bench.speed.runs import RunBench
from bench.speed.timing import Race
from bench.wording import guess_or_choices


@dataclass(frozen=True)
class SpeedReport:
    device: str
    comparisons: list[Race]
    figures: dict[str, float]
    survivors: dict[str, dict[str, int]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": 1,
            "device": self.device,
            "versions": {"bench": __version__, "torch": str(torch.__version__)},
            "ratios": {comparison.key: comparison.ratio for comparison in self.comparisons},
            **self.figures,
            "survivors": self.survivors,
            "timings": {comparison.key: asdict(comparison) for comparison in self.comparisons},
        }


def measure_speed(
    only: Collection[str] = KEYS,
    *,
    data: str | None = None,
    device: str | None = None,
    progress: Progress | bool = False,
) -> SpeedReport:
    """Time the default paths against their peers. Nothing else should be running. Whole runs train on `data`."""
    if unknown := [key for key in only if key not in KEYS]:
        raise UsageError(f"There is no measurement {unknown[0]!r}. {guess_or_choices(unknown[0], KEYS)}")
    if set(only) & set(STEPS_AND_ATTACKS):
        peers.torchattacks()
    chosen, progress = choose_device(device), as_progress(progress)
    progress.note(f"Measuring on {describe_device(chosen)}.")
    comparisons = []
    with own_random_state(chosen), TemporaryDirectory() as scratch:
        steps, attacks, runs = StepBench(chosen), AttackBench(chosen), RunBench(chosen, data, Path(scratch))
        races: dict[tuple[str, ...], Callable[[], list[Race]]] = {
            ("at_step", "engm_cost", "quick_step"): lambda: steps.vanilla(only),
            ("trades_step",): steps.trades,
            ("pgd20",): attacks.pgd20,
            ("autoattack", "fast"): lambda: attacks.against_autoattack(only),
            ("engm_epoch",): runs.engm_epoch,
            ("versus",): runs.versus,
            ("rapid",): runs.equal_robustness,
        }
        for keys, race in races.items():
            if wanted := [key for key in keys if key in only]:
                with progress.task(", ".join(wanted), 1):
                    comparisons += (found := race())
                progress.note(", ".join(f"{comparison.key} {comparison.ratio:.2f}×" for comparison in found))
                gc.collect()
    return SpeedReport(describe_device(chosen), comparisons, steps.figures | runs.figures, attacks.survivors)
