"""One weight update, the same for every method, attack, outer step and norm."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.attacks.attack_model import AttackModel
from bench.attacks.graphs import graph_cache
from bench.attacks.modes import allows_tf32, eval_mode, no_reentrant_checkpoints
from bench.attacks.threat import Threat
from bench.errors import UsageError
from bench.hardware.cluster import ALONE, Cluster
from bench.hardware.tuning import tune_for_training
from bench.methods import method_named
from bench.plugins.calling import Bound, shown
from bench.plugins.naming import is_own
from bench.progress import SILENT, Progress
from bench.training.contexts import Contexts
from bench.training.curricula import CURRICULA
from bench.training.example_norms import parameters_without_a_rule
from bench.training.inner import Inner, inner_attack, threats
from bench.training.losses import Objective
from bench.training.optimizers import create_optimizer, freeze, rate_share, warmed_up
from bench.training.outer import OUTERS, Outer, OwnOuter, perturbed_weights
from bench.training.settings import PLUGINS, TrainSettings
from bench.training.tally import Effects, Observed
from bench.wording import dimensions


class Plugins(NamedTuple):
    """The loss, and whichever of the other parts are the user's own."""

    objective: Objective
    augment: list[Bound]
    inner: Bound | None
    outer: Bound | None
    optimizer: Bound | None
    schedule: Bound | None


def load_plugins(settings: TrainSettings) -> Plugins:
    """Raises if one cannot be used."""

    def loaded(name: str) -> list[Bound]:
        plugins = [Bound(plugin, PLUGINS[name]) for plugin in settings.plugins(name)]
        for plugin in plugins if name == "optimizer" else []:
            rates = {key: getattr(settings, key) for key in ("lr", "weight_decay") if plugin.takes(key)}
            plugin.plugin = plugin.plugin.given(rates | plugin.plugin.parameters)
        return [plugin.checked() for plugin in plugins]

    single = (next(iter(loaded(name)), None) for name in ("inner", "outer", "optimizer", "schedule"))
    return Plugins(Objective(settings), loaded("augment"), *single)


class Stepper:
    """Trains `model`, which is on the device of the sample `x`."""

    def __init__(
        self,
        settings: TrainSettings,
        model: nn.Module,
        x: Tensor,
        classes: int,
        updates_per_epoch: int,
        cluster: Cluster = ALONE,
        progress: Progress = SILENT,
        examples: int | None = None,
    ) -> None:
        self.settings, self.model, self.cluster, self.progress = settings, model, cluster, progress
        self.updates_per_epoch, self.updates_made = updates_per_epoch, 0
        self._updates, self._classes = settings.epochs * updates_per_epoch, classes
        self.plugins = plugins = load_plugins(settings)
        loss = plugins.objective.plugin if is_own(settings.method) else None
        self._in_the_update = list(filter(None, [loss, plugins.inner, plugins.outer]))
        self.own_plugins = [
            *self._in_the_update,
            *plugins.augment,
            *filter(None, [plugins.optimizer, plugins.schedule]),
        ]
        self.takes_context = any(plugin.takes_context for plugin in self.own_plugins)
        examples = examples or settings.batch_size * updates_per_epoch
        self.threats, self.effects = threats(settings), Effects(settings.norm, x.device)
        self.contexts = Contexts(settings, self.threats[0], examples, classes, updates_per_epoch, cluster, x.device)
        self.attack_steps: int | None = None  # more than one once a quick run has collapsed
        self._inners: dict[tuple[Threat, int | None], Inner | None] = {}
        if settings.freeze:
            freeze(model, settings.freeze, x)

        rows = -(-settings.batch_size // cluster.size)
        inner = self.inner(self.threats[0])
        passes = 2 * inner.threat.steps * rows * self._updates if inner else 0
        attacked = bool(settings.eps) or method_named(settings.method).curriculum is not None
        self.tuned = tuned = tune_for_training(
            model, x, passes, rows, progress, attacked=attacked, plain=settings.plain, capture=settings.capture
        )
        with eval_mode(model):
            slow = parameters_without_a_rule(model, x) if settings.alpha else {}
        if slow:
            progress.note(
                f"There is no quick rule for the per-example gradients of {next(iter(slow))} ({len(slow)} such "
                "parameters), so each update takes one more backward pass per example."
            )
        self.attack_model, self.refresh, self._dtype = tuned.attack_model, tuned.refresh, tuned.dtype
        # For radii that occur once, each of which would otherwise be compiled and captured afresh.
        self._eager = AttackModel(
            self.attack_model.network, self.attack_model.rows, channels_last=self.attack_model.channels_last
        )
        if self.attack_model.channels_last:
            model.to(memory_format=torch.channels_last)

        curriculum = CURRICULA[method_named(settings.method).curriculum]
        self.curriculum = curriculum(settings, model, self.attack_model, x[0], classes, updates_per_epoch, cluster)
        patch_dtype = None if tuned.dtype == torch.float32 else tuned.dtype
        self.outer: Outer = (
            OwnOuter(model, cluster, plugins.outer, partial(self.contexts.of, "outer"))
            if plugins.outer
            else OUTERS[settings.outer](model, settings.alpha, cluster, patch_dtype, list(slow.values()))
        )
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.replays, self.has_replayed = self._may_replay(), False
        self.optimizer = create_optimizer(settings, plugins.optimizer, model, x, self.replays)
        self._group_shares = [float(group["lr"]) / settings.lr for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups if self.replays else []:
            group["lr"] = torch.tensor(group["lr"], device=x.device)  # a replayed graph reads the rate from there

    def _may_replay(self) -> bool:
        """A replay skips Python, which would freeze a counter, a schedule or a branch in the user's code."""
        if not self.attack_model.replays or self.cluster.size > 1 or self.plugins.optimizer:
            return False
        takes_context = any(plugin.takes_context for plugin in self._in_the_update)
        if self.settings.capture and takes_context:
            self.progress.note(
                "A plug-in that takes `context` changes with each update, so only the attack is captured."
            )
        return not self._in_the_update or (self.settings.capture and not takes_context)

    def stop_replaying(self, reason: str) -> None:
        self.replays = self.has_replayed = False
        self.progress.note(f"Updates run without CUDA graphs: {reason}.")

    @property
    def speed_ups(self) -> list[str]:
        half, device = self._dtype == torch.bfloat16, self.contexts.device
        used = {
            "update in bf16": half,
            "update in tf32": not half and allows_tf32(device),
            "update as a graph": self.has_replayed,
        }
        return [*self.attack_model.speed_ups, *(name for name, on in used.items() if on)]

    def rate(self, update: int) -> float:
        return self.settings.lr * rate_share(self.settings, self.plugins.schedule, update, self._updates)

    def radius_share(self, update: int) -> float:
        return warmed_up(self.settings.eps_warmup, update, self._updates)

    def inner(self, threat: Threat) -> Inner | None:
        """The built-in attack that is in use now, if any is."""
        made = None if self.plugins.inner else inner_attack(self.settings, self.attack_steps, threat)
        # A graph is found again only for the very same attack.
        return self._inners.setdefault((threat, self.attack_steps), made) if threat in self.threats else made

    def __call__(self, x: Tensor, y: Tensor, update: int, generator: torch.Generator) -> Observed:
        """Make update number `update` (from 0) on the whole batch, of which this process reads only its shard."""
        batch_size, self.updates_made = len(y), update + 1
        threat, share = self.threats[update % len(self.threats)], self.radius_share(update)
        threat = replace(threat, eps=share * threat.eps, step=share * threat.step)
        if self.takes_context:
            self.contexts.begin(update, batch_size, threat)
        inner = self.inner(threat)
        start = inner.start(inner.threat, x, generator) if inner else x
        x, y, start = map(self.cluster.shard, (x, y, start))
        for number, augment in enumerate(self.plugins.augment):
            x, y = self._augmented(augment, f"augment {number}", x, y)
        if self.curriculum.simplifies(update):
            with eval_mode(self.model):
                x, original = self.curriculum.simplify(x, y, update, batch_size), x
            self.effects.simplified(original, x)

        rate = self.rate(update)
        for group, part in zip(self.optimizer.param_groups, self._group_shares, strict=True):
            group["lr"] = group["lr"].fill_(rate * part) if torch.is_tensor(group["lr"]) else rate * part
        epoch, step_in_epoch = divmod(update, self.updates_per_epoch)
        gamma = self.settings.awp_gamma if epoch >= (self.settings.awp_warmup or 0) else 0
        arguments = (x, y, start, threat, batch_size, gamma, self.outer.refits(step_in_epoch), inner)

        def make() -> Observed:
            if self.replays and self.attack_model.replays and share == 1:
                return Observed(*graph_cache(x.device)(self, Stepper._update, *arguments, state=self._state))
            return self._update(*arguments)

        return self.tuned.within_memory(make)

    def _augmented(self, augment: Bound, role: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        found = augment(x, y, context=partial(self.contexts.of, role))
        if not (isinstance(found, tuple | list) and len(found) == 2 and all(map(torch.is_tensor, found))):
            raise UsageError(f"{augment.where} must return x and y; it gave {shown(found)}.")
        inputs, labels = augment.points(found[0], x, finite=False), found[1].detach().to(x.device)
        soft = labels.is_floating_point()
        if labels.shape != ((len(x), self._classes) if soft else (len(x),)):
            raise UsageError(
                f"{augment.where} must return y as {len(x)} whole numbers, or as "
                f"{dimensions((len(x), self._classes))} probabilities; it gave {shown(labels)} of {labels.dtype}."
            )
        if soft and not ((labels >= 0).all() & ((labels.sum(1) - 1).abs() < 1e-2).all()):
            raise UsageError(f"{augment.where} must return rows of probabilities that each add up to one.")
        if self.settings.eps and not ((inputs > -1e-4) & (inputs < 1 + 1e-4)).all():
            raise UsageError(f"{augment.where} returned pixels outside [0, 1], which no attack can take. Clamp them.")
        return inputs, labels.to(x.dtype if soft else torch.int64)

    def _state(self) -> Iterator[Tensor]:
        """Every tensor that an update changes."""
        for module in (self.model, self.attack_model.network):
            if isinstance(module, nn.Module):
                yield from (*module.parameters(), *module.buffers())
        yield from (value for entry in self.optimizer.state.values() for value in entry.values() if value is not None)
        yield from (*self.outer.state(), self.effects.sums)

    def _attacked(self, x: Tensor, y: Tensor, start: Tensor, threat: Threat, inner: Inner | None) -> Tensor:
        with eval_mode(self.model):
            if own := self.plugins.inner:
                found = own(self.model, x.clone(), y.clone(), threat, context=partial(self.contexts.of, "inner"))
                return own.points(found, x, finite=not self.replays)
            attack_model = self.attack_model if threat in self.threats else self._eager
            return attack_model.repeated(_search, inner, x, start, y)[0] if inner else x

    def _update(
        self,
        x: Tensor,
        y: Tensor,
        start: Tensor,
        threat: Threat,
        batch_size: int,
        gamma: float,
        refit: bool,
        inner: Inner | None,
    ) -> Observed:
        x_adv = self._attacked(x, y, start, threat, inner)
        x, x_adv = x.detach(), x_adv.detach()
        losses = partial(self.plugins.objective.losses, self.model, x, x_adv, y, partial(self.contexts.of, "loss"))
        self.model.zero_grad()
        precision = nullcontext() if self._dtype == torch.float32 else in_half_precision(self.model, self._dtype)
        # ENGM, AWP and MSGD's own backward pass all name their inputs, which such a checkpoint refuses.
        with precision, no_reentrant_checkpoints(), perturbed_weights(self.model, losses, gamma, self.cluster) as rise:
            weighted = self.outer.backward(losses, (x, x_adv), refit, batch_size)
            gradient_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
            self.optimizer.step()
        if rise is not None:
            self.effects.perturbed(rise, weighted.losses)
        self.refresh()
        return Observed(weighted.losses.detach(), weighted.weights, weighted.norms, gradient_norm)


def _search(attack_model: AttackModel, inner: Inner, x: Tensor, start: Tensor, y: Tensor) -> tuple[Tensor]:
    return (inner.search(attack_model, inner.threat, x, start, y),)


@contextmanager
def in_half_precision(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Only the model's own calls. Its weights, its logits and whatever a loss does with them stay in fp32."""
    plain = model.forward

    def forward(x: Tensor) -> Any:
        # Not cached: AWP and SAM change the weights between calls, and a graph must cast them at each replay.
        with torch.autocast(x.device.type, dtype, cache_enabled=False):
            return plain(x).float()

    model.forward = forward
    try:
        yield
    finally:
        del model.forward
