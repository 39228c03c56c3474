"""Building dataclasses from parsed JSON, checked against their annotations."""

from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from itertools import chain
from types import UnionType
from typing import Any, get_args, get_origin

from bench.errors import ResultError

ACCEPTED: dict[type, set[type]] = {float: {float, int}}  # JSON does not tell 1 from 1.0
NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def build(annotation: Any, value: Any, where: str = "") -> Any:
    """`value` as an instance of `annotation`. Keys that a dataclass does not know are ignored."""
    origin, arguments = _parts(annotation)
    if origin is Any:
        return value
    if origin is UnionType:
        return None if value is None else build(arguments[0], value, where)
    expected = origin if origin in NAMES else dict
    if type(value) not in ACCEPTED.get(expected, (expected,)):
        raise ResultError(f"`{where}` should be {NAMES[expected]}, not {value!r:.40}")
    if origin is list:
        if arguments[0] == dict[str, float] and _hold_numbers(value):
            return value  # the history is most of a file, so it is checked at once
        return [build(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if not is_dataclass(origin):
        return value
    known = {}
    for field in fields(origin):
        path = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            known[field.name] = build(field.type, value[field.name], path)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ResultError(f"`{path}` is missing")
    return annotation(**known)


def _hold_numbers(records: list[Any]) -> bool:
    values = chain.from_iterable(map(dict.values, records))
    return set(map(type, records)) <= {dict} and set(map(type, values)) <= ACCEPTED[float]


@cache
def _parts(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(annotation) or annotation, get_args(annotation)
