"""`bench export`: what goes into a paper, and the archive for an audit."""

import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from bench.files import write_file
from bench.leaderboards.generating import render_files
from bench.leaderboards.paper.exporting import export
from bench.leaderboards.planning import record_command
from bench.plugins.hashing import plugins_digest
from bench.plugins.naming import plugin_from
from bench.records.divergence import Divergence, write_divergence
from bench.records.run import Invocation, Run, RunConfig
from tests.leaderboards.synthetic import SOFTMAX, ones, recipe, result, save, sweep, training
from tests.leaderboards.test_questions import ABLATION, GAIN, LOSS, PARTS
from tests.leaderboards.tuned import asked_on_each, tuned_sides

HOSTILE = r"my_long_file_of_losses.py:a_long_function:share=0.3,power=2 50% & $x^{#}\input"


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """Note each figure in place of drawing it, which is slow."""
    plots = []

    def note(path, plot, keywords, width):
        plots.append(plot)
        write_file(path, keywords)

    monkeypatch.setattr("bench.figures.save_plot", note)
    return plots


def lines_of(file):
    """Read a table's lines as cells of plain text."""
    lines = [line for line in file.read_text().splitlines() if line.endswith(r"\tabularnewline")]
    markup = r"\\(tabularnewline|raggedright|textbf|allowbreak|multicolumn\{\d\}\{[@{}]*c[@{}]*\})|[{}$]"
    return [[cell.strip() for cell in re.sub(markup, "", line).split(" & ")] for line in lines]


def unpacked(out, folder):
    with zipfile.ZipFile(out / "archive.zip") as archive:
        archive.extractall(folder)
        return {name: archive.read(name) for name in archive.namelist()}


def test_methods_are_lines_and_data_sets_are_groups(tmp_path):
    asked_on_each(tmp_path, {("a", "x"): GAIN, ("b", "x"): LOSS})
    export(tmp_path, tmp_path / "out", names={"mart": "Ours"})
    assert lines_of(tmp_path / "out/table-main.tex") == [
        ["", "a", "b"],
        ["Method", "Natural", "Robust", "Natural", "Robust"],
        ["at", r"90.00\pm0.00", r"50.05\pm0.05", r"90.00\pm0.00", r"50.05\pm0.05"],
        ["Ours", r"90.00\pm0.00", r"\uparrow 60.05\pm0.05", r"90.00\pm0.00", r"\downarrow 40.05\pm0.05"],
    ]
    text = (tmp_path / "out/table-main.tex").read_text()
    protocol = ["2,000 test examples", "128/255", "the fast attack", "200 epochs", "3 seeds", "No method was tuned"]
    assert all(words in text for words in [r"\label{tab:main}", *protocol])
    assert "holds on a with x, but it is worse on b with x" in (tmp_path / "out/table-differences.tex").read_text()


def test_threats_are_groups_with_their_worst_case_and_a_flag_stays_with_its_figure(tmp_path):
    for norm, outcomes in {"l2": "1110", "linf": "0111"}.items():
        save(tmp_path, result("a", norm=norm, fast=outcomes), result("b", norm=norm, fast="1111", flags=[SOFTMAX]))
    export(tmp_path, tmp_path / "out", columns="robust")
    assert lines_of(tmp_path / "out/table-main.tex")[1:] == [
        ["Model", "Robust", "Robust", "Worst case"],
        ["a", "75.00", "75.00", "50.00"],
        ["b", *[r"\dag 100.00"] * 3],
    ]
    assert SOFTMAX.message in (tmp_path / "out/table-main.tex").read_text()


def test_columns_are_chosen_by_name(tmp_path):
    save(tmp_path, *(replace(made, outcomes=made.outcomes | {"autoattack": "10"}) for made in tuned_sides()))
    export(tmp_path, tmp_path / "out", columns=["AA,passes", "seeds"])
    assert lines_of(tmp_path / "out/table-main.tex")[:2] == [
        ["Method", "AA (first 2)", "Passes", "Seeds"],
        ["AT", r"50.00\pm0.00", "2.0 million", "3"],
    ]
    for columns, message in {"robsut": "Did you mean robust", "proved": "No result has", ",": "at least one"}.items():
        with pytest.raises(bench.UsageError, match=message):
            export(tmp_path, tmp_path / "never", columns=columns)
    assert not (tmp_path / "never").exists()


def test_the_paragraph_cites_what_was_used_and_the_appendix_has_the_tuning(tmp_path, drawn):
    export(save(tmp_path, *tuned_sides()), out := tmp_path / "out")
    cited = set(",".join(re.findall(r"\\cite\{(.*?)\}", (out / "methods.tex").read_text())).split(","))
    assert cited == set(re.findall(r"@\w+\{(\w+),", (out / "references.bib").read_text()))
    assert cited == {"madry2018towards", "zhang2019theoretically", "krizhevsky2009learning", "bonett2012adjusted"}
    assert ["TRADES", "lr", "0.001 to 1", "0.03", "4", "34.00"] in lines_of(out / "table-tuning.tex")
    assert ["", r"kl\_weight", "fixed", "6", "", ""] in lines_of(out / "table-tuning.tex")
    assert len(drawn) == 3 and not any(plot.title or plot.caption for plot in drawn)
    assert unpacked(out, tmp_path / "audit")["trials.csv"].count(b"\n") == 1 + 2 * 4


def test_the_paragraph_and_the_caption_each_name_an_unusual_optimiser_once(tmp_path):
    export(save(tmp_path, result("a", training(optimizer="muon"))), out := tmp_path / "out")
    assert [(out / name).read_text().count(" muon") for name in ("methods.tex", "table-main.tex")] == [1, 1]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_fits_an_article_of_one_column_and_of_two_without_scaling(tmp_path):
    asked_on_each(tmp_path / "ablation", {(data, arch): PARTS for data in "ab" for arch in "xy"}, ABLATION)
    save(tmp_path, *sweep(examples=200, epochs=2), *sweep("linf", examples=200, epochs=2))
    save(tmp_path, *tuned_sides(data="tuned", sample="tuned"))
    save(tmp_path, *(result(f"{HOSTILE} {number}", data=HOSTILE, sample="many") for number in range(12)))
    done = export(tmp_path, out := tmp_path / "out", columns="natural,robust,difference,pgd20,time")
    parts = [path for path in done.written if path.name.startswith(("table-", "methods"))]
    assert len(parts) == 5 and not any(re.search("resizebox|scalebox", path.read_text()) for path in parts)
    for options in ("onecolumn", "twocolumn"):
        start = rf"\documentclass[{options}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
        inputs = "".join(rf"\input{{{path.stem}}}\clearpage" for path in parts if path.stem != "methods")
        (out / "paper.tex").write_text(rf"{start}{inputs}\sloppy\input{{methods}}\end{{document}}")
        command = ["pdflatex", "-halt-on-error", "-draftmode", "paper"]
        log = subprocess.run(command, cwd=out, input=b"", capture_output=True).stdout.decode(errors="replace")
        assert not re.findall(r"^! .*|Overfull.*|Float too large.*|.*multiply.defined", log, re.MULTILINE)


@pytest.mark.parametrize("given", [["runs/asked"], ["runs"], ["runs/asked/*arch=y*", "runs/other"]])
def test_the_archive_gives_the_same_tables_in_an_empty_folder(tmp_path, given):
    asked_on_each(tmp_path / "runs/asked", {("a", "x"): GAIN | {"awp": 900}, ("a", "y"): LOSS | {"awp": 900}})
    asked_on_each(tmp_path / "runs/asked", {("a", "x"): GAIN, ("a", "y"): LOSS})  # This leaves earlier attempts.
    record_command(tmp_path / "runs/asked", f"bench versus at mart --data {tmp_path}/a.npz")
    (seed,) = recipe("ft", 100)
    lost = save(tmp_path / "runs/other", seed) / "ft-1"
    settings = seed.training.settings | {"seed": 1, "data": f"{tmp_path}/a.npz"}
    Run(lost).write_config(RunConfig("0", settings, "", Invocation({}, []), "cpu", {}, "train"))
    write_divergence(lost, Divergence(2, 9, f"It failed in {tmp_path}/mine.py."))
    (lost / "best.safetensors").write_text("weights")

    paths, options = [path for pattern in given for path in tmp_path.glob(pattern)], {"names": {"mart": "Ours"}}
    export(paths, tmp_path / "out", **options)
    members = unpacked(tmp_path / "out", tmp_path / "audit")
    before, after = bench.leaderboard(paths, **options), bench.leaderboard([tmp_path / "audit/runs"])
    assert render_files(after.boards) == render_files(before.boards)
    assert b"bench versus at mart --data a.npz" in members["README.txt"] and members["versions.txt"] == b"bench 0\n"
    assert not any(tmp_path.name.encode() in content or "safetensors" in name for name, content in members.items())


def test_results_of_the_first_release_give_the_same_tables_from_the_archive(tmp_path):
    stored = Path(__file__).parents[1] / "formats/0.1.0"
    export(stored, tmp_path / "out")
    unpacked(tmp_path / "out", tmp_path)
    assert bench.leaderboard([tmp_path / "runs"]).to_dict() == bench.leaderboard([stored]).to_dict()


def test_the_archive_holds_the_code_that_ran_and_sets_apart_any_other(tmp_path):
    (tmp_path / "helper.py").write_text('LOG = "/home/ada/logs/a.txt"\nURL = "https://a.org/b/" + "/api/c"')
    (tmp_path / "mine.py").write_text("import helper\ndef loss(): ...")
    code = {"method": plugins_digest([plugin_from(f"{tmp_path}/mine.py:loss")], "method")}
    run = save(tmp_path / "runs/mine", result("mine", training(method="mine.py:loss", code=code), fast=ones(9)))
    (run / "best.safetensors").write_text("weights")

    done = export(tmp_path / "runs", tmp_path / "out", weights=True)
    members = unpacked(tmp_path / "out", tmp_path / "audit")
    assert done.code == ["helper.py", "mine.py"] and members["runs/mine/best.safetensors"] == b"weights"
    assert members["helper.py"] == b'LOG = "a.txt"\nURL = "https://a.org/b/" + "/api/c"'
    (tmp_path / "helper.py").write_text("LOG = None")
    done = export(tmp_path / "runs", tmp_path / "out")
    assert done.code == ["unconfirmed-code/helper.py", "unconfirmed-code/mine.py"] and "has changed" in done.warnings[0]
    (tmp_path / "mine.py").unlink()
    assert "lacks the code of mine.py:loss" in export(tmp_path / "runs", tmp_path / "out").warnings[0]


def test_another_export_replaces_only_what_it_wrote_and_the_user_left_alone(tmp_path):
    out, tuned, plain = tmp_path / "out", save(tmp_path / "a", *tuned_sides()), save(tmp_path / "b", result())
    first = {path: path.read_bytes() for path in export(tuned, out).written}
    assert {path: path.read_bytes() for path in export(tuned, out).written} == first
    shutil.copy(out / "table-tuning.tex", out / "my-copy.tex")
    assert out / "table-tuning.tex" in export(plain, out).removed and (out / "my-copy.tex").exists()

    edited = (out / "methods.tex").read_text() + "We also did this."
    (out / "methods.tex").write_text(edited)
    with pytest.raises(bench.UsageError, match=r"methods\.tex, which it did not write or which you have edited"):
        export(tuned, out)
    assert (out / "methods.tex").read_text() == edited and not (out / "table-tuning.tex").exists()
