"""Reading a folder of corrupted images that is laid out as CIFAR-10-C.

It holds `labels.npy`, and for each corruption a `NAME.npy` with five severities of the same images in a row.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.data.arrays import checked_examples, checked_labels
from bench.data.split import Split, representative_order
from bench.errors import UsageError
from bench.wording import cause, listing

SEVERITIES = 5
_PUBLISHED_ROWS = SEVERITIES * 10_000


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

    def stored(self, indices: Tensor) -> Tensor:
        examples = _examples(self.path, self.rows[indices.cpu()])
        return (examples.float() if examples.is_floating_point() else examples).to(self.device)


def read_corruptions(source: str, count: int | None) -> dict[str, MappedSplit]:
    """Open each corruption's file, by name. It serves `count` rows of each severity, the mildest first."""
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
    rows = torch.arange(len(labels)).view(SEVERITIES, -1)
    rows = rows[:, representative_order(labels[rows[0]])[:count]].flatten()
    labels = labels[rows]
    return {
        name: MappedSplit(path, rows, labels, tuple(_examples(path, rows[:1]).shape[1:]))
        for name, path in files.items()
    }


def _labels(path: Path, lengths: dict[Path, int]) -> Tensor:
    """Return a label for each row of a file, and refuse files whose `lengths` do not fit the labels."""
    labels = checked_labels(_mapped(path), str(path))
    if SEVERITIES * len(labels) in lengths.values():  # The file labels only one severity.
        labels = labels.repeat(SEVERITIES)
    lengths = {path: len(labels)} | lengths
    # The commonest length is taken for the right one. A tie goes to the longer, since files are cut and never grow.
    files_by_length = Counter(lengths.values())
    rows = max(len(labels), max(files_by_length, key=lambda length: (files_by_length[length], length)))
    if odd := [f"{file} has {length:,} rows" for file, length in lengths.items() if length != rows]:
        raise UsageError(f"{'; '.join(odd)}, where {rows:,} are needed: {SEVERITIES} severities of the same images.")
    # Files that were all cut alike would be read with the wrong severities.
    if rows != _PUBLISHED_ROWS and not torch.equal(labels, labels[: rows // SEVERITIES].repeat(SEVERITIES)):
        names = listing([file.name for file in lengths])
        raise UsageError(
            f"The files in {path.parent} are short: {names} have {rows:,} "
            f"rows, which are not {SEVERITIES} severities of the same images, since the labels do not repeat."
        )
    return labels


def _examples(path: Path, rows: Tensor) -> Tensor:
    return checked_examples(_mapped(path)[rows.numpy()], str(path))


def _mapped(path: Path) -> NDArray[Any]:
    try:
        return np.atleast_1d(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call, unused-ignore]
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is cut short, or is not a NumPy array ({cause(error)}). Fetch it again.") from error
