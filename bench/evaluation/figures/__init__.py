"""What an evaluation can measure beside the accuracy under each attack.

A new figure is a subclass of `Figure` in a file here, a line in `FIGURES`, and a field of `Result`.
"""

from bench.evaluation.figures.balance import MeanOverClasses
from bench.evaluation.figures.claim import PublishedClaim
from bench.evaluation.figures.corruptions import CorruptionAccuracy
from bench.evaluation.figures.curve import Curve
from bench.evaluation.figures.figure import Figure
from bench.evaluation.figures.kept_epochs import KeptEpochs
from bench.evaluation.figures.moved_columns import MovedColumns
from bench.evaluation.figures.proof import Proof
from bench.evaluation.figures.smallest import SmallestRadius
from bench.evaluation.figures.targets import Targets

# Figures are measured and shown in this order. A result's file name depends on it, so a new one goes last.
FIGURES: list[type[Figure]] = [
    Curve,
    CorruptionAccuracy,
    KeptEpochs,
    SmallestRadius,
    Targets,
    PublishedClaim,
    MeanOverClasses,
    MovedColumns,
    Proof,
]


def asked_figures(settings: object) -> list[Figure]:
    """Return a new object for each figure that an evaluation's settings ask for."""
    figures = (kind.from_settings(settings) for kind in FIGURES)
    return [figure for figure in figures if figure.is_asked()]
