"""The network that attacks search on, and the machinery that runs it quickly."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bench.attacks.counting import count_passes
from bench.attacks.graphs import graph_cache
from bench.attacks.modes import allows_tf32
from bench.errors import out_of_memory
from bench.wording import cause

Network = Callable[[Tensor], Tensor]
Tensors = tuple[Tensor, ...]
_P = ParamSpec("_P")
_MOST_VARIANTS = 128


class AttackModel:
    """Runs `network`, which is in eval mode, `rows` examples at a time.

    With `compiled`, full batches and the attacks' element-wise work go through torch.compile. With `graphs`, repeated
    steps replay as CUDA graphs. With `channels_last`, images are kept in that layout throughout a search. A
    speed-up that fails is dropped, and `note` is told why.
    """

    def __init__(
        self,
        network: Network,
        rows: int = 250,
        *,
        compiled: bool = False,
        graphs: bool = False,
        channels_last: bool = False,
        note: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.network = network
        self.rows = rows
        self.compiled = compiled
        self.channels_last = channels_last
        self.replays, self.has_replayed = graphs, False
        self.note = note
        self._in_tf32 = False
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._uncompiled: AttackModel | None = None

    @property
    def speed_ups(self) -> list[str]:
        """Name the precision of the last pass and the speed-ups in use, under the names that results store."""
        precision, *others = getattr(self.network, "speed_ups", ["fp32"])
        switches = {"compiled": self.compiled, "graphs": self.has_replayed}
        precision = "tf32" if precision == "fp32" and self._in_tf32 else precision
        return [precision, *others, *(name for name, on in switches.items() if on)]

    def stop_replaying(self, reason: str) -> None:
        self.replays = False
        self.note(f"Attacks run without CUDA graphs: {reason}.")

    def stop_compiling(self, reason: str) -> None:
        self.compiled = False
        self.note(f"The model runs uncompiled: {reason}.")

    def on(self, network: Network) -> "AttackModel":
        """Return an attack model like this one for a variant of its network, which is not worth compiling."""
        return AttackModel(network, self.rows, graphs=self.replays, channels_last=self.channels_last, note=self.note)

    def uncompiled(self) -> "AttackModel":
        """Return an attack model for the same network that never compiles it."""
        if not self.compiled:
            return self
        if self._uncompiled is None or (self._uncompiled.rows, self._uncompiled.replays) != (self.rows, self.replays):
            self._uncompiled = self.on(self.network)
        return self._uncompiled

    def shrink(self) -> None:
        """Make do with half the memory."""
        self.rows = max(1, self.rows // 2)
        self.drop_graphs()

    def drop_graphs(self) -> None:
        if self.replays:
            graph_cache(torch.device("cuda", torch.cuda.current_device())).release()
            self.stop_replaying("memory ran out")

    def fused(self, function: Callable[_P, Any], x: Tensor) -> Callable[_P, Any]:
        """Compile `function` if `x` is a full batch. Every other shape would cost a compilation of its own."""
        if not self.compiled or len(x) != self.rows:
            return function
        return self._compiled.get(function, partial(self._first_compiled_call, function))

    def _first_compiled_call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # Every attack model in the process shares one limit, and past it torch stops compiling.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
        compiled = torch.compile(function, dynamic=False)
        # The network is held against the user's own model when it is tuned.
        if function is not self.network:
            try:
                found, expected = (
                    version(*tree_map_only(Tensor, Tensor.clone, arguments)) for version in (compiled, function)
                )
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
            except (RuntimeError, AssertionError) as error:  # The compiler failed, or memory ran out.
                self.stop_compiling(cause(error))
                return function(*arguments)
        self._compiled[function] = compiled
        return compiled(*arguments)

    def repeated(self, step: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """Call `step(self, *arguments)`, which a loop is going to do many times with the same shapes."""
        if not self.replays:
            return step(self, *arguments)
        device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
        return graph_cache(device)(self, step, *arguments)

    def forward(self, x: Tensor) -> Tensor:
        self._in_tf32 = allows_tf32(x.device)
        count_passes(len(x) * (2 if x.requires_grad else 1))
        logits: Tensor = self.fused(self.network, x)(self._laid_out(x))
        return logits.float()  # A model may use autocast inside.

    def logits(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self.forward(x)

    def gradient(self, x: Tensor, output_gradient: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits, and `output_gradient(logits)` sent back to the input. No weight gradient is computed."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            logits = self.forward(x)
            if not logits.requires_grad:
                return logits, torch.zeros_like(x)
            (gradient,) = torch.autograd.grad(logits, x, output_gradient(logits.detach()), materialize_grads=True)
        return logits.detach(), gradient

    def gradients(self, x: Tensor, output_gradients: Iterable[Callable[[Tensor], Tensor]]) -> Iterator[Tensor]:
        """Yield the gradient for each of several output gradients. They share one forward pass."""
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            logits = self.forward(leaf)
        for output_gradient in output_gradients:
            try:
                (gradient,) = torch.autograd.grad(logits, leaf, output_gradient(logits.detach()), retain_graph=True)
            except Exception as error:  # Some models' own backward functions can run only once.
                if out_of_memory(error):
                    raise
                gradient = self.gradient(x, output_gradient)[1]
            yield gradient

    def in_batches(self, search: Callable[..., Tensors], *columns: Tensor) -> Tensors:
        """Apply `search` to `rows` examples at a time. A short last batch is padded to one of a few fixed sizes."""
        parts = []
        for batch in zip(*[column.split(self.rows) for column in columns], strict=True):
            count = len(batch[0])
            if (size := self._padded(count)) > count:
                repeats = torch.arange(size, device=batch[0].device) % count
                batch = tuple(column[repeats] for column in batch)
            parts.append([output[:count] for output in search(*map(self._laid_out, batch))])
        return tuple(torch.cat(outputs) for outputs in zip(*parts, strict=True))

    def _padded(self, count: int) -> int:
        power_of_two = 1 << (count - 1).bit_length()
        if self.replays and count:
            return min(self.rows, max(32, power_of_two))
        grain = max(1, min(self.rows // 16, max(4, power_of_two // 8)))
        return min(self.rows, -(-count // grain) * grain)

    def _laid_out(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last and x.ndim == 4 else x


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def on_logits(attack_model: AttackModel, x: Tensor) -> AttackModel:
    """Return `attack_model` with a final softmax undone."""
    network = attack_model.network
    if not are_probabilities(attack_model.logits(x[: min(16, attack_model.rows)])):
        return attack_model
    return attack_model.on(lambda x: network(x).clamp_min(1e-37).log())
