"""The files of a run folder, and the card in a checkpoint. Training writes them and evaluation reads them."""

import json
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from bench.errors import ModelError, UsageError
from bench.files import write_file, write_json
from bench.records.behaviour import Sample
from bench.records.tuning import SearchInfo
from bench.records.upgrade import upgraded_config
from bench.wording import cause

FORMAT = 1
History = list[dict[str, float]]


@dataclass(frozen=True)
class Invocation:
    """What was typed after a command and its model."""

    flags: dict[str, str | bool | list[str]]  # A switch has True, and a flag that was repeated has a list.
    files: list[str]  # The user's files that the flags name.

    def line(self, *words: str) -> str:
        """Spell the command. Consent is left out: whoever repeats the command must give their own."""
        typed = list(words)
        for name, value in self.flags.items():
            if name.startswith("trust"):
                continue
            for item in value if isinstance(value, list) else [value]:
                typed.append("--" + name.replace("_", "-"))
                if isinstance(item, str):
                    typed.append(item)
        return shlex.join(typed)


@dataclass(frozen=True)
class RunConfig:
    """The content of a run's `config.json`. Each of its checkpoints carries a copy."""

    version: str  # The release that began the run.
    settings: dict[str, Any]  # Every setting that can change the outcome, with defaults filled in.
    command: str
    invocation: Invocation
    device: str
    code: dict[str, str]  # For each setting that names a user's code or initial weights, their hash.
    data_sha256: str  # The hash of the training examples.
    data_source: str = ""
    data_note: str = ""
    data_dir: str | None = None
    augment: Any = None  # The augmentation that was used, also where the data chose it.
    class_names: dict[str, int] | None = None
    data_seen: dict[str, Any] | None = None  # A sample of the training examples' hashes.
    earlier_data_seen: list[dict[str, Any]] = field(default_factory=list)  # The same for the runs behind --init.
    image_format: dict[str, Any] | None = None  # How a pretrained model had the images resized.
    table: dict[str, Any] | None = None  # A table's columns, with their ranges and categories.
    lacks_test_data: bool = False
    takes_context: bool = False
    behaviour: dict[str, Sample] | None = None  # For each setting that names a user's code, what that code returned.
    levers: list[str] = field(default_factory=list)  # The precision and the speed-ups that were really used.
    notes: list[str] = field(default_factory=list)  # What happened that a reader should know.
    epoch: int | None = None  # In a checkpoint, the epoch of its weights.

    @property
    def history_length(self) -> int:
        """The number of entries in the finished run's history. A user's own loop makes only one."""
        return int(self.settings["epochs"] or 1)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT} | {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunConfig":
        return msgspec.convert(upgraded_config(stored), cls)


@dataclass(frozen=True)
class InputStatistics:
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Card:
    """A checkpoint's description of its network, from which the network is rebuilt."""

    arch: str
    shape: tuple[int, ...]
    classes: int
    normalization: InputStatistics
    training: RunConfig | None = None
    logits: Sample | None = None  # What a user's network gave on fixed inputs when these weights were saved.

    def to_json(self) -> str:
        training = self.training.to_dict() if self.training else {}
        return json.dumps({"format": FORMAT} | asdict(self) | {"training": training}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str, file: str) -> "Card":
        try:
            stored = json.loads(text)
            if (found := int(stored["format"])) <= FORMAT:
                training = upgraded_config(stored["training"]) if stored["training"] else None
                return msgspec.convert(stored | {"training": training}, cls)
        except (ValueError, KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise ModelError(f"{file} has a damaged description of its network ({cause(error)}).") from error
        raise ModelError(
            f"{file} is in checkpoint format {found}, newer than this version reads ({FORMAT}): upgrade bench."
        )


def check_format(found: Any, path: Path) -> None:
    if str(found) != str(FORMAT):
        raise UsageError(f"{path} has format {found}, and this release reads format {FORMAT}. Upgrade bench.")


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def config_path(self) -> Path:
        return self.folder / "config.json"

    @property
    def history_path(self) -> Path:
        return self.folder / "history.jsonl"

    @property
    def state_path(self) -> Path:
        return self.folder / "resume.safetensors"

    @property
    def search_path(self) -> Path:
        return self.folder / "search.json"

    @property
    def has_begun(self) -> bool:
        """Say whether an epoch has ended."""
        return self.state_path.exists() or self.history_path.exists()

    def checkpoint(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def kept_checkpoint(self, epoch: int) -> Path:
        return self.checkpoint(f"epoch-{epoch:04}")

    def kept_epochs(self) -> list[int]:
        """List the epochs whose weights `--keep-every` kept."""
        return sorted(int(path.stem[len("epoch-") :]) for path in self.folder.glob("epoch-*[0-9].safetensors"))

    def config(self) -> RunConfig:
        try:
            stored = json.loads(self.config_path.read_bytes())
            check_format(stored["format"], self.config_path)
            return RunConfig.from_dict(stored)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, msgspec.ValidationError):
            raise UsageError(f"{self.folder} is not a run folder: it has no readable config.json of ours.") from None

    def write_config(self, config: RunConfig) -> None:
        write_json(self.config_path, config.to_dict())

    def search(self) -> SearchInfo | None:
        """Read how the run's settings were tuned, if they were."""
        if not self.search_path.exists():
            return None
        try:
            return msgspec.convert(json.loads(self.search_path.read_bytes()), SearchInfo)
        except (ValueError, msgspec.ValidationError):
            raise UsageError(f"{self.search_path} is damaged. Delete it, and repeat the sweep to rewrite it.") from None

    def write_search(self, search: SearchInfo) -> None:
        write_json(self.search_path, {key: value for key, value in asdict(search).items() if value is not None})

    def write_history(self, history: History) -> None:
        write_file(self.history_path, "".join(json.dumps({"format": FORMAT} | entry) + "\n" for entry in history))

    def history(self) -> History:
        """Read one entry for each finished epoch."""
        if not self.history_path.exists():
            return []
        try:
            entries = [json.loads(line) for line in self.history_path.read_bytes().splitlines()]
        except ValueError:
            raise UsageError(f"{self.history_path} is damaged. Repeat the run's train command to rewrite it.") from None
        for entry in entries:
            check_format(entry.pop("format", None), self.history_path)
        return entries


def weights_file(source: Path | str) -> Path:
    """Return a run's best checkpoint, or `source` itself if it is no run folder."""
    run = Run(Path(source).expanduser())
    return run.checkpoint("best") if run.config_path.is_file() or run.checkpoint("best").is_file() else run.folder
