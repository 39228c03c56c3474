"""What an evaluation adds when its model is one of our runs: the other epochs, and the record of the training."""

import time
from dataclasses import replace
from pathlib import Path

from bench.errors import UsageError
from bench.evaluation.measurement import Measurement
from bench.evaluation.plan import plan_pgd20
from bench.evaluation.subject import open_source, subject_on
from bench.models.model_source import ModelSource
from bench.progress import SILENT
from bench.records.intervals import count_ones
from bench.records.result import TrainingInfo
from bench.records.run import Run
from bench.records.weight_folders import is_model_folder


def finished_run(path: Path) -> Run | None:
    """Return the run in this folder, or None for any other kind of model. A run that is not finished is refused."""
    if not path.is_dir() or is_model_folder(path):
        return None
    run = Run(path)
    if not run.config_path.exists() and any(path.glob(f"*/{run.config_path.name}")):
        raise UsageError(f"{path} is not a run folder. bench.evaluate_all takes a folder of runs.")
    epochs, done = run.config().history_length, len(run.history())
    if done < epochs:
        raise UsageError(
            f"{path} has finished {done} of {epochs} epochs. Repeat its train command to finish it, or give "
            f"{run.checkpoint('last')} to evaluate it as it is."
        )
    return run


def best_epoch(run: Run, best: ModelSource) -> int:
    if not (best.card and best.card.training) or best.card.training.epoch is None:
        raise UsageError(f"{run.checkpoint('best')} was not written by bench train. Give that file, not its folder.")
    return best.card.training.epoch


def attack_other_epoch(best: Measurement, checkpoint: Path, heading: str) -> dict[str, str]:
    """Return the clean and PGD-20 outcomes of another checkpoint of the run whose best epoch has been measured."""
    began, settings, dataset = time.perf_counter(), best.plan.settings, best.subject.dataset
    assert dataset is not None
    subject = subject_on(open_source(str(checkpoint), settings), "", dataset, settings, best.target.device, SILENT)
    measurement = best
    if subject.about_model.sha256 != best.subject.about_model.sha256:
        best.progress.note(heading)
        measurement = Measurement(plan_pgd20(subject, settings, best.progress), best.workspace)
        measurement.run_unchecked()
    best.add_seconds("epochs", time.perf_counter() - began)
    return {key: outcomes for key, outcomes in measurement.verdicts().items() if key in ("clean", "pgd20")}


def attack_last_epoch(best: Measurement, run: Run) -> str | None:
    """Return the last epoch's outcomes under PGD-20, if the best epoch met it too. A user's own loop has no epochs."""
    if "pgd20" not in best.outcomes or run.config().settings.get("trainer"):
        return None
    return attack_other_epoch(best, run.checkpoint("last"), "The last checkpoint, for Overfit:")["pgd20"]


def training_info(
    run: Run, folder: str, epoch: int, best_pgd20: float | None, last_outcomes: str | None
) -> TrainingInfo:
    """Describe the training. Its command writes to `folder`, which is where the result's command looks for the run."""
    config, history = run.config(), run.history()
    invocation = replace(config.invocation, flags=config.invocation.flags | {"out": folder})
    last_pgd20 = 100 * count_ones(last_outcomes) / len(last_outcomes) if last_outcomes else None
    overfit = None
    if best_pgd20 and last_pgd20 is not None:
        overfit = 100 * (best_pgd20 - last_pgd20) / best_pgd20
    passes_were_counted = all("passes" in entry for entry in history)
    return TrainingInfo(
        settings=config.settings,
        command=invocation.line("bench", "train"),
        data_sha256=config.data_sha256,
        seconds=round(sum(entry["seconds"] for entry in history), 3),
        device=config.device,
        epoch=epoch,
        history=history,
        last_pgd20=last_pgd20,
        overfit=overfit,
        code=config.code or None,
        levers=config.levers or None,
        notes=config.notes or None,
        search=run.search(),
        last_outcomes=last_outcomes,
        invocation=config.invocation,
        behaviour=config.behaviour or None,
        passes=sum(int(entry["passes"]) for entry in history) if passes_were_counted else None,
    )
