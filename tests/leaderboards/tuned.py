"""Made-up results of contests."""

from bench.leaderboards.planning import adopt_plan, record_attempts
from bench.leaderboards.study import Study
from bench.records.tuning import SearchInfo, Trial
from tests.leaderboards.synthetic import ones, result, save, training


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


def asked_on_each(folder, counts, ablation=None):
    """Fill a folder as `versus` does, given each side's robust examples by data set and network. Return the plan.

    The first side is the baseline. A side is a method, which "without NAME" or "with msgd" may follow.
    """
    runs, asked, conditions, planned, results = {}, {}, {}, [], []
    for (data, arch), sides in counts.items():
        keys = {side: f"{side} data={data} arch={arch}" if len(counts) > 1 else side for side in sides}
        baseline, *others = keys.values()
        planned += [(other, baseline) for other in others]
        for side, count in sides.items():
            method, *change = side.split()
            settings = {"method": method, "arch": arch, "outer": "msgd" if "msgd" in change else "engm"}
            settings |= {"kl_weight": 0.0 if "kl-weight" in change else 6.0} if method == "trades" else {}
            made = [
                result(f"{keys[side]} {seed}", training(seed=seed, **settings), data=data, sample=data,
                       clean=ones(1800, 2000), fast=ones(count + seed, 2000))
                for seed in range(3 if count else 0)
            ]  # fmt: skip
            runs[keys[side]], results = [seed.name for seed in made] or ["to come"], results + made
            if len(counts) > 1:
                asked[keys[side]], conditions[keys[side]] = side, f"{data} with {arch}"
    names = {key: asked.get(key, key) for key in runs}
    plan = Study(next(iter(sides)), names, planned, runs, ablation=ablation or {}, asked=asked, conditions=conditions)
    adopt_plan(folder, plan)
    for made in results:
        save(folder / made.name, made)
    record_attempts(folder)
    return plan
