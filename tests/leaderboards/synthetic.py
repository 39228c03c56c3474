"""Made-up results, shaped like the evaluator's."""

import hashlib
import json
import math
from dataclasses import replace

import numpy as np

from bench.records.result import Corruptions, DataInfo, Flag, ModelInfo, Result, ThreatInfo, TrainingInfo
from bench.records.tuning import SearchInfo
from bench.threats import make_threat

SOFTMAX = Flag("softmax_output", "The model ends in a softmax, which hides its gradients.")
SETTINGS = {
    "method": "at", "outer": "msgd", "optimizer": "sgd", "arch": "small-cnn", "data": "cifar10", "norm": "l2",
    "eps": 128 / 255, "step": 15 / 255, "steps": 10, "epochs": 200, "batch_size": 128, "lr": 0.1, "seed": 0,
    "alpha": None, "ema": None, "extra_data": None, "awp_gamma": None, "inner": "pgd",
}  # fmt: skip


def sha(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def bits(kept):
    return (np.asarray(kept, dtype=np.uint8) + ord("0")).tobytes().decode()


def training(history=(), data_sha256="train", last_pgd20=48.0, code=None, search=None, passes=None, **changes):
    settings = SETTINGS | {"alpha": 5.0 if "engm" in str(changes.get("outer")) else None} | changes
    command = "bench train " + " ".join(f"--{key} {settings[key]}" for key in ("method", "outer", "norm", "seed"))
    overfit = None if last_pgd20 is None else 4.0
    run = TrainingInfo(settings, command, data_sha256, 754.0, "cpu", 3, list(history), last_pgd20, overfit, code)
    return replace(run, search=search, passes=passes)


def searched(lr, tried=(0.03, 0.1, 0.3, 1.0), **recipe):
    """The settings of a run whose rate a search chose."""
    return {"lr": lr, "search": SearchInfo({"lr": lr}, {"lr": list(tried)}, len(tried), [100], recipe, 50.0)}


def recipe(method, *counts, n=200, settings=None, **given):
    """One result for each seed, with that many robust examples."""
    runs = [training(method=method, seed=seed, **settings or {}) for seed in range(len(counts))]
    return [result(f"{method}-{s}", runs[s], fast=ones(count, n), **given) for s, count in enumerate(counts)]


def ones(count, examples=200):
    return ("1" * count).ljust(examples, "0")


def result(name="model", run=None, *, weights=None, data="cifar10", sample="test", note="", norm="l2", eps=128 / 255,
           flags=(), standard=True, step=None, **outcomes):  # fmt: skip
    outcomes = outcomes or {"pgd20": "1100"}
    examples = max(map(len, outcomes.values()))
    outcomes = {"clean": "1" * examples} | outcomes
    kept = [np.frombuffer(string.ljust(examples, "1").encode(), np.uint8) == ord("1") for string in outcomes.values()]
    return Result(
        name, ModelInfo(name, "small-cnn", "cifar10", 95_000, weights or sha(name, run and run.settings)),
        DataInfo(data, 10, sha(sample), note), ThreatInfo(norm, eps, step or make_threat(norm, eps).step),
        outcomes | {"best_known": bits(np.all(kept, axis=0))}, list(flags), {"clean": 0.1}, 0, "cpu", {"bench": "0"},
        f"bench eval runs/{name}", standard, run,
    )  # fmt: skip


def save(folder, *results):
    for made in results:
        text = json.dumps(made.to_dict(), indent=1)
        path = folder / "results" / f"{sha(text)[:12]}.result.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return folder


def sweep(norm="l2", seeds=3, examples=2000, epochs=40, **changes):
    """Five methods × two optimisers, with correlated outcomes and curves that overfit."""
    rng = np.random.default_rng(len(norm))
    difficulty = rng.normal(size=examples)
    eps = {"l2": 128 / 255, "linf": 8 / 255}[norm]
    for method, level, gain in [("at", 0.3, 0.12), ("trades", 0.4, 0.03), ("mart", 0.42, 0), ("awp", 0.5, 0.03),
                                ("ft", 0.25, -0.1)]:  # fmt: skip
        for outer, seed in [(outer, seed) for outer in ("msgd", "engm") for seed in range(seeds)]:
            skill = level + gain * (outer == "engm") + rng.normal(0, 0.008) - 0.5 * (norm == "linf")
            margin = skill - difficulty + rng.normal(0, 0.15, examples)
            history = [
                {
                    "epoch": float(epoch), "lr": 0.1, "loss": 0.4 + 1.6 / math.sqrt(epoch), "seconds": 20.0,
                    "val_clean": 88 - 40 / math.sqrt(epoch) + rng.normal(0, 0.5),
                    "val_robust": 50 + 30 * skill - 25 / epoch + rng.normal(0, 0.5)
                    + (epoch > epochs / 2) * (12 - (14 if outer == "msgd" else 11) * epoch / epochs),
                }
                for epoch in range(1, epochs + 1)
            ]  # fmt: skip
            settings = {"method": method, "outer": outer, "seed": seed, "norm": norm, "eps": eps, "epochs": epochs}
            yield result(
                f"{method}-{outer}-{norm}-{seed}", training(history, **settings | changes), norm=norm, eps=eps,
                clean=bits(margin > level - 1.2 - 0.2 * (method == "at")), pgd20=bits(margin > -0.06),
                fast=bits(margin > 0), autoattack=bits(margin[:100] > -0.005),
            )  # fmt: skip


def profiled(made):
    """With classes, a curve, corruptions and kept epochs that follow from its accuracy."""
    robust, clean = made.accuracy["fast"], made.accuracy["clean"]
    levels = {kind: [clean - drop * level for level in range(1, 6)] for kind, drop in [("fog", 2), ("snow", 4)]}
    return replace(
        made,
        labels=" ".join(str(index % 3) for index in range(made.examples)),
        class_names=["cat", "dog", "ship"],
        curve=[[0.0, clean], [made.threat.eps, robust], [2 * made.threat.eps, robust / 3]],
        curve_attack="fast",
        corruptions=Corruptions("CIFAR-10-C", "hash", 100, levels, clean - 9),
        by_epoch=[{"epoch": 4, "clean": clean, "pgd20": robust}, {"epoch": 8, "clean": clean, "pgd20": robust - 2}],
    )
