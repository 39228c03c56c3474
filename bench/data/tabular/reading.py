"""A table with one example a row, as a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from bench.data.arrays import require_memory
from bench.data.classes import LabelRules
from bench.data.columns import rows_by_name, splits_of_rows
from bench.data.file_names import IMAGE_SUFFIXES, table_files
from bench.data.split import Dataset
from bench.data.split_names import SPLIT_WORDS, SplitRequest, words_in
from bench.data.tabular.cells import Cells, read_cells
from bench.data.tabular.encoding import NumberColumn, Rows, TableEncoding, TextColumn, vectors
from bench.data.tabular.holdout import Holdout
from bench.data.tabular.labels import label_title, read_labels
from bench.data.tabular.numbers import all_numbers, mostly_numbers, read_numbers
from bench.data.tabular.rows import TableSplit
from bench.data.tabular.suspects import is_id_title, repeats_labels, why_no_feature
from bench.errors import UsageError
from bench.wording import counted, listing

ALL_ROWS = "all"  # As --test-split, this makes test data of a whole table.
_MOST_NUMBERED_CATEGORIES = 20
_MEMORY_PER_BYTE = 8  # A cell of a few characters becomes a Python string of about 60 bytes.
Marks = NDArray[np.bool_]


@dataclass(frozen=True)
class TableOptions:
    """What the user says of a table's columns, and how the model's training read its own table."""

    label_column: str | None = None
    fixed: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    trained: TableEncoding | None = None


def read_table(path: Path, options: TableOptions, rules: LabelRules, request: SplitRequest) -> Dataset:
    size = sum(file.stat().st_size for file in (table_files(path) if path.is_dir() else [path]))
    require_memory(_MEMORY_PER_BYTE * size, path, "Use a sample of its rows, or save it as arrays in an .npz file.")
    return _Reader(path, options, rules, request).dataset()


class _Reader:
    def __init__(self, path: Path, options: TableOptions, rules: LabelRules, request: SplitRequest) -> None:
        self.path, self.options, self.rules, self.request = path, options, rules, request
        self.notices: list[str] = []
        self.label, tables = self._labelled_tables()
        self.parts = self._stated_parts(tables)

    def dataset(self) -> Dataset:
        trained, parts = self.options.trained, list(self.parts.values())
        if trained:
            parts = [part.under([*trained.columns, self.label], "on which the model was trained") for part in parts]
        table = sum(parts[1:], parts[0])
        labels, labelling = read_labels(table, self.label, self.rules, to_train=self.request.needed == "train")
        class_names = labelling.labels
        encoding, rows = (self._as_trained(trained, table), trained.rows(table)) if trained else self._encoded(table)
        is_test, divided_sha256 = self._test_rows(rows, encoding, labels)
        if not trained:
            ranging = rows if is_test.all() else rows[~is_test]
            encoding = replace(_with_ranges(encoding, ranging), divided_sha256=divided_sha256)
            if self.request.needed == "train":
                self._check_classes(labels, is_test, class_names)
                self._refuse_copy_of_labels(table, encoding, labels)
        self._describe(encoding, class_names)

        lines = [int(place.rpartition(" ")[2]) for place in table.places]
        examples = torch.from_numpy(encoding.scaled(rows))
        whole = TableSplit(examples, torch.from_numpy(labels), torch.from_numpy(rows), encoding, lines)
        train, test = (whole.select(torch.from_numpy(np.flatnonzero(marks))) for marks in (~is_test, is_test))
        return Dataset(
            self.path.resolve().name if self.path.is_dir() else self.path.stem,
            max(2, labelling.classes),
            train or None,
            test or None,
            augmentation="none",
            class_names=class_names,
            class_order="sorted" if labelling.order == "sorted" else None,
            notices=tuple(self.notices),
            table=encoding,
            tests_all_rows_unasked="" in self.parts and not divided_sha256,
        )

    # Which rows are for training, and which for testing.

    def _labelled_tables(self) -> tuple[str, dict[str, Cells]]:
        """Keep the sheets or files that have labels. The others hold notes, or test rows whose labels are secret."""
        name = self.options.label_column or (self.options.trained.label if self.options.trained else None)
        tables, titles, refusals = read_cells(self.path, name), {}, []
        for key, table in sorted(tables.items(), key=lambda item: -len(item[1])):
            try:
                titles[key] = label_title(table, name)
            except UsageError as refusal:
                refusals.append(refusal)
        if not titles:
            self._refuse_list_of_images(next(iter(tables.values())))
            if name and not self.options.label_column:
                raise UsageError(
                    f"{self.path} has no column '{name}', which held the labels in the model's training. "
                    "If they have another title here, name it with --label-column."
                )
            raise refusals[0]
        label = next(iter(titles.values()))
        kept = {key: table for key, table in tables.items() if key in titles and any(table.columns[titles[key]])}
        if not kept:
            raise UsageError(f"{self.path} has no row with a label in the column '{label}'.")
        if others := [repr(key) for key in tables if key not in kept]:
            self.notices.append(f"Left out of {self.path}, since they have no labels: {listing(others)}.")
        return label, kept

    def _stated_parts(self, tables: Mapping[str, Cells]) -> dict[str, Cells]:
        """Return the "train" and "test" rows, or all rows under "" if the table does not tell them apart."""
        if len(tables) == 1:
            ((name, table),) = tables.items()
            tables = self._by_split_column(table) or {name: table}
        if self.request.test_name == ALL_ROWS and self.request.needed == "test":
            first, *others = tables.values()
            return {"test": sum(others, first)}
        if len(tables) == 1 and not self.request.test_name:
            ((name, table),) = tables.items()
            is_named_test = "test" in words_in(name or self.path.stem) and not self.options.trained
            return {"test" if is_named_test and self.request.needed == "test" else "": table}
        parts, notices = self.request.choose(tables, self.path)
        self.notices += notices
        return {"": parts["train"]} if list(parts) == ["train"] else parts

    def _by_split_column(self, table: Cells) -> dict[str, Cells]:
        named = [self.label, *(self.options.fixed or ()), *(self.options.ignore or ())]
        if trained := self.options.trained:
            named += [*trained.columns, *trained.ignored]
        taken = list(map(table.find, named))
        found = {
            title: cells for title, cells in table.columns.items() if title not in taken and _gives_split(title, cells)
        }
        if not found:
            return {}
        rows = rows_by_name(splits_of_rows(found, table.places, self.request))
        rest = table.under([title for title in table.columns if title not in found], "")
        self.notices.append(f"The column '{min(found)}' gives the split.")
        parts = {name: rest.select(members) for name, members in rows.items()}
        return {name: part for name, part in parts.items() if any(part.columns[part.title(self.label)])}

    def _test_rows(self, rows: Rows, encoding: TableEncoding, labels: NDArray[np.int64]) -> tuple[Marks, str | None]:
        """Mark the test rows. If bench has chosen them, also return the hash by which it will know these rows again."""
        if "" not in self.parts:
            if list(self.parts) == ["test"] and not self.options.trained:
                self.notices.append(f"{self.path} has no training rows, so its test rows give the columns' ranges.")
            return np.concatenate([np.full(len(part), name == "test") for name, part in self.parts.items()]), None
        holdout = Holdout(rows, encoding.inputs, labels)
        if self.options.trained and holdout.sha256 != encoding.divided_sha256:
            self.notices.append(f"These are not the rows that training divided, so all {len(rows):,} are test data.")
            return np.full(len(rows), self.request.needed == "test"), None
        is_test = holdout.test_rows()
        notice = (
            f"{self.path} states no split, so a fixed fifth of each class is the test data: {is_test.sum():,} of "
            f"{counted(len(rows), 'row')}."
        )
        if holdout.copies and holdout.keeps_copies_together:
            notice += f" Copies of a row ({holdout.copies:,}) stay on its side."
        if self.request.needed == "test" and not self.options.trained:
            notice += f" If the model has seen none of the rows, --test-split {ALL_ROWS} tests on them all."
        self.notices.append(notice)
        return is_test, holdout.sha256

    def _check_classes(self, labels: NDArray[np.int64], is_test: Marks, class_names: Mapping[str, int]) -> None:
        if len(class_names) < 2:
            raise UsageError(f"The column '{self.label}' of {self.path} holds one class, '{next(iter(class_names))}'.")
        counts = np.bincount(labels[~is_test], minlength=max(class_names.values()) + 1)
        if not is_test.all() and (absent := [repr(name) for name, label in class_names.items() if not counts[label]]):
            raise UsageError(
                f"The training rows of {self.path} have no class {listing(absent)}. A model cannot be tested on such a "
                "class: spell it as in training, or remove its rows."
            )

    # Which columns are read, and how.

    def _as_trained(self, trained: TableEncoding, table: Cells) -> TableEncoding:
        for name in self.options.ignore or ():
            if table.find(name) in trained.columns:
                raise UsageError(f"--ignore names '{name}', but the model was trained on that column.")
        if self.options.fixed is None:
            return trained
        whole = next(iter(self.parts.values()))
        fixed = {table.find(whole.title(name)) for name in self.options.fixed}
        return replace(trained, fixed=tuple(sorted(title for title in trained.columns if title in fixed)))

    def _encoded(self, table: Cells) -> tuple[TableEncoding, Rows]:
        """Decide what each column is, and read the rows. The ranges are filled in once the training rows are known."""
        self._refuse_list_of_images(table)
        fixed = [table.title(name) for name in self.options.fixed or ()]
        titles = self._feature_titles(table, fixed)
        numbers = read_numbers(
            table, [title for title in titles if _holds_numbers(table.columns[title], title in fixed)]
        )
        texts = tuple(TextColumn.of(title, table.columns[title]) for title in titles if title not in numbers)
        unranged = tuple(NumberColumn(title, 0, 1) for title in numbers)
        held = tuple(sorted(set(fixed).intersection(titles)))
        ignored = tuple(table.title(name) for name in self.options.ignore or ())
        encoding = TableEncoding(self.label, unranged, texts, held, ignored)
        return encoding, vectors(table, numbers, texts)

    def _feature_titles(self, table: Cells, fixed: Sequence[str]) -> list[str]:
        skipped = {table.title(name) for name in (self.label, *(self.options.ignore or ()))}
        titles, left_out = [], []
        for title, cells in table.columns.items():
            if title in skipped:
                continue
            if title in fixed or not (reason := why_no_feature(title, cells) if any(cells) else "empty"):
                titles.append(title)
                continue
            left_out.append(f"'{title}' ({reason})")
            if is_id_title(title) and len(set(cells)) < len(cells) and "" in self.parts:
                self.notices.append(
                    f"Warning: rows that share their '{title}' may be on both sides of the split. To keep them "
                    "together, add a column 'split' that says train or test."
                )
        if left_out:
            self.notices.append(f"Left out: the column {listing(left_out)}. Naming a column in --fixed keeps it.")
        if not titles:
            raise UsageError(f"{self.path} has no column to learn from. Left out: {listing(left_out) or 'none'}.")
        return titles

    def _refuse_list_of_images(self, table: Cells) -> None:
        for title, cells in table.columns.items():
            is_ignored = title in map(table.find, self.options.ignore or ())
            if cells and not is_ignored and all(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
                raise UsageError(
                    f"The column '{title}' of {self.path} names image files. Give their folder as --data, and "
                    f"--labels {self.path}. To learn from the other columns, pass --ignore '{title}'."
                )

    def _refuse_copy_of_labels(self, table: Cells, encoding: TableEncoding, labels: NDArray[np.int64]) -> None:
        confirmed = [table.title(name) for name in self.options.fixed or ()]
        for title in encoding.columns:
            if title not in confirmed and repeats_labels(table.columns[title], labels.tolist()):
                raise UsageError(
                    f"The column '{title}' of {self.path} repeats the labels in '{self.label}', so a model would only "
                    f"copy it. Leave it out with --ignore '{title}', or name it in --fixed if that is meant."
                )

    def _describe(self, encoding: TableEncoding, class_names: Mapping[str, int]) -> None:
        movable = [column.title for column, share in zip(encoding.numbers, encoding.mask, strict=False) if share]
        still = [title for title in encoding.columns if title not in movable]
        classes = listing(sorted(class_names, key=class_names.__getitem__))
        notice = f"The labels are the column '{self.label}', in the order {classes}."
        if movable:
            notice += f" An attack may move {listing(movable)}, by a share of each one's range in training."
        if still:
            notice += f" No attack changes {listing(still)}."
        self.notices.insert(0, notice)


def _gives_split(title: str, cells: Sequence[str]) -> bool:
    """Say whether a column divides the rows. A title such as `test_score` or a value such as "train" is not enough."""
    words = words_in(title)
    if words in (["split"], ["subset"], ["partition"]) or (words[:1] == ["is"] and " ".join(words[1:]) in SPLIT_WORDS):
        return len(set(cells)) <= _MOST_NUMBERED_CATEGORIES
    names = [SPLIT_WORDS.get(cell.casefold()) for cell in cells[:: 1 + len(cells) // 1000]]
    return len(set(names) - {None}) > 1 and 2 * names.count(None) < len(names)


def _holds_numbers(cells: Sequence[str], is_fixed: bool) -> bool:
    """Take a column such as 2, 3, 4, "more" for categories only if the user has fixed it. Otherwise it has a typo."""
    if is_fixed and len(set(cells)) <= _MOST_NUMBERED_CATEGORIES and not all_numbers(cells):
        return False
    return mostly_numbers(cells)


def _with_ranges(encoding: TableEncoding, rows: Rows) -> TableEncoding:
    ranges = zip(encoding.numbers, rows.min(0).tolist(), rows.max(0).tolist(), strict=False)
    return replace(encoding, numbers=tuple(NumberColumn(column.title, low, high) for column, low, high in ranges))
