"""One weight update, the same for every method, attack, outer optimiser and threat."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.attacks.attack_model import AttackModel
from bench.attacks.graphs import graph_cache
from bench.attacks.modes import allows_tf32, eval_mode, no_reentrant_checkpoints
from bench.hardware.cluster import ALONE, Cluster
from bench.hardware.tuning import Tuned, tune_for_training
from bench.methods import ALPHA, AWP_GAMMA, AWP_WARMUP, method_named
from bench.progress import SILENT, Progress
from bench.threats import Threat
from bench.training import own_optimizers
from bench.training.contexts import Contexts
from bench.training.curricula import CURRICULA, Batches
from bench.training.effects import Effects
from bench.training.example_norms import parameters_without_a_rule
from bench.training.freezing import freeze
from bench.training.inner import Inner, inner_attack
from bench.training.losses import Objective
from bench.training.optimizers import create_optimizer
from bench.training.outer import OUTERS, Losses, Outer, OwnOuter, Weighted, keeping_buffers, perturbed_weights
from bench.training.passes import counting_passes
from bench.training.plugins import augmented, load_plugins
from bench.training.schedules import rate_share, warmed_up
from bench.training.settings import TrainSettings
from bench.training.tally import Observed


class _Plan(NamedTuple):
    """All that an update depends on besides its tensors. A CUDA graph is replayed only under an equal plan."""

    threat: Threat
    inner: Inner | None
    batch_size: int  # over all processes
    awp_gamma: float
    refit: bool


class Stepper:
    """Makes the updates of `model`, which is on the device of the sample `x`."""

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
        *,
        threats: list[Threat] | None = None,
        muon_takes_embeddings: bool = False,
    ) -> None:
        self.settings, self.model, self.cluster, self.progress = settings, model, cluster, progress
        self.updates_per_epoch, self.updates_made = updates_per_epoch, 0
        self.passes = 0  # that this process has made
        self.attack_steps: int | None = None  # more than one once a quick run has collapsed
        self._updates, self._classes, self._device = settings.epochs * updates_per_epoch, classes, x.device
        self._inners: dict[tuple[Threat, int | None], Inner | None] = {}
        self._passes_under: dict[_Plan, int] = {}

        self.plugins = load_plugins(settings)
        self.objective = Objective(settings, self.plugins.loss)
        self.takes_context = any(plugin.takes_context for plugin in self.plugins.all)
        self.threats = threats or settings.threats()  # Only the data's own know of a mask or a table's columns.
        self.effects = Effects(self.threats[0].as_ball(x[0].numel()), x.device)
        examples = examples or settings.batch_size * updates_per_epoch
        self.contexts = Contexts(settings, examples, classes, updates_per_epoch, cluster, x.device)
        if settings.freeze:
            freeze(model, settings.freeze.items, x)

        self.tuned = self._tune(x)
        self.attack_model, self.refresh = self.tuned.attack_model, self.tuned.refresh
        # This one serves radii that occur once, each of which would otherwise be compiled and captured afresh.
        self._eager_attack_model = AttackModel(
            self.attack_model.network, self.attack_model.rows, channels_last=self.attack_model.channels_last
        )
        without_rule = self._parameters_without_a_rule(x)
        if self.attack_model.channels_last:
            model.to(memory_format=torch.channels_last)

        curriculum = CURRICULA[method_named(settings.method).curriculum]
        self.curriculum = curriculum(settings, model, self.attack_model, x[0], classes, updates_per_epoch, cluster)
        self.outer = self._create_outer(without_rule)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.replays, self.has_replayed = self._may_replay(), False
        self.optimizer, self._group_shares = create_optimizer(
            settings, self.plugins.optimizer, model, x, self.replays, muon_takes_embeddings
        )

    def _tune(self, x: Tensor) -> Tuned:
        settings = self.settings
        rows = -(-settings.batch_size // self.cluster.size)
        inner = self.inner(self.threats[0])
        passes = 2 * inner.threat.steps * rows * self._updates if inner else 0
        attacked = bool(settings.eps) or method_named(settings.method).curriculum is not None
        return tune_for_training(
            self.model,
            x,
            passes,
            rows,
            self.progress,
            attacked=attacked,
            plain=settings.plain,
            capture=settings.capture,
        )

    def _parameters_without_a_rule(self, x: Tensor) -> list[Tensor]:
        if not self.settings.value_of(ALPHA):
            return []
        with eval_mode(self.model):
            slow = parameters_without_a_rule(self.model, x)
        if slow:
            self.progress.note(
                f"There is no quick rule for the per-example gradients of {next(iter(slow))} ({len(slow)} such "
                "parameters), so each update takes one more backward pass per example."
            )
        return list(slow.values())

    def _create_outer(self, without_rule: list[Tensor]) -> Outer:
        if self.plugins.outer:
            return OwnOuter(self.model, self.cluster, self.plugins.outer, partial(self.contexts.next_for, "outer"))
        patch_dtype = None if self.tuned.dtype == torch.float32 else self.tuned.dtype
        alpha = self.settings.value_of(ALPHA)
        return OUTERS[self.settings.outer](self.model, alpha, self.cluster, patch_dtype, without_rule)

    def _may_replay(self) -> bool:
        """A replay skips Python, which would freeze a counter, a schedule or a branch in the user's code."""
        if not self.attack_model.replays or self.cluster.size > 1 or self.plugins.optimizer:
            return False
        if not self.plugins.in_the_update:
            return True
        if self.settings.capture and any(plugin.takes_context for plugin in self.plugins.in_the_update):
            self.progress.note(
                "A plug-in that takes `context` changes with each update, so only the attack is captured."
            )
            return False
        return self.settings.capture

    def stop_replaying(self, reason: str) -> None:
        self.replays = self.has_replayed = False
        self.progress.note(f"Updates run without CUDA graphs: {reason}.")

    def capture_afresh(self) -> None:
        """Forget the CUDA graphs, since tensors that they read have been replaced. Later updates capture new ones."""
        if self.attack_model.replays:
            graph_cache(self._device).release()

    @property
    def speed_ups(self) -> list[str]:
        names = list(self.attack_model.speed_ups)
        if self.tuned.dtype == torch.bfloat16:
            names.append("update in bf16")
        elif allows_tf32(self._device):
            names.append("update in tf32")
        if self.has_replayed:
            names.append("update as a graph")
        return names

    def rate(self, update: int) -> float:
        return self.settings.lr * rate_share(self.settings, self.plugins.schedule, update, self._updates)

    def radius_share(self, update: int) -> float:
        return warmed_up(self.settings.eps_warmup, update, self._updates)

    def inner(self, threat: Threat) -> Inner | None:
        """Return the built-in attack that is in use now, if any is."""
        inner = None if self.plugins.inner else inner_attack(self.settings, self.attack_steps, threat)
        if threat not in self.threats:
            return inner
        # A graph is found again only for the very same attack.
        return self._inners.setdefault((threat, self.attack_steps), inner)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surround an epoch's updates. Afterwards the model holds the weights that are to be validated and saved."""
        if not own_optimizers.has_modes(self.optimizer):
            self.refresh()
            yield
            return
        with own_optimizers.in_training_mode(self.optimizer, self.model) as last_inputs:
            self.refresh()
            yield
        with counting_passes(self.model) as count:
            own_optimizers.refresh_statistics(self.model, last_inputs)
        self.passes += count.passes

    def train_curriculum(self, batches: Callable[[], Batches], updates_made: int) -> None:
        """Give a curriculum that learns its turn, after an epoch."""
        with eval_mode(self.model), counting_passes(self.model) as count:
            self.curriculum.after_epoch(batches, updates_made)
        self.passes += count.passes

    def __call__(self, x: Tensor, y: Tensor, update: int, generator: torch.Generator) -> Observed:
        """Make update number `update` (from 0) on the whole batch, of which this process reads only its shard."""
        self.updates_made = update + 1
        plan = self._plan(update, len(y))
        if self.takes_context:
            self.contexts.begin(update, plan.batch_size, plan.threat)
        start = plan.inner.start(plan.inner.threat, x, generator) if plan.inner else x
        x, y, start = map(self.cluster.shard, (x, y, start))
        for number, augment in enumerate(self.plugins.augment):
            context = partial(self.contexts.next_for, f"augment {number}")
            x, y = augmented(augment, x, y, self._classes, plan.threat, context)
        if self.curriculum.simplifies(update):
            x = self._simplify(x, y, update, plan.batch_size)
        self._set_rate(self.rate(update))

        def make_update() -> Observed:
            if self.replays and self.attack_model.replays and plan.threat in self.threats:
                graphs = graph_cache(self._device)
                return Observed(*graphs(self, Stepper._update, x, y, start, plan, state=self._changing_tensors))
            return self._update(x, y, start, plan)

        observed = self.tuned.within_memory(make_update)
        # A replay runs no Python, but makes the very passes that were counted when it was captured.
        self.passes += self._passes_under[plan]
        return observed

    def _plan(self, update: int, batch_size: int) -> _Plan:
        threat = self.threats[update % len(self.threats)].scaled(self.radius_share(update))
        epoch, step_in_epoch = divmod(update, self.updates_per_epoch)
        gamma = self.settings.value_of(AWP_GAMMA)
        if not gamma or epoch < self.settings.value_of(AWP_WARMUP):
            gamma = 0
        return _Plan(threat, self.inner(threat), batch_size, gamma, self.outer.refits(step_in_epoch))

    def _simplify(self, x: Tensor, y: Tensor, update: int, batch_size: int) -> Tensor:
        with eval_mode(self.model):
            simple = self.curriculum.simplify(x, y, update, batch_size)
        self.effects.add_simplification(x, simple)
        self.passes += len(x) * self.curriculum.passes(update)
        return simple

    def _set_rate(self, rate: float) -> None:
        for group, share in zip(self.optimizer.param_groups, self._group_shares, strict=True):
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(rate * share)
            else:
                group["lr"] = rate * share

    def _changing_tensors(self) -> Iterator[Tensor]:
        for module in (self.model, self.attack_model.network):
            if isinstance(module, nn.Module):
                yield from (*module.parameters(), *module.buffers())
        for state in self.optimizer.state.values():
            yield from (value for value in state.values() if value is not None)
        yield from (*self.outer.state(), self.effects.sums)

    def _update(self, x: Tensor, y: Tensor, start: Tensor, plan: _Plan) -> Observed:
        with counting_passes(self.model) as users_attack:
            x_adv = self._attacked(x, y, start, plan)
        # A built-in attack runs on a copy of the model, perhaps compiled or replayed, so it states its passes itself.
        attack_passes = len(x) * plan.inner.passes if plan.inner else users_attack.passes
        inputs = x.detach(), x_adv.detach()
        losses = partial(self.objective.losses, self.model, *inputs, y, partial(self.contexts.next_for, "loss"))
        self.model.zero_grad()
        with (
            self._modes_of_an_update(),
            counting_passes(self.model) as count,
            perturbed_weights(self.model, losses, plan.awp_gamma, self.cluster) as rise,
        ):
            weighted = self.outer.backward(losses, inputs, plan.refit, plan.batch_size)
            gradient_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
            self._step_optimizer(weighted, losses, inputs, plan.batch_size)
        if rise is not None:
            self.effects.add_perturbation(rise, weighted.losses)
        self.refresh()
        self._passes_under[plan] = attack_passes + count.passes
        return Observed(weighted.losses.detach(), weighted.weights, weighted.norms, gradient_norm)

    def _attacked(self, x: Tensor, y: Tensor, start: Tensor, plan: _Plan) -> Tensor:
        with eval_mode(self.model):
            if attack := self.plugins.inner:
                context = partial(self.contexts.next_for, "inner")
                found = attack(self.model, x.clone(), y.clone(), plan.threat, context=context)
                return attack.points(found, x, finite=not self.replays)
            if not plan.inner:
                return x
            attack_model = self.attack_model if plan.threat in self.threats else self._eager_attack_model
            (x_adv,) = attack_model.repeated(_search, plan.inner, x, start, y)
            return x_adv

    def _modes_of_an_update(self) -> ExitStack:
        modes = ExitStack()
        # ENGM, AWP and MSGD's backward pass all name their inputs, which a re-entrant checkpoint refuses.
        modes.enter_context(no_reentrant_checkpoints())
        if self.tuned.dtype != torch.float32:
            modes.enter_context(in_half_precision(self.model, self.tuned.dtype))
        if self.plugins.loss or self.plugins.outer:
            # A user's code may penalise a gradient, and only plain attention has a second derivative.
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
        return modes

    def _step_optimizer(self, weighted: Weighted, losses: Losses, inputs: tuple[Tensor, ...], batch_size: int) -> None:
        if not self.plugins.optimizer:
            self.optimizer.step()
            return

        def mean_loss(weighted: Weighted) -> Tensor:
            return self.cluster.sum((weighted.weights * weighted.losses).sum().detach()) / batch_size

        def recompute() -> Tensor:
            self.model.zero_grad()
            with keeping_buffers(self.model):
                return mean_loss(self.outer.backward(losses, inputs, refit=False, batch_size=batch_size))

        own_optimizers.step_with_closure(self.optimizer, mean_loss(weighted), recompute)


def _search(attack_model: AttackModel, inner: Inner, x: Tensor, start: Tensor, y: Tensor) -> tuple[Tensor]:
    return (inner.search(attack_model, inner.threat, x, start, y),)


@contextmanager
def in_half_precision(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Run the model's calls in `dtype`. Its weights, its logits and whatever a loss does with them stay in fp32."""

    def forward(module: nn.Module, x: Tensor) -> Any:
        # Casts are not cached: AWP and SAM change the weights between calls, and a graph must cast at each replay.
        with torch.autocast(x.device.type, dtype, cache_enabled=False):
            return type(module).forward(module, x).float()

    # As a method, it runs on the copy's weights when a user's loss copies the model.
    model.forward = MethodType(forward, model)
    try:
        yield
    finally:
        del model.forward
