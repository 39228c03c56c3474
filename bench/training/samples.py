"""The samples that a run keeps of how its network and its plug-ins behave."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from bench.behaviour.networks import sample_architecture, with_fixed_weights
from bench.behaviour.plugins import sample_plugin
from bench.hardware.devices import choose_device
from bench.models.normalization import NONE, Normalized
from bench.plugins.naming import plugin_in
from bench.records.behaviour import Probe, Sample, setting_of
from bench.training.plugins import load_plugins
from bench.training.settings import TrainSettings


def sample_behaviour(
    settings: TrainSettings, arch: str | None, probe: Probe, device: torch.device
) -> dict[str, Sample]:
    """Sample all of the user's code in a run. The keys are settings. A second augmentation is `augment 2`."""
    samples = {"arch": sample_architecture(arch, probe, device)} if arch and plugin_in(arch) else {}
    real_model = ("network", partial(_real_model, arch, probe)) if arch else None
    plugins = load_plugins(settings)
    by_setting = {
        "method": plugins.loss,
        "inner": plugins.inner,
        "outer": plugins.outer,
        "optimizer": plugins.optimizer,
        "schedule": plugins.schedule,
    }
    for number, augmentation in enumerate(plugins.augment, 1):
        by_setting["augment" if number == 1 else f"augment {number}"] = augmentation
    threat = settings.threats()[0]
    for name, plugin in by_setting.items():
        if plugin:
            samples[name] = sample_plugin(
                setting_of(name), plugin, probe, threat, epochs=settings.epochs, device=device, real_model=real_model
            )
    return {name: sample for name, sample in samples.items() if sample}


def sample_again(settings: TrainSettings, stored: Mapping[str, Sample]) -> dict[str, Sample]:
    """Sample the code on the probe of a stored run, without reading the data. Only code that `settings` name is run."""
    probe = replace(next(iter(stored.values())).probe, model=Probe.model)
    # The run's own device may be on a cluster's node, so the best one here stands in.
    return sample_behaviour(settings, settings.arch, probe, choose_device("cpu" if settings.device == "cpu" else None))


def _real_model(arch: str, probe: Probe, device: torch.device) -> nn.Module:
    return Normalized(with_fixed_weights(arch, probe, device), NONE)
