"""What people call the parts of a data set, in array, folder and file names."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

PART_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}


def part_for_testing(parts: Mapping[str, T]) -> T | None:
    """Validation data stands in where there is no test data, as with ImageNet."""
    return parts.get("test", parts.get("val"))
