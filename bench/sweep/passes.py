"""A cell's cost in passes: one example through the network, forward or backward."""

from pathlib import Path

from bench.evaluation.settings import EvalSettings
from bench.suites import SUITES, attack_of
from bench.training.methods import method_row
from bench.training.settings import TrainSettings

# What an attack spends depends on what survives it, which nobody knows beforehand.
ROBUST_SHARE = 0.6
_VALIDATION = 22
_USUAL_EXAMPLES = 50_000


def epoch_passes(settings: TrainSettings, examples: int) -> float:
    """On average over the run, given the size of the whole training set."""
    examples = min(examples, settings.train_size or examples)
    held_out = min(examples, settings.held_out(examples))
    # FT's steps fall along a parabola, whose mean is a third of its peak. NFT's simplifier counts as the classifier.
    simplifying = {"ft": 2 * (settings.ft_steps or 0) / 3, "nft": 6}.get(method_row(settings.method).curriculum, 0)
    training = settings.update_passes() + simplifying * (settings.ft_ratio or 0)
    validation = (_VALIDATION if settings.eps else 1) * (2 if settings.ema else 1)
    return (examples - held_out) * training + held_out * validation


def relative_cost(settings: TrainSettings) -> tuple[str, float]:
    """A name for the cells that take equally long for a pass, and the passes of an epoch if the data were usual."""
    kind = f"{Path(settings.data).name} {settings.arch or settings.init}"
    return kind, round(epoch_passes(settings, _USUAL_EXAMPLES))


def attacked(settings: EvalSettings, training: TrainSettings, examples: int) -> dict[str, int]:
    """How many of the test set's `examples` each attack is given."""
    if (training.eps if settings.eps is None else settings.eps) == 0:
        return {}
    count = min(examples, settings.n or examples)
    limits = {"autoattack": settings.autoattack_n or count}
    return {name: min(count, limits.get(name, count)) for name in SUITES[settings.suite]}


def evaluation_passes(settings: EvalSettings, training: TrainSettings, examples: int) -> float:
    """An added attack is taken to cost as PGD-20 does."""
    count, pgd20 = min(examples, settings.n or examples), attack_of("pgd20").passes
    if not (given := attacked(settings, training, examples)):
        return count
    suite = sum(attack_of(name).passes * number for name, number in given.items())
    added = pgd20 * len(settings.attack) + (2 * settings.steps + 2 if settings.steps else 0)
    return count + ROBUST_SHARE * (suite + added * count) + pgd20 * count  # PGD-20 attacks the last checkpoint too
