"""Several threats, as users write them in --norm and --eps. Nothing here imports torch."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.settings import parse_settings, spelled
from bench.threats import BALLS, Limits, make_threat

# A run may bring its own range, so whether a radius is too large shows only when the model is known.
_ANY_RANGE = Limits(-1e30, 1e30)


class Asked(NamedTuple):
    """One threat. Where a part is None, the model's own is meant."""

    norm: str | None
    eps: float | None


def asked_threats(norm: Any, eps: Any) -> list[Asked]:
    """Read both flags. Each is a value, a list, or text with commas, as in linf:2/255,4/255,l2:0.5."""
    norms, radii = _norms(norm), _radii(list(_words(eps)))
    norms_with_radii = [radius.norm for radius in radii if radius.norm]
    if radii and not radii[0].norm and (norms_with_radii or len(norms) > 1):
        if not norms_with_radii and len(norms) == len(radii):
            meant = [Asked(name, radius.eps) for name, radius in zip(norms, radii, strict=True)]
        else:
            meant = [Asked(name, make_threat(name).eps) for name in BALLS]
        example = ",".join(f"{threat.norm}:{spelled(threat.eps)}" for threat in meant)
        raise UsageError(f"With several norms, say which each radius is for, as in --eps {example}.")
    for name in norms_with_radii:
        if norms and name not in norms:
            raise UsageError(f"--eps has a radius for {name}, which --norm leaves out. Drop --norm.")

    only_norm = norms[0] if norms else None
    asked = [Asked(radius.norm or only_norm, radius.eps) for radius in radii]
    asked += [Asked(name, None) for name in norms if name not in {threat.norm for threat in asked}]
    for threat in asked:
        if threat.norm:
            make_threat(threat.norm, threat.eps, limits=_ANY_RANGE).check()
    return list(dict.fromkeys(asked)) or [Asked(None, None)]


def trained_threats(settings: Mapping[str, Any]) -> list[Asked]:
    """Return the threats that a run with these training settings was trained for."""
    others = asked_threats(None, settings["other_threats"]) if settings.get("other_threats") else []
    return [Asked(settings["norm"], settings.get("eps")), *others]


def is_value_of(flag: str, word: str) -> bool:
    """Say whether `word` could be a value of the flag "norm" or "eps"."""
    try:
        asked_threats(**{"norm": None, "eps": None, flag: word})
    except UsageError:
        return False
    return True


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from (f"{norm}:{word}" for norm, radii in value.items() for word in _words(radii))
    elif isinstance(value, list | tuple) or getattr(value, "ndim", None):
        yield from (word for item in value for word in _words(item))
    elif value is not None:
        yield from (word.strip() for word in str(value).removesuffix(",").split(","))


def _norms(value: Any) -> list[str]:
    groups = {"both": ["l2", "linf"], "all": list(BALLS)}
    return groups.get(str(value).strip().lower()) or list(dict.fromkeys(map(_norm, _words(value))))


def _norm(word: str) -> str:
    return str(parse_settings(EvalSettings, {"norm": word}).norm)


def _radii(words: list[str]) -> list[Asked]:
    """A norm before a radius holds for the radii that follow it too."""
    parts = [re.split("[:=]", word, maxsplit=1) for word in words]
    for (*_, first), (*prefix, second) in pairwise(parts):
        if not prefix:
            _refuse_unclear_comma(first, second)
    norm, radii = None, []
    for *prefix, radius in parts:
        if prefix:
            norm = _norm(prefix[0])
        radii.append(Asked(norm, parse_settings(EvalSettings, {"eps": radius}).eps))
    return radii


def _refuse_unclear_comma(first: str, second: str) -> None:
    """0,031 may be one number, and in 2,4/255 both numbers may be meant in 255ths."""
    if first == "0" and second.isdecimal():
        raise UsageError(f"--eps 0,{second} is unclear: write 0.{second} for one radius, or 0.0,{second} for two.")
    if first.isdecimal() and int(first) and "/" in second:
        _, _, denominator = second.partition("/")
        raise UsageError(
            f"In --eps, {first},{second} is unclear: write {first}/{denominator}, or {first}.0 if you mean that."
        )
