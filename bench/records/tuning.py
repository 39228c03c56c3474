"""How a recipe's settings were tuned. A run keeps this in `search.json`, and its results carry a copy."""

from dataclasses import dataclass, field
from typing import Any, Literal

Origin = Literal["default", "listed", "proposed", "rival"]


@dataclass(frozen=True)
class Trial:
    """One setting that was tried."""

    settings: dict[str, Any]  # The value of each tuned setting.
    score: float | None  # Robust accuracy on held-out training images, in percent. A trial that diverged has none.
    origin: Origin  # The side's defaults, a combination that the user listed, the fit's idea, or a rival's best.
    clean: float | None = None  # Of listed combinations with equal scores, the higher clean accuracy wins.


@dataclass(frozen=True)
class SearchInfo:
    """What was searched, and what came of it. Older results lack the fields that have defaults."""

    chosen: dict[str, Any]  # The value that each tuned setting ended with.
    tried: dict[str, list[Any]]  # The values that each setting took, with numbers in rising order.
    trials: int  # How many settings were trained.
    seeds: list[int]  # The seeds on which each setting was trained.
    recipe: dict[str, Any]  # The settings in which the trials differed from the reported runs.
    validation: float  # The score of the chosen setting's trial, in percent.
    spread: list[dict[str, Any]] | None = None  # Older contests shared their seeds among these settings.
    attack: str | None = None  # The key of the accuracy in `validation`. Without one, it is training's own PGD-10.
    images: int | None = None  # How many images scored each trial.
    history: list[Trial] = field(default_factory=list)  # Every trial, in the order in which it was proposed.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # A setting without one had a list of values.
    fixed: dict[str, Any] = field(default_factory=dict)  # Tunable settings that the user fixed, with their values.
    headroom: float | None = None  # The points of robust accuracy that more tuning might still give.
