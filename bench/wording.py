"""Parts of the messages that users read."""

import difflib
from collections.abc import Collection, Iterable, Sequence

_MOST_CHOICES_LISTED = 60
_UNITS = {"days": 86400, "h": 3600, "min": 60}


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spellings, 1, cutoff)
    return spellings[close[0]] if close else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing when no choice is close."""
    return f" Did you mean {close}?" if (close := closest(word, choices)) else ""


def guess_or_choices(word: str, choices: Collection[str]) -> str:
    return did_you_mean(word, choices).strip() or f"Choose from {listing(list(choices), _MOST_CHOICES_LISTED)}."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def dimensions(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def listing(names: Sequence[str], limit: int = 8) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def cause(error: BaseException) -> str:
    """Describe an exception from a library or from the user's code, on one line."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.{int(size > 1 and seconds < 10 * size)}f} {unit}"
