"""Opening what is evaluated: one model, on some test examples, under one threat."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bench.attacks.modes import eval_mode
from bench.data.split import Dataset, Split, representative_order
from bench.evaluation.chosen_threat import chosen_threat, with_limits_of_run
from bench.evaluation.finding_data import check_seen_in_training, read_dataset, with_data_of_run
from bench.evaluation.settings import EvalSettings
from bench.models.checkpoint import state_tensors
from bench.models.model_source import ModelSource
from bench.models.programs import frozen_weights
from bench.models.sources import open_model
from bench.opening.model import Opened, open_on_data
from bench.progress import Progress
from bench.records.identity import Identity, defining, identity
from bench.records.result import DataInfo, ModelInfo, ThreatInfo
from bench.records.run import Run, RunConfig
from bench.threats import Threat
from bench.wording import counted, dimensions


@dataclass(frozen=True)
class Subject:
    model: nn.Module  # It takes pixels. It is frozen, in eval mode, and on the device of the examples.
    about_model: ModelInfo
    examples: Split
    about_data: DataInfo
    outputs: int
    threat: Threat
    flags: dict[str, str] = field(default_factory=dict)  # By code, the doubts that opening model and data raised.
    code_sha256: str | None = None  # The hash of the user's files that define the network.
    class_names: list[str] | None = None  # By label, where the data names its classes.
    dataset: Dataset | None = None  # The examples come from its test part.
    test_set_size: int | None = None  # It is unknown for arrays in memory, which are often a slice of a test set.
    run: Run | None = None  # The run whose best epoch the model is, if its folder was named.

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        x = self.examples.inputs(indices)
        return x, self.examples.labels[indices].to(x.device)

    def first(self, count: int) -> Tensor:
        return self.examples.inputs(torch.arange(min(count, len(self.examples))))


def open_source(path: str, settings: EvalSettings) -> ModelSource:
    trust = {"trust_pickle": settings.trust_pickle, "trust_code": settings.trust_code}
    return open_model(path, arch=settings.arch, key=settings.key, norm=settings.norm, dataset=settings.data, **trust)


def open_subject(
    source: ModelSource,
    path: str,
    settings: EvalSettings,
    device: torch.device,
    progress: Progress,
    held_out: Callable[[Dataset], Split] | None = None,
) -> Subject:
    """Open the model in the file `path`, on the data that the user names or else on its run's.

    `held_out` picks the examples that stand in for the test set.
    """
    run = source.card.training if source.card else None
    settings = with_limits_of_run(settings, run, Path(path))
    if not settings.data:
        settings = with_data_of_run(settings, run, Path(path), progress)

    def read(class_order: str | None) -> Dataset:
        ordered = replace(settings, class_order=class_order)
        dataset = read_dataset(source, ordered, Path(path), need_train=bool(held_out))
        return replace(dataset, test=held_out(dataset)) if held_out else dataset

    subject = subject_on(source, path, read(settings.class_order), settings, device, progress, partial(read, "sorted"))
    dataset, flags = subject.dataset, subject.flags
    assert dataset and dataset.test is not None
    wanted = source.image_format
    if wanted and wanted.size != subject.examples.shape and not settings.image_size:
        progress.note(f"Warning: the model is for images of {dimensions(wanted.size)}, and arrays are not resized.")
    if run and not held_out:
        flags = flags | check_seen_in_training(run, str(settings.data), dataset, subject.examples)
    return replace(subject, flags=flags, test_set_size=len(dataset.test))


def subject_on(
    source: ModelSource,
    path: str,
    dataset: Dataset,
    settings: EvalSettings,
    device: torch.device,
    progress: Progress,
    sorted_by_folder: Callable[[], Dataset] | None = None,
) -> Subject:
    """Open a model on data that has been read. `sorted_by_folder` reads it again with its folders counted from 0."""
    opened = open_on_data(
        source,
        dataset,
        device,
        progress,
        layout=settings.layout,
        normalize=settings.normalize,
        rows=settings.batch_size,
        sorted_by_folder=sorted_by_folder,
    )
    dataset, network, run = opened.dataset, opened.fit.network, source.card.training if source.card else None
    for parameter in network.parameters():
        parameter.requires_grad_(False)
    examples, tested = _chosen_examples(dataset, settings, progress)
    trained = run.settings if run else {"norm": source.norm}
    about_model = describe_model(network, path, opened.arch, str(opened.normalization))
    if layout := opened.fit.layout:
        about_model = replace(about_model, layout=f"{layout}, channels last" if layout.channels_last else str(layout))
    model_names = None if settings.class_order else opened.class_names
    return Subject(
        model=opened.model(),
        about_model=about_model,
        examples=examples.to(device),
        about_data=DataInfo(dataset.name, dataset.classes, examples.digest(), dataset.note),
        outputs=opened.fit.probed.outputs,
        threat=chosen_threat(settings, trained, dataset, tested, device, progress),
        flags=opened.flags | _unmatched_classes(opened, settings, progress),
        code_sha256=source.code_sha256,
        class_names=model_names or _names_by_label(dataset, run),
        dataset=dataset,
    )


def evaluation_identity(subject: Subject, settings: EvalSettings, *, with_scope: bool = True) -> Identity:
    """Identify an evaluation. What the settings left open counts as it was settled, so a default equals its value."""
    model, threat = subject.about_model, subject.threat
    settled: dict[str, Any] = {
        "arch": model.arch,
        "normalize": model.normalization,
        "layout": model.layout,
        "n": len(subject.examples),
        **ThreatInfo.of(threat).settings,
    }
    hashes = {"model": model.sha256, "data": subject.about_data.sha256, "labels": subject.about_data.sha256}
    if subject.code_sha256:
        hashes["arch"] = subject.code_sha256
    return identity(defining(settings, with_scope=with_scope) | settled, hashes)


def describe_model(network: nn.Module, source: str, arch: str, normalization: str) -> ModelInfo:
    sha, state = hashlib.sha256(), network.state_dict()
    if not all(isinstance(value, Tensor) for value in state.values()):
        state = state_tensors(network)
    for name, tensor in (state | frozen_weights(network)).items():
        if isinstance(tensor, Tensor):
            sha.update(repr((name, *tensor.shape)).encode())
            sha.update(tensor.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().data)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return ModelInfo(source, arch, normalization, parameters, sha.hexdigest())


@contextmanager
def borrowed(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """Lend a caller's model in eval mode, and restore it afterwards.

    A copy is lent instead if the model would have to move, become fp32 or get its shapes.
    """
    tensors = [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()]
    if any(is_lazy(t) or t.dtype != torch.float32 or t.device != device or t.is_inference() for t in tensors):
        # A lazy buffer cannot be copied, so the copy gets a new one.
        lazy = {id(buffer): nn.UninitializedBuffer() for buffer in model.buffers() if is_lazy(buffer)}
        model = copy.deepcopy(model, lazy).float().to(device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not is_lazy(buffer)
    ]
    try:
        with eval_mode(model):
            yield model
    finally:
        for parameter in trainable:
            parameter.requires_grad_()
        for layer, name, buffer, saved in buffers:  # A layer may edit a buffer or replace it, even in eval mode.
            buffer.data.copy_(saved)
            setattr(layer, name, buffer)


def _chosen_examples(dataset: Dataset, settings: EvalSettings, progress: Progress) -> tuple[Split, Tensor]:
    """Return the examples to evaluate, and their indices in the test set."""
    test = dataset.test
    assert test is not None
    if settings.n and settings.n > len(test):
        progress.note(f"--n is {settings.n:,}, but there are only {len(test):,} test examples; using them all.")
    if min(settings.n or len(test), settings.autoattack_n or len(test)) >= len(test):
        return test, torch.arange(len(test))
    order = representative_order(test.labels)
    if not torch.equal(order, torch.arange(len(test))):
        progress.note("The first examples do not stand for the whole, so they are taken in a fixed shuffled order.")
    return test.select(order[: settings.n]), order[: settings.n]


def _unmatched_classes(opened: Opened, settings: EvalSettings, progress: Progress) -> dict[str, str]:
    outputs, dataset = opened.fit.probed.outputs, opened.dataset
    if outputs > dataset.classes and dataset.class_order == "sorted" and not settings.class_order:
        return {
            "unmatched_classes": f"The model has {outputs} outputs and the data {dataset.classes} class folders, "
            "counted from 0 in sorted order, so an absent class shifts the labels. Number the folders, or confirm with "
            "--class-order sorted."
        }
    if outputs > dataset.classes:
        assert dataset.test is not None
        present = counted(dataset.test.classes_present, "class")
        progress.note(f"The model has {outputs:,} outputs and the data {present}; label k is output k.")
    return {}


def _names_by_label(dataset: Dataset, run: RunConfig | None) -> list[str] | None:
    if run and run.class_names and dataset.class_order == "matched":
        dataset = replace(dataset, class_names=dataset.class_names | run.class_names)
    return dataset.label_names()
