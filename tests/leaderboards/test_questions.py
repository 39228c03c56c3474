"""One question on several data sets and networks, and ablations."""

import json
from dataclasses import replace

import pytest

import bench
from bench.leaderboards.generating import render_files
from bench.leaderboards.planning import adopt_plan, commands_in, record_command
from bench.leaderboards.study import Study, study_in
from tests.leaderboards.tuned import asked_on_each

GAIN, LOSS, TIE = {"at": 1000, "mart": 1200}, {"at": 1000, "mart": 800}, {"at": 1000, "mart": 1000}
PARTS = {"trades": 1200, "trades without kl-weight": 1000, "trades with msgd": 1200}
ABLATION = {"kl-weight": "trades without kl-weight", "msgd": "trades with msgd"}


@pytest.mark.parametrize(
    ("outcomes", "sentence"),
    [
        ((GAIN, GAIN), "The gain of mart over at holds everywhere that it was tested: on a with x and b with x."),
        ((GAIN, LOSS), "The gain of mart over at holds on a with x, but it is worse on b with x."),
        ((TIE, LOSS), "No gain of mart over at is shown: it is worse on b with x and is equivalent on a with x."),
        (
            (GAIN, {"at": 1000, "mart": 0}),
            "The gain of mart over at holds on a with x, but it was not compared on b with x.",
        ),
    ],
)
def test_one_sentence_says_where_the_gain_holds(tmp_path, outcomes, sentence):
    asked_on_each(tmp_path, {("a", "x"): outcomes[0], ("b", "x"): outcomes[1]})
    report = bench.leaderboard([tmp_path])
    assert report.conclusions == report.to_dict()["conclusions"] == [sentence]
    files = render_files(report.boards)
    assert sentence.encode() in files["index.html"] and sentence.encode() in files["leaderboard.md"]


def test_all_conditions_share_the_error_rate_as_that_many_rivals_would(tmp_path):
    asked_on_each(tmp_path / "four", {(data, arch): GAIN for data in "ab" for arch in "xy"})
    asked_on_each(tmp_path / "one", {("a", "x"): GAIN})
    asked_on_each(tmp_path / "rivals", {("a", "x"): GAIN | {"awp": 900, "ft": 901, "nft": 902}})
    four, one, rivals = (bench.leaderboard([tmp_path / name]).boards[0] for name in ("four", "one", "rivals"))
    assert four.planned[0].low == rivals.planned[0].low < one.planned[0].low
    alone = bench.compare(*(f"{tmp_path}/four/{side} data=a arch=x*" for side in GAIN))
    assert alone.comparisons[0].low == four.planned[0].low
    assert alone.comparisons[0].finding.startswith("mart is better than at on a with x: +10.00 points")
    assert four.warnings == one.warnings

    asked_on_each(tmp_path / "four", {("a", arch): GAIN for arch in "xy"})  # The dropped data set still counts.
    assert study_in(tmp_path / "four").chances == 4


def test_a_side_has_one_name_on_every_network(tmp_path):
    asked_on_each(tmp_path, {("a", "x"): GAIN, ("a", "y"): LOSS})
    report = bench.leaderboard([tmp_path], names={"mart": "Ours"}, baseline="at")
    assert [row.name for row in report.boards[0].rows] == ["Ours, x", "at, x", "at, y", "Ours, y"]
    assert report.conclusions == ["The gain of Ours over at holds on a with x, but it is worse on a with y."]


def test_an_ablation_is_a_table_of_ticks_and_differences(tmp_path):
    asked_on_each(tmp_path, {("a", "x"): PARTS}, ABLATION)
    report = bench.compare(*(f"{tmp_path}/{side} ?" for side in PARTS))
    (table,) = report.ablation_tables
    assert [[cell.text for cell in line] for line in [*table.lines]] == [
        ["Full method", "✓", "✓", "90.00", "60.05", "–", "–"],
        ["without kl-weight", "–", "✓", "90.00", "50.05", "−10.00", "worse"],
        ["with msgd", "✓", "–", "90.00", "60.05", "+0.00", "equivalent"],
    ]
    assert [column.heading for column in table.columns[1:3]] == ["kl-weight", "engm"]
    files = render_files(bench.leaderboard([tmp_path]).boards)
    assert all(b"Ablation of trades" in files[name] for name in ("index.html", "leaderboard.md", "leaderboard.tex"))


def test_the_gain_of_an_ablation_is_the_full_methods(tmp_path):
    asked_on_each(tmp_path, {("a", "x"): PARTS, ("b", "x"): PARTS | {"trades without kl-weight": 1400}}, ABLATION)
    assert bench.leaderboard([tmp_path]).conclusions[0] == (
        "The gain of trades over itself without kl-weight holds on a with x, but it is worse on b with x."
    )


def test_a_plan_keeps_the_users_parts_and_no_path(tmp_path):
    side, row = "/home/ada/mine.py:loss without share", "/home/ada/mine.py:loss without share data=/home/ada/a.npz"
    plan = Study(ablation={"share": side}, asked={row: side}, conditions={row: "a.npz"}, runs={row: ["run"]})
    adopt_plan(tmp_path, plan)
    stored = json.loads((tmp_path / "board.json").read_text())
    assert "ada" not in str(stored) and stored["asked"].keys() == stored["conditions"].keys() == stored["runs"].keys()
    assert list(stored["asked"].values()) == list(stored["ablation"].values())
    stored["ablation"]["ema"] = "at"
    (tmp_path / "board.json").write_text(json.dumps(stored))
    adopt_plan(tmp_path, replace(plan, ablation={}, asked={}))
    assert (study_in(tmp_path).ablation, study_in(tmp_path).asked) == ({"ema": "at"}, {})


def test_a_folder_keeps_its_commands_and_their_settings_files_as_they_were(tmp_path):
    settings = tmp_path / "grid.toml"
    for text in ("epochs = 1", "epochs = 1", "epochs = 2"):
        settings.write_text(text)
        record_command(tmp_path, f"bench sweep {settings}", [settings, "a-preset"])
    assert [(command.line, command.files) for command in commands_in(tmp_path)] == [
        ("bench sweep grid.toml", {"grid.toml": text}) for text in ("epochs = 1", "epochs = 2")
    ]
