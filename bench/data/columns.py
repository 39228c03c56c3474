"""What the columns of a table or a Parquet file hold: the labels, or the split."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bench.data.split_names import SPLIT_WORDS, SplitRequest, mentions_split, usual_spelling, words_in
from bench.errors import UsageError
from bench.wording import did_you_mean, listing

# 1.0 is a whole number, and so is NumPy's 1.000000e+00. But 1.000 is none, because it could be a thousand.
WHOLE_NUMBER = re.compile(r"\+?(\d+)(?:[.,]00?|\.0{4,}(?:e\+00)?)?")
_NEGATIVE_NUMBER = re.compile(f"[-−]{WHOLE_NUMBER.pattern}")
_NO_LABEL = re.compile(r"|NA|(?i:[-+]?\d+([.,' ]\d+)*(e[-+]?\d+)?|#.*[!?]|#?n/a|<na>|nan|null|[-–—?])")
_LABEL_TITLE = re.compile(
    r"(true|actual|gt|groundtruth)?(labels?|class|classlabel|y)(id|idx|index|name|true)?|gt|(ground)?truth"
)
_PREDICTION_TITLE = re.compile(r"pred|guess|output", re.IGNORECASE)
_SPLIT_TITLES = {"split", "subset", "partition", *SPLIT_WORDS}
_CLASS_WORDS = {"label", "labels", "class"}
_USUAL_SPLITS = 3
_MOST_SPLITS = 10


def column_named(name: str, titles: Sequence[str], table: Path | str) -> int:
    """Find a column by its title, or by its number counted from 1."""
    plain = [title.casefold() for title in titles]
    if plain.count(name.casefold()) == 1:
        return plain.index(name.casefold())
    if name.isdecimal() and 1 <= int(name) <= len(titles):
        return int(name) - 1
    problem = "several columns" if name.casefold() in plain else "no column"
    raise UsageError(
        f"{table} has {problem} '{name}'.{did_you_mean(name, set(titles) - {name})} "
        f"Give a number from 1, or one of {listing(titles, 20)}."
    )


def is_label_title(title: str) -> bool:
    """Say whether a title states that its column holds the labels. `TrueLabel` does, and `TargetClass` does not."""
    return bool(_LABEL_TITLE.fullmatch("".join(words_in(title))))


def label_column(candidates: Mapping[int, str], image_title: str, table: Path) -> int:
    """Choose among columns by their titles: the one that is titled as the labels, or else the only one."""
    if not candidates:
        raise UsageError(f"{table} has no column of labels beside its images.")
    titled = {column: title for column, title in candidates.items() if is_label_title(title)}
    candidates = titled or candidates
    column, title = next(iter(candidates.items()))
    if len(candidates) == 1 and not _PREDICTION_TITLE.search(title):
        return column
    raise UsageError(
        f"It is not clear which column of {table} holds the true labels: {listing(list(candidates.values()))}. "
        f"Name it, as in --labels '{table}:{image_title},{title}'."
    )


def is_split_column(title: str, cells: Sequence[str]) -> bool:
    """Say whether a column divides the examples, by its title or by its few values. One odd cell changes nothing."""
    counts = Counter(cell.casefold() for cell in cells)
    if len(counts) > _MOST_SPLITS and 2 * sum(counts[word] for word in SPLIT_WORDS) <= len(cells):
        return False
    if _has_split_title(title):
        return True
    if _CLASS_WORDS.intersection(words_in(title)):
        return False  # Here a train is the vehicle.
    if len(counts) <= _USUAL_SPLITS and counts.keys() & SPLIT_WORDS.keys():
        return True
    return 2 * sum(count for cell, count in Counter(cells).items() if mentions_split(cell)) > len(cells)


def splits_of_rows(columns: Mapping[str, Sequence[str]], places: Sequence[str], request: SplitRequest) -> list[str]:
    """Name each row's split, given the `columns` that could state it. Without such a column, every name is empty."""
    if len(columns) > 1:
        table = places[0].rpartition(", ")[0]
        raise UsageError(f"Several columns of {table} could give the split: {listing(list(columns))}. Keep only one.")
    if not columns:
        return [""] * len(places)
    ((title, cells),) = columns.items()
    for place, cell in zip(places, cells, strict=True):
        if not request.test_name and cell.casefold() not in SPLIT_WORDS:
            found = f"is '{cell}'" if cell else "is empty"
            raise UsageError(
                f"{place}: the split, in the column {title}, {found}. Write train, test or val there, "
                "or name the value that marks the test data with --test-split NAME."
            )
    return list(map(usual_spelling, cells))


def rows_by_name(names: Iterable[str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, name in enumerate(names):
        rows[name].append(row)
    return rows


def may_hold_labels(title: str, cells: Sequence[str]) -> bool:
    """Rule out a column that can only be the split. One of buses and trains could be either."""
    if not is_split_column(title, cells):
        return True
    return not _has_split_title(title) and len(set(cells)) > 1 and sum(map(mentions_split, set(cells))) == 1


def class_names(cells: Sequence[str], places: Sequence[str], *, signed: bool = False) -> list[str]:
    """Give each class one spelling, so that 3.0 is 3 and Cat is cat. `places` say in a message where a cell stands.

    With `signed`, classes may be called −1 and 1, or − and +.
    """
    counts = Counter(cells)
    numbers = {cell: str(int(match[1])) for cell in counts if (match := WHOLE_NUMBER.fullmatch(cell))}
    if signed:
        numbers |= {cell: f"-{match[1]}" for cell in counts if (match := _NEGATIVE_NUMBER.fullmatch(cell))}
    others = counts.keys() - numbers.keys() - ({"-"} if signed and "+" in counts else set())
    wrong = {cell for cell in others if _NO_LABEL.fullmatch(cell)}
    if 2 * sum(counts[cell] for cell in numbers) > len(cells):
        wrong |= {cell for cell in others if len(cell) > 1}  # Single letters may be classes of characters.
    for place, cell in zip(places, cells, strict=True):
        if cell in wrong:
            found = f"'{cell}' is no label" if cell else "the label is missing"
            raise UsageError(f"{place}: {found}. Labels are all whole numbers, or all names.")
    commonest = commonest_spellings(counts)
    spellings = {cell: numbers.get(cell) or commonest[plain_spelling(cell)] for cell in counts}
    return [spellings[cell] for cell in cells]


def commonest_spellings(counts: Counter[str]) -> dict[str, str]:
    """Choose one spelling among cells that have the same `plain_spelling`, which is its key."""
    commonest: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        commonest.setdefault(plain_spelling(cell), cell)
    return commonest


def _has_split_title(title: str) -> bool:
    """A title such as `test_label` is that of the labels."""
    words = set(words_in(title))
    return bool(words & _SPLIT_TITLES) and not words & _CLASS_WORDS


def plain_spelling(name: str) -> str:
    """Drop letter case and a final period. A single letter keeps its case: "A" and "a" are classes of characters."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".") if len(name) > 1 else name
