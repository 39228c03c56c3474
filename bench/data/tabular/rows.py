"""A table's examples as a `Split`, which remembers where they stand and what they are in the user's units."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.data.split import ArraySplit
from bench.data.tabular.encoding import TableEncoding, comparable


class TableSplit(ArraySplit):
    """Its examples are scaled by the training rows' ranges, so a test value may lie outside [0, 1]."""

    def __init__(
        self, examples: Tensor, labels: Tensor, rows: Tensor, encoding: TableEncoding, lines: Sequence[int]
    ) -> None:
        """`rows` are the examples in the user's units, in fp64 on the CPU. `lines` say where the file has them."""
        super().__init__(examples, labels)
        self.rows, self.encoding, self.lines = rows, encoding, lines

    def select(self, indices: Tensor) -> "TableSplit":
        chosen = indices.cpu()
        lines = [self.lines[index] for index in chosen.tolist()]
        return TableSplit(self.stored(indices), self.labels[chosen], self.rows[chosen], self.encoding, lines)

    def to(self, device: torch.device | str) -> "TableSplit":
        return TableSplit(self.examples.to(device), self.labels, self.rows, self.encoding, self.lines)

    def digest(self) -> str:
        """Scaling hides a column's title and its unit, so those are hashed as well."""
        scale = np.array([self.encoding.offsets, self.encoding.spans], dtype=np.float32)
        return hashlib.sha256(repr((super().digest(), self.encoding.inputs, scale.tolist())).encode()).hexdigest()

    def unscaled(self) -> Tensor:
        """Give the rows in a form that depends neither on a run's ranges nor on the order of a file's columns."""
        return torch.from_numpy(comparable(self.rows.numpy(), self.encoding.inputs))

    def saved_arrays(self, points: Tensor, clean: Tensor) -> dict[str, NDArray[Any]]:
        """Use the table's own units. A value that was not moved comes back exactly as the table has it."""
        moves = (points.double() - clean.double()) * torch.tensor(self.encoding.spans, dtype=torch.float64)
        return {
            "x_adv": (self.rows + moves).numpy(),
            "x_clean": self.rows.numpy(),
            "columns": np.array(self.encoding.inputs),
            "lines": np.array(self.lines),
        }
