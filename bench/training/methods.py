"""A method's name is a row in this table; nothing else in training asks which method it runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    objective: str
    curriculum: str = "none"
    awp_gamma: float = 0.0


METHODS = {
    "natural": Method("natural"),
    "at": Method("at"),
    "trades": Method("trades"),
    "mart": Method("mart"),
    "awp": Method("at", awp_gamma=0.01),
    "trades-awp": Method("trades", awp_gamma=0.005),
    "mart-awp": Method("mart", awp_gamma=0.01),
    "fat": Method("fat"),
    "ft": Method("at", "ft"),
    "nft": Method("at", "nft"),
}

# The settings that only one objective or curriculum reads, with their defaults.
OWN_SETTINGS: dict[str, dict[str, float | bool]] = {
    "trades": {"kl_weight": 6.0},
    "mart": {"kl_weight": 6.0},
    "fat": {"fat_tau": 0},
    "ft": {"ft_ratio": 0.25, "ft_steps": 10, "ft_rate": 0.01, "ft_confidence": 0.98},
    "nft": {
        "ft_ratio": 0.25,
        "nft_rate": 1e-4,
        "nft_eta": 1000.0,
        "nft_filters": 64,
        "nft_blocks": 2,
        "nft_labels": False,
    },
}


def method_row(name: str) -> Method:
    """Any other name is a user's FILE.py:callable, which is its own objective."""
    return METHODS.get(name, Method(name))
