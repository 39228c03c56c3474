"""The keywords of the public functions, written out so that editors can complete them and type checkers check them.

The settings classes define them, and `tests/test_keywords.py` fails if the two disagree. None always means "not given".
"""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict, get_args, get_type_hints

Number = float | str | None  # Text is for a fraction, such as "8/255".
Whole = int | None
Switch = bool | None
Name = str | None
File = Path | str | None
NameOrFunction = str | Callable[..., Any] | None


class _ReadingData(TypedDict, total=False):
    data_dir: File
    image_size: Whole
    labels: File
    test_split: Name
    class_order: Name
    label_column: str | int | None
    fixed: str | Sequence[str] | None
    ignore: str | Sequence[str] | None


class _Everywhere(TypedDict, total=False):
    first_label: Whole
    range: str | tuple[float, float] | None
    balanced: Switch
    layout: Name
    normalize: Name
    norm: str | Sequence[str] | None
    eps: Any  # It is one radius, a list, or a mapping from norms to radii.
    shift: Number
    mask: Any  # It is a file, or else the array itself.
    step: Number
    steps: Whole
    seed: Whole
    batch_size: Whole
    device: Name
    trust_code: Switch
    capture: Switch
    plain: Switch


class _Suite(TypedDict, total=False):
    suite: Name
    n: Whole
    autoattack_n: Whole


class TrainKeywords(_ReadingData, _Everywhere, total=False):
    config: File
    preset: Name
    data: Any  # It is a name or a path, or else the examples themselves.
    arch: Name
    init: File
    trainer: NameOrFunction
    method: NameOrFunction
    inner: NameOrFunction
    outer: NameOrFunction
    optimizer: NameOrFunction
    schedule: NameOrFunction
    augment: NameOrFunction | Sequence[NameOrFunction]
    epochs: Whole
    lr: Number
    momentum: Number
    weight_decay: Number
    warmup: Number
    ema: Number
    label_smoothing: Number
    other_threats: Name
    eps_warmup: Number
    train_size: Whole
    val_size: Whole
    val_share: Number
    mix_alpha: Number
    label_noise: Number
    extra_data: File
    extra_ratio: Number
    freeze: str | Sequence[str] | None
    backbone_lr_ratio: Number
    init_head: Name
    keep_every: Whole
    diagnostics: Switch
    tensorboard: Switch
    alpha: Number
    kl_weight: Number
    awp_gamma: Number
    awp_warmup: Whole
    fat_tau: Whole
    ft_ratio: Number
    ft_steps: Whole
    ft_rate: Number
    ft_confidence: Number
    nft_rate: Number
    nft_eta: Number
    nft_filters: Whole
    nft_blocks: Whole
    nft_labels: Switch
    nft_weight_decay: Number


class VersusKeywords(TrainKeywords, _Suite, total=False):
    gap: Number
    max_seeds: Whole
    trials: Whole


class EvaluateKeywords(_Everywhere, _Suite, total=False):
    autoattack_tuned: Switch
    deep_budget: Whole
    attack: NameOrFunction | Sequence[NameOrFunction]
    examples: Whole
    curve: Switch
    smallest: Switch
    target: str | int | None
    claim: Number
    corruptions: File
    skip_epochs: Switch
    row: Name
    prove: Switch


class CheckpointKeywords(EvaluateKeywords, _ReadingData, total=False):
    data: File
    arch: Name
    key: Name
    trust_pickle: Switch
    save_adversarial: File


class SweepKeywords(_Suite, total=False):
    seeds: int | Sequence[int] | None
    trials: Whole
    data: File
    data_dir: File
    arch: Name
    epochs: Whole
    train_size: Whole
    device: Name
    plain: Switch
    trust_code: Switch
    method: str | Sequence[str] | None
    outer: str | Sequence[str] | None
    norm: str | Sequence[str] | None


def signature_with_keywords(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with `**given: Unpack[Keywords]` spelled out, for `help` and a notebook's completion."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if not parameters or parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
        return signature
    *named, rest = parameters
    if not (unpacked := get_args(rest.annotation)):
        return signature
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in get_type_hints(unpacked[0]).items()
    ]
    # The rest stays, since a parameter of the user's function is given as `**{"method.share": 0.3}`.
    return signature.replace(parameters=[*named, *keywords, rest.replace(annotation=Any)])
