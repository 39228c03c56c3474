"""The attacks that an evaluation can run, and the suites that group them. Nothing here imports torch.

How each one runs is in `bench.evaluation.attacks`, under the same key.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttackInfo:
    key: str  # Its name in a result's `outcomes`.
    column: str  # Its heading in a table.
    name: str  # What a sentence calls it.
    meaning: str  # What it is, for a reader who has not met it.
    strength: int = 0  # A higher one is more to be believed. It is 0 if unknown.
    passes: int = 0  # What it typically spends on a survivor, forward and backward. It is 0 if unknown.


ATTACKS = {
    attack.key: attack
    for attack in [
        AttackInfo(
            "pgd20", "PGD-20", "PGD-20", "20 steps of projected gradient descent, which overstates robustness", 1, 42
        ),
        AttackInfo("fast", "Fast", "the fast attack", "this project's own attack, which is not AutoAttack", 2, 60),
        AttackInfo("deep", "Deep", "the deep search", "the fast attack, then a long search on near survivors", 3, 5000),
        AttackInfo(
            "autoattack", "AA", "AutoAttack", "AutoAttack (Croce and Hein 2020), run with its authors' code", 4, 9700
        ),
    ]
}

# AutoAttack's loops cost the same Python time for any batch. At its authors' 250, that would keep a GPU waiting.
AUTOATTACK_BATCH = {"cpu": 250, "cuda": 2000}

HALF_PRECISIONS = ("fp16", "bf16")  # A run or a result lists them among its speed-ups.

# These are the attacks that each suite runs after the clean pass.
SUITES = {
    "pgd": ("pgd20",),
    "fast": ("pgd20", "fast"),
    "standard": ("pgd20", "fast", "autoattack"),
    "all": ("pgd20", "fast", "autoattack"),
    "deep": ("pgd20", "fast", "deep"),
    "verdict": ("fast",),
}
# This suite does only what a comparison reads. It attacks no other epoch of a run, and draws no sheet of breaks.
VERDICT_SUITE = "verdict"


def attack_of(key: str) -> AttackInfo:
    """Describe the attack with this key. An unknown key is an attack that the user added, and is its own name."""
    return ATTACKS.get(key) or AttackInfo(key, key, key, "an attack added with --attack or --steps")
