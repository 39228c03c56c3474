"""Evaluating a model that the caller goes on using."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from bench.attacks.modes import eval_mode
from bench.data.loading import split_from_arrays
from bench.data.split import Dataset
from bench.errors import UsageError
from bench.evaluation.batches import explaining_memory
from bench.evaluation.journal import Journal
from bench.evaluation.measurement import Measurement
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, chosen_examples, chosen_threat, describe_model, first_inputs
from bench.hardware.cluster import ALONE
from bench.hardware.devices import choose_device, own_random_state
from bench.leaderboards.record import Result
from bench.models.normalization import NONE, Normalized, parse_normalization
from bench.probing import class_count
from bench.progress import SILENT, Progress
from bench.settings import parse_settings

_FOR_FILES = ("arch", "key", "trust_pickle", "data", "data_dir", "image_size", "save_adversarial")


def evaluate(
    model: nn.Module, x: Any, y: Any, *, name: str | None = None, progress: Progress = SILENT, **given: Any
) -> Result:
    """Evaluate `model` on the inputs `x`, in [0, 1], with labels `y`. Nothing is stored and the model is left as found.

    The keywords are the flags of `bench eval`, such as `norm`, `eps` and `suite`. It runs where the model is.
    """
    settings = parse_settings(EvalSettings, given)
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if unusable := [setting for setting in _FOR_FILES if getattr(settings, setting)]:
        raise UsageError(f"`{unusable[0]}` is for bench.evaluate_checkpoint, which works with files.")
    tensors = list(chain(model.parameters(), model.buffers()))
    device = choose_device(settings.device or str(tensors[0].device if tensors else getattr(x, "device", "cpu")))
    name = name or type(model).__name__
    with (
        explaining_memory(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # Seeding reaches every GPU's generator, even for a model on the CPU.
        own_random_state(torch.device("cuda") if torch.cuda.is_initialized() else device),
        _borrowed(model, device) as network,
    ):
        split = split_from_arrays(x, y)
        dataset = Dataset("arrays", int(split.labels.max()) + 1, None, split, "none")
        examples, about_data = chosen_examples(dataset, settings.n, device, progress)
        normalization = parse_normalization(settings.normalize) if settings.normalize else NONE
        normalization.check_fits(examples.shape)
        normalized = Normalized(network, normalization).to(device)
        outputs = class_count(normalized, first_inputs(examples, settings), dataset.classes)
        about_model = describe_model(network, "in memory", type(model).__name__, str(normalization))
        subject = Subject(normalized, about_model, examples, about_data, outputs, chosen_threat(settings, {}, progress))
        keywords = "".join(f", {key}={value!r}" for key, value in given.items())
        measurement = Measurement(subject, settings, Journal(), ALONE, progress)
        return measurement.result(name, f"bench.evaluate(model, x, y{keywords})")


@contextmanager
def _borrowed(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The model frozen and in eval mode; a copy, if it must move or become fp32."""
    tensors = [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()]
    if any(t.dtype != torch.float32 or t.device != device or t.is_inference() for t in tensors):
        model = copy.deepcopy(model).float().to(device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        model.requires_grad_(False)
        with eval_mode(model):
            yield model
    finally:
        for parameter in trainable:
            parameter.requires_grad_()
        for layer, name, buffer, saved in buffers:  # a layer may edit a buffer or replace it, even in eval mode
            buffer.data.copy_(saved)
            setattr(layer, name, buffer)
