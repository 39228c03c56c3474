"""A paragraph that says what was done, with BibTeX for the methods, attacks and data sets that it names."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from bench.leaderboards.checkpoints import AUTOATTACK, CLEAN, PGD, PROVED, weakest_first
from bench.leaderboards.labels import method_title
from bench.leaderboards.paper.groups import Group, for_each
from bench.leaderboards.paper.main_table import averaged_over, seeds_phrase, trials_phrase
from bench.leaderboards.paper.typesetting import breakable
from bench.leaderboards.render.pairs import scope_of_plan
from bench.leaderboards.render.training import training_phrase
from bench.leaderboards.render.tuning import scoring
from bench.leaderboards.rows import Row
from bench.leaderboards.selection import distinct
from bench.leaderboards.text import joined, once_each, setting
from bench.methods import METHODS, adds_awp, outer_named
from bench.records.result import TrainingInfo
from bench.suites import attack_of
from bench.wording import counted

# The keys of templates/references.bib, by the name of a method, optimiser, attack, threat or data set.
_SOURCES = {
    "at": ["madry2018towards"],
    "trades": ["zhang2019theoretically"],
    "mart": ["wang2020improving"],
    "awp": ["wu2020adversarial"],
    "trades-awp": ["zhang2019theoretically", "wu2020adversarial"],
    "mart-awp": ["wang2020improving", "wu2020adversarial"],
    "fat": ["zhang2020attacks"],
    "ft": ["marullo2021friendly"],
    "nft": ["marullo2022being"],
    "engm": ["dabouei2022revisiting"],
    "engm-fast": ["dabouei2022revisiting"],
    "muon": ["jordan2024muon"],
    "pgd": ["madry2018towards"],
    "quick": ["dejorge2022make"],
    PGD: ["madry2018towards"],
    AUTOATTACK: ["croce2020reliable"],
    PROVED: ["zhang2018efficient", "xu2021fast"],
    "l1": ["croce2021mind"],
    "spatial": ["engstrom2019exploring"],
    "cifar10": ["krizhevsky2009learning"],
    "cifar100": ["krizhevsky2009learning"],
    "mnist": ["lecun1998gradient"],
    "fashionmnist": ["xiao2017fashion"],
    "svhn": ["netzer2011reading"],
    "intervals": ["bonett2012adjusted"],
}
# A citation stands in the text between these two characters, until the text around it has been escaped.
_CITATION = re.compile("⟦([a-z0-9,]+)⟧")


def methods_paragraph(groups: Sequence[Group]) -> tuple[str, str]:
    """Return the paragraph as LaTeX, with one sentence a line, and the BibTeX entries that it cites."""
    rows = [row for group in groups for row in group.rows.values()]
    sentences = [*_training(groups), *_tuning(groups), *_testing(groups, rows), *_statistics(groups), _software(rows)]
    cited = {key for sentence in sentences for keys in _CITATION.findall(sentence) for key in keys.split(",")}
    stored = (files("bench.leaderboards.paper") / "templates/references.bib").read_text(encoding="utf-8")
    entries = [entry for entry in stored.strip().split("\n\n") if entry.partition("{")[2].partition(",")[0] in cited]
    return "".join(f"{_as_latex(sentence)}\n" for sentence in sentences), "\n\n".join(entries) + "\n"


def _as_latex(sentence: str) -> str:
    parts = _CITATION.split(sentence)  # Every second part is the keys of a citation.
    return "".join(rf"~\cite{{{part}}}" if place % 2 else breakable(part) for place, part in enumerate(parts))


def _citing(text: str, *names: str) -> str:
    keys = once_each(key for name in names for key in _SOURCES.get(name, []))
    return f"{text}⟦{','.join(keys)}⟧" if keys else text


def _training(groups: Sequence[Group]) -> Iterator[str]:
    trained = {row: group.board for group in groups for row in group.rows.values() if row.runs}
    outside = once_each(name for group in groups for name, row in group.rows.items() if not row.runs)
    data = joined(once_each(_citing(group.board.data, group.board.data_key) for group in groups))
    if outside:
        yield f"We evaluate {counted(len(outside), 'model')} of outside origin on {data}."
    if not trained:
        return
    every = [row.settings for row in trained]

    def values(key: str) -> list[str]:
        return once_each(setting(key, settings[key]) for settings in every if key in settings)

    ablated = [pair for group in groups for pair in group.pairs if pair.lacked_part]
    methods = once_each(
        _citing(method_title(row.settings), method) if (method := row.settings.get("method", "")) in METHODS else name
        for group in groups
        for name, row in group.rows.items()
        if row.runs and all(pair.row is not row for pair in ablated)
    )
    if any(map(adds_awp, every)):
        methods.append(_citing("added AWP", "awp"))
    sentence = f"We train with {joined(methods)} on {data}"
    if (outers := values("outer")) not in ([], ["msgd"]):
        sentence += f", with {' or '.join(_citing(outer_named(name).title, name) for name in outers)} as the outer step"
    yield f"{sentence}."
    if ablated:
        yield f"An ablation changes one part at a time: {joined(once_each(pair.lacked_part for pair in ablated))}."
    attacks = once_each(
        str(settings.get("inner", "pgd")) for settings in every if "method" in settings and settings.get("eps")
    )
    yield _citing(f"Each run trains {training_phrase(trained, with_optimizer=False)}", *attacks) + "."
    parts = {"optimizer": "optimiser", "batch_size": "batch size", "schedule": "schedule", "augment": "augmentation"}
    recipe = [
        f"the {word} is {' or '.join(_citing(value, value) for value in values(key))}"
        for key, word in parts.items()
        if values(key)
    ]
    if recipe:
        yield f"T{joined(recipe)[1:]}."
    runs = [run for row in trained for run in row.runs if not run.settings.get("trainer")]
    if len(runs) < sum(len(row.runs) for row in trained):
        yield "Of a training loop of our own we test the model that it returns."
    if runs and all(map(_is_best_epoch, runs)):
        yield "Of each run we test the epoch with the best accuracy on held-out training examples."
    elif runs and all(run.epoch == run.settings.get("epochs") for run in runs):
        yield "Of each run we test the last epoch."


def _is_best_epoch(run: TrainingInfo) -> bool:
    scores = {entry["epoch"]: entry["val_robust"] for entry in run.history if "val_robust" in entry}
    return run.epoch in scores and scores[run.epoch] == max(scores.values())


def _tuning(groups: Sequence[Group]) -> Iterator[str]:
    trained = [group for group in groups if any(row.runs for row in group.rows.values())]
    searches = [row.search for group in trained for row in group.rows.values() if row.search]
    if searches:
        tuned = joined(sorted({key for search in searches for key in search.chosen}))
        yield f"Each method is tuned in {for_each(trained, trials_phrase)}. The settings searched are {tuned}."
        yield f"A trial's score is {' or '.join(once_each(map(scoring, searches)))}; no trial sees the test set."
    elif trained:
        yield "No setting was tuned."


def _testing(groups: Sequence[Group], rows: Sequence[Row]) -> Iterator[str]:
    examples = for_each(groups, lambda group: counted(group.board.examples, "test example"))
    threats = once_each(_citing(group.board.threat, group.board.norm) for group in groups if group.board.eps)
    yield f"We test on {examples}, under {' and under '.join(threats) or 'no attack'}."
    if any(group.board.balanced for group in groups):
        yield f"Accuracy is the mean over {for_each(groups, averaged_over)}."
    if attacked := [group for group in groups if group.board.ranked_by not in (None, CLEAN)]:
        attacks = for_each(
            attacked, lambda group: _attacks(group.board.criterion.attacks if group.board.criterion else [])
        )
        yield f"An example counts as robust if it survives {attacks}, so robust accuracy is an upper bound."
    ranking = {key for group in attacked if group.board.criterion for key in group.board.criterion.attacks}
    if others := [key for key in weakest_first(key for row in rows for key in row.scores) if key not in ranking]:
        yield f"Some models or examples also met {_attacks(others)}."
    if any(PROVED in row.scores for row in rows):
        yield _citing("Proved accuracy is a lower bound by linear relaxation", PROVED) + "."


def _attacks(keys: Iterable[str]) -> str:
    def described(key: str) -> str:
        if key in ("fast", "deep"):
            return f"{attack_of(key).name} of robustness-bench (which is not AutoAttack)"
        return _citing(attack_of(key).name, key)

    return joined([described(key) for key in keys])


def _statistics(groups: Sequence[Group]) -> Iterator[str]:
    if any(len(row.checkpoints) > 1 for group in groups for row in group.rows.values()):
        yield f"We report the mean and standard deviation over {for_each(groups, seeds_phrase)}."
    if not (pairs := [pair for group in groups for pair in group.pairs]):
        return
    sentence = _citing("Differences are paired by test example", "intervals")
    if any(pair.seeds > 1 for pair in pairs):
        sentence += ", and their 95% intervals treat seeds and examples as crossed random effects"
    yield f"{sentence}."
    for study in distinct(pair.study for pair in pairs if pair.planned):
        shares = [counted(len(study.planned), "planned comparison")]
        if study.spent_attempts:
            shares.append(f"{counted(len(study.spent_attempts), 'earlier attempt')} on the same test set")
        if len(study.looks) > 1:
            shares.append(f"the looks after {joined(list(map(str, study.looks)))} seeds")
        yield f"The error rate of 5% covers {joined(shares)} together{scope_of_plan(study, pairs)}."
    if any(pair.exploratory for pair in pairs):
        yield "Comparisons that were not planned are exploratory: each of their intervals holds for that pair alone."


def _software(rows: Sequence[Row]) -> str:
    results = [result for row in rows for seed in row.checkpoints for result in seed.results]
    packages = []
    for package, title in {"bench": "robustness-bench", "torch": "PyTorch"}.items():
        if versions := sorted({result.versions[package] for result in results if package in result.versions}):
            packages.append(f"{title} {' or '.join(versions)}")
    devices = sorted({result.device for result in results} | {run.device for row in rows for run in row.runs})
    return f"We used {joined(packages)}, on {joined(devices)}."
