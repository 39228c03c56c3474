"""A plot as plain data, down to its limits and ticks.

Two renderers draw it: `templates/charts.js` on the page, and `bench.figures` as a PDF. They know only linear axes and
the kinds of shape below, so a new plot needs no change to either.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Point = tuple[float, float]
_MOST_TICKS = 7  # This many fit across a phone.
_MARGIN = 0.05  # The share of an axis's span that is left free at each end.


@dataclass(frozen=True)
class Style:
    colour: str
    dashes: tuple[float, ...] = ()  # The lengths of strokes and gaps, in line widths.
    corners: int = 24  # A mark is a regular polygon, and this many corners make it look round.
    angle: int = 0  # By how many degrees the mark is turned.


@dataclass(frozen=True)
class Shape:
    # A line, a bar and a band join their points. A mark, a smaller dot or a cross stands at each point.
    kind: Literal["line", "bar", "band", "mark", "dot", "cross"]
    points: list[Point]
    readings: list[str] = field(default_factory=list)  # What pointing at each point says, if not its coordinates.


@dataclass(frozen=True)
class Series:
    row: str  # The id of the board row that it shows, by which the page filters.
    name: str
    style: Style
    shapes: list[Shape]
    label: str = ""  # The text beside its interval.

    @property
    def points(self) -> list[Point]:
        return [point for shape in self.shapes for point in shape.points]


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Panel:
    x: Axis
    y: Axis | None  # Without it, each series is an interval on a line of its own, between its name and its label.
    series: list[Series]
    title: str = ""
    gap: float = 0  # Intervals are drawn over a shaded band from −gap to gap.


@dataclass(frozen=True)
class Plot:
    title: str  # A plot without a title and a caption is drawn bare, as a paper wants it.
    caption: str
    panels: list[Panel]
    file: str = ""  # The path of its PDF inside the output folder, if it has one.


def linear_axis(label: str, values: Iterable[float], *, least_span: float = 0, whole: bool = False) -> Axis:
    """Return an axis that holds the values, with round ticks. With `whole`, no tick lies between whole numbers."""
    low, high = _limits(values, least_span)
    finest = max((high - low) / _MOST_TICKS, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(finest))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= finest)
    ticks = [round(count * step, 9) for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(label, low, high, [(tick, f"{tick:g}".replace("-", "−")) for tick in ticks])


def log_axis(label: str, logarithms: Iterable[float]) -> Axis:
    """Return an axis for points that are given by their logarithms to base ten. Its ticks show the values."""
    low, high = _limits(logarithms)
    powers = range(math.floor(low), math.ceil(high) + 1)
    factors = (1, 3) if high - low < 2.5 else (1,)
    values = [factor * 10.0**power for power in powers for factor in factors]
    ticks = [(round(math.log10(value), 4), f"{value:g}") for value in values if low <= math.log10(value) <= high]
    return Axis(label, low, high, ticks[:: math.ceil(len(ticks) / 5) or 1])


def listed_axis(label: str, names: list[str]) -> Axis:
    """Return an axis on which the values that are not numbers stand at 0, 1, 2 and so on."""
    return Axis(label, -0.5, len(names) - 0.5, list(enumerate(names)))


def xs(series: Iterable[Series]) -> list[float]:
    return [x for one in series for x, _ in one.points]


def ys(series: Iterable[Series]) -> list[float]:
    return [y for one in series for _, y in one.points]


def _limits(values: Iterable[float], least_span: float = 0) -> tuple[float, float]:
    known = list(values)
    low, high = min(known), max(known)
    span = max(high - low, least_span) or 2
    middle, reach = (low + high) / 2, span * (0.5 + _MARGIN)
    return round(middle - reach, 9), round(middle + reach, 9)
