"""Naming rows by what sets them apart."""

from collections.abc import Iterable, Sequence
from typing import Any

from .entries import Recipe, grouped
from .text import setting

Settings = dict[str, Any]

THREAT = {"norm", "eps", "step", "steps"}
NAMED_APART = {"method", "outer", "extra_data", "data_sha256"}
METHODS_OWN = ("kl_weight", "awp_", "fat_", "ft_", "nft_")


def method_name(method: str) -> str:
    if method == "natural":
        return "Natural"
    return method if ":" in method else method.upper()  # FILE.py:callable is the user's own spelling


def describe(recipes: Sequence[Recipe]) -> dict[Recipe, list[str]]:
    """For each recipe, the phrases that go after its method's name."""
    rows = [_effective(dict(recipe)) for recipe in recipes]
    varied = [key for key in sorted({key for row in rows for key in row} - NAMED_APART) if _varies(key, rows)]
    ratios = {round(row.get("step", 0) / row["eps"], 9) for row in rows if row.get("eps")}
    if "step" in varied and len(ratios) == 1:  # it merely follows ε
        varied.remove("step")
    phrases = [[f"{key}={setting(key, row[key])}" for key in varied if key in row] for row in rows]

    # Settings such as train_size already explain a different hash.
    alike = grouped(rows, lambda row: tuple(row.get(key) for key in ("train_size", "label_noise", "extra_data")))
    unexplained = any(len({row["data_sha256"] for row in group}) > 1 for group in alike.values())
    for recipe, row, details in zip(recipes, rows, phrases, strict=True):
        if ("eps", 0) in recipe and row.get("method") != "natural":
            details.insert(0, "no adversary")
        if row.get("awp_gamma") and "awp" not in row.get("method", "") and "awp_gamma" not in varied:
            details.append("with AWP")
        if unexplained:
            details.append(f"training data {row['data_sha256'][:6]}")
        if row.get("extra_data"):
            details.append(f"extra data: {row['extra_data']}")
    return dict(zip(recipes, phrases, strict=True))


def _effective(settings: Settings) -> Settings:
    attacked = settings.get("method") != "natural" and settings.get("eps") != 0
    return {key: value for key, value in settings.items() if attacked or key not in THREAT}


def _varies(key: str, rows: Sequence[Settings]) -> bool:
    def several(group: Iterable[Settings]) -> bool:
        return len({row.get(key) for row in group}) > 1

    if key in THREAT | {"alpha", "extra_ratio"}:  # absent only where the label already says why
        return several(row for row in rows if key in row)
    if key.startswith(METHODS_OWN):  # one value for each method is that method's default
        return any(map(several, grouped(rows, lambda row: row.get("method")).values()))
    return several(rows)
