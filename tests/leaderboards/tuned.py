"""Made-up results of a contest whose sides were tuned."""

from bench.records.tuning import SearchInfo, Trial
from tests.leaderboards.synthetic import ones, result, training


def tuned_sides(**given):
    """Return three seeds each of AT and TRADES. Each side had four trials, of which the third diverged."""
    results = []
    for method, lead in (("at", 1), ("trades", 0)):
        tried = [(0.1, 0.0, 30.0, "default"), (0.03, 0.02, 34.0, "proposed"), (1.0, 0.1, None, "proposed"),
                 (0.004, 0.001, 22.0, "rival")]  # fmt: skip
        history = [
            Trial({"lr": lr, "weight_decay": decay}, score and score + lead, origin)
            for lr, decay, score, origin in tried
        ]
        chosen = history[1].settings
        fixed = {"kl_weight": 6.0} if method == "trades" else {}
        search = SearchInfo(
            chosen, {key: sorted(trial.settings[key] for trial in history) for key in chosen}, 4, [1000], {},
            34.0 + lead, attack="fast", images=500, history=history,
            ranges={"lr": (0.001, 1.0), "weight_decay": (1e-5, 0.1)}, fixed=fixed, headroom=0.3,
        )  # fmt: skip
        for seed in range(3):
            run = training(method=method, seed=seed, search=search, passes=2_000_000, **chosen, **fixed)
            results.append(
                result(f"{method}-{seed}", run, clean=ones(150 - seed), fast=ones(90 + 20 * lead + seed), **given)
            )
    return results
