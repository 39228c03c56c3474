"""From the training settings that a user gives to the complete settings of a run. `fields.py` lists them all."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.data.headers import dataset_name, example_values, is_table
from bench.errors import UsageError
from bench.methods import (
    ALPHA,
    AWP_GAMMA,
    FT_RATIO,
    FT_STEPS,
    Parameter,
    all_parameters,
    method_named,
    parameters_of,
)
from bench.models.names import TABLE_NETWORK
from bench.plugins.calling import ATTACK, LOSS, OUTER, TRAINER, Bound
from bench.plugins.consent import refuse_consent_in
from bench.plugins.naming import Plugin, is_own, plugin_from
from bench.records.identity import defining
from bench.settings import (
    by_field_name,
    command_line,
    parse_settings,
    read_toml,
)
from bench.threats import THREATS, Limits, Threat, make_threat
from bench.threats.settings import limits_before_reading
from bench.training import lists
from bench.training.fields import RECIPE_SETTINGS, TrainingFields
from bench.training.lists import Listed
from bench.training.presets import preset_settings

# The settings that may name a user's function, and what it is called with.
PLUGINS = {
    "method": LOSS,
    "inner": ATTACK,
    "outer": OUTER,
    "augment": ("x", "y"),
    "optimizer": ("model",),
    "schedule": ("progress",),
    "trainer": TRAINER,
}
_DECIDING_THE_RADIUS = ("norm", "data", "image_size", "init", "range")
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
    "mask": "none",
}


@dataclass(frozen=True)
class TrainSettings(TrainingFields):
    """The settings of one run, and what follows from them."""

    @property
    def history_length(self) -> int:
        """The number of entries in the finished run's history. A user's own loop makes only one."""
        return self.epochs or 1

    def value_of(self, parameter: Parameter) -> Any:
        """Return the value of a method's parameter, or None if this run does not read it."""
        return getattr(self, parameter.name)

    def held_out(self, examples: int) -> int:
        """Return how many of these training examples are kept for validation."""
        if self.val_size and not self.val_share:
            return self.val_size
        return max(1, min(self.val_size or 1000, int(examples * (self.val_share or 0.1) + 1e-9)))

    def threats(self, limits: Limits | None = None) -> list[Threat]:
        """Return the threats that the updates take in turn. Only with the data's `limits` do they have their mask."""
        others = self.other_threats.items if self.other_threats else ()
        limits = limits or limits_before_reading(self.data, self.range)
        make = partial(make_threat, steps=self.steps, shift=self.shift, limits=limits)
        return [make(self.norm, self.eps, self.step), *(make(norm, eps) for norm, eps in others)]

    def pgd_is_weak(self) -> bool:
        return any(threat.pgd_is_weak for threat in self.threats())

    def validation_attack(self) -> str:
        """Name the attack under which `val_robust` is measured."""
        if any(threat.has_search for threat in self.threats()):
            return "short search"
        return "PGD-10 and a search" if self.pgd_is_weak() else "PGD-10"

    def plugins(self, name: str) -> list[Plugin]:
        """Return the user's functions that the setting `name` holds."""
        value = getattr(self, name)
        items = value if isinstance(value, tuple) else [value]
        return [plugin_from(item) for item in items if is_own(item)]

    def own_name_for(self, setting: str) -> str:
        """Return `trainer.lr` for `lr`, and so on, if the run's own loop has a keyword of that name."""
        if setting in RECIPE_SETTINGS and any(
            setting in Bound(loop, TRAINER).keywords for loop in self.plugins("trainer")
        ):
            return f"trainer.{setting}"
        return setting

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
        attack = 0.0
        if self.eps and method.attack:
            looks_at_input = method.attack == "divergence"
            attack = 2 if self.inner == "quick" else fmean(threat.passes for threat in self.threats()) + looks_at_input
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
        if self.trainer:
            return [_as_part_of_a_name(self.trainer)]
        parts = [self.method, self.outer] if self.inner == "pgd" else [self.method, self.inner, self.outer]
        return [_as_part_of_a_name(part) for part in parts]

    def name(self) -> str:
        norms = "+".join(threat.norm for threat in self.threats())
        return "-".join([Path(self.data).stem, *self.words(), norms, f"seed{self.seed}"])

    def flags(self) -> dict[str, Any]:
        """Return the flags that repeat this run: the main ones, and any others that differ from their defaults."""
        main = ("trainer",) if self.trainer else ("method", "outer")
        flags = {name: getattr(self, name) for name in (*main, "norm", "data", "arch", "epochs", "seed")}
        usual = asdict(_completed(TrainSettings(**flags, optimizer=self.optimizer)))
        usual["step"] = self.threats()[0].in_steps(self.steps).step
        usual["optimizer"] = TrainSettings.optimizer
        if usual["eps"] != make_threat(self.norm).eps or self.range:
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


def _is_pretrained(init: object) -> bool:
    return str(init).strip().lower().startswith(("timm:", "hf:", "robustbench:"))


def _parsed(given: Mapping[str, Any]) -> tuple[TrainSettings, list[str]]:
    """Parse the settings, and hand each key such as `method.share` to its plug-in.

    Also return those of such keys that no plug-in takes.
    """
    values = layered(given)
    fine_tunes = _is_pretrained(values.get("init")) and not values.keys() >= _WHOLE_RECIPE
    preset = values.pop("preset", "fine-tune" if fine_tunes else "none")
    typed = [*values]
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
    return _with_recipe_for_trainer(settings, typed), untaken


def _with_recipe_for_trainer(settings: TrainSettings, typed: list[str]) -> TrainSettings:
    """Hand a user's loop each typed setting, such as --epochs, that it has a keyword for. A preset's are not for it."""
    recipe = {name: getattr(settings, name) for name in typed if name in RECIPE_SETTINGS}
    if not (settings.trainer and recipe):
        return settings
    trainer = plugin_from(settings.trainer)
    wanted = Bound(trainer, TRAINER).keywords.keys() - trainer.parameters.keys()
    values = {name: value for name, value in recipe.items() if name in wanted and isinstance(value, int | float | str)}
    return replace(settings, trainer=trainer.given(values))


def _with_one_norm(values: dict[str, Any]) -> dict[str, Any]:
    """Keep the norm that comes first in the table, with its radius. Any others become `other_threats`."""
    about = parse_settings(TrainSettings, {key: values.get(key) for key in _DECIDING_THE_RADIUS})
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
    radius_of = dict(zip(norms, radii or [_threat_on_the_data(about, norm).eps for norm in norms], strict=True))
    first, *others = (norm for norm in THREATS if norm in radius_of)
    other_threats = ",".join(f"{norm}={radius_of[norm]}" for norm in others)
    return values | {"norm": first, "eps": radius_of[first], "other_threats": other_threats}


def _threat_on_the_data(settings: TrainSettings, norm: str, eps: float | None = None) -> Threat:
    """Build a threat, with the sizes that are usual for the data wherever the settings leave one open."""
    limits = limits_before_reading(settings.data, settings.range)
    if eps is not None and (settings.shift is not None or make_threat(norm).shift is None):
        return make_threat(norm, eps, settings.step, shift=settings.shift, limits=limits)  # No file need be read.
    side = settings.image_size
    may_be_image_files = not dataset_name(settings.data) and not settings.data.lower().endswith(".npz")
    if settings.init and not side and may_be_image_files:
        from bench.models.input_size import resized_side  # It imports torch, which few settings need.

        side = resized_side(settings.init)
    values = example_values(settings.data, side)
    return make_threat(norm, eps, settings.step, values=values, shift=settings.shift, limits=limits)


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
    if parsed.trainer:
        typed = layered(given).keys() & {*RECIPE_SETTINGS, "init"}
        return sorted(typed - plugin_from(parsed.trainer).parameters.keys()) + untaken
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
    first = _threat_on_the_data(given, given.norm, given.eps)
    others = [
        _threat_on_the_data(given, *other) for other in (given.other_threats.items if given.other_threats else ())
    ]
    radius, shifts = first.eps, [threat.shift for threat in (first, *others) if threat.shift is not None]
    changes |= {"eps": radius, "step": first.step, "shift": shifts[0] if shifts else None}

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
    if given.inner == "quick" and all(threat.has_search for threat in (first, *others)):
        changes["inner"] = TrainSettings.inner  # Such a threat has no single step.
    if given.trainer:
        dropped |= RECIPE_SETTINGS
    changes |= dict.fromkeys(dropped)
    settings = replace(given, **changes)

    threats = settings.threats()
    for threat in threats:
        threat.check()
    if settings.trainer and len(threats) > 1:
        raise UsageError("A --trainer gets one threat. Give one --norm.")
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
        for_images = "small-cnn" if given.data.lower() == "digits" else "preact-resnet18"
        defaults["arch"] = TABLE_NETWORK if is_table(given.data) else for_images
    return defaults
