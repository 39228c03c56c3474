"""How numbers and names are written, the same in every format."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from bench.plugins.naming import plugin_in


def plain(text: str) -> str:
    """One line, without the control characters that would steer a terminal or end a table row."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def slug(text: str) -> str:
    """A part of a file name or an anchor."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "-", letters)[:60].strip("-") or "unnamed"


def digest(*parts: str | float) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def radius(eps: float) -> str:
    levels = eps * 255
    return f"{round(levels)}/255" if 0 < eps < 1 and math.isclose(levels, round(levels)) else f"{eps:g}"


def method_name(spec: str) -> str:
    if plugin := plugin_in(spec):
        return plugin.label
    return "Natural" if spec == "natural" else spec.upper().replace("-FAST", "-fast")


def setting(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(setting(key, item) for item in value)
    if plugin := plugin_in(value):
        return plugin.label
    if isinstance(value, float):
        return radius(value) if key in ("eps", "step") else f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def fixed(value: float, digits: int) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")


def signed(points: float) -> str:
    return f"{points:+z.2f}".replace("-", "−")


def joined(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))
