"""One entry per model, however many times it was evaluated."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .record import Flag, ModelInfo, Result, TrainingInfo

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Recipe = frozenset[tuple[str, Any]]

# The data count by their hash, not by their path; the last four do not change what a run learns.
NOT_RECIPE = {"seed", "data", "data_dir", "device", "plain", "tensorboard", "diagnostics"}


@dataclass(frozen=True)
class Entry:
    name: str
    model: ModelInfo
    training: TrainingInfo | None
    outcomes: dict[str, str]
    flags: list[Flag]
    autoattack_standard: bool
    commands: list[str]  # of the evaluations

    @property
    def seed(self) -> Any:
        return self.training.settings.get("seed") if self.training else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def recipe(training: TrainingInfo | None) -> Recipe:
    """What the seeds of one row have in common. Empty for an outside checkpoint."""
    if training is None:
        return frozenset()
    settings = training.settings | {"data_sha256": training.data_sha256}
    if settings.get("outer") == "msgd":
        settings["alpha"] = None  # only its diagnostics read it
    return frozenset(
        (key, json.dumps(value) if isinstance(value, list | dict) else value)
        for key, value in settings.items()
        if value is not None and key not in NOT_RECIPE
    )


def merge(results: Sequence[Result]) -> list[Entry]:
    """The models among results on one data set and threat, in an order that the input's order does not affect."""
    entries = []
    models = grouped(sorted(results, key=_precedence), lambda r: (r.model.sha256, r.model.arch, r.model.normalization))
    for same in models.values():
        attacks = sorted({attack for result in same for attack in result.outcomes})
        outcomes = {attack: survivors([r.outcomes[attack] for r in same if attack in r.outcomes]) for attack in attacks}
        flags = sorted({flag for result in same for flag in result.flags}, key=lambda flag: (flag.code, flag.message))
        standard = all(result.autoattack_standard for result in same if "autoattack" in result.outcomes)
        commands = sorted({result.command for result in same})
        # Two recipes can give the same weights (ENGM that never clips is MSGD); each keeps its row.
        trained = [result for result in same if result.training]
        for first, *_ in grouped(trained or same, lambda result: recipe(result.training)).values():
            entries.append(Entry(first.name, first.model, first.training, outcomes, flags, standard, commands))
    return entries


def survivors(outcomes: Sequence[str]) -> str:
    """An example survives if it does in every string that reaches it."""
    length = max(map(len, outcomes))
    digits = [np.frombuffer(kept.ljust(length, "1").encode(), dtype=np.uint8) for kept in outcomes]
    return str(np.minimum.reduce(digits).tobytes(), "ascii")


def _precedence(result: Result) -> tuple[Any, ...]:
    """A run folder's result, which has the history and Overfit, comes before that of a bare checkpoint."""
    run = result.training
    completeness = (run.last_pgd20 is None, not run.history, run.epoch, run.command, run.seconds) if run else ()
    return (
        run is None,
        completeness,
        result.name,
        result.model.sha256,
        repr(result.model),
        run and repr(run.last_pgd20),
    )
