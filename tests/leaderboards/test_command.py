import io
import json
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import replace

import pytest
from rich.console import Console

import bench
from bench.cli import leaderboard as command
from bench.errors import ResultError, UsageError
from bench.leaderboards.generating import leaderboard
from bench.leaderboards.planning import adopt_plan
from bench.leaderboards.study import Study
from bench.records.result import Claim, Flag
from tests.leaderboards.synthetic import ones, result, save, sweep, training
from tests.leaderboards.test_terms import diverge


def run(*arguments):
    parser = ArgumentParser()
    parser.add_argument("--json", action="store_true")
    command.add_arguments(parser)
    return command.run(parser.parse_args(list(map(str, arguments))))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_results_are_found_in_folders_through_links_and_by_name(tmp_path):
    save(tmp_path / "runs/deep/down", result("a"))
    save(tmp_path / "elsewhere", result("b"))
    (tmp_path / "runs/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    (tmp_path / "runs/config.json").write_text("{}")
    (tmp_path / "c.json").write_text(json.dumps(result("c").to_dict()), encoding="utf-8-sig")
    before = contents(tmp_path)
    (board,) = leaderboard([tmp_path / "runs", str(tmp_path / "c.json")]).boards
    assert [row.label for row in board.rows] == ["a", "b", "c"]
    assert contents(tmp_path) == before


def test_every_unreadable_result_is_named_and_nothing_is_written(tmp_path):
    newer = json.dumps(result().to_dict() | {"format": 99}).encode()
    damaged = {"cut": newer[:50], "empty": b"", "binary": b"\x80\x81", "list": b"[]", "newer": newer}
    for name, content in damaged.items():
        (tmp_path / f"{name}.result.json").write_bytes(content)
    with pytest.raises(ResultError) as error:
        leaderboard([save(tmp_path, result()), tmp_path / "missing"], tmp_path / "out")
    assert all(f"{name}.result.json" in str(error.value) for name in damaged)
    assert "missing" in str(error.value)
    assert not (tmp_path / "out").exists()


def test_a_folder_without_results_is_a_mistake(tmp_path):
    with pytest.raises(UsageError, match="bench eval"):
        leaderboard([tmp_path])


def test_check_finds_missing_changed_and_left_over_files(tmp_path):
    save(tmp_path, result("kept", autoattack="1100"))
    (gone,) = contents(save(tmp_path / "gone", result("gone", autoattack="1000")))
    assert run(tmp_path, "--out", tmp_path, "--check") == 1
    assert run(tmp_path, "--out", tmp_path) == 0
    users_own = tmp_path / "robustbench/cifar10/L2/mine.json"
    users_own.write_text("{}")
    assert run(tmp_path, "--out", tmp_path, "--check") == 0

    (tmp_path / "leaderboard.md").write_text((tmp_path / "leaderboard.md").read_text() + "older")
    assert leaderboard([tmp_path], tmp_path, check=True).stale == [tmp_path / "leaderboard.md"]
    gone.unlink()
    before = contents(tmp_path)
    (left_over,) = tmp_path.glob("robustbench/*/*/gone-*.json")
    assert left_over in leaderboard([tmp_path], tmp_path, check=True).stale
    assert contents(tmp_path) == before

    plots = sorted(tmp_path.glob("plots/*"))
    assert leaderboard([tmp_path], tmp_path).removed == [left_over, *plots]
    assert users_own.exists()
    assert run(tmp_path, "--out", tmp_path, "--check") == 0


@pytest.mark.parametrize("name", ["index.html", "leaderboard.md", "leaderboard.csv", "leaderboard.json"])
def test_a_users_own_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("my own")
    before = contents(save(tmp_path, result()))
    with pytest.raises(UsageError, match=name):
        leaderboard([tmp_path], tmp_path)
    assert contents(tmp_path) == before


def test_an_entry_that_the_user_filled_in_stays(tmp_path):
    (entry,) = (p for p in leaderboard([save(tmp_path, result(autoattack="10"))], tmp_path).written if "L2" in p.parts)
    entry.write_text(filled := entry.read_text().replace('"authors": ""', '"authors": "Us"'))
    for folder in (tmp_path, save(tmp_path / "other", result("other"))):
        leaderboard([folder], tmp_path)
        assert entry.read_text() == filled


def test_no_output_names_a_users_folder(tmp_path):
    home = "/home/alice/work"
    runs = [training(method=f"{home}/my.py:loss", init=f"{home}/a.pt", schedule=f"{home}/my.py:rate"), training()]
    flags, outcomes = [Flag("x", f"See {home}/my.py.")], {"autoattack": "10", f"{home}/my.py:hop": "10"}
    made = [
        result("r", replace(run, command=f"bench train --data {home}/d.npz"), flags=flags, **outcomes) for run in runs
    ]
    made = [replace(own, model=replace(own.model, arch=f"{home}/net.py:Net", source=f"{home}/r")) for own in made]
    words = f"{home}/my.py:loss"
    adopt_plan(save(tmp_path / "runs", *made), Study(f"{home}/gone", {words: words}, [(words, "at")]))
    report = leaderboard([tmp_path / "runs"], tmp_path / "site", names={"at": f"{home}/theirs"})
    assert [(pair.name, pair.baseline) for pair in report.boards[0].planned] == [("my.py:loss", "theirs")]
    texts = [path.read_bytes().decode("latin-1") for path in [*report.written, tmp_path / "runs/board.json"]]
    texts.append(json.dumps(bench.compare(*made).to_dict()))
    assert not [text for text in texts if "alice" in text or tmp_path.name in text]


def test_defaults_and_json(tmp_path, monkeypatch, capsys):
    save(tmp_path / "runs", result())
    monkeypatch.chdir(tmp_path)
    assert run("--json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["boards"][0]["rows"][0]["accuracy"]["pgd20"]["mean"] == 50
    assert "PGD-20" in printed.err
    assert (tmp_path / "runs/leaderboard/index.html").is_file()


@pytest.mark.parametrize("width", [60, 80, 120])
def test_the_terminal_loses_no_figure(tmp_path, width):
    outcomes = {"standard": False, "pgd20": "1" * 7 + "0" * 4, "fast": "1" * 6 + "0" * 5}
    runs = [
        result("r", training(outer=outer, seed=seed, extra_data="generated-images"), **outcomes, autoattack=kept)
        for outer, seed, kept in [("msgd", 0, "110"), ("msgd", 1, "1100000"), ("engm-fast", 0, "100")]
    ]
    console = Console(width=width, file=io.StringIO())
    command.show(leaderboard([save(tmp_path, *runs, result("[red]\x1b[2J", **outcomes))]), console)
    text = console.file.getvalue()
    assert max(map(len, text.splitlines())) <= width
    assert "…" not in text and "\x1b" not in text
    for figure in ["[red]", "100.00", "63.64", "54.55", "28.0–78.7", "66.67", "28.57", "13 min", "ENGM-fast"]:
        assert figure in text


def test_a_table_of_words_alone_reaches_the_terminal(tmp_path, capsys):
    assert run(save(tmp_path, replace(result(), claim=Claim(99, "refuted")))) == 0
    assert "99: refuted" in capsys.readouterr().out


@pytest.mark.parametrize(("second", "shown"), [("1100" * 30, False), ("1010" * 30, True)])
def test_the_terminal_shows_classes_only_if_they_tell_rows_apart(tmp_path, capsys, no_plots, second, shown):
    made = [replace(result(name, fast=kept), labels="0 1 " * 60) for name, kept in (("a", "1100" * 30), ("b", second))]
    run(save(tmp_path, *made))
    assert ("By class" in capsys.readouterr().out) == shown
    assert "By class" in (tmp_path / "leaderboard/leaderboard.md").read_text()


@pytest.mark.parametrize(("last", "shown"), [(99, False), (20, True)])
def test_the_terminal_shows_overfitting_only_if_it_has_a_verdict(tmp_path, capsys, no_plots, last, shown):
    for seed in range(3):
        for method, kept in (("at", 99), ("trades", last)):
            trained = replace(training(method=method, seed=seed), last_outcomes=ones(kept - seed))
            save(tmp_path, result(f"{method}{seed}", trained, pgd20=ones(100)))
    run(tmp_path)
    assert ("Robust overfitting" in capsys.readouterr().out) == shown
    assert "Robust overfitting" in (tmp_path / "leaderboard/leaderboard.md").read_text()


def test_a_seed_that_diverged_is_shown_in_every_format(tmp_path, no_plots):
    diverge(tmp_path / "at-3", seed=3)
    save(tmp_path, *(result(f"at-{seed}", training(seed=seed)) for seed in range(3)))
    leaderboard([tmp_path], tmp_path / "site")
    for name in ("index.html", "leaderboard.md", "leaderboard.tex"):
        assert "(1 more diverged)" in (tmp_path / "site" / name).read_text()
    (row,) = json.loads((tmp_path / "site/leaderboard.json").read_text())["boards"][0]["rows"]
    assert (row["rank"], row["diverged"]) == (None, [3])


def three_recipes(folder):
    settings = [({}, 100), ({"outer": "engm"}, 120), ({"method": "trades", "lr": 0.05}, 140)]
    return save(folder, *(result(f"run{count}", training(**own), fast=ones(count)) for own, count in settings))


@pytest.mark.parametrize(
    "words", ["AT + MSGD (lr=0.1)", "at+msgd", "method=at, outer=msgd", "msgd lr=0.10", "runs/run100/"]
)
def test_a_baseline_is_picked_by_label_settings_or_run(tmp_path, words):
    (board,) = leaderboard([three_recipes(tmp_path)], baseline=words).to_dict()["boards"]
    assert board["baseline"] == "AT + MSGD (lr=0.1)"
    assert [pair["difference"] for pair in board["comparisons"]] == [20, 10]


@pytest.mark.parametrize(("words", "message"), [("at", "fits several rows: AT"), ("mart", "no row 'mart'.*TRADES")])
def test_a_baseline_that_picks_no_single_row_is_refused_or_if_remembered_warned_of(tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        leaderboard([three_recipes(tmp_path)], tmp_path / "out", baseline=words)
    assert not (tmp_path / "out").exists()
    adopt_plan(tmp_path, Study(words))
    assert "the top row stands in" in leaderboard([tmp_path]).boards[0].warnings[0]


def test_a_remembered_baseline_and_names_reach_every_format_until_flags_override_them(tmp_path):
    adopt_plan(three_recipes(tmp_path), Study("engm", {"engm": "Clipped", "trades": "Theirs"}))
    assert run(tmp_path, "--name", "trades", "Ours") == 0
    for name in ("index.html", "leaderboard.md", "leaderboard.tex", "leaderboard.csv", "leaderboard.json"):
        text = (tmp_path / "leaderboard" / name).read_text()
        assert "Ours" in text and "Theirs" not in text
        assert "Against Clipped" in text or ",Clipped,10.0," in text or '"baseline": "Clipped"' in text
    assert leaderboard([tmp_path], baseline="Theirs").boards[0].baseline.method == "TRADES"


def test_plots_go_stale_and_are_removed_with_their_results(tmp_path):
    save(tmp_path, result("a"), result("b", pgd20="1000"))
    written = [path for path in leaderboard([tmp_path], tmp_path).written if path.suffix == ".pdf"]
    assert len(written) == 2 and all(b"/Type3" not in path.read_bytes() for path in written)
    assert set(written) <= set(leaderboard([tmp_path], tmp_path, check=True, names={"b": "c"}).stale)
    (tmp_path / "plots/mine.pdf").write_bytes(b"%PDF")
    assert leaderboard([save(tmp_path / "one", result())], tmp_path).removed == written


def test_another_process_writes_the_same_bytes_without_torch(tmp_path):
    leaderboard([save(tmp_path, *sweep(seeds=2, examples=120, epochs=3))], tmp_path)
    script = (
        "import sys; from bench.leaderboards.generating import leaderboard;"
        "print(leaderboard(sys.argv[1:], sys.argv[1], check=True).stale, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[] False\n"
