"""Finding and opening Parquet files and saved Hugging Face data sets, without importing torch."""

import glob
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.data.file_names import image_files
from bench.data.split_names import mentions_split
from bench.errors import UsageError
from bench.wording import cause

_NUMBERED_OF = re.compile(r"(?P<name>.*?)[-_.]?(?P<number>\d+)-of-(?P<count>\d+).*")  # As in train-001-of-003.
_NUMBERED = re.compile(r"(?P<name>.*?)[-_.]?(?P<number>\d+)")  # As in train_1.
_FOOTER_BYTES = 65536


def is_hub_data(path: Path) -> bool:
    """Say whether this is a Parquet file, a folder of them, or a folder that `save_to_disk` wrote."""
    return _is_saved(path) or bool(_parquet_files(path))


def hub_splits(path: Path) -> dict[str, Any]:
    """Open each split with the `datasets` library. Data that is not divided is one split with no name."""
    try:
        import datasets
    except ImportError as error:
        raise UsageError(
            f'{path} needs the datasets library: run `pip install ".[hf]"` in a clone of bench.'
        ) from error
    shards = {} if _is_saved(path) else _shards_by_split(path)
    try:
        if not shards:
            saved = datasets.load_from_disk(str(path.resolve()))
            return dict(saved) if isinstance(saved, dict) else {"": saved}
        cache = Path(datasets.config.HF_DATASETS_CACHE, "bench")
        return {
            name: datasets.Dataset.from_parquet(
                [glob.escape(str(file)) for file in files], cache_dir=str(cache / _cache_key(files))
            )
            for name, files in shards.items()
        }
    except Exception as error:
        raise UsageError(f"Could not read {path} ({cause(error.__cause__ or error)}).") from error


def image_columns(table: Any) -> list[str]:
    """Return the titles of the columns that hold image files, which the library stores as bytes and a path."""
    return _image_titles(table.data.schema)


def holds_images(file: Path) -> bool:
    """Say whether a Parquet file has a column of image files. Any other file, or a damaged one, has none."""
    if file.suffix.lower() != ".parquet":
        return False
    from pyarrow import ArrowException, parquet

    try:
        return bool(_image_titles(parquet.read_schema(file)))
    except (OSError, ArrowException):
        return False


def _image_titles(schema: Any) -> list[str]:
    return [
        column.name
        for column in schema
        if {part.name for part in column.flatten()} == {f"{column.name}.bytes", f"{column.name}.path"}
    ]


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def _parquet_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    # Beside image files, a Parquet file is only a table about them, unless it is in the hub's folder data/.
    pattern = "data/*.parquet" if next(image_files(path), None) else "**/*.parquet"
    return sorted(file for file in path.glob(pattern) if not file.name.startswith("."))


def _shards_by_split(path: Path) -> dict[str, list[Path]]:
    """A split is named by its files, as in data/test-00000-of-00002.parquet, or by its folder, as in test/0.parquet."""
    if not path.is_dir():
        return {"": [path]}
    series = defaultdict(list)
    for file in _parquet_files(path):
        numbered = _NUMBERED_OF.fullmatch(file.stem) or _NUMBERED.fullmatch(file.stem)
        series[file.parent, numbered["name"] if numbered else file.stem, bool(numbered)].append(file)
    names: dict[Path, str] = {}
    for (_, name, is_numbered), files in series.items():
        are_shards = is_numbered and _are_all_shards(files)
        names |= {file: name if are_shards else file.stem for file in files}
    several_folders = len({file.parent for file in names}) > 1
    named_by_files = any(map(mentions_split, names.values()))
    splits = defaultdict(list)
    for file, name in names.items():
        folders = file.parent.relative_to(path).parts
        words = [folder for folder in folders if several_folders or mentions_split(folder)]
        if named_by_files and name not in words:
            words.append(name)
        splits["/".join(filter(None, words))].append(file)
    return splits


def _are_all_shards(files: Sequence[Path]) -> bool:
    """Say whether numbered files are the shards of one split, unlike test_2019 and test_2020. Refuse a gap."""
    stated = [_NUMBERED_OF.fullmatch(file.stem) for file in files]
    numbers = sorted(int(re.findall(r"\d+", file.stem.partition("-of-")[0])[-1]) for file in files)
    counts = {int(match["count"]) for match in stated if match}
    if not counts and numbers[0] > 1:
        return False
    if len(counts) > 1 or len(set(numbers)) < len(numbers):
        raise UsageError(f"{files[0].parent} holds shards of several versions of {files[0].name}. Keep one version.")
    count = counts.pop() if counts else numbers[-1] - numbers[0] + 1
    if len(files) < count:
        first = 1 if numbers[-1] == count else 0
        missing = next(number for number in range(first, first + count) if number not in numbers)
        raise UsageError(
            f"Shard {missing} is missing beside {files[0]}: there are {len(files)} of {count}. Fetch the rest."
        )
    return True


def _cache_key(files: Sequence[Path]) -> str:
    """The library's own key is a file's path and date, which a replaced file may share.

    The time of the last change to its inode cannot be copied, and its footer sums up its content.
    """
    sha = hashlib.sha256()
    for file in files:
        status = file.stat()
        sha.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        with file.open("rb") as content:
            content.seek(max(0, status.st_size - _FOOTER_BYTES))
            sha.update(content.read())
    return sha.hexdigest()[:16]
