"""The processes that torchrun started, or this one alone."""

import gc
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.rendezvous import rendezvous

from bench.errors import BenchError, RunError
from bench.files import locked
from bench.wording import cause

_T = TypeVar("_T")
# Shards of an AutoAttack stage can end hours apart.
_LONGEST_WAIT = timedelta(days=2)
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_LEAVE = 0.5, 3
_joinings = itertools.count()
Loss = Callable[[], Tensor]


@dataclass
class Cluster:
    rank: int = 0
    size: int = 1
    # Nothing else may refer to these, so that `joined` can end the group's threads.
    _group: Any = None
    _wrappers: list[nn.Module] = field(default_factory=list)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def shard(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.size)[self.rank]

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values.contiguous()
            distributed.all_reduce(values, group=self._group)
        return values

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self._group)
        return values

    def share_buffers(self, model: nn.Module) -> None:
        if self.size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0, group=self._group)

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
        number = len(self._wrappers)
        self._wrappers.append(
            nn.parallel.DistributedDataParallel(
                _WholeLoss(model), process_group=self._group, find_unused_parameters=True
            )
        )
        return lambda loss: self._wrappers[number](loss)

    def _leave(self) -> None:
        """A group's threads end only with its last reference. One that is still freeing its last tensors when Python
        exits aborts the process."""
        self._wrappers.clear()
        gc.collect()
        distributed.destroy_process_group()
        self._group = None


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
    with _dying_on_sigterm():
        shared, rank, size = next(rendezvous("env://", timeout=_LONGEST_WAIT))
        # torchrun's store outlives a restart, and a script may train and then evaluate.
        prefix = f"bench/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{next(_joinings)}"
        store = distributed.PrefixStore(prefix, shared)  # type: ignore[attr-defined]
        with _watching(store.clone()):
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_LONGEST_WAIT)
            # Not the default group: torch's modules keep that one for ever, as a default argument.
            cluster = Cluster(rank, size, distributed.new_group(timeout=_LONGEST_WAIT))
            try:
                yield cluster
            except BaseException as error:
                message = str(error) if isinstance(error, BenchError) else cause(error)
                first = _first_failure(store, f"Process {rank} of {size} failed. {message}")
                cluster._group.abort()  # or NCCL would wait for the others before it shuts down
                if not first.endswith(message):  # ours only follows from theirs
                    raise RunError(first) from None
                raise
            finally:
                cluster._leave()


@contextmanager
def _dying_on_sigterm() -> Iterator[None]:
    """torchrun sends it when another process has died, and a Python handler never runs while a collective waits."""
    if signal.getsignal(signal.SIGTERM) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def _first_failure(store: Any, own: str) -> str:
    with suppress(distributed.DistError):
        return str(store.compare_set("failure", "", own), "utf-8")
    return own


@contextmanager
def _watching(store: Any) -> Iterator[None]:
    """Ends this process soon after any has failed, even on another machine. Every file is written to survive that."""
    left = threading.Event()

    def watch() -> None:
        try:
            while not store.check(["failure"]):
                if left.wait(_SECONDS_BETWEEN_LOOKS):
                    return
            failure = store.get("failure")
        except distributed.DistError:
            failure = b"The first machine of this job is gone."
        if not left.wait(_SECONDS_TO_LEAVE):
            os.write(2, b"Error: " + failure + b"\n")  # the main thread is stuck, and cannot raise it
            os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        left.set()
        watcher.join()
