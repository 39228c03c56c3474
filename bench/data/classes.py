"""How the names that classes have in folders and tables become labels."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from bench.data.split import refuse_stray_label
from bench.errors import UsageError
from bench.wording import listing

_IMAGENET_CLASSES = 1000
_CLASSES_PER_RENAMED_ONE = 100  # Long lists, such as ImageNet's, differ in a few names from source to source.


@dataclass(frozen=True)
class Labelling:
    """The label of each class name."""

    labels: dict[str, int]
    classes: int
    order: str  # It is "numeric", "imagenet", "sorted", "listed" by the data, or "matched" to a model's names.
    notices: tuple[str, ...] = ()

    def labels_of(self, names: Sequence[str], source: Path) -> Tensor:
        by_name = {name: self.labels[respelled(name, self.labels) or name] for name in set(names)}
        labels = [by_name[name] for name in names]
        refuse_stray_label(labels, str(source), " If the numbers are only names, pass --class-order sorted.")
        return torch.tensor(labels)

    def targets_of(self, names: Sequence[str], source: Path) -> Tensor:
        """Label a column of targets. A numbered target may be a class of which the data has no example."""
        by_name = {name: self._target(name, source) for name in set(names)}
        return torch.tensor([by_name[name] for name in names])

    def _target(self, name: str, source: Path) -> int:
        if spelling := respelled(name, self.labels):
            return self.labels[spelling]
        if self.order == "numeric" and name.isdecimal():
            number, label = next(iter(self.labels.items()))
            first_label = int(number) - label
            if 0 <= int(name) - first_label < 2**31:
                return int(name) - first_label
        raise UsageError(f"The target '{name}' in {source} is none of the classes.")


@dataclass(frozen=True)
class LabelRules:
    """What the user and the model say of the labels. The user's `order` and `first` win over `known`."""

    order: str | None = None  # This is --class-order.
    first: int | None = None  # This is --first-label.
    known: Mapping[str, int] | None = None  # These are the labels that the names had in the model's training.

    def for_folders(self, names: Collection[str], folder: Path) -> Labelling:
        labelling = self.labelling(names, folder)
        if labelling.order == "sorted" and not self.order and len(names) == 1:
            raise UsageError(
                f"{folder} holds one class folder, '{next(iter(names))}', so nothing says what its label is. Put each "
                "class's images in a separate folder, name this one by its label's number, or pass --labels FILE."
            )
        ranks = _sorted(names).labels
        if self.user_has_said or self.known or labelling.labels == ranks:
            return labelling
        used = "the folders' numbers" if labelling.order == "numeric" else "the synsets' ImageNet indices"
        notice = (
            f"The labels of {folder} are {used}. torchvision's ImageFolder would count them from 0 in the order "
            f"{listing(list(ranks), 4)}: for that, pass --class-order sorted."
        )
        return replace(labelling, notices=(notice,))

    def for_column(self, names_by_part: Mapping[str, Collection[str]], table: Path | str) -> Labelling:
        """Label the names in a table's column, given for its "train" and "test" rows."""
        train, test = (set(names_by_part.get(part, ())) for part in ("train", "test"))
        names = train | test
        if train and not self.known and not _by_meaning(names):
            # Otherwise a class that the test rows spell differently would shift every label after it.
            spelled_as_in_training(test, train, f"The training rows of {table} have no class")
            names = train
        labelling = self.labelling(names, table)
        low, high = min(labelling.labels.values()), max(labelling.labels.values())
        as_trained = self.known and labelling.labels.items() <= self.known.items()
        if labelling.order == "numeric" and self.first is None and low > 0 and not as_trained:
            raise UsageError(
                f"The labels in {table} run from {low} to {high}, so they may count from 1. "
                "Say which number the first class has: --first-label 1 or --first-label 0."
            )
        return labelling

    def for_list(self, names: Sequence[str], source: Path | str) -> Labelling:
        """Label the classes of data that lists them in the order of its labels."""
        listed = Labelling({name: label for label, name in enumerate(names)}, len(names), "listed")
        if self.order == "listed":
            return listed
        known = self.known or {}
        unknown = [name for name in names if not respelled(name, known)]
        if self.user_has_said or not unknown or _synsets(names):
            return self.labelling(names, source)
        if not known or _by_meaning(known) or all(name == str(label) for name, label in listed.labels.items()):
            return listed  # One side has no names to compare.
        if _has_same_order(listed, known):
            notice = f"The model has no class {_quoted(unknown)}. Its other classes are in the order of {source}'s."
            return replace(listed, notices=(f"{notice} That order is used.",))
        return _matched(names, known, source, " If the model has them in the same order, pass --class-order listed.")

    @property
    def user_has_said(self) -> bool:
        return bool(self.order) or self.first is not None

    def labelling(self, names: Collection[str], source: Path | str) -> Labelling:
        if self.order == "listed":
            raise UsageError(f"--class-order listed needs data that lists its classes, and {source} does not.")
        if (self.order == "numeric" or self.first is not None) and not _are_numbers(names):
            word = next(name for name in names if not name.isdecimal())
            flag = "--class-order numeric" if self.first is None else "--first-label"
            raise UsageError(f"{flag} needs numbered classes, and {source} has '{word}'.")
        by_meaning = None if self.order == "sorted" else _by_meaning(names, self.first or 0)
        if by_meaning and min(by_meaning.labels.values()) < 0:
            raise UsageError(f"--first-label is {self.first}, but {source} has the label {min(map(int, names))}.")
        if self.known and not self.user_has_said and not (by_meaning and _has_same_meaning(by_meaning, self.known)):
            return _matched(names, self.known, source)
        return by_meaning or _sorted(names)


def labels_by_name(names: Sequence[str]) -> dict[str, int]:
    """Index a model's list of classes. In "tench, Tinca tinca", either name serves if no other class has it."""
    synonyms = [(label, word.strip()) for label, name in enumerate(names) for word in {name, *name.split(",")}]
    counts = Counter(word for _, word in synonyms)
    return {word: label for label, word in sorted(synonyms) if counts[word] == 1}


def respelled(name: str, spellings: Collection[str]) -> str | None:
    """Return the one spelling that equals `name` except for letter case, punctuation and leading zeros."""
    if name in spellings:
        return name
    alike = [other for other in spellings if _plain(other) == _plain(name)]
    return alike[0] if len(alike) == 1 else None


def spelled_as_in_training(test: Collection[str], train: Collection[str], complaint: str) -> dict[str, str]:
    """Map each test class to its name in training. `complaint` begins the message about one that is not there."""
    spellings = {name: spelling for name in test if (spelling := respelled(name, train))}
    if unknown := sorted(set(test) - spellings.keys()):
        raise UsageError(
            f"{complaint} {_quoted(unknown)}. A model cannot be tested on such a class: "
            "spell it as in training, or remove its examples."
        )
    return spellings


@cache
def _plain(name: str) -> str:
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_./:'-]", "", name.casefold())


def _quoted(names: Sequence[str]) -> str:
    return listing([repr(name) for name in names])


def _are_numbers(names: Collection[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _sorted(names: Collection[str]) -> Labelling:
    return Labelling({name: label for label, name in enumerate(sorted(names))}, len(names), "sorted")


def _by_meaning(names: Collection[str], first: int = 0) -> Labelling | None:
    """Label names that say their labels themselves: numbers, or ImageNet's synsets."""
    if _are_numbers(names):
        return Labelling({name: int(name) - first for name in names}, max(map(int, names)) + 1 - first, "numeric")
    return _synsets(names)


def _synsets(names: Collection[str]) -> Labelling | None:
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        synsets = {name: label for label, name in enumerate(ImageNetInfo().label_names())}
        if synsets.keys() >= set(names):
            return Labelling({name: synsets[name] for name in names}, len(synsets), "imagenet")
    return None


def _has_same_meaning(by_meaning: Labelling, known: Mapping[str, int]) -> bool:
    """Numbers and synsets keep their meaning for a model, unless its training gave those very names other labels."""
    in_training = _by_meaning(known)
    if in_training and in_training.order == by_meaning.order:
        return in_training.labels == known
    fits = by_meaning.order == "numeric" or max(known.values()) + 1 == _IMAGENET_CLASSES
    return fits and not by_meaning.labels.keys() & known.keys()


def _has_same_order(listed: Labelling, known: Mapping[str, int]) -> bool:
    """Say whether so many names have the model's labels that the few others can only be renamed classes."""
    found = {label: known[spelling] for name, label in listed.labels.items() if (spelling := respelled(name, known))}
    return (
        listed.classes == max(known.values()) + 1
        and all(label == known_label for label, known_label in found.items())
        and listed.classes - len(found) <= 1 + listed.classes // _CLASSES_PER_RENAMED_ONE
    )


def _matched(names: Collection[str], known: Mapping[str, int], source: Path | str, advice: str = "") -> Labelling:
    labels = {name: known[spelling] for name in sorted(names) if (spelling := respelled(name, known))}
    if unknown := sorted(set(names) - labels.keys()):
        raise UsageError(
            f"{source} has classes that the model's training does not know: {_quoted(unknown)}. Its classes are "
            f"{listing(list(known), 12)}. Rename them to these, or to their labels' numbers.{advice}"
        )
    present = set(labels.values())
    absent = list({label: name for name, label in known.items() if label not in present}.values())
    notices = (f"{source} has no class {_quoted(absent)}; the others are matched by name.",) if absent else ()
    return Labelling(labels, max(known.values()) + 1, "matched", notices)
