"""Races of the step of a full-length PreActResNet-18 run, and of evaluation's attacks as tuned for 10,000 images."""

import copy
import gc
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import accumulate, count

import torch
from torch import Tensor, nn

from bench.attacks.modes import autotuned_convolutions, full_precision
from bench.data.split import ArraySplit
from bench.evaluation.attacks import Attack, AutoAttack, Batch, Fast, Pgd
from bench.evaluation.subject import Subject, describe_model
from bench.evaluation.target import Target
from bench.hardware.tuning import pass_flops, training_dtype
from bench.models.normalization import NONE, Normalized
from bench.models.registry import build_network
from bench.records.result import DataInfo
from bench.speed import peers
from bench.speed.specimens import SHAPE, robust_specimen
from bench.speed.timing import Contender, Race, interleaved, seconds
from bench.threats import Threat, make_threat
from bench.training.settings import train_settings
from bench.training.step import Stepper

_UPDATES_PER_EPOCH = 383
# A CPU needs a minute for one step of 128 and its peer; a GPU needs many steps for a time worth reading.
_BATCH = {"cpu": 32, "cuda": 128}
_STEPS_IN_A_ROUND = {"cpu": 1, "cuda": 10}
_SECONDS = {"cpu": 65, "cuda": 6}
_PASSES_IN_A_STEP = 23
_THREAT = make_threat("l2")
_TEST_SET = 10_000
_PGD_EXAMPLES = {"cpu": 32, "cuda": 2048}
_PEER_BATCH = 256
_AUTOATTACK_EXAMPLES = {"cpu": 100, "cuda": 300}
_ATTACK_SECONDS = {"pgd20": {"cpu": 60, "cuda": 8}, "autoattack": {"cpu": 200, "cuda": 60}}


class StepBench:
    def __init__(self, device: torch.device) -> None:
        self.device, self._kind = device, "cuda" if device.type == "cuda" else "cpu"
        self.batch = _BATCH[self._kind]
        self._x = torch.rand(self.batch, *SHAPE, device=device)
        self._y = torch.randint(10, (self.batch,), device=device)
        self.figures: dict[str, float] = {}

    def vanilla(self, keys: Collection[str]) -> list[Race]:
        outers = ["msgd", *(["engm", "engm-fast"] if "engm_cost" in keys else [])]
        contenders = {outer: self._ours(outer=outer) for outer in outers}
        if "quick_step" in keys:
            contenders["quick"] = self._ours(inner="quick")
        if "at_step" in keys:
            contenders["peer"] = self._peer(peers.at_step, "l2")
        times = interleaved(contenders, self.device, _SECONDS[self._kind] * len(contenders) / 3)
        step = times["msgd"].median / _STEPS_IN_A_ROUND[self._kind]
        flops = _PASSES_IN_A_STEP * self.batch * pass_flops(self._model().eval(), self._x)
        rate = _matmul_rate(self.device)
        self.figures |= {"step_seconds": step, "matmul_gflops": rate / 1e9, "matmul_share": flops / step / rate}

        comparisons = []
        if "at_step" in keys:
            comparisons.append(Race("at_step", self._about("torchattacks PGD-10"), times["peer"], times["msgd"]))
        if "quick_step" in keys:
            comparisons.append(Race("quick_step", self._about("our PGD-10"), times["msgd"], times["quick"]))
        if "engm_cost" in keys:
            del contenders
            self.figures["engm_memory"] = self._peak_bytes("engm") / self._peak_bytes("msgd")
            comparisons += [
                Race("engm_cost", self._about("our MSGD"), times["engm"], times["msgd"], is_cost=True),
                Race("engm_fast_cost", "our MSGD, between refits", times["engm-fast"], times["msgd"], is_cost=True),
            ]
        return comparisons

    def trades(self) -> list[Race]:
        contenders = {"ours": self._ours(method="trades", norm="linf"), "peer": self._peer(peers.trades_step, "linf")}
        times = interleaved(contenders, self.device, _SECONDS[self._kind] * 2 / 3)
        return [Race("trades_step", self._about("torchattacks TPGD"), times["peer"], times["ours"])]

    def _about(self, peer: str) -> str:
        return f"{peer}; {_STEPS_IN_A_ROUND[self._kind]} × {self.batch} examples"

    def _model(self) -> nn.Module:
        torch.manual_seed(0)
        return Normalized(build_network("preact-resnet18", SHAPE, 10), NONE).to(self.device).train()

    def _step(self, **given: object) -> Callable[[], object]:
        settings = train_settings({"data": "cifar10", "batch_size": self.batch, "lr": 0.01} | given)
        stepper = Stepper(settings, self._model(), self._x[:8], 10, _UPDATES_PER_EPOCH)
        generator, updates = torch.Generator(self.device).manual_seed(0), count()
        # Only the first update refits engm-fast's line, which would otherwise fall into some rounds and not others.
        return lambda: stepper(self._x, self._y, min(next(updates), 1), generator)

    def _ours(self, **given: object) -> Contender:
        steps: list[Callable[[], object]] = []

        def work() -> None:
            with autotuned_convolutions(True):
                for _ in range(_STEPS_IN_A_ROUND[self._kind]):
                    steps[0]()

        def warm_up() -> None:
            with autotuned_convolutions(True):
                steps.append(self._step(**given))
            work()

        return Contender(work, warm_up)

    def _peer(self, make: Callable[[nn.Module, Threat], Callable[[Tensor, Tensor], None]], norm: str) -> Contender:
        settings, model = train_settings({"norm": norm}), self._model()

        def run(attack_steps: int) -> Callable[[], None]:
            step = make(model, make_threat(norm, settings.eps, settings.step, attack_steps))

            def work() -> None:
                with autotuned_convolutions(True):  # as most training scripts set it
                    for _ in range(_STEPS_IN_A_ROUND[self._kind]):
                        step(self._x, self._y)

            return work

        return Contender(run(settings.steps), run(1))

    def _peak_bytes(self, outer: str) -> int:
        """The most held at once in tensors, from building the model to the end of a step with a short attack."""
        gc.collect()
        if self._kind == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self._step(outer=outer, steps=1, epochs=1)()
            return torch.cuda.max_memory_allocated() - before
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self._step(outer=outer, steps=1, epochs=1)()
            gc.collect()
        assert profile.kineto_results is not None
        events = sorted(
            (e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
        )
        return int(max(accumulate(event.nbytes() for event in events)))


def _matmul_rate(device: torch.device) -> float:
    """Operations a second, at best, in the precision that the search uses."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=training_dtype(device))
    return 2 * side**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(6))


class AttackBench:
    def __init__(self, device: torch.device) -> None:
        self.device, self._kind = device, "cuda" if device.type == "cuda" else "cpu"
        self.survivors: dict[str, dict[str, int]] = {}

    def pgd20(self) -> list[Race]:
        torch.manual_seed(0)
        model = build_network("preact-resnet18", SHAPE, 10).to(self.device).eval()
        # Ours stops on an example that has fallen and the peer does not, so let none fall.
        [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1].bias.data[0] += 10
        x = torch.rand(_PGD_EXAMPLES[self._kind], *SHAPE, device=self.device)
        y = torch.zeros(len(x), dtype=torch.int64, device=self.device)
        target = _target(model, x, Pgd(_THREAT))

        def ours(threat: Threat) -> Callable[[], object]:
            return lambda: _survivors(target, [Pgd(threat)], x, y)

        def peer(threat: Threat) -> Callable[[], object]:
            attack, batches = (
                peers.pgd(model, threat),
                list(zip(x.split(_PEER_BATCH), y.split(_PEER_BATCH), strict=True)),
            )
            return lambda: [model(attack(*batch)).argmax(1) for batch in batches]

        brief = _THREAT if self._kind == "cuda" else replace(_THREAT, steps=1)
        contenders = {"ours": Contender(ours(_THREAT), ours(brief)), "peer": Contender(peer(_THREAT), peer(brief))}
        times = interleaved(contenders, self.device, _ATTACK_SECONDS["pgd20"][self._kind])
        return [
            Race("pgd20", f"torchattacks PGD-20; {len(x):,} examples that all survive", times["peer"], times["ours"])
        ]

    def against_autoattack(self, keys: Collection[str]) -> list[Race]:
        arch_of = {"autoattack": "preact-resnet18" if self._kind == "cuda" else "small-cnn", "fast": "small-cnn"}
        by_arch = {arch: [key for key in keys if arch_of.get(key) == arch] for arch in arch_of.values()}
        return [comparison for arch, theirs in by_arch.items() if theirs for comparison in self._race(arch, theirs)]

    def _race(self, arch: str, keys: list[str]) -> list[Race]:
        model, x, y = robust_specimen(arch, _AUTOATTACK_EXAMPLES[self._kind], self.device)
        with torch.no_grad():
            correct = model(x).argmax(1) == y
        x, y = x[correct], y[correct]
        kept: dict[str, Tensor] = {}

        def ours(key: str) -> Contender:
            attack = Fast() if key == Fast.key else AutoAttack()
            target = _target(model, x, attack)
            stages = attack.stages(target)
            return Contender(
                lambda: kept.update({key: _survivors(target, stages, x, y)}),
                lambda: _survivors(target, stages[:1], x, y),
            )

        contenders = {key: ours(key) for key in keys}
        contenders["peer"] = Contender(
            lambda: kept.update(peer=peers.autoattack(model, _THREAT, x, y)),
            lambda: peers.pgd(model, replace(_THREAT, steps=1))(x, y),
        )
        with full_precision(self.device):  # as our AutoAttack is, where the peer would take a GPU's TF32
            times = interleaved(contenders, self.device, _ATTACK_SECONDS["autoattack"][self._kind])
        for key in keys:
            self.survivors[key] = {
                "attacked": len(y),
                "ours": int(kept[key].sum()),
                "peer": int(kept["peer"].sum()),
                "different": int((kept[key] != kept["peer"]).sum()),
            }
        return [Race(key, f"pyautoattack; {arch}, {len(y):,} examples", times["peer"], times[key]) for key in keys]


def _target(model: nn.Module, x: Tensor, attack: Attack) -> Target:
    frozen = copy.deepcopy(model).requires_grad_(False)
    test_set = ArraySplit(x[:1].expand(_TEST_SET, *SHAPE), torch.zeros(_TEST_SET, dtype=torch.int64))
    subject = Subject(frozen, describe_model(frozen, "", "", ""), test_set, DataInfo("", 10, ""), 10, _THREAT)
    target = Target(subject)
    target.expect(attack.dtype(target), attack.passes() * _TEST_SET)
    return target


def _survivors(target: Target, stages: list[Attack], x: Tensor, y: Tensor) -> Tensor:
    def left_by(stage: Attack, rows: Tensor) -> Tensor:
        points = stage.run(target, Batch(x[rows], y[rows], rows, 0)).points
        return rows[~target.verifier.breaks(_THREAT, points, x[rows], y[rows])]

    left = torch.arange(len(y), device=y.device)
    for stage in stages:
        if len(left):
            left = torch.cat([left_by(stage, rows) for rows in left.split(stage.batch(target))])
    return torch.isin(torch.arange(len(y)), left.cpu())
