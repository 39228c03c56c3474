"""Which files hold someone else's weights, when they come as a folder or in several shards."""

import json
import re
from pathlib import Path

from bench.errors import ModelError
from bench.wording import cause, listing

_INDEX = ".index.json"
# As in model-00002-of-00005.safetensors, which is how Hugging Face's libraries name them.
_SHARD = re.compile(r"(?P<name>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.safetensors|\.bin)")
# What marks a folder as one model, in order of preference.
_MODEL_FILES = (
    f"*.safetensors{_INDEX}",
    "model.safetensors",
    "*-?????-of-?????.safetensors",
    f"*.bin{_INDEX}",
    "pytorch_model.bin",
)


def is_model_folder(path: Path) -> bool:
    """Say whether `path` is a folder with one model's weights, as Hugging Face's libraries and timm save it."""
    return path.is_dir() and any(any(path.glob(pattern)) for pattern in _MODEL_FILES)


def weight_files(path: Path) -> list[Path]:
    """List the files that hold the weights. `path` is a model's folder, an index of shards, a shard or a whole file."""
    if is_model_folder(path):
        return _files_in_folder(path)
    if path.name.endswith(_INDEX):
        shards = _shards_in_index(path)
    elif (shard := _SHARD.fullmatch(path.name)) and path.exists():
        numbers = range(1, int(shard["count"]) + 1)
        shards = [path.with_name(f"{shard['name']}-{n:05}-of-{shard['count']}{shard['suffix']}") for n in numbers]
    else:
        return [path]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise ModelError(
            f"{path.parent} lacks {len(missing)} of the model's {len(shards)} shards: {listing(missing, 3)}. "
            "Download or copy what is missing."
        )
    return shards or [path]


def _files_in_folder(folder: Path) -> list[Path]:
    for pattern in _MODEL_FILES:
        # A Mac leaves a hidden twin of each file on other file systems.
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        models = {_SHARD.sub(r"\g<name>", path.name): path for path in found}
        if len(models) > 1:
            raise ModelError(f"{folder} holds several models: {listing(list(models))}. Give the file of one.")
        if found:
            return weight_files(found[0])
    raise ModelError(f"{folder} holds no weights.")


def _shards_in_index(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        elsewhere = [name for name in names if Path(name).name != name or name.endswith(".json")]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"Cannot read {index} as an index of shards ({cause(error)}).") from error
    if elsewhere:
        raise ModelError(f"{index} lists {elsewhere[0]}, which is no shard in its own folder.")
    return [index.with_name(name) for name in names]
