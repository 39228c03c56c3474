"""What holds under every kind of threat: the range of the inputs, and how far each value may move."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from bench.plugins.naming import fraction
from bench.wording import listing

if TYPE_CHECKING:
    from torch import Tensor, device

    from bench.threats.masks import Mask

_MOST_COLUMNS_NAMED = 4


@dataclass(frozen=True)
class Table:
    """Says that the inputs are a table's columns, each scaled so that the training rows span [0, 1]."""

    shares: tuple[float, ...] = ()  # Each value's share of ε. Without any, all values get the whole of it.
    fixed: tuple[str, ...] = ()  # The names of the columns that the user holds fixed.


@dataclass(frozen=True)
class Limits:
    """The range [`low`, `high`], and each value's share of the threat's size, which a mask or a table may lower.

    A table's test rows may lie outside the range. Such a value may move toward the range, but no further out.
    """

    low: float = 0.0
    high: float = 1.0
    mask: Mask | None = None
    table: Table | None = None

    def __post_init__(self) -> None:
        # Inputs are fp32, and one that was clipped to an end such as 0.1 must count as in range.
        for end in ("low", "high"):
            object.__setattr__(self, end, struct.unpack("f", struct.pack("f", getattr(self, end)))[0])

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def is_unit_range(self) -> bool:
        return (self.low, self.high) == (0, 1)

    @property
    def range_label(self) -> str:
        return f"[{self.low:g}, {self.high:g}]"

    @property
    def words(self) -> list[str]:
        """Name whatever differs from images in [0, 1] whose every value may move."""
        words = [] if self.is_unit_range else [f"inputs in {self.range_label}"]
        if self.table and (fixed := self.table.fixed):
            words.append(f"{listing(fixed) if len(fixed) <= _MOST_COLUMNS_NAMED else f'{len(fixed)} columns'} fixed")
        if self.mask:
            words.append(self.mask.label)
        return words

    def unmasked(self) -> Limits:
        """Return the same range, with every value free to move."""
        return replace(self, mask=None, table=self.table and Table())

    def laid_out(self, layout: Callable[[Tensor], Tensor]) -> Limits:
        """Return the limits for examples whose axes `layout` has rearranged."""
        return replace(self, mask=self.mask and self.mask.laid_out(layout))

    def shares(self, x: Tensor) -> Tensor | None:
        """Return each value's share of the size, to broadcast over the clean inputs `x`. None means one for all."""
        return self._with_columns(self.mask.shares(x) if self.mask else None, x)

    def greatest_shares(self, like: Tensor) -> Tensor | None:
        """Return the greatest share that each value has in any example, for use where the example is unknown."""
        return self._with_columns(self.mask.greatest_shares(like) if self.mask else None, like)

    def _with_columns(self, shares: Tensor | None, like: Tensor) -> Tensor | None:
        if not (self.table and self.table.shares):
            return shares
        columns = _as_row(self.table.shares, like.device)
        return columns if shares is None else shares * columns

    def clip(self, point: Tensor) -> Tensor:
        """Bring every value into the range, as far as that is possible without knowing the clean input."""
        return point if self.table else point.clamp(self.low, self.high)

    def confine(self, point: Tensor, x: Tensor) -> Tensor:
        """Bring every value into the range that holds for the clean input `x`."""
        return point.clamp(*self.ends(x)) if self.table else point.clamp(self.low, self.high)

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two ends of that range, shaped like `x`."""
        return x.clamp_max(self.low), x.clamp_min(self.high)

    def reach(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest that each value gets if it may cross its share of the whole range."""
        low, high = self.ends(x)
        if (shares := self.shares(x)) is None:
            return low, high
        move = shares * (high - low)
        return low.maximum(x - move), high.minimum(x + move)

    def to_unit_range(self, x: Tensor) -> Tensor:
        """Map the range onto [0, 1], which other libraries' attacks take for granted."""
        return x if self.is_unit_range else ((x - self.low) / self.width).clamp(0, 1)

    def from_unit_range(self, unit: Tensor) -> Tensor:
        return unit if self.is_unit_range else unit * self.width + self.low

    def moved_like(self, unit: Tensor, x: Tensor) -> Tensor:
        """Move `x` as an attack moved its image in [0, 1] to `unit`. Values that it left alone stay exactly as is."""
        if self.is_unit_range:
            return unit
        moved = x + (unit - self.to_unit_range(x)) * self.width
        return self.clip(moved).where(unit == unit.clamp(0, 1), moved)


PIXELS = Limits()


def range_text(value: object) -> str | None:
    """Parse the value of --range into its one spelling, such as "-1,1". The usual range, 0,1, gives None."""
    words = value if isinstance(value, list | tuple) else str(value).strip("[]() ").replace("−", "-").split(",")
    try:
        low, high = (fraction(str(word).strip()) for word in words)
    except (ValueError, ZeroDivisionError):
        raise ValueError("Give the lowest and the highest value with a comma between, as in -1,1.") from None
    if not -1e30 < low < high < 1e30:
        raise ValueError("The lowest value comes first, and both must be finite, as in -1,1.")
    return None if (low, high) == (0, 1) else ",".join(repr(end + 0.0).removesuffix(".0") for end in (low, high))


def range_ends(text: str | None) -> tuple[float, float]:
    """Return the two ends of a range that `range_text` has spelled."""
    low, high = map(float, (text or "0,1").split(","))
    return low, high


@cache
def _as_row(shares: tuple[float, ...], place: device) -> Tensor:
    import torch

    with torch.inference_mode(False):
        return torch.tensor([shares], dtype=torch.float32, device=place)
