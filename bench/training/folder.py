"""Claiming a run folder, and keeping its files in step with the resume state."""

import json
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from bench import __version__
from bench.errors import UsageError
from bench.files import write_file, write_json
from bench.models.checkpoint import Card, checkpoint_bytes
from bench.runs import FORMAT, History, Run
from bench.settings import flag, spelled
from bench.training.averaging import Average
from bench.training.objectives import code_digest
from bench.training.settings import TrainSettings, train_settings


def run_config(settings: TrainSettings, about_data: dict[str, Any], device: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": __version__,
        "settings": settings.identity(),
        "command": settings.command(),
        "device": device,
        "method_sha256": code_digest(settings.method),
        **about_data,
    }


def claim(run: Run, config: dict[str, Any]) -> dict[str, Any]:
    """Start the folder, or check that it holds this very run. Returns the config that it holds."""
    if not run.config_path.exists():
        ours = [run.state_path, run.history_path, run.checkpoint("best"), run.checkpoint("last")]
        if taken := [path.name for path in ours if path.exists()]:
            raise UsageError(f"{run.folder} already holds {taken[0]}, but no config.json. Choose another --out.")
        write_json(run.config_path, config)
        return config
    stored = run.config()
    # Completed afresh, so that a setting added by a later release takes its default.
    before = train_settings(stored["settings"]).identity()
    differences = [
        f"{flag(name)} is {_shown(before[name])} there and {_shown(value)} here"
        for name, value in config["settings"].items()
        if before[name] != value and name not in ("data", "extra_data")  # compared by content instead
    ]
    if stored["data_sha256"] != config["data_sha256"] and not differences:
        differences = [f"its training data ({before['data']}) differs from the data given now"]
    if stored.get("method_sha256") != config["method_sha256"] and not differences:
        differences = [f"the code of {before['method']} has changed since"]
    if differences:
        raise UsageError(f"{run.folder} holds another run: {'; '.join(differences)}. Choose another --out.")
    return stored


def _shown(value: Any) -> str:
    return "not set" if value is None or value is False else "set" if value is True else spelled(value)


def best_epoch(history: History, prefix: str = "") -> int | None:
    """By PGD-10 validation accuracy, then clean accuracy, then the later epoch."""
    eligible = [entry for entry in history if entry["eligible"]]
    best = max(eligible, key=lambda e: (e[f"{prefix}val_robust"], e[f"{prefix}val_clean"], e["epoch"]), default=None)
    return int(best["epoch"]) if best else None


def publish(
    run: Run, network: nn.Module, average: Average | None, card: Card, config: dict[str, Any], history: History
) -> None:
    """Write what follows from the resume state of the epoch just ended. Doing it twice changes nothing."""
    epoch = len(history)
    card = replace(card, training=config | {"epoch": epoch})
    kinds = [("", "", average), ("-live", "live_", None)] if average else [("", "", None)]
    for suffix, prefix, averaged in kinds:
        with averaged.swapped_in() if averaged else nullcontext():
            content = checkpoint_bytes(network, card)
        write_file(run.checkpoint(f"last{suffix}"), content)
        if best_epoch(history, prefix) == epoch:
            write_file(run.checkpoint(f"best{suffix}"), content)
    write_file(run.history_path, "".join(json.dumps({"format": FORMAT} | entry) + "\n" for entry in history))
