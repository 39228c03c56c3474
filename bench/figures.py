"""What every picture shares. Matplotlib is driven without pyplot, so no window opens and no state is global."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from bench.files import replacing

CLEAN, ROBUST, OTHER = "#0072b2", "#d55e00", "#555555"


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def image_sheet(path: Path, title: str, rows: dict[str, tuple[Tensor, list[str]]]) -> None:
    """One row of captioned images, in [0, 1], under each label."""
    count = max(len(images) for images, _ in rows.values())
    figure, axes = panels(len(rows), max(count, 4), 1.3, 1.6)
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for row, (label, (images, captions)) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(label)
        for panel, image, caption in zip(row, images.detach().cpu().clamp(0, 1), captions, strict=False):
            pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
            panel.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            panel.set_title(caption, fontsize=9)
    save_figure(path, figure, title)


def stretched(change: Tensor) -> Tensor:
    """A change to each image, around mid-grey and magnified to fill the range."""
    return 0.5 + change / (2 * change.abs().amax((1, 2, 3), keepdim=True)).clamp_min(1e-12)


def save_figure(path: Path, figure: Figure, title: str) -> None:
    figure.suptitle(title, parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
