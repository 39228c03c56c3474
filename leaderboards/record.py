"""The stored result of one evaluation."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from bench.errors import ResultError
from bench.norms import NORMS

from .intervals import count_ones
from .schema import build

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
class SearchInfo:
    """How a sweep's search chose a recipe's settings."""

    chosen: dict[str, Any]  # by setting
    tried: dict[str, list[Any]]  # each setting's values, of those that this recipe reads
    trials: int  # candidates trained
    seeds: list[int]  # on which each candidate was trained
    recipe: dict[str, Any]  # the settings in which the trials differed from the reported runs
    validation: float  # the winner's robust accuracy in its trial, in percent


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
    # The rest are stored only where they are known.
    code: dict[str, str] | None = None  # by setting (arch, method, inner, outer): the hash of the user's code
    levers: list[str] | None = None  # the precision and speed-ups that training's attack really used
    notes: list[str] | None = None  # what happened during the run that a reader should know
    search: SearchInfo | None = None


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
    code: dict[str, str] = field(default_factory=dict)  # hashes of the user's code: "network", and by attack
    levers: dict[str, list[str]] = field(default_factory=dict)  # by attack: the precision and speed-ups really used
    refused: dict[str, int] = field(default_factory=dict)  # by attack: its points outside the ball or [0, 1]
    notes: dict[str, list[str]] = field(default_factory=dict)  # by attack: what it needed, or why it could not run
    autoattack_version: str = "standard"  # or "rand", its authors' version for random models

    @property
    def examples(self) -> int:
        return len(self.outcomes["clean"])

    @property
    def accuracy(self) -> dict[str, float]:
        """Percent of examples that each attack left correct."""
        return {name: 100 * count_ones(kept) / len(kept) for name, kept in self.outcomes.items()}

    def to_dict(self) -> dict[str, Any]:
        summary = {"kind": KIND, "format": FORMAT, "examples": self.examples, "accuracy": self.accuracy}
        stored = summary | asdict(self)
        if self.training:
            unknown = [key for key in ("code", "levers", "notes", "search") if getattr(self.training, key) is None]
            stored["training"] = {key: value for key, value in asdict(self.training).items() if key not in unknown}
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Result":
        """The inverse of `to_dict`. Raises `ResultError` for anything that `to_dict` could not have written."""
        if not isinstance(stored, dict) or stored.get("kind") != KIND:
            raise ResultError("it is not a result of `bench eval`")
        if (version := build(int, stored.get("format"), "format")) > FORMAT:
            raise ResultError(f"it has format {version} and this version reads up to {FORMAT}: upgrade bench")
        result: Result = build(cls, stored)
        result._check_outcomes()
        if result.threat.norm not in NORMS or not 0 <= result.threat.eps < math.inf:
            raise ResultError(f"its threat ({result.threat.norm}, ε = {result.threat.eps}) is not one that bench has")
        summary, accuracy = build(dict[str, float], stored.get("accuracy"), "accuracy"), result.accuracy
        if stored.get("examples") != result.examples or summary.keys() != accuracy.keys():
            raise ResultError("its summary does not list the examples and attacks that its outcomes have")
        for attack, percent in accuracy.items():
            if not abs(summary[attack] - percent) < 1e-6:
                raise ResultError(f"`accuracy.{attack}` says {summary[attack]} but the outcomes give {percent}")
        return result

    def _check_outcomes(self) -> None:
        for attack in ("clean", "best_known"):
            if attack not in self.outcomes:
                raise ResultError(f"`outcomes.{attack}` is missing")
        for attack, kept in self.outcomes.items():
            if not kept or not kept.isascii() or kept.encode().translate(None, b"01"):
                raise ResultError(f"`outcomes.{attack}` should be one 0 or 1 per example")
            if len(kept) > self.examples or (len(kept) < self.examples and not attack.startswith("autoattack")):
                raise ResultError(f"`outcomes.{attack}` has {len(kept)} examples but `clean` has {self.examples}")
