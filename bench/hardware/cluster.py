"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from bench.errors import RunError
from bench.files import locked

_T = TypeVar("_T")
# Shards of an AutoAttack stage can end hours apart.
_LONGEST_WAIT = timedelta(days=2)
Loss = Callable[[], Tensor]


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def shard(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.size)[self.rank]

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values.contiguous()
            distributed.all_reduce(values)
        return values

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def share_buffers(self, model: nn.Module) -> None:
        if self.size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0)

    def by_leader(self, work: Callable[[], _T]) -> _T:
        """Only the leader does `work`; everyone gets its value, or its error."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = work()
            except (ValueError, RunError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    @contextmanager
    def owning(self, folder: Path) -> Iterator[None]:
        with ExitStack() as stack:
            self.by_leader(lambda: stack.enter_context(locked(folder)))
            yield

    def averaging(self, model: nn.Module) -> Callable[[Loss], Tensor]:
        """Computes a loss such that its backward pass averages the model's gradients over the processes."""
        if self.size == 1:
            return lambda loss: loss()
        return nn.parallel.DistributedDataParallel(_WholeLoss(model), find_unused_parameters=True)


class _WholeLoss(nn.Module):
    """DistributedDataParallel expects one forward call per update; an objective may call the model several times."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Loss) -> Tensor:
        return loss()


ALONE = Cluster()


@contextmanager
def joined(device: torch.device) -> Iterator[Cluster]:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield ALONE
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_LONGEST_WAIT)
    try:
        yield Cluster(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
