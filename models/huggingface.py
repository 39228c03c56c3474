"""Hugging Face image classifiers, through transformers. No code from the hub or from a model's folder is run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bench.errors import ModelError
from bench.models.image_format import ImageFormat, import_transformers, processed
from bench.models.model_source import ModelSource
from bench.models.normalization import NONE, Normalization
from bench.models.state_dicts import Weights, copy_what_fits
from bench.wording import cause, listing

_CONFIG_KEY = "_extra_state"
# These can name code or files, or differ between two copies of one model.
_NOT_THE_ARCHITECTURE = re.compile(r"^_|implementation|auto_map|quantization|^transformers_|^label2id$|dtype$")


class HuggingFaceNetwork(nn.Module):
    """Gives bare logits. Its state holds its configuration, so that a checkpoint opens without the hub."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=x).logits
        return logits

    def get_extra_state(self) -> Tensor:
        text = json.dumps(_architecture(json.loads(self.model.config.to_json_string(use_diff=False))), sort_keys=True)
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """The configuration was read before the network was built."""

    def with_classes(self, classes: int) -> "HuggingFaceNetwork":
        """The same backbone under a fresh head."""
        fresh = _fresh(_config(self.model.config.to_dict(), classes))
        copy_what_fits(self.model, fresh, keep=lambda key: not _in_head(key))
        return HuggingFaceNetwork(fresh)


def open_hf_model(name: str) -> ModelSource:
    """`name` is on the hub, or a folder."""
    with _quietly(f"load {name}") as transformers:
        place = _place(name)
        config = _config(_settings(place))
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        image_format, normalization = _preprocessing(processor, name)
        model, missing, _ = _filled(config, place)
    if lost := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
        raise ModelError(f"{name} has no weights for {listing(lost, 3)}.")
    names = [config.id2label[label] for label in range(config.num_labels)]
    network, short = HuggingFaceNetwork(model), Path(place).resolve().name
    return ModelSource(
        short,
        lambda shape, classes, images: (network, f"hf:{short if Path(place).is_dir() else name}"),
        normalization=normalization,
        image_format=image_format,
        class_names=None if missing or names[0] == "LABEL_0" else names,
        pretrained=True,
        has_head=not missing,
    )


def is_hf_folder(path: Path) -> bool:
    """Say whether transformers saved a model and its image processor there."""
    return (path / "config.json").is_file() and (path / "preprocessor_config.json").is_file()


def hf_image_format(name: str) -> ImageFormat:
    with _quietly(f"load {name}") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(_place(name), trust_remote_code=False)
        return _preprocessing(processor, name)[0]


def fresh_hf_network(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    with _quietly(f"build {name}"):
        settings = _settings(_place(name))
        size = shape[1] if shape[1] == shape[2] else list(shape[1:])
        fitted = {key: value for key, value in (("num_channels", shape[0]), ("image_size", size)) if key in settings}
        return HuggingFaceNetwork(_fresh(_config(settings | fitted, classes)))


def holds_hf_network(weights: Weights) -> bool:
    stored = weights.get(_CONFIG_KEY)
    return isinstance(stored, Tensor) and stored.dtype == torch.uint8 and b'"model_type"' in stored.numpy().tobytes()


def filled_hf_network(name: str, weights: Weights, file: Path) -> nn.Module:
    """By the configuration among the weights; `name` is looked up only if there is none."""
    with _quietly(f"load {file}"):
        if holds_hf_network(weights):
            config = _config(json.loads(weights[_CONFIG_KEY].numpy().tobytes()))
            weights = {key.removeprefix("model."): value for key, value in weights.items() if key != _CONFIG_KEY}
        else:
            settings = _settings(_place(name))
            heads = [len(value) for key, value in weights.items() if _in_head(key) and value.ndim == 2]
            config = _config(settings, heads[-1] if heads else None)
        model, missing, extra = _filled(config, None, state_dict=weights)
    if missing or extra:
        problems = "; ".join(
            f"{kind}: {listing(keys)}" for kind, keys in (("missing", missing), ("extra", extra)) if keys
        )
        raise ModelError(f"{file} does not fit hf:{name}; {problems}.")
    return HuggingFaceNetwork(model)


def _in_head(key: str) -> bool:
    return bool(re.match(r"\w*(classifier|head)\w*\.", key))


def _place(name: str) -> str:
    folder = Path(name).expanduser()
    if not name or (not folder.is_dir() and name.startswith((".", "/", "~"))):
        raise ModelError(f"hf:{name} names neither a folder nor a model on the hub.")
    return str(folder) if folder.is_dir() else name


def _settings(place: str) -> dict[str, Any]:
    return dict(import_transformers().AutoConfig.from_pretrained(place, trust_remote_code=False).to_dict())


def _architecture(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _architecture(value) for key, value in settings.items() if not _NOT_THE_ARCHITECTURE.search(str(key))}


def _config(settings: dict[str, Any], classes: int | None = None) -> Any:
    transformers, kind = import_transformers(), settings["model_type"]
    if kind == "timm_wrapper":
        raise ModelError("This is a model of timm's: write timm:NAME in place of hf:timm/NAME.")
    config = transformers.AutoConfig.for_model(**_architecture(settings))
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ModelError(f"transformers has no image classifier of the type {kind}.")
    if classes:
        config.id2label = {label: f"LABEL_{label}" for label in range(classes)}
    return config


def _fresh(config: Any) -> Any:
    return import_transformers().AutoModelForImageClassification.from_config(config, trust_remote_code=False)


def _filled(config: Any, place: str | None, **options: Any) -> tuple[Any, list[str], list[str]]:
    """With the missing and the extra keys. The library's loader knows how its key names have changed."""
    with torch.device("meta"):
        kind = type(_fresh(config))
    model, report = kind.from_pretrained(place, config=config, dtype=torch.float32, output_loading_info=True, **options)
    return model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def _preprocessing(processor: Any, name: str) -> tuple[ImageFormat, Normalization]:
    """The processor resizes and crops. The rest of its work must be a normalisation, which joins the model."""
    normalization = NONE
    if getattr(processor, "do_normalize", False):
        normalization = Normalization(*(tuple(np.ravel(part)) for part in (processor.image_mean, processor.image_std)))
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (normalization.mean, normalization.std))
    wide, tall = (Image.new("RGB", size, (250, 120, 10)) for size in ((400, 300), (300, 400)))
    pixels, theirs = processed(processor, wide), processor(tall, return_tensors="pt")["pixel_values"][0]
    same = pixels.shape == theirs.shape and torch.allclose((pixels / 255 - mean) / std, theirs, atol=1e-4)
    if not same or pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].tolist() != [250, 120, 10]:
        raise ModelError(
            f"The image processor of {name} does more than resize, crop and normalise RGB images. "
            "Wrap the model in a module that takes pixels in [0, 1], and give it as FILE.py:callable."
        )
    settings = json.loads(processor.to_json_string()) | {"image_processor_type": type(processor).__name__}
    channels, height, width = pixels.shape
    # What comes closest to it, for other sizes.
    edge = settings["size"].get("shortest_edge")
    fraction = settings.get("crop_pct") or min(1.0, height / (edge or settings["size"].get("height") or height))
    interpolation = "bicubic" if settings.get("resample") == Image.Resampling.BICUBIC else "bilinear"
    mode = "center" if edge else "squash"
    description = json.dumps(_architecture(settings), sort_keys=True)
    return ImageFormat((channels, height, width), fraction, interpolation, mode, processor=description), normalization


@contextmanager
def _quietly(task: str) -> Iterator[Any]:
    """transformers would print a report of the keys, which we check ourselves."""
    transformers = import_transformers()
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"transformers could not {task} ({cause(error)}).") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
