"""Several models under several threats: one evaluation at a time, each stored as it ends."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bench.errors import BenchError, UsageError
from bench.evaluation.flow import evaluate_and_store
from bench.evaluation.plan import check_files
from bench.evaluation.settings import Asked, EvalSettings, asked_threats, trained_threats
from bench.files import walk
from bench.leaderboards.boards import Board, make_boards
from bench.leaderboards.render.summary import threat_summaries
from bench.leaderboards.study import read_study
from bench.progress import SILENT, Progress
from bench.records.result import Result
from bench.records.run import Run
from bench.records.store import SUPERSEDED, TRIALS
from bench.settings import flag, parse_settings
from bench.wording import cause, listing

Source = Path | str


@dataclass(frozen=True)
class Evaluations:
    results: list[dict[str, Any]]  # a summary of each, with the `path` of the whole
    failed: list[dict[str, Any]]  # each has `source`, `norm`, `eps` and `error`
    boards: list[Board]

    def to_dict(self) -> dict[str, Any]:
        threats = threat_summaries(self.boards, least=1)
        return {
            "kind": "bench-evaluations",
            "format": 1,
            "threats": threats,
            "results": self.results,
            "failed": self.failed,
        }


def evaluate_all(
    sources: Source | Sequence[Source], out: Source | None = None, *, progress: Progress = SILENT, **given: Any
) -> Evaluations:
    """Evaluate, or go on evaluating, every run, checkpoint and folder of runs in `sources` under every threat.

    The keywords are the flags of `bench eval`; `norm` and `eps` may be lists. One that fails does not stop the rest.
    """
    asked = asked_threats(given.pop("norm", None), given.pop("eps", None))
    settings = parse_settings(EvalSettings, given)
    places = [str(source) for source in ([sources] if isinstance(sources, Source) else sources)]
    study = read_study([Path(place).expanduser() for place in places])
    models = _models(places, progress)
    threats = _threats(asked, list(models))
    work = [(source, own) for source in models for threat in threats for own in threats_meant(threat, source)]
    for name, count in [("step", len(work) / len(models)), ("save_adversarial", len(work)), ("claim", len(work))]:
        if getattr(settings, name) is not None and count > 1:
            raise UsageError(f"{flag(name)} serves one threat{' and one model' * (name != 'step')}. Leave it out.")
    check_files(settings)

    results, summaries, failed = [], [], []
    for number, (source, threat) in enumerate(work, start=1):
        progress.note(f"[{number}/{len(work)}] {source}")
        folder = Path(out, models[source]) if out else None
        try:
            result, path = evaluate_and_store(source, folder, replace(settings, **threat._asdict()), progress)
        except Exception as error:  # a user's network can raise anything
            message = str(error) if isinstance(error, BenchError) else cause(error)
            progress.note(f"Failed: {message}")
            failed.append({"source": source, **threat._asdict(), "error": message})
            if isinstance(error, UsageError) and len(failed) == len(work) and _alike(failed):
                raise
        else:
            results.append(_for_tables(result))
            summaries.append(_summary(source, path, result))
        _release_memory()
    return Evaluations(summaries, failed, make_boards(results, names=study.names))


def holds_runs(source: Source) -> bool:
    """Whether it is a folder, and not itself a run."""
    return (path := Path(source).expanduser()).is_dir() and not _is_run(path)


def _is_run(folder: Path) -> bool:
    """Even a damaged one, which must be named and not passed over. Other tools write a config.json too."""
    run = Run(folder)
    with suppress(UsageError):
        return bool(run.config())
    return any(path.exists() for path in (run.history_path, run.state_path, run.checkpoint("best")))


def _models(places: list[str], progress: Progress) -> dict[str, Path]:
    """Each once, with its folder under --out."""
    models: dict[Path, tuple[str, Path]] = {}
    for place in places:
        path = Path(place).expanduser()
        if not holds_runs(path):
            name = f"{path.parent.name}-{path.stem}" if _is_run(path.parent) else path.stem if path.is_file() else ""
            models.setdefault(path.resolve(), (place, Path((name or path.resolve().name) * (len(places) > 1))))
        elif runs := list(_runs_in(path)):
            models |= {run.resolve(): (str(run), run.relative_to(path)) for run in runs}
        elif len(places) > 1:  # runs/* also names the leaderboard's folder
            progress.note(f"{place} holds no run.")
    if not models:
        raise UsageError(
            f"{listing(places)} is not a run folder, and holds none. To evaluate checkpoint files, name each, "
            f"as in {Path(places[0]) / '*.pt'}."
        )
    return dict(models.values())


def _runs_in(root: Path) -> Iterator[Path]:
    """A search's trials and losers are left out, as they are from the leaderboard."""
    for folder, subfolders, _ in walk(root):
        if _is_run(folder):
            subfolders.clear()
            if not any(folder.glob(f"results/*{SUPERSEDED}")):
                yield folder
        subfolders[:] = [own for own in subfolders if not own.startswith(".") and own != TRIALS]


def threats_meant(asked: Asked, source: Source) -> list[Asked]:
    """Where the user names none, a run that was trained under several meets them all."""
    own = _trained_for(source) if asked == Asked(None, None) else []
    return own if len(own) > 1 else [asked]


def _trained_for(source: Source) -> list[Asked]:
    with suppress(UsageError):
        return trained_threats(Run(Path(source).expanduser()).config().settings)
    return []


def _threats(asked: list[Asked], sources: list[str]) -> list[Asked]:
    """A norm without a radius gets those that the runs were trained for, so that all rows meet the same threats."""
    trained: set[Asked] = set()
    for source in sources:
        trained.update(_trained_for(source))
    norms = sorted({norm for norm, _ in trained if norm})
    if len(norms) > 1 and any(norm is None and eps for norm, eps in asked):
        raise UsageError(f"These runs were trained under {' and '.join(norms)}. Say with --norm which --eps is for.")
    threats = []
    for named, eps in asked:
        norm = named or (norms[0] if eps == 0 and norms else None)  # with no attack, norms would only part the rows
        theirs = sorted(radius for own, radius in trained if own == norm and radius and eps is None)
        threats += [Asked(norm, radius) for radius in theirs] or [Asked(norm, eps)]
    return threats


def _alike(failed: list[dict[str, Any]]) -> bool:
    return len({failure["error"] for failure in failed}) == 1


def _for_tables(result: Result) -> Result:
    """Without what would add up over many results."""
    outcomes = {key: sys.intern(kept) for key, kept in result.outcomes.items() if not key.startswith("autoattack/")}
    training = result.training and replace(result.training, history=[])
    return replace(
        result, outcomes=outcomes, training=training, labels=None, class_names=None, by_epoch=None, smallest=None
    )


def _summary(source: str, path: Path, result: Result) -> dict[str, Any]:
    return {
        "source": source,
        "path": str(path),
        "name": result.name,
        "threat": asdict(result.threat),
        "accuracy": result.accuracy,
        "interval": asdict(result.interval),
        "worst_class": result.worst_class,
        **{key: value for key, value in result.to_dict().items() if key in ("targeted", "claim", "smallest_median")},
        "corruptions": result.corruptions and {"mean": result.corruptions.mean},
        "flags": result.to_dict()["flags"],
        "notes": result.notes,
    }


def _release_memory() -> None:
    """Compiled code and reference cycles would keep each model alive."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
