"""Train classifiers adversarially, evaluate their robustness, and rank them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bench.errors import RunError, UsageError

if TYPE_CHECKING:
    from bench.evaluation.flow import evaluate, evaluate_checkpoint
    from bench.evaluation.many import evaluate_all
    from bench.evaluation.tensors import attack
    from bench.leaderboards.comparing import compare
    from bench.leaderboards.generating import leaderboard
    from bench.leaderboards.paper.exporting import export
    from bench.opening.model import load
    from bench.records.result import Result
    from bench.speed.report import measure_speed
    from bench.sweep.sweeping import run_sweep
    from bench.sweep.versus import versus
    from bench.training.engm import engm
    from bench.training.flow import train

__version__ = "0.3.0"
__all__ = [
    "Result",
    "RunError",
    "UsageError",
    "attack",
    "compare",
    "engm",
    "evaluate",
    "evaluate_all",
    "evaluate_checkpoint",
    "export",
    "leaderboard",
    "load",
    "measure_speed",
    "run_sweep",
    "train",
    "versus",
]

# These are imported on first use, because torch takes seconds to load.
_HOMES = {
    "Result": "records.result",
    "attack": "evaluation.tensors",
    "compare": "leaderboards.comparing",
    "engm": "training.engm",
    "evaluate": "evaluation.flow",
    "evaluate_all": "evaluation.many",
    "evaluate_checkpoint": "evaluation.flow",
    "export": "leaderboards.paper.exporting",
    "leaderboard": "leaderboards.generating",
    "load": "opening.model",
    "measure_speed": "speed.report",
    "run_sweep": "sweep.sweeping",
    "train": "training.flow",
    "versus": "sweep.versus",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    from bench.keywords import signature_with_keywords

    found = getattr(import_module(f"bench.{_HOMES[name]}"), name)
    if not isinstance(found, type) and not hasattr(found, "__signature__"):
        found.__signature__ = signature_with_keywords(found)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
