"""The paths in a sweep's file, which are relative to it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.evaluation.settings import TRANSFER

PATHS = ("data", "extra_data", "init", "data_dir", "config", "corruptions")
CODE = ("arch", "method", "inner", "outer", "attack")


def is_local_data(source: str, folder: Path = Path()) -> bool:
    if not (folder / Path(source).expanduser()).exists():
        return False
    if source != Path(source).stem:
        return True
    from bench.data.loading import dataset_name  # loads torch

    return dataset_name(source) is None  # "cifar10" is that data set, even beside a folder of its name


@dataclass
class Paths:
    folder: Path
    warnings: list[str] = field(default_factory=list)

    def located(self, table: dict[str, Any]) -> dict[str, Any]:
        if self.folder.resolve() == Path.cwd():
            return table
        return {name: self._value(name, value) for name, value in table.items()}

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(name, item) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        if name == "data" and not is_local_data(value, self.folder) and value == Path(value).stem:
            return value
        if name == "attack" and value.startswith(TRANSFER):
            return TRANSFER + self._path(value.removeprefix(TRANSFER))
        if name in (*CODE, "init") and (end := value.lower().find(".py:")) >= 0:
            return self._path(value[: end + 3]) + value[end + 3 :]
        is_hub_name = name == "init" and ":" in value and not (self.folder / value).exists()
        return self._path(value) if name in PATHS and not is_hub_name else value

    def _path(self, typed: str) -> str:
        """One that exists only in the working directory is taken from there."""
        here = Path(typed).expanduser()
        beside = self.folder / here
        if here.is_absolute() or (here.exists() and not beside.exists()):
            return typed
        if here.exists() and not here.samefile(beside):
            self.warnings.append(f"Warning: {typed} means {beside}, beside the sweep's file, and not the one here.")
        return str(beside)
