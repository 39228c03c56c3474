"""The network that a run starts from."""

from dataclasses import replace
from pathlib import Path

import torch

from bench.data.split import Dataset
from bench.errors import UsageError
from bench.hardware.cluster import Cluster
from bench.hardware.devices import derived_seed
from bench.models.model_source import ModelSource
from bench.models.normalization import Normalized
from bench.models.sources import open_model
from bench.opening.model import fresh_source, open_on_data
from bench.plugins.stored_network import is_stored_arch
from bench.progress import Progress
from bench.records.run import Card, InputStatistics, weights_file
from bench.records.weight_folders import is_model_folder
from bench.training.feed import Feed
from bench.training.linear_probe import start_head_from_probe
from bench.training.settings import TrainSettings


def initial_source(settings: TrainSettings) -> ModelSource:
    if settings.init is None:
        return fresh_source(settings.arch or "")  # A user's own loop builds its network itself.
    path = Path(settings.init).expanduser()
    start = path if is_model_folder(path) else weights_file(path)
    if start.exists():
        source = open_model(str(start), arch=settings.arch, trust_code=settings.trust_code)
    else:
        source = open_model(settings.init)  # A name on a hub brings its own network.
    if source.image_format and (side := settings.image_size):
        source = replace(source, image_format=source.image_format.at((3, side, side)))
    return source


def initial_model(
    settings: TrainSettings,
    feed: Feed,
    progress: Progress,
    source: ModelSource | None = None,
    keep_head: bool = False,
    *,
    starts_on: Cluster | None = None,
) -> tuple[Normalized, Card]:
    """Build the model, and set the feed to the layout and the labels that it takes.

    Fresh weights depend on the seed and the architecture alone, so runs with one seed start alike.
    `starts_on` is the cluster of a run that starts now. Without it no linear probe is fitted, since the weights will
    be replaced or never used.
    """

    def sorted_by_folder() -> Dataset:
        feed.read("sorted")
        return feed.dataset

    source = source or initial_source(settings)
    if source.card and is_stored_arch(source.card.arch) and not settings.arch:
        raise UsageError(
            f"The network in {settings.init} came from a --trainer. To train it further, name its class with "
            "--arch FILE.py:callable."
        )
    torch.manual_seed(derived_seed(settings.seed, "weights"))
    opened = open_on_data(
        source,
        feed.dataset,
        feed.device,
        progress,
        training=True,
        layout=settings.layout,
        normalize=settings.normalize,
        sorted_by_folder=sorted_by_folder,
        keep_head=keep_head,
    )
    feed.layout, feed.classes = opened.fit.layout, opened.fit.probed.outputs
    if feed.warning:
        progress.note(f"Warning: {feed.warning}")
    model = opened.model_to_train()
    if starts_on and settings.init_head == "probe":
        start_head_from_probe(model, feed, starts_on, progress, head_is_new=opened.has_new_head)
    statistics = InputStatistics(opened.normalization.mean, opened.normalization.std)
    return model, Card(opened.arch, tuple(feed.sample().shape[1:]), opened.fit.probed.outputs, statistics)
