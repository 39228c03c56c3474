"""The record that a run leaves when its training diverges, so that a leaderboard can count the seed as lost."""

from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from bench.errors import UsageError
from bench.files import write_json
from bench.records.run import FORMAT

DIVERGENCE_FILE = "diverged.json"


@dataclass(frozen=True)
class Divergence:
    """Where training stopped. The run's settings are in the `config.json` beside this record."""

    epoch: int  # counted from 1
    step: int  # the weight update, counted from 1 over the whole run
    cause: str  # a sentence, such as "The loss or its gradient stopped being finite."


def write_divergence(folder: Path, divergence: Divergence) -> None:
    write_json(folder / DIVERGENCE_FILE, {"format": FORMAT} | asdict(divergence))


def clear_divergence(folder: Path) -> None:
    (folder / DIVERGENCE_FILE).unlink(missing_ok=True)


def read_divergence(folder: Path) -> Divergence | None:
    """Return the record in a run's folder, or None if the run has not diverged."""
    path = folder / DIVERGENCE_FILE
    if not path.exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=Divergence)
    except msgspec.DecodeError:
        raise UsageError(f"{path} is damaged. Repeat the run's train command to rewrite it.") from None
