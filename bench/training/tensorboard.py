"""The history as TensorBoard scalars."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from bench.errors import UsageError


def tensorboard_log(folder: Path) -> Callable[[dict[str, float]], None]:
    if not find_spec("tensorboard"):
        raise UsageError('--tensorboard needs an extra. In your clone of bench, run: pip install ".[tensorboard]"')
    from torch.utils.tensorboard import SummaryWriter

    def log(entry: dict[str, float]) -> None:
        with SummaryWriter(folder / "tensorboard") as writer:
            for name, value in entry.items():
                writer.add_scalar(name, value, entry["epoch"])

    return log
