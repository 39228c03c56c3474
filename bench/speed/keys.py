"""What `bench speed` measures."""

KEYS = ("at_step", "trades_step", "engm_cost", "quick_step", "pgd20", "autoattack", "fast")
