"""A run that the user's own loop trains: `trainer(x, y, threat, *, seed, …)`, which returns the trained module."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
import safetensors.torch
import torch
from torch import Tensor, nn

from bench.attacks.attack_model import AttackModel
from bench.attacks.modes import full_precision, seeded
from bench.behaviour.networks import sample_logits
from bench.behaviour.reading import sample_reading, watching_files
from bench.data.split import VALUES_PER_CHUNK, Split
from bench.errors import AttackError, BenchError, Diverged, ModelError, RunError, UsageError, out_of_memory
from bench.files import write_file
from bench.hardware.devices import describe_device, seed_all
from bench.models.checkpoint import state_tensors, tensors_as_checkpoint
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE
from bench.models.outputs import tensors_in
from bench.opening.model import Opened, open_on_data
from bench.plugins.stored_network import (
    consented_structure,
    rebuilt,
    stored_arch,
    structure_entry,
    with_all_registered,
)
from bench.progress import Progress
from bench.records.divergence import Divergence, clear_divergence, write_divergence
from bench.records.run import Card, History, InputStatistics, Run
from bench.threats import Threat
from bench.training.feed import Feed
from bench.training.folder import claim, describe_run
from bench.training.network import initial_source
from bench.training.passes import counting_passes_of_any_model
from bench.training.plugins import load_plugins, no_context
from bench.training.settings import TrainSettings
from bench.training.validation import validate
from bench.wording import cause

_ROUNDING = 1e-3
_ROWS = 64  # Validation takes this many examples at a time.
_BYTES_PER_VALUE = 4
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(frozen=True)
class _FinishedModel:
    """Stands in for the built-in loop's `Stepper`, so that both kinds of run are validated by the same code."""

    model: nn.Module
    attack_model: AttackModel
    threats: list[Threat]
    settings: TrainSettings
    updates_made: int = 0

    def refresh(self) -> None:
        """The weights no longer change, so the attack model is never out of date."""


class OwnLoop:
    """The loop is called once, and never for a probe. Its whole run is one entry of the history."""

    def __init__(self, settings: TrainSettings, run: Run, device: torch.device, progress: Progress) -> None:
        self.settings, self.run, self.device, self.progress = settings, run, device, progress
        (self.plugin,) = settings.plugins("trainer")
        with watching_files() as self.opened_on_import:
            trainer = load_plugins(settings).trainer
        assert trainer
        self.trainer = trainer
        self.source = initial_source(settings)
        self.feed = Feed(settings, device, image_format=self.source.image_format)

    def finish(self) -> History:
        """Claim the folder, and call the loop unless its work is there already."""
        settings, run, feed = self.settings, self.run, self.feed
        config = describe_run(run, settings, self.source, None, feed, describe_device(self.device))
        config = claim(run, settings, None, config)
        if history := run.history():
            self.progress.note(f"In {run.folder}, the training is done.")
            return history

        x, y = self._examples()
        self.progress.note(f"Training {settings.name()} on {len(x):,} examples, on {config.device}.")
        began_ns = run.config_path.stat().st_mtime_ns  # Files are dated by the clock of their file system.
        with self._recording_divergence():
            with watching_files() as opened_files, counting_passes_of_any_model() as count:
                began = time.perf_counter()
                network = self._trained_on(x, y)
                seconds = time.perf_counter() - began
            del x, y
            with self._keeping_the_weights_of(network):
                opened, tensors = self._stored_and_reopened(network)
            accuracies = self._validated(opened.model())

        entry = {"epoch": 1, "eligible": 1, **accuracies, "seconds": round(seconds, 3)}
        if passes := count.passes_giving(1 if opened.fit.probed.single else opened.fit.probed.outputs):
            entry["passes"] = passes
        else:
            config.notes.append(f"The passes of {self.plugin.label} could not be counted.")
        config = replace(config, behaviour=sample_reading(self.plugin, self.opened_on_import | opened_files, began_ns))
        card = self._card(opened.arch, opened.fit.probed.outputs)
        logits = sample_logits(opened.fit.network, card, self.device)
        content = tensors_as_checkpoint(tensors, replace(card, training=replace(config, epoch=1), logits=logits))
        run.write_config(config)
        for name in ("last", "best"):
            write_file(run.checkpoint(name), content)
        run.write_history([entry])  # It goes last, because it marks the run as finished.
        return [entry]

    def _examples(self) -> tuple[Tensor, Tensor]:
        """Return the examples that the built-in loop trains on. They share no memory with the held-out ones."""
        feed = self.feed
        shape = tuple(feed.sample().shape[1:])
        needed = feed.examples * math.prod(shape) * _BYTES_PER_VALUE
        if self.device.type == "cpu" and needed > psutil.virtual_memory().available:
            raise UsageError(
                f"{self.plugin.label} gets all {feed.examples:,} examples as one tensor, and its {needed / 1e9:.1f} GB "
                "do not fit in memory. Use a smaller --train-size or --image-size."
            )
        x, filled = torch.empty(feed.examples, *shape, device=self.device), 0
        for split in filter(None, [feed.train, feed.extra]):
            for batch in self._batches(split):
                x[filled : filled + len(batch)] = batch
                filled += len(batch)
        return x, feed.labels.clone()

    def _batches(self, split: Split) -> Iterator[Tensor]:
        for indices in torch.arange(len(split)).split(max(1, VALUES_PER_CHUNK // math.prod(split.shape))):
            x = split.inputs(indices).to(self.device)
            yield self.feed.layout(x) if self.feed.layout else x

    def _trained_on(self, x: Tensor, y: Tensor) -> nn.Module:
        """Call the loop, and return its network without the wrappers that only speed it up."""
        trainer, (threat,) = self.trainer, self.feed.threats
        seed_all(self.settings.seed)
        try:
            with torch.enable_grad():
                network = trainer(x, y, threat, context=no_context(trainer))
        except AttackError as error:
            if "NaN" not in str(error):
                raise
            raise _diverged(trainer.where) from None
        if not isinstance(network, nn.Module):
            gave = "nothing" if network is None else f"a {type(network).__name__}"
            raise UsageError(f"{trainer.where} must return the trained torch.nn.Module; it gave {gave}.")
        while isinstance(network, _PARALLEL) or "_orig_mod" in network._modules:  # The second is torch.compile's.
            network = next(network.children())
        return network

    def _stored_and_reopened(self, network: nn.Module) -> tuple[Opened, dict[str, Tensor]]:
        """Open the network from what a checkpoint will hold, and check that it gives the same logits."""
        feed, path, arch = self.feed, self.run.checkpoint("best"), stored_arch(network)
        network = with_all_registered(network).float().to(self.device).eval()
        if not all(weight.isfinite().all() for weight in network.parameters()):
            raise _diverged(self.trainer.where)
        weights = state_tensors(network) | structure_entry(network)
        reopened = rebuilt(consented_structure(weights, path, trusted=False), weights, path)
        source = ModelSource(arch, lambda *_: (reopened, arch), self._card(arch, feed.classes), NONE)
        opened = open_on_data(source, replace(feed.dataset, test=feed.held_out), self.device, self.progress)
        opened.fit.probed.check_covers(feed.classes)
        before, after = (_outputs(module, feed.sample()) for module in (network, reopened))
        if before.isnan().any():
            raise _diverged(self.trainer.where)
        if not torch.allclose(before, after, rtol=_ROUNDING, atol=_ROUNDING):
            raise ModelError("Read back, it gives other logits. Its randomness must come from torch, NumPy or random.")
        return opened, weights

    def _validated(self, model: nn.Module) -> dict[str, float]:
        finished: Any = _FinishedModel(model, AttackModel(model, _ROWS), self.feed.threats, self.settings)
        try:
            return validate(finished, self.feed.held_out, self.settings.seed)
        except Diverged:
            raise _diverged(self.trainer.where) from None

    def _card(self, arch: str, classes: int) -> Card:
        return Card(arch, tuple(self.feed.sample().shape[1:]), classes, InputStatistics(NONE.mean, NONE.std))

    @contextmanager
    def _keeping_the_weights_of(self, network: nn.Module) -> Iterator[None]:
        """If the network cannot be stored whole, save its state dict, so that the training is not lost."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Diverged):
                raise
            path = self.run.checkpoint("returned")
            write_file(path, safetensors.torch.save(state_tensors(network)))
            reason = str(error) if isinstance(error, BenchError) else f"It cannot be pickled ({cause(error)})."
            raise ModelError(
                f"The network that {self.plugin.label} returned cannot be used. {reason} Its weights are in {path}."
            ) from error

    @contextmanager
    def _recording_divergence(self) -> Iterator[None]:
        """Leave a record if the loop fails, or a leaderboard would see only its surviving seeds."""
        try:
            yield
        except RunError as error:
            if not out_of_memory(error):
                why = "The model's outputs stopped being finite." if isinstance(error, Diverged) else "The loop failed."
                write_divergence(self.run.folder, Divergence(epoch=1, step=0, cause=why))
            raise
        clear_divergence(self.run.folder)


def _diverged(where: str) -> Diverged:
    return Diverged(f"In {where}, the model's weights or outputs stopped being finite. Try a lower learning rate.")


def _outputs(network: nn.Module, x: Tensor) -> Tensor:
    with seeded(0), full_precision(x.device):
        return torch.cat([part.detach().float().flatten() for part in tensors_in(network(x.clone())).values()])
