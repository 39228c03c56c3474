"""A folder laid out as CIFAR-10-C: `labels.npy`, and for each corruption a `NAME.npy` of five severities in a row."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.data.arrays import checked_split
from bench.data.split import Split
from bench.errors import UsageError
from bench.wording import cause

SEVERITIES = 5
_USUAL_ROWS = 10_000


@dataclass(eq=False)
class MappedSplit(Split):
    """Some rows of a file. It is mapped afresh for each batch, so that the pages read do not pile up in memory."""

    path: Path
    rows: Tensor
    labels: Tensor
    shape: tuple[int, ...]
    device: torch.device | str = "cpu"

    def select(self, indices: Tensor) -> "MappedSplit":
        return replace(self, rows=self.rows[indices.cpu()], labels=self.labels[indices.cpu()])

    def to(self, device: torch.device | str) -> "MappedSplit":
        return replace(self, device=device)

    def _stored(self, indices: Tensor) -> Tensor:
        examples = _examples(self.path, self.rows[indices.cpu()])
        return (examples.float() if examples.is_floating_point() else examples).to(self.device)


def read_corruptions(source: str, count: int | None) -> dict[str, MappedSplit]:
    """By corruption, the first `count` rows of each severity, mildest first."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise UsageError(f"--corruptions takes a folder laid out as CIFAR-10-C, and there is no folder {source}.")
    files = {
        path.stem.lower(): path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() == ".npy" and not path.name.startswith(".")
    }
    if not (labels_file := files.pop("labels", None)):
        raise UsageError(f"{folder / 'labels.npy'} is missing. --corruptions needs it, beside each NAME.npy.")
    if not files:
        raise UsageError(f"{folder} has labels.npy but no corruption, such as fog.npy.")
    labels = _labels(labels_file, {path: len(_mapped(path)) for path in files.values()})
    rows = torch.arange(len(labels)).view(SEVERITIES, -1)[:, :count].flatten()
    labels = labels[rows]
    return {
        name: MappedSplit(path, rows, labels, tuple(_examples(path, rows[:1]).shape[1:]))
        for name, path in files.items()
    }


def _labels(path: Path, lengths: dict[Path, int]) -> Tensor:
    """One for each row of every file."""
    stored = _mapped(path)
    labels = checked_split(np.zeros((len(stored), 1), np.uint8), stored, "", str(path)).labels
    if SEVERITIES * len(labels) in lengths.values():  # it labels one severity
        labels = labels.repeat(SEVERITIES)
    lengths = {path: len(labels)} | lengths
    ((rows, _),) = Counter(sorted(lengths.values(), reverse=True)).most_common(1)
    rows = max(rows, len(labels))
    if odd := [f"{file} has {length:,} rows" for file, length in lengths.items() if length != rows]:
        raise UsageError(f"{'; '.join(odd)}, where {rows:,} are needed: {SEVERITIES} severities of the same images.")
    # Files that were all cut alike would be read with the wrong severities.
    if rows != SEVERITIES * _USUAL_ROWS and not torch.equal(labels, labels[: rows // SEVERITIES].repeat(SEVERITIES)):
        raise UsageError(
            f"The files in {path.parent} are short: {path.name}, {list(lengths)[1].name} and any others have {rows:,} "
            f"rows, which are not {SEVERITIES} severities of the same images, since the labels do not repeat."
        )
    return labels


def _examples(path: Path, rows: Tensor) -> Tensor:
    return checked_split(_mapped(path)[rows.numpy()], rows, str(path), "").examples


def _mapped(path: Path) -> NDArray[Any]:
    try:
        return np.atleast_1d(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call, unused-ignore]
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is cut short, or is not a NumPy array ({cause(error)}). Fetch it again.") from error
