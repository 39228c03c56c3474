"""Hugging Face image classifiers, through transformers. No code from the hub or from a model's folder is run."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.errors import ModelError
from bench.models.image_format import ImageFormat
from bench.models.image_processors import import_transformers, measure_processor
from bench.models.model_source import ModelSource
from bench.models.normalization import Normalization
from bench.models.state_dicts import Weights, copy_what_fits, unfitting_keys
from bench.records.weight_folders import is_model_folder, weight_files
from bench.wording import cause, listing

_CONFIG_KEY = "_extra_state"
# These can name code or files, or differ between two copies of one model.
_NOT_THE_ARCHITECTURE = re.compile(r"^_|implementation|auto_map|quantization|^transformers_|^label2id$|dtype$")


class HuggingFaceNetwork(nn.Module):
    """A transformers model that gives bare logits. Its state holds its configuration, so a checkpoint needs no hub."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._size_of_positions = _size_of_positions(model)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        options = {}
        if self._size_of_positions and tuple(x.shape[2:]) != self._size_of_positions:
            options["interpolate_pos_encoding"] = True
        logits: Tensor = self.model(pixel_values=x, **options).logits
        return logits

    def get_extra_state(self) -> Tensor:
        text = json.dumps(_architecture(json.loads(self.model.config.to_json_string(use_diff=False))), sort_keys=True)
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """The configuration was read before the network was built."""

    def with_classes(self, classes: int) -> "HuggingFaceNetwork":
        """Return the same backbone under a fresh head."""
        fresh = _fresh(_config(self.model.config.to_dict(), classes))
        copy_what_fits(self.model, fresh, keep=lambda key: not _in_head(key))
        return HuggingFaceNetwork(fresh)


def open_hf_model(name: str) -> ModelSource:
    """Open a model on the hub, or in a folder."""
    place = _place(name)
    if is_model_folder(Path(place)):
        weight_files(Path(place))  # This names a missing shard at once.
    with _quietly(f"load {name}"):
        config = _config(_settings(place))
        image_format, normalization = _preprocessing(name)
        model, missing, _ = _filled(config, place)
    if lost := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
        raise ModelError(f"{name} has no weights for {listing(lost, 3)}.")
    network, short_name = HuggingFaceNetwork(model), Path(place).resolve().name
    arch = f"hf:{short_name if Path(place).is_dir() else name}"
    return ModelSource(
        short_name,
        lambda shape, classes, images: (network, arch),
        normalization=normalization,
        image_format=image_format,
        class_names=None if missing else _class_names(config),
        pretrained=True,
        has_head=not missing,
    )


def is_hf_folder(path: Path) -> bool:
    """Say whether transformers saved a model and its image processor there."""
    return (path / "config.json").is_file() and (path / "preprocessor_config.json").is_file()


def hf_image_format(name: str) -> ImageFormat:
    with _quietly(f"load {name}"):
        return _preprocessing(name)[0]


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
    """Build the network by the configuration among the weights, and fill it. Without one, `name` is looked up."""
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
        raise ModelError(f"{file} does not fit hf:{name}; {unfitting_keys({'missing': missing, 'extra': extra})}.")
    return HuggingFaceNetwork(model)


def _size_of_positions(model: Any) -> tuple[int, ...] | None:
    """Give the image size of a transformer's position embeddings, if it interpolates them only when it is told to."""
    parts = [model, *model.children()]  # CLIP's classifier hands the keyword on without naming it.
    if not any("interpolate_pos_encoding" in inspect.signature(part.forward).parameters for part in parts):
        return None
    size = getattr(model.config, "vision_config", model.config).image_size
    return (size, size) if isinstance(size, int) else tuple(size)


def _in_head(key: str) -> bool:
    return bool(re.match(r"\w*(classifier|head)\w*\.", key))


def _place(name: str) -> str:
    """Give the folder that `name` is, or else the name on the hub."""
    folder = Path(name).expanduser()
    if not name or (not folder.is_dir() and name.startswith((".", "/", "~"))):
        raise ModelError(f"hf:{name} names neither a folder nor a model on the hub.")
    return str(folder) if folder.is_dir() else name


def _settings(place: str) -> dict[str, Any]:
    return dict(import_transformers().AutoConfig.from_pretrained(place, trust_remote_code=False).to_dict())


def _architecture(settings: Any) -> Any:
    """Keep only the settings that describe the network, at every depth."""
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
    """Return the model, its missing keys and the extra ones. The library's loader knows its former key names."""
    with torch.device("meta"):
        kind = type(_fresh(config))
    model, report = kind.from_pretrained(place, config=config, dtype=torch.float32, output_loading_info=True, **options)
    return model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def _preprocessing(name: str) -> tuple[ImageFormat, Normalization]:
    processor = import_transformers().AutoImageProcessor.from_pretrained(_place(name), trust_remote_code=False)
    size, normalization = measure_processor(processor)
    settings = json.loads(processor.to_json_string()) | {"image_processor_type": type(processor).__name__}
    mode = "center" if settings["size"].get("shortest_edge") else "squash"
    description = json.dumps(_architecture(settings), sort_keys=True)
    return ImageFormat(size, crop_mode=mode, processor=description), normalization


def _class_names(config: Any) -> list[str] | None:
    names = [config.id2label[label] for label in range(config.num_labels)]
    if names[0] == "LABEL_0":  # The library makes these up.
        return None
    # TensorFlow's ImageNet models, such as MobileNet, have an output before the thousand classes.
    return names[1:] if len(names) == 1001 and names[0].lower() == "background" else names


@contextmanager
def _quietly(task: str) -> Iterator[None]:
    """Turn the library's errors into ours, and silence its report of the keys, which we check ourselves."""
    logging = import_transformers().logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"transformers could not {task} ({cause(error)}).") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
