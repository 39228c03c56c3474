"""What a reader must know before quoting a table: how its rows were measured, and whether they met on equal terms."""

from collections.abc import Iterable, Iterator, Sequence

from bench.leaderboards.checkpoints import Criterion, grouped, weakest_first
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.rows import METHODS_OWN, SHAPES_DATA, THREAT, Row
from bench.leaderboards.text import joined, setting
from bench.records.intervals import spread
from bench.suites import HALF_PRECISIONS, attack_of
from bench.wording import counted, listing

_ALGORITHM = ("method", "inner", "outer", "alpha", *METHODS_OWN)
_PART_OF = {"step": "eps", "extra_ratio": "extra_data", "network": "arch", "mix_alpha": "augment"}
_SIMILAR_STEPS = 1.25


def measurement_warnings(rows: Sequence[Row], criterion: Criterion | None) -> Iterator[str]:
    if criterion is None:
        yield "Not ranked: no attack covers every example of every row."
    elif criterion.weak:
        yield (
            f"Measured by {joined([attack_of(key).name for key in criterion.attacks])} alone, which can overstate "
            "robustness. Evaluate every row with --suite fast or --suite standard before quoting this."
        )
    for key in weakest_first(key for row in rows for own in row.checkpoints for key in own.protocols):
        ran = [(str(own.protocols[key]), row.name) for row in rows for own in row.checkpoints if key in own.protocols]
        if len(ways := _names_by_way(ran)) > 1:
            cases = [f"{way} for {listing(names, 4)}" for way, names in ways.items() if way]
            yield f"Figures under {attack_of(key).name} come from different protocols: {'; '.join(cases)}."
    if assumed := [row.name for row in rows if any(r.lent_hashes for own in row.checkpoints for r in own.results)]:
        yield f"Some seeds of {listing(assumed)} hold no hash of your code. They are pooled as if it had not changed."


def hardware_notes(rows: Sequence[Row]) -> Iterator[str]:
    trained = [
        (" in ".join([run.device, *(name for name in run.levers or [] if name in HALF_PRECISIONS)]), row.name)
        for row in rows
        for run in row.runs
    ]
    if len(ways := _names_by_way(trained)) > 1:
        cases = [f"{way} for {listing(names)}" for way, names in ways.items()]
        yield f"Train times compare only on one device and in one precision: {'; '.join(cases)}."


def _names_by_way(ran: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    ways = grouped(dict.fromkeys(ran), lambda pair: pair[0])
    return {way: [name for _, name in own] for way, own in sorted(ways.items())}


def fairness_warnings(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> list[str]:
    trained = [row for row in rows if row.runs and not row.repeat]
    met = grouped(comparisons, lambda pair: frozenset([pair.row.id, pair.control.id]))  # in either direction
    pairs = [(pair.row, pair.control) for pair, *_ in met.values() if pair.row.runs and pair.control.runs]
    return [
        *_untuned_decay(pairs),
        *_edges(trained),
        *_budgets(trained, comparisons),
        *_confounders(pairs),
        *_effective_steps(pairs),
    ]


def _untuned_decay(pairs: Sequence[tuple[Row, Row]]) -> Iterator[str]:
    """Clipping shortens the gradient but not the decay, so one nominal decay is stronger on the clipped side."""
    confounded = [
        f"{row.name} against {control.name}"
        for row, control in pairs
        if row.is_clipped != control.is_clipped
        and any(side.settings.get("weight_decay") and "weight_decay" not in side.tuned for side in (row, control))
    ]
    if confounded:
        yield (
            "The comparison of ENGM with MSGD is confounded: the weight decay was not tuned, and ENGM's clipping acts "
            f"as a stronger decay. That alone can explain a gap of several points for {listing(confounded, 2)}."
        )


def _edges(rows: Sequence[Row]) -> Iterator[str]:
    found: dict[str, list[str]] = {}
    for row in rows:
        for key, value in (row.search.spread[0] if row.search and row.search.spread else row.tuned).items():
            tried = row.search.tried.get(key, []) if row.search else []
            numeric = all(type(candidate) in (int, float) for candidate in tried)
            if numeric and len(set(tried)) > 1 and value and value in (min(tried), max(tried)):  # nothing is below 0
                found.setdefault(f"{key}={setting(key, value)}", []).append(row.name)
    if found:
        cases = "; ".join(f"{value} for {listing(names, 4)}" for value, names in sorted(found.items()))
        yield f"The search's winner lies on the edge of its range, so better values may lie beyond: {cases}."


def _budgets(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> Iterator[str]:
    def budget(row: Row) -> str:
        if not (search := row.search):
            return "no search"
        cheaper = [f"{key}={setting(key, value)}" for key, value in sorted(search.recipe.items())]
        seeds = f" on {len(search.seeds)} seeds" * (len(search.seeds) > 1)
        return counted(search.trials, "trial") + seeds + f" with {joined(cheaper)}" * bool(cheaper)

    if len(budgets := grouped(rows, budget)) > 1:
        shares = (f"{spent} for {listing([row.name for row in own], 4)}" for spent, own in sorted(budgets.items()))
        even = {budget(pair.row) == budget(pair.control) for pair in comparisons if pair.planned} == {True}
        where = ", though not within a planned pair" if even else ""
        yield f"The tuning budgets differ{where}. That favours the rows that got more: {'; '.join(shares)}."


def _confounders(pairs: Sequence[tuple[Row, Row]]) -> Iterator[str]:
    found: dict[str, list[str]] = {}
    for row, control in pairs:
        keys = row.differing(control)
        if any(side.settings.get("method") == "natural" or not side.settings.get("eps") for side in (row, control)):
            keys = keys - THREAT | ({"method"} if "eps" in keys else set())
        keys -= {"step", "steps"} if "inner" in keys else set()
        keys -= {"lr", "momentum"} if "optimizer" in keys else set()  # they mean something else to each optimiser
        keys -= {"eps", "step"} if "norm" in keys else set()
        keys -= {"data_sha256"} if keys.intersection(SHAPES_DATA) else set()
        others = {_PART_OF.get(key, key) for key in keys if not key.startswith(_ALGORITHM)}
        if len(others) + any(key.startswith(_ALGORITHM) for key in keys) > 1:
            things = joined(sorted(key.replace("data_sha256", "training data") for key in others))
            found.setdefault(things, []).append(f"{row.name} against {control.name}")
    if found:
        cases = [f"{things} for {listing(own, 2)}" for things, own in sorted(found.items())]
        yield f"Rows differ in more than the thing compared, so a gap may have another cause: {'; '.join(cases[:4])}."


def _effective_steps(pairs: Sequence[tuple[Row, Row]]) -> Iterator[str]:
    ratios = []
    for pair in pairs:
        plain, clipped = sorted(pair, key=lambda side: side.is_clipped)
        if plain.is_clipped or not clipped.is_clipped or "lr" in clipped.tuned:
            continue
        weight = spread([epoch.get("mean_weight") for run in clipped.runs for epoch in run.history])
        if weight and all(side.settings.get("optimizer") == "sgd" and side.settings.get("lr") for side in pair):
            ratios.append(weight.mean * clipped.settings["lr"] / plain.settings["lr"])
    if unlike := sorted(ratio for ratio in ratios if not 1 / _SIMILAR_STEPS <= ratio <= _SIMILAR_STEPS):
        span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (unlike[0], unlike[-1])))
        yield (
            f"ENGM's learning rate was not tuned, and its clipping makes its effective step {span} times that of the "
            "row it is compared with. A gap may be one of step size: `bench versus` tunes it."
        )
