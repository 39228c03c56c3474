"""Loading the user's own parts of a run, and checking what an augmentation returns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.errors import UsageError
from bench.plugins.calling import Bound, Context, shown
from bench.threats import Threat
from bench.training.settings import PLUGINS, TrainSettings
from bench.wording import dimensions

_ROUNDING = 1e-4


@dataclass(frozen=True)
class Plugins:
    """Each part is None where the run uses a built-in one."""

    loss: Bound | None
    inner: Bound | None
    outer: Bound | None
    augment: list[Bound]
    optimizer: Bound | None
    schedule: Bound | None
    trainer: Bound | None

    @property
    def in_the_update(self) -> list[Bound]:
        """These run inside the work that a CUDA graph would replay."""
        return [plugin for plugin in (self.loss, self.inner, self.outer) if plugin]

    @property
    def all(self) -> list[Bound]:
        return [plugin for plugin in (*self.in_the_update, *self.augment, self.optimizer, self.schedule) if plugin]


def load_plugins(settings: TrainSettings) -> Plugins:
    """Load the plug-ins that the settings name, and refuse any that cannot be called as its part requires."""

    def load_all(name: str) -> list[Bound]:
        loaded = [Bound(plugin, PLUGINS[name]) for plugin in settings.plugins(name)]
        if name == "optimizer":
            for bound in loaded:
                rates = {key: getattr(settings, key) for key in ("lr", "weight_decay") if bound.takes(key)}
                bound.plugin = bound.plugin.given(rates | bound.plugin.parameters)
        if name == "trainer":
            for bound in filter(lambda bound: bound.takes("seed"), loaded):
                bound.plugin = bound.plugin.given({"seed": settings.seed})
        return [bound.checked() for bound in loaded]

    def load(name: str) -> Bound | None:
        return next(iter(load_all(name)), None)

    return Plugins(
        loss=load("method"),
        inner=load("inner"),
        outer=load("outer"),
        augment=load_all("augment"),
        optimizer=load("optimizer"),
        schedule=load("schedule"),
        trainer=load("trainer"),
    )


def no_context(plugin: Bound) -> Callable[[], Context]:
    """Stand in for the context of a plug-in that is not called on a batch."""

    def refuse() -> Context:
        raise UsageError(f"{plugin.where} cannot take `context`, which belongs to a batch.")

    return refuse


def augmented(
    augment: Bound, x: Tensor, y: Tensor, classes: int, threat: Threat, context: Callable[[], Context]
) -> tuple[Tensor, Tensor]:
    """Call a user's augmentation, and refuse what it returns unless training can use it."""
    found = augment(x, y, context=context)
    if not (isinstance(found, tuple | list) and len(found) == 2 and all(map(torch.is_tensor, found))):
        raise UsageError(f"{augment.where} must return x and y; it gave {shown(found)}.")
    inputs, labels = augment.points(found[0], x, finite=False), found[1].detach().to(x.device)
    is_soft = labels.is_floating_point()
    if labels.shape != ((len(x), classes) if is_soft else (len(x),)):
        raise UsageError(
            f"{augment.where} must return y as {len(x)} whole numbers, or as "
            f"{dimensions((len(x), classes))} probabilities; it gave {shown(labels)} of {labels.dtype}."
        )
    if is_soft and not ((labels >= 0).all() & ((labels.sum(1) - 1).abs() < 1e-2).all()):
        raise UsageError(f"{augment.where} must return rows of probabilities that each add up to one.")
    if threat.eps and not ((threat.clip(inputs) - inputs).abs() < _ROUNDING).all():
        raise UsageError(f"{augment.where} returned pixels outside [0, 1], which no attack can take. Clamp them.")
    return inputs, labels.to(x.dtype if is_soft else torch.int64)
