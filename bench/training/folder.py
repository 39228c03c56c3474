"""Claiming a run folder, and keeping its files in step with the resume state."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from bench import __version__
from bench.behaviour.networks import refuse_unsaved_state, sample_logits
from bench.data.headers import dataset_name
from bench.errors import UsageError
from bench.files import write_file
from bench.models.checkpoint import checkpoint_bytes
from bench.models.model_source import ModelSource
from bench.plugins.consent import remember_code, remember_data
from bench.plugins.hashing import contents, plugin_digest
from bench.plugins.naming import plugin_in
from bench.records.behaviour import Probe
from bench.records.paths import portable, with_paths
from bench.records.run import Card, History, Run, RunConfig
from bench.records.upgrade import has_former_data_hash
from bench.settings import invocation_of
from bench.training.averaging import Average
from bench.training.feed import Feed
from bench.training.same_run import refuse_other_run, storable
from bench.training.samples import sample_behaviour
from bench.training.settings import TrainSettings


def describe_run(
    run: Run, settings: TrainSettings, source: ModelSource, card: Card | None, feed: Feed, device_name: str
) -> RunConfig:
    """Return the config of the run that is asked for. Refuse a user's network that a checkpoint could not restore.

    `source` is what the run starts from, and `card` describes its network, which --init may have named. A user's own
    loop has no network yet, and so no card.
    """
    code, behaviour = contents(settings), {}
    if card and (plugin := plugin_in(card.arch)):
        refuse_unsaved_state(card, feed.device)
        if digest := plugin_digest(plugin):
            code["arch"] = digest
    if card:
        behaviour = sample_behaviour(settings, card.arch, Probe(card.shape, card.classes, feed.examples), feed.device)
    about_data = feed.description()
    stored = run.config() if run.config_path.exists() else None
    if stored and stored.data_sha256 != feed.digest and has_former_data_hash(stored, feed.sources):
        about_data["data_sha256"] = stored.data_sha256
    places = {
        "data_source": dataset_name(settings.data) or settings.data,
        "data_dir": settings.data_dir,
        "augment": about_data.get("augment"),
    }
    invocation = invocation_of(TrainSettings, settings.flags(), run.folder)
    return RunConfig(
        version=__version__,
        settings=storable(settings, run),
        command=invocation.line("bench", "train"),
        invocation=invocation,
        device=device_name,
        code=code,
        behaviour=behaviour,
        earlier_data_seen=_data_seen_by(source),
        **about_data | with_paths(places, partial(portable, run=run.folder)),
    )


def _data_seen_by(source: ModelSource) -> list[dict[str, Any]]:
    """Return the records of the examples that the initial weights were trained on, through every earlier --init."""
    earlier = source.card.training if source.card else None
    return list(filter(None, [*earlier.earlier_data_seen, earlier.data_seen])) if earlier else []


def claim(run: Run, settings: TrainSettings, arch: str | None, config: RunConfig) -> RunConfig:
    """Start the folder, or check that it holds this very run or a shorter one. Return the config that it holds."""
    if run.config_path.exists():
        stored = run.config()
        refuse_other_run(run, stored, settings, config)
        if run.has_begun and (stored.version, stored.settings["epochs"]) == (config.version, settings.epochs):
            config = stored
        elif run.has_begun:
            kept = {name: getattr(stored, name) for name in ("version", "device", "behaviour", "levers", "notes")}
            config = replace(config, **kept)
    else:
        ours = [run.state_path, run.history_path, run.checkpoint("best"), run.checkpoint("last")]
        if taken := [path.name for path in ours if path.exists()]:
            raise UsageError(f"{run.folder} already holds {taken[0]}, but no config.json. Choose another --out.")
    run.write_config(config)
    _remember_consent(run, settings, arch, config)
    return config


def _remember_consent(run: Run, settings: TrainSettings, arch: str | None, config: RunConfig) -> None:
    """Note the code and data that the user has named, so that the run's checkpoints may use them later."""
    named = {}
    if not dataset_name(settings.data):
        named[config.data_source] = settings.data
    if config.data_dir and settings.data_dir:
        named[config.data_dir] = settings.data_dir
    if settings.labels:
        table = str(settings.labels.path)
        named[portable(table, run.folder)] = table
    if settings.mask:
        named[portable(settings.mask, run.folder)] = settings.mask
    for name, place in named.items():
        remember_data(config, name, place, run.folder)
    if plugin := plugin_in(arch):
        remember_code(plugin, config.code.get("arch"), plugin.target, run.folder)


def best_epoch(history: History, prefix: str = "") -> int | None:
    """Choose by robust validation accuracy, then by clean accuracy, and then the later epoch.

    If the run's starting weights were validated too, and no epoch has clearly beaten them, they are the best: epoch 0.
    """

    def merit(entry: dict[str, float]) -> tuple[float, ...]:
        return entry.get(f"{prefix}val_robust", 0), entry[f"{prefix}val_clean"], entry["epoch"]

    best = max((entry for entry in history if entry["eligible"]), key=merit, default=None)
    to_beat = history[0].get("val_to_beat") if history else None
    if to_beat is not None and (not best or best[f"{prefix}val_clean"] <= to_beat):
        return 0
    return int(best["epoch"]) if best else None


def publish(
    run: Run,
    network: nn.Module,
    average: Average | None,
    card: Card,
    config: RunConfig,
    history: History,
    keep_every: int | None,
) -> None:
    """Write what follows from the resume state of the epoch just ended. Doing it twice changes nothing.

    Before the first epoch, it only stores the starting weights as the best so far.
    """
    epoch = len(history)
    arch = with_paths(card.arch, partial(portable, run=run.folder))
    card = replace(card, arch=arch, training=replace(config, epoch=epoch))
    # Beside an average, the weights that are being trained get files and history keys of their own.
    kinds = [("", "", average), ("-live", "live_", None)] if average else [("", "", None)]
    for suffix, prefix, averaged in kinds:
        with averaged.swapped_in() if averaged else nullcontext():
            logits = sample_logits(network, card, next(network.parameters()).device) if plugin_in(arch) else None
            content = checkpoint_bytes(network, replace(card, logits=logits))
        if history:
            write_file(run.checkpoint(f"last{suffix}"), content)
        if not history or best_epoch(history, prefix) == epoch:
            write_file(run.checkpoint(f"best{suffix}"), content)
        if history and keep_every and epoch % keep_every == 0 and not suffix:
            write_file(run.kept_checkpoint(epoch), content)
    if history:
        run.write_history(history)
