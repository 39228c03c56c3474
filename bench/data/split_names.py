"""Which of a data set's named splits is the training data, and which is the test data.

Folders, Parquet files, arrays, sheets and a table's column all name their splits, and all are chosen here.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.errors import UsageError
from bench.wording import listing

T = TypeVar("T")

# Each word for a split, with its usual spelling.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    "dev": "dev",
}
_STAND_INS = ("val", "eval", "dev")  # These serve where there is no test split, as with ImageNet.


def words_in(name: str) -> list[str]:
    """Cut a name such as `test_ood` or `PublicTest` into lower-case words."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def usual_spelling(name: str) -> str:
    """Return "train" for "Training", and any other name in lower case."""
    return SPLIT_WORDS.get(name.casefold(), name.casefold())


def mentions_split(name: str) -> bool:
    return any(word in SPLIT_WORDS for word in words_in(name))


@dataclass(frozen=True)
class SplitRequest:
    """What a command asks of the data's splits."""

    needed: str = "test"  # Training needs "train".
    test_name: str | None = None  # This is --test-split.

    def choose(self, splits: Mapping[str, T], source: Path | str) -> tuple[dict[str, T], list[str]]:
        """Take the splits that have one possible reading, and ask about a needed one that has not.

        Return them under "train" and "test", with notices for the user. A lone split whose name says nothing is
        whatever is needed.
        """
        meanings = _meanings(splits)
        if len(splits) == 1 and not any(meanings.values()) and not self.test_name:
            return {self.needed: next(iter(splits.values()))}, []
        test = self._test_name(meanings, source)
        train = self._train_name({name: meaning for name, meaning in meanings.items() if name != test}, source)
        chosen = {part: name for part, name in (("train", train), ("test", test)) if name is not None}
        if not chosen:
            raise UsageError(f"{source} has the splits {_quoted(splits)}. Call one 'train', or pass --test-split NAME.")
        notices = []
        if left_out := [name for name in splits if name not in chosen.values()]:
            used = " and ".join(f"'{name}' is the {part} split" for part, name in chosen.items())
            notices.append(f"In {source}, {used}. Left out: {_quoted(left_out)} (see --test-split).")
        return {part: splits[name] for part, name in chosen.items()}, notices

    def _test_name(self, meanings: Mapping[str, str | None], source: Path | str) -> str | None:
        if self.test_name:
            return _named(self.test_name, meanings, source)
        candidates = [name for name, meaning in meanings.items() if meaning == "test"]
        stand_ins = [name for name, meaning in meanings.items() if meaning in _STAND_INS]
        unclear = [name for name, meaning in meanings.items() if not meaning and "train" not in _split_words(name)]
        # Validation data does not stand in while a split such as test_ood may be meant.
        candidates = candidates or stand_ins + [name for name in unclear if "test" in _split_words(name)]
        if len(candidates) == 1 and meanings[candidates[0]]:
            return candidates[0]
        if (candidates or unclear) and self.needed == "test":
            raise UsageError(
                f"{source} has the splits {_quoted(meanings)}, and it is not clear which is the test data. "
                f"Name it, as in --test-split '{(candidates or unclear)[0]}'."
            )
        return None

    def _train_name(self, meanings: Mapping[str, str | None], source: Path | str) -> str | None:
        """Find the training split among `meanings`, from which the test split has been removed."""
        candidates = [name for name, meaning in meanings.items() if meaning == "train"]
        if len(candidates) == 1:
            return candidates[0]
        unclear = [name for name, meaning in meanings.items() if not meaning]
        if self.needed != "train" or not (candidates or unclear):
            return None
        if self.test_name and len(meanings) == 1 and not _split_words(unclear[0]) - {"train"}:
            return unclear[0]
        raise UsageError(
            f"{source} has the splits {_quoted(meanings)}, and it is not clear which is the training data. "
            "Call exactly one of them 'train'. If there are two in all, you can name the other with --test-split."
        )


def _named(wanted: str, names: Collection[str], source: Path | str) -> str:
    found = [wanted] if wanted in names else [name for name in names if usual_spelling(name) == usual_spelling(wanted)]
    if len(found) == 1:
        return found[0]
    present = f"Its splits are {_quoted(names)}." if any(names) else "It is not divided into splits."
    raise UsageError(f"--test-split is '{wanted}', but {source} has no split of that name. {present}")


def _meanings(names: Collection[str]) -> dict[str, str | None]:
    """Map each name to the split word that it is. Words that all share, as in seg_train and seg_test, do not count."""
    words = {name: words_in(name) for name in names}
    shared = {word for each in words.values() for word in each if all(word in other for other in words.values())}
    shared -= SPLIT_WORDS.keys()
    return {name: SPLIT_WORDS.get(" ".join(word for word in words[name] if word not in shared)) for name in names}


def _split_words(name: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in words_in(name) if word in SPLIT_WORDS}


def _quoted(names: Iterable[str]) -> str:
    return listing([f"'{name}'" for name in names])
