"""The pictures beside a result."""

from pathlib import Path

import torch

from bench.attacks.verify import Judge
from bench.evaluation.measurement import PICTURED, Measurement
from bench.figures import OTHER, ROBUST, image_sheet, panels, save_figure, stretched
from bench.leaderboards.record import Result
from bench.settings import spelled


def plot_examples(path: Path, result: Result, measurement: Measurement) -> None:
    """The first few examples that an attack broke, if the inputs are images."""
    subject, shown = measurement.subject, sorted(measurement.breaks)[:PICTURED]
    if not shown or len(subject.examples.shape) != 3:
        return
    x, y = subject.batch(torch.tensor(shown))
    points = torch.stack([measurement.breaks[example] for example in shown]).to(x.device)
    predicted = Judge(subject.model, 1).logits(points).argmax(1)
    sizes = torch.linalg.vector_norm((points - x).flatten(1), 2 if result.threat.norm == "l2" else torch.inf, dim=1)
    rows = {
        "clean": (x, [f"#{example}: class {label}" for example, label in zip(shown, y.tolist(), strict=True)]),
        "change, magnified": (stretched(points - x), [f"size {size:.3g}" for size in sizes.tolist()]),
        "adversarial": (points, [f"predicted {label}" for label in predicted.tolist()]),
    }
    image_sheet(path, f"{result.name}: the first breaks at {result.threat.norm} ε = {spelled(result.threat.eps)}", rows)


def plot_curve(path: Path, result: Result) -> None:
    figure, ((panel,),) = panels(1, 1, 6, 4)
    radii, accuracies = zip(*result.curve, strict=True)
    panel.plot([255 * eps for eps in radii], accuracies, "o-", color=ROBUST, label="PGD-20", clip_on=False)
    best = [255 * result.threat.eps], [result.accuracy["best_known"]]
    panel.plot(*best, "x", color=OTHER, markersize=9, label=f"best known at ε = {spelled(result.threat.eps)}")
    panel.set(xlabel=f"{result.threat.norm} radius ε × 255", ylabel="accuracy (%)", xlim=(0, None), ylim=(0, 100))
    panel.legend(frameon=False)
    save_figure(path, figure, f"{result.name} on {result.examples:,} examples of {result.data.name}")
