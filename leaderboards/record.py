"""The stored result of one evaluation."""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT = 1
KIND = "bench-result"


@dataclass(frozen=True)
class ModelInfo:
    source: str
    arch: str
    normalization: str
    parameters: int
    sha256: str


@dataclass(frozen=True)
class DataInfo:
    name: str
    classes: int
    sha256: str  # of the evaluated examples and their labels, in order
    note: str = ""  # a caveat that travels with the data set


@dataclass(frozen=True)
class ThreatInfo:
    norm: str
    eps: float
    step: float


@dataclass(frozen=True)
class Flag:
    """A reason to doubt the accuracies, in one plain sentence."""

    code: str
    message: str


@dataclass(frozen=True)
class TrainingInfo:
    """How one of our own checkpoints was trained."""

    settings: dict[str, Any]  # every training setting, defaults filled in
    command: str
    data_sha256: str  # of the training examples
    seconds: float
    device: str
    epoch: int  # of the evaluated checkpoint
    history: list[dict[str, float]]  # one entry per epoch; empty for a checkpoint outside its run folder
    last_pgd20: float | None = None  # PGD-20 test accuracy of the last checkpoint
    overfit: float | None = None  # 100 · (best − last) / best


@dataclass(frozen=True)
class Result:
    name: str
    model: ModelInfo
    data: DataInfo
    threat: ThreatInfo
    # Per attack, one character per example: "1" if it is still classified correctly. The keys are "clean", "pgd20",
    # "fast", "autoattack", its stages ("autoattack/apgd-ce", …), "torchattacks:NAME" and "best_known".
    # AutoAttack's strings are shorter when it was given only the first examples.
    outcomes: dict[str, str]
    flags: list[Flag]
    seconds: dict[str, float]
    seed: int
    device: str
    versions: dict[str, str]
    command: str
    autoattack_standard: bool = True  # false with 2 or 3 classes, where APGD-T is undefined
    training: TrainingInfo | None = None
    curve: list[list[float]] = field(default_factory=list)  # [ε, accuracy] pairs

    @property
    def examples(self) -> int:
        return len(self.outcomes["clean"])

    @property
    def accuracy(self) -> dict[str, float]:
        """Percent of examples that each attack left correct."""
        return {name: 100 * kept.count("1") / len(kept) for name, kept in self.outcomes.items()}

    def to_dict(self) -> dict[str, Any]:
        summary = {"kind": KIND, "format": FORMAT, "examples": self.examples, "accuracy": self.accuracy}
        return summary | asdict(self)
