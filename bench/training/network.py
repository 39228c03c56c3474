"""The network that a run starts from."""

from pathlib import Path

import torch

from bench.errors import UsageError
from bench.hardware.devices import derived_seed
from bench.models.checkpoint import Card
from bench.models.normalization import NONE, Normalized, parse_normalization
from bench.models.registry import build_network
from bench.models.sources import open_model
from bench.models.user_code import absolute_spec
from bench.probing import class_count
from bench.progress import Progress
from bench.runs import Run
from bench.training.feed import Feed
from bench.training.settings import TrainSettings


def initial_model(settings: TrainSettings, feed: Feed, progress: Progress) -> tuple[Normalized, Card]:
    """Fresh weights depend on the seed and the architecture alone, so runs with one seed start alike."""
    shape, classes = feed.train.shape, feed.dataset.classes
    torch.manual_seed(derived_seed(settings.seed, "weights"))
    normalization = parse_normalization(settings.normalize) if settings.normalize else None
    if settings.init is None:
        network, arch = build_network(settings.arch, shape, classes), settings.arch
    else:
        pretrained = settings.init.lower().startswith("timm:")
        run = Run(Path(settings.init).expanduser())
        start = str(run.checkpoint("best")) if run.config_path.is_file() else settings.init
        source = open_model(start, arch=None if pretrained else settings.arch)
        network, arch = source.build(shape, classes)
        for notice in source.notices:
            progress.note(notice)
        if pretrained and network.num_classes != classes:
            progress.note(f"The pretrained classifier is replaced by a new one with {classes} outputs.")
            network.reset_classifier(classes)  # type: ignore[operator]
        normalization = normalization or source.normalization
        if normalization is None:
            raise UsageError(f"{settings.init} does not say how it normalises inputs. Pass --normalize (perhaps none).")
    normalization = normalization or NONE
    normalization.check_fits(shape)
    model = Normalized(network, normalization).to(feed.device).eval()
    outputs = class_count(model, feed.sample(), classes)
    return model.train(), Card(absolute_spec(arch), shape, outputs, normalization, {})
