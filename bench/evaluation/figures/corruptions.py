"""Accuracy under common corruptions (Hendrycks and Dietterich 2019)."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from bench.errors import UsageError
from bench.evaluation.figures.figure import Figure, FigureTable, ResultFields, figure_flag
from bench.records.result import Corruptions, Result
from bench.settings import text
from bench.wording import counted, dimensions

if TYPE_CHECKING:
    from torch import Tensor

    from bench.data.split import Split
    from bench.evaluation.batches import SavedBatch
    from bench.evaluation.measurement import Measurement
    from bench.evaluation.settings import EvalSettings
    from bench.evaluation.target import Target
    from bench.progress import Progress

# RobustBench averages over these. CIFAR-10-C also ships four more, meant for validation.
STANDARD = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


@dataclass
class CorruptionAccuracy(Figure):
    key, title, result_field = "corruptions", "Corruptions", "corruptions"
    absence_is_in_identity = True

    corruptions: str | None = figure_flag(
        None, text, "also measure accuracy on this folder, laid out as CIFAR-10-C", path=True
    )

    def check_files(self) -> None:
        from bench.evaluation.corrupted_files import read_corruptions

        read_corruptions(str(self.corruptions), count=1)

    def prepare(self, target: Target, settings: EvalSettings, progress: Progress) -> None:
        from bench.evaluation.corrupted_files import SEVERITIES, read_corruptions

        subject, folder = target.subject, str(self.corruptions)
        self._name = Path(folder).expanduser().resolve().name
        self._files = read_corruptions(folder, settings.n)
        for file in self._files.values():
            if file.shape != subject.examples.shape:
                theirs, ours = dimensions(file.shape), dimensions(subject.examples.shape)
                raise UsageError(f"{file.path} holds images of {theirs}, but the model is evaluated on {ours}.")
        labels = next(iter(self._files.values())).labels
        self._examples, classes = len(labels) // SEVERITIES, int(labels.max()) + 1
        if classes > subject.outputs:
            raise UsageError(f"The model has {subject.outputs} outputs, but the labels in {folder} need {classes}.")

        self._notes = []
        if 2 * classes <= subject.about_data.classes <= self._examples:
            self._notes.append(f"Its labels have {classes} classes, but the test data {subject.about_data.classes}.")
        missing = [f"{name}.npy" for name in STANDARD if name not in self._files]
        if 0 < len(missing) < len(STANDARD):
            self._notes.append(f"Missing from {self._name}, so the mean is not RobustBench's: {', '.join(missing)}.")
        for note in self._notes:
            progress.note(note)
        if settings.n and settings.n > self._examples:
            progress.note(f"--n is {settings.n:,}, but a severity has only {self._examples:,} images. All are used.")

    def passes(self, target: Target, correct: int) -> int:
        return sum(len(file) for file in self._files.values())

    def measure(self, measurement: Measurement) -> ResultFields:
        import torch

        target, batches = measurement.target, measurement.batches_without_threat()
        accuracy, sha = {}, hashlib.sha256()
        for name, file in self._files.items():
            stage = f"{name} {file.digest()}"
            sha.update(stage.encode())
            work = partial(_classify, target, file.to(target.device))
            correct = torch.zeros(len(file), dtype=torch.bool)
            for batch in batches.run(stage, torch.arange(len(file)), target.clean_batch, work, label=name):
                correct[batch.indices] = batch.values
                measurement.add_seconds(self.key, batch.details["seconds"])
            by_severity = correct.view(-1, self._examples).sum(1).tolist()
            accuracy[name] = [100 * count / self._examples for count in by_severity]
            measurement.progress.note(f"{name}: {fmean(accuracy[name]):.2f}%")
        if accuracy.keys() > set(STANDARD):
            standard = fmean(fmean(accuracy[name]) for name in STANDARD)
            self._notes.append(f"Over the {len(STANDARD)} that RobustBench uses, the mean is {standard:.2f}%.")
        measurement.notes[self.key] = self._notes
        mean = fmean(fmean(percents) for percents in accuracy.values())
        return {"corruptions": Corruptions(self._name, sha.hexdigest(), self._examples, accuracy, mean)}

    @classmethod
    def table(cls, result: Result) -> FigureTable | None:
        if not (found := result.corruptions):
            return None
        means = [fmean(severity) for severity in zip(*found.accuracy.values(), strict=True)]
        rows = [
            [name, *(f"{percent:.2f}" for percent in [*percents, fmean(percents)])]
            for name, percents in [*found.accuracy.items(), ("Mean", means)]
        ]
        severities = [str(severity) for severity in range(1, len(means) + 1)]
        examples = f"{counted(found.examples, 'example')} of each corruption and severity"
        caption = f"{found.name}: {found.mean:.2f}%, on {examples}."
        return FigureTable(["Corruption, by severity", *severities, "Mean"], rows, caption)

    @classmethod
    def summary(cls, result: Result) -> dict[str, Any]:
        return {"corruptions": {"mean": result.corruptions.mean} if result.corruptions else None}


def _classify(target: Target, file: Split, indices: Tensor, seed: int) -> SavedBatch:
    import torch

    from bench.evaluation.batches import SavedBatch

    verifier = target.verifier
    predicted = torch.cat([verifier.logits(file.inputs(part)).argmax(1) for part in indices.split(verifier.rows)])
    return SavedBatch(indices, predicted.cpu() == file.labels[indices])
