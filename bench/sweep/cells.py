"""One cell of a sweep, and the records in its folder that say how far it is without loading torch."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bench.behaviour.stored import attacks_have_changed
from bench.errors import ResultError, RunError
from bench.evaluation.settings import EvalSettings
from bench.files import write_json
from bench.plugins.hashing import contents
from bench.records.balance import balanced_score
from bench.records.identity import defining, identity
from bench.records.paths import file_name, with_paths
from bench.records.result import CellRecord, Result
from bench.records.run import FORMAT, Run, RunConfig, check_format, weights_file
from bench.records.store import SUFFIX, SUPERSEDED, TRIALS, read_result, write_result
from bench.records.tuning import SearchInfo
from bench.records.upgrade import record_in_note
from bench.settings import TRANSFER
from bench.suites import SUITES, VERDICT_SUITE
from bench.sweep.digests import Digests
from bench.training.same_run import refuse_other_run
from bench.training.settings import TrainSettings


class Work(NamedTuple):
    """What a cell has done with its present inputs."""

    state: str  # It is new, started, trained or finished. A trial may also have diverged.
    validation: list[float] | None = None  # These are the robust and the clean accuracy at the best epoch.
    accuracy: dict[str, float] | None = None  # This is on the test data, by attack.

    @property
    def training_is_over(self) -> bool:
        return self.state not in ("new", "started")


@dataclass(frozen=True)
class Cell:
    folder: Path
    training: TrainSettings
    evaluation: EvalSettings
    trial: bool = False  # A trial has a seed of its own, and never meets the test data.
    digests: Digests = field(default_factory=Digests, compare=False, repr=False)

    @property
    def name(self) -> str:
        """The path from the sweep's folder to this cell's."""
        return f"{TRIALS}/{self.folder.name}" if self.trial else self.folder.name

    @property
    def recipe(self) -> str:
        return " ".join(self.training.words())

    @property
    def short_name(self) -> str:
        """A name that leaves room for a progress bar. It does not tell all trials apart."""
        return f"{self.recipe}, a trial" if self.trial else f"{self.recipe}, seed {self.training.seed}"

    @property
    def log_path(self) -> Path:
        return self.folder / "sweep.log"

    def note(self) -> dict[str, Any]:
        """Read sweep.json, in which the cell remembers what it has done."""
        try:
            note: dict[str, Any] = json.loads((self.folder / "sweep.json").read_bytes())
            found = note["format"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}  # The note only saves time: training and evaluation find their own finished work.
        check_format(found, self.folder / "sweep.json")
        Digests.recall(note.get("digests", {}))
        return note

    def remember(self, **facts: Any) -> None:
        write_json(self.folder / "sweep.json", {"format": FORMAT} | self.note() | facts)

    def inputs(self) -> CellRecord:
        """Return what the work depends on, beyond the training settings and the code that its config records."""
        return CellRecord(self._training_digests(), self._evaluation_identity(), None)

    def mark_trained(self, inputs: CellRecord, validation: list[float] | None) -> None:
        """A trial that diverged has no `validation`."""
        digests = self.digests.known()
        self.remember(trained=inputs.trained, evaluated=None, validation=validation, held_out=None, digests=digests)

    def mark_scored(self, inputs: CellRecord, result: Result) -> None:
        """Keep a trial's outcomes on the held-out images. A model that has collapsed gives one answer to all."""
        collapsed = any(flag.code == "collapsed" for flag in result.flags)
        held_out = {"evaluated": inputs.evaluated, "outcomes": result.outcomes["best_known"], "collapsed": collapsed}
        self.remember(held_out=held_out | {"labels": result.labels if self.training.balanced else None})

    def mark_evaluated(self, inputs: CellRecord, file: Path) -> None:
        """Write the inputs into the result, so that on another machine it alone shows that the cell is done."""
        write_result(file, replace(read_result(file), sweep=replace(inputs, validation=self.work().validation)))

    def is_scored(self) -> bool:
        """Return whether this trial has been attacked on training images that it never saw."""
        found = self.note().get("held_out")
        return bool(found and self._is_evaluation(found["evaluated"]))

    def held_out_accuracy(self) -> float | None:
        """Return this trial's score in percent. A constant answer has none: no attack moves it, but it is no model."""
        if not self.is_scored() or (found := self.note()["held_out"]).get("collapsed"):
            return None
        if self.training.balanced:
            return round(balanced_score([found["outcomes"]], found["labels"]).mean, 4)
        return round(100 * str(found["outcomes"]).count("1") / len(found["outcomes"]), 4)

    def work(self) -> Work:
        note, has_config = self.note(), Run(self.folder).config_path.exists()
        trained, found = self._training_digests(), Work("started" if has_config else "new")
        for file, result in stored_results(self.folder):
            record = asdict(result.sweep) if result.sweep else record_in_note(note, file.with_suffix(".json").name)
            if record and record["trained"] == trained:
                is_current = self._is_evaluation(record["evaluated"]) and not self._can_add_to(result)
                if is_current and not attacks_have_changed(result, self.evaluation.attack):
                    return Work("finished", record["validation"], result.accuracy)
                found = Work("trained", record["validation"])
        if has_config and note.get("trained") == trained:
            return Work("trained" if note["validation"] else "diverged", note["validation"])
        return found

    def check_folder(self) -> None:
        """Refuse a folder that holds a run of other settings, code or initial weights. Training compares the data."""
        if config := stored_config(self.folder):
            refuse_other_run(Run(self.folder), config, self.training)

    def _training_digests(self) -> list[str | None]:
        table = [self.training.labels.file] if self.training.labels else []
        mask = [self.training.mask] if self.training.mask else []
        return list(map(self.digests.of, [self.training.data, self.training.extra_data, *table, *mask]))

    def _evaluation_identity(self) -> dict[str, str]:
        """Identify the evaluation by its unusual settings only, so that a setting added later changes nothing."""
        usual, settings = defining(EvalSettings()), self.evaluation
        given = {name: value for name, value in defining(settings).items() if value != usual[name]}
        given |= {name: self.digests.of(given[name]) for name in ("data", "corruptions", "mask") if name in given}
        given |= {"labels.file": self.digests.of(settings.labels.file)} if settings.labels else {}
        given["attack"] = [
            self.digests.of(str(weights_file(attack.removeprefix(TRANSFER)))) if attack.startswith(TRANSFER) else attack
            for attack in settings.attack
        ]
        return {name: str(value) for name, value in with_paths(identity(given, contents(settings)), file_name).items()}

    def _can_add_to(self, result: Result) -> bool:
        """Return whether its suite has gained an attack since, and the weights are here to meet it."""
        lacking = set(SUITES[self.evaluation.suite]) - result.outcomes.keys() - result.notes.keys()
        return bool(lacking and result.threat.eps) and Run(self.folder).checkpoint("best").exists()

    def _is_evaluation(self, recorded: dict[str, Any] | None) -> bool:
        """An evaluation that ran further attacks serves too, where only what a verdict reads is asked for."""
        if recorded is None:
            return False
        asked = self._evaluation_identity()
        if self.evaluation.suite == VERDICT_SUITE and recorded.get("suite") == "fast":
            asked["suite"] = "fast"
        return identity(recorded, {}) == identity(asked, {})


def stored_results(folder: Path) -> Iterator[tuple[Path, Result]]:
    """Yield a run's results, superseded ones too. A damaged one is left for the leaderboard to name."""
    for suffix in (SUFFIX, SUPERSEDED):
        for file in sorted(folder.glob(f"results/*{suffix}")):
            with suppress(ResultError):
                if (result := read_result(file)).training:
                    yield file, result


def stored_config(folder: Path) -> RunConfig | None:
    """Read a run's config, or rebuild it from its result if only that was brought along."""
    if Run(folder).config_path.exists():
        return Run(folder).config()
    for _, result in stored_results(folder):
        if (run := result.training) and run.invocation:
            version, code = result.versions.get("bench", ""), run.code or {}
            config = RunConfig(version, run.settings, run.command, run.invocation, run.device, code, run.data_sha256)
            return replace(config, behaviour=run.behaviour)
    return None


def stored_search(folder: Path) -> SearchInfo | None:
    in_results = (result.training.search for _, result in stored_results(folder) if result.training)
    return Run(folder).search() or next(in_results, None)


def record_search(folder: Path, search: SearchInfo | None) -> None:
    """Store a search with a run, and in its results: further trials may confirm a setting that has been evaluated."""
    if search is None:
        Run(folder).search_path.unlink(missing_ok=True)
    elif Run(folder).search() != search:
        Run(folder).write_search(search)
    for file, result in stored_results(folder):
        if result.training and result.training.search != search:
            write_result(file, replace(result, training=replace(result.training, search=search)))


def withdraw(folder: Path) -> bool:
    """Take its results off the leaderboard, and say whether it had any."""
    return _rename(folder, SUFFIX, SUPERSEDED)


def reinstate(folder: Path) -> bool:
    return _rename(folder, SUPERSEDED, SUFFIX)


def _rename(folder: Path, old: str, new: str) -> bool:
    paths = list(folder.glob(f"results/*{old}"))
    for path in paths:
        try:
            path.replace(path.with_name(path.name.removesuffix(old) + new))
        except OSError as error:
            raise RunError(f"Could not rename {path}: {error.strerror}.") from error
    return bool(paths)
