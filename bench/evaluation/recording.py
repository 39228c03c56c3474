"""Turning a measurement into a result, and storing the result with its pictures."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from bench import __version__
from bench.attacks import autoattack
from bench.errors import ResultError
from bench.evaluation.figures import FIGURES
from bench.evaluation.measurement import Measurement
from bench.evaluation.pictures import plot_examples
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import evaluation_identity
from bench.hardware.devices import describe_device
from bench.records.identity import defining, run_identity, short_hash
from bench.records.result import Result, ThreatInfo
from bench.records.store import SUFFIX, file_label, read_result, write_result
from bench.settings import invocation_of


def result_of(measurement: Measurement, name: str, command: str = "") -> Result:
    subject, plan, target = measurement.subject, measurement.plan, measurement.target
    libraries = ["pyautoattack", "timm", *(library for attack in plan.attacks for library in attack.libraries)]
    versions = {"bench": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    code = {"network": subject.code_sha256} | {attack.key: attack.code for attack in plan.attacks}
    device, processes = describe_device(target.device), measurement.workspace.cluster.size
    return Result(
        name=name,
        model=subject.about_model,
        data=subject.about_data,
        threat=ThreatInfo.of(subject.threat),
        outcomes=measurement.verdicts(),
        flags=measurement.all_flags(),
        seconds={stage: round(seconds, 4) for stage, seconds in measurement.seconds.items()},
        seed=plan.settings.seed,
        device=f"{device} × {processes}" if processes > 1 else device,
        versions=versions | {library: version(library) for library in libraries},
        command=command,
        autoattack_standard=autoattack.is_standard(subject.outputs) and not target.random,
        code={key: digest for key, digest in code.items() if digest},
        levers=measurement.speed_ups,
        refused=measurement.refused,
        notes={key: notes for key, notes in measurement.notes.items() if notes},
        autoattack_version="rand" if target.random else "standard",
        labels=" ".join(map(str, subject.examples.labels.tolist())),
        class_names=subject.class_names,
        first_sha256=subject.examples.select(torch.arange(1)).digest(),
        behaviour={attack.key: attack.sample for attack in plan.attacks if attack.sample} or None,
        row=plan.settings.row,
        **measurement.figure_fields,
    ).shareable()


def with_command(result: Result, source: str, settings: EvalSettings, folder: Path) -> Result:
    """Add the command that repeats the result. `source` names the model as it may be stored."""
    defaults = defining(EvalSettings())
    given = {name: value for name, value in defining(settings).items() if value != defaults[name]}
    invocation = invocation_of(EvalSettings, given | {"row": settings.row}, folder)
    model = replace(result.model, source=f"{source}/best.safetensors" if result.training else source)
    return replace(result, model=model, command=invocation.line("bench", "eval", source), invocation=invocation)


def store(result: Result, measurement: Measurement, folder: Path) -> tuple[Result, Path]:
    """Write the result and its pictures. Return the result as it is stored, and its file."""
    settings = measurement.plan.settings
    stem = folder / "results" / f"{file_label(result.name)}-{settings.suite}-{_digest(result, measurement)}"
    path = Path(f"{stem}{SUFFIX}")
    if not (result.row or result.training):
        with suppress(ResultError):  # Repeating an evaluation without --row does not take the model out of its row.
            result = replace(result, row=read_result(path).row)
    write_result(path, result)

    # Drawing is most of what repeating an evaluation costs, so a picture that exists is kept.
    if settings.examples or not (measurement.plan.is_for_a_verdict or Path(f"{stem}.examples.pdf").exists()):
        plot_examples(measurement, result, Path(f"{stem}.examples.png"))
    for figure in FIGURES:
        if figure.picture and not Path(f"{stem}.{figure.picture}.pdf").exists():
            figure.draw(result, Path(f"{stem}.{figure.picture}.png"))
    return result, path


def _digest(result: Result, measurement: Measurement) -> str:
    """Hash what was asked and what was found, so that a result never replaces a different one."""
    asked = evaluation_identity(measurement.subject, measurement.plan.settings)
    figures = [part for figure in FIGURES for part in figure.identity(result)]
    found = (result.outcomes, result.code, result.flags, *figures)
    trained = None
    if run := result.training:
        trained = (run_identity(run.settings, run.code or {}, run.data_sha256), run.epoch, run.last_outcomes)
    return short_hash(asked, found, trained, length=8)
