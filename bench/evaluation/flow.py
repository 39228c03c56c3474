"""An evaluation from start to end: open the model on its data, plan the attacks, run them, record the result."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from bench.attacks.modes import eval_mode
from bench.data.in_memory import dataset_in_memory
from bench.data.split import Dataset, Split
from bench.errors import UsageError
from bench.evaluation.batches import Workspace, explaining_memory
from bench.evaluation.measurement import Measurement
from bench.evaluation.plan import check_files, plan_evaluation, plan_trial
from bench.evaluation.recording import result_of, store, with_command
from bench.evaluation.runs import attack_last_epoch, best_epoch, finished_run, training_info
from bench.evaluation.saved_breaks import check_room_for_breaks, save_breaks
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import borrowed, open_source, open_subject, subject_on
from bench.hardware.cluster import joined
from bench.hardware.devices import choose_device, describe_device, own_random_state
from bench.keywords import CheckpointKeywords, EvaluateKeywords
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE
from bench.models.programs import as_module
from bench.plugins.user_code import classes_digest
from bench.progress import SILENT, Progress
from bench.progress_display import as_progress
from bench.records.paths import portable, with_paths
from bench.records.result import Result
from bench.records.run import Run
from bench.settings import parse_settings

_SETTINGS_FOR_FILES = (
    "arch",
    "key",
    "trust_pickle",
    "data",
    "data_dir",
    "image_size",
    "class_order",
    "labels",
    "test_split",
    "label_column",
    "fixed",
    "ignore",
    "save_adversarial",
)


def evaluate_checkpoint(
    source: Path | str,
    out: Path | str | None = None,
    *,
    progress: Progress | bool = False,
    **given: Unpack[CheckpointKeywords],
) -> Result:
    """Evaluate, or go on evaluating, and store the result under `out`. The keywords are the flags of `bench eval`."""
    progress = as_progress(progress)
    settings = parse_settings(EvalSettings, given)
    check_files(settings)
    result, _ = evaluate_and_store(source, out, settings, progress)
    return result


def evaluate_and_store(
    source: Path | str, out: Path | str | None, settings: EvalSettings, progress: Progress
) -> tuple[Result, Path]:
    """Evaluate a run or a checkpoint. Return the result and the file that stores it."""
    began, run = time.perf_counter(), finished_run(Path(source).expanduser())
    if run and settings.row:
        raise UsageError(f"--row is for outside models. {source} is a run, whose settings decide its row.")
    file, device = str(run.checkpoint("best") if run else source), choose_device(settings.device)
    with _undisturbed(device), joined(device) as cluster, ExitStack() as stack:
        progress = progress if cluster.leads else SILENT

        model = open_source(file, settings)
        epoch = best_epoch(run, model) if run else 0
        subject = replace(open_subject(model, file, settings, device, progress), run=run)
        stack.enter_context(eval_mode(subject.model))
        folder = Path(out).expanduser() if out else _usual_folder(Path(source), run, model)

        plan = plan_evaluation(subject, settings, progress)
        check_room_for_breaks(subject, settings)
        stack.enter_context(cluster.owning(folder))
        progress.note(
            f"Evaluating {source} on {len(subject.examples):,} examples of {subject.about_data.name}, "
            f"{subject.threat.label}, on {describe_device(device)}."
        )
        opening_seconds = time.perf_counter() - began

        measurement = Measurement(plan, Workspace(progress, folder, cluster))
        measurement.run()
        last_outcomes = attack_last_epoch(measurement, run) if run else None
        measurement.add_seconds("opening", opening_seconds)

        result = result_of(measurement, folder.resolve().name)
        # A run is named from the working folder, so that its two commands write and read a folder of its own name.
        stored_source = with_paths(str(source), partial(portable, run=None if run else folder))
        if run:
            training = training_info(run, stored_source, epoch, result.accuracy.get("pgd20"), last_outcomes)
            result = replace(result, training=training).shareable()
        result = with_command(result, stored_source, settings, folder)
        result, path = cluster.by_leader(partial(store, result, measurement, folder))
        progress.note(f"Stored {path}")
        if settings.save_adversarial:
            cluster.by_leader(partial(save_breaks, measurement, settings.save_adversarial))
            cluster.by_leader(measurement.discard_journal)  # The journal is a second copy of every break.
    return result, path


def evaluate(
    model: nn.Module | torch.export.ExportedProgram,
    x: Any,
    y: Any = None,
    *,
    name: str | None = None,
    progress: Progress | bool = False,
    **given: Unpack[EvaluateKeywords],
) -> Result:
    """Evaluate `model` on the inputs `x`, in [0, 1], with labels `y`. The model is left as found.

    Nothing is stored until the result's `save` is called. In place of both, `x` may be a Dataset or a DataLoader.
    The keywords are the flags of `bench eval`, such as `norm`, `eps` and `suite`. It runs where the model is.
    """
    progress = as_progress(progress)
    settings = parse_settings(EvalSettings, given)
    kind, model = type(model).__name__, as_module(model)
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for setting in _SETTINGS_FOR_FILES:
        if getattr(settings, setting):
            raise UsageError(f"`{setting}` is for bench.evaluate_checkpoint, which works with files.")
    first_tensor = next(chain(model.parameters(), model.buffers()), x)
    device = choose_device(settings.device or str(getattr(first_tensor, "device", "cpu")))
    with _undisturbed(device), borrowed(model, device) as network:
        code = classes_digest(map(type, network.modules()))
        source = ModelSource(kind, lambda *_: (network, kind), normalization=NONE, code_sha256=code)
        dataset = dataset_in_memory(x, y, settings.n, settings.value_range)
        subject = subject_on(source, "in memory", dataset, settings, device, progress)
        measurement = Measurement(plan_evaluation(subject, settings, progress), Workspace(progress))
        measurement.run()
        arguments = ["model", "data" if y is None else "x, y", *(f"{key}={value!r}" for key, value in given.items())]
        return result_of(measurement, name or kind, f"bench.evaluate({', '.join(arguments)})")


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
            measurement = Measurement(plan_trial(subject, settings, progress), Workspace(progress))
            measurement.run_trial()
        return result_of(measurement, run.folder.name)


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Keep the caller's autocast and inference mode out of the evaluation, and leave its random state alone."""
    with (
        explaining_memory(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # Seeding reaches every GPU's generator, even for a model on the CPU.
        own_random_state(torch.device("cuda") if torch.cuda.is_initialized() else device),
    ):
        yield


def _usual_folder(source: Path, run: Run | None, model: ModelSource) -> Path:
    """Return the folder for results when the user names none."""
    if run:
        return run.folder
    if model.card and Run(source.parent).config_path.exists():  # It is one checkpoint of a run.
        return Path("runs", f"{source.resolve().parent.name}-{source.stem}")
    return Path("runs", model.name)
