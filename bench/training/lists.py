"""Reading the training settings that hold lists: augmentations, frozen parts, norms and radii."""

import re
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from bench.plugins.naming import Plugin, is_own
from bench.settings import name_or_plugin, number, spelled, text
from bench.threats import norm_name

AUGMENTATIONS = ("resized-crop", "randaugment", "crop", "flip", "light", "mixup", "cutmix")  # They apply in this order.
_Item = TypeVar("_Item")


class Listed(str, Generic[_Item]):
    """A parsed list. It is stored and compared as its one spelling, and code reads its `items`."""

    items: tuple[_Item, ...]


def _listed(items: Iterable[_Item], spelling: str) -> Listed[_Item]:
    listed: Listed[_Item] = Listed(spelling)
    listed.items = tuple(items)
    return listed


def items_of(value: Any) -> list[Any]:
    """Flatten a list, or split text at its commas."""
    if isinstance(value, list | tuple):
        return [item for part in value for item in items_of(part)]
    if not isinstance(value, str) or isinstance(value, Plugin):
        return [value]
    items: list[str] = []
    for word in value.split(","):
        if items and _continues_a_plugin(items[-1], word):
            items[-1] += f",{word}"
        elif word.strip():
            items.append(word)
    return [item.strip() for item in items]


def _continues_a_plugin(before: str, word: str) -> bool:
    """A plug-in's parameters are separated by commas too, and their values may be lists."""
    open_brackets = before.count("[") + before.count("(") - before.count("]") - before.count(")")
    return open_brackets > 0 or re.match(r"\s*\w+\s*=", word) is not None


def augmentations(value: Any) -> str | tuple[str, ...]:
    """Return the built-in names as one list, followed by each plug-in. A single part stands alone, in no tuple."""
    parse = name_or_plugin("none", "crop-flip", *AUGMENTATIONS, randomresizedcrop="resized-crop")
    items = [parse(item) for item in items_of(value)]
    if not items or ("none" in items and len(set(items)) > 1):
        raise ValueError("Give none, or a list such as crop,flip,cutmix.")
    if "crop-flip" in items:
        items += ["crop", "flip"]
    parts: list[str] = [item for item in items if is_own(item)]
    if names := [name for name in ("none", *AUGMENTATIONS) if name in items]:
        parts.insert(0, _listed(names, "crop-flip" if names == ["crop", "flip"] else ",".join(names)))
    return parts[0] if len(parts) == 1 else tuple(parts)


def built_in_augmentations(parsed: str | tuple[str, ...] | None) -> set[str]:
    """Return the built-in names in a value that `augmentations` gave."""
    first = parsed[0] if isinstance(parsed, tuple) else parsed
    return set(first.items) if isinstance(first, Listed) else set()


def patterns(value: Any) -> Listed[str]:
    names = sorted({text(item) for item in items_of(value)})
    return _listed(names, text(",".join(names)))


def norms(value: Any) -> str:
    """One norm is plain text, and several are a list."""
    names = [norm_name(item) for item in items_of(value)]
    if not names or len(set(names)) < len(names):
        raise ValueError("Name each norm once, as in l1,linf.")
    return names[0] if len(names) == 1 else _listed(names, ",".join(names))


def radii(value: Any) -> Listed[tuple[str, float]]:
    """Read pairs of a norm and its radius, such as linf=8/255,l1=12."""
    pairs = []
    for item in str(value).split(","):
        norm, _, radius = item.partition("=")
        pairs.append((norm_name(norm), number(above=True)(radius)))
    return _listed(pairs, ",".join(f"{norm}={spelled(radius)}" for norm, radius in pairs))
