import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest

import bench
from bench.cli.main import main
from bench.leaderboards.planning import adopt_plan
from bench.leaderboards.study import Study, read_study
from tests.leaderboards.synthetic import SOFTMAX, ones, recipe, result, save, searched, training

ONE_SEED = Path(__file__).parents[1] / "formats/1/board"


def only(*sides, **given):
    (comparison,) = bench.compare(*sides, **given).comparisons
    return comparison


def test_the_command_gives_the_paired_difference_without_heavy_imports():
    patterns = [str(ONE_SEED / f"cifar10-{method}-msgd-linf-*") for method in ("trades", "at")]
    words = [sys.executable, "-X", "importtime", "-m", "bench", "compare", *patterns, "--json"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    (found,) = json.loads(done.stdout)["comparisons"]
    assert [round(found[key], 2) for key in ("difference", "low", "high")] == [3.15, 1.87, 4.43]
    said = [found[key] for key in ("name", "baseline", "attack", "verdict")]
    assert said == ["AT + MSGD", "TRADES + MSGD", "fast", "no verdict: one seed"]
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "scipy.stats"}


@pytest.mark.parametrize(
    ("baseline", "other", "verdict", "of_weights"),
    [
        (recipe("at", 100, 102, 99), recipe("mart", 130, 133, 131), "better", False),
        (recipe("at", 100, 102, 99), recipe("mart", 70, 71, 69, 72, 70), "worse", False),
        (recipe("at", 100, 102, 99), recipe("mart", 90, 180, 120), "not distinguishable", False),
        (recipe("at", 100), recipe("mart", 190), "no verdict: one seed", False),
        (recipe("at", 100, 100, 100), recipe("mart", 190, 190), "no verdict: two seeds", False),
        (recipe("at", 900, 901, 900, n=2000), recipe("mart", 901, 900, 900, n=2000), "equivalent", False),
        (recipe("at", 100, 102, 99), recipe("mart", 190), "no verdict: one seed", False),
        (recipe("at", 100, 102, 99), recipe("mart", 190, 190, flags=[SOFTMAX]), "no verdict: flagged", False),
        (recipe("at", 100, 102, 99), result(fast=ones(130)), "better", False),
        (result("a", fast=ones(100)), result("b", fast=ones(130)), "better", True),
    ],
)
def test_a_verdict_claims_no_more_than_the_evidence(baseline, other, verdict, of_weights):
    found = only(baseline, other)
    assert (found.verdict, found.of_weights) == (verdict, of_weights)
    assert ("these very weights" in found.sentence) == of_weights


def test_two_runs_can_be_judged_as_weights():
    assert only(recipe("at", 100), recipe("mart", 130), weights=True).sentence.startswith("MART + MSGD is better")


def test_an_open_question_says_what_would_settle_it():
    found = only(recipe("at", 100, 110, 90), recipe("mart", 120, 108, 117))
    assert found.needs[0].seeds > 3 and found.to_settle in found.sentence


def test_folders_files_and_patterns_name_the_same_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for made in recipe("at", 100, 102, 99) + recipe("mart", 130, 133, 131):
        save(tmp_path / made.name.split("-")[0] / made.name, made)
    (tmp_path / "at/at-0.log").write_text("not a result")
    ways = [tmp_path / "at", str(tmp_path / "*/at-*"), list(tmp_path.glob("at/**/*.json"))]
    assert [only(way, tmp_path / "mart").difference for way in ways] == pytest.approx([15.5] * 3)
    split = bench.compare(*sorted(tmp_path.glob("at/*/")))
    assert [pair.name for pair in split.comparisons] == ["at/at-1", "at/at-2"]
    assert "one pattern in quotes" in split.warnings[0]


def test_samples_of_different_lengths_are_compared_on_the_examples_that_they_share():
    short, long = result("a", sample="first", fast="1000"), result("b", fast="11100000")
    with pytest.raises(bench.UsageError, match="share no test examples"):  # a name alone does not show it
        bench.compare(short, long)
    short, long = (
        replace(short, first_sha256="x", labels="0 1 2 1"),
        replace(long, first_sha256="x", labels="0 1 2 1 0 0 0 0"),
    )
    assert only(short, long).difference == 50
    for other in (replace(long, first_sha256="y"), replace(long, labels="0 1 2 11 0 0 0 0")):
        with pytest.raises(bench.UsageError, match="share no test examples"):
            bench.compare(short, other)


def test_one_file_in_two_layouts_is_not_two_seeds():
    first = result(weights="w", fast="1111")
    with pytest.raises(bench.UsageError, match="layout hwc"):
        bench.compare(result("other"), [first, replace(first, model=replace(first.model, layout="hwc"))])


def test_a_chosen_attack_is_compared_where_it_reached_them_all():
    first, second = result("a", fast="1111", autoattack="10"), result("b", fast="1110", autoattack="111")
    assert (only(first, second).difference, only(first, second, attack="autoattack").difference) == (-25, 50)
    with pytest.raises(bench.UsageError, match="Did you mean autoattack"):
        bench.compare(first, second, attack="autoatack")


def studied(folder, study, **counts):
    for made in (made for method, seeds in counts.items() for made in recipe(method, *seeds)):
        save(folder / made.name, made)
    adopt_plan(folder, study)
    return folder


def intervals(pairs):
    return {(pair.name, pair.baseline): (pair.low, pair.high, pair.verdict, pair.exploratory) for pair in pairs}


def test_a_pair_has_one_interval_in_compare_and_on_every_board(tmp_path):
    runs = {"mine": [f"mart-{seed}" for seed in range(12)]}
    study = Study("at", {"mine": "Ours"}, [("mine", "at"), ("awp", "at")], runs)
    folder = studied(tmp_path / "study", study, at=(100, 104, 99, 101, 90), mart=(130, 133, 131), awp=(90, 99, 120))
    (board,), (above,) = bench.leaderboard([folder]).boards, bench.leaderboard([tmp_path]).boards
    shown = intervals(pair for row in board.rows for pair in board.against(row))
    assert intervals(above.comparisons) == intervals(board.planned) == intervals(board.comparisons)
    for sides in permutations(["at", "mart", "awp"], 2):
        assert intervals([only(*(folder / f"{side}-*" for side in sides))]).items() <= shown.items()
    assert all(shown[second, first][:2] == (-high, -low) for (first, second), (low, high, *_) in shown.items())
    assert [shown["Ours", other][2:] for other in ("AT + MSGD", "AWP + MSGD")] == [
        ("better", False),
        ("not distinguishable", True),
    ]


def test_planned_pairs_share_the_error_rate_and_use_the_seeds_that_both_have():
    sides = recipe("at", 100, 104, 99), recipe("mart", 130, 133, 131)
    one, two = (Study(planned=[("mart", "at"), *more]) for more in ([], [("awp", "at")]))
    assert only(*sides, study=two).low < only(*sides, study=one).low == only(*sides).low
    assert only(recipe("at", 100, 104, 99, 10, 190), sides[1], study=one).low == only(*sides).low


def test_without_a_plan_several_comparisons_are_exploratory():
    sides = [result(name, fast=ones(count)) for name, count in [("a", 100), ("b", 110), ("c", 120)]]
    among, alone = bench.compare(*sides).comparisons[0], only(*sides[:2])
    assert (among.low, among.exploratory, alone.exploratory) == (alone.low, True, False)


def test_looks_that_results_have_met_are_not_planned_anew(tmp_path):
    first = Study(planned=[("mart", "at")], looks=[3, 5])
    adopt_plan(tmp_path, replace(first, looks=[3]))
    adopt_plan(tmp_path, first)
    adopt_plan(studied(tmp_path, first, at=(1, 2, 3)), replace(first, looks=[3, 5, 8], gap=2))
    assert (read_study([tmp_path]).looks, read_study([tmp_path]).gap) == ([3, 5], 2)


@pytest.mark.parametrize("text", ['{"gap": -1}', '{"planned": ["at"]}', "[", '{"looks": "3"}'])
def test_a_damaged_plan_is_refused_by_name(tmp_path, text):
    (studied(tmp_path, Study(), at=(1, 2), mart=(1, 2)) / "board.json").write_text(text)
    with pytest.raises(bench.UsageError, match=r"board\.json"):
        bench.compare(tmp_path / "at-*", tmp_path / "mart-*")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("missing*", "Nothing matches"),
        ("model.pt", "bench eval"),
        ("empty", "bench eval"),
        ("mixed", "several recipes: AT"),
        ("linf", "share no test examples under one threat"),
        ("elsewhere", "share no test examples"),
        ("pgd", "No attack covers"),
    ],
)
def test_what_cannot_be_compared_is_refused(other, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("model.pt").write_bytes(b"PK")
    save(Path("mixed"), *recipe("at", 100), *recipe("mart", 100))
    for name, given in {"base": {}, "linf": {"norm": "linf"}, "elsewhere": {"sample": "other"}}.items():
        save(Path(name), *recipe("at", 100, **given))
    save(Path("pgd"), result(pgd20=ones(100)))
    assert main(["compare", "base", other]) == 2
    assert message in capsys.readouterr().err


def test_stored_rows_commands_name_no_stray_folder_or_local_file():
    for model in (m for b in bench.leaderboard([ONE_SEED]).to_dict()["boards"] for r in b["rows"] for m in r["models"]):
        train, (evaluation,) = model["train_command"], model["eval_commands"]
        assert "--data cifar10 " in train and model["needs"] == []
        assert train.split()[-2:] == ["--out", evaluation.split()[2]]


def test_a_rows_commands_repeat_it_in_an_empty_folder(tmp_path, monkeypatch):
    for folder in ("project", "empty"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("my loss.py").write_text(
        "from torch.nn.functional import cross_entropy\n"
        "def loss(model, x, x_adv, y, *, scale=1): return scale * cross_entropy(model(x_adv), y, reduction='none')\n"
    )
    bench.train(
        "deep/my run", arch="fc-a", method="my loss.py:loss:scale=2", epochs=1, steps=1, train_size=200, plain=True
    )
    bench.evaluate_checkpoint("deep/my run", suite="pgd", n=30)

    def row(folder):
        return bench.leaderboard([folder]).to_dict()["boards"][0]["rows"][0]

    before = row("deep")
    (model,) = before["models"]
    assert model["needs"] == ["my loss.py"]
    shutil.copy("my loss.py", tmp_path / "empty")
    monkeypatch.chdir(tmp_path / "empty")
    assert [main(shlex.split(line)[1:]) for line in [model["train_command"] + " --plain", *model["eval_commands"]]] == [
        0,
        0,
    ]
    assert (row("runs")["models"][0]["sha256"], row("runs")["accuracy"]) == (model["sha256"], before["accuracy"])


def test_a_pair_that_a_board_shows_both_ways_is_warned_of_once(tmp_path):
    longer = [
        result(f"mart-{seed}", training(method="mart", seed=seed, epochs=400), fast=ones(150)) for seed in range(3)
    ]
    adopt_plan(save(tmp_path, *recipe("at", 100, 104, 99), *longer), Study(planned=[("mart", "at")]))
    (warning,) = bench.leaderboard([tmp_path]).boards[0].warnings
    assert warning.endswith("epochs for MART + MSGD (epochs=400) against AT + MSGD (epochs=200).")


@pytest.mark.parametrize(("planned", "even"), [([("mart", "at")], True), ([("mart", "at"), ("awp", "at")], False)])
def test_unequal_budgets_that_spare_the_planned_pairs_say_so(tmp_path, planned, even):
    searches = {"at": searched(0.1), "mart": searched(0.1), "awp": searched(0.1, (0.03, 0.1, 0.3))}
    runs = [result(name, training(method=name, **search), fast=ones(100)) for name, search in searches.items()]
    adopt_plan(save(tmp_path, *runs), Study(planned=planned))
    (warning,) = bench.leaderboard([tmp_path]).boards[0].warnings
    assert "3 trials for AWP" in warning
    assert ("not within a planned pair" in warning) == even
