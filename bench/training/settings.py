"""Every training setting, its default and its meaning."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from bench.data.headers import dataset_name, example_values
from bench.data.settings import DataSettings
from bench.errors import UsageError
from bench.methods import (
    ALPHA,
    AWP_GAMMA,
    FT_RATIO,
    FT_STEPS,
    METHODS,
    OUTER_OPTIMIZERS,
    Parameter,
    all_parameters,
    method_named,
    parameters_of,
)
from bench.plugins.calling import ATTACK, LOSS, OUTER, Bound
from bench.plugins.consent import refuse_consent_in
from bench.plugins.naming import Plugin, is_own, plugin_from
from bench.records.identity import defining
from bench.records.run import RunConfig
from bench.records.upgrade import former_defaults
from bench.settings import (
    by_field_name,
    choice,
    command_line,
    name_or_plugin,
    number,
    parse_settings,
    read_toml,
    setting,
    switch,
    text,
    whole,
)
from bench.threats import DEFAULT_NORM, THREATS, Threat, make_threat
from bench.training import lists
from bench.training.lists import AUGMENTATIONS, Listed
from bench.training.presets import preset_settings

# The settings that may name a user's function, and what it is called with.
PLUGINS = {
    "method": LOSS,
    "inner": ATTACK,
    "outer": OUTER,
    "augment": ("x", "y"),
    "optimizer": ("model",),
    "schedule": ("progress",),
}
_USUAL_RATES = {"sgd": 0.1, "muon": 0.03, "adam": 1e-3}
# Stored settings have all of these, and take nothing from a default preset.
_WHOLE_RECIPE = {"epochs", "batch_size", "optimizer", "lr", "momentum", "weight_decay", "schedule"}
# At these values a setting does nothing, so it is stored as absent and the run is the same as one without it.
_NEUTRAL_VALUES = {
    "ema": 0,
    "label_smoothing": 0,
    "warmup": 0,
    "eps_warmup": 0,
    "backbone_lr_ratio": 1,
    "init_head": "plain",
}
# The headings under which --help lists the settings.
_METHOD, _THREAT, _DATA, _OPTIMISATION, _RUNNING = "method", "threat", "data", "optimisation", "running"
_Settings = TypeVar("_Settings")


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
class TrainSettings(DataSettings):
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
    label_smoothing: float | None = setting(None, number(0, 1), "smooths the built-in methods' labels (0)", _METHOD)

    norm: str = setting(
        DEFAULT_NORM, lists.norms, f"{', '.join(THREATS)}; several, such as l2,linf, alternate by batch", _THREAT
    )
    eps: float = setting(
        None, number(), "radius in pixel units, one for each norm (by the data); 0 for no attack", _THREAT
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
        "digits", text, "digits, a torchvision name, an .npz, class folders or .amat files", _DATA, path=True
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

    def value_of(self, parameter: Parameter) -> Any:
        """Return the value of a method's parameter, or None if this run does not read it."""
        return getattr(self, parameter.name)

    def held_out(self, examples: int) -> int:
        """Return how many of these training examples are kept for validation."""
        if self.val_size and not self.val_share:
            return self.val_size
        return max(1, min(self.val_size or 1000, int(examples * (self.val_share or 0.1) + 1e-9)))

    def threats(self) -> list[Threat]:
        """Return the threats that the updates take in turn."""
        others = self.other_threats.items if self.other_threats else ()
        first = make_threat(self.norm, self.eps, self.step, self.steps)
        return [first, *(make_threat(norm, eps, steps=self.steps) for norm, eps in others)]

    def pgd_is_weak(self) -> bool:
        return any(threat.pgd_is_weak for threat in self.threats())

    def validation_attack(self) -> str:
        """Name the attack under which `val_robust` is measured."""
        return "PGD-10 and a search" if self.pgd_is_weak() else "PGD-10"

    def plugins(self, name: str) -> list[Plugin]:
        """Return the user's functions that the setting `name` holds."""
        value = getattr(self, name)
        items = value if isinstance(value, tuple) else [value]
        return [plugin_from(item) for item in items if is_own(item)]

    def stretched(self) -> str | None:
        """Name what is stretched over all epochs, if anything is. Such a run cannot be lengthened."""
        if self.schedule != "constant":
            return f"{self.schedule} schedule"
        if self.warmup or self.eps_warmup:
            return "warm-up"
        return "curriculum" if method_named(self.method).curriculum else None

    def update_passes(self) -> float:
        """Estimate the work that one example takes in an average update, in the time of one forward pass.

        A backward pass that also gives the weights' gradients takes twice that time. A user's attack is taken to cost
        what PGD does.
        """
        method = method_named(self.method)
        attack = 0
        if self.eps and method.attack:
            looks_at_input = method.attack == "divergence"
            attack = 2 if self.inner == "quick" else 2 * self.steps + looks_at_input
        gradients = 1 + bool(self.value_of(AWP_GAMMA)) + is_own(self.outer)
        measuring_norms = 2 if self.value_of(ALPHA) else 0
        return attack + method.views * (3 * gradients + measuring_norms) + self._simplifying_passes()

    def _simplifying_passes(self) -> float:
        curriculum = method_named(self.method).curriculum
        if curriculum is None:
            return 0
        # The steps of ft fall along a parabola, whose mean is a third of its top. The network of nft is a guess.
        passes = 2 * self.value_of(FT_STEPS) / 3 if curriculum == "ft" else 6
        return float(passes * self.value_of(FT_RATIO))

    def words(self) -> list[str]:
        """Return the method, the attack unless it is PGD, and the outer optimiser, as a folder's name may hold them."""
        parts = [self.method, self.outer] if self.inner == "pgd" else [self.method, self.inner, self.outer]
        return [_as_part_of_a_name(part) for part in parts]

    def name(self) -> str:
        norms = "+".join(threat.norm for threat in self.threats())
        return "-".join([Path(self.data).stem, *self.words(), norms, f"seed{self.seed}"])

    def flags(self) -> dict[str, Any]:
        """Return the flags that repeat this run: the main ones, and any others that differ from their defaults."""
        flags = {name: getattr(self, name) for name in ("method", "outer", "norm", "data", "arch", "epochs", "seed")}
        usual = asdict(_completed(TrainSettings(**flags, optimizer=self.optimizer)))
        usual["step"] = make_threat(self.norm, self.eps).step
        usual["optimizer"] = TrainSettings.optimizer
        if usual["eps"] != make_threat(self.norm).eps:
            usual["eps"] = None  # It is spelled out, since whoever reads the command may not know the data's radius.
        flags |= {name: value for name, value in defining(self).items() if value != usual[name]}
        if _is_pretrained(self.init):
            flags["preset"] = "none"
        return flags

    def command(self, **more: str) -> str:
        return command_line(["bench", "train"], self.flags() | more)


def _as_part_of_a_name(value: str) -> str:
    if not is_own(value):
        return value
    plugin = plugin_from(value)
    words = [plugin.name, *(f"{key}{parameter}" for key, parameter in plugin.parameters.items())]
    return re.sub(r"[^\w.-]+", "_", "_".join(words))[:60]


def train_settings(given: Mapping[str, Any]) -> TrainSettings:
    """Check the settings and fill in the defaults."""
    return _completed(_parsed(given)[0])


def with_former_defaults(given: Mapping[str, Any], configs: Iterable[RunConfig]) -> dict[str, Any]:
    """`given`, and under it the defaults with which these runs began, where they have changed since."""
    given = layered(given)
    preset = str(given.get("preset", ""))
    former = former_defaults(configs, train_settings(given).norm, preset)
    if former and preset:
        return layered(preset_settings(preset, given) | former | given | {"preset": "none"})
    return former | given


def _is_pretrained(init: object) -> bool:
    return str(init).strip().lower().startswith(("timm:", "hf:", "robustbench:"))


def _parsed(given: Mapping[str, Any]) -> tuple[TrainSettings, list[str]]:
    """Parse the settings, and hand each key such as `method.share` to its plug-in.

    Also return those of such keys that no plug-in takes.
    """
    values = layered(given)
    fine_tunes = _is_pretrained(values.get("init")) and not values.keys() >= _WHOLE_RECIPE
    preset = values.pop("preset", "fine-tune" if fine_tunes else "none")
    values |= preset_settings(str(preset), values)
    for_plugins = {key: values.pop(key) for key in list(values) if "." in key and key.partition(".")[0] in PLUGINS}
    settings = parse_settings(TrainSettings, _with_one_norm(values))
    untaken = []
    for key, value in for_plugins.items():
        name, _, keyword = key.partition(".")
        takers = [plugin for plugin in settings.plugins(name) if Bound(plugin, PLUGINS[name]).takes(keyword)]
        if not takers:
            untaken.append(key)
            continue
        changed = {plugin: plugin.given({keyword: value}) for plugin in takers}
        before = getattr(settings, name)
        after: Any = tuple(changed.get(item, item) for item in before) if isinstance(before, tuple) else changed[before]
        settings = replace(settings, **{name: after})
    return settings, untaken


def _with_one_norm(values: dict[str, Any]) -> dict[str, Any]:
    """Of several norms and their radii, keep the first in the table's order. The rest become `other_threats`."""
    about = parse_settings(TrainSettings, {key: values.get(key) for key in ("norm", "data", "image_size", "init")})
    if not isinstance(about.norm, Listed):
        return values
    norms = about.norm.items
    radii = [parse_settings(TrainSettings, {"eps": eps}).eps for eps in lists.items_of(values.get("eps", []))]
    if radii == [0]:
        return values | {"norm": norms[0]}
    if (radii and len(radii) != len(norms)) or 0 in radii or values.keys() & {"step", "other_threats"}:
        raise UsageError(
            f"With --norm {about.norm}, --eps takes one radius above 0 for each norm, in that order and with commas "
            "between. Each PGD step follows from its radius, so leave --step out."
        )
    radius_of = dict(zip(norms, radii or [_usual_radius(about, norm) for norm in norms], strict=True))
    first, *others = (norm for norm in THREATS if norm in radius_of)
    other_threats = ",".join(f"{norm}={radius_of[norm]}" for norm in others)
    return values | {"norm": first, "eps": radius_of[first], "other_threats": other_threats}


def _usual_radius(settings: TrainSettings, norm: str) -> float:
    side = settings.image_size
    may_be_image_files = not dataset_name(settings.data) and not settings.data.lower().endswith(".npz")
    if settings.init and not side and may_be_image_files:
        from bench.models.input_size import resized_side  # It imports torch, which few settings need.

        side = resized_side(settings.init)
    return make_threat(norm, values=example_values(settings.data, side)).eps


def layered(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given settings, laid over those in the file that `config` names."""
    values = {name: value for name, value in by_field_name(given).items() if value is not None}
    if config := values.pop("config", None):
        values = _config_file(Path(config).expanduser()) | values
    return values


def _config_file(path: Path) -> dict[str, Any]:
    table = by_field_name(read_toml(path))
    refuse_consent_in(table, path)
    if not table:
        raise UsageError(f"{path} holds no settings.")
    if sections := [name for name, value in table.items() if isinstance(value, dict)]:
        raise UsageError(
            f"{path} has a section [{sections[0]}]. Training settings stand at the top level; "
            "a file with [train] and [grid] is for bench sweep."
        )
    return table


def unread_settings(given: Mapping[str, Any]) -> list[str]:
    """Return the settings that are given, but that this method and outer optimiser have no use for."""
    parsed, untaken = _parsed(given)
    completed = _completed(parsed)
    unread = [
        name
        for name, value in vars(parsed).items()
        if value and value != _NEUTRAL_VALUES.get(name) and getattr(completed, name) is None
    ]
    if parsed.inner != completed.inner:
        unread.append("inner")
    if is_own(parsed.optimizer) and parsed.momentum != TrainSettings.momentum:
        unread.append("momentum")
    return [name for name in unread if name in layered(given)] + untaken


def refuse_unknown_parameters(given: Mapping[str, Any]) -> None:
    """Refuse a key such as `method.share` that the plug-in lacks. A sweep does not, since another cell may take it."""
    settings, untaken = _parsed(given)
    for key in untaken:
        name, _, keyword = key.partition(".")
        for plugin in settings.plugins(name):
            Bound(plugin.given({keyword: 0}), PLUGINS[name]).checked()


def _completed(given: TrainSettings) -> TrainSettings:
    """Fill in the defaults, and drop what this run does not read, so that one sweep can hold it for other runs."""
    if given.step == 0 and given.eps != 0:
        raise UsageError("--step 0 would never move. For no attack, use --eps 0.")
    defaults = _defaults(given)
    changes = {name: default for name, default in defaults.items() if getattr(given, name) is None}
    radius = _usual_radius(given, given.norm) if given.eps is None else given.eps
    changes |= {"eps": radius, "step": make_threat(given.norm, radius, given.step).step}

    dropped = {*all_parameters(), "extra_ratio", "mix_alpha"} - defaults.keys()
    dropped |= {name for name, neutral in _NEUTRAL_VALUES.items() if getattr(given, name) == neutral}
    if is_own(given.method):
        dropped.add("label_smoothing")
    if not given.init:
        dropped.add("init_head")
    if not radius:
        dropped.add("other_threats")
    if not (radius and method_named(given.method).attack):
        dropped.add("eps_warmup")
        changes["inner"] = TrainSettings.inner
    changes |= dict.fromkeys(dropped)
    settings = replace(given, **changes)

    threats = settings.threats()
    for threat in threats:
        threat.check()
    if len({threat.norm for threat in threats}) < len(threats):
        raise UsageError(f"--other-threats {settings.other_threats} repeats a norm.")
    return settings


def _defaults(given: TrainSettings) -> dict[str, Any]:
    """Return the defaults that depend on other settings."""
    defaults: dict[str, Any] = {name: parameter.default for name, parameter in parameters_of(vars(given)).items()}
    defaults["lr"] = _USUAL_RATES.get(given.optimizer, _USUAL_RATES["adam"])
    if given.diagnostics and not is_own(given.outer):
        defaults[ALPHA.name] = ALPHA.default  # The diagnostics count the gradients that ENGM would clip.
    if given.extra_data:
        defaults["extra_ratio"] = 0.7
    if lists.built_in_augmentations(given.augment) & {"mixup", "cutmix"}:
        defaults["mix_alpha"] = 1.0
    if not given.init:
        defaults["arch"] = "small-cnn" if given.data.lower() == "digits" else "preact-resnet18"
    return defaults
