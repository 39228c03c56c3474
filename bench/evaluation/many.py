"""Several models under several threats: one evaluation at a time, each stored as it ends."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from bench.errors import BenchError, UsageError
from bench.evaluation.asked_threats import Asked, asked_threats, trained_threats
from bench.evaluation.figures import FIGURES, asked_figures
from bench.evaluation.flow import evaluate_and_store
from bench.evaluation.plan import check_files
from bench.evaluation.seed_files import rows_of
from bench.evaluation.settings import EvalSettings
from bench.files import walk
from bench.keywords import CheckpointKeywords
from bench.leaderboards.boards import Board, make_boards
from bench.leaderboards.checkpoints import grouped
from bench.leaderboards.render.summary import threat_summaries
from bench.leaderboards.study import read_study
from bench.progress import Progress
from bench.progress_display import as_progress
from bench.records.result import Result
from bench.records.run import Run
from bench.records.store import SUPERSEDED, TRIALS
from bench.records.weight_folders import is_model_folder
from bench.settings import flag, parse_settings
from bench.threats import DEFAULT_NORM, make_threat
from bench.threats.settings import limits_before_reading
from bench.wording import cause, counted, listing

Source = Path | str


@dataclass(frozen=True)
class Evaluations:
    """What `evaluate_all` found."""

    results: list[dict[str, Any]]  # A summary of each result, with the `path` of the whole.
    failed: list[dict[str, Any]]  # Each has `source`, `norm`, `eps` and `error`.
    boards: list[Board]
    remarks: list[str] = field(default_factory=list)  # What the figures have to say, in sentences.

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "bench-evaluations",
            "format": 1,
            "threats": threat_summaries(self.boards, least=1),
            "results": self.results,
            "failed": self.failed,
        }


def evaluate_all(
    sources: Source | Sequence[Source],
    out: Source | None = None,
    *,
    progress: Progress | bool = False,
    **given: Unpack[CheckpointKeywords],
) -> Evaluations:
    """Evaluate, or go on evaluating, every run, checkpoint and folder of runs in `sources` under every threat.

    The keywords are the flags of `bench eval`; `norm` and `eps` may be lists. One that fails does not stop the rest.
    """
    progress = as_progress(progress)
    asked = asked_threats(given.pop("norm", None), given.pop("eps", None))
    settings = parse_settings(EvalSettings, given)
    places = [str(source) for source in ([sources] if isinstance(sources, Source) else sources)]
    study = read_study([Path(place).expanduser() for place in places])
    models = _find_models(places, progress)
    threats = _with_radii_of_runs(asked, list(models))
    work = [(source, meant) for source in models for threat in threats for meant in threats_meant(threat, source)]
    _refuse_flags_for_one(settings, len(models), len(work))
    for source in models:
        _check_sizes([threat for model, threat in work if model == source], source, settings)
    check_files(settings)
    rows = _rows(list(models), settings.row, progress)

    results, summaries, failed = [], [], []
    remarks: list[str] = []
    for number, (source, threat) in enumerate(work, start=1):
        progress.note(f"[{number}/{len(work)}] {source}")
        folder = Path(out, models[source]) if out else None
        try:
            its_settings = replace(settings, row=rows.get(source), **threat._asdict())
            result, path = evaluate_and_store(source, folder, its_settings, progress)
        except Exception as error:  # A user's network can raise anything.
            message = str(error) if isinstance(error, BenchError) else cause(error)
            progress.note(f"Failed: {message}")
            failed.append({"source": source, **threat._asdict(), "error": message})
            all_failed_alike = len(failed) == len(work) and all(failure["error"] == message for failure in failed)
            if isinstance(error, UsageError) and all_failed_alike:
                raise
        else:
            results.append(_slimmed(result))
            summaries.append(_summary(source, path, result))
            remarks += _remarks(source, result)
        _release_memory()
    return Evaluations(summaries, failed, make_boards(results, names=study.names), remarks)


def holds_runs(source: Source) -> bool:
    """Say whether `source` is a folder in which to look for runs, and not itself a model."""
    path = Path(source).expanduser()
    return path.is_dir() and not is_model_folder(path) and not _is_run(path)


def threats_meant(asked: Asked, source: Source) -> list[Asked]:
    """Return the threats for one model. Where the user names none, a run that was trained under several meets all."""
    trained = _trained_for(source) if asked == Asked(None, None) else []
    return trained if len(trained) > 1 else [asked]


def _refuse_flags_for_one(settings: EvalSettings, models: int, evaluations: int) -> None:
    if settings.step is not None and evaluations > models:
        raise UsageError("--step serves one threat. Leave it out.")
    names = ["save_adversarial"] if settings.save_adversarial else []
    names += [fields(figure)[0].name for figure in asked_figures(settings) if figure.serves_one_evaluation]
    if names and evaluations > 1:
        raise UsageError(f"{flag(names[0])} serves one threat and one model. Leave it out.")


def _check_sizes(threats: list[Asked], source: str, settings: EvalSettings) -> None:
    """Refuse a radius that is too large for the inputs' range now, and not after the evaluations before it."""
    if Path(source).suffix == ".safetensors" and not settings.range:
        return  # Such a file may bring a range of its own.
    trained = _training_settings(source)
    limits = limits_before_reading(str(settings.data or trained.get("data")), settings.range or trained.get("range"))
    for threat in threats:
        make_threat(threat.norm or trained.get("norm") or DEFAULT_NORM, threat.eps, limits=limits).check()


def _rows(models: list[str], named: str | None, progress: Progress) -> dict[str, str]:
    """Return the row of each outside model that counts as a seed. Rows that the user did not name are announced."""
    paths = {model: Path(os.path.abspath(Path(model).expanduser())) for model in models}  # noqa: PTH100
    if named:
        if runs := [model for model, path in paths.items() if _is_run(path)]:
            raise UsageError(f"--row is for outside models. {runs[0]} is a run, whose settings decide its row.")
        return dict.fromkeys(models, named)
    outside = [path for path in paths.values() if path.exists() and not (_is_run(path) or _is_run(path.parent))]
    found = rows_of(outside)
    rows = {model: found[path] for model, path in paths.items() if path in found}
    for row, seeds in grouped(rows, rows.__getitem__).items():
        progress.note(f"The row {row} has {counted(len(seeds), 'seed')}: {listing(seeds)}.")
    if rows:
        progress.note("If that is not how they were trained, evaluate each row's files with --row NAME.")
    return rows


def _is_run(folder: Path) -> bool:
    """A damaged run counts too, so that it is named and not passed over. Another tool's config.json does not."""
    run = Run(folder)
    with suppress(UsageError):
        return bool(run.config())
    return any(path.exists() for path in (run.history_path, run.state_path, run.checkpoint("best")))


def _find_models(places: list[str], progress: Progress) -> dict[str, Path]:
    """Return each model once, with the folder under --out that its results go to."""
    models: dict[Path, tuple[str, Path]] = {}
    for place in places:
        path = Path(place).expanduser()
        if not holds_runs(path):
            folder = Path(_folder_name(path)) if len(places) > 1 else Path()
            models.setdefault(path.resolve(), (place, folder))
        elif runs := list(_runs_in(path)):
            models |= {run.resolve(): (str(run), run.relative_to(path)) for run in runs}
        elif len(places) > 1:  # The pattern runs/* also names the leaderboard's folder.
            progress.note(f"{place} holds no run.")
    if not models:
        raise UsageError(
            f"{listing(places)} is not a run folder, and holds none. To evaluate checkpoint files, name each, "
            f"as in {Path(places[0]) / '*.pt'}."
        )
    return dict(models.values())


def _folder_name(model: Path) -> str:
    if _is_run(model.parent):
        return f"{model.parent.name}-{model.stem}"
    return model.stem if model.is_file() else model.resolve().name


def _runs_in(root: Path) -> Iterator[Path]:
    """Yield the runs under a folder. A search's trials and losers are left out, as they are from the leaderboard."""
    for folder, subfolders, _ in walk(root):
        if _is_run(folder):
            subfolders.clear()
            if not any(folder.glob(f"results/*{SUPERSEDED}")):
                yield folder
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name != TRIALS]


def _training_settings(source: Source) -> dict[str, Any]:
    """Return the settings of a run folder. Any other source has none."""
    with suppress(UsageError):
        return Run(Path(source).expanduser()).config().settings
    return {}


def _trained_for(source: Source) -> list[Asked]:
    trained = _training_settings(source)
    return trained_threats(trained) if trained else []


def _with_radii_of_runs(asked: list[Asked], sources: list[str]) -> list[Asked]:
    """Give a norm without a radius every one that a run was trained for, so that all rows meet the same threats."""
    trained = {threat for source in sources for threat in _trained_for(source)}
    norms = sorted({threat.norm for threat in trained if threat.norm})
    if len(norms) > 1 and any(threat.norm is None and threat.eps for threat in asked):
        raise UsageError(f"These runs were trained under {' and '.join(norms)}. Say with --norm which --eps is for.")
    threats = []
    for threat in asked:
        if threat == Asked(None, 0) and norms:  # With no attack, different norms would only part the rows.
            threats.append(Asked(norms[0], 0.0))
        elif threat.eps is None:
            radii = sorted(other.eps for other in trained if other.norm == threat.norm and other.eps)
            threats += [Asked(threat.norm, radius) for radius in radii] or [threat]
        else:
            threats.append(threat)
    return threats


def _slimmed(result: Result) -> Result:
    """Drop what the closing tables do not read, and what would add up over many results."""
    outcomes = {key: sys.intern(kept) for key, kept in result.outcomes.items() if not key.startswith("autoattack/")}
    training = result.training and replace(result.training, history=[])
    return replace(
        result, outcomes=outcomes, training=training, labels=None, class_names=None, by_epoch=None, smallest=None
    )


def _summary(source: str, path: Path, result: Result) -> dict[str, Any]:
    stored = result.to_dict()
    return {
        "source": source,
        "path": str(path),
        "name": result.name,
        **({"row": result.row} if result.row else {}),
        "threat": stored["threat"],
        "accuracy": result.accuracy,
        "interval": asdict(result.interval),
        "worst_class": result.worst_class,
        **{key: value for figure in FIGURES for key, value in figure.summary(result).items()},
        "flags": stored["flags"],
        "notes": result.notes,
    }


def _remarks(source: str, result: Result) -> Iterator[str]:
    for figure in FIGURES:
        if sentence := figure.sentence(result):
            yield f"{source}, {result.threat.label}: {sentence}"
        for note in result.notes.get(figure.key, []):
            yield f"{figure.title}: {note}"


def _release_memory() -> None:
    """Compiled code and reference cycles would keep each model alive."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
