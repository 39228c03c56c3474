"""An evaluation from start to end: open the model on its data, plan the attacks, run them, record the result."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.attacks.modes import eval_mode
from bench.attacks.threat import Threat
from bench.data.in_memory import dataset_in_memory
from bench.data.split import Dataset, Split
from bench.errors import UsageError
from bench.evaluation.batches import Journal, explaining_memory, journal_for
from bench.evaluation.measurement import Measurement
from bench.evaluation.plan import check_files, plan_attacks, plan_pgd20, plan_trial
from bench.evaluation.recording import (
    check_room_for_breaks,
    result_of,
    save_adversarial,
    store,
    training_info,
    with_command,
)
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, borrowed, open_source, open_subject, subject_on
from bench.hardware.cluster import ALONE, Cluster, joined
from bench.hardware.devices import choose_device, describe_device, own_random_state
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE
from bench.models.programs import as_module
from bench.norms import DEFAULT_NORM, NORMS
from bench.plugins.user_code import classes_digest
from bench.progress import SILENT, Progress
from bench.records.intervals import count_ones
from bench.records.result import Result
from bench.records.run import Run
from bench.settings import parse_settings, spelled

_FOR_FILES = (
    "arch",
    "key",
    "trust_pickle",
    "data",
    "data_dir",
    "image_size",
    "class_order",
    "labels",
    "save_adversarial",
)


def evaluate_checkpoint(
    source: Path | str, out: Path | str | None = None, *, progress: Progress = SILENT, **given: Any
) -> Result:
    """Evaluate, or go on evaluating, and store the result under `out`. The keywords are the flags of `bench eval`."""
    settings = parse_settings(EvalSettings, given)
    check_files(settings)
    return evaluate_and_store(source, out, settings, progress)[0]


def evaluate_and_store(
    source: Path | str, out: Path | str | None, settings: EvalSettings, progress: Progress
) -> tuple[Result, Path]:
    began, run = time.perf_counter(), _finished_run(Path(source).expanduser())
    file, device = str(run.checkpoint("best") if run else source), choose_device(settings.device)
    with _undisturbed(device), joined(device) as cluster, ExitStack() as stack:
        progress = progress if cluster.leads else SILENT

        model = open_source(file, settings)
        subject = open_subject(model, file, settings, device, progress)
        stack.enter_context(eval_mode(subject.model))
        folder = Path(out).expanduser() if out else run.folder if run else _usual_folder(Path(source), model)

        plan = plan_attacks(subject, settings, progress)
        check_room_for_breaks(subject, settings)
        stack.enter_context(cluster.owning(folder))
        progress.note(
            f"Evaluating {source} on {len(subject.examples):,} examples of {subject.about_data.name}, "
            f"{NORMS[subject.threat.norm].symbol} ε = {spelled(subject.threat.eps)}, on {describe_device(device)}."
        )

        def journal_of(subject: Subject) -> Journal:
            return cluster.by_leader(partial(journal_for, subject, settings, folder))

        seconds = {"opening": time.perf_counter() - began}
        unattacked, journal = replace(subject, threat=Threat(DEFAULT_NORM, 0, 0, 0)), journal_of(subject)
        measurement = Measurement(plan, journal, cluster, progress).run(partial(journal_of, unattacked))

        result = result_of(measurement, folder.resolve().name, "", settings.claim, cluster.size)
        result = with_command(result, str(source), settings, folder)
        if run:
            began = time.perf_counter()
            result = _with_other_epochs(result, run, model, subject, settings, journal_of, cluster, progress)
            seconds["epochs"] = time.perf_counter() - began
        result = replace(result, seconds=result.seconds | {stage: round(own, 4) for stage, own in seconds.items()})
        path = cluster.by_leader(partial(store, result, measurement, settings, folder))
        progress.note(f"Stored {path}")
        if settings.save_adversarial:
            cluster.by_leader(partial(save_adversarial, measurement, settings))
            cluster.by_leader(journal.discard)  # it holds every break again
    return result, path


def evaluate(
    model: nn.Module | torch.export.ExportedProgram,
    x: Any,
    y: Any = None,
    *,
    name: str | None = None,
    progress: Progress = SILENT,
    **given: Any,
) -> Result:
    """Evaluate `model` on the inputs `x`, in [0, 1], with labels `y`. Nothing is stored and the model is left as found.

    In place of both, `x` may be a Dataset or a DataLoader.
    The keywords are the flags of `bench eval`, such as `norm`, `eps` and `suite`. It runs where the model is.
    """
    settings = parse_settings(EvalSettings, given)
    kind, model = type(model).__name__, as_module(model)
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if unusable := [setting for setting in _FOR_FILES if getattr(settings, setting)]:
        raise UsageError(f"`{unusable[0]}` is for bench.evaluate_checkpoint, which works with files.")
    tensors = list(chain(model.parameters(), model.buffers()))
    device = choose_device(settings.device or str(tensors[0].device if tensors else getattr(x, "device", "cpu")))
    with _undisturbed(device), borrowed(model, device) as network:
        code = classes_digest(map(type, network.modules()))
        source = ModelSource(kind, lambda *_: (network, kind), normalization=NONE, code_sha256=code)
        subject = subject_on(source, "in memory", dataset_in_memory(x, y, settings.n), settings, device, progress)
        measurement = Measurement(plan_attacks(subject, settings, progress), Journal(), ALONE, progress).run()
        keywords = "".join(f", {key}={value!r}" for key, value in given.items())
        return result_of(
            measurement,
            name or kind,
            f"bench.evaluate(model, {'data' if y is None else 'x, y'}{keywords})",
            settings.claim,
        )


def evaluate_held_out(
    run: Run, examples: Callable[[Dataset], Split], settings: EvalSettings, progress: Progress = SILENT
) -> Result:
    """Score a tuning trial: attack its best epoch on the `examples` that stand in for the test set.

    Only the clean pass and the strongest of our attacks in the suite run, and nothing is stored or drawn.
    """
    file, device = str(run.checkpoint("best")), choose_device(settings.device)
    with _undisturbed(device):
        subject = open_subject(open_source(file, settings), file, settings, device, SILENT, examples)
        with eval_mode(subject.model):
            measurement = Measurement(plan_trial(subject, settings, progress), Journal(), ALONE, progress).run_trial()
        return result_of(measurement, run.folder.name, "")


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """By the caller's autocast or inference mode, and leaving the caller's random state alone."""
    with (
        explaining_memory(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # Seeding reaches every GPU's generator, even for a model on the CPU.
        own_random_state(torch.device("cuda") if torch.cuda.is_initialized() else device),
    ):
        yield


def _finished_run(path: Path) -> Run | None:
    if not path.is_dir():
        return None
    run = Run(path)
    if not run.config_path.exists() and any(path.glob(f"*/{run.config_path.name}")):
        raise UsageError(f"{path} is not a run folder. bench.evaluate_all takes a folder of runs.")
    config = run.config()
    if (done := len(run.history())) < (epochs := config.settings["epochs"]):
        raise UsageError(
            f"{path} has finished {done} of {epochs} epochs. Repeat its train command to finish it, or give "
            f"{run.checkpoint('last')} to evaluate it as it is."
        )
    return run


def _usual_folder(path: Path, model: ModelSource) -> Path:
    in_a_run = model.card and Run(path.parent).config_path.exists()
    return Path("runs") / (f"{path.resolve().parent.name}-{path.stem}" if in_a_run else model.name)


def _with_other_epochs(
    result: Result,
    run: Run,
    best: ModelSource,
    subject: Subject,
    settings: EvalSettings,
    journal_of: Callable[[Subject], Journal],
    cluster: Cluster,
    progress: Progress,
) -> Result:
    """PGD-20 on a run's last and kept epochs. The figures show overfitting, and choose nothing."""
    if not (best.card and best.card.training and (epoch := best.card.training.epoch)):
        raise UsageError(f"{run.checkpoint('best')} was not written by bench train. Give that file, not its folder.")

    def outcomes(checkpoint: Path, heading: str) -> dict[str, str]:
        assert subject.dataset
        device, verdicts = subject.first(1).device, result.outcomes
        other = subject_on(open_source(str(checkpoint), settings), "", subject.dataset, settings, device, SILENT)
        if other.about_model.sha256 != subject.about_model.sha256:
            progress.note(heading)
            measurement = Measurement(plan_pgd20(other, settings, progress), journal_of(other), cluster, progress)
            measurement.run_attacks()
            verdicts = measurement.verdicts()
        return {key: verdicts[key] for key in ("clean", "pgd20") if key in verdicts}

    def accuracy(kept: int) -> dict[str, float]:
        found = outcomes(run.kept_checkpoint(kept), f"Kept epoch {kept}:")
        return {"epoch": kept} | {key: 100 * count_ones(own) / len(own) for key, own in found.items()}

    last = outcomes(run.checkpoint("last"), "The last checkpoint, for Overfit:")["pgd20"] if result.threat.eps else None
    by_epoch = [] if settings.skip_epochs else list(map(accuracy, run.kept_epochs()))
    folder = result.model.source.removesuffix("/best.safetensors")
    training = training_info(run, folder, epoch, result.accuracy.get("pgd20"), last)
    return replace(result, training=training, by_epoch=by_epoch or None).shareable()
