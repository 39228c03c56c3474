"""The built-in methods and outer optimisers, with the parameters that each one declares.

A parameter declared here becomes a flag, a keyword and a stored setting, and the tuner searches its range. Training
and the leaderboard learn all that they know of a method from these tables, so nothing here imports torch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from bench.plugins.naming import is_own, plugin_in
from bench.settings import Parser, number, switch, whole


@dataclass(frozen=True)
class Parameter:
    name: str
    default: float | None
    parse: Parser
    meaning: str
    worth_tuning: tuple[float, float] | None = None  # A tuner tries values between these two.
    group: str = "method"  # --help lists it under this heading.


@dataclass(frozen=True)
class Method:
    title: str
    meaning: str = ""  # These few words follow the title on a leaderboard.
    parameters: tuple[Parameter, ...] = ()
    # The name of a function in `training/losses.py`. It is given those of the parameters that it names as keywords.
    loss: str = "adversarial_loss"
    views: int = 1  # The loss puts each example through the model this many times.
    attack: str | None = "cross-entropy"  # This names its PGD in `training/inner.py`.
    curriculum: Literal["ft", "nft"] | None = None


@dataclass(frozen=True)
class OuterOptimizer:
    title: str
    meaning: str = ""  # These few words follow the title on a leaderboard.
    parameters: tuple[Parameter, ...] = ()
    clips: bool = False  # If true, it bounds each example's gradient.


def _even(value: Any) -> int:
    blocks: int = whole(2)(value)
    if blocks % 2:
        raise ValueError("It must be even: half the blocks go down, half up.")
    return blocks


def _zero_as_absent(value: Any) -> float | None:
    return number()(value) or None


KL_WEIGHT = Parameter("kl_weight", 6.0, number(), "λ, the weight of the KL term in TRADES and MART", (1, 24))
FAT_TAU = Parameter("fat_tau", 0, whole(), "τ, the steps that fat still takes from a misclassified point", (0, 3))
AWP_GAMMA = Parameter("awp_gamma", 0.01, number(0, 1), "AWP's γ; it adds AWP to any method", (0.001, 0.03))
AWP_WARMUP = Parameter("awp_warmup", 0, whole(), "epochs before AWP begins")
AWP = (AWP_GAMMA, AWP_WARMUP)
ALPHA = Parameter("alpha", 5.0, number(0, math.inf, above=True), "ENGM's bound on an example's gradient", (0.5, 100))

_FRIENDLY = "Friendly Training"
FT_RATIO = Parameter(
    "ft_ratio", 0.25, number(0, 1, above=True), "share of the run that ft and nft simplify", (0.1, 0.85), _FRIENDLY
)
FT_STEPS = Parameter("ft_steps", 10, whole(), "τ¹, ft's simplification steps at the start", group=_FRIENDLY)
FT_RATE = Parameter(
    "ft_rate", None, number(), "β, ft's step per unit of gradient (steps of ε / --ft-steps)", group=_FRIENDLY
)
FT_CONFIDENCE = Parameter(
    "ft_confidence", 0.98, number(0, 1), "c, the confidence above which ft leaves an example alone", group=_FRIENDLY
)
NFT_RATE = Parameter("nft_rate", 1e-4, number(above=True), "the simplifier's learning rate", group=_FRIENDLY)
NFT_ETA = Parameter(
    "nft_eta", 1000.0, number(), "η_max, the penalty on the simplifier's change", (100, 10_000), _FRIENDLY
)
NFT_FILTERS = Parameter("nft_filters", 64, whole(1), "the U-Net's base filters", group=_FRIENDLY)
NFT_BLOCKS = Parameter("nft_blocks", 2, _even, "the U-Net's blocks, half down and half up", group=_FRIENDLY)
NFT_LABELS = Parameter("nft_labels", False, switch, "give the simplifier the label too", group=_FRIENDLY)
NFT_WEIGHT_DECAY = Parameter(
    "nft_weight_decay", None, _zero_as_absent, "the simplifier's weight decay (0)", group=_FRIENDLY
)

_TRADES = Method(
    "TRADES",
    "a trade-off between the clean loss and agreement under attack",
    (KL_WEIGHT,),
    loss="trades_loss",
    views=2,
    attack="divergence",
)
_MART = Method(
    "MART",
    "misclassification-aware adversarial training",
    (KL_WEIGHT,),
    loss="mart_loss",
    views=2,
    attack="cross-entropy from the input",
)


def _with_awp(method: Method, gamma: float) -> Method:
    return replace(
        method,
        title=f"{method.title}-AWP",
        meaning=f"{method.title} with adversarial weight perturbation",
        parameters=(*method.parameters, replace(AWP_GAMMA, default=gamma), AWP_WARMUP),
    )


METHODS = {
    "natural": Method("Natural", "training without an attack", attack=None),
    "at": Method("AT", "adversarial training"),
    "trades": _TRADES,
    "mart": _MART,
    "awp": Method("AWP", "adversarial weight perturbation", AWP),
    "trades-awp": _with_awp(_TRADES, gamma=0.005),
    "mart-awp": _with_awp(_MART, gamma=0.01),
    "fat": Method("FAT", "friendly adversarial training, whose attack stops early", (FAT_TAU,), attack="early-stopped"),
    "ft": Method(
        "FT",
        "Friendly Training, which simplifies the examples early in the run",
        (FT_RATIO, FT_STEPS, FT_RATE, FT_CONFIDENCE),
        curriculum="ft",
    ),
    "nft": Method(
        "NFT",
        "Neural Friendly Training, in which a second network simplifies the examples",
        (FT_RATIO, NFT_RATE, NFT_ETA, NFT_FILTERS, NFT_BLOCKS, NFT_LABELS, NFT_WEIGHT_DECAY),
        curriculum="nft",
    ),
}
OUTER_OPTIMIZERS = {
    "msgd": OuterOptimizer("MSGD", "the usual training on a batch's mean gradient, by default SGD with momentum"),
    "engm": OuterOptimizer(
        "ENGM",
        "example-normalised gradient descent with momentum, which bounds each example's gradient",
        (ALPHA,),
        clips=True,
    ),
    "engm-fast": OuterOptimizer("ENGM-fast", "a cheaper approximation of ENGM", (ALPHA,), clips=True),
}


def all_parameters() -> dict[str, Parameter]:
    """Return every declared parameter by name. Where methods differ in its default, the first method's stands."""
    found: dict[str, Parameter] = {}
    owners: list[OuterOptimizer | Method] = [*OUTER_OPTIMIZERS.values(), *METHODS.values()]
    for owner in owners:
        for parameter in owner.parameters:
            found.setdefault(parameter.name, parameter)
    return found


def method_named(spec: str) -> Method:
    """A user's loss joins the table as a method that is attacked like AT, and is taken to look at two views."""
    return METHODS.get(spec) or Method(_title(spec), views=2 if is_own(spec) else 1)


def outer_named(spec: str) -> OuterOptimizer:
    return OUTER_OPTIMIZERS.get(spec) or OuterOptimizer(_title(spec))


def _title(spec: str) -> str:
    """A stored result may also name a method that this release lacks."""
    plugin = plugin_in(spec)
    return plugin.label if plugin else spec.upper()


def adds_awp(settings: Mapping[str, Any]) -> bool:
    """Return whether these settings add AWP to a method whose name does not already say so."""
    declared = [parameter.name for parameter in method_named(str(settings.get("method"))).parameters]
    return bool(settings.get(AWP_GAMMA.name)) and AWP_GAMMA.name not in declared


def parameters_of(settings: Mapping[str, Any]) -> dict[str, Parameter]:
    """Return the parameters that a run with these settings reads, each with its method's published default."""
    parameters = [
        *method_named(str(settings.get("method"))).parameters,
        *(AWP if adds_awp(settings) else ()),
        *outer_named(str(settings.get("outer"))).parameters,
    ]
    return {parameter.name: parameter for parameter in parameters}
