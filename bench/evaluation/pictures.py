"""The pictures beside a result: the sheet of breaks, and the frames in which figures draw their plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bench.attacks.verifier import Verifier
from bench.evaluation.measurement import Measurement
from bench.figures import CLEAN, OTHER, ROBUST, image_sheet, panels, save_figure, stretched
from bench.leaderboards.text import plain
from bench.records.result import Result
from bench.settings import radius_like, spelled

__all__ = ["CLEAN", "OTHER", "ROBUST", "plot_examples", "radius_plot", "result_plot"]

_FILE_NAME_WIDTH, _CLASS_NAME_WIDTH = 14, 18  # This many characters fit above an image.


def plot_examples(measurement: Measurement, result: Result, path: Path) -> None:
    """Draw the first few examples that an attack broke, if the inputs are images."""
    subject, shown = measurement.subject, sorted(measurement.breaks)[: measurement.plan.pictured]
    if not shown or len(subject.examples.shape) != 3:
        return
    x, _ = subject.batch(torch.tensor(shown))
    points = torch.stack([measurement.breaks[example] for example in shown]).to(x.device)
    verifier = Verifier(subject.model, rows=1)

    files = subject.examples.names()
    titles = [_cut(Path(files[index]).stem, _FILE_NAME_WIDTH) if files else f"example {index}" for index in shown]
    clean = [f"{title}\n{said}" for title, said in zip(titles, _predictions(verifier, x, result), strict=True)]
    said = _predictions(verifier, points, result)
    sizes = subject.threat.described(points, x)
    x, points = map(subject.threat.limits.to_unit_range, (x, points))
    magnifications = (0.5 / (points - x).flatten(1).abs().amax(1)).tolist()
    changes = []
    for size, magnification in zip(sizes, magnifications, strict=True):
        digits = 0 if round(magnification, 1) >= 10 else 1
        changes.append(f"{size}, ×{magnification:.{digits}f}")
    rows = {
        "clean": (x, clean),
        "change, magnified": (stretched(points - x), changes),
        "adversarial": (points, said),
    }
    image_sheet(path, f"{result.name}: the first breaks at {subject.threat.label}", rows, pdf=True)


@contextmanager
def result_plot(result: Result, path: Path) -> Iterator[Axes]:
    """Yield a panel to draw on, and then save it with its legend, the result's name and any flags."""
    figure, ((panel,),) = panels(rows=1, columns=1, width=7, height=4.2)
    yield panel
    panel.legend(frameon=False)
    # A flag on one added attack says nothing about what is plotted.
    if codes := ", ".join(flag.code for flag in result.flags if not flag.attack):
        panel.set_title(f"Flagged: {codes}", color="red", size=9, wrap=True)
    save_figure(path, figure, f"{result.name} on {result.examples:,} examples of {result.data.name}")


@contextmanager
def radius_plot(result: Result, path: Path, largest_radius: float) -> Iterator[Axes]:
    """Yield a panel for accuracy against the radius, on which the result's ε is marked."""
    threat = result.threat.as_threat()
    with result_plot(result, path) as panel:
        yield panel
        if threat.eps:
            panel.axvline(threat.eps, color=OTHER, linestyle=":", linewidth=1, label=threat.size_label)
        right = 1.06 * max(largest_radius, threat.eps) or 1
        panel.set(xlabel=f"{threat.symbol} radius", ylabel="accuracy (%)", xlim=(0, right), ylim=(0, 104))
        # Where ε is written in 255ths, the ticks fall on round numbers of those.
        unit = 255 if "/" in spelled(threat.eps) else 1
        ticks = [tick / unit for tick in MaxNLocator(nbins=7).tick_values(0, unit * right) if tick <= unit * right]
        panel.set_xticks(ticks, [radius_like(tick, threat.eps) for tick in ticks])


def _predictions(verifier: Verifier, x: Tensor, result: Result) -> list[str]:
    """Caption each input with its predicted class and the model's confidence."""
    confidences, predicted = verifier.logits(x).softmax(1).max(1)
    names = dict(enumerate(result.class_names or []))
    captions = []
    for label, confidence in zip(predicted.tolist(), confidences.tolist(), strict=True):
        name = names.get(label, str(label))
        first_synonym = _cut(name.partition(",")[0], _CLASS_NAME_WIDTH)
        captions.append(f"{f'class {label}' if name == str(label) else first_synonym}\n{confidence:.0%}")
    return captions


def _cut(text: str, width: int) -> str:
    return plain(text)[: width - 1] + "…" if len(text) > width else plain(text)
