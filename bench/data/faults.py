"""Faults of the data that change what a figure means: a narrow range, and test images seen in training."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bench.data.images import ImageSplit, pixels_of
from bench.data.split import Split
from bench.data.tabular.rows import TableSplit

Record = Mapping[str, Any]

_NARROW = 0.26  # This is just above a quarter, which is what 14 bits fill of 16.
_IMAGES_TO_FIND_THE_RANGE = 500
_STANDARD_ERRORS_OF_CHANCE = 3
_HASH_BYTES = 6
_HASHES_KEPT = 2048
_USUAL_DUPLICATES = 0.0025  # Public sets repeat a few images across their splits.
# So many image files are decoded and resized in a few seconds.
_MOST_FILES = 20_000
_MOST_BYTES = 100_000_000
_MOST_VALUES = 5000 * 3 * 224 * 224
_LEAST_LEVELS = 16


def narrow_range(split: Split) -> str | None:
    """Return a warning if the values fill only the bottom of [0, 1]."""
    peak = 0.0
    for chunk in (split.spread(_IMAGES_TO_FIND_THE_RANGE) if split.streamed else split).chunks():
        if chunk.ndim == 2 and chunk.is_floating_point():
            return None  # Small floats are usual in a vector, as in TF-IDF.
        peak = max(peak, float(chunk.max()) / (255 if chunk.dtype == torch.uint8 else 1))
        if peak > _NARROW:
            return None
    return (
        f"The data fills only the bottom of its range: its largest value is {peak:.3g} ({255 * peak:.3g}/255) "
        "where white is 1, so the radius is far larger for these inputs than it looks. Rescale them to fill the range."
    )


def training_record(trained: Sequence[Split], test: Split | None) -> dict[str, Any]:
    """Describe a run's training examples, so that `seen_in_training` can find them in any later test set.

    - `smallest_hashes` are hashes of pixels, and so a random sample of the `examples`.
    - `in_test` counts the copies in the run's own test set, which `test_sha256` identifies.
    - `repeated` is the share of a table's training rows that have a copy among the others.
    - `file_hashes` is a sample of the `files` that were too many to decode, hashed as bytes.
    """
    large = [split for split in trained if isinstance(split, ImageSplit) and not quick_to_read(split)]
    counts = Counter(one for split in trained if split not in large for one in _original_hashes(split))
    hashes = set(counts)
    examples = len(hashes) + sum(map(len, large))
    for split in large:
        hashes.update(_original_hashes(split.sample(_MOST_FILES, _MOST_BYTES)))
    record: dict[str, Any] = {"examples": examples, "smallest_hashes": _packed(sorted(hashes)[:_HASHES_KEPT])}
    if isinstance(trained[0], TableSplit):
        record["repeated"] = sum(count for count in counts.values() if count > 1) / counts.total()
    if large:
        samples = [split.spread(_HASHES_KEPT) for split in large]
        file_hashes = (one[:_HASH_BYTES] for sample in samples for one in sample.for_each(sample.file_hash))
        record |= {"files": sum(map(len, large)), "file_hashes": _packed(file_hashes)}
    if test and quick_to_read(test):
        tested = _test_hashes(test)
        record |= {"test_sha256": _digest(tested), "in_test": _count_among(tested, hashes)}
    return record


def seen_in_training(record: Record, test: Split, earlier: Sequence[Record] = ()) -> str | None:
    """Return a warning if the test examples include more training examples than public data sets repeat.

    `earlier` holds the records of the runs whose weights this one started from.
    """
    tested = _test_hashes(test)
    for training in (record, *earlier):
        if copies := _copies(training, tested):
            return (
                f"{copies} of the {len(test):,} test examples were among this model's training data, which inflates "
                "its accuracy. Test on examples that training did not see."
            )
    return None


def quick_to_read(split: Split) -> bool:
    if not isinstance(split, ImageSplit):
        return True
    is_small = len(split) <= _MOST_FILES and len(split) * math.prod(split.shape) <= _MOST_VALUES
    return is_small and sum(split.file_sizes()) <= _MOST_BYTES


class _Hashes(NamedTuple):
    """The hashes under which training may have met one test example."""

    as_read: bytes  # This is taken after any resizing, with the channels that the model gets.
    original: bytes
    file: bytes | None = None


def _copies(training: Record, tested: Sequence[_Hashes]) -> str | None:
    """Say how many test examples one training met, such as "20" or "At least 3", if that is more than usual."""
    # With few columns, a new row is a copy by chance, about as often as a training row is (Good 1953).
    by_chance = training.get("repeated", 0) * len(tested)
    usual = _USUAL_DUPLICATES * len(tested) + by_chance + _STANDARD_ERRORS_OF_CHANCE * math.sqrt(by_chance)
    is_complete = "files" not in training  # Otherwise only a sample of the training images was decoded.
    if training.get("test_sha256") == _digest(tested):
        if training["in_test"] > usual:
            return f"{training['in_test']:,}" if is_complete else f"At least {training['in_test']:,}"
        if is_complete:
            return None
    for sample, whole in (("smallest_hashes", "examples"), ("file_hashes", "files")):
        kept = _unpacked(training.get(sample, ""))
        found = _count_among(tested, kept)
        if found and len(kept) >= training[whole] and found > usual:
            return f"{found:,}"
        # One copy in a sample could be one of the usual few.
        if found > 1 and found * training[whole] / len(kept) > usual:
            return f"At least {found:,}"
    return None


def _count_among(tested: Iterable[_Hashes], hashes: set[bytes]) -> int:
    return sum(not hashes.isdisjoint(example) for example in tested)


def _original_hashes(split: Split) -> list[bytes]:
    """Hash each example before any resizing, so that its hash is the same in any file format and for any model."""
    if isinstance(split, ImageSplit):
        return split.for_each(lambda index: _original_hash(pixels_of(split.image(index)).numpy()))
    return [_original_hash(example) for example in _arrays(split)]


def _test_hashes(split: Split) -> list[_Hashes]:
    if isinstance(split, ImageSplit):
        return split.for_each(partial(_hashes_of_file, split))
    return [_Hashes(_hash(example), _original_hash(example)) for example in _arrays(split)]


def _arrays(split: Split) -> Iterator[NDArray[Any]]:
    for chunk in [split.unscaled()] if isinstance(split, TableSplit) else split.chunks():
        yield from chunk.contiguous().numpy()


def _hashes_of_file(split: ImageSplit, index: int) -> _Hashes:
    image = split.image(index)
    as_read, original = split.fitted(image).numpy(), pixels_of(image).numpy()
    return _Hashes(_hash(as_read), _original_hash(original), split.file_hash(index)[:_HASH_BYTES])


def _original_hash(example: NDArray[Any]) -> bytes:
    """A grey image has the same hash with one channel and with three."""
    is_grey = example.ndim == 3 and len(example) == 3 and (example == example[0]).all()
    return _hash(example[0] if is_grey else example)


def _hash(example: NDArray[Any]) -> bytes:
    """An image has the same hash as bytes and as floats."""
    if example.ndim > 1 and example.dtype != np.uint8 and example.min() >= 0 and example.max() <= 1:
        levels = example * 255
        # At 8 bits, all scans that fill only a narrow window would look alike.
        needs_16_bits = np.ptp(levels) < _LEAST_LEVELS and not np.allclose(levels, levels.round(), rtol=0, atol=1e-4)
        example = (example * 65535).round().astype(np.uint16) if needs_16_bits else levels.round().astype(np.uint8)
    return hashlib.sha256(example.tobytes()).digest()[:_HASH_BYTES]


def _digest(tested: Iterable[_Hashes]) -> str:
    return hashlib.sha256(b"".join(sorted(example.as_read for example in tested))).hexdigest()


def _packed(hashes: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(hashes)).decode()


def _unpacked(text: str) -> set[bytes]:
    packed = base64.b64decode(text)
    return {packed[start : start + _HASH_BYTES] for start in range(0, len(packed), _HASH_BYTES)}
