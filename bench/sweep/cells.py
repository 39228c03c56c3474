"""One cell of a sweep, and the note in its folder that says how far it is without loading torch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.evaluation.settings import EvalSettings
from bench.files import write_json
from bench.runs import FORMAT, Run, check_format
from bench.training.settings import TrainSettings


@dataclass(frozen=True)
class Cell:
    folder: Path
    training: TrainSettings
    evaluation: EvalSettings

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def log_path(self) -> Path:
        return self.folder / "sweep.log"

    @property
    def _note_path(self) -> Path:
        return self.folder / "sweep.json"

    def note(self) -> dict[str, Any]:
        try:
            note: dict[str, Any] = json.loads(self._note_path.read_bytes())
            found = note["format"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}  # it only saves time: training and evaluation find their own finished work
        check_format(found, self._note_path)
        return note

    def remember(self, **facts: Any) -> None:
        write_json(self._note_path, {"format": FORMAT} | self.note() | facts)

    def mark_trained(self, validation: list[float]) -> None:
        self.remember(trained=self._training_inputs(), validation=validation, evaluated=None)

    def mark_evaluated(self, accuracy: dict[str, float]) -> None:
        results = sorted(path.name for path in self.folder.glob("results/*.result.json"))
        self.remember(evaluated=self._evaluation_inputs(), accuracy=accuracy, results=results)

    def state(self) -> str:
        """new, started, trained or finished."""
        note, run = self.note(), Run(self.folder)
        if not run.config_path.exists():
            return "new"
        if note.get("trained") != self._training_inputs():
            return "started"
        evaluated = note.get("evaluated") == self._evaluation_inputs()
        if evaluated and all((self.folder / "results" / name).exists() for name in note["results"]):
            return "finished"
        return "trained" if run.checkpoint("best").exists() else "started"

    def _training_inputs(self) -> list[Any]:
        return [_stamp(self.training.data), _stamp(self.training.extra_data)]

    def _evaluation_inputs(self) -> dict[str, Any]:
        usual, ignored = asdict(EvalSettings()), ("data_dir", "device", "plain", "batch_size")
        given = {name: value for name, value in asdict(self.evaluation).items() if value != usual[name]}
        defining = {name: str(value) for name, value in given.items() if name not in ignored}
        return defining | {"data": _stamp(self.evaluation.data)}


def _stamp(source: str | None) -> Any:
    """Changes with a data file, which sends the cell back through the checks of training and evaluation."""
    if source is None or not (path := Path(source).expanduser()).is_file():
        return source
    return [source, path.stat().st_size, path.stat().st_mtime_ns]
