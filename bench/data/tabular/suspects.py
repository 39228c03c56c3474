"""Columns from which a network would learn nothing that holds for new rows: identifiers, and leaked labels."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.data.split_names import words_in
from bench.data.tabular.numbers import mostly_numbers

_ID_WORDS = {"id", "uuid", "guid", "identifier"}
_SERIAL_WORDS = {"number", "no", "nr", "code", "key"}
_ROW_NUMBER_TITLE = re.compile(r"unnamed: \d+|__index_level_\d+__|index|idx|row|#", re.IGNORECASE)
_FEWEST_ROWS = 20  # Fewer rows are all different, or sorted by class, by chance.
_MOST_CATEGORIES = 1000
_ROWS_TO_FIND_A_LEAK = 2000
_LEAST_ROWS_PER_GROUP = 10
_TELLING_ACCURACY = 0.98


def why_no_feature(title: str, cells: Sequence[str]) -> str | None:
    """Say why a column only names its rows, if it does."""
    if _ROW_NUMBER_TITLE.fullmatch(title):
        return "row numbers"
    if is_id_title(title):
        return "an identifier"
    distinct = set(cells)
    if len(cells) < _FEWEST_ROWS:
        return None
    if not mostly_numbers(cells):
        is_varied = len(distinct) > min(len(cells) / 2, _MOST_CATEGORIES)
        return f"text with {len(distinct):,} different values" if is_varied else None
    if len(distinct) < len(cells) or not all(cell.isdecimal() for cell in distinct):
        return None
    if max(map(int, distinct)) - min(map(int, distinct)) < len(cells):
        return "row numbers"
    return "an identifier" if _SERIAL_WORDS.intersection(words_in(title)[-1:]) else None


def is_id_title(title: str) -> bool:
    return bool(_ID_WORDS.intersection(words_in(title)))


def repeats_labels(values: NDArray[Any], labels: NDArray[np.int64]) -> bool:
    """Say whether a column is the labels under other names."""
    classes = len(np.unique(labels))
    if len(labels) < _FEWEST_ROWS or len(np.unique(values)) != classes:
        return False
    return len(set(zip(values.tolist(), labels.tolist(), strict=True))) == classes


def telling_columns(
    numbers: Mapping[str, NDArray[Any]], codes: Mapping[str, NDArray[np.int64]], labels: NDArray[np.int64]
) -> list[str]:
    """Name the columns that alone get nearly every class right: by one interval for each class, or by category."""
    from sklearn.tree import DecisionTreeClassifier

    sample = np.random.RandomState(0).permutation(len(labels))[:_ROWS_TO_FIND_A_LEAK]
    _, classes, sizes = np.unique(labels[sample], return_inverse=True, return_counts=True)
    if len(sizes) < 2 or sizes.min() < _LEAST_ROWS_PER_GROUP:
        return []
    tree = DecisionTreeClassifier(max_leaf_nodes=len(sizes), class_weight="balanced", random_state=0)
    groups = {title: values[sample] for title, values in codes.items()}
    for title, values in numbers.items():
        ranks = np.unique(values[sample], return_inverse=True)[1][:, None]
        groups[title] = tree.fit(ranks, classes).apply(ranks)
    found = []
    for title, group in groups.items():
        shares = np.zeros((group.max() + 1, len(sizes)))
        np.add.at(shares, (group, classes), 1 / sizes[classes])
        has_large_groups = len(np.unique(group)) * _LEAST_ROWS_PER_GROUP <= len(sample)
        if has_large_groups and shares.max(1).sum() >= _TELLING_ACCURACY * len(sizes):
            found.append(title)
    return found
