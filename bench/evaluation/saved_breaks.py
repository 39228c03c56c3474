"""The file that --save-adversarial writes, with which anyone can check the breaks."""

import math
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from bench.errors import UsageError
from bench.evaluation.measurement import Measurement
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, evaluation_identity
from bench.files import replacing
from bench.plugins.hashing import contents
from bench.records.identity import short_hash

# Memory must hold the breaks of up to three attacks, and the two arrays to be saved.
_COPIES = 5
_ROWS_AT_ONCE = 256


def check_room_for_breaks(subject: Subject, settings: EvalSettings) -> None:
    """Refuse a file that cannot be written. Only the very same evaluation may replace one that exists."""
    if (file := settings.save_adversarial) is None:
        return
    path = Path(file).expanduser()
    if path.suffix.lower() != ".npz":
        raise UsageError(f"--save-adversarial writes an .npz file, so {file} needs that ending.")
    if path.exists() and _signature_in(path) != _signature(subject, settings):
        raise UsageError(f"--save-adversarial would replace {file}. Choose another name, or remove that file.")
    size = torch.float32.itemsize * len(subject.examples) * math.prod(subject.examples.shape)
    if _COPIES * size > psutil.virtual_memory().available:
        raise UsageError(f"--save-adversarial would hold {size / 2**30:.1f} GiB, too much for this machine. Lower --n.")


def save_breaks(measurement: Measurement, file: str) -> None:
    examples, target = measurement.subject.examples, measurement.target
    x = torch.cat([examples.inputs(part).cpu() for part in torch.arange(len(examples)).split(_ROWS_AT_ONCE)])
    points = x.clone()
    for example, point in measurement.breaks.items():
        points[example] = point
    predicted = [target.verifier.logits(part.to(target.device)).argmax(1).cpu() for part in points.split(_ROWS_AT_ONCE)]
    arrays = {
        **examples.saved_arrays(points, x),
        "y": examples.labels.numpy(),
        "predictions": torch.cat(predicted).numpy(),
        "clean_predictions": measurement.predictions.numpy(),
    }
    with replacing(Path(file).expanduser()) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.comment = _signature(measurement.subject, measurement.plan.settings)
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)


def _signature(subject: Subject, settings: EvalSettings) -> bytes:
    return f"bench {short_hash(evaluation_identity(subject, settings), contents(settings))}".encode()


def _signature_in(path: Path) -> bytes | None:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment
    return None
