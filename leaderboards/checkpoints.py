"""What is known of each checkpoint, however many times it was evaluated, and which attacks a ranking may go by."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, TypeVar

from bench.errors import ResultError
from bench.leaderboards.text import joined, radius
from bench.methods import OUTER_OPTIMIZERS, parameters_of
from bench.records.identity import CODE, run_identity
from bench.records.intervals import survivors
from bench.records.result import Flag, ModelInfo, Result, ThreatInfo, TrainingInfo
from bench.records.upgrade import with_lent_hashes
from bench.records.variants import with_variants_apart
from bench.suites import ATTACKS, HALF_PRECISIONS, attack_of

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Recipe = frozenset[tuple[str, Any]]  # What the seeds of one row have in common.
Settings = dict[str, Any]

CLEAN, BEST_KNOWN, PGD, FAST, AUTOATTACK = "clean", "best_known", "pgd20", "fast", "autoattack"
COMBINED = "combined"  # The survivors of the attacks that all rows met, where some rows met more.
PROVED = "proved"  # The examples that no allowed input can break. This figure is a lower bound.
SHORT_HASH = 6  # A label shows this many characters of a hash.
OUTER_PARAMETERS = {parameter.name for outer in OUTER_OPTIMIZERS.values() for parameter in outer.parameters}
_NOT_RECIPE = {"seed", "data", "diagnostics"}  # The data count by their hash.


@dataclass(frozen=True)
class Protocol:
    """How a run of an attack departed from the usual one. It is false if there was no departure."""

    step: str = ""  # The step, if it was not the usual one.
    few_classes: bool = False
    version: str = ""  # AutoAttack's version, if it was not the standard one.
    half_precision: bool = False
    code: str = ""  # The start of the hash of a user's attack.

    def __bool__(self) -> bool:
        return self != Protocol()

    def __str__(self) -> str:
        marks = [f"step {self.step}"] if self.step else []
        marks += self.autoattack_departures
        if self.code:
            marks.append(f"code {self.code}")
        return ", ".join(marks)

    @property
    def autoattack_departures(self) -> dict[str, str]:
        """Map the mark of each departure from standard AutoAttack to what it means."""
        marks = {}
        if self.few_classes:
            marks["non-standard"] = "with fewer than four classes, the standard set of attacks cannot run"
        if self.version:
            marks[self.version] = "its authors' version for random models"
        if self.half_precision:
            marks["16-bit"] = "the search ran in 16 bits, and every break was confirmed in 32"
        return marks


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model: ModelInfo
    training: TrainingInfo | None
    recipe: Recipe  # An outside checkpoint has an empty one.
    code: dict[str, str]  # Hashes of the user's code, by setting. That of the evaluated network is under "network".
    outcomes: dict[str, str]
    protocols: dict[str, Protocol]  # By attack.
    flags: list[Flag]
    results: list[Result]
    stored_code: dict[str, str]  # The hashes as its run stored them. `code` also tells apart how the code behaved.
    row: str = ""  # The name of the row in which an outside checkpoint counts as one seed.

    @property
    def seed(self) -> Any:
        return self.training.settings.get("seed") if self.training else None

    @property
    def identity(self) -> tuple[Any, ...]:
        return _model_of(self.results[0]), self.recipe, self.row

    @property
    def has_edited_network(self) -> bool:
        return _has_edited_network(self.results[0])

    @cached_property
    def smallest(self) -> list[float]:
        """List each example's least breaking radius in any evaluation. It is infinite where no break was found."""
        searches = [result.smallest for result in self.results if result.smallest]
        return [min(math.inf if size is None else size for size in sizes) for sizes in zip(*searches, strict=False)]

    @property
    def autoattack_standard(self) -> bool:
        protocol = self.protocols.get(AUTOATTACK, Protocol())
        return not (protocol.few_classes or protocol.version)


@dataclass(frozen=True)
class Criterion:
    """The figure by which rows are ranked and compared."""

    key: str  # Every checkpoint has outcomes under this key.
    attacks: list[str]  # The attacks whose breaks it counts, the weakest first.
    balanced: bool = False  # Whether accuracy is the mean over classes.

    @property
    def name(self) -> str:
        return f"{self.measure} (mean over classes)" if self.balanced else self.measure

    @property
    def measure(self) -> str:
        """Name the attacks, or whatever else tells a correct example from a lost one."""
        if self.key == PROVED:
            return "proved accuracy"
        if self.key in (BEST_KNOWN, COMBINED):
            return f"the best known over {joined([attack_of(key).name for key in self.attacks])}"
        return "clean accuracy" if self.key == CLEAN else attack_of(self.key).name

    @property
    def weak(self) -> bool:
        return self.attacks[-1:] == [PGD]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def is_attack(key: str) -> bool:
    """Return whether the outcomes under this key are one attack's robust accuracy. A targeted attack's are not."""
    return key not in (CLEAN, BEST_KNOWN, COMBINED, PROVED, "targeted") and not key.startswith(f"{AUTOATTACK}/")


def weakest_first(keys: Iterable[str]) -> list[str]:
    return sorted(filter(is_attack, set(keys)), key=lambda key: (attack_of(key).strength, key))


def threat_of(result: Result) -> ThreatInfo:
    """Return the set of inputs that the result allowed. PGD's step is no part of that, so it is left out."""
    return replace(result.threat, eps=float(result.threat.eps), step=0.0)


def threat_fields(threat: ThreatInfo) -> dict[str, Any]:
    """Describe a threat for JSON or CSV. Beside its norm and size, it has only the fields that apply."""
    further = {"shift": threat.shift, "range": threat.range, "mask": threat.mask, "fixed": threat.fixed}
    found = {"norm": threat.norm, "eps": threat.eps} | {
        key: value for key, value in further.items() if value is not None
    }
    return {key: list(value) if isinstance(value, tuple) else value for key, value in found.items()}


def settings_of(training: TrainingInfo) -> Settings:
    return recipe_settings(training.settings, training.data_sha256)


def recipe_settings(stored: Mapping[str, Any], data_sha256: str) -> Settings:
    """Keep those of a run's stored settings that decide what it learns, apart from the seed."""
    settings = {**stored, "data_sha256": data_sha256}
    left_out = set(_NOT_RECIPE)
    if settings.get("outer") in OUTER_OPTIMIZERS:
        left_out |= OUTER_PARAMETERS - parameters_of(settings).keys()  # Only the diagnostics read these.
    return {key: settings[key] for key in sorted(settings.keys() - left_out) if settings[key] is not None}


def recipe_from(settings: Settings, code: Mapping[str, str]) -> Recipe:
    """Combine what `recipe_settings` kept with the hashes of the user's code."""
    found = run_identity(settings, code, settings["data_sha256"])
    found["extra_data"] = bool(settings.get("extra_data"))
    files = {CODE + name for name in ("data", "extra_data", "labels")}  # `data_sha256` stands for them all.
    return frozenset((key, value) for key, value in found.items() if key not in files)


def merge(results: Sequence[Result]) -> list[Checkpoint]:
    """Find the models among results on one data set and threat. The order of the results does not affect theirs."""
    stored_code = {(result.name, result.model.sha256): _training_code(result) for result in results}
    results = with_lent_hashes(_versions_apart(with_variants_apart(results)))
    preferred = {
        key: _usual(_protocol(key, result) for result in results if key in result.outcomes)
        for key in {key for result in results for key in result.outcomes}
    }
    by_model = grouped(sorted(results, key=_precedence), _model_of)
    return [checkpoint for same in by_model.values() for checkpoint in _merge_one(same, preferred, stored_code)]


def _merge_one(
    results: list[Result], preferred: Mapping[str, Protocol], stored_code: Mapping[tuple[str, str], dict[str, str]]
) -> list[Checkpoint]:
    """Merge the results of one model. Two recipes can give the same weights, and each then gets a checkpoint."""
    outcomes, protocols = {}, {}
    for key in sorted({key for result in results for key in result.outcomes}):
        by_protocol = grouped((result for result in results if key in result.outcomes), partial(_protocol, key))
        protocols[key] = preferred[key] if preferred[key] in by_protocol else min(by_protocol, key=str)
        outcomes[key] = survivors([result.outcomes[key] for result in by_protocol[protocols[key]]])
    flags = sorted({flag for result in results for flag in result.flags}, key=lambda flag: (flag.code, flag.message))
    if proved := _proved(results):
        outcomes[PROVED] = proved
    in_a_row = [result for result in results if result.training] or [result for result in results if result.row]
    return [
        Checkpoint(
            first.name,
            first.model,
            first.training,
            recipe,
            _code_of(first),
            outcomes,
            protocols,
            flags,
            results,
            stored_code[first.name, first.model.sha256],
            row,
        )
        for (recipe, row), (first, *_) in grouped(in_a_row or results, _recipe_and_row).items()
    ]


def _proved(results: Sequence[Result]) -> str:
    """Unite the proofs of one model. A break of a proved example means that one of the two is wrong."""
    if not (proofs := [int(result.proved.outcomes, 2) for result in results if result.proved]):
        return ""
    proved = reduce(or_, proofs)
    if contradicted := proved & ~int(survivors([result.outcomes[BEST_KNOWN] for result in results]), 2):
        raise ResultError(
            f"The results of {results[0].name} contradict each other: an attack broke {contradicted.bit_count():,} of "
            "the examples that --prove had proved. Neither figure can be trusted. Please report this."
        )
    return f"{proved:0{results[0].examples}b}"


def _recipe_and_row(result: Result) -> tuple[Recipe, str]:
    return _recipe_of(result), "" if result.training else result.row or ""


def with_criterion(
    checkpoints: Sequence[Checkpoint], examples: int, eps: float
) -> tuple[Criterion | None, list[Checkpoint]]:
    """Choose the criterion, and add its outcomes to each model. There is none unless an attack covers all examples."""
    if not eps:
        return Criterion(CLEAN, []), list(checkpoints)
    attacks = [key for key in weakest_first(checkpoints[0].outcomes) if _all_met(key, checkpoints, examples)]
    if not attacks:
        return None, list(checkpoints)
    combined = [survivors([checkpoint.outcomes[key] for key in attacks]) for checkpoint in checkpoints]
    # A column that already holds these very outcomes lends its name.
    equal = [key for key in (attacks[-1], BEST_KNOWN) if combined == [model.outcomes[key] for model in checkpoints]]
    criterion = Criterion(equal[0] if equal else COMBINED, attacks)
    checkpoints = [
        replace(checkpoint, outcomes=checkpoint.outcomes | {criterion.key: outcomes})
        for checkpoint, outcomes in zip(checkpoints, combined, strict=True)
    ]
    return criterion, _flag_other_steps(checkpoints) if criterion.weak else checkpoints


def _all_met(attack: str, checkpoints: Sequence[Checkpoint], examples: int) -> bool:
    """A user's attack counts as one attack only where its code and step were the same for every model."""
    if any(len(checkpoint.outcomes.get(attack, "")) != examples for checkpoint in checkpoints):
        return False
    return attack in ATTACKS or len({checkpoint.protocols[attack] for checkpoint in checkpoints}) == 1


def _model_of(result: Result) -> tuple[Any, ...]:
    """Results are of one model only if all of this is the same."""
    model = result.model
    network = result.code.get("network") or model.arch
    return model.sha256, model.normalization, model.layout or "", network, _has_edited_network(result)


def _has_edited_network(result: Result) -> bool:
    return any(flag.code == "other_network" for flag in result.flags)


def _training_code(result: Result) -> dict[str, str]:
    return (result.training and result.training.code) or {}


def _code_of(result: Result) -> dict[str, str]:
    code = _training_code(result) | {"network": result.code.get("network")}
    return {key: sha256 for key, sha256 in code.items() if sha256}


def _recipe_of(result: Result) -> Recipe:
    """Weights in another network than the one that was trained are no seed of that training's row."""
    if not result.training:
        return frozenset()
    recipe = recipe_from(settings_of(result.training), _code_of(result))
    return recipe | {("network", "edited")} if _has_edited_network(result) else recipe


def _protocol(attack: str, result: Result) -> Protocol:
    if not is_attack(attack):
        return Protocol()
    if attack == AUTOATTACK:
        used = {name for stage, names in result.levers.items() if stage.partition("/")[0] == attack for name in names}
        return Protocol(
            few_classes=not result.autoattack_standard,
            version="" if result.autoattack_version == "standard" else result.autoattack_version,
            half_precision=not used.isdisjoint(HALF_PRECISIONS),
        )
    threat = result.threat.as_threat()
    has_usual_step = math.isclose(threat.step, threat.usual_step(threat.eps, threat.limits), rel_tol=1e-3)
    reads_step = attack == PGD or attack not in ATTACKS
    step = radius(threat.step) if reads_step and not has_usual_step else ""
    return Protocol(step, code=result.code.get(attack, "")[:SHORT_HASH])


def _usual(protocols: Iterable[Protocol]) -> Protocol:
    """Return the default protocol if any result has it, and else the commonest."""
    uses = Counter(protocols)
    return min(uses, key=lambda protocol: (bool(protocol), -uses[protocol], str(protocol)))


def _flag_other_steps(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """With nothing stronger to go by, a model that met a weaker PGD would top the board."""
    shared = _usual(checkpoint.protocols[PGD] for checkpoint in checkpoints)

    def checked(checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.protocols[PGD] == shared:
            return checkpoint
        its_way, others_way = (way or "the usual step" for way in (checkpoint.protocols[PGD], shared))
        message = (
            f"Its {attack_of(PGD).name} ran with {its_way}, and the others' with {others_way}. "
            "Evaluate all with the same --step, or with --suite fast."
        )
        return replace(checkpoint, flags=[*checkpoint.flags, Flag("other_protocol", message, attack=PGD)])

    return [checked(checkpoint) for checkpoint in checkpoints]


def _versions_apart(results: Sequence[Result]) -> list[Result]:
    """Where a model met a user's attack before and after an edit, each version counts as a separate attack."""
    versions: dict[tuple[str, str], set[str]] = {}
    for result in results:
        for attack in result.outcomes.keys() & result.code.keys():
            versions.setdefault((result.model.sha256, attack), set()).add(result.code[attack])
    edited = {attack for (_, attack), hashes in versions.items() if len(hashes) > 1}

    def renamed(result: Result) -> Result:
        keys = {key: f"{key} (code {result.code[key][:SHORT_HASH]})" for key in edited & result.code.keys()}
        return replace(result, outcomes={keys.get(key, key): outcomes for key, outcomes in result.outcomes.items()})

    return list(map(renamed, results) if edited else results)


def _precedence(result: Result) -> tuple[Any, ...]:
    """A run folder's result, which has the history and Overfit, comes before that of a bare checkpoint."""
    run = result.training
    completeness = (run.last_pgd20 is None, not run.history, not run.search, run.epoch, run.command) if run else ()
    model = (result.name, result.model.sha256, repr(result.model))
    return run is None, completeness, model, repr(run and (run.seconds, run.last_pgd20)), result.command
