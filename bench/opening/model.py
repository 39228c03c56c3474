"""Where a model meets its data: for training, evaluation, `load` and timing alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from bench.attacks.modes import seeded
from bench.data.faults import narrow_range
from bench.data.layouts import named_layout
from bench.data.split import ArraySplit, Dataset, Split
from bench.errors import ModelError, UsageError
from bench.hardware.devices import own_random_state
from bench.models.heads import with_new_head
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE, Normalization, Normalized, parse_normalization
from bench.models.normalization_choice import choose_normalization
from bench.models.programs import is_program
from bench.models.registry import build_network
from bench.models.sources import open_model
from bench.opening.fitting import Fit, fitted
from bench.opening.probing import probe_training
from bench.progress import SILENT, Progress
from bench.records.run import Run, weights_file
from bench.records.weight_folders import is_model_folder

_CIFAR = (3, 32, 32)
_VALUES_TO_FIND_NORMALIZATION = 2**25
_IMAGES_TO_RECOGNISE = 64


@dataclass(frozen=True)
class Opened:
    fit: Fit  # its network is in eval mode, on the device
    arch: str
    dataset: Dataset
    normalization: Normalization
    frozen_layers: list[nn.Module] = field(default_factory=list)  # which keep their statistics in training
    flags: dict[str, str] = field(default_factory=dict)  # by code: reasons to doubt its figures

    def model(self) -> Normalized:
        """Takes pixels as the data set holds them."""
        return self.fit.model(self.normalization).to(self.fit.device).eval()

    def model_to_train(self) -> Normalized:
        """Takes pixels in the network's own layout, and is in train mode."""
        model = Normalized(self.fit.network, self.normalization, self.fit.probed.calling).to(self.fit.device).train()
        for layer in self.frozen_layers:
            layer.eval()
        return model


def fresh_source(arch: str) -> ModelSource:
    """An architecture with new weights."""
    return ModelSource(
        arch,
        lambda shape, classes, images: (build_network(arch, shape, classes), arch),
        normalization=NONE,
        trained=False,
    )


def made_up_data(shape: tuple[int, ...], classes: int) -> Dataset:
    """For opening a model where only the size of its inputs is known."""
    examples = ArraySplit(torch.rand(2, *shape, generator=torch.Generator()), torch.zeros(2, dtype=torch.int64))
    return Dataset("made up", classes, examples, examples, "none")


def open_on_data(
    source: ModelSource,
    dataset: Dataset,
    device: torch.device,
    progress: Progress = SILENT,
    *,
    training: bool = False,
    layout: str | None = None,
    normalize: str | None = None,
    rows: int | None = None,
    sorted_by_folder: Callable[[], Dataset] | None = None,
    keep_head: bool = False,
) -> Opened:
    """Build the network, find how it takes the examples and gives its logits, and refuse what does not fit.

    `layout` and `normalize` are as the user typed them, and `rows` is the most examples in one pass.
    `sorted_by_folder` reads the data again, with its class folders counted from 0.
    In training, a trained network gets a new head for another class count, unless `keep_head`.
    """
    if not (training or source.has_head):
        raise ModelError(f"{source.name} has no trained classifier. Train one on it with bench train --init.")
    normalization = parse_normalization(normalize) if normalize else source.normalization
    if training and normalization is None:
        raise UsageError(f"{source.name} does not say how it normalises inputs. Pass --normalize (perhaps none).")
    split = _examples(dataset, training)
    asked = named_layout(layout or "", dataset, split.shape)
    shape = asked.shape if training and asked else split.shape
    sample = (dataset.train or split).spread(_IMAGES_TO_RECOGNISE)
    enough = len(sample) == _IMAGES_TO_RECOGNISE and sample.shape == shape
    network, arch = source.build(
        shape, dataset.classes, (lambda: sample.inputs(torch.arange(len(sample)))) if enough else None
    )
    frozen = _frozen_normalisation_layers(network)
    for notice in source.notices:
        progress.note(notice)

    def fit_of(network: nn.Module) -> Fit:
        network = network.to(device).eval()
        return fitted(
            network,
            arch,
            dataset,
            split,
            normalization or NONE,
            device,
            progress,
            layout=layout,
            card=source.card,
            trained=not training,
            rows=rows,
        )

    fit = fit_of(network)
    if sorted_by_folder and dataset.class_order == "imagenet" and fit.probed.outputs == len(dataset.class_names):
        split = _examples(dataset := sorted_by_folder(), training)
        progress.note("The model has one output for each class folder, so the labels count them in sorted order.")
    other_classes = fit.probed.outputs != dataset.classes and not keep_head
    if training and source.trained and (other_classes or not source.has_head):
        progress.note(f"The network gets a new classifier with {dataset.classes} outputs.")
        network = with_new_head(network, arch, fit.layout.shape if fit.layout else split.shape, dataset.classes)
        source = replace(source, card=source.card and replace(source.card, classes=dataset.classes))
        fit = fit_of(network)
    fit.probed.check_covers(dataset.classes if training else int(split.labels.max()) + 1, dataset.class_order)
    if training:
        fit = replace(fit, probed=probe_training(fit.network, fit.probed, fit.sample(split)))
    for notice in [*dataset.notices, *fit.probed.notices]:
        progress.note(notice)
    normalization = normalization or _found_normalization(fit, dataset, rows, progress)
    normalization.check_fits(fit.layout.shape if training and fit.layout else split.shape)
    flags = {} if training else _doubts(fit, split, rows)
    return Opened(
        fit, arch, dataset, normalization, [layer for name, layer in network.named_modules() if name in frozen], flags
    )


def load(
    path: Path | str,
    *,
    arch: str | None = None,
    normalize: str | None = None,
    key: str | None = None,
    trust_pickle: bool = False,
    trust_code: bool = False,
    shape: tuple[int, ...] | None = None,
) -> nn.Module:
    """A run's best epoch, or a checkpoint: on the CPU, in eval mode, taking pixels in [0, 1] and giving logits.

    The keywords are those of `bench eval`, for a file that we did not write. `shape` is one input's (3×32×32).
    """
    if (folder := Path(path).expanduser()).is_dir() and not is_model_folder(folder):
        Run(folder).config()
        path = weights_file(folder)
    with own_random_state(cpu := torch.device("cpu")), torch.inference_mode(False):
        source = open_model(str(path), arch=arch, key=key, trust_pickle=trust_pickle, trust_code=trust_code)
        if not (normalize or source.normalization):
            raise ModelError(f'{path} does not say how it normalises inputs. Pass normalize=…, perhaps "none".')
        card, images = source.card, source.image_format
        shape, classes = (card.shape, card.classes) if card else (shape or (images.size if images else _CIFAR), 10)
        return open_on_data(source, made_up_data(tuple(shape), classes), cpu, normalize=normalize, rows=1).model()


def _examples(dataset: Dataset, training: bool) -> Split:
    split = dataset.train if training else dataset.test
    assert split is not None
    return split


def _frozen_normalisation_layers(network: nn.Module) -> set[str]:
    """By name: those that the user's code has put in eval mode inside a training parent, or has frozen."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, parent in network.named_modules()
        for name, layer in parent.named_children()
        if isinstance(layer, _NormBase)
        and ((parent.training and not layer.training) or (layer.affine and not layer.weight.requires_grad))
    }


class _InParts(nn.Module):
    def __init__(self, network: nn.Module, rows: int) -> None:
        super().__init__()
        self.network, self.rows = network, rows

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.network(part) for part in x.split(self.rows)])


def _found_normalization(fit: Fit, dataset: Dataset, rows: int | None, progress: Progress) -> Normalization:
    split = _examples(dataset, training=bool(dataset.train))
    split = split.spread(min(1000, max(100, _VALUES_TO_FIND_NORMALIZATION // math.prod(split.shape))))
    network = _InParts(fit.model(NONE), rows) if rows else fit.model(NONE)
    normalization, sentence = choose_normalization(
        network, split.inputs(torch.arange(len(split))).to(fit.device), split.labels
    )
    progress.note(sentence if dataset.train else f"{sentence} There are no training images, so test images decided.")
    return normalization


def _doubts(fit: Fit, split: Split, rows: int | None) -> dict[str, str]:
    flags = {"narrow_range": sentence} if (sentence := narrow_range(split)) else {}
    if rows != 1 and _mixes_examples(fit.model(NONE), split.inputs(torch.arange(1)).to(fit.device)):
        if is_program(fit.network):
            code, advice = "training_mode", "export or trace the model after model.eval()"
        else:
            code, advice = "batch_statistics", "give its BatchNorm running statistics, and let it follow eval()"
        flags[code] = f"An example's logits depend on the others in its batch, and so does every figure: {advice}."
    return flags


@torch.no_grad()
def _mixes_examples(model: nn.Module, x: Tensor) -> bool:
    def beside(other: Tensor) -> Tensor:
        with seeded(0):  # a random model draws the same each time
            logits: Tensor = model(torch.cat([x, other]))[0]
        return logits

    first, again, second = beside(x), beside(x), beside(1 - x)
    return torch.equal(first, again) and bool((first - second).abs().max() > 1e-3 * first.abs().max())
