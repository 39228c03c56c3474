"""What `bench speed` measures."""

KEYS = ("at_step", "trades_step", "engm_cost", "pgd20", "autoattack", "fast")
