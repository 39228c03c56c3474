"""The settings that are tuned, the values that each may take, and how far apart two combinations lie."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Point = dict[str, Any]
Columns = dict[str, NDArray[Any]]  # Many points at once: an array of values for each setting.

RATE, DECAY = "lr", "weight_decay"
# Accuracy is expected to change noticeably when a setting grows by its factor here, or crosses most of its range.
_TELLING_FACTORS = {RATE: 8.0, DECAY: 4.0}
_TELLING_SHARE = 0.8
# Good settings lie on a ridge along which decay × rate ** power is constant. The power is 1 in theory, and was about
# 0.4 for a small network on CIFAR-10.
_RIDGE_POWER = 0.65
_ROOM_AROUND_THE_BEST = 4.0


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = True
    whole: bool = False
    grows: bool = False  # The range is our own guess, so it widens to leave room on both sides of the best value.
    times_rate: bool = False  # The bounds are those of the value times the learning rate. Such a range grows.

    def at(self, shares: NDArray[Any]) -> NDArray[Any]:
        """Return the values that lie these shares of the way from `low` to `high`."""
        low, high = self.low, self.high
        values = low * (high / low) ** shares if self.log else low + (high - low) * shares
        return np.asarray(np.round(values) if self.whole else values)

    def rounded(self, value: float) -> float:
        """Keep two significant digits, so that the value can go in a paper. A narrow range needs more."""
        if self.whole:
            return round(value)
        is_narrow = self.high - self.low < max(abs(self.low), abs(self.high)) / 2
        short = float(f"{value:.{4 if is_narrow else 2}g}")
        return short if self.grows else min(max(short, self.low), self.high)

    def share_of(self, value: float) -> float:
        if self.log:
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


Values = Range | list[Any]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Space:
    values: Mapping[str, Values]
    fixed_rate: float = 1.0  # The learning rate, where it is not tuned.

    def around(self, best: Point) -> "Space":
        """Return the space with each range that may grow widened, so that `best` does not lie on its edge."""
        wider = dict(self.values)
        for name, values in self.values.items():
            if isinstance(values, Range) and values.grows and (centre := self._as_bounded(name, best)) > 0:
                low, high = centre / _ROOM_AROUND_THE_BEST, centre * _ROOM_AROUND_THE_BEST
                wider[name] = replace(values, low=min(values.low, low), high=max(values.high, high))
        return replace(self, values=wider)

    def at(self, shares: NDArray[Any]) -> Columns:
        """Map points of the unit cube, one a row, to settings."""
        columns: Columns = {}
        for (name, values), share in zip(self.values.items(), shares.T, strict=True):
            if isinstance(values, Range):
                columns[name] = values.at(share)
            else:
                columns[name] = _column(values)[np.minimum((share * len(values)).astype(int), len(values) - 1)]
        for name, values in self.values.items():
            if isinstance(values, Range) and values.times_rate:
                columns[name] = columns[name] / self._rates(columns)
        return columns

    def shares_of(self, point: Point) -> NDArray[Any]:
        """Return the place in the unit cube that `at` maps closest to this point."""
        shares = []
        for name, values in self.values.items():
            if isinstance(values, Range):
                shares.append(values.share_of(self._as_bounded(name, point)))
            else:
                shares.append((values.index(point[name]) + 0.5) / len(values) if point[name] in values else 0.5)
        return np.clip(shares, 0, 1)

    def point(self, columns: Columns, index: int) -> Point:
        """Pick one of the points."""
        point = {}
        for name, values in self.values.items():
            value = columns[name][index]
            point[name] = values.rounded(value) if isinstance(values, Range) else value
        return point

    def columns(self, points: Sequence[Point]) -> Columns:
        return {name: _column([point[name] for point in points]) for name in self.values}

    def coordinates(self, columns: Columns) -> NDArray[Any]:
        """Place points, one a row, so that a distance of 1 means about as much in every direction."""
        axes = []
        for name, values in self.values.items():
            if isinstance(values, Range):
                axes.append(self._axis(name, values, columns))
            elif all(map(is_number, values)):
                axes.append(self._axis(name, Range(min(values), max(values), log=min(values) > 0), columns))
            else:
                axes += [np.array([item == value for item in columns[name]], float) for value in values]
        return np.stack(axes, axis=1)

    def admits(self, name: str, value: Any) -> bool:
        """Return whether the setting may take this value. A range that grows has no bounds."""
        values = self.values[name]
        if not isinstance(values, Range):
            return value in values
        return is_number(value) and (values.grows or values.low <= value <= values.high)

    def _axis(self, name: str, bounds: Range, columns: Columns) -> NDArray[Any]:
        numbers = _numbers(columns[name])
        if name not in _TELLING_FACTORS and not bounds.log:
            return np.asarray(numbers / ((bounds.high - bounds.low or 1) * _TELLING_SHARE))
        # A setting that is off has no logarithm. It stands a little below the least value that is searched.
        least = bounds.low or (bounds.high or 1) / 100
        off = least / 4 / (self._rates(columns) if bounds.times_rate else 1)
        logarithms = np.log(np.where(numbers > 0, numbers, off))
        if name == DECAY:
            logarithms += _RIDGE_POWER * np.log(self._rates(columns))  # The ridge now runs along the rate's axis.
        if name in _TELLING_FACTORS:
            return np.asarray(logarithms / math.log(_TELLING_FACTORS[name]))
        return np.asarray(logarithms / ((math.log(bounds.high / bounds.low) or 1) * _TELLING_SHARE))

    def _rates(self, columns: Columns) -> NDArray[Any]:
        return _numbers(columns[RATE]) if RATE in columns else np.array(self.fixed_rate)

    def _as_bounded(self, name: str, point: Point) -> float:
        values = self.values[name]
        times_rate = isinstance(values, Range) and values.times_rate
        return float(point[name] or 0) * float(point.get(RATE, self.fixed_rate) if times_rate else 1)


def _numbers(column: NDArray[Any]) -> NDArray[Any]:
    """A setting that is off has the value None, which counts as 0."""
    return np.asarray(np.nan_to_num(column.astype(float), posinf=1e30))


def _column(values: Sequence[Any]) -> NDArray[Any]:
    """Keep each value as it is. NumPy would turn a tuple into a further axis, and mixed values into text."""
    return np.fromiter(values, object, len(values))
