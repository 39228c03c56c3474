"""Where a question was asked on several data sets or networks, one sentence on where the gain holds."""

from collections import Counter
from collections.abc import Iterator, Sequence

from bench.leaderboards.checkpoints import grouped
from bench.leaderboards.comparisons import BETTER, EQUIVALENT, UNDECIDED, WORSE, Comparison
from bench.leaderboards.selection import distinct
from bench.leaderboards.terms import unequal_terms
from bench.leaderboards.text import joined, once_each
from bench.wording import counted

_MIRRORED = {BETTER: WORSE, WORSE: BETTER}


def conclusions(comparisons: Sequence[Comparison]) -> list[str]:
    """Return a sentence for each pair of sides that a plan compares on several data sets or networks."""
    repeated = [pair for pair in comparisons if pair.planned and pair.condition]
    sentences = []
    for study in distinct(pair.study for pair in repeated):
        questions = grouped((pair for pair in repeated if pair.study == study), lambda pair: pair.as_asked)
        sentences += [_conclusion(pairs) for pairs in questions.values()]
    return sentences


def _conclusion(pairs: Sequence[Comparison]) -> str:
    first, places = pairs[0], _places(pairs)
    name, rival = first.side_names
    verdicts = [pair.verdict for pair in pairs]
    if first.lacked_part:  # In an ablation, the gain in question is the full method's.
        name, rival = rival, f"itself {first.variant}" if first.variant != name else name
        verdicts = [_MIRRORED.get(verdict, verdict) for verdict in verdicts]
    where: dict[str, list[str]] = {}
    for verdict, place in zip(verdicts, places, strict=True):
        where.setdefault(verdict, []).append(place)

    gain = f"of {name} over {rival}"
    if first.balanced:
        gain += ", in the mean over classes,"
    exceptions = joined(list(_exceptions(where, _not_compared(pairs))))
    if BETTER not in where:
        clauses = [f"No gain {gain} is shown: it {exceptions}"]
    elif exceptions:
        clauses = [f"The gain {gain} holds on {joined(where[BETTER])}, but it {exceptions}"]
    else:
        clauses = [f"The gain {gain} holds everywhere that it was tested: on {joined(where[BETTER])}"]

    at_a_cost = [place for pair, place in zip(pairs, places, strict=True) if pair.costs_clean_accuracy]
    if costly := [place for place in at_a_cost if place in where.get(BETTER, [])]:
        clauses.append(f"the gain costs clean accuracy on {joined(costly)}")
    if unequal := [place for pair, place in zip(pairs, places, strict=True) if unequal_terms(pair.row, pair.control)]:
        clauses.append(f"the terms are unequal on {joined(unequal)}")
    return "; ".join(clauses) + "."


def _exceptions(where: dict[str, list[str]], not_compared: list[str]) -> Iterator[str]:
    for verdict in (WORSE, EQUIVALENT, UNDECIDED):
        if verdict in where:
            yield f"is {verdict} on {joined(where[verdict])}"
    for verdict, places in where.items():
        if obstacle := verdict.partition(": ")[2]:
            yield f"has no verdict on {joined(places)} ({obstacle})"
    if not_compared:
        yield f"was not compared on {joined(not_compared)}"


def _places(pairs: Sequence[Comparison]) -> list[str]:
    """Name each pair's data set and network. Where those were evaluated in several ways, say in which."""
    uses = Counter(pair.condition for pair in pairs)
    return [
        f"{pair.condition} ({pair.row.threat.label}, {counted(pair.contrast.examples, 'example')})"
        if uses[pair.condition] > 1
        else pair.condition
        for pair in pairs
    ]


def _not_compared(pairs: Sequence[Comparison]) -> list[str]:
    """List the conditions in which the plan asks this question, and from which there is no result."""
    study, sides = pairs[0].study, set(pairs[0].as_asked)
    planned = [
        study.conditions[row]
        for row, control in study.planned
        if row in study.conditions and {study.asked.get(row), study.asked.get(control)} == sides
    ]
    return [condition for condition in once_each(planned) if all(pair.condition != condition for pair in pairs)]
