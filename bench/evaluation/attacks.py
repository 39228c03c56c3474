"""The attacks of an evaluation. Each proposes points for a batch, and the verifier says which are breaks."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from bench.attacks import autoattack, checks, expectation, pgd
from bench.attacks.attack_model import AttackModel, on_logits
from bench.attacks.culprits import random_step
from bench.attacks.expectation import expectation_attack, targeted_expectation_attack
from bench.attacks.fast import deep_attack, fast_attack, targeted_attack
from bench.attacks.modes import full_precision
from bench.attacks.pairs import MOST_RIVALS
from bench.attacks.smallest import can_search, smallest_breaks
from bench.attacks.surrogates import Surrogate
from bench.errors import AttackError, out_of_memory
from bench.evaluation.outcomes import Outcome
from bench.evaluation.target import Target
from bench.hardware.tuning import evaluation_dtype, pgd_dtype
from bench.records.behaviour import Sample
from bench.records.identity import short_hash
from bench.suites import AUTOATTACK_BATCH, attack_of
from bench.threats import Threat
from bench.threats.tensors import per_example
from bench.wording import cause

# The fast attack keeps a point for each (example, rival) pair of a batch.
_VALUES_IN_THE_LEDGER = {"cpu": 2**25, "cuda": 2**28}
# These are batch sizes, in multiples of the rows that one pass takes.
_PGD_BATCH, _FAST_BATCH, _DEEP_BATCH, _AUTOATTACK_BATCH = 8, 32, 2, 8
# On a random model, the deep search is the fast one with up to this many times the draws.
_MOST_EFFORT = 4
_DRAWS_TO_VERIFY = 96  # Estimates for a random model allow for the draws that judge a point.
# AutoAttack holds the activations of its whole batch, and a CPU gives no warning before its memory runs out.
_AUTOATTACK_VALUES_ON_A_CPU = 2**20


@dataclass(frozen=True)
class Batch:
    """The examples that one call of an attack is given."""

    x: Tensor
    y: Tensor
    indices: Tensor
    seed: int

    def generator(self) -> torch.Generator:
        return torch.Generator(self.x.device).manual_seed(self.seed)


@dataclass(frozen=True)
class Attempt:
    points: Tensor
    details: dict[str, Any] = field(default_factory=dict)  # This JSON is saved with the batch, for `findings`.


@dataclass(frozen=True)
class Findings:
    """What an attack has to say once all its batches are done."""

    flags: checks.Flags = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    complete: bool = True  # An attack that is not complete gets no figure.
    only_gradients: bool = False  # It looked for a need of surrogates or a wider search, and found none.


class Attack:
    """The half of an attack that needs torch. `bench.suites` has its name, column and cost under the same key."""

    key: str
    follows = "clean"  # It is given the survivors of this attack.
    code: str | None = None  # The hash of the user's files, if it is theirs.
    sample: Sample | None = None  # What the user's function returns for fixed inputs.
    libraries: ClassVar[tuple[str, ...]] = ()
    trusted = True  # It stays within the threat, so refused points are not worth counting.

    def check(self, target: Target) -> None:
        """Refuse what it cannot do, before anything runs."""

    def prepare(self, target: Target) -> None:
        """Check the target, and tell it how much work to expect."""
        self.check(target)
        target.expect(self.dtype(target), self.passes() * self.examples(target))

    def examples(self, target: Target) -> int:
        """Return how many examples it covers, counted from the first."""
        return len(target.subject.examples)

    def attacked(self, target: Target, before: Outcome) -> Tensor:
        """Return the indices of the examples to run it on, given the outcome that it follows."""
        return before.standing.nonzero()[:, 0]

    def stages(self, target: Target) -> list["Attack"]:
        """Return its stages in order. Each is given the survivors of the one before."""
        return [self]

    def dtype(self, target: Target) -> torch.dtype | None:
        """Return the precision of the copy that it searches, or None for the model itself."""
        return None

    def attack_model(self, target: Target) -> AttackModel:
        return target.attack_model(self.dtype(target))

    def passes(self) -> int:
        """Return the passes that it typically spends on an example that survives it."""
        return attack_of(self.key).passes

    def passes_on(self, target: Target) -> int:
        """Return `passes` as far as this model and threat change it. It serves estimates, and changes no figure."""
        return self.passes()

    def saved_as(self, target: Target) -> str:
        """Name its saved batches. They are reused only under this name, so it holds whatever changes their points."""
        return self.key + (self.code or "")

    def batch(self, target: Target) -> int:
        """Return how many examples it finishes between two saves."""
        return target.rows

    def run(self, target: Target, batch: Batch) -> Attempt:
        raise NotImplementedError

    def findings(self, details: list[dict[str, Any]], outcomes: list[Outcome]) -> Findings:
        """Sum up from every batch's details, and from the outcomes before its first stage and after each stage."""
        return Findings()


class Pgd(Attack):
    def __init__(self, threat: Threat) -> None:
        self.threat, self.key = threat, f"pgd{threat.steps}"

    def dtype(self, target: Target) -> torch.dtype:
        return pgd_dtype(target.device)

    def passes(self) -> int:
        return 2 * (self.threat.steps + 1)

    def passes_on(self, target: Target) -> int:
        return expectation.PGD_DRAWS * self.passes() + _DRAWS_TO_VERIFY if target.random else self.threat.passes + 2

    def batch(self, target: Target) -> int:
        return target.batch_size or _PGD_BATCH * target.rows

    def run(self, target: Target, batch: Batch) -> Attempt:
        attack_model, threat, x, y = self.attack_model(target), self.threat, batch.x, batch.y
        if target.random:
            return Attempt(expectation.averaged_pgd(attack_model, threat, x, y, batch.generator()))
        return Attempt(pgd.until_broken(attack_model, target.verifier, threat, x, y, batch.generator()))

    def findings(self, details: list[dict[str, Any]], outcomes: list[Outcome]) -> Findings:
        if not (search := self.threat.in_place_of_pgd):
            return Findings()
        return Findings(notes=[f"Under this threat it is {search.format(steps=self.threat.steps)}."])


class Fast(Attack):
    key = "fast"

    def dtype(self, target: Target) -> torch.dtype:
        return evaluation_dtype(target.device)

    def passes_on(self, target: Target) -> int:
        return expectation.PASSES + _DRAWS_TO_VERIFY if target.random else self.passes()

    def batch(self, target: Target) -> int:
        room = _VALUES_IN_THE_LEDGER["cuda" if target.device.type == "cuda" else "cpu"]
        return max(1, min(room // (MOST_RIVALS * math.prod(target.subject.examples.shape)), _FAST_BATCH * target.rows))

    def run(self, target: Target, batch: Batch) -> Attempt:
        if target.random:
            return _by_expectation(target, batch, 1)
        points, left, generator = batch.x.clone(), torch.arange(len(batch.x), device=target.device), batch.generator()
        needed, widened, passes = [], False, 0
        speed_ups = []
        for surrogate in target.surrogates:
            if not len(left):
                break
            attack_model, is_first = target.through(surrogate, self.dtype(target)), surrogate == target.surrogates[0]
            x, y = batch.x[left], batch.y[left]
            coarse = target.attack_model(pgd_dtype(target.device)) if surrogate == Surrogate() else None
            found = fast_attack(attack_model, target.verifier, target.threat, x, y, generator, is_first, coarse)
            points[left] = found.points
            left = left[~found.broken]
            widened |= found.widened
            passes += found.passes
            speed_ups += [*attack_model.speed_ups, *(coarse.speed_ups if coarse else [])]
            if surrogate != Surrogate() and (is_first or found.broken.any()):
                needed.append(str(surrogate))
        if widened:
            needed.append("restarts and a wider search")
        return Attempt(points, {"needed": needed, "passes": passes, "speed_ups": speed_ups})

    def findings(self, details: list[dict[str, Any]], outcomes: list[Outcome]) -> Findings:
        needed = dict.fromkeys(means for batch in details for means in batch["needed"])
        return Findings(notes=[f"It needed {means}." for means in needed], only_gradients=not needed)


class Deep(Fast):
    key, follows = "deep", "fast"

    def __init__(self, budget: int) -> None:
        self._budget = budget

    def saved_as(self, target: Target) -> str:
        return f"{self.key} {self._budget}"

    def passes_on(self, target: Target) -> int:
        return min(self._budget, _MOST_EFFORT * expectation.PASSES if target.random else self.passes())

    def batch(self, target: Target) -> int:
        return min(super().batch(target), _DEEP_BATCH * target.rows)

    def run(self, target: Target, batch: Batch) -> Attempt:
        budget = self._budget
        if target.random:
            effort = min(budget // expectation.PASSES, _MOST_EFFORT)
            return _by_expectation(target, batch, effort) if effort else Attempt(batch.x, {"passes": 0})
        attack_model = target.through(target.surrogates[0], self.dtype(target))
        found = deep_attack(attack_model, target.verifier, target.threat, batch.x, batch.y, batch.generator(), budget)
        return Attempt(found.points, {"passes": found.passes})

    def findings(self, details: list[dict[str, Any]], outcomes: list[Outcome]) -> Findings:
        if not details:
            return Findings()
        each = sum(batch["passes"] for batch in details) // int(outcomes[0].standing.sum())
        return Findings(notes=[f"It spent {each:,} passes on the average survivor of the fast attack."])


def _by_expectation(target: Target, batch: Batch, effort: int) -> Attempt:
    """Attack a random model through gradients that are averaged over its draws."""
    surrogate = target.surrogates[0]
    attack_model = on_logits(target.through(surrogate, None), batch.x)
    points, passes = expectation_attack(attack_model, target.threat, batch.x, batch.y, effort)
    step = random_step(target.subject.model, target.subject.first(2))
    needed = [f"EOT (gradients averaged over the random draws of {step or 'the model'})"]
    if surrogate != Surrogate():
        needed.append(str(surrogate))
    return Attempt(points, {"needed": needed, "passes": passes})


class Targeted(Fast):
    """Drives each example to its class in `goals`. Each batch's details count how many it `reached`."""

    key = "targeted"

    def __init__(self, goals: Tensor) -> None:
        self._goals = goals

    def check(self, target: Target) -> None:
        if (highest := int(self._goals.max())) >= (outputs := target.subject.outputs):
            raise AttackError(f"--target names class {highest}, but the model has only the classes 0 to {outputs - 1}.")
        if (self._goals == target.subject.examples.labels.cpu()).all():
            raise AttackError("Every example belongs to its --target class already, so there is nothing to attack.")

    def attacked(self, target: Target, before: Outcome) -> Tensor:
        """It attacks misclassified examples too, but none whose label is its goal."""
        return (self._goals != target.subject.examples.labels.cpu()).nonzero()[:, 0]

    def passes(self) -> int:
        return attack_of(Fast.key).passes

    def saved_as(self, target: Target) -> str:
        return f"{self.key} {short_hash(self._goals.tolist())}"

    def run(self, target: Target, batch: Batch) -> Attempt:
        threat, verifier = replace(target.threat, targeted=True), target.verifier
        x, goals = batch.x, self._goals[batch.indices].to(target.device)
        if target.random:
            attack_model = on_logits(target.through(target.surrogates[0], None), x)
            points = targeted_expectation_attack(attack_model, threat, x, goals)
            return Attempt(points, {"examples": len(x), "reached": float(verifier.chances(points, goals)[:, 1].sum())})
        points, generator = x.clone(), batch.generator()
        left = (~threat.succeeds(verifier.logits(x), goals)).nonzero()[:, 0]
        for surrogate in target.surrogates:
            if len(left) and threat.eps:
                attack_model = target.through(surrogate, self.dtype(target))
                found = targeted_attack(attack_model, verifier, threat, x[left], goals[left], generator)
                points[left], left = found.points, left[~found.broken]
        return Attempt(points, {"examples": len(x), "reached": len(x) - len(left)})


class Smallest(Fast):
    """Searches without a bound for each example's nearest break. Each batch's details hold their `radii`."""

    key = "smallest"

    def check(self, target: Target) -> None:
        if target.random:
            raise AttackError("A random model has no smallest breaking radius. Use --curve for its expected accuracy.")
        if not can_search(target.threat):
            raise AttackError(f"The {target.threat.symbol} threat has no search for a smallest radius. Use --curve.")

    def passes(self) -> int:
        return attack_of(Fast.key).passes

    def run(self, target: Target, batch: Batch) -> Attempt:
        threat, verifier, x, y = target.threat, target.verifier, batch.x, batch.y
        points, radii = x, x.new_full(y.shape, torch.inf)
        for surrogate in target.surrogates:
            found = smallest_breaks(target.through(surrogate, self.dtype(target)), verifier, threat, x, y)
            distances = threat.distance(found, x)
            nearer = (verifier.logits(found).argmax(1) != y) & (distances < radii)
            points, radii = found.where(per_example(nearer, x), points), distances.where(nearer, radii)
        stored = [radius if radius < math.inf else None for radius in radii.tolist()]
        return Attempt(points, {"examples": batch.indices.tolist(), "radii": stored})


class AutoAttack(Attack):
    key = "autoattack"

    def __init__(self, seed: int = 0, examples: int | None = None, tuned: bool = False) -> None:
        self._seed, self._examples, self._tuned = seed, examples, tuned

    def examples(self, target: Target) -> int:
        return min(super().examples(target), self._examples or super().examples(target))

    def stages(self, target: Target) -> list[Attack]:
        stages = autoattack.stages(target.subject.outputs, target.random)
        return [_AutoAttackStage(stage, self._seed, self._tuned) for stage in stages]

    def dtype(self, target: Target) -> torch.dtype | None:
        return evaluation_dtype(target.device) if self._tuned else None

    def batch(self, target: Target) -> int:
        usual = AUTOATTACK_BATCH["cuda" if target.device.type == "cuda" else "cpu"]
        if target.device.type == "cpu":
            usual = min(usual, max(1, _AUTOATTACK_VALUES_ON_A_CPU // math.prod(target.subject.examples.shape)))
        return target.batch_size or min(usual, _AUTOATTACK_BATCH * target.rows)

    def findings(self, details: list[dict[str, Any]], outcomes: list[Outcome]) -> Findings:
        flags: checks.Flags = {}
        if any(batch["stage"] == "square" for batch in details):
            flags |= checks.check_square(outcomes[-2].count - outcomes[-1].count, len(outcomes[-1]))
        if warnings := sorted({warning for batch in details for warning in batch["warnings"]}):
            flags["autoattack_warning"] = f"AutoAttack itself warns: {'; '.join(warnings)}."
        failures = {batch["stage"]: batch["failure"] for batch in details if "failure" in batch}
        notes = [f"It has no figure, since {stage} cannot run on this model: {why}." for stage, why in failures.items()]
        return Findings(flags, notes, complete=not failures)


class _AutoAttackStage(AutoAttack):
    def __init__(self, stage: str, seed: int, tuned: bool) -> None:
        super().__init__(seed, tuned=tuned)
        self._stage, self.key = stage, f"autoattack/{stage}"

    def saved_as(self, target: Target) -> str:
        return f"{self.key} tuned" if self._tuned else self.key

    def run(self, target: Target, batch: Batch) -> Attempt:
        x, y, details = batch.x, batch.y, {"stage": self._stage, "warnings": []}
        attack_model, unmodified = self.attack_model(target), target.attack_model(None)
        try:
            points, details["warnings"] = self._search(target, attack_model, x, y)
            if attack_model is not unmodified:
                # It lets go of an example once the copy misclassifies it. Where the verifier disagrees, it is not done.
                claimed = (points != x).flatten(1).any(1) | (autoattack.as_network(attack_model)(x).argmax(1) != y)
                disputed = claimed & ~target.verifier.breaks(target.threat, points, x, y)
                if disputed.any():
                    points[disputed], _ = self._search(target, unmodified, x[disputed], y[disputed])
        except (RuntimeError, ValueError, LookupError, ArithmeticError, TypeError, AssertionError) as error:
            if out_of_memory(error) or isinstance(error, AttackError):
                raise
            return Attempt(x, details | {"failure": cause(error)})
        return Attempt(points, details)

    def _search(self, target: Target, attack_model: AttackModel, x: Tensor, y: Tensor) -> tuple[Tensor, list[str]]:
        network, classes, seed = autoattack.as_network(attack_model), target.subject.outputs, self._seed
        with full_precision(x.device):
            return autoattack.run_stage(network, target.threat, self._stage, x, y, classes, seed, target.random)
