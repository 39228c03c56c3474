"""The network that a run starts from."""

from dataclasses import replace
from pathlib import Path

import torch

from bench.data.split import Dataset
from bench.hardware.devices import derived_seed
from bench.models.model_source import ModelSource
from bench.models.normalization import Normalized
from bench.models.sources import open_model
from bench.opening.model import fresh_source, open_on_data
from bench.progress import Progress
from bench.records.run import Card, InputStatistics, weights_file
from bench.records.weight_folders import is_model_folder
from bench.training.feed import Feed
from bench.training.settings import TrainSettings


def initial_source(settings: TrainSettings) -> ModelSource:
    if settings.init is None:
        return fresh_source(settings.arch)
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
    settings: TrainSettings, feed: Feed, progress: Progress, source: ModelSource | None = None, keep_head: bool = False
) -> tuple[Normalized, Card]:
    """Fresh weights depend on the seed and the architecture alone, so runs with one seed start alike.

    Where the network cannot take the feed's axes or labels, the feed gives way.
    """

    def sorted_by_folder() -> Dataset:
        feed.read("sorted")
        return feed.dataset

    torch.manual_seed(derived_seed(settings.seed, "weights"))
    opened = open_on_data(
        source or initial_source(settings),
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
    statistics = InputStatistics(opened.normalization.mean, opened.normalization.std)
    return opened.model_to_train(), Card(
        opened.arch, tuple(feed.sample().shape[1:]), opened.fit.probed.outputs, statistics
    )
