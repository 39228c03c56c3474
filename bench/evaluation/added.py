"""The attacks that --attack adds. Nothing that they return is taken on trust."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.attacks import output_gradients, pgd
from bench.attacks.attack_model import AttackModel
from bench.attacks.modes import seeded
from bench.attacks.torchattacks import AsModule, NamedAttack
from bench.attacks.verifier import Verifier
from bench.behaviour.plugins import sample_attack
from bench.errors import AttackError, UsageError, out_of_memory
from bench.evaluation.attacks import Attack, Attempt, Batch, Findings, Pgd
from bench.evaluation.outcomes import Outcome
from bench.evaluation.target import Target
from bench.plugins.calling import ATTACK, Bound, Context
from bench.plugins.hashing import keeping_identity, plugin_digest
from bench.plugins.naming import Plugin
from bench.plugins.user_code import bytes_digest
from bench.records.identity import short_hash
from bench.records.run import Run
from bench.settings import TRANSFER
from bench.suites import attack_of
from bench.wording import cause

_EXAMPLES_IN_A_FINGERPRINT = 8


class FromTorchattacks(Attack):
    libraries, trusted = ("torchattacks",), False

    def __init__(self, named: NamedAttack) -> None:
        self._named, self.key = named, named.name

    def run(self, target: Target, batch: Batch) -> Attempt:
        network, classes = self.attack_model(target).network, target.subject.outputs
        return Attempt(self._named.run(network, target.threat, batch.x, batch.y, classes, batch.seed % 2**31))


class OwnAttack(Attack):
    """A user's function. It is handed copies, so that what it changes in place changes nothing that is verified."""

    trusted = False

    def __init__(self, plugin: Plugin) -> None:
        self._bound, self.key, self.code = Bound(plugin, ATTACK).checked(), plugin.label, plugin_digest(plugin)

    def prepare(self, target: Target) -> None:
        """Sample what the function returns, since it may read a file or a variable that no hash of its code sees."""
        subject, threat = target.subject, replace(target.threat)
        real_model = (subject.about_model.sha256, lambda device: _copy_of_model(target).to(device))
        self.sample = sample_attack(
            self._bound.plugin, subject.examples.shape, subject.outputs, threat.unmasked(), target.device, real_model
        )

    def saved_as(self, target: Target) -> str:
        return super().saved_as(target) + (self.sample.rough_hash() if self.sample else "")

    def run(self, target: Target, batch: Batch) -> Attempt:
        subject, threat = target.subject, replace(target.threat)

        def context() -> Context:
            indices = batch.indices.to(target.device, copy=True)
            return Context(threat, indices, len(subject.examples), subject.outputs, batch.generator())

        before = _fingerprint(target, batch.x)
        with keeping_identity([self._bound.plugin]), seeded(batch.seed), torch.enable_grad():
            found = self._bound(_copy_of_model(target), batch.x.clone(), batch.y.clone(), threat, context=context)
        points = self._bound.points(found, batch.x).clone()
        # A function passed from Python can reach the original by another name.
        if not target.random and (_fingerprint(target, batch.x) - before).abs().max() > 1e-5 * before.abs().max():
            raise AttackError(f"{self._bound.where} changed the model under evaluation. Work on its `model` argument.")
        return Attempt(points)


def _fingerprint(target: Target, x: Tensor) -> Tensor:
    return target.verifier.logits(x[:_EXAMPLES_IN_A_FINGERPRINT])


def _copy_of_model(target: Target) -> nn.Module:
    try:
        return copy.deepcopy(target.subject.model)
    except (RuntimeError, TypeError) as error:  # It may hold a lock, or a tensor from the middle of a graph.
        if out_of_memory(error):
            raise
        return AsModule(target.attack_model(None).network, target.device).eval()


class Transfer(Attack):
    """Runs PGD-20 on another model, the source, with no look at the one that is evaluated."""

    def __init__(self, spec: str, open_model: Callable[[Path, Target], nn.Module]) -> None:
        self._open_model = open_model
        self._spec, path = spec, Path(spec.removeprefix(TRANSFER)).expanduser()
        self._file = Run(path).checkpoint("best") if path.is_dir() else path
        if not self._file.is_file():
            raise AttackError(f"--attack {spec} needs a run folder or a checkpoint, and there is no {self._file}.")
        name = path.resolve().name
        if path.is_file() and Run(path.parent).config_path.exists():
            name = f"{path.resolve().parent.name}/{name}"
        self.key = TRANSFER + name
        self.code = bytes_digest(self._file)

    def prepare(self, target: Target) -> None:
        """Open the source, and refuse one that does not fit the data."""
        x = target.subject.first(2)
        try:
            model = self._open_model(self._file, target).requires_grad_(False)
            with seeded(0):
                logits = Verifier(model, 1).logits(x)
        except (UsageError, RuntimeError) as error:
            if out_of_memory(error):
                raise
            why = str(error) if isinstance(error, UsageError) else f"It does not take these inputs ({cause(error)})."
            raise AttackError(f"--attack {self._spec} cannot be used. {why}") from error
        outputs, classes = logits.shape[1], int(target.subject.examples.labels.max()) + 1
        if outputs < classes:
            raise AttackError(f"--attack {self._spec} has {outputs} outputs, but the labels need {classes}.")
        self._source = target.like(replace(target.subject, model=model, outputs=outputs))
        self._dtype = Pgd(target.threat).dtype(target)
        self._source.expect(self._dtype, self.passes() * self.examples(target))
        # The same file computes something else under other code or another normalisation.
        self._fingerprint = short_hash([f"{logit:.3g}" for logit in logits.flatten().tolist()])

    def attack_model(self, target: Target) -> AttackModel:
        attack_model = self._source.attack_model(self._dtype)
        while attack_model.rows > target.verifier.rows:  # Memory has run out.
            self._source.shrink()
        return attack_model

    def passes(self) -> int:
        return attack_of("pgd20").passes

    def saved_as(self, target: Target) -> str:
        return super().saved_as(target) + self._fingerprint

    def batch(self, target: Target) -> int:
        return Pgd(target.threat).batch(target)

    def run(self, target: Target, batch: Batch) -> Attempt:
        # It runs to the last step, since a point that only just fools one model seldom fools another.
        threat, x, y = target.threat, batch.x, batch.y
        start = threat.start(x, batch.generator())
        points = pgd.last_iterate(self.attack_model(target), threat, x, start, output_gradients.cross_entropy, y)
        clean, attacked = self._correct_on_source(x, y), self._correct_on_source(points, y)
        return Attempt(points, {"examples": len(x), "clean": clean, "attacked": attacked})

    def _correct_on_source(self, x: Tensor, y: Tensor) -> int:
        return int((self._source.verifier.logits(x).argmax(1) == y).sum())

    def findings(self, details: list[dict[str, int]], outcomes: list[Outcome]) -> Findings:
        """A source that is wrong anyway, or is not fooled itself, makes the figure meaningless."""
        examples, clean, attacked = (sum(batch[key] for batch in details) for key in ("examples", "clean", "attacked"))
        note = f"Of the {examples:,} examples attacked, the source had {clean:,} right before and {attacked:,} after."
        return Findings(notes=[note] if examples else [])
