"""The stored result of one evaluation."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from bench.errors import ResultError
from bench.records.balance import balanced_score, one_class_dominates
from bench.records.behaviour import Sample
from bench.records.intervals import Score, count_ones, score
from bench.records.paths import file_name, with_paths, without_folders
from bench.records.run import Invocation
from bench.records.tuning import SearchInfo
from bench.suites import attack_of
from bench.threats import THREATS
from bench.threats.record import ThreatInfo as ThreatInfo

FORMAT = 1
KIND = "bench-result"
FEWEST_FOR_WORST_CLASS = 5  # examples
# These flags say only that PGD is weak here. Any other may reach every figure.
_FLAGS_ON_PGD = ("pgd_undercut", "small_step")
_NULLABLE = ("training", "last_pgd20", "overfit", "score")  # Any other field is left out while it is unknown.


@dataclass(frozen=True)
class ModelInfo:
    source: str
    arch: str
    normalization: str
    parameters: int
    sha256: str
    layout: str | None = None  # The layout in which it was given the examples, unless that was channels first.


@dataclass(frozen=True)
class DataInfo:
    name: str
    classes: int
    sha256: str  # The hash of the evaluated examples and their labels, in order.
    note: str = ""  # A caveat that travels with the data set.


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
    """How one of our checkpoints was trained."""

    settings: dict[str, Any]  # Every training setting, with the defaults filled in.
    command: str
    data_sha256: str  # The hash of the training examples.
    seconds: float
    device: str
    epoch: int  # The epoch that was evaluated.
    history: list[dict[str, int | float]]  # One entry for each epoch.
    last_pgd20: float | None = None  # The last epoch's test accuracy under PGD-20.
    overfit: float | None = None  # 100 · (best − last) / best
    # The rest are stored only where they are known.
    code: dict[str, str] | None = None  # By setting, the hash of the user's code or of the weights that it names.
    levers: list[str] | None = None  # The precision and speed-ups that training's attack really used.
    notes: list[str] | None = None  # What happened during the run that a reader should know.
    search: SearchInfo | None = None
    last_outcomes: str | None = None  # For each example, whether the last epoch survived PGD-20.
    invocation: Invocation | None = None
    passes: int | None = None  # How often an example went through the network, forward or backward, in all.
    behaviour: dict[str, Sample] | None = None  # By setting, a sample of what the user's function returned.


@dataclass(frozen=True)
class CellRecord:
    """What a sweep's cell was given. With it, the result alone shows on another machine that the cell is done."""

    trained: list[Any]  # The hashes of the files of training data.
    evaluated: dict[str, Any] | None  # The evaluation's identity.
    validation: list[float] | None  # Robust and clean accuracy at the best epoch.
    init: str | None = None  # The hash of the initial weights.


@dataclass(frozen=True)
class Corruptions:
    """Accuracy in percent on a folder laid out as CIFAR-10-C."""

    name: str  # The folder's name.
    sha256: str  # The hash of the evaluated rows and their labels.
    examples: int  # How many each severity has.
    accuracy: dict[str, list[float]]  # By corruption, from the mildest severity on.
    mean: float  # The mean over all corruptions and severities.


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


@dataclass(frozen=True)
class Claim:
    """A published accuracy in percent, held against ours."""

    value: float
    verdict: str  # It is "consistent", "refuted" or "not reached".


@dataclass(frozen=True)
class TargetedSuccess:
    target: str  # The target as the user named it.
    success: float  # The percentage of the examples that was driven to its target class.
    examples: int  # How many examples have a label other than their target.


@dataclass(frozen=True)
class Proved:
    """The examples for which no break exists. Their share is a lower bound on the robust accuracy."""

    outcomes: str  # One character for each example: "1" if it is proved.
    accuracy: float


@dataclass(frozen=True)
class MovedColumn:
    """What the breaks do to one column of a table."""

    title: str
    effect: float  # Its share, in percent, of the margin that the model regains as each column is put back alone.
    raised: float  # The percentage of the breaks that raise it.
    lowered: float
    move: float  # The mean size of its moves, in the table's units.


@dataclass(frozen=True)
class Result:
    """One model, evaluated on some examples under one threat."""

    name: str
    model: ModelInfo
    data: DataInfo
    threat: ThreatInfo
    # Each attack has one character for each example: "1" if it is still classified correctly. The keys are "clean",
    # "pgd20", "fast", "autoattack", its stages ("autoattack/apgd-ce", …), each added attack and "best_known".
    # AutoAttack's strings are shorter when it was given only the first examples.
    outcomes: dict[str, str]
    flags: list[Flag]
    seconds: dict[str, float]
    seed: int
    device: str
    versions: dict[str, str]
    command: str
    autoattack_standard: bool = True  # It is false with 2 or 3 classes, where APGD-T is undefined.
    training: TrainingInfo | None = None
    curve: list[list[float]] = field(default_factory=list)  # Pairs of a radius and the accuracy there.
    code: dict[str, str] = field(default_factory=dict)  # Hashes of the user's code: the "network", and each attack.
    levers: dict[str, list[str]] = field(default_factory=dict)  # By attack, the precision and speed-ups it used.
    refused: dict[str, int] = field(default_factory=dict)  # By attack, how many of its points lay outside the threat.
    notes: dict[str, list[str]] = field(default_factory=dict)  # By attack or figure, what a reader should know.
    autoattack_version: str = "standard"  # It is "rand" for a random model.
    # The rest are stored only where they are known.
    labels: str | None = None  # Each example's class, as in "3 8 8 0".
    class_names: list[str] | None = None  # The name of each label.
    first_sha256: str | None = None  # The hash of the first example, which matches samples of different lengths.
    curve_attack: str | None = None  # The key of the attack behind `curve`. Without one, it is PGD-20.
    corruptions: Corruptions | None = None
    by_epoch: list[dict[str, int | float]] | None = None  # Each kept epoch has "epoch", "clean" and "pgd20".
    smallest: list[float | None] | None = None  # Each example's smallest breaking radius. It is 0 if misclassified.
    targeted: TargetedSuccess | None = None
    claim: Claim | None = None
    proved: Proved | None = None
    balanced: bool | None = None  # It is true if the mean over classes is to rank and decide.
    moved_columns: list[MovedColumn] | None = None  # The column with the most effect comes first.
    row: str | None = None  # The leaderboard's row in which an outside model counts as one seed.
    invocation: Invocation | None = None  # The flags of `bench eval`. A model in memory has none.
    sweep: CellRecord | None = None
    lent_hashes: bool | None = None  # It was stored without a hash of the user's code, and has another result's.
    behaviour: dict[str, Sample] | None = None  # By attack, a sample of what the user's function returned.

    @property
    def examples(self) -> int:
        return len(self.outcomes["clean"])

    @property
    def accuracy(self) -> dict[str, float]:
        """Give the percentage of the examples that each attack left correct."""
        return {name: 100 * count_ones(kept) / len(kept) for name, kept in self.outcomes.items()}

    @property
    def interval(self) -> Interval:
        """Give Wilson's 95% interval of the best known accuracy."""
        found = score([self.outcomes["best_known"]])
        return Interval(found.low, found.high)

    @property
    def smallest_median(self) -> float | None:
        """Give the median smallest radius of the correct examples, or None if half of them were not broken."""
        radii = [math.inf if radius is None else radius for radius in self.smallest or [] if radius != 0]
        middle = median(radii) if radii else math.inf
        return middle if middle < math.inf else None

    @cached_property
    def per_class(self) -> dict[str, dict[str, float]]:
        """Give each class's `examples`, `clean` accuracy, and best known `accuracy` with its `low` and `high`."""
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
    def mean_over_classes(self) -> dict[str, float] | None:
        """Give the figures of `per_class` as means over classes, if that was asked for or one class dominates."""
        if not (self.labels and (self.balanced or one_class_dominates(self.labels))):
            return None
        clean, robust = (balanced_score([self.outcomes[key]], self.labels) for key in ("clean", "best_known"))
        return {"clean": clean.mean, "accuracy": robust.mean, "low": robust.low, "high": robust.high}

    @property
    def worst_class(self) -> float | None:
        return min((self.per_class[name]["accuracy"] for name in self.telling_classes), default=None)

    @property
    def telling_classes(self) -> list[str]:
        """List the classes that have enough examples to be called the worst."""
        return [name for name, found in self.per_class.items() if found["examples"] >= FEWEST_FOR_WORST_CLASS]

    def to_dict(self) -> dict[str, Any]:
        summary = {"kind": KIND, "format": FORMAT, "examples": self.examples, "accuracy": self.accuracy}
        summary["interval"] = asdict(self.interval)
        if self.smallest:
            summary["smallest_median"] = self.smallest_median
        if self.per_class:
            summary |= {"worst_class": self.worst_class, "per_class": self.per_class}
        if means := self.mean_over_classes:
            summary["mean_over_classes"] = means
        stored = asdict(self, dict_factory=_known)
        if self.sweep:  # Its unknown fields are stored too, as null.
            stored["sweep"] = asdict(self.sweep)
        return summary | stored

    def save(self, folder: Path | str) -> Path:
        """Store the result in a folder from which a leaderboard can be made, and return its file."""
        from bench.records.store import save_result  # That module builds on this one.

        return save_result(self, Path(folder).expanduser())

    def _repr_html_(self) -> str:
        """A notebook calls this to display the result."""
        from bench.records.notebook import result_html  # It loads Matplotlib.

        return result_html(self)

    def shareable(self) -> "Result":
        """Return the result without any absolute path, which would name its owner's folders."""

        def by_attack(table: dict[str, Any]) -> dict[str, Any]:
            return {with_paths(key, file_name): value for key, value in table.items()}

        if run := self.training:
            search = run.search and msgspec.convert(with_paths(asdict(run.search), file_name), SearchInfo)
            notes = run.notes and list(map(without_folders, run.notes))
            run = replace(run, settings=with_paths(run.settings, file_name), notes=notes, search=search)
        source, arch = with_paths([self.model.source, self.model.arch], file_name)
        return replace(
            self,
            outcomes=by_attack(self.outcomes),
            seconds=by_attack(self.seconds),
            code=by_attack(self.code),
            levers=by_attack(self.levers),
            refused=by_attack(self.refused),
            behaviour=self.behaviour and by_attack(self.behaviour),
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
        """Read what `to_dict` wrote. Anything that it could not have written raises a `ResultError`."""
        if not isinstance(stored, dict) or stored.get("kind") != KIND:
            raise ResultError("it is not a result of `bench eval`")
        try:
            if (version := msgspec.convert(stored, _Header).format) > FORMAT:
                raise ResultError(f"it has format {version} and this version reads up to {FORMAT}: upgrade bench")
            result, summary = msgspec.convert(stored, cls), msgspec.convert(stored, _Summary).accuracy
        except msgspec.ValidationError as error:
            raise ResultError(f"it is damaged ({str(error).replace('`$.', '`')})") from None
        result._check_outcomes()
        result._check_proofs()
        if result.threat.norm not in THREATS or not 0 <= result.threat.eps < math.inf:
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

    def _check_proofs(self) -> None:
        if not (proved := self.proved):
            return
        if len(proved.outcomes) != self.examples or proved.outcomes.strip("01"):
            raise ResultError("`proved.outcomes` should be one 0 or 1 per example")
        if not abs(proved.accuracy - 100 * count_ones(proved.outcomes) / self.examples) < 1e-6:
            raise ResultError(f"`proved.accuracy` says {proved.accuracy}, which its outcomes do not give")
        if int(proved.outcomes, 2) & ~int(self.outcomes["best_known"], 2):
            raise ResultError("it holds a proof for an example that an attack broke")


@dataclass(frozen=True)
class _Header:
    format: int


@dataclass(frozen=True)
class _Summary:
    accuracy: dict[str, float]


def class_members(labels: str, names: Sequence[str] | None) -> dict[str, list[int]]:
    """Return the examples of each class that has any, by its name. A name that is shared gets the label added."""
    by_label: dict[int, list[int]] = {}
    for example, label in enumerate(map(int, labels.split())):
        by_label.setdefault(label, []).append(example)
    given, uses = dict(enumerate(names or [])), Counter(names or [])
    named = {label: name if uses[name] == 1 else f"{name} ({label})" for label, name in given.items()}
    return {named.get(label, str(label)): by_label[label] for label in sorted(by_label)}


def class_scores(outcomes: Sequence[str], members: dict[str, list[int]]) -> dict[str, Score]:
    """Score each class, given one string of outcomes for each seed."""
    scores = {}
    for name, examples in members.items():
        pick = itemgetter(*examples)
        scores[name] = score(["".join(pick(kept)) for kept in outcomes])
    return scores


def _known(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key in _NULLABLE}
