"""The training step of a full-length PreActResNet-18 run on CIFAR-sized images, against its peers."""

import gc
import os
from collections.abc import Callable, Collection
from itertools import accumulate, count

import torch
from torch import Tensor, nn

from bench.attacks.threat import Threat
from bench.hardware.tuning import autotuned_convolutions, pass_flops, training_dtype
from bench.models.normalization import NONE, Normalized
from bench.models.registry import build_network
from bench.speed import peers
from bench.speed.specimens import SHAPE
from bench.speed.timing import Comparison, Contender, interleaved, seconds
from bench.training.settings import train_settings
from bench.training.step import Stepper

_UPDATES_PER_EPOCH = 383
# A CPU needs a minute for one step of 128 and its peer; a GPU needs many steps for a time worth reading.
_BATCH = {"cpu": 32, "cuda": 128}
_STEPS_IN_A_ROUND = {"cpu": 1, "cuda": 10}
_SECONDS = {"cpu": 65, "cuda": 6}
_PASSES_IN_A_STEP = 23


class StepBench:
    def __init__(self, device: torch.device) -> None:
        self.device, self._kind = device, "cuda" if device.type == "cuda" else "cpu"
        self.batch = _BATCH[self._kind]
        self._x = torch.rand(self.batch, *SHAPE, device=device)
        self._y = torch.randint(10, (self.batch,), device=device)
        self.figures: dict[str, float] = {}

    def vanilla(self, keys: Collection[str]) -> list[Comparison]:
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
            comparisons.append(Comparison("at_step", self._about("torchattacks PGD-10"), times["peer"], times["msgd"]))
        if "quick_step" in keys:
            comparisons.append(Comparison("quick_step", self._about("our PGD-10"), times["msgd"], times["quick"]))
        if "engm_cost" in keys:
            del contenders
            self.figures["engm_memory"] = self._peak_bytes("engm") / self._peak_bytes("msgd")
            comparisons += [
                Comparison("engm_cost", self._about("our MSGD"), times["engm"], times["msgd"], is_cost=True),
                Comparison(
                    "engm_fast_cost", "our MSGD, between refits", times["engm-fast"], times["msgd"], is_cost=True
                ),
            ]
        return comparisons

    def trades(self) -> list[Comparison]:
        contenders = {"ours": self._ours(method="trades", norm="linf"), "peer": self._peer(peers.trades_step, "linf")}
        times = interleaved(contenders, self.device, _SECONDS[self._kind] * 2 / 3)
        return [Comparison("trades_step", self._about("torchattacks TPGD"), times["peer"], times["ours"])]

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
            step = make(model, Threat(norm, settings.eps, settings.step, attack_steps))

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
