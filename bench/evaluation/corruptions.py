"""Accuracy under common corruptions (Hendrycks and Dietterich 2019).

The folder is laid out as CIFAR-10-C: `labels.npy`, and for each corruption a `NAME.npy` of five severities in a row.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.attacks.verifier import Verifier
from bench.data.arrays import checked_split, describe_shape
from bench.data.split import Split, representative_order
from bench.errors import UsageError
from bench.evaluation.batches import Batches, SavedBatch
from bench.evaluation.subject import Subject
from bench.evaluation.target import Target
from bench.progress import Progress
from bench.records.result import Corruptions
from bench.wording import cause

SEVERITIES = 5
_USUAL_ROWS = 10_000
# RobustBench averages over these. CIFAR-10-C also ships four more, meant for validation.
STANDARD = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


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
    """By corruption, `count` rows of each severity, mildest first."""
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
    return checked_split(_mapped(path)[rows.numpy()], torch.zeros_like(rows), str(path), "").examples


def _mapped(path: Path) -> NDArray[Any]:
    try:
        return np.atleast_1d(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call, unused-ignore]
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is cut short, or is not a NumPy array ({cause(error)}). Fetch it again.") from error


class CorruptedSet:
    def __init__(self, source: str, wanted: int | None, subject: Subject, progress: Progress) -> None:
        """Refuses files that do not fit the model, before any attack has run."""
        self._progress, self._name = progress, Path(source).expanduser().resolve().name
        self._files = read_corruptions(source, wanted)
        for file in self._files.values():
            if file.shape != subject.examples.shape:
                theirs, ours = describe_shape(file.shape), describe_shape(subject.examples.shape)
                raise UsageError(f"{file.path} holds images of {theirs}, but the model is evaluated on {ours}.")
        self._examples, classes = len(file) // SEVERITIES, int(file.labels.max()) + 1
        if classes > subject.outputs:
            raise UsageError(f"The model has {subject.outputs} outputs, but the labels in {source} need {classes}.")
        self.notes, self.seconds = [], 0.0
        if 2 * classes <= subject.about_data.classes <= self._examples:
            self.notes.append(f"Its labels have {classes} classes, but the test data {subject.about_data.classes}.")
        if 0 < len(missing := [f"{name}.npy" for name in STANDARD if name not in self._files]) < len(STANDARD):
            self.notes.append(f"Missing from {self._name}, so the mean is not RobustBench's: {', '.join(missing)}.")
        for note in self.notes:
            progress.note(note)
        if wanted and wanted > self._examples:
            progress.note(f"--n is {wanted:,}, but each severity has only {self._examples:,} images; using them all.")

    def measure(self, target: Target, batches: Batches) -> Corruptions:
        accuracy, sha = {}, hashlib.sha256()
        for name, file in self._files.items():
            sha.update((stage := f"{name} {file.digest()}").encode())
            work = partial(_classified, target.verifier, file.to(target.device))
            own = batches.run(stage, torch.arange(len(file)), 16 * target.rows, work, label=name)
            correct = torch.cat([batch.indices[batch.values] for batch in own])
            counts = (correct // self._examples).bincount(minlength=SEVERITIES).tolist()
            accuracy[name] = [100 * count / self._examples for count in counts]
            self.seconds += sum(batch.details["seconds"] for batch in own)
            self._progress.note(f"{name}: {fmean(accuracy[name]):.2f}%")
        if accuracy.keys() > set(STANDARD):
            standard = fmean(fmean(accuracy[name]) for name in STANDARD)
            self.notes.append(f"Over the {len(STANDARD)} that RobustBench uses, the mean is {standard:.2f}%.")
        mean = fmean(map(fmean, accuracy.values()))
        return Corruptions(self._name, sha.hexdigest(), self._examples, accuracy, mean)


def _classified(verifier: Verifier, file: MappedSplit, indices: Tensor, seed: int) -> SavedBatch:
    predicted = torch.cat([verifier.logits(file.inputs(part)).argmax(1) for part in indices.split(verifier.rows)])
    return SavedBatch(indices, predicted.cpu() == file.labels[indices])
