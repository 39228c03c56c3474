"""Every training setting, with its default and its meaning. `settings.py` reads and completes them."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from bench.data.settings import DataSettings
from bench.methods import METHODS, OUTER_OPTIMIZERS, Parameter, all_parameters
from bench.plugins.naming import Plugin, plugin_from
from bench.settings import choice, name_or_plugin, number, setting, switch, text, whole
from bench.threats import DEFAULT_NORM, THREATS
from bench.threats.settings import ThreatSettings
from bench.training import lists
from bench.training.lists import AUGMENTATIONS, Listed

# The headings under which --help lists the settings.
_METHOD, _THREAT, _DATA, _OPTIMISATION, _RUNNING = "method", "threat", "data", "optimisation", "running"
_Settings = TypeVar("_Settings")


def _own_loop(value: Any) -> Plugin:
    plugin = plugin_from(value)
    if "seed" in plugin.parameters:
        raise ValueError("The loop gets the run's seed. Set that with --seed.")
    return plugin


def _with_method_parameters(settings: type[_Settings]) -> type[_Settings]:
    """Add a field for each parameter that a method or an outer optimiser declares."""
    for name, parameter in all_parameters().items():
        meaning = parameter.meaning
        if parameter.default is not None and parameter.parse is not switch:
            meaning += f" ({_defaults_in_words(parameter)})"
        settings.__annotations__[name] = Any
        setattr(settings, name, setting(None, parameter.parse, meaning, parameter.group))
    return settings


def _defaults_in_words(usual: Parameter) -> str:
    defaults = [f"{usual.default:g}"]
    for name, method in METHODS.items():
        for parameter in method.parameters:
            if parameter.name == usual.name and parameter.default != usual.default:
                defaults.append(f"{name}: {parameter.default:g}")
    return "; ".join(defaults)


@dataclass(frozen=True)
@_with_method_parameters
class TrainingFields(DataSettings, ThreatSettings):
    """A setting that is None is filled in by `train_settings`, or stays None if this run does not read it."""

    method: str = setting(
        "at",
        name_or_plugin(*METHODS, vanilla="at", vanillaat="at"),
        f"{', '.join(METHODS)}, or FILE.py:callable",
        _METHOD,
    )
    inner: str = setting("pgd", name_or_plugin("pgd", "quick"), "the attack: pgd, quick or FILE.py:callable", _METHOD)
    outer: str = setting(
        "msgd", name_or_plugin(*OUTER_OPTIMIZERS), f"{', '.join(OUTER_OPTIMIZERS)} or FILE.py:callable", _METHOD
    )
    trainer: str | None = setting(
        None, _own_loop, "train by your own loop, FILE.py:callable, in place of a method and its recipe", _METHOD
    )
    label_smoothing: float | None = setting(None, number(0, 1), "smooths the built-in methods' labels (0)", _METHOD)

    norm: str = setting(
        DEFAULT_NORM, lists.norms, f"{', '.join(THREATS)}; several, such as l2,linf, alternate by batch", _THREAT
    )
    eps: float = setting(
        None,
        number(),
        "for each norm a radius, a count of pixels, a patch's side or degrees (by the data); 0 for no attack",
        _THREAT,
    )
    step: float = setting(None, number(), "PGD's step (l2: 15/255, linf: 2/255, scaled with --eps)", _THREAT)
    steps: int = setting(10, whole(1), "PGD steps in training", _THREAT)
    other_threats: Listed[tuple[str, float]] | None = setting(  # noqa: RUF009
        None, lists.radii, "the norms and radii after the first, as in linf=8/255", _THREAT
    )
    eps_warmup: float | None = setting(
        None, number(0, 1), "share of the run over which the radius rises from 0", _THREAT
    )

    data: str = setting(
        "digits", text, "digits, a torchvision name, a table, an .npz, class folders or .amat files", _DATA, path=True
    )
    train_size: int | None = setting(None, whole(1), "use N training images that stand for the whole", _DATA)
    val_size: int | None = setting(None, whole(1), "images held out to choose the best epoch (1000, ≤ a tenth)", _DATA)
    val_share: float | None = setting(
        None, number(0, 0.9, above=True), "hold out at most this share of the images", _DATA
    )
    augment: str | tuple[str, ...] | None = setting(
        None,
        lists.augmentations,
        f"none, or some of {','.join(AUGMENTATIONS)},FILE.py:callable (by the data)",
        _DATA,
        repeatable=True,
    )
    mix_alpha: float = setting(None, number(above=True), "mixup and cutmix draw their share from Beta(α, α) (1)", _DATA)
    label_noise: float = setting(0.0, number(0, 1), "share of the training labels to shuffle", _DATA)
    extra_data: str | None = setting(None, text, "an .npz or folder of further training images", _DATA, path=True)
    extra_ratio: float = setting(None, number(0, 1), "share of each batch drawn from --extra-data (0.7)", _DATA)
    arch: str = setting(
        None, text, "ours, timm:NAME, torchvision:NAME, hf:NAME or FILE.py:callable (preact-resnet18)", _DATA
    )
    normalize: str | None = setting(None, text, "none (default), a name such as cifar10, or M,M,M/S,S,S", _DATA)
    init: str | None = setting(
        None, text, "fine-tune from this checkpoint, run folder, or pretrained timm:NAME or hf:NAME", _DATA, path=True
    )

    epochs: int = setting(200, whole(1), "passes over the training set", _OPTIMISATION)
    batch_size: int = setting(128, whole(1), "examples per update, over all processes", _OPTIMISATION)
    optimizer: str = setting(
        "sgd",
        name_or_plugin("sgd", "adam", "adamw", "muon"),
        "sgd, adam, adamw, muon or FILE.py:callable",
        _OPTIMISATION,
    )
    lr: float = setting(
        None, number(above=True), "full learning rate (sgd: 0.1, muon: 0.03, else 0.001)", _OPTIMISATION
    )
    momentum: float = setting(0.9, number(0, 0.9999), "SGD's and Muon's momentum, Adam's β₁", _OPTIMISATION)
    weight_decay: float = setting(5e-4, number(), "added to the gradient; adamw and muon decouple it", _OPTIMISATION)
    schedule: str = setting(
        "step",
        name_or_plugin("step", "cosine", "linear", "one-cycle", "constant", "delayed-cosine", onecycle="one-cycle"),
        "step (÷10 at a half and three quarters), cosine, linear, one-cycle, constant, "
        "delayed-cosine or FILE.py:callable",
        _OPTIMISATION,
    )
    warmup: float | None = setting(
        None, number(0, 1), "share of the run over which the rate rises from 0", _OPTIMISATION
    )
    freeze: Listed[str] | None = setting(  # noqa: RUF009
        None,
        lists.patterns,
        "parts that stay as they are: names such as layer1 or blocks.*.attn, backbone, batchnorm",
        _OPTIMISATION,
        repeatable=True,
    )
    backbone_lr_ratio: float | None = setting(
        None, number(above=True), "all but the last layer learn at this share of the rate (1)", _OPTIMISATION
    )
    init_head: str | None = setting(
        None,
        choice("probe", "plain"),
        "with --init, probe starts a new head from a logistic regression on the frozen features (plain)",
        _OPTIMISATION,
    )
    ema: float | None = setting(
        None, number(0, 0.99999), "average the weights with this decay, such as 0.995", _OPTIMISATION
    )
    seed: int = setting(0, whole(), "fixes the initial weights, data order and attacks", _OPTIMISATION)

    keep_every: int | None = setting(
        None, whole(1), "also keep the weights of every Nth epoch", _RUNNING, affects="nothing"
    )
    diagnostics: bool = setting(False, switch, "record per-example gradient norms under MSGD too", _RUNNING)
    trust_code: bool = setting(False, switch, "run the code that --init's file names", _RUNNING, affects="nothing")
    tensorboard: bool = setting(False, switch, "also log to TensorBoard", _RUNNING, affects="nothing")
    device: str | None = setting(
        None, text, "cpu, cuda, cuda:N or mps (the best there is)", _RUNNING, affects="nothing"
    )
    capture: bool = setting(
        False, switch, "let a GPU replay your own code as a graph, skipping its Python", _RUNNING, affects="nothing"
    )
    plain: bool = setting(False, switch, "turn the speed tuning off", _RUNNING, affects="nothing")


# These settings describe the built-in loop, so a run with a --trainer has none of them.
RECIPE_SETTINGS = frozenset(
    {field.name for field in fields(TrainingFields) if field.metadata["group"] in (_METHOD, _OPTIMISATION)}
    | {*all_parameters(), "eps_warmup", "augment", "mix_alpha", "extra_ratio", "arch", "normalize"}
    | {"keep_every", "diagnostics", "tensorboard"}
) - {"trainer", "seed"}
