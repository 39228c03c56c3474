"""A threat as a result stores it."""

from dataclasses import dataclass, field
from typing import Any

from bench.threats import make_threat
from bench.threats.limits import Limits, Table
from bench.threats.masks import Mask
from bench.threats.threat import Threat


@dataclass(frozen=True)
class ThreatInfo:
    norm: str
    eps: float
    step: float
    # The rest are stored only where they apply.
    shift: float | None = None
    range: tuple[float, float] | None = None
    mask: str | None = None  # The hash of its shares.
    mask_name: str | None = field(default=None, compare=False)
    held_values: tuple[int, ...] | None = None  # For a table, the places in an input that no attack may change.
    fixed: tuple[str, ...] | None = field(default=None, compare=False)  # The columns that --fixed named.

    @classmethod
    def of(cls, threat: Threat) -> "ThreatInfo":
        limits, mask, table = threat.limits, threat.limits.mask, threat.limits.table
        return cls(
            threat.norm,
            threat.eps,
            threat.step,
            threat.shift,
            None if limits.is_unit_range else (limits.low, limits.high),
            mask.sha256 if mask else None,
            mask.name if mask and mask.name else None,
            tuple(place for place, share in enumerate(table.shares) if not share) if table else None,
            table.fixed if table and table.fixed else None,
        )

    def as_threat(self) -> Threat:
        """Rebuild the threat, to name it. A mask's values are not stored, so only its `unmasked` form can be run."""
        mask = Mask(self.mask, self.mask_name or "") if self.mask else None
        table = None if self.held_values is None else Table(fixed=self.fixed or ())
        low, high = self.range or (0, 1)
        return make_threat(self.norm, self.eps, self.step, shift=self.shift, limits=Limits(low, high, mask, table))

    @property
    def label(self) -> str:
        """Name the threat in full, as in "ℓ∞ ε = 8/255"."""
        return self.as_threat().label

    @property
    def settings(self) -> dict[str, Any]:
        """Give the threat by the names of the settings that chose it, with the mask as its hash."""
        return {name: getattr(self, name) for name in ("norm", "eps", "step", "shift", "range", "mask")}

    @property
    def identity(self) -> tuple[str | float, ...]:
        """Say which inputs are allowed. Accuracies can be compared only where this is equal."""
        parts = {"shift": self.shift, "range": self.range, "mask": self.mask, "held": self.held_values}
        return self.norm, float(self.eps), *(f"{name}={part}" for name, part in parts.items() if part is not None)
