"""The settings that training and evaluation share for a threat, and the limits that they set on some data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bench.data.headers import is_table
from bench.errors import UsageError
from bench.settings import number, setting
from bench.threats.limits import Limits, Table, range_ends
from bench.threats.mask_files import (
    mask_hash,
    mask_name,
    mask_source,
    names_a_mask,
    read_mask,
    shaped_like_all,
    shaped_like_one,
)
from bench.threats.masks import Mask, fingerprints
from bench.wording import dimensions

if TYPE_CHECKING:
    from torch import Tensor, device

    from bench.data.split import Dataset

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ThreatSettings:
    shift: float | None = setting(
        None, number(), "with --norm spatial, the greatest shift in pixels (3 for CIFAR)", "threat"
    )
    mask: str | None = setting(
        None,
        mask_source,
        "an .npy file or an image that gives each value its share of ε, from 0 (fixed) to 1",
        "threat",
        path=True,
    )


def limits_before_reading(data: str, value_range: str | None) -> Limits:
    """Return the limits that are known before any data is read, which is all that a threat's usual size needs."""
    low, high = range_ends(value_range)
    return Limits(low, high, table=Table() if is_table(data) else None)


def limits_of(settings: ThreatSettings, dataset: Dataset, place: device, tested: Tensor | None = None) -> Limits:
    """Return the limits on a data set's examples, with the mask on the device `place`.

    Evaluation gives the indices of the `tested` examples. Only then may the mask differ between examples.
    """
    low, high = dataset.value_range or (0, 1)
    source = settings.mask
    mask = _fitted_mask(source, dataset, place, tested) if source and names_a_mask(source) else None
    return Limits(low, high, mask, dataset.table.limits if dataset.table else None)


def _fitted_mask(source: str, dataset: Dataset, place: device, tested: Tensor | None) -> Mask:
    import torch

    split = dataset.train if tested is None else dataset.test
    assert split is not None
    mask, stored, shape = Mask(mask_hash(source), mask_name(source)), read_mask(source), split.shape
    channels_last = dataset.stored_channels_last
    for candidate in (stored, stored[0]) if len(stored) == 1 else (stored,):
        if (one := shaped_like_one(candidate, shape, channels_last)) is not None:
            return mask.for_all(torch.tensor(one, device=place).expand(shape).contiguous())

    misfit = f"The mask is {dimensions(stored.shape)}, but an example is {dimensions(shape)}"
    if tested is None:
        raise UsageError(f"{misfit}. Training takes one mask for all examples, shaped like one of them.")
    each = shaped_like_all(stored, shape, len(split), channels_last)
    if each is None:
        raise UsageError(f"{misfit} and there are {len(split):,}. Shape it like one example, or like all.")
    keys = torch.cat([fingerprints(split.inputs(part)).cpu() for part in tested.split(_ROWS_AT_ONCE)])
    return mask.for_each(torch.tensor(each[tested.numpy()], device=place), keys.to(place))
