"""Columns from which a network would learn nothing that holds for new rows: identifiers, and leaked labels."""

import re
from collections.abc import Sequence

from bench.data.split_names import words_in
from bench.data.tabular.numbers import mostly_numbers

_ID_WORDS = {"id", "uuid", "guid", "identifier"}
_SERIAL_WORDS = {"number", "no", "nr", "code", "key"}
_ROW_NUMBER_TITLE = re.compile(r"unnamed: \d+|__index_level_\d+__|index|idx|row|#", re.IGNORECASE)
_FEWEST_ROWS = 20  # Fewer rows are all different, or sorted by class, by chance.
_MOST_CATEGORIES = 1000


def why_no_feature(title: str, cells: Sequence[str]) -> str | None:
    """Say why a column only names its rows, if it does."""
    if _ROW_NUMBER_TITLE.fullmatch(title):
        return "row numbers"
    if is_id_title(title):
        return "an identifier"
    if len(cells) < _FEWEST_ROWS:
        return None
    if not mostly_numbers(cells):
        different = len(set(cells))
        return (
            f"text with {different:,} different values" if different > min(len(cells) / 2, _MOST_CATEGORIES) else None
        )
    if not all(map(str.isdecimal, cells)) or len(set(cells)) < len(cells):
        return None
    if max(map(int, cells)) - min(map(int, cells)) < len(cells):
        return "row numbers"
    return "an identifier" if _SERIAL_WORDS.intersection(words_in(title)[-1:]) else None


def is_id_title(title: str) -> bool:
    return bool(_ID_WORDS.intersection(words_in(title)))


def repeats_labels(cells: Sequence[str], labels: Sequence[int]) -> bool:
    """Say whether a column is the labels under other names."""
    classes = len(set(labels))
    return len(labels) >= _FEWEST_ROWS and len(set(cells)) == classes == len(set(zip(cells, labels, strict=True)))
