"""Settings as users type them. One table of fields serves the flags, TOML files and Python keywords."""

import dataclasses
import shlex
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from bench.errors import UsageError
from bench.plugins.naming import fraction, is_own, plugin_from, plugin_in
from bench.records.paths import portable, with_paths
from bench.records.run import Invocation
from bench.threats.threat import spelled_number
from bench.wording import guess_or_choices

Parser = Callable[[Any], Any]
TRANSFER = "transfer:"
_T = TypeVar("_T")


def setting(
    default: Any,
    parse: Parser,
    help: str,
    group: str = "",
    *,
    repeatable: bool = False,
    path: bool = False,
    affects: Literal["outcome", "scope", "nothing"] = "outcome",
) -> Any:
    """Declare a field of a settings class. It becomes a flag, a TOML key and a Python keyword.

    With `path`, its value may name a file or a folder. A setting that `affects` the "scope" only chooses which work is
    done, and one that affects "nothing" is no part of the work's identity.
    """
    metadata = dict(parse=parse, help=help, group=group, repeatable=repeatable, path=path, affects=affects)  # noqa: C408
    return dataclasses.field(default=default, metadata=metadata)


def number(low: float = 0, high: float = 1e30, *, above: bool = False) -> Parser:
    """Make a parser for a decimal or a fraction such as 8/255, from `low` (or `above` it) to `high`."""

    def parse(value: Any) -> float:
        try:
            result = fraction(str(value))
        except (ValueError, ZeroDivisionError):
            raise ValueError("Give a number such as 0.5, or a fraction such as 8/255.") from None
        if not low <= result <= high or (above and result == low):
            limit = f" and at most {high:g}" if high < 1e30 else ", and finite"
            raise ValueError(f"It must be {'above' if above else 'at least'} {low:g}{limit}.")
        return result

    return parse


def whole(low: int = 0) -> Parser:
    def parse(value: Any) -> int:
        if not str(value).strip().removesuffix(".0").isdecimal() or float(value) < low:
            raise ValueError(f"Give a whole number, at least {low}.")
        return int(str(value).strip().removesuffix(".0"))

    return parse


def choice(*names: str, **aliases: str) -> Parser:
    def parse(value: Any) -> str:
        name = str(value).strip().lower().replace("_", "-")
        name = aliases.get(name.replace("-", ""), name)
        if name not in names:
            raise ValueError(guess_or_choices(name, names))
        return name

    return parse


def switch(value: Any) -> bool:
    return bool(choice("true", "false", yes="true", no="false")(value) == "true")


def text(value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("Give a name or a path.")
    return str(value)


def name_or_plugin(*names: str, **aliases: str) -> Parser:
    """Make a parser for one of `names`, or for the user's own function."""
    return lambda value: plugin_from(value) if is_own(value) else choice(*names, **aliases)(value)


def field_name(key: str) -> str:
    """Spell a key as its field. After a dot comes a parameter of the user's function, which keeps its case."""
    name, dot, parameter = key.strip().replace("-", "_").partition(".")
    return name.lower() + dot + parameter


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_settings(kind: type[_T], given: Mapping[str, Any]) -> _T:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in given.items():
        name = field_name(key)
        if name not in fields:
            raise UsageError(f"There is no setting {key!r}. {guess_or_choices(name, fields)}")
        if value is None:
            continue
        try:
            values[name] = fields[name].metadata["parse"](value)
        except ValueError as error:
            raise UsageError(f"{flag(name)} cannot be {value!r}. {error}") from None
    return kind(**values)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Text and fractions need quotes, as in eps = \"8/255\", and Windows paths single ones: 'C:\\data'."
        if "overwrite" in str(error):
            hint = 'Give each key once, and quote one that has a dot, as in "method.share" = 0.3.'
        raise UsageError(f"{path} is not valid TOML: {error}. {hint}") from None


def by_field_name(table: Mapping[str, Any]) -> dict[str, Any]:
    named = {field_name(key): value for key, value in table.items()}
    if len(named) < len(table):
        raise UsageError(f"One setting is given twice, spelled two ways, among: {', '.join(table)}.")
    return named


def spelled(value: Any) -> str:
    """Write a value as a user would type it, so that it parses back to itself."""
    return spelled_number(value) if isinstance(value, float) else str(value)


def radius_like(radius: float, eps: float) -> str:
    """Write a radius with three digits, in 255ths if that is how `eps` is written."""
    return f"{255 * radius:.3g}/255" if radius and "/" in spelled(eps) else f"{radius:.3g}"


def invocation_of(kind: Any, settings: Mapping[str, Any], run: Path | None = None) -> Invocation:
    """Return the flags that give these settings of `kind`, with the paths in them as they may be stored."""
    given = {name: value for name, value in settings.items() if value is not None and value is not False}
    paths = {field.name for field in dataclasses.fields(kind) if field.metadata["path"]}
    files = [portable(str(file), run) for name, value in given.items() for file in named_files(value, name in paths)]
    flags: dict[str, str | bool | list[str]] = {
        name: value if value is True else list(map(spelled, value)) if isinstance(value, tuple) else spelled(value)
        for name, value in with_paths(given, lambda path: portable(path, run)).items()
    }
    return Invocation(flags, files)


def named_files(value: Any, is_path: bool) -> list[Path]:
    """List the files and folders on this machine that a setting's value names: code, data or weights."""
    found = []
    for item in value if isinstance(value, tuple) else [value]:
        if plugin := plugin_in(item):
            if plugin.is_file:
                found.append(plugin.location)
        elif is_path:
            found.append(str(getattr(item, "file", item)).removeprefix(TRANSFER))  # Columns may follow a table.
    return [Path(path) for path in found if Path(path).expanduser().exists()]


def command_line(words: list[str], settings: Mapping[str, Any]) -> str:
    for name, value in settings.items():
        for item in value if isinstance(value, tuple) else [value]:
            if item is not None and item is not False:
                words = [*words, flag(name)] if item is True else [*words, flag(name), spelled(item)]
    return shlex.join(words)
