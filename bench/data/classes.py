"""From the names of class folders to labels."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.errors import UsageError
from bench.wording import listing


@dataclass(frozen=True)
class Labelling:
    labels: dict[str, int]
    classes: int
    order: str  # "numeric", "imagenet", "sorted", or "matched" to the names that a model was trained with
    notice: str | None = None


def labelling(names: Collection[str], order: str | None, known: Mapping[str, int] | None, folder: Path) -> Labelling:
    """`order` is the user's choice, which wins over `known`, the labels that these names had in training."""
    if order == "numeric" and not _are_numbers(names):
        word = next(name for name in names if not name.isdecimal())
        raise UsageError(f"--class-order numeric needs numbered folders, and {folder} has '{word}'.")
    own = None if order == "sorted" else _by_meaning(names)
    if known and not order and not (own and _same_meaning(own, known)):
        return _matched(names, known, folder)
    if own is None and not order and len(names) == 1:
        raise UsageError(
            f"{folder} holds one class folder, '{next(iter(names))}', so nothing says what its label is. "
            "Put each class's images in a folder of its own, or name this one by its label's number."
        )
    ranks = {name: label for label, name in enumerate(sorted(names))}
    if own is None:
        return Labelling(ranks, len(ranks), "sorted")
    if order or known or own.labels == ranks:
        return own
    used = "the folders' numbers" if own.order == "numeric" else "the synsets' ImageNet indices"
    notice = (
        f"The labels of {folder} are {used}. torchvision's ImageFolder would count them from 0 in the order "
        f"{listing(list(ranks), 4)}: for that, pass --class-order sorted."
    )
    return Labelling(own.labels, own.classes, own.order, notice)


def respelled(name: str, spellings: Collection[str]) -> str | None:
    """The one spelling that is `name` but for letter case, punctuation and leading zeros."""
    if name in spellings:
        return name
    alike = [other for other in spellings if _plain(other) == _plain(name)]
    return alike[0] if len(alike) == 1 else None


def _plain(name: str) -> str:
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_./:'-]", "", name.casefold())


def _are_numbers(names: Collection[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _by_meaning(names: Collection[str]) -> Labelling | None:
    """For names that are labels themselves."""
    if _are_numbers(names):
        return Labelling({name: int(name) for name in names}, max(map(int, names)) + 1, "numeric")
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        synsets = {name: label for label, name in enumerate(ImageNetInfo().label_names())}
        if synsets.keys() >= set(names):
            return Labelling({name: synsets[name] for name in names}, len(synsets), "imagenet")
    return None


def _same_meaning(own: Labelling, known: Mapping[str, int]) -> bool:
    """Numbers are labels, unless training gave those very numbers other labels."""
    then = _by_meaning(known)
    if then and then.order == own.order:
        return then.labels == known
    return own.order == "numeric" and not own.labels.keys() & known.keys()


def _matched(names: Collection[str], known: Mapping[str, int], folder: Path) -> Labelling:
    spellings = {name: respelled(name, known) for name in sorted(names)}
    if unknown := [repr(name) for name, spelling in spellings.items() if spelling is None]:
        raise UsageError(
            f"{folder} has class folders that training does not know: {listing(unknown)}. Its classes are "
            f"{listing(list(known), 12)}. Rename the folders to these, or to their labels' numbers."
        )
    labels = {name: known[spelling] for name, spelling in spellings.items() if spelling}
    absent = [repr(name) for name in known if name not in spellings.values()]
    notice = f"{folder} has no class {listing(absent)}; the others are matched by name." if absent else None
    return Labelling(labels, max(known.values()) + 1, "matched", notice)
