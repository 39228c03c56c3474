"""The stored result of one evaluation."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from statistics import median
from typing import Any

import msgspec

from bench.errors import ResultError
from bench.norms import NORMS
from bench.records.intervals import Score, count_ones, score
from bench.records.paths import file_name, with_paths, without_folders
from bench.records.run import Invocation
from bench.records.tuning import SearchInfo
from bench.suites import attack_of

FORMAT = 1
KIND = "bench-result"
FEWEST_FOR_WORST_CLASS = 5  # examples
# These flags say only that PGD is weak here. Any other may reach every figure.
_FLAGS_ON_PGD = ("pgd_undercut", "small_step")
_NULLABLE = ("training", "last_pgd20", "overfit")  # any other field is left out while it is unknown


@dataclass(frozen=True)
class ModelInfo:
    source: str
    arch: str
    normalization: str
    parameters: int
    sha256: str
    layout: str | None = None  # in which it was given the examples, if not with channels first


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
    """A reason to doubt some or all of a result's accuracies, in one plain sentence."""

    code: str
    message: str
    # The one attack that it concerns, if there is only one. A result's file name hashes the repr of its flags.
    attack: str | None = field(default=None, repr=False)

    def doubts(self, attack: str) -> bool:
        """Say whether the flag puts in doubt the accuracy that is stored under this key, such as "fast" or "clean"."""
        if self.attack:
            return attack == self.attack
        if self.code in _FLAGS_ON_PGD:
            return attack != "clean" and attack_of(attack).strength <= attack_of("pgd20").strength
        return True

    def doubts_best_of(self, attacks: Collection[str]) -> bool:
        """Say whether the flag puts in doubt an accuracy that counts the breaks of all these attacks.

        One sound attack is enough to carry such a figure, unless a user added it and its strength is unknown.
        """
        of_known_strength = [attack for attack in attacks if attack_of(attack).strength]
        return all(self.doubts(attack) for attack in of_known_strength or attacks or ["clean"])


@dataclass(frozen=True)
class TrainingInfo:
    """How one of our own checkpoints was trained."""

    settings: dict[str, Any]  # every training setting, defaults filled in
    command: str
    data_sha256: str  # of the training examples
    seconds: float
    device: str
    epoch: int  # of the evaluated checkpoint
    history: list[dict[str, int | float]]  # one entry per epoch; empty for a checkpoint outside its run folder
    last_pgd20: float | None = None  # PGD-20 test accuracy of the last checkpoint
    overfit: float | None = None  # 100 · (best − last) / best
    # The rest are stored only where they are known.
    code: dict[str, str] | None = None  # by setting: the hash of the user's code, or of the weights, that it names
    levers: list[str] | None = None  # the precision and speed-ups that training's attack really used
    notes: list[str] | None = None  # what happened during the run that a reader should know
    search: SearchInfo | None = None
    last_outcomes: str | None = None  # per example, whether the last checkpoint survived PGD-20
    invocation: Invocation | None = None
    passes: int | None = None  # of one example through the network, forward or backward, in the whole training


@dataclass(frozen=True)
class CellRecord:
    """What a sweep's cell was given. By it, the result alone shows on another machine that the cell is done."""

    trained: list[Any]  # the hashes of the files of training data
    evaluated: dict[str, Any] | None  # the evaluation's identity
    validation: list[float] | None  # robust and clean accuracy at the best epoch
    init: str | None = None  # the hash of the initial weights


@dataclass(frozen=True)
class Corruptions:
    """Accuracy in percent on a folder laid out as CIFAR-10-C."""

    name: str  # of the folder
    sha256: str  # of the evaluated rows and their labels
    examples: int  # of each severity
    accuracy: dict[str, list[float]]  # by corruption, from the mildest severity on
    mean: float  # over all corruptions and severities


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


@dataclass(frozen=True)
class Claim:
    """A published accuracy in percent, held against ours."""

    value: float
    verdict: str  # consistent; refuted, if our interval lies below it; not reached, if above

    @classmethod
    def against(cls, value: float, ours: Interval) -> "Claim":
        return cls(value, "refuted" if ours.high < value else "not reached" if ours.low > value else "consistent")


@dataclass(frozen=True)
class TargetedSuccess:
    target: str  # as the user named it
    success: float  # the percentage that was driven to its target class
    examples: int  # whose label is not their target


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
    # The rest are stored only where they are known.
    labels: str | None = None  # each example's class, as in "3 8 8 0"
    class_names: list[str] | None = None  # by label
    first_sha256: str | None = None  # of the first example, by which samples of different lengths are matched
    curve_attack: str | None = None  # the key of the attack behind `curve`; PGD-20 if unknown
    corruptions: Corruptions | None = None
    by_epoch: list[dict[str, int | float]] | None = None  # for each kept epoch: "epoch", "clean" and attacks' keys
    smallest: list[float | None] | None = None  # per example: the least radius of a break found; 0 if misclassified
    targeted: TargetedSuccess | None = None
    claim: Claim | None = None
    invocation: Invocation | None = None  # of `bench eval`; none for a model in memory
    sweep: CellRecord | None = None
    lent_hashes: bool | None = None  # it was stored without a hash of the user's code, and has another result's

    @property
    def examples(self) -> int:
        return len(self.outcomes["clean"])

    @property
    def accuracy(self) -> dict[str, float]:
        """Percent of examples that each attack left correct."""
        return {name: 100 * count_ones(kept) / len(kept) for name, kept in self.outcomes.items()}

    @property
    def interval(self) -> Interval:
        """Wilson's 95% interval of the best known accuracy."""
        found = score([self.outcomes["best_known"]])
        return Interval(found.low, found.high)

    @property
    def smallest_median(self) -> float | None:
        """Over the examples that are classified correctly. None if there are none, or half of them were not broken."""
        radii = [math.inf if radius is None else radius for radius in self.smallest or [] if radius != 0]
        return middle if radii and (middle := median(radii)) < math.inf else None

    @cached_property
    def per_class(self) -> dict[str, dict[str, float]]:
        """By class name: `examples`, `clean`, and the best known `accuracy` with its interval, `low` to `high`."""
        if not self.labels:
            return {}
        members = class_members(self.labels, self.class_names)
        clean, robust = (class_scores([self.outcomes[key]], members) for key in ("clean", "best_known"))
        return {
            name: {"examples": found.examples, "clean": clean[name].mean, "accuracy": found.mean}
            | {"low": found.low, "high": found.high}
            for name, found in robust.items()
        }

    @property
    def worst_class(self) -> float | None:
        return min((self.per_class[name]["accuracy"] for name in self.telling_classes), default=None)

    @property
    def telling_classes(self) -> list[str]:
        """Those with enough examples to be called the worst."""
        return [name for name, own in self.per_class.items() if own["examples"] >= FEWEST_FOR_WORST_CLASS]

    def to_dict(self) -> dict[str, Any]:
        summary = {"kind": KIND, "format": FORMAT, "examples": self.examples, "accuracy": self.accuracy}
        summary["interval"] = asdict(self.interval)
        summary |= {"smallest_median": self.smallest_median} if self.smallest else {}
        if self.per_class:
            summary |= {"worst_class": self.worst_class, "per_class": self.per_class}
        return summary | asdict(self, dict_factory=_known) | ({"sweep": asdict(self.sweep)} if self.sweep else {})

    def shareable(self) -> "Result":
        """Without any absolute path."""

        def by_attack(table: dict[str, Any]) -> dict[str, Any]:
            return {with_paths(key, file_name): value for key, value in table.items()}

        if run := self.training:
            search = run.search and msgspec.convert(with_paths(asdict(run.search), file_name), SearchInfo)
            notes = run.notes and list(map(without_folders, run.notes))
            run = replace(run, settings=with_paths(run.settings, file_name), notes=notes, search=search)
        source, arch = with_paths([self.model.source, self.model.arch], file_name)
        return replace(
            self,
            **{name: by_attack(getattr(self, name)) for name in ("outcomes", "seconds", "code", "levers", "refused")},  # type: ignore[arg-type]
            model=replace(self.model, source=source, arch=arch),
            flags=[
                Flag(flag.code, without_folders(flag.message), with_paths(flag.attack, file_name))
                for flag in self.flags
            ],
            notes={key: list(map(without_folders, notes)) for key, notes in by_attack(self.notes).items()},
            command=without_folders(self.command),
            training=run,
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Result":
        """The inverse of `to_dict`. Raises `ResultError` for anything that `to_dict` could not have written."""
        if not isinstance(stored, dict) or stored.get("kind") != KIND:
            raise ResultError("it is not a result of `bench eval`")
        try:
            if (version := msgspec.convert(stored, _Header).format) > FORMAT:
                raise ResultError(f"it has format {version} and this version reads up to {FORMAT}: upgrade bench")
            result, summary = msgspec.convert(stored, cls), msgspec.convert(stored, _Summary).accuracy
        except msgspec.ValidationError as error:
            raise ResultError(f"it is damaged ({str(error).replace('`$.', '`')})") from None
        result._check_outcomes()
        if result.threat.norm not in NORMS or not 0 <= result.threat.eps < math.inf:
            raise ResultError(f"its threat ({result.threat.norm}, ε = {result.threat.eps}) is not one that bench has")
        accuracy = result.accuracy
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
        if self.labels and (len(self.labels.split()) != self.examples or not self.labels.replace(" ", "").isdecimal()):
            raise ResultError("`labels` should be one class number per example")


@dataclass(frozen=True)
class _Header:
    format: int


@dataclass(frozen=True)
class _Summary:
    accuracy: dict[str, float]


def class_members(labels: str, names: Sequence[str] | None) -> dict[str, list[int]]:
    """The examples of each class that has any. A class without a name of its own goes by its number too."""
    by_label: dict[int, list[int]] = {}
    for example, label in enumerate(map(int, labels.split())):
        by_label.setdefault(label, []).append(example)
    given, uses = dict(enumerate(names or [])), Counter(names or [])
    named = {label: name if uses[name] == 1 else f"{name} ({label})" for label, name in given.items()}
    return {named.get(label, str(label)): by_label[label] for label in sorted(by_label)}


def class_scores(outcomes: Sequence[str], members: dict[str, list[int]]) -> dict[str, Score]:
    return {name: score(["".join(itemgetter(*own)(kept)) for kept in outcomes]) for name, own in members.items()}


def _known(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key in _NULLABLE}
