import csv
import html
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from bench.leaderboards.boards import make_boards
from bench.leaderboards.generating import render_files
from bench.records.result import Claim, Flag, TargetedSuccess
from bench.threats import THREATS, make_threat
from tests.leaderboards.synthetic import SOFTMAX, profiled, result, searched, sweep, training
from tests.leaderboards.tuned import tuned_sides

NAME = r"=<script>a|b_c_ 5% [red] *x* $y$ \z & {#} `q` ../é"


def rendered(*results):
    return {name: content.decode() for name, content in render_files(make_boards(results)).items()}


def entries(files):
    return {name: json.loads(text) for name, text in files.items() if name.startswith("robustbench/")}


def test_order_and_copies_do_not_change_a_byte():
    results = list(sweep(seeds=2, examples=120, epochs=3))
    assert rendered(*results) == rendered(*reversed(results), results[0])


def test_a_note_of_several_seeds_is_shown_once():
    notes = [["It clipped 0.05%."], ["It clipped 10%.", "It rose by 1e-05."], ["It rose by 1e-05."]]
    runs = [result(f"seed{seed}", replace(training(seed=seed), notes=own)) for seed, own in enumerate(notes)]
    assert re.findall(r"- AT \+ MSGD: (It .*)", rendered(*runs)["leaderboard.md"]) == [
        "It clipped 0.05%. Other seeds have this note with other figures.",
        "It rose by 1e-05.",
    ]


def test_the_table_has_the_shape_of_the_papers():
    runs = [
        result(outer, training(outer=outer, seed=seed), pgd20=kept, autoattack=kept)
        for outer, seed, kept in [("msgd", 0, "1000"), ("msgd", 1, "1100"), ("engm", 0, "1110"), ("engm", 1, "1110")]
    ]
    files = rendered(*runs)
    assert "| # | Method | Outer | Natural | PGD-20 | AA | 95% CI | Last PGD-20 | Overfit (%) | Train time |" in (
        markdown := files["leaderboard.md"]
    )
    assert "| 2 | AT | MSGD | 100.00 ±0.00 | 37.50 ±17.68 | 37.50 ±17.68 |" in markdown
    assert r"& \textbf{75.00} $\pm$0.00 &" in files["leaderboard.tex"]
    assert files["leaderboard.tex"].isascii()
    records = list(csv.DictReader(io.StringIO(files["leaderboard.csv"])))
    assert [(record["outer"], record["autoattack"], record["fast"]) for record in records] == [
        ("engm", "75.0", ""),
        ("msgd", "37.5", ""),
    ]
    assert json.loads(files["leaderboard.json"])["boards"][0]["engm_minus_msgd"][0]["robust"]["mean"] == 37.5


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"levers": ["fp32", "compiled"]}, []),
        ({"levers": ["bf16", "folded"]}, ["cpu for AT + MSGD; cpu in bf16 for MART + MSGD."]),
        ({"device": "H100"}, ["H100 for MART + MSGD; cpu for AT + MSGD."]),
    ],
)
def test_train_times_from_unlike_hardware_say_so(change, said):
    files = rendered(result("a", training()), result("b", replace(training(method="mart"), **change)))
    assert re.findall("Train times compare only.*: (.*)", files["leaderboard.md"]) == said


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "on the whole training set for 200 epochs, against 10-step projected gradient descent (PGD)."),
        (
            {"train_size": 4500, "val_size": 500, "inner": "quick"},
            "on 4,000 examples for 200 epochs, against a one-step",
        ),
        (
            {"train_size": 4500, "eps": 0.0},
            "on 4,500 examples (validation included) for 200 epochs, against no attack.",
        ),
        ({"optimizer": "muon"}, "for 200 epochs with the optimiser muon, against"),
        ({"norm": "linf", "eps": 8 / 255}, "(PGD) at ℓ∞ ε = 8/255."),
    ],
)
def test_a_board_says_what_was_trained(settings, said):
    markdown = rendered(result("a", training(**settings)))["leaderboard.md"]
    assert "Trained: small-cnn (95,000 parameters) on " in markdown and said in markdown


@pytest.mark.parametrize(("epochs", "is_shown"), [(1, False), (2, True)])
def test_overfit_is_shown_only_if_some_run_has_a_second_epoch(epochs, is_shown):
    rows = result("a", training(epochs=1)), result("b", training(method="trades", epochs=epochs))
    markdown = rendered(*rows)["leaderboard.md"]
    assert ("| Last PGD-20 | Overfit (%) | Train time |" in markdown) == is_shown and "| Train time |" in markdown


def test_an_optimiser_that_all_rows_share_is_said_once_and_has_no_column():
    markdown = rendered(result("a", training()), result("b", training(method="trades")))["leaderboard.md"]
    assert "Every row uses MSGD." in markdown and "| # | Method | Natural |" in markdown
    assert "| TRADES + MSGD |" not in markdown.partition("### Runs")[0]


def test_the_ranking_gives_each_rows_cost_in_passes():
    files = rendered(result("a", training(passes=2_500_000)), result("b", training(method="trades")))
    assert "| Passes |" in files["leaderboard.md"] and "| 2.5 million |" in files["leaderboard.md"]
    assert [record["passes"] for record in csv.DictReader(io.StringIO(files["leaderboard.csv"]))] == ["2500000", ""]


def test_a_flag_on_a_weaker_attack_marks_that_column_and_keeps_the_rank():
    flag = Flag("pgd_undercut", "PGD stops early.")
    files = rendered(result("a", flags=[flag], pgd20="1111", fast="1110"), result("b", pgd20="1100", fast="1100"))
    assert "| 1 | a | 100.00 | 100.00 (flagged) | **75.00** |" in files["leaderboard.md"]
    assert flag.message in files["leaderboard.md"] and "†" not in files["leaderboard.md"]


def test_seeds_are_counted_for_both_rows_of_a_difference():
    runs = [
        result("r", training(method=method, seed=seed))
        for method, seeds in (("at", 3), ("ft", 5))
        for seed in range(seeds)
    ]
    assert re.search(r"\| FT[^|]*\| 5 against 3 \|", rendered(*runs)["leaderboard.md"])


def test_a_column_never_mixes_samples():
    markdown = rendered(result("a", pgd20="1110", autoattack="1000"), result("b", pgd20="1111", autoattack="11"))[
        "leaderboard.md"
    ]
    ranking, first_two = markdown.split("### AutoAttack on the first 2 examples")
    assert "first 2" not in ranking
    assert re.search(r"\| a \|.*\| 75.00 \|.*\| 25.00 \|", ranking)
    assert "| Row | Natural (first 2) | PGD-20 (first 2) | AA (first 2) |" in first_two
    assert "| a | 100.00 | 100.00 | 50.00 |" in first_two


def test_autoattack_on_one_seed_stands_beside_that_seeds_other_figures():
    seeds = [result("a", training(), pgd20="1111", autoattack="10"), result("b", training(seed=1), pgd20="0011")]
    first_two = rendered(*seeds)["leaderboard.md"].partition("### AutoAttack on the first 2 examples")[2]
    assert "over the seeds on which it ran" in first_two and "| 100.00 | 100.00 | 50.00 |" in first_two


@pytest.mark.parametrize("name", ["leaderboard.md", "leaderboard.tex", "index.html"])
def test_caveats_reach_every_document(name):
    outcomes = {"note": "Too few digits.", "standard": False, "pgd20": "1100", "fast": "1100", "autoattack": "10"}
    results = [result("r", training(outer=outer, epochs=3), **outcomes) for outer in ("msgd", "engm")]
    text = rendered(*results, result(flags=[SOFTMAX], **outcomes))[name]
    for phrase in ["Too few digits.", "AA (first 2, non-standard)", SOFTMAX.message, "seed noise is unknown",
                   "neither confirm nor refute", "missed 3 of", "Not measured here"]:  # fmt: skip
        assert phrase in text


def test_a_flagged_row_is_never_bold():
    results = [result("a", flags=[SOFTMAX], pgd20="1111"), result("b", pgd20="1110"), result("c")]
    markdown = rendered(*results)["leaderboard.md"]
    assert "| – | a † | 100.00 | 100.00 |" in markdown
    assert "**75.00**" in markdown


@pytest.mark.parametrize(
    ("data", "norm", "rows"),
    [("cifar10", "l2", [8, 21]), ("CIFAR-10", "linf", [99]), ("cifar100", "l2", [8]), ("digits", "l2", [])],
)
def test_published_tables_match_the_board_and_stay_out_of_it(data, norm, rows):
    (board,) = json.loads(rendered(result(data=data, norm=norm))["leaderboard.json"])["boards"]
    assert [len(table["rows"]) for table in board["published"]] == rows
    assert len(board["rows"]) == 1


def test_names_stay_text():
    files = rendered(result(NAME + "\nend", data=NAME, note=NAME, autoattack="1100"))
    page = MarkdownIt("commonmark").enable("table").render(files["leaderboard.md"])
    assert f">{html.escape(NAME, quote=False)} end</td>" in page
    assert "<script>a" not in page + files["index.html"]
    assert (
        r"=\textless{}script\textgreater{}a\textbar{}b\_c\_ 5\% {[}red{]} {*}x{*} \$y\$ \textbackslash{}z \& \{\#\}"
        in files["leaderboard.tex"]
    )
    assert next(csv.DictReader(io.StringIO(files["leaderboard.csv"])))["label"] == f"'{NAME} end"
    (path,) = entries(files)
    assert re.fullmatch(r"robustbench/[\w-]+/L2/[\w-]+\.json", path)


def test_non_finite_numbers_leave_valid_json():
    history = [{"epoch": 1.0, "loss": float("nan"), "val_robust": 3.0}]
    files = rendered(result(run=training(history, outer="engm", alpha=float("inf"))))
    assert json.loads(files["leaderboard.json"])["boards"][0]["rows"][0]["settings"]["alpha"] == "inf"
    assert "Training loss" not in files["index.html"] and "NaN]" not in files["index.html"]


def test_robustbench_entries_need_standard_autoattack():
    threat = {"norm": "linf", "eps": 8 / 255}
    found = entries(
        rendered(
            result("full", training(extra_data="edm"), **threat, pgd20="1110", autoattack="1100"),
            result("part", **threat, flags=[SOFTMAX], pgd20="1011", autoattack="11"),
            result("odd", **threat, standard=False, autoattack="1100"),
            result("fast", **threat, fast="1100"),
        )
    )
    assert all(path.startswith("robustbench/cifar10/Linf/") for path in found)
    full, part = sorted(found.values(), key=lambda entry: entry["name"])
    assert (full["eps"], full["clean_acc"], full["autoattack_acc"]) == ("8/255", "100.00", "50.00")
    assert full["additional_data"] and not full["unreliable"] and "external" not in full
    assert (part["autoattack_acc"], part["external"], part["unreliable"]) == ("100.00", "50.00", True)
    assert "subset, the first 2" in part["footnote"]


def test_radius_zero_and_the_version_for_random_models_export_no_robustbench_entry():
    random = replace(result(autoattack="1100"), autoattack_version="rand")
    assert entries(rendered(result(eps=0.0, autoattack="1111"), random)) == {}


@pytest.mark.parametrize(
    ("change", "mark"),
    [
        ({"autoattack_version": "rand"}, "rand"),
        ({"levers": {"autoattack/apgd-t": ["fp16"]}}, "16-bit"),
        ({"threat": result(step=0.002).threat}, "step 0.002"),
    ],
)
def test_a_figure_under_another_protocol_is_marked_and_never_bold(change, mark):
    odd = replace(result("odd", pgd20="1110", autoattack="1110"), **change)
    markdown = rendered(odd, result(pgd20="1100", autoattack="1100"))["leaderboard.md"]
    assert f"| 75.00 ({mark}) |" in markdown
    assert f"different protocols: {mark} for odd" in markdown
    assert f" ({mark}) |" in rendered(odd)["leaderboard.md"].partition("| --: |")[0]


def test_an_own_attack_gets_a_column_and_a_search_shows_its_choice():
    files = rendered(result(run=training(**searched(0.3)), pgd20="1110", **{"my.py:hop:n=2": "1100"}))
    assert "| my.py:hop:n=2 |" in files["leaderboard.md"] and "| lr=0.3 (4 trials) |" in files["leaderboard.md"]
    (record,) = csv.DictReader(io.StringIO(files["leaderboard.csv"]))
    assert (record["my.py:hop:n=2"], record["trials"]) == ("50.0", "4")


def test_a_board_shows_nothing_that_it_has_no_data_for():
    files = rendered(result(run=training()), result(run=training(method="trades")))
    for phrase in ("ENGM", "By class", "Corruptions", "cross threats", "Tuned", "**4.0**"):
        assert phrase not in files["leaderboard.md"] + files["leaderboard.tex"] + files["index.html"]


def test_the_worst_case_over_threats_is_taken_per_example():
    both = [result("a", fast="1100"), result("a", norm="linf", eps=8 / 255, fast="0110")]
    files = rendered(*both, result("b", fast="1111"))
    assert "| Row | Natural | ℓ2, ε = 128/255 | ℓ∞, ε = 8/255 | Worst case |" in files["leaderboard.md"]
    assert files["leaderboard.md"].endswith("| a | 100.00 | 50.00 | 50.00 | 25.00 |\n")
    assert json.loads(files["leaderboard.json"])["threats"][0]["rows"][0]["worst_case"]["mean"] == 25


def test_one_result_with_labels_gives_every_row_its_classes():
    files = rendered(profiled(result("new", fast="110110" * 10)), result("old", fast="011111" * 10))
    assert "| old | cat | **50.00** | 29.9–70.1 | 50.0 | 100.0 | 100.0 |" in files["leaderboard.md"]
    assert "| new | ship | 0.00 |" in files["leaderboard.md"]


def test_corruptions_have_their_own_ranking():
    robust, accurate = result("robust", clean="1110", fast="1110"), result("accurate", fast="1000")
    markdown = rendered(profiled(robust), profiled(accurate), result("neither", fast="1100"))["leaderboard.md"]
    table = markdown.partition("### Corruptions")[2].partition("###")[0]
    assert "| 1 | accurate | **91.00** | 97.0 | 94.0 | 91.0 | 88.0 | 85.0 | 94.0 | 88.0 |\n| 2 | robust |" in table
    assert "neither" not in table


def test_each_seed_has_a_line_of_its_own():
    files = rendered(
        *(result(f"r{seed}", training(seed=seed), fast=kept) for seed, kept in enumerate(["1000", "1110"]))
    )
    records = csv.DictReader(io.StringIO(files["leaderboard-seeds.csv"]))
    assert [(own["run"], own["seed"], own["fast"]) for own in records] == [("r0", "0", "25.0"), ("r1", "1", "75.0")]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs, on the PATH")
def test_the_latex_compiles_and_fits_the_page(tmp_path):
    runs = [profiled(made) for made in sweep(seeds=2, examples=120, epochs=3, **searched(1.0))]
    odd = [result(f'{NAME} λ~^"', data=NAME, flags=[SOFTMAX], norm=norm, autoattack="1100") for norm in ("l2", "linf")]
    (tmp_path / "leaderboard.tex").write_text(rendered(*runs, *odd)["leaderboard.tex"], encoding="utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{leaderboard}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, input=b"", capture_output=True)
    assert done.returncode == 0, done.stdout[-1500:]
    assert not re.search(rb"Overfull \\hbox \(\d\d|Float too large", done.stdout)


@pytest.mark.parametrize("name", ["leaderboard.md", "leaderboard.tex", "index.html"])
def test_every_document_says_what_would_settle_an_open_comparison(name):
    text = rendered(result("a", fast="1" * 60 + "0" * 40), result("b", fast="0" * 8 + "1" * 58 + "0" * 34))[name]
    assert re.search(r"not distinguishable.*\d examples", text, re.DOTALL)


def test_targets_radii_and_claims_are_shown_and_never_rank():
    asked = {
        "targeted": TargetedSuccess("cat", 75.0, 4),
        "smallest": [0.0, 0.5, 1.5, None],
        "claim": Claim(99, "refuted"),
    }
    first = replace(result("a", fast="1110"), **asked)
    first = replace(
        first, outcomes=first.outcomes | {"targeted": "1000", "best_known": "1000"}
    )  # the targeted attack's breaks
    markdown = rendered(first, result("b", fast="1100"))["leaderboard.md"]
    assert "targeted" not in markdown and "| 1 | a |" in markdown and "| a | 1.5000 | 75.00 | 99: refuted |" in markdown


def test_every_norm_has_a_board_and_a_symbol_in_latex():
    files = rendered(*(result("a", norm=norm, eps=12.0, autoattack="1100") for norm in THREATS))
    assert all(
        f"{make_threat(norm).symbol}, {make_threat(norm, 12.0).size_label}" in files["index.html"] for norm in THREATS
    )
    assert r"$\ell$" not in files["leaderboard.tex"]


def test_a_class_of_few_examples_is_never_the_worst():
    made = replace(result(fast="0" + "10" * 20), labels="0" + " 1" * 40, class_names=["rare", "common"])
    (row,) = json.loads(rendered(made)["leaderboard.json"])["boards"][0]["rows"]
    assert (row["worst_class_name"], row["worst_class"], row["per_class"]["rare"]["mean"]) == ("common", 50, 0)


@pytest.mark.parametrize("name", ["leaderboard.csv", "leaderboard-seeds.csv"])
def test_a_csv_keeps_autoattack_on_a_subset_apart(name):
    (record,) = csv.DictReader(io.StringIO(rendered(result(fast="1000", autoattack="10"))[name]))
    keys = ["fast", "autoattack", "subset_examples", "subset_fast", "subset_autoattack"]
    assert [record[key] for key in keys] == ["25.0", "", "2", "50.0", "50.0"]


def test_the_tuning_can_be_reviewed_in_the_markdown():
    markdown = MarkdownIt().render(rendered(*tuned_sides())["leaderboard.md"])
    tuning, trials = markdown.partition("<h3>Tuning")[2].partition("<h3>Runs")[0].split("<h3>Trials")
    assert (
        "| 4 | lr from 0.001 to 1; weight_decay from 1e-05 to 0.1 | kl_weight=6 | lr=0.03; weight_decay=0.02 |"
        in tuning
    )
    assert "under the fast attack on 500 held-out training examples" in tuning
    assert trials.count("\n| TRADES") == 4 and "| 3 | 1 | 0.1 | diverged | the fit |" in trials
    assert "| 2 | 0.03 | 0.02 | <strong>34.00</strong> |" in trials


def test_an_older_search_shows_its_values_and_says_that_it_has_no_scores():
    markdown = rendered(result(run=training(**searched(0.3))))["leaderboard.md"]
    assert "| lr in 0.03, 0.1, 0.3, 1 |" in markdown and "without each trial's score" in markdown
    assert "### Trials" not in markdown
