"""Which column of a table holds the labels, and the classes that its cells name."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from bench.data.classes import Labelling, LabelRules
from bench.data.columns import class_names, is_label_title, plain_spelling
from bench.data.tabular.cells import Cells
from bench.errors import UsageError
from bench.wording import listing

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


def read_labels(table: Cells, title: str, rules: LabelRules, *, to_train: bool) -> tuple[NDArray[np.int64], Labelling]:
    """Return each row's label, and how the classes' names became labels."""
    names = class_names(table.columns[title], [table.place(row, title) for row in range(len(table))], signed=True)
    distinct = Counter(names)
    if len(distinct) > max(_FEWEST_CLASSES_TO_DOUBT, len(names) / 3) and not rules.known:
        raise UsageError(
            f"The column '{title}' of {table.source} has {len(distinct):,} different values in {len(names):,} rows, so "
            "it holds no classes. Name another with --label-column."
        )
    lone = [name for name, count in distinct.items() if count == 1 and not name.isdecimal()]
    if lone and to_train:
        raise UsageError(
            f"{table.place(names.index(lone[0]), title)}: no other row has the class '{lone[0]}', so it may be "
            "mistyped. Correct it, or remove the row."
        )
    labelling = _labelling(set(names), table, rules, to_train)
    by_name = {plain_spelling(name): label for name, label in labelling.labels.items()}
    label_of = {name: by_name.get(plain_spelling(name), -1) for name in distinct}
    labels = np.array([label_of[name] for name in names], dtype=np.int64)
    if labels.min() < 0:
        row = int(labels.argmin())
        raise UsageError(
            f"{table.place(row, title)}: the model's training had no class '{names[row]}', only "
            f"{listing(list(labelling.labels))}. Correct it, or remove the row."
        )
    return labels, labelling


def _labelling(names: set[str], table: Cells, rules: LabelRules, to_train: bool) -> Labelling:
    """Count the classes from 0 in sorted order, unless the user, the model or the numbers themselves say otherwise."""
    if rules.known and not rules.user_has_said:
        return Labelling(dict(rules.known), max(rules.known.values()) + 1, "matched")
    # For a model that was trained elsewhere, counting would shift the labels if a class is absent here.
    if rules.user_has_said or (not to_train and all(name.isdecimal() for name in names)):
        return rules.for_column({"test": names}, table.source)
    are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
    in_order = sorted(names, key=int) if are_numbers else sorted(names)
    return Labelling({name: label for label, name in enumerate(in_order)}, len(names), "sorted")
