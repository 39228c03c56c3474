"""The built-in training loop: its epochs, their validation, and what each leaves in the run folder."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from bench.attacks.modes import eval_mode
from bench.errors import Diverged, RunError, UsageError, out_of_memory
from bench.hardware.cluster import Cluster
from bench.hardware.devices import (
    derived_seed,
    describe_device,
    generator_for,
    seed_all,
)
from bench.methods import ALPHA, FT_RATIO
from bench.progress import Progress
from bench.records.divergence import Divergence, clear_divergence, write_divergence
from bench.records.run import History, Run, RunConfig
from bench.records.upgrade import former_ways
from bench.training.averaging import Average
from bench.training.charts import plot_history, plot_simplified
from bench.training.curricula import Part
from bench.training.effects import idle_parts
from bench.training.feed import Feed, loader_died
from bench.training.folder import best_epoch, claim, describe_run, publish
from bench.training.network import initial_model, initial_source
from bench.training.resume import WholeState, load_state, restore, save_state, snapshot
from bench.training.settings import TrainSettings
from bench.training.step import Stepper
from bench.training.tally import LossDiverged, Tally
from bench.training.validation import collapse_in, may_collapse, more_steps, validate

_SECONDS_BETWEEN_PLOTS = 30
_MOST_SIMPLIFIED_SHEETS = 12
_LUCKY_EXAMPLES = 1.5  # Some epoch often leads by one validation example, by chance. It takes two to beat a probe.
_USE_MORE_STEPS = "Train with more attack steps (--steps), or at a smaller radius."


class Loop:
    """Trains one run, and saves after each epoch all that it needs to go on."""

    def __init__(
        self,
        settings: TrainSettings,
        run: Run,
        device: torch.device,
        cluster: Cluster,
        progress: Progress,
        draws_charts: bool = True,
    ) -> None:
        self.draws_charts = draws_charts
        self.settings, self.run, self.cluster, self.progress = settings, run, cluster, progress
        source = initial_source(settings)
        self.feed = Feed(settings, device, cluster, source.image_format)
        stored = run.config() if run.config_path.exists() else None
        former = former_ways(stored, self.feed.digest, source.pretrained)
        if former.first_examples:
            self.feed = Feed(settings, device, cluster, first_examples=True)
        self.model, self.card = initial_model(
            settings, self.feed, progress, source, former.keeps_head, starts_on=None if run.has_begun else cluster
        )
        self.updates = len(self.feed.sizes)
        self.device = describe_device(device)
        if cluster.size > 1:
            self.device += f" × {cluster.size}"
        self._config = describe_run(run, settings, source, self.card, self.feed, self.device)
        self.stepper = Stepper(
            settings,
            self.model,
            self.feed.sample(),
            self.card.classes,
            self.updates,
            cluster,
            progress,
            self.feed.examples,
            threats=self.feed.threats,
            muon_takes_embeddings=former.muon_takes_embeddings,
        )
        self.average = Average(self.model.network, settings.ema) if settings.ema else None
        self.parts = self._resumed_parts()
        self.notes: list[str] = []

    def _resumed_parts(self) -> dict[str, Part]:
        """Collect all that the resume state holds, under the names that its file uses."""
        stepper = self.stepper
        optimizer = WholeState(stepper.optimizer) if stepper.plugins.optimizer else stepper.optimizer
        parts: dict[str, Part] = {"model": self.model.network, "optimizer": optimizer, **stepper.curriculum.parts()}
        if self.average:
            parts["average"] = self.average
        if stepper.takes_context:
            parts["pieces"] = stepper.contexts
        return parts

    def finish(self, log: Callable[[dict[str, float]], None] | None) -> History:
        """Claim the folder, and make whichever epochs it still lacks."""
        settings, run = self.settings, self.run
        config = replace(self._config, takes_context=self.stepper.takes_context)
        config = self.cluster.by_leader(partial(claim, run, settings, self.card.arch, config))
        self.notes = config.notes
        if not run.state_path.exists() and (history := run.history()):
            if len(history) < settings.epochs:
                raise UsageError(f"{run.state_path} is missing, so the run cannot go on. Choose another --out.")
            return history
        history = load_state(run.state_path, self.parts) if run.state_path.exists() else []
        write_files = partial(
            publish, run, self.model.network, self.average, self.card, config, history, settings.keep_every
        )
        if len(history) < settings.epochs:
            self.progress.note(f"Training {settings.name()} on {len(self.feed.train):,} examples, on {self.device}.")
        if history:
            self.progress.note(f"In {run.folder}, {len(history)} of {settings.epochs} epochs are done.")
            self.cluster.by_leader(write_files)
        start = {} if history else self._start_as_candidate()
        if start:
            self.cluster.by_leader(write_files)

        plotted = time.monotonic()
        with self.progress.task("train", settings.epochs * self.updates, len(history) * self.updates) as advance:
            for epoch in range(len(history) + 1, settings.epochs + 1):
                with self._recording_divergence(epoch):
                    history.append(self._epoch_without_collapse(epoch, history, advance))
                history[0] |= start
                if epoch == settings.epochs:
                    for sentence in idle_parts(settings, history):
                        self._warn(sentence)
                self._write_config(config)
                # The state goes first: a run killed after it rewrites the other files when it resumes.
                self.cluster.by_leader(partial(save_state, run.state_path, self.parts, history))
                self.cluster.by_leader(write_files)
                if log and self.cluster.leads:
                    log(history[-1])
                self.progress.note(_epoch_line(history[-1], settings))
                if time.monotonic() - plotted > _SECONDS_BETWEEN_PLOTS:
                    self._plot(history)
                    plotted = time.monotonic()
        self._plot(history)
        return history

    def _start_as_candidate(self) -> dict[str, float]:
        """Validate a run that starts from a linear probe. On little data, fine-tuning often makes it worse.

        A probe is not robust, so it is no candidate where there is an adversary.
        """
        if self.settings.init_head != "probe" or self.settings.eps:
            return {}
        accuracy = self._validated(with_one_step=False)["val_clean"]
        return {"val_start": accuracy, "val_to_beat": accuracy + 100 * _LUCKY_EXAMPLES / len(self.feed.validation)}

    @contextmanager
    def _recording_divergence(self, epoch: int) -> Iterator[None]:
        """Leave a record if the recipe fails in this epoch, or a leaderboard would see only its surviving seeds."""
        try:
            yield
        except RunError as error:
            if self.cluster.leads and not (out_of_memory(error) or loader_died(error)):
                write_divergence(self.run.folder, self._divergence(error, epoch))
            raise
        if self.cluster.leads:
            clear_divergence(self.run.folder)

    def _divergence(self, error: RunError, epoch: int) -> Divergence:
        """The error's message may hold paths of this machine, so the record does not repeat it."""
        if isinstance(error, LossDiverged):
            return error.divergence
        if isinstance(error, Diverged):
            return Divergence(epoch, self.stepper.updates_made, "The model's outputs stopped being finite.")
        return Divergence(epoch, self.stepper.updates_made, "The network or a plug-in failed.")

    def _write_config(self, config: RunConfig) -> None:
        """The speed-ups add up over all attempts, since a resumed run may have other hardware."""
        config.levers.extend([name for name in self.stepper.speed_ups if name not in config.levers])
        self.cluster.by_leader(partial(self.run.write_config, config))

    def _warn(self, message: str) -> None:
        """Tell the user now, and keep the message for whoever reads the results."""
        self.progress.note(f"Warning: {message}")
        if message not in self.notes:
            self.notes.append(message)

    def _epoch_without_collapse(self, epoch: int, history: History, advance: Callable[[int], None]) -> dict[str, float]:
        """Make an epoch. A quick run that collapses in it makes it again, with more attack steps."""
        stepper, is_quick = self.stepper, self.settings.inner == "quick"
        steps = int(history[-1].get("attack_steps", 1)) if history else 1
        before = snapshot(self.parts) if more_steps(self.settings, steps) else {}
        began, passes_before = time.perf_counter(), stepper.passes
        while True:
            stepper.attack_steps = steps if is_quick else None
            entry = self._epoch(epoch, advance)
            collapse = self.cluster.gather(self._collapse(entry))[0]
            more = more_steps(self.settings, steps)
            if not (collapse and more):
                break
            self._warn(f"{collapse} That epoch is made again with {more} attack steps, as are all later ones.")
            restore(self.parts, before)
            stepper.capture_afresh()  # The optimiser's tensors are new ones.
            steps, advance = more, lambda amount: None
        if collapse and not any(map(self._collapse, history)):
            self._warn(f"{collapse} {_USE_MORE_STEPS}")
        if is_quick:
            entry["attack_steps"] = steps
        entry["passes"] = sum(self.cluster.gather(stepper.passes - passes_before))
        entry["seconds"] = round(time.perf_counter() - began, 3)
        return entry

    def _collapse(self, entry: dict[str, float]) -> str | None:
        """Validation attacks at the full radius, which a network that is still warming up has not met."""
        last_update = int(entry["epoch"]) * self.updates - 1
        if self.stepper.radius_share(last_update) < 1:
            return None
        return collapse_in(entry, len(self.feed.validation))

    def _epoch(self, epoch: int, advance: Callable[[int], None]) -> dict[str, float]:
        stepper, first_update = self.stepper, (epoch - 1) * self.updates
        with stepper.updating():
            self._plot_simplified(epoch, first_update)
            tally = self._make_updates(epoch, first_update, advance)
            entry = {"epoch": epoch, "lr": stepper.rate(first_update)} | tally.summary()
        entry |= stepper.outer.end_epoch() | stepper.effects.end_epoch(self.cluster)
        entry["eligible"] = int(not stepper.curriculum.simplifies(first_update) or epoch == self.settings.epochs)
        if stepper.takes_context:
            stepper.contexts.end_epoch()

        for module in filter(None, [self.model, self.average]):
            self.cluster.share_buffers(module)
        stepper.train_curriculum(partial(self.feed.batches, epoch), first_update + self.updates)
        accuracies = self._validated(with_one_step=may_collapse(self.settings))
        if self.average:
            entry |= {f"live_{name}": accuracies[name] for name in ("val_clean", "val_robust") if name in accuracies}
            # The swap is made in train mode, so that an adapter then merges the averaged weights.
            with self.average.swapped_in():
                accuracies |= self._validated(with_one_step=False)
        return entry | accuracies

    def _make_updates(self, epoch: int, first_update: int, advance: Callable[[int], None]) -> Tally:
        stepper, seed = self.stepper, self.settings.seed
        seed_all(derived_seed(seed, epoch, "dropout", self.cluster.rank))
        generator = generator_for(self.feed.device, seed, epoch, "attack")
        suspects = [plugin.where for plugin in stepper.plugins.all]
        tally = Tally(epoch, first_update, self.settings.value_of(ALPHA), self.cluster, suspects)
        for update, (x, y, indices) in enumerate(self.feed.indexed_batches(epoch), first_update):
            stepper.contexts.batch = indices
            tally.add(stepper(x, y, update, generator))
            if self.average:
                self.average.follow(update)
            advance(1)
        return tally

    def _validated(self, with_one_step: bool) -> dict[str, float]:
        work = partial(validate, self.stepper, self.feed.validation, self.settings.seed, with_one_step)
        with eval_mode(self.model):
            return self.stepper.tuned.within_memory(work)

    def _plot_simplified(self, epoch: int, update: int) -> None:
        curriculum, x = self.stepper.curriculum, self.feed.sample()
        if not (self.draws_charts and self.cluster.leads and curriculum.simplifies(update) and x.ndim == 4):
            return
        simplified_epochs = self.settings.value_of(FT_RATIO) * self.settings.epochs
        epochs_between_sheets = max(1, round(simplified_epochs / _MOST_SIMPLIFIED_SHEETS))
        if (epoch - 1) % epochs_between_sheets == 0:
            y = self.feed.labels[: len(x)]
            with eval_mode(self.model):
                simple = curriculum.simplify(x, y, update, self.settings.batch_size)
            plot_simplified(self.run.folder, epoch, x, y, simple)

    def _plot(self, history: History) -> None:
        if not self.draws_charts:
            return
        words = [*self.settings.words(), *(threat.norm for threat in self.stepper.threats)]
        title = f"{self.run.folder.resolve().name}: {', '.join(words)}"
        attack = self.settings.validation_attack() if self.settings.eps else None
        self.cluster.by_leader(partial(plot_history, self.run.folder, title, history, best_epoch(history), attack))


def _epoch_line(entry: dict[str, float], settings: TrainSettings) -> str:
    robust = f"  {settings.validation_attack()} {entry['val_robust']:.1f}%" if "val_robust" in entry else ""
    return (
        f"epoch {entry['epoch']}/{settings.epochs}  loss {entry['loss']:.3f}  "
        f"validation: clean {entry['val_clean']:.1f}%{robust}  ({entry['seconds']:.1f} s)"
    )
