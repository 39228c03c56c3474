"""Boards and verdicts by other figures than the plain accuracy in a ball: class means, proofs and further threats."""

import base64
import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

import bench
from bench.errors import ResultError
from bench.leaderboards.differences import Contrast, Sample
from bench.leaderboards.generating import render_files
from bench.leaderboards.planning import adopt_plan
from bench.leaderboards.study import ErrorRates, Study
from bench.records.balance import example_weights
from bench.records.result import Proved, ThreatInfo
from tests.leaderboards.synthetic import ones, recipe, result, save, training

LABELS = np.array([0] * 900 + [1] * 100)


def imbalanced(method, common, rare, **fields):
    """Return three seeds that get about this many of the common and of the rare class right."""
    runs = [training(method=method, seed=seed) for seed in range(3)]
    made = [result(f"{method}-{s}", runs[s], fast=ones(common + s, 900) + ones(rare, 100)) for s in range(3)]
    return [replace(seed, labels=" ".join(map(str, LABELS)), **fields) for seed in made]


def by_scikit_learn(results):
    kept = [np.array(list(seed.outcomes["fast"])) == "1" for seed in results]
    return 100 * np.mean([balanced_accuracy_score(LABELS, np.where(right, LABELS, 1 - LABELS)) for right in kept])


def test_balanced_ranks_and_decides_by_the_mean_over_classes(tmp_path):
    at, mart = imbalanced("at", 850, 10), imbalanced("mart", 700, 70)
    (plain,), (balanced,) = (bench.leaderboard([save(tmp_path, *at, *mart)], balanced=b).boards for b in (None, True))
    assert (plain.rows[0].method, balanced.rows[0].method) == ("AT", "MART")
    assert [row.scores["fast"].mean for row in balanced.rows] == pytest.approx(list(map(by_scikit_learn, (mart, at))))

    (by_examples,), (by_classes,) = (bench.compare(at, mart, balanced=b).comparisons for b in (None, True))
    assert (by_examples.verdict, by_classes.verdict) == ("worse", "better")
    assert by_classes.difference == pytest.approx(by_scikit_learn(mart) - by_scikit_learn(at))
    assert f"In the mean over classes, {by_scikit_learn(mart):.2f}% against" in by_examples.sentence
    assert "in the mean over classes" in by_classes.finding and "Over all examples, 77.10%" in by_classes.sentence
    assert b"| Balanced |" in render_files([plain])["leaderboard.md"]


def test_runs_and_plans_say_which_mean_decides_and_the_other_is_exploratory(tmp_path):
    sides = [imbalanced("at", 850, 10, balanced=True), imbalanced("mart", 700, 70, balanced=True)]
    assert bench.compare(*sides).comparisons[0].balanced
    adopt_plan(tmp_path, Study(planned=[("mart", "at")]))
    folders = [save(tmp_path / side[0].name, *side) for side in sides]
    (as_planned,), (afterwards,) = (bench.compare(*folders, balanced=b).comparisons for b in (None, True))
    assert (as_planned.balanced, as_planned.exploratory, afterwards.exploratory) == (False, False, True)


@pytest.mark.parametrize("rare", [10, 100])
def test_the_interval_of_a_difference_of_class_means_covers_the_truth(rare):
    rng, labels = np.random.default_rng(rare), np.array([0] * 500 + [1] * rare)
    weights, rates, covered = example_weights(" ".join(map(str, labels))), ErrorRates(0.05, 0.05), []
    for _ in range(1000):
        # The true means over classes are 60% and 55%.
        sides = [rng.random(len(labels)) < np.where(labels, *shares) for shares in ((0.4, 0.8), (0.2, 0.9))]
        found = Contrast(*(Sample(side[None].astype(np.int8), weights=weights) for side in sides), rates).difference
        covered.append(found.low <= 5 <= found.high)
    assert 0.935 < np.mean(covered) < 0.995


def proved(results, count):
    return [replace(seed, proved=Proved(ones(count, seed.examples), 100 * count / seed.examples)) for seed in results]


def test_a_proof_is_shown_and_decides_only_when_asked(tmp_path):
    at, mart = recipe("at", 150, 151, 152), recipe("mart", 100, 101, 102)
    (board,) = bench.leaderboard([save(tmp_path, *at, *proved(at, 20), *proved(mart, 90))]).boards
    assert [(row.method, row.scores["proved"].mean) for row in board.rows] == [("AT", 10), ("MART", 45)]
    assert board.rows[0].scores["best_known"].mean == 75.5 and b"| Proved |" in render_files([board])["leaderboard.md"]

    (by_proof,) = bench.compare(proved(at, 20), proved(mart, 90), attack="proved").comparisons
    assert (by_proof.verdict, by_proof.difference) == ("better", 35) and "a lower bound" in by_proof.finding
    with pytest.raises(bench.UsageError, match="no proved figure"):
        bench.compare(at, proved(mart, 90), attack="proved")


def test_a_break_of_an_example_that_another_result_proved_is_an_error(tmp_path):
    save(tmp_path, *proved([result(fast="1100")], 2), result(deep="1000"))
    with pytest.raises(ResultError, match="contradict each other"):
        bench.leaderboard([tmp_path])


THREATS = [
    ThreatInfo("linf", 0.1, 0.01),
    ThreatInfo("linf", 0.1, 0.01, mask="a" * 64, mask_name="sky.npy"),
    ThreatInfo("linf", 0.1, 0.01, mask="b" * 64, mask_name="sky.npy"),
    ThreatInfo("linf", 0.1, 0.01, range=(-1, 1)),
    ThreatInfo("linf", 0.1, 0.01, held_values=(0,), fixed=("age",)),
    ThreatInfo("l0", 5, 1),
    ThreatInfo("patch", 5, 1),
    ThreatInfo("spatial", 30, 1, shift=3),
    ThreatInfo("spatial", 30, 1, shift=0),
]


def test_each_threat_has_its_own_board_and_counts_in_the_worst_case(tmp_path):
    def under(threat, name, place):
        kept = "1" * place + "0" + "1" * (19 - place)
        return replace(result(name, fast=kept, autoattack=kept), threat=threat)

    sides = [[under(threat, name, place) for place, threat in enumerate(THREATS)] for name in "ab"]
    report = bench.leaderboard([save(tmp_path, *sides[0], *sides[1])])
    assert len({board.id for board in report.boards}) == len({board.title for board in report.boards}) == len(THREATS)
    assert [row["worst_case"]["mean"] for row in report.to_dict()["threats"][0]["rows"]] == [55, 55]
    assert len(bench.compare(*sides).comparisons) == len(THREATS)
    with pytest.raises(bench.UsageError, match="share no test examples under one threat"):
        bench.compare(sides[0][1], sides[1][2])

    files = render_files(report.boards)
    records = list(csv.DictReader(io.StringIO(files["leaderboard.csv"].decode())))
    assert len({tuple(line[key] for key in ("norm", "shift", "range", "mask", "fixed")) for line in records}) == 9
    # RobustBench's figures and entries are about the plain ball alone.
    assert sum(name.startswith("robustbench") for name in files) == 2
    assert files["leaderboard.md"].count(b"### Published") == 1 and files["leaderboard.tex"].isascii()


def test_a_users_own_loop_is_held_to_what_is_known_of_it():
    unknown = dict.fromkeys(("method", "outer", "optimizer", "arch", "epochs", "batch_size", "lr", "inner"))
    runs = [training(seed=seed, trainer="mine.py:fit", **unknown) for seed in range(3)]
    loop = [result(f"loop-{seed}", runs[seed], fast=ones(150 + seed)) for seed in range(3)]
    loop = [replace(seed, model=replace(seed.model, parameters=500)) for seed in loop]
    (pair,) = bench.compare(recipe("at", 100, 101, 102), loop).comparisons
    assert pair.finding.startswith("mine.py:fit is better than AT + MSGD: ")
    assert "unequal: 500 parameters against 95,000; the training passes of mine.py:fit could not" in pair.finding


def test_a_comparison_displays_as_a_table_and_a_plot():
    report = bench.compare(result("<b>a", fast=ones(100)), result("$b$", fast=ones(150)))
    shown = report._repr_html_()
    assert re.findall("<td>(.*?)</td>", shown)[:4] == ["$b$", "&lt;b&gt;a", "75.00", "50.00"]
    assert base64.b64decode(re.search('base64,(.*?)"', shown)[1]).startswith(b"\x89PNG") and "<b>a" not in shown
    assert repr(report) == report.comparisons[0].finding
