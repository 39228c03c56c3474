"""How numbers and names are written, the same in every format."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bench.plugins.naming import plugin_in

_LONGEST_SLUG = 60
_LARGE_UNITS = {"trillion": 1e12, "billion": 1e9, "million": 1e6}


def plain(text: str) -> str:
    """Make one line, without the control characters that would steer a terminal or end a table row."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def slug(text: str) -> str:
    """Make text fit for a part of a file name or an anchor."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "-", letters)[:_LONGEST_SLUG].strip("-") or "unnamed"


def digest(*parts: str | float) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def radius(eps: float) -> str:
    levels = eps * 255
    return f"{round(levels)}/255" if 0 < eps < 1 and math.isclose(levels, round(levels)) else f"{eps:g}"


def setting(key: str, value: Any) -> str:
    """Write the value of a setting as a label shows it."""
    if isinstance(value, list | tuple):
        return ",".join(setting(key, item) for item in value)
    if plugin := plugin_in(value):
        return plugin.label
    if isinstance(value, float):
        return radius(value) if key in ("eps", "step") else f"{value:g}"
    return str(value).lower() if isinstance(value, bool) or value is None else str(value)


def assignments(settings: Mapping[str, Any]) -> list[str]:
    """Write each setting as in "lr=0.1", in the order of their names."""
    return [f"{key}={setting(key, settings[key])}" for key in sorted(settings)]


def fixed(value: float, digits: int) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")


def signed(points: float) -> str:
    return f"{points:+z.2f}".replace("-", "−")


def large(count: float) -> str:
    """Write a count such as 12,345,678 as "12.3 million"."""
    for unit, size in _LARGE_UNITS.items():
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:,.0f}"


def joined(phrases: Sequence[str]) -> str:
    """Join phrases as in "a, b and c"."""
    if len(phrases) < 2:
        return "".join(phrases)
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def once_each(phrases: Iterable[str]) -> list[str]:
    """Drop repeated phrases, and keep the order."""
    return list(dict.fromkeys(phrases))
