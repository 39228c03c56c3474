"""The pictures in a run folder, and its TensorBoard log."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bench.errors import UsageError
from bench.figures import CLEAN, OTHER, ROBUST, image_sheet, panels, save_figure, stretched
from bench.records.run import History

_MOST_EPOCHS_WITH_MARKERS = 19


def plot_history(folder: Path, title: str, history: History, best_epoch: int | None, attack: str | None) -> None:
    """Draw `curves.png`, and `gradients.png` if gradient norms were measured. `attack` names validation's attack."""
    figure, ((accuracy, loss, rate),) = _three_panels()
    _plot_accuracy(accuracy, history, best_epoch, attack)
    _line(loss, history, "loss", OTHER)
    loss.set_title("training loss")
    _line(rate, history, "lr", OTHER)
    rate.set(title="learning rate at the epoch's start", ylim=(0, None))
    save_figure(folder / "curves.png", figure, title)
    if "norm_median" in history[0]:
        _plot_gradients(folder, title, history)


def _three_panels() -> Any:
    return panels(rows=1, columns=3, width=4, height=3.4)


def _line(panel: Any, history: History, key: str, colour: str, label: str = "", style: str = "-") -> None:
    """Draw one of the history's columns against the epoch, if the run recorded it."""
    if key not in history[0]:
        return
    marker = "o" if len(history) <= _MOST_EPOCHS_WITH_MARKERS else ""
    epochs, values = _column(history, "epoch"), _column(history, key)
    panel.plot(epochs, values, style, color=colour, label=label, marker=marker, markersize=3)
    panel.set_xlabel("epoch")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _column(history: History, key: str) -> list[float]:
    return [entry[key] for entry in history]


def _plot_accuracy(panel: Any, history: History, best_epoch: int | None, attack: str | None) -> None:
    curves = [("val_clean", CLEAN, "clean")]
    if attack:
        curves.append(("val_robust", ROBUST, attack))
    for key, colour, label in curves:
        _line(panel, history, key, colour, label)
        _line(panel, history, f"live_{key}", colour, f"{label}, not averaged", style=":")
    if best_epoch:
        panel.axvline(best_epoch, color=OTHER, linestyle="--", linewidth=1, label=f"best (epoch {best_epoch})")
    if simplified := [entry["epoch"] for entry in history if not entry["eligible"]]:
        panel.axvspan(0.5, simplified[-1] + 0.5, color=OTHER, alpha=0.1, linewidth=0, label="inputs simplified")
    panel.set_title("validation accuracy (%)")
    panel.legend(frameon=False)


def _plot_gradients(folder: Path, title: str, history: History) -> None:
    figure, ((norms, variance, clipping),) = _three_panels()
    _line(norms, history, "norm_median", ROBUST, "median")
    band = [_column(history, key) for key in ("epoch", "norm_p10", "norm_p90")]
    norms.fill_between(*band, color=ROBUST, alpha=0.2, linewidth=0, label="10% to 90%")
    norms.set_title("per-example gradient norm")
    # Once most examples are learnt, the median is far below the 90% point.
    norms.set_yscale("symlog", linthresh=1)
    norms.yaxis.set_major_formatter("{x:g}")
    norms.set_ylim(0, None)
    norms.legend(frameon=False)
    _line(variance, history, "gradient_variance", OTHER)
    variance.axhline(0, color=OTHER, linewidth=0.5)  # It brings zero into view, and leaves a margin above the curve.
    variance.set_title("variance of the weighted gradients")
    _line(clipping, history, "clipped_share", ROBUST, "share with norm above α")
    _line(clipping, history, "mean_weight", CLEAN, "mean weight")
    clipping.set(title="clipping", ylim=(-0.03, 1.03))
    clipping.legend(frameon=False)
    save_figure(folder / "gradients.png", figure, title)


def plot_simplified(folder: Path, epoch: int, x: Tensor, y: Tensor, simple: Tensor) -> None:
    sizes = [f"max {size:.2g}" for size in (simple - x).abs().flatten(1).amax(1).tolist()]
    rows = {
        "input": (x, [f"class {label}" for label in y.tolist()]),
        "simplified": (simple, [""] * len(x)),
        "change, magnified": (stretched(simple - x), sizes),
    }
    image_sheet(
        folder / "simplified" / f"epoch-{epoch:03}.png", f"Simplified inputs at the start of epoch {epoch}", rows
    )


def tensorboard_log(folder: Path) -> Callable[[dict[str, float]], None]:
    if not find_spec("tensorboard"):
        raise UsageError('--tensorboard needs an extra. In your clone of bench, run: pip install ".[tensorboard]"')
    from torch.utils.tensorboard import SummaryWriter

    def log(entry: dict[str, float]) -> None:
        with SummaryWriter(folder / "tensorboard") as writer:
            for name, value in entry.items():
                writer.add_scalar(name, value, entry["epoch"])

    return log
