"""A measurement as a result, and the files that keep it."""

import math
import platform
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import torch

from bench import __version__
from bench.attacks import autoattack
from bench.errors import UsageError
from bench.evaluation.measurement import Measurement
from bench.evaluation.pictures import plot_curve, plot_epochs, plot_examples
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, evaluation_identity
from bench.files import replacing
from bench.hardware.devices import describe_device
from bench.plugins.hashing import contents
from bench.records.identity import defining, run_identity, short_hash
from bench.records.intervals import count_ones
from bench.records.paths import portable, with_paths
from bench.records.result import Claim, Flag, Result, ThreatInfo, TrainingInfo
from bench.records.run import Run
from bench.records.store import SUFFIX, write_result
from bench.settings import invocation_of

# The breaks of up to three attacks, and the two arrays to be saved.
_COPIES = 5


def result_of(
    measurement: Measurement, name: str, command: str, claim: float | None = None, processes: int = 1
) -> Result:
    subject, plan, target = measurement.subject, measurement.plan, measurement.plan.target
    libraries = ["pyautoattack", "timm", *(library for attack in plan.attacks for library in attack.libraries)]
    versions = {"bench": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    code = {"network": subject.code_sha256} | {attack.key: attack.code for attack in plan.attacks}
    result = Result(
        name=name,
        model=subject.about_model,
        data=subject.about_data,
        threat=ThreatInfo(subject.threat.norm, subject.threat.eps, subject.threat.step),
        outcomes=measurement.verdicts(),
        flags=[Flag(code, message) for code, message in measurement.flags.items()],
        seconds={stage: round(seconds, 4) for stage, seconds in measurement.seconds.items()},
        seed=plan.seed,
        device=describe_device(target.device) + f" × {processes}" * (processes > 1),
        versions=versions | {library: version(library) for library in libraries},
        command=command,
        autoattack_standard=autoattack.is_standard(subject.outputs) and not target.random,
        curve=measurement.curve,
        code={key: digest for key, digest in code.items() if digest},
        levers=measurement.speed_ups,
        refused=measurement.refused,
        notes={key: findings.notes for key, findings in measurement.findings.items() if findings.notes},
        autoattack_version="rand" if target.random else "standard",
        labels=" ".join(map(str, subject.examples.labels.tolist())),
        class_names=subject.class_names,
        first_sha256=subject.examples.select(torch.arange(1)).digest(),
        curve_attack="fast" if plan.smallest else plan.curve,
        smallest=measurement.smallest,
        targeted=measurement.targeted,
        corruptions=measurement.corruptions,
    )
    return replace(result, claim=None if claim is None else Claim.against(claim, result.interval)).shareable()


def with_command(result: Result, source: str, settings: EvalSettings, folder: Path) -> Result:
    """With the command that repeats it."""
    usual = defining(EvalSettings())
    invocation = invocation_of(EvalSettings, {k: v for k, v in defining(settings).items() if v != usual[k]}, folder)
    stored = with_paths(source, partial(portable, run=folder))
    model = replace(result.model, source=stored if not Path(source).is_dir() else f"{stored}/best.safetensors")
    return replace(result, model=model, command=invocation.line("bench", "eval", stored), invocation=invocation)


def training_info(run: Run, folder: str, epoch: int, best_pgd20: float | None, last: str | None) -> TrainingInfo:
    """`last` is the last checkpoint's outcome under PGD-20."""
    config, history = run.config(), run.history()
    last_pgd20 = 100 * count_ones(last) / len(last) if last else None
    return TrainingInfo(
        settings=config.settings,
        command=replace(config.invocation, flags=config.invocation.flags | {"out": folder}).line("bench", "train"),
        data_sha256=config.data_sha256,
        seconds=round(sum(entry["seconds"] for entry in history), 3),
        device=config.device,
        epoch=epoch,
        history=history,
        last_pgd20=last_pgd20,
        overfit=100 * (best_pgd20 - last_pgd20) / best_pgd20 if best_pgd20 and last_pgd20 is not None else None,
        code=config.code or None,
        levers=config.levers or None,
        notes=config.notes or None,
        search=run.search(),
        last_outcomes=last,
        invocation=config.invocation,
    )


def store(result: Result, measurement: Measurement, settings: EvalSettings, folder: Path) -> Path:
    """The name follows from what was asked and from what was found, so that no other result is ever replaced."""
    run = result.training
    found = (
        result.outcomes,
        result.code,
        result.flags,
        result.curve,
        result.corruptions,
        result.by_epoch,
        result.smallest,
        result.targeted,
    )
    trained = run and (run_identity(run.settings, run.code or {}, run.data_sha256), run.epoch, run.last_outcomes)
    digest = short_hash(evaluation_identity(measurement.subject, settings), found, trained, length=8)
    label = re.sub(r"[^\w+-]+", "-", result.name)[:80]
    stem = folder / "results" / f"{label}-{settings.suite}-{digest}"
    write_result(path := Path(f"{stem}{SUFFIX}"), result)
    # Drawing is most of what repeating an evaluation costs.
    drawings: dict[str, Callable[[Path, Result], None]] = {
        "examples": partial(plot_examples, measurement),
        "curve": plot_curve,
        "epochs": plot_epochs,
    }
    for kind, draw in drawings.items():
        if not Path(f"{stem}.{kind}.pdf").exists() or (kind == "examples" and settings.examples):
            draw(Path(f"{stem}.{kind}.png"), result)
    return path


def check_room_for_breaks(subject: Subject, settings: EvalSettings) -> None:
    """Only the very same evaluation may write over the file."""
    if (file := settings.save_adversarial) is None:
        return
    path = Path(file).expanduser()
    if path.suffix.lower() != ".npz":
        raise UsageError(f"--save-adversarial writes an .npz file, so {file} needs that ending.")
    if path.exists() and _signature_in(path) != _signature(subject, settings):
        raise UsageError(f"--save-adversarial would replace {file}. Choose another name, or remove that file.")
    size = 4 * len(subject.examples) * math.prod(subject.examples.shape)
    if _COPIES * size > psutil.virtual_memory().available:
        raise UsageError(f"--save-adversarial would hold {size / 2**30:.1f} GiB, too much for this machine. Lower --n.")


def save_adversarial(measurement: Measurement, settings: EvalSettings) -> None:
    """So that anyone can check the breaks."""
    assert settings.save_adversarial
    subject = measurement.subject
    x = torch.cat([subject.examples.inputs(part).cpu() for part in torch.arange(len(subject.examples)).split(256)])
    points = x.clone()
    for example, point in measurement.breaks.items():
        points[example] = point
    target = measurement.plan.target
    predicted = torch.cat(
        [target.verifier.logits(part.to(target.device)).argmax(1).cpu() for part in points.split(256)]
    )
    tensors = {"x_adv": points, "y": subject.examples.labels, "x_clean": x}
    tensors |= {"predictions": predicted, "clean_predictions": measurement.predictions}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    arrays |= {"files": np.array(names)} if (names := subject.examples.names()) else {}
    with replacing(Path(settings.save_adversarial).expanduser()) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _signature(subject, settings)
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)


def _signature(subject: Subject, settings: EvalSettings) -> bytes:
    return f"bench {short_hash(evaluation_identity(subject, settings), contents(settings))}".encode()


def _signature_in(path: Path) -> bytes | None:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment
    return None
