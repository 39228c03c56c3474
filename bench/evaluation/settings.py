"""Every evaluation setting. Each is a flag of `bench eval` and a keyword in Python. Nothing here imports torch."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from bench.data.settings import DataSettings
from bench.evaluation.figures import FIGURES
from bench.plugins.naming import is_own, plugin_from
from bench.settings import TRANSFER, choice, number, setting, switch, text, whole
from bench.suites import SUITES
from bench.threats import THREATS, norm_name
from bench.threats.settings import ThreatSettings

_Settings = TypeVar("_Settings")
# These are the groups of flags in --help.
_MODEL, _DATA, _THREAT, _ATTACKS, _RUNNING = "model", "data", "threat", "attacks", "output and running"


def _attacks(value: Any) -> tuple[str, ...]:
    return tuple(map(_attack, value if isinstance(value, list | tuple) else [value]))


def _attack(value: Any) -> str:
    kind, _, rest = str(value).strip().partition(":")
    if f"{kind.lower()}:" == TRANSFER:
        if not rest:
            raise ValueError(f"Name the model to make the examples on, as in {TRANSFER}runs/other.")
        return TRANSFER + rest
    return plugin_from(value) if is_own(value) and kind.lower() != "torchattacks" else text(value)


def _with_flags_of_figures(settings: type[_Settings]) -> type[_Settings]:
    """Give the class a field for each flag that a figure declares."""
    for figure in FIGURES:
        for flag in fields(figure):
            settings.__annotations__[flag.name] = flag.type
            setattr(settings, flag.name, field(default=flag.default, metadata=flag.metadata))
    return settings


@dataclass(frozen=True)
@_with_flags_of_figures
class EvalSettings(DataSettings, ThreatSettings):
    arch: str | None = setting(
        None,
        text,
        "a built-in name, timm:NAME, hf:NAME, torchvision:NAME or FILE.py:callable (read from the file)",
        _MODEL,
    )
    normalize: str | None = setting(None, text, "none, a name such as cifar10, or M,M,M/S,S,S (found by trial)", _MODEL)
    key: str | None = setting(None, text, "which of several state dicts in the file to use", _MODEL)
    trust_pickle: bool = setting(
        False, switch, "load a pickled model, which can run any code", _MODEL, affects="nothing"
    )
    trust_code: bool = setting(
        False, switch, "run the code and read the data that the file names", _MODEL, affects="nothing"
    )

    data: str | None = setting(
        None, text, "digits, a torchvision name, a table, an .npz, class folders or .amat files", _DATA, path=True
    )
    n: int | None = setting(None, whole(1), "use N test images: the first, if they stand for the whole (all)", _DATA)

    norm: str | None = setting(None, norm_name, f"{', '.join(THREATS)} (the run's, else l2)", _THREAT)
    eps: float | None = setting(
        None, number(), "radius in pixel units (the run's, else the usual one for the data)", _THREAT
    )
    step: float | None = setting(
        None, number(above=True), "PGD's step (l2: 15/255, linf: 2/255, scaled with ε)", _THREAT
    )
    steps: int | None = setting(
        None, whole(1), "also run PGD with this many steps, beside PGD-20", _THREAT, affects="scope"
    )

    suite: str = setting(
        "standard",
        choice(*SUITES),
        "pgd: PGD-20; fast: and our attack; deep: and a long search; standard (or all): fast and AutoAttack; "
        "verdict: our attack alone",
        _ATTACKS,
        affects="scope",
    )
    autoattack_n: int | None = setting(
        None, whole(1), "give AutoAttack only the first N of the images", _ATTACKS, affects="scope"
    )
    autoattack_tuned: bool = setting(
        False, switch, "let AutoAttack search the quick copy: 16 bits on CUDA", _ATTACKS, affects="scope"
    )
    deep_budget: int = setting(
        90_000, whole(1), "the most passes that --suite deep spends on one image", _ATTACKS, affects="scope"
    )
    attack: tuple[str, ...] = setting(
        (),
        _attacks,
        "add one: FILE.py:callable:key=value, transfer:RUN or torchattacks:CW:c=1",
        _ATTACKS,
        repeatable=True,
        path=True,
        affects="scope",
    )
    seed: int = setting(0, whole(), "fixes the random starts (0)", _ATTACKS)

    row: str | None = setting(
        None,
        lambda name: text(str(name)).strip(),
        "the leaderboard's row in which these outside models count as seeds (by their folders)",
        _RUNNING,
        affects="nothing",
    )
    save_adversarial: str | None = setting(
        None,
        text,
        "write the breaks to this .npz, with the clean images and the predictions",
        _RUNNING,
        path=True,
        affects="nothing",
    )
    examples: int | None = setting(None, whole(1), "how many breaks to picture (8)", _RUNNING, affects="nothing")
    batch_size: int | None = setting(None, whole(1), "the most examples in one pass (by model and device)", _RUNNING)
    device: str | None = setting(
        None, text, "cpu, cuda, cuda:N or mps (the best there is)", _RUNNING, affects="nothing"
    )
    capture: bool = setting(
        False, switch, "let a GPU replay your network as a graph, skipping its Python", _RUNNING, affects="nothing"
    )
    plain: bool = setting(False, switch, "turn the speed tuning off", _RUNNING)
