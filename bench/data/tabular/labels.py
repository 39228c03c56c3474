"""Which column of a table holds the labels, and the classes that its cells name."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bench.data.classes import LabelRules
from bench.data.columns import is_label_title
from bench.data.tabular.cells import Cells
from bench.data.tabular.encoding import TextColumn
from bench.data.tabular.numbers import MISSING, mostly_numbers
from bench.errors import UsageError
from bench.wording import listing

_WHOLE_NUMBER = re.compile(r"([-+]?\d+)(?:[.,]0+(?:e\+00)?)?")
_FEWEST_CLASSES_TO_DOUBT = 20


def label_title(table: Cells, name: str | None) -> str:
    """Find the column that the user or the model's training names, or else the one that is titled as the labels."""
    if name:
        return table.title(name)
    titled = [title for title in table.columns if is_label_title(title) or title.casefold() == "target"]
    if len(titled) > 1 or (titled == ["y"] and table.find("x")):
        titled = [title for title in titled if title != "y"]  # This one may be a coordinate.
    if len(titled) == 1:
        return titled[0]
    titles = list(table.columns)
    raise UsageError(
        f"It is not clear which column of {table.source} holds the labels: {listing(titled or titles, 20)}. "
        f"Name it, as in --label-column '{(titled or titles)[-1]}'."
    )


def read_labels(table: Cells, title: str, rules: LabelRules) -> tuple[NDArray[np.int64], dict[str, int]]:
    """Return each row's label, and the label of each class name.

    Classes count from 0 in sorted order, numbers by their value, unless the user or the model's training differs.
    """
    names = _class_names(table, title)
    by_name = dict(rules.known) if rules.known and not rules.user_has_said else _counted(set(names), table, rules)
    folded = {name.casefold(): label for name, label in by_name.items()}
    labels = np.array([by_name.get(name, folded.get(name.casefold(), -1)) for name in names], dtype=np.int64)
    if labels.min() < 0:
        row = int(labels.argmin())
        raise UsageError(
            f"{table.place(row, title)}: the model's training had no class '{names[row]}', only "
            f"{listing(list(by_name))}. Correct it, or remove the row."
        )
    if len(by_name) > max(_FEWEST_CLASSES_TO_DOUBT, len(names) / 3) and not rules.known:
        raise UsageError(
            f"The column '{title}' of {table.source} has {len(by_name):,} different values in {len(names):,} rows, so "
            "it holds no classes. Name another with --label-column."
        )
    return labels, by_name


def _class_names(table: Cells, title: str) -> list[str]:
    """Give each class one spelling, so that 3.0 is 3 and Cat is cat."""
    cells = table.columns[title]
    are_numbers = mostly_numbers(cells)
    commonest = {name.casefold(): name for name in TextColumn.of(title, cells).categories}
    spellings = {}
    for cell in dict.fromkeys(cells):
        if number := _WHOLE_NUMBER.fullmatch(cell):
            spellings[cell] = str(int(number[1]))
        elif MISSING.fullmatch(cell) and (are_numbers or cell.casefold() not in ("none", "-")):
            raise UsageError(f"{table.place(cells.index(cell), title)}: the label is missing. Remove the row.")
        elif are_numbers and len(cell) > 1:
            raise UsageError(
                f"{table.place(cells.index(cell), title)}: '{cell}' is no class. Labels are all whole numbers, or all "
                "names."
            )
        else:
            spellings[cell] = cell if len(cell) == 1 else commonest[cell.casefold()]
    return [spellings[cell] for cell in cells]


def _counted(names: set[str], table: Cells, rules: LabelRules) -> Mapping[str, int]:
    if rules.user_has_said:
        return rules.labelling(names, table.source).labels
    in_order = sorted(names, key=int) if all(map(_WHOLE_NUMBER.fullmatch, names)) else sorted(names)
    return {name: label for label, name in enumerate(in_order)}
