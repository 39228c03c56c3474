"""From what the user typed to a model and the data that it is evaluated on."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.data.loading import load_dataset
from bench.data.split import ArraySplit, Dataset
from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, chosen_examples, chosen_threat, describe_model, first_inputs
from bench.models.model_source import ImageFormat
from bench.models.normalization import Normalization, Normalized, parse_normalization
from bench.models.normalization_choice import choose_normalization
from bench.models.sources import ModelSource, open_model
from bench.probing import class_count
from bench.progress import Progress
from bench.wording import dimensions

_VALUES_TO_FIND_NORMALIZATION = 2**25


@dataclass(frozen=True)
class Opened:
    subject: Subject
    source: ModelSource


def open_subject(path: str, settings: EvalSettings, device: torch.device, progress: Progress) -> Opened:
    normalization = parse_normalization(settings.normalize) if settings.normalize else None
    source = open_model(
        path,
        arch=settings.arch,
        key=settings.key,
        trust_pickle=settings.trust_pickle,
        norm=settings.norm,
        dataset=settings.data,
    )
    trained = source.card.training.get("settings", {}) if source.card else {}
    threat = chosen_threat(settings, trained or {"norm": source.norm}, progress)
    dataset = _dataset(source, settings)
    examples, about_data = chosen_examples(dataset, settings.n, device, progress)

    network, arch = source.build(examples.shape, dataset.classes)
    for notice in source.notices:
        progress.note(notice)
    network.to(device).requires_grad_(False)
    sample = first_inputs(examples, settings)
    shaped = _taking(network, sample, source, dataset)
    assert dataset.test is not None
    outputs = class_count(shaped, sample, int(dataset.test.labels.max()) + 1)
    normalization = normalization or source.normalization
    if normalization is None:
        tried = _InParts(shaped, settings.batch_size) if settings.batch_size else shaped
        normalization = _found_normalization(tried, dataset, device, progress)
    normalization.check_fits(examples.shape)
    model = Normalized(shaped, normalization).to(device).eval()
    if outputs > dataset.classes:
        progress.note(f"The model has {outputs} outputs and the data {dataset.classes} classes; label k is output k.")
    about_model = describe_model(network, path, arch, str(normalization))
    return Opened(Subject(model, about_model, examples, about_data, outputs, threat), source)


def _dataset(source: ModelSource, settings: EvalSettings) -> Dataset:
    run = source.card.training if source.card else {}
    data, folder = settings.data or run.get("data_source"), settings.data_dir or run.get("data_dir")
    if not data:
        raise UsageError("This model does not say what data it is for. Pass --data, such as --data cifar10.")
    side = settings.image_size or run.get("settings", {}).get("image_size")
    own = source.image_format
    crop, interpolation = (own.crop_fraction, own.interpolation) if own else (1.0, "bilinear")
    images = ImageFormat((3, side, side), crop, interpolation) if side else own
    return load_dataset(
        data,
        data_dir=Path(folder) if folder else None,
        image_size=images.size if images else None,
        crop_fraction=crop,
        interpolation=interpolation,
        need_train=False,
    )


class _Reshaping(nn.Module):
    """Stands before a network that wants vectors where we recognised images, or the reverse."""

    def __init__(self, shape: tuple[int, ...], channels_last: bool = False) -> None:
        super().__init__()
        self.shape, self.channels_last = shape, channels_last

    def forward(self, x: Tensor) -> Tensor:
        return (x.permute(0, 2, 3, 1) if self.channels_last else x).reshape(-1, *self.shape)


class _InParts(nn.Module):
    def __init__(self, network: nn.Module, rows: int) -> None:
        super().__init__()
        self.network, self.rows = network, rows

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.network(part) for part in x.split(self.rows)])


def _taking(network: nn.Module, sample: Tensor, source: ModelSource, dataset: Dataset) -> nn.Module:
    shape = tuple(sample.shape[1:])
    if source.card and source.card.shape != shape:
        if len(source.card.shape) == len(shape):
            trained, given = dimensions(source.card.shape), dimensions(shape)
            raise UsageError(f"The model was trained on inputs of {trained}, but the data's are {given}.")
        return nn.Sequential(_Reshaping(source.card.shape), network)
    if dataset.stored_flat and not _accepts(network, sample) and _accepts(network, sample.flatten(1)):
        assert isinstance(dataset.test, ArraySplit)
        as_stored = _Reshaping((math.prod(shape),), channels_last=not dataset.test.examples.is_contiguous())
        return nn.Sequential(as_stored, network)
    return network


def _accepts(network: nn.Module, sample: Tensor) -> bool:
    try:
        class_count(network, sample, 2)
    except UsageError:
        return False
    return True


def _found_normalization(
    network: nn.Module, dataset: Dataset, device: torch.device, progress: Progress
) -> Normalization:
    split = dataset.train or dataset.test
    assert split is not None
    count = min(len(split), 1000, max(100, _VALUES_TO_FIND_NORMALIZATION // math.prod(split.shape)))
    indices = torch.arange(count) * len(split) // count  # spread out, since files are often sorted by class
    normalization, sentence = choose_normalization(network, split.inputs(indices).to(device), split.labels[indices])
    progress.note(sentence if dataset.train else f"{sentence} There are no training images, so test images decided.")
    return normalization
