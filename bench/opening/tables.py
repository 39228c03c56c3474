"""Where a model meets a table. Attacks work on scaled rows, and users and their models on the table's own numbers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.data.split import Split
from bench.data.tabular.cells import frame_cells, read_cells
from bench.data.tabular.encoding import TableEncoding
from bench.errors import ModelError, UsageError
from bench.opening.probing import probe
from bench.records.run import Card
from bench.wording import counted, listing


class Rescaled(nn.Module):
    """A network that gets each value of its input multiplied and shifted."""

    factors: Tensor
    shifts: Tensor

    def __init__(self, network: nn.Module, factors: Tensor, shifts: Tensor) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        self.register_buffer("factors", factors.float(), persistent=False)
        self.register_buffer("shifts", shifts.float(), persistent=False)

    def forward(self, x: Tensor) -> Any:
        return self.network(x * self.factors + self.shifts)


class TableModel(nn.Module):
    """A model that was trained on a table. It takes rows in the table's own units, and gives logits.

    `columns` names each value of a row, and `classes` each logit.
    """

    def __init__(self, model: nn.Module, encoding: TableEncoding, labels: Mapping[str, int]) -> None:
        super().__init__()
        self.model, self._encoding = model, encoding
        self.columns, self.classes = encoding.inputs, sorted(labels, key=labels.__getitem__)

    def encode(self, table: Any) -> Tensor:
        """Read a file or a pandas DataFrame as rows for this model, in fp64. It finds its columns by their titles."""
        if not isinstance(table, str | Path):
            return torch.from_numpy(self._encoding.rows(frame_cells(table)))
        sheets = read_cells(Path(table).expanduser(), self._encoding.columns[0])
        if len(sheets) > 1:
            raise UsageError(f"{table} holds several tables ({listing(list(sheets))}). Pass one as a DataFrame.")
        return torch.from_numpy(self._encoding.rows(*sheets.values()))

    def forward(self, rows: Tensor) -> Tensor:
        if rows.ndim != 2 or rows.shape[1] != len(self.columns):
            raise UsageError(f"The model takes rows of {_described(self._encoding)}. Its encode() makes them.")
        rows = rows if rows.dtype == torch.float64 else rows.float()
        scaled = (rows - rows.new_tensor(self._encoding.offsets)) / rows.new_tensor(self._encoding.spans)
        logits: Tensor = self.model(scaled.float())
        return logits


def trained_table(card: Card | None) -> TableEncoding | None:
    return TableEncoding.from_dict(card.training.table if card and card.training else None)


def on_table(
    network: nn.Module, name: str, card: Card | None, table: TableEncoding, split: Split, training: bool
) -> tuple[nn.Module, list[str]]:
    """Make a trained network take the rows as `table` scales them. Also return notices for the user."""
    trained = trained_table(card)
    if trained and trained.inputs != table.inputs:
        raise UsageError(
            f"The model was trained on rows of {_described(trained)}, not of {_described(table)}. "
            "Give it the same columns in the same order, with the same categories."
        )
    if trained and (trained.offsets, trained.spans) == (table.offsets, table.spans):
        return network, []
    if training:
        return network, ["The initial weights get each column scaled by its range in this run's training rows."]
    factors, shifts = torch.tensor([table.spans, table.offsets], dtype=torch.float64)
    if trained:
        spans, offsets = torch.tensor([trained.spans, trained.offsets], dtype=torch.float64)
        return Rescaled(network, factors / spans, (shifts - offsets) / spans), []
    rescaled = Rescaled(network, factors, shifts).eval()
    device = next((parameter.device for parameter in network.parameters()), torch.device("cpu"))
    try:
        probe(rescaled.to(device), name, split.inputs(torch.arange(min(2, len(split)))).to(device), 2, hint=False)
    except ModelError as error:
        raise ModelError(f"{error} It was given {_described(table)}. --ignore leaves a column out.") from error
    return rescaled, [f"The model gets each row in the table's own units, as {_described(table)}."]


def _described(table: TableEncoding) -> str:
    return f"{counted(len(table.inputs), 'value')} ({listing(table.inputs, 12)})"
