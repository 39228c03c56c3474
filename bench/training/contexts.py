"""What a user's plug-ins are told about the run, and the state that they keep in it."""

import io
import pickle
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from bench.errors import UsageError
from bench.hardware.cluster import Cluster
from bench.hardware.devices import generator_for
from bench.plugins.calling import Context
from bench.threats import Threat
from bench.training.settings import TrainSettings


class Contexts(nn.Module):
    """Hands each plug-in its context. It is a module, so that the resume state holds `state`."""

    def __init__(
        self,
        settings: TrainSettings,
        examples: int,
        classes: int,
        updates_per_epoch: int,
        cluster: Cluster,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.settings, self.examples, self.classes = settings, examples, classes
        self.updates_per_epoch, self.cluster, self.device = updates_per_epoch, cluster, device
        self.state: dict[str, Any] = {}
        self.batch = torch.arange(settings.batch_size, device=device)  # It indexes the next update's examples.
        self._seen: list[Tensor] = []

    def begin(self, update: int, batch_size: int, threat: Threat) -> None:
        self._update, self.threat = update, threat
        self._calls: Counter[str] = Counter()
        self._seen.append(self.cluster.shard(self.batch[:batch_size]))

    def next_for(self, role: str) -> Context:
        """Count a call of the plug-in in this role, and return its context. A repeated call draws the same numbers."""
        self._calls[role] += 1
        return Context(
            threat=self.threat,
            indices=self._seen[-1].clone(),
            examples=self.examples,
            classes=self.classes,
            generator=generator_for(self.device, self.settings.seed, self._update, role, self.cluster.rank),
            state=self.state,
            epoch=self._update // self.updates_per_epoch + 1,
            progress=self._update / (self.settings.epochs * self.updates_per_epoch),
            repeat=self._calls[role] > 1,
        )

    def end_epoch(self) -> None:
        """Let every process go on from the state that a resumed run would read.

        That is the first process's state, except that a tensor with one row per example takes each row from the
        process that had the example.
        """
        seen, self._seen = torch.cat(self._seen).cpu(), []
        (first, _), *others = self.cluster.gather((self.get_extra_state(), seen))
        self.set_extra_state(first)
        for stored, rows in others:
            for key, theirs in self._unpacked(stored).items():
                if isinstance(theirs, Tensor) and theirs.shape[:1] == (self.examples,):
                    self.state.setdefault(key, theirs).detach()[rows] = theirs[rows]

    def get_extra_state(self) -> Tensor:
        file = io.BytesIO()
        try:
            torch.save(self.state, file)
        except (pickle.PicklingError, TypeError, AttributeError):
            raise self._unsavable() from None
        return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.state = self._unpacked(state)

    def _unpacked(self, stored: Tensor) -> dict[str, Any]:
        try:
            state: dict[str, Any] = torch.load(io.BytesIO(stored.numpy().tobytes()), self.device, weights_only=True)
        except pickle.UnpicklingError:
            raise self._unsavable() from None
        return state

    def _unsavable(self) -> UsageError:
        held = ", ".join(f"{key!r} ({type(value).__name__})" for key, value in self.state.items())
        return UsageError(f"context.state can keep tensors, numbers, text, and lists and dicts of them. It has {held}.")
