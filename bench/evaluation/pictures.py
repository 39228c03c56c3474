"""The pictures beside a result."""

from pathlib import Path

import torch
from torch import Tensor

from bench.attacks.verify import Judge
from bench.evaluation.measurement import PICTURED, Measurement
from bench.figures import OTHER, ROBUST, image_sheet, panels, save_figure, stretched
from bench.leaderboards.record import Result
from bench.norms import NORMS
from bench.settings import spelled


def plot_examples(path: Path, result: Result, measurement: Measurement) -> None:
    """The first few examples that an attack broke, if the inputs are images."""
    subject, shown = measurement.subject, sorted(measurement.breaks)[:PICTURED]
    if not shown or len(subject.examples.shape) != 3:
        return
    x, _ = subject.batch(torch.tensor(shown))
    points = torch.stack([measurement.breaks[example] for example in shown]).to(x.device)
    judge, norm = Judge(subject.model, 1), NORMS[result.threat.norm].symbol
    change = (points - x).flatten(1)
    sizes = subject.threat.geometry.size(change)[:, 0].tolist()
    factors = (0.5 / change.abs().amax(1)).tolist()
    clean = [f"example {example}\n{said}" for example, said in zip(shown, _predictions(judge, x), strict=True)]
    changes = [
        f"{_radius(size, result)}, ×{factor:.{0 if factor >= 10 else 1}f}"
        for size, factor in zip(sizes, factors, strict=True)
    ]
    rows = {
        "clean": (x, clean),
        "change, magnified": (stretched(points - x), changes),
        "adversarial": (points, _predictions(judge, points)),
    }
    image_sheet(path, f"{result.name}: the first breaks at {norm} ε = {spelled(result.threat.eps)}", rows)


def plot_curve(path: Path, result: Result) -> None:
    figure, ((panel,),) = panels(1, 1, 7, 4.2)
    radii, accuracies = zip(*result.curve, strict=True)
    eps, best = result.threat.eps, result.accuracy["best_known"]
    panel.axvline(eps, color=OTHER, linestyle=":", linewidth=1)
    panel.plot(radii, accuracies, "o-", color=ROBUST, label="PGD-20", clip_on=False)
    for radius, accuracy in result.curve:
        panel.annotate(f"{accuracy:.1f}", (radius, accuracy), (4, 6), textcoords="offset points", color=ROBUST, size=9)
    panel.plot(eps, best, "x", color=OTHER, ms=9, clip_on=False, label=f"best known at ε = {spelled(eps)}: {best:.1f}")
    ticks = [half * eps / 2 for half in range(round(2 * radii[-1] / eps) + 1)]
    panel.set_xticks(ticks, [_radius(tick, result) for tick in ticks])
    norm = NORMS[result.threat.norm].symbol
    panel.set(xlabel=f"{norm} radius ε", ylabel="accuracy (%)", xlim=(0, 1.06 * radii[-1]), ylim=(0, 104))
    panel.legend(frameon=False)
    if result.flags:
        panel.set_title(f"Flagged: {', '.join(flag.code for flag in result.flags)}", color="red", size=9, wrap=True)
    save_figure(path, figure, f"{result.name} on {result.examples:,} examples of {result.data.name}")


def _predictions(judge: Judge, x: Tensor) -> list[str]:
    confidence, predicted = judge.logits(x).softmax(1).max(1)
    return [f"class {k} ({p:.0%})" for k, p in zip(predicted.tolist(), confidence.tolist(), strict=True)]


def _radius(size: float, result: Result) -> str:
    """In 255ths if that is how ε is written."""
    return f"{255 * size:.3g}/255" if size and "/" in spelled(result.threat.eps) else f"{size:.3g}"
