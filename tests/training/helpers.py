"""Small networks, batches and runs."""

import torch
from safetensors.torch import load_file
from torch import nn

from bench.hardware.cluster import ALONE
from bench.progress import SILENT
from bench.training.settings import train_settings
from bench.training.step import Stepper

CLASSES = 4
# 72 training examples in batches of 32, 32 and 8.
QUICK = {"device": "cpu", "train_size": 80, "batch_size": 32, "steps": 2, "epochs": 2, "nft_filters": 4}
QUICK_FLAGS = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def network(batch_norm=False, seed=0):
    """Smooth, so that rounding cannot tip an activation one way or the other."""
    torch.manual_seed(seed)
    norm = nn.BatchNorm2d if batch_norm else nn.Identity
    model = nn.Sequential(
        *[nn.Conv2d(2, 4, 3, padding=1, bias=not batch_norm), norm(4), nn.Tanh()],
        *[nn.Conv2d(4, 6, 3, 2, bias=not batch_norm), norm(6), nn.SiLU()],
        *[nn.Flatten(), nn.Linear(24, CLASSES)],
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 3
    return model


def batch(seed=0, count=6, shape=(2, 6, 6)):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(count, *shape, generator=generator), torch.randint(CLASSES, (count,), generator=generator)


def stepper_for(model, updates_per_epoch=4, cluster=ALONE, progress=SILENT, shape=(2, 6, 6), **given):
    settings = train_settings({"epochs": 4, "batch_size": 6, "steps": 3, "nft_filters": 4} | given)
    x = batch(shape=shape)[0].to(next(model.parameters()).device)
    return Stepper(settings, model, x, CLASSES, updates_per_epoch, cluster, progress)


def take_step(stepper, update, count=6):
    device = next(stepper.model.parameters()).device
    x, y = (part.to(device) for part in batch(update, count))
    return stepper(x, y, update, torch.Generator(device).manual_seed(update))


def weights(folder, name="last"):
    return load_file(folder / f"{name}.safetensors")


def without_times(history):
    return [{name: value for name, value in entry.items() if name != "seconds"} for entry in history]


def interrupt(monkeypatch, at_update, action=None):
    """Once, just before that update: Ctrl-C, or `action(stepper)`."""
    original = Stepper.__call__

    def call(self, x, y, update, generator):
        if update == at_update:
            monkeypatch.setattr(Stepper, "__call__", original)
            if action is None:
                raise KeyboardInterrupt
            action(self)
        return original(self, x, y, update, generator)

    monkeypatch.setattr(Stepper, "__call__", call)
