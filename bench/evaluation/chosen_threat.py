"""The threat of one evaluation. Whatever the user leaves open is as in training, or else the usual for the data."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.data.split import Dataset
from bench.errors import UsageError
from bench.evaluation.asked_threats import trained_threats
from bench.evaluation.settings import EvalSettings
from bench.plugins.consent import consented_data
from bench.progress import Progress
from bench.records.run import RunConfig
from bench.threats import DEFAULT_NORM, Threat, make_threat
from bench.threats.mask_files import mask_hash
from bench.threats.settings import limits_of


def with_limits_of_run(settings: EvalSettings, run: RunConfig | None, checkpoint: Path) -> EvalSettings:
    """Fill in the range and the mask that the model was trained with, unless the user has given others."""
    if not run:
        return settings
    inherited = {}
    if run.settings.get("range") and not settings.range:
        inherited["range"] = run.settings["range"]
    if run.settings.get("mask") and not settings.mask:
        inherited["mask"] = _mask_of_run(run, checkpoint, settings.trust_code)
    return replace(settings, **inherited)


def _mask_of_run(run: RunConfig, checkpoint: Path, trusted: bool) -> str:
    stored, advice = run.settings["mask"], "Name a mask with --mask, or pass --mask none."
    try:
        file = str(consented_data(run, stored, checkpoint, trusted))
    except UsageError:
        unknown = f"{checkpoint} was trained with the mask {stored}, which is not known here."
        raise UsageError(f"{unknown} {advice}") from None
    if mask_hash(file) != run.code.get("mask"):
        raise UsageError(f"The mask {file} has changed since {checkpoint} was trained with it. {advice}")
    return file


def chosen_threat(
    settings: EvalSettings,
    trained: Mapping[str, Any],
    dataset: Dataset,
    tested: Tensor,
    device: torch.device,
    progress: Progress,
) -> Threat:
    """Build the threat for the test examples with the indices `tested`.

    `trained` holds what is known of the model's training. PGD's step is never taken from there.
    """
    assert dataset.test is not None
    norm, shape = settings.norm or trained["norm"] or DEFAULT_NORM, dataset.test.shape
    eps = dict(trained_threats(trained)).get(norm) if settings.eps is None else settings.eps
    shift = trained.get("shift") if settings.shift is None and eps != 0 else settings.shift
    limits = limits_of(settings, dataset, device, tested=tested)
    threat = make_threat(norm, eps, settings.step, values=math.prod(shape), shift=shift, limits=limits)
    threat.check()
    threat.check_inputs(shape)
    if warning := threat.warning():
        progress.note(warning)
    if settings.shift is not None and threat.shift is None:
        progress.note(f"The {threat.symbol} threat has no use for --shift.")
    return threat
