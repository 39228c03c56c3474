"""Several norms and radii, as users write them after --norm and --eps. Nothing here imports torch."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.norms import NORMS
from bench.settings import parse_settings, radius_and_step, spelled


class Asked(NamedTuple):
    """None leaves the choice to the model."""

    norm: str | None
    eps: float | None


def asked_threats(norm: Any, eps: Any) -> list[Asked]:
    """Each is a value, a list, or text with commas. A radius may follow its norm, as in linf:2/255,4/255,l2:0.5."""
    every = str(norm).strip().lower() in ("both", "all")
    norms = list(NORMS if every else dict.fromkeys(map(_norm, _words(norm))))
    radii = list(_radii(list(_words(eps))))
    named = [own for own, _ in radii if own]
    if radii and not radii[0].norm and (named or len(norms) > 1):
        paired = not named and len(norms) == len(radii)
        pairs = zip(norms, (r.eps for r in radii), strict=True) if paired else ((n.name, n.eps) for n in NORMS.values())
        example = ",".join(f"{name}:{spelled(radius)}" for name, radius in pairs)
        raise UsageError(f"With several norms, say which each radius is for, as in --eps {example}.")
    if norms and (others := [name for name in named if name not in norms]):
        raise UsageError(f"--eps has a radius for {others[0]}, which --norm leaves out. Drop --norm.")
    asked = [Asked(own or next(iter(norms), None), radius) for own, radius in radii]
    asked += [Asked(name, None) for name in norms if all(name != own for own, _ in asked)]
    for name, radius in asked:
        if name:
            radius_and_step(name, radius, None)
    return list(dict.fromkeys(asked)) or [Asked(None, None)]


def is_threat(name: str, word: str) -> bool:
    """Whether `word` is a value of `norm` or of `eps`."""
    try:
        asked_threats(**{"norm": None, "eps": None, name: word})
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


def _norm(word: str) -> str:
    return str(parse_settings(EvalSettings, {"norm": word}).norm)


def _radii(words: list[str]) -> Iterator[Asked]:
    norm, parts = None, [re.split("[:=]", word, maxsplit=1) for word in words]
    for (*_, first), (*prefix, second) in pairwise(parts):
        if first == "0" and second.isdecimal() and not prefix:
            raise UsageError(f"--eps 0,{second} is unclear: write 0.{second} for one radius, or 0.0,{second} for two.")
        if first.isdecimal() and int(first) and "/" in second and not prefix:
            under = second.partition("/")[2]
            raise UsageError(
                f"In --eps, {first},{second} is unclear: write {first}/{under}, or {first}.0 if you mean that."
            )
    for *prefix, radius in parts:
        norm = _norm(prefix[0]) if prefix else norm
        yield Asked(norm, parse_settings(EvalSettings, {"eps": radius}).eps)
