"""Which of several outside checkpoints are seeds of one leaderboard row, as far as their paths tell."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from bench.leaderboards.checkpoints import grouped

_SEED = re.compile(r"[-_. ]?seed[-_= ]?(\d+)", re.IGNORECASE)
# Files that differ in such words come from one training. As seeds they would hide how much trainings differ.
_SNAPSHOT = re.compile(
    r"(?<![a-z])(?:best|last|latest|final|ema|swa|epoch|ep|step|iter|iteration|checkpoint|ckpt)(?![a-z])[-_= ]?\d*",
    re.IGNORECASE,
)


def rows_of(models: Sequence[Path]) -> dict[Path, str]:
    """Name the row of each model that is a seed. The paths are absolute, and a model that is left out stands alone.

    Files from several folders give a row for each folder. Otherwise, paths that differ only in a part such as
    "seed2" give one row.
    """
    if len(models) < 2:
        return {}
    root = Path(os.path.commonpath([model.parent for model in models]))
    by_folder = grouped(models, lambda model: model.parent)
    rows: dict[Path, str] = {}
    # One file from each of several folders is known by its own name, unless names repeat.
    if len(by_folder) > 1 and (len(by_folder) < len(models) or len({model.name for model in models}) < len(models)):
        for folder, files in by_folder.items():
            if not _SEED.search(folder.name) and _could_be_seeds([file.stem for file in files]):
                rows |= dict.fromkeys(files, folder.name if folder == root else folder.relative_to(root).as_posix())
    return rows | _rows_by_seed_number([model for model in models if model not in rows], root)


def _could_be_seeds(names: list[str]) -> bool:
    numbers = [int(seed[1]) for name in names if (seed := _SEED.search(name))]
    if numbers:
        return len(set(numbers)) == len(names)
    return len({tuple(_SNAPSHOT.findall(name)) for name in names}) == 1


def _rows_by_seed_number(models: list[Path], root: Path) -> dict[Path, str]:
    """Name each row by what is left of the path without the seed, and without a file name that all share."""
    left = {}
    for model in models:
        parts = (model.with_suffix("") if model.is_file() else model).relative_to(root).parts
        if any(map(_SEED.search, parts)):
            left[model] = [_SEED.sub("", part).strip("-_. ") for part in parts]
    share_a_name = len({parts[-1] for parts in left.values()}) == 1
    names = {
        model: "/".join(filter(None, parts[:-1] if share_a_name and len(parts) > 1 else parts)) or root.name
        for model, parts in left.items()
    }
    return {model: name for name, same in grouped(names, names.__getitem__).items() if len(same) > 1 for model in same}
