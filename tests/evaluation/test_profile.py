"""Several runs and threats in one command, classes, and kept epochs."""

import gc
import json
import shutil
import weakref

import pytest

import bench
from bench.evaluation import flow
from bench.evaluation.asked_threats import asked_threats
from bench.evaluation.batches import Journal
from bench.records.store import read_results
from tests.evaluation.specimens import EPS, distances, exactly_robust

QUICK = ("--suite=pgd", "--n=30", "--skip-epochs")


@pytest.mark.parametrize(
    ("norm", "eps", "expected"),
    [
        (None, "2/255, 4/255", [(None, 2 / 255), (None, 4 / 255)]),
        ("Linf", [0.5, "0.5", 0], [("linf", 0.5), ("linf", 0)]),
        ("l2", "1,2", [("l2", 1), ("l2", 2)]),
        ("both", None, [("l2", None), ("linf", None)]),
        ("l2,inf", "linf=4/255", [("linf", 4 / 255), ("l2", None)]),
        (None, "linf:2/255,4/255,L2:0.5", [("linf", 2 / 255), ("linf", 4 / 255), ("l2", 0.5)]),
        (None, {"linf": [0.1, 0.2], "l2": 1}, [("linf", 0.1), ("linf", 0.2), ("l2", 1)]),
    ],
)
def test_spellings_of_several_threats(norm, eps, expected):
    assert asked_threats(norm, eps) == expected


@pytest.mark.parametrize(
    ("norm", "eps", "message"),
    [
        ("l2,linf", "0.5,4/255", "as in --eps l2:0.5,linf:4/255"),
        ("l2,linf", "0.5", "which each radius is for"),
        (None, "0.1,l2:0.5", "which each radius is for"),
        ("linf", "l2:0.5", "leaves out"),
        ("linf", "0,031", "0.031 for one radius"),
        ("l2", "64,128/255", "write 64/255"),
        ("l2,lin", None, "Did you mean linf"),
        (None, "0.1,,0.2", "Give a number"),
    ],
)
def test_unclear_threats_are_refused(norm, eps, message):
    with pytest.raises(bench.UsageError, match=message):
        asked_threats(norm, eps)


def test_the_worst_case_is_taken_example_by_example(bench_eval, files, tmp_path):
    files.model[1].weight.data[0, 0] += 25  # so that ℓ2 breaks class 0 where ℓ∞ does not
    files.model[1].bias.data[0] -= 12.5
    files.y = files.model(files.x).argmax(1)
    files.save()
    words = files.without_threat
    finished = bench_eval("--eps", "linf:0.02", "l2:0.07", *words, "--suite=fast", "--json")
    ((row,),) = (table["rows"] for table in finished.json["threats"])
    stands = [distances(files.model, files.x, files.y, norm) > eps for norm, eps in [("l2", 0.07), ("linf", 0.02)]]
    l2, linf, both = (2.5 * int(own.sum()) for own in [*stands, stands[0] & stands[1]])
    assert ([score["mean"] for score in row["accuracy"]], row["worst_case"]["mean"]) == ([l2, linf], both)
    assert both < min(l2, linf)
    assert f"linear 100.00 {l2:.2f} {linf:.2f} {both:.2f}" in " ".join(finished.err.split())
    assert len(read_results([tmp_path / "runs/linear"])) == 2


def test_a_repeated_flag_adds_a_threat(bench_eval, files):
    results = bench_eval(*files.words, "--eps=0.02", "--suite=pgd", "--json").json["results"]
    assert [result["threat"]["eps"] for result in results] == [0.01, 0.02]


def test_classes_and_the_worst_one(bench_eval, files):
    finished = bench_eval(*files.words, "--suite=fast", "--json")
    robust = exactly_robust(files.model, files.x, files.y, "linf", EPS["linf"])
    own = {str(k): [robust[i] for i in (files.y == k).nonzero()[:, 0]] for k in files.y.unique().tolist()}
    expected = {name: 100 * kept.count("1") / len(kept) for name, kept in own.items()}
    assert {name: found["accuracy"] for name, found in finished.json["per_class"].items()} == pytest.approx(expected)
    worst = min((name for name in own if len(own[name]) >= 5), key=expected.get)
    assert finished.json["worst_class"] == pytest.approx(expected[worst])
    assert f": {worst}, {expected[worst]:.2f}%" in finished.err


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    given = {"arch": "fc-a", "data": "digits", "steps": 1, "epochs": 3, "device": "cpu"}
    bench.train(folder / "linf", norm="linf", eps=0.05, keep_every=1, **given)
    bench.train(folder / "nested/l2", norm="l2", eps=0.25, **given)
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "sweep")


def test_every_run_meets_every_threat_and_a_repeat_does_no_work(bench_eval, runs, monkeypatch):
    shutil.copytree(runs / "linf", runs / "trials/candidate")
    first = bench_eval(runs, "--norm=l2", "--norm=linf", *QUICK, "--json").json
    found = [(result["name"], result["threat"]["norm"], result["threat"]["eps"]) for result in first["results"]]
    assert found == [(name, *threat) for name in ("linf", "l2") for threat in [("l2", 0.25), ("linf", 0.05)]]
    assert [row["worst_case"] is not None for table in first["threats"] for row in table["rows"]] == [True, True]
    monkeypatch.setattr(Journal, "write", lambda *_: pytest.fail("a batch was repeated"))
    assert bench_eval(runs, "--norm", "l2", "linf", *QUICK, "--json").json == first
    alone = bench_eval(runs / "linf", "--eps=l2:0.25", *QUICK, "--json").json
    assert alone["accuracy"] == first["results"][0]["accuracy"]


def test_a_failing_run_is_named_and_the_others_are_kept(bench_eval, runs, tmp_path):
    (runs / "linf/best.safetensors").write_bytes(b"")
    (runs / "damaged").mkdir()
    (runs / "damaged/history.jsonl").touch()
    finished = bench_eval(runs, *QUICK, "--out=elsewhere", "--json")
    printed = json.loads(finished.out)
    assert finished.status == 1
    assert [failure["source"] for failure in printed["failed"]] == [str(runs / "damaged"), str(runs / "linf")]
    assert f"Failed: {runs / 'linf'}." in finished.err
    assert [result.name for result in read_results([tmp_path / "elsewhere/nested/l2"])] == ["l2"]
    assert [len(table["rows"]) for table in printed["threats"]] == [1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--eps=0.1"], "Say with --norm"),
        (["--norm=l2,linf", "--step=0.01"], "--step serves one threat"),
        (["--save-adversarial=breaks.npz"], "one threat and one model"),
        (["--data=absent.npz"], "absent.npz"),
    ],
)
def test_mistakes_with_a_folder_of_runs(bench_eval, runs, words, message):
    assert message in bench_eval(runs, *words).mistake


def test_no_model_outlives_its_evaluation(runs, monkeypatch):
    models, alive, open_subject = [], [], flow.open_subject

    def watching(*given):
        alive.append(sum(model() is not None for model in models))
        opened = open_subject(*given)
        models.append(weakref.ref(opened.subject.model))
        return opened

    monkeypatch.setattr(flow, "open_subject", watching)
    gc.disable()
    try:
        bench.evaluate_all(runs, norm="l2", eps=[0.1, 0.2], suite="pgd", n=5, skip_epochs=True, device="cpu")
    finally:
        gc.enable()
    assert alive == [0] * 4


@pytest.mark.usefixtures("pictures")
def test_kept_epochs_are_drawn_and_choose_nothing(bench_eval, runs):
    run, words = runs / "linf", ["--suite=pgd", "--json"]
    result = bench_eval(run, *words).json
    assert {path.suffix for path in run.glob("results/*.epochs.*")} == {".png", ".pdf"}
    assert [entry["epoch"] for entry in result["by_epoch"]] == [1, 2, 3]
    first = bench_eval(run / "epoch-0001.safetensors", *words).json["accuracy"]
    assert result["by_epoch"][0] == {"epoch": 1, "clean": first["clean"], "pgd20": first["pgd20"]}
    assert result["by_epoch"][2]["pgd20"] == result["training"]["last_pgd20"] != first["pgd20"]
    without = bench_eval(run, *words, "--skip-epochs").json
    assert "by_epoch" not in without
    assert (without["outcomes"], without["training"]) == (result["outcomes"], result["training"])
