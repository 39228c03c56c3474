"""Choosing the test rows of a table that states no split. The choice depends on the rows, and not on their order."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.data.tabular.encoding import Rows, comparable

TEST_SHARE = 0.2


class Holdout:
    def __init__(self, rows: Rows, inputs: Sequence[str], labels: NDArray[np.int64]) -> None:
        """`inputs` name the values of a row."""
        content = np.column_stack([comparable(rows, inputs), labels.astype(np.float32)])
        distinct, self._groups, sizes = np.unique(content, axis=0, return_inverse=True, return_counts=True)
        self._labels = labels
        self.copies = len(rows) - len(distinct)
        self.sha256 = hashlib.sha256(distinct.tobytes() + sizes.astype(np.int64).tobytes()).hexdigest()

    @property
    def keeps_copies_together(self) -> bool:
        """A copy of a training row is no test. But where most rows are copies, new rows will be copies too."""
        return 2 * self.copies <= len(self._labels)

    def test_rows(self) -> NDArray[np.bool_]:
        """Mark a fifth of each class. Every class keeps a training row."""
        groups = self._groups if self.keeps_copies_together else self._groups.argsort(kind="stable").argsort()
        turns = np.random.RandomState(0).permutation(groups.max() + 1)[groups]  # NumPy never changes this stream.
        is_test = np.zeros(len(turns), dtype=bool)
        for label in np.unique(self._labels):
            members = self._labels == label
            in_turn = np.sort(turns[members])
            first_in_training = in_turn[min(max(1, round(TEST_SHARE * len(in_turn))), len(in_turn) - 1)]
            is_test |= members & (turns < first_in_training)
        return is_test
