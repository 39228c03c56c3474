"""Threats: the sets of inputs that an attack may choose from. A new kind is a subclass of `Threat`, listed below.

Records, leaderboards and the command line use this package too, so importing it never imports torch.
"""

from bench.errors import UsageError
from bench.threats.balls import L1, L2, Linf
from bench.threats.limits import PIXELS, Limits, Table
from bench.threats.regions import L0, Patch
from bench.threats.spatial import Spatial
from bench.threats.threat import CIFAR_VALUES, Threat
from bench.wording import guess_or_choices

__all__ = ["BALLS", "DEFAULT_NORM", "THREATS", "Limits", "Table", "Threat", "make_threat", "norm_name"]

THREATS: dict[str, type[Threat]] = {kind.norm: kind for kind in (L2, Linf, L1, L0, Patch, Spatial)}
BALLS = (L2.norm, Linf.norm, L1.norm)  # These are what --norm all means.
DEFAULT_NORM = L2.norm


def norm_name(spelling: object) -> str:
    """Return the stored name of a kind of threat, however a user spelled it: "L_inf" gives "linf"."""
    word = str(spelling).strip().lower().replace("_", "").replace("-", "")
    for name, kind in THREATS.items():
        if word == name or word in kind.spellings:
            return name
    raise UsageError(guess_or_choices(word, THREATS))


def make_threat(
    norm: str,
    eps: float | None = None,
    step: float | None = None,
    steps: int = 20,
    *,
    values: int | None = None,
    shift: float | None = None,
    limits: Limits = PIXELS,
) -> Threat:
    """Build a threat, with the field's usual size and step where none is given.

    `values` is the number of values in one example, on which the usual size depends. Without it, CIFAR's is taken.
    A kind of threat that moves nothing sideways ignores `shift`.
    """
    kind, values = THREATS[norm_name(norm)], values or CIFAR_VALUES
    if eps is None:
        eps = kind.usual_eps(values, limits)
    threat = kind(eps, kind.usual_step(eps, limits) if step is None else step, steps, limits=limits)
    return threat.with_shift(shift, values)
