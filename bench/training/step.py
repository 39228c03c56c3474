"""One weight update, the same for every method, outer optimiser and norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.attacks.graphs import GraphCache
from bench.attacks.modes import eval_mode
from bench.attacks.threat import Threat
from bench.hardware.cluster import ALONE, Cluster
from bench.hardware.tuning import training_dtype, tune, untuned
from bench.progress import SILENT, Progress
from bench.training.awp import perturbed_weights
from bench.training.curricula import CURRICULA
from bench.training.methods import method_row
from bench.training.objectives import build_objective
from bench.training.outer.norms import unruled_parameters
from bench.training.outer.weighting import OUTERS, Weighted
from bench.training.schedules import SCHEDULES
from bench.training.settings import TrainSettings


class Observed(NamedTuple):
    """What an update saw, left on the device. All but the last are per example."""

    losses: Tensor
    weights: Tensor
    norms: Tensor
    gradient_norm: Tensor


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
    ) -> None:
        self.settings, self.model, self.cluster = settings, model, cluster
        self.updates_per_epoch, self.updates_made = updates_per_epoch, 0
        self.threat = Threat(settings.norm, settings.eps, settings.step, settings.steps)
        self.objective = build_objective(settings)
        self._attack = self.objective.attack if settings.eps else None

        rows = -(-settings.batch_size // cluster.size)
        passes = 2 * settings.steps * rows * updates_per_epoch * settings.epochs if self._attack else 0
        dtype = training_dtype(x.device)
        with eval_mode(model):
            tuned = untuned(model, rows) if settings.plain else tune(model, x, passes, dtype, progress, most_rows=rows)
            unruled = unruled_parameters(model, x) if settings.alpha else {}
        if unruled:
            progress.note(
                f"There is no quick rule for the per-example gradients of {next(iter(unruled))} ({len(unruled)} such "
                "parameters), so each update takes one more backward pass per example."
            )
        self.searcher, self.refresh = tuned.searcher, tuned.refresh
        if self.searcher.channels_last:
            model.to(memory_format=torch.channels_last)

        curriculum = CURRICULA[method_row(settings.method).curriculum]
        self.curriculum = curriculum(settings, model, self.searcher, x[0], classes, updates_per_epoch, cluster)
        patch_dtype = None if tuned.dtype == torch.float32 else tuned.dtype
        self.outer = OUTERS[settings.outer](model, settings.alpha, cluster, patch_dtype, list(unruled.values()))
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._averaged = cluster.averaging(model)
        self._graphs = GraphCache() if self.searcher.replays and cluster.size == 1 else None
        self.optimizer = self._optimizer(x.device)

    def _optimizer(self, device: torch.device) -> torch.optim.Optimizer:
        settings, replayed = self.settings, self._graphs is not None
        # A replayed graph reads the rate from the device.
        rate = torch.tensor(settings.lr, device=device) if replayed else settings.lr
        shared: dict[str, Any] = {"lr": rate, "weight_decay": settings.weight_decay, "fused": replayed or None}
        if settings.optimizer == "adam":
            return torch.optim.Adam(self._parameters, betas=(settings.momentum, 0.999), capturable=replayed, **shared)
        return torch.optim.SGD(self._parameters, momentum=settings.momentum, **shared)

    def rate(self, update: int) -> float:
        updates = self.settings.epochs * self.updates_per_epoch
        return self.settings.lr * SCHEDULES[self.settings.schedule](update, updates)

    def __call__(self, x: Tensor, y: Tensor, update: int, generator: torch.Generator) -> Observed:
        """Make update number `update` (from 0) on the whole batch, of which this process works on its shard."""
        batch_size, self.updates_made = len(y), update + 1
        start = self.objective.start(self.threat, x, generator)
        x, y, start = map(self.cluster.shard, (x, y, start))
        if self.curriculum.simplifies(update):
            with eval_mode(self.model):
                x = self.curriculum.simplify(x, y, update, batch_size)

        group = self.optimizer.param_groups[0]
        group["lr"] = group["lr"].fill_(self.rate(update)) if self._graphs else self.rate(update)
        epoch, step_in_epoch = divmod(update, self.updates_per_epoch)
        gamma = self.settings.awp_gamma if epoch >= (self.settings.awp_warmup or 0) else 0
        arguments = (x, y, start, batch_size, gamma, self.outer.refits(step_in_epoch))
        return Observed(*self._graphs(self._update, *arguments) if self._graphs else self._update(*arguments))

    def _update(self, x: Tensor, y: Tensor, start: Tensor, batch_size: int, gamma: float, refit: bool) -> Observed:
        with eval_mode(self.model):
            x_adv = self._attack(self.searcher, self.threat, x, start, y) if self._attack else x
        x, x_adv = x.detach(), x_adv.detach()
        weighted: list[Weighted] = []

        def losses() -> Tensor:
            # Clones, since a model may normalise its input in place.
            return self.objective.losses(self.model, x.clone(), x_adv.clone(), y)

        def mean_weighted_loss() -> Tensor:
            weighted.append(self.outer.weigh(losses, (x, x_adv), refit))
            return (weighted[0].weights * weighted[0].losses).sum() * (self.cluster.size / batch_size)

        self.optimizer.zero_grad()
        with perturbed_weights(self.model, losses, gamma, self.cluster):
            self._averaged(mean_weighted_loss).backward(inputs=self._parameters)
            gradient_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
            self.optimizer.step()
        self.refresh()
        return Observed(weighted[0].losses.detach(), weighted[0].weights, weighted[0].norms, gradient_norm)
