"""The speed of this machine's default paths, as ratios to the code that people usually write."""

STEPS_AND_ATTACKS = ("at_step", "trades_step", "engm_cost", "quick_step", "pgd20", "autoattack", "fast")
WHOLE_RUNS = ("engm_epoch", "versus", "rapid")
KEYS = (*STEPS_AND_ATTACKS, *WHOLE_RUNS)
