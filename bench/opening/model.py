"""Where a model meets its data: for training, evaluation, `load` and timing alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from bench.behaviour.networks import check_network
from bench.data.layouts import named_layout
from bench.data.split import ArraySplit, Dataset, Split
from bench.errors import ModelError, UsageError
from bench.hardware.devices import own_random_state
from bench.models.heads import with_new_head
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE, Calling, Normalization, Normalized, parse_normalization
from bench.models.normalization_choice import choose_normalization
from bench.models.registry import build_network, is_user_code
from bench.models.sources import open_model
from bench.opening.background import IMAGENET_CLASSES, BackgroundLast, labels_skip_background
from bench.opening.doubts import doubts_on_opening
from bench.opening.fitting import Fit, fitted
from bench.opening.probing import probe_training
from bench.opening.tables import TableModel, on_table, trained_table
from bench.progress import SILENT, Progress
from bench.records.run import Card, Run, weights_file
from bench.records.weight_folders import is_model_folder
from bench.wording import dimensions

_CIFAR_SHAPE, _CIFAR_CLASSES = (3, 32, 32), 10
_VALUES_TO_FIND_NORMALIZATION = 2**25
_FEWEST_TO_FIND_NORMALIZATION, _MOST_TO_FIND_NORMALIZATION = 100, 1000  # images
_IMAGES_TO_RECOGNISE = 64
_MADE_UP = "made up"


@dataclass(frozen=True)
class Opened:
    """A model that is ready for one data set."""

    fit: Fit  # Its network is in eval mode, and on the device.
    arch: str
    dataset: Dataset
    normalization: Normalization
    class_names: list[str] | None = None  # the model's names for its outputs
    has_new_head: bool = False
    frozen_layers: list[nn.Module] = field(default_factory=list)  # which keep their statistics in training
    flags: dict[str, str] = field(default_factory=dict)  # reasons to doubt its figures, by code

    def model(self) -> Normalized:
        """Give the model in eval mode. It takes pixels as the data set holds them."""
        return self.fit.model(self.normalization).eval()

    def model_to_train(self) -> Normalized:
        """Give the model in train mode. It takes pixels in the network's layout."""
        model = Normalized(self.fit.network, self.normalization, self.fit.probed.calling).to(self.fit.device).train()
        for layer in self.frozen_layers:
            layer.eval()
        return model


def fresh_source(arch: str) -> ModelSource:
    """Describe an architecture that gets new weights."""
    return ModelSource(
        arch,
        lambda shape, classes, images: (build_network(arch, shape, classes), arch),
        normalization=NONE,
        trained=False,
        expects_unit_range=not is_user_code(arch),
    )


def made_up_data(shape: tuple[int, ...], classes: int) -> Dataset:
    """Make random examples, for opening a model where only the size of its inputs is known."""
    examples = ArraySplit(torch.rand(2, *shape, generator=torch.Generator()), torch.zeros(2, dtype=torch.int64))
    return Dataset(_MADE_UP, classes, examples, examples, "none")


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
    normalization = _stated_normalization(source, dataset, normalize)
    if training and normalization is None:
        raise UsageError(f"{source.name} does not say how it normalises inputs. Pass --normalize (perhaps none).")

    split = _examples(dataset, training)
    network, arch = _built(source, dataset, split, layout if training else None)
    frozen = _frozen_normalisation_layers(network)
    doubts = check_network(network, arch, source, device)
    warnings = [f"Warning: {doubt}" for doubt in doubts.values()]
    notices = [*source.notices, *warnings, *_size_notices(source, split, training)]
    if dataset.table and source.trained:
        network, table_notices = on_table(network, arch, source.card, dataset.table, split, training)
        notices += table_notices
    for notice in notices:
        progress.note(notice)

    def fit_of(network: nn.Module, card: Card | None) -> Fit:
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
            card=card,
            trained=not training,
            rows=rows,
        )

    fit = fit_of(network, source.card)
    if sorted_by_folder and dataset.class_order == "imagenet" and fit.probed.outputs == len(dataset.class_names):
        dataset = sorted_by_folder()
        split = _examples(dataset, training)
        progress.note("The model has one output for each class folder, so the labels count them in sorted order.")

    other_classes = fit.probed.outputs != dataset.classes and not keep_head
    has_new_head = training and source.trained and (other_classes or not source.has_head)
    if has_new_head:
        progress.note(f"The network gets a new classifier with {dataset.classes} outputs.")
        network = with_new_head(network, arch, fit.input_shape(split), dataset.classes)
        fit = fit_of(network, source.card and replace(source.card, classes=dataset.classes))
    fit.probed.check_covers(dataset.classes if training else int(split.labels.max()) + 1, dataset.class_order)
    if training:
        fit = replace(fit, probed=probe_training(fit.network, fit.probed, fit.sample(split)))
    for notice in [*dataset.notices, *fit.probed.notices]:
        progress.note(notice)

    normalization = normalization or _found_normalization(fit, dataset, rows, progress)
    normalization.check_fits(fit.input_shape(split) if training else split.shape)
    opened = Opened(fit, arch, dataset, normalization, source.class_names, has_new_head)
    if training:
        return replace(opened, frozen_layers=[layer for name, layer in network.named_modules() if name in frozen])
    opened = replace(opened, flags=doubts | doubts_on_opening(fit, dataset, split, rows))
    # A checkpoint of ours has learnt its labels as they are, and made-up data has none to go by.
    if fit.probed.outputs == IMAGENET_CLASSES + 1 and not source.card and dataset.name != _MADE_UP:
        return _with_background_settled(opened, split, rows, progress)
    return opened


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
    """Load a checkpoint or a run's best epoch. It is on the CPU in eval mode, takes pixels in [0, 1] and gives logits.

    A model of a table takes rows in the table's own units, which its `encode` reads from a file or a DataFrame.
    The keywords are those of `bench eval`, for a file that we did not write. `shape` is one input's (3×32×32).
    """
    if (folder := Path(path).expanduser()).is_dir() and not is_model_folder(folder):
        Run(folder).config()  # This refuses a folder that is no run.
        path = weights_file(folder)
    cpu = torch.device("cpu")
    with own_random_state(cpu), torch.inference_mode(False):
        source = open_model(str(path), arch=arch, key=key, trust_pickle=trust_pickle, trust_code=trust_code)
        if not (normalize or source.normalization):
            raise ModelError(f'{path} does not say how it normalises inputs. Pass normalize=…, perhaps "none".')
        if source.card:
            dataset = made_up_data(source.card.shape, source.card.classes)
        else:
            usual_shape = source.image_format.size if source.image_format else _CIFAR_SHAPE
            dataset = made_up_data(tuple(shape or usual_shape), _CIFAR_CLASSES)
        model = open_on_data(source, dataset, cpu, normalize=normalize, rows=1).model()
    if source.card and source.card.training and (table := trained_table(source.card)):
        return TableModel(model, table, source.card.training.class_names or {}).eval()
    return model


def _stated_normalization(source: ModelSource, dataset: Dataset, normalize: str | None) -> Normalization | None:
    """Return None if it has to be found by trial, which only pixels allow."""
    if normalize:
        normalization = parse_normalization(normalize, for_pixels=not (dataset.value_range or dataset.table))
        if dataset.table and normalization != NONE:
            raise UsageError(
                "--normalize is not for tables. bench scales the columns for the networks that it trains, and gives "
                "any other model the table's own numbers: make its scaler its first layer."
            )
        return normalization
    if dataset.value_range and source.expects_unit_range:
        low, high = dataset.value_range
        return Normalization((low,), (high - low,))
    return source.normalization or (NONE if dataset.value_range or dataset.table else None)


def _examples(dataset: Dataset, training: bool) -> Split:
    split = dataset.train if training else dataset.test
    assert split is not None
    return split


def _built(source: ModelSource, dataset: Dataset, split: Split, layout: str | None) -> tuple[nn.Module, str]:
    """Build the network for examples in this layout. Some images go along, which help to recognise its variant."""
    named = named_layout(layout or "", dataset, split.shape)
    shape = named.shape if named else split.shape
    sample = (dataset.train or split).spread(_IMAGES_TO_RECOGNISE)
    if len(sample) < _IMAGES_TO_RECOGNISE or sample.shape != shape:
        return source.build(shape, dataset.classes)
    return source.build(shape, dataset.classes, lambda: sample.inputs(torch.arange(len(sample))))


def _size_notices(source: ModelSource, split: Split, training: bool) -> list[str]:
    """Say where the examples do not have the size at which the model is at its best."""
    wanted = source.image_format
    if wanted is None or not source.pretrained:
        return []
    if training and not split.streamed and split.shape != wanted.size:
        return [f"Warning: the model is for images of {dimensions(wanted.size)}, and arrays are not resized."]
    if not training and split.streamed and split.shape == wanted.size and wanted.test_side:
        return [
            f"By default the images are resized as in this model's training, to {wanted.size[-1]} pixels with a crop "
            f"of {wanted.crop_fraction:g}. timm also tests it at {wanted.test_side} with a crop of "
            f"{wanted.test_crop_fraction:g}, which --image-size {wanted.test_side} selects."
        ]
    return []


def _with_background_settled(opened: Opened, split: Split, rows: int | None, progress: Progress) -> Opened:
    """Make label k the output k of a model with 1,001 outputs, whether or not the labels count the background."""
    fit, names = opened.fit, opened.class_names
    names_skip_background = names is not None and len(names) == IMAGENET_CLASSES
    if not labels_skip_background(opened.model(), split.to(fit.device), rows, usually=names_skip_background):
        return replace(opened, class_names=["background", *names]) if names and names_skip_background else opened
    progress.note("The first of the model's 1,001 outputs is the background. It is moved behind the classes.")
    network = BackgroundLast(Normalized(fit.network, NONE, fit.probed.calling)).eval()
    fit = replace(fit, network=network, probed=replace(fit.probed, calling=Calling(fit.probed.calling.name)))
    return replace(opened, fit=fit)


def _frozen_normalisation_layers(network: nn.Module) -> set[str]:
    """Name the layers that the user's code has frozen, or has put in eval mode inside a parent that trains."""
    names = set()
    for path, parent in network.named_modules():
        for name, layer in parent.named_children():
            if not isinstance(layer, _NormBase):
                continue
            if (parent.training and not layer.training) or (layer.affine and not layer.weight.requires_grad):
                names.add(f"{path}.{name}".lstrip("."))
    return names


def _found_normalization(fit: Fit, dataset: Dataset, rows: int | None, progress: Progress) -> Normalization:
    split = _examples(dataset, training=bool(dataset.train))
    affordable = _VALUES_TO_FIND_NORMALIZATION // math.prod(split.shape)
    split = split.spread(min(_MOST_TO_FIND_NORMALIZATION, max(_FEWEST_TO_FIND_NORMALIZATION, affordable)))
    x = split.inputs(torch.arange(len(split))).to(fit.device)
    normalization, sentence = choose_normalization(fit.model(NONE), x, split.labels, rows)
    progress.note(sentence if dataset.train else f"{sentence} There are no training images, so test images decided.")
    return normalization
