"""TorchScript and torch.export programs, made to behave as other modules do."""

import sys
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from bench.models.outputs import tensors_in


class Program(nn.Module):
    """A program whose mode was fixed when it was made, as perhaps its batch size was."""

    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        if not hasattr(program, "training"):  # Freezing removes it.
            vars(program)["training"] = False
        self.program, self.training = program, False
        self.fewest, self.most = _batch_sizes(program) if isinstance(program, fx.GraphModule) else (1, sys.maxsize)

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Any:
        if self.fewest <= len(x) <= self.most:
            return self._run(x)
        parts = [tensors_in(self._padded(part)) for part in x.split(self.most)]
        joined = {place: torch.cat([part[place] for part in parts]) for place in parts[0] if parts[0][place].ndim}
        return joined.get("", joined)

    def _padded(self, x: Tensor) -> Any:
        """Run a batch that may be too small: repeat its examples, and drop the repeats from the output."""
        rows = max(len(x), self.fewest)
        output = self._run(x[torch.arange(rows, device=x.device) % len(x)])
        if rows == 1:  # A final squeeze may have removed the batch's axis.
            return tree_map_only(Tensor, lambda part: part if part.shape[:1] == (1,) else part[None], output)
        return tree_map_only(Tensor, lambda part: part[: len(x)] if part.ndim else part, output)

    def _run(self, x: Tensor) -> Any:
        # A graph's own __call__ prints a traceback when it fails.
        return nn.Module.__call__(self.program, x)


def as_module(model: Any) -> Any:
    """Wrap a program that has no eval mode in a `Program`. Anything else is returned as it is."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    exported = isinstance(model, fx.GraphModule) and "train" in vars(model)
    frozen = isinstance(model, torch.jit.ScriptModule) and not model._c.hasattr("training")
    return Program(model) if exported or frozen else model


def frozen_weights(network: nn.Module) -> dict[str, Any]:
    """Give the weights that freezing a TorchScript program turned into constants. Its state dict leaves them out."""
    if not (isinstance(network, Program) and isinstance(network.program, torch.jit.ScriptModule)):
        return {}
    program: Any = network.program
    _, constants = program.code_with_constants
    return dict(constants.const_mapping)


def is_program(network: nn.Module) -> bool:
    return isinstance(network, Program | torch.jit.ScriptModule)


def _batch_sizes(program: fx.GraphModule) -> tuple[int, int]:
    """Give the fewest and the most examples that an exported program takes in a batch."""
    rows = next(node for node in program.graph.nodes if node.op == "placeholder").meta["val"].shape[0]
    if isinstance(rows, int):
        return rows, rows
    bounds = rows.node.shape_env.bound_sympy(rows.node.expr)
    return int(bounds.lower), int(min(bounds.upper, sys.maxsize))
