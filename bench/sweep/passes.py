"""A cell's cost in passes: one example through the network, forward or backward."""

from bench.evaluation.settings import EvalSettings
from bench.suites import SUITES
from bench.training.methods import method_row
from bench.training.settings import TrainSettings

# What an attack spends depends on what survives it, which nobody knows beforehand.
ROBUST_SHARE = 0.6
_PER_SURVIVOR = {"fast": 150, "autoattack": 9700}
_PGD20, _VALIDATION = 42, 22


def step_passes(settings: TrainSettings) -> float:
    """Of one example in one update. A weight gradient counts as a pass, so PGD-10 training makes 23."""
    return settings.update_passes()


def epoch_passes(settings: TrainSettings, examples: int) -> float:
    """On average over the run, given the size of the whole training set."""
    examples = min(examples, settings.train_size or examples)
    held_out = min(examples, settings.held_out(examples))
    # FT's steps fall along a parabola, whose mean is a third of its peak. NFT's simplifier counts as the classifier.
    simplifying = {"ft": 2 * (settings.ft_steps or 0) / 3, "nft": 6}.get(method_row(settings.method).curriculum, 0)
    training = step_passes(settings) + simplifying * (settings.ft_ratio or 0)
    validation = (_VALIDATION if settings.eps else 1) * (2 if settings.ema else 1)
    return (examples - held_out) * training + held_out * validation


def attacked(settings: EvalSettings, training: TrainSettings, examples: int) -> dict[str, int]:
    """How many of the test set's `examples` each attack is given."""
    if (training.eps if settings.eps is None else settings.eps) == 0:
        return {}
    count = min(examples, settings.n or examples)
    limits = {"autoattack": settings.autoattack_n or count}
    return {name: min(count, limits.get(name, count)) for name in SUITES[settings.suite]}


def evaluation_passes(settings: EvalSettings, training: TrainSettings, examples: int) -> float:
    each = {name: ROBUST_SHARE * passes for name, passes in _PER_SURVIVOR.items()}
    each["pgd20"] = _PGD20 * (1 + ROBUST_SHARE)  # on the best checkpoint and the last, where they are correct
    attacks = sum(each[name] * count for name, count in attacked(settings, training, examples).items())
    return min(examples, settings.n or examples) + attacks
