"""`bench eval` on files."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bench
from bench.cli.main import main
from bench.evaluation import pictures, saved_breaks
from bench.records.store import read_results
from tests.evaluation.specimens import EPS, examples, linear, verdicts


def test_json_is_the_stored_result(bench_eval, files, tmp_path):
    files.code.write_text(files.code.read_text() + "print('chatter on import')")
    printed = bench_eval(*files.words, "--suite", "all", "--json").json
    assert printed["examples"] == 40
    robust = 2.5 * files.robust.count("1")
    assert {"clean": 90, "fast": robust, "autoattack": robust, "best_known": robust}.items() < printed[
        "accuracy"
    ].items()
    assert printed["flags"] == []
    assert {"clean", "pgd20", "fast", "autoattack"} < printed["seconds"].keys()
    assert {"bench", "torch", "pyautoattack"} < printed["versions"].keys()
    assert printed["threat"] == pytest.approx({"norm": "linf", "eps": 0.01, "step": 0.0025})
    assert [result.to_dict() for result in read_results([tmp_path / "runs/linear"])] == [printed]


@pytest.mark.parametrize(
    ("suite", "attacks"), [([], {"fast", "autoattack"}), (["--suite=pgd"], set()), (["--suite=FAST"], {"fast"})]
)
def test_suites(bench_eval, files, suite, attacks):
    accuracy = bench_eval(*files.words, *suite, "--json").json["accuracy"]
    assert {key for key in accuracy if "/" not in key} == {"clean", "pgd20", "best_known", *attacks}


def test_the_word_checkpoint_is_optional_and_the_stored_command_repeats_the_result(bench_eval, files):
    first = bench_eval("checkpoint", *files.words, "--seed=3", "--n=30", "--attack=torchattacks:FGSM", "--json").json
    again = bench_eval(*shlex.split(first["command"])[2:], "--out", "again", "--json").json
    assert (again["outcomes"], again["seed"], again["examples"]) == (first["outcomes"], 3, 30)


def test_the_table_names_what_was_run(bench_eval, files):
    files.model = linear(3)
    files.x, files.y = examples(files.model)
    files.save()
    out = bench_eval(*files.words, "--out", "[red]=a|b_%").out
    assert "[red]=a|b_% on data, ℓ∞ ε = 0.01" in out
    assert "AutoAttack (non-standard)" in out
    assert f"Best known {2.5 * files.robust.count('1'):.2f} 40" in " ".join(out.split())
    assert "No check raised a doubt." in out


def test_flags_are_printed(bench_eval, files):
    files.code.write_text(files.code.read_text().replace("num_classes))", "num_classes), nn.Softmax(1))"))
    finished = bench_eval(*files.words, "--suite=pgd")
    assert finished.status == 0
    assert "Flagged: The model returns probabilities" in finished.out
    assert "No check" not in finished.out


@pytest.mark.parametrize(
    ("words", "norm", "eps"),
    [
        (["--norm=Linf", "--eps=8/255"], "linf", 8 / 255),
        (["--norm=inf", "--eps=0.031"], "linf", 0.031),
        (["--norm=L2", "--eps=1"], "l2", 1),
    ],
)
def test_spellings_of_a_threat(bench_eval, files, words, norm, eps):
    threat = bench_eval(*files.without_threat, *words, "--suite=pgd", "--json").json["threat"]
    assert (threat["norm"], threat["eps"]) == (norm, eps)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--eps=8", "did you mean 8/255?"),
        ("--norm=lin", "Did you mean linf?"),
        ("--suite=standart", "Did you mean standard?"),
        ("--curves", "Did you mean --curve?"),
        ("--n=0", "at least 1"),
        ("--data=date.npz", "did you mean data.npz?"),
        ("--normalize=cifar10", "for 3 channels"),
        ("--save-adversarial=breaks.pt", ".npz"),
        ("--out=data.npz", "Choose another --out"),
    ],
)
def test_mistakes_get_one_line_and_store_nothing(bench_eval, files, tmp_path, word, message):
    assert message in bench_eval(*files.words, word).mistake
    assert not (tmp_path / "runs").exists()


def test_an_outside_file_needs_data(bench_eval, files):
    assert "Pass --data" in bench_eval(files.weights, "--arch", files.given["arch"]).mistake


def test_too_few_outputs_even_for_labels_beyond_n(bench_eval, files):
    files.y[-1] = 6
    files.save()
    assert "5 outputs, but the labels need 7" in bench_eval(*files.words, "--n=5").mistake


@pytest.mark.parametrize("normalize", [[], ["--normalize=none"]])
def test_the_wrong_image_size_names_both(bench_eval, files, normalize):
    files.code.write_text(files.code.read_text().replace("36", "784"))
    files.model[1] = torch.nn.Linear(784, 5)
    files.save()
    message = bench_eval(files.weights, "--arch", files.given["arch"], "--data", files.data, *normalize).mistake
    assert "1×6×6" in message
    assert "1×28×28" in message


def test_nan_weights_are_refused(bench_eval, files, tmp_path):
    files.model[1].bias.data[3] = torch.nan
    files.save()
    assert "NaN" in bench_eval(*files.words).mistake
    assert read_results([tmp_path]) == []


def test_n_above_the_test_set_says_so(bench_eval, files):
    finished = bench_eval(*files.words, "--n=1000", "--suite=pgd", "--json")
    assert finished.json["examples"] == 40
    assert "only 40 test examples" in finished.err


def test_array_layouts_give_one_result(bench_eval, files):
    pixels, y = (255 * files.x).round().byte().numpy(), files.y.numpy()
    layouts = [
        {"x_test": pixels, "y_test": y},
        {"X_test": pixels[:, 0] / 255, "Y_test": np.eye(5)[y]},
        {"x_test": pixels.transpose(0, 2, 3, 1), "y_test": y[:, None], "x_train": pixels[:, 0], "y_train": y},
        {"x_test": pixels.reshape(40, 36), "y_test": y},
    ]
    found = []
    for number, arrays in enumerate(layouts):
        np.savez(files.data, **arrays)
        found.append(bench_eval(*files.words, "--suite=fast", f"--out={number}", "--json").json["outcomes"])
    assert found == [found[0]] * 4


def test_saved_breaks_bear_out_best_known(bench_eval, files, tmp_path):
    words = ["--suite=all", "--curve", "--attack=torchattacks:FGSM:eps=0.2", "--batch-size=8", "--json"]
    outcomes = bench_eval(*files.words, *words, "--save-adversarial", "new/breaks.npz").json["outcomes"]
    with np.load(tmp_path / "new/breaks.npz") as saved:
        x_adv, y = torch.from_numpy(saved["x_adv"]), torch.from_numpy(saved["y"])
    assert (x_adv.dtype, x_adv.shape, y.tolist()) == (torch.float32, files.x.shape, files.y.tolist())
    assert verdicts(files.model(x_adv).argmax(1) == y) == outcomes["best_known"] == files.robust
    change = (x_adv - files.x).abs().flatten(1).amax(1)
    assert change.max() <= EPS["linf"] + 1e-7
    assert (change > 0).tolist() == [a != b for a, b in zip(outcomes["clean"], files.robust, strict=True)]


def test_breaks_that_would_not_fit_are_refused_at_once(bench_eval, files, monkeypatch):
    monkeypatch.setattr(saved_breaks, "_COPIES", 2**40)
    assert "Lower --n" in bench_eval(*files.words, "--save-adversarial=breaks.npz").mistake


@pytest.mark.usefixtures("pictures")
def test_pictures_show_the_result(bench_eval, files, tmp_path, monkeypatch):
    sheets, draw = [], pictures.image_sheet
    monkeypatch.setattr(pictures, "image_sheet", lambda *given, **more: (sheets.append(given[2]), draw(*given, **more)))
    outcomes = bench_eval(*files.words, "--suite=pgd", "--curve", "--out", "$a_{b", "--json").json["outcomes"]
    for kind in ("curve", "examples"):
        (path,) = tmp_path.glob(f"*/results/*.{kind}.png")
        with Image.open(path) as image:
            assert np.asarray(image).std() > 10
    broken = [i for i in range(40) if outcomes["clean"][i] != outcomes["best_known"][i]][:8]
    (clean, said_before), _, (points, said_after) = sheets[0].values()
    assert torch.equal(clean, files.x[broken])
    for images, captions in [(clean, said_before), (points, said_after)]:
        assert all(f"class {k}\n" in text for k, text in zip(files.model(images).argmax(1), captions, strict=True))
    assert (files.model(points).argmax(1) != files.y[broken]).all()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """At this rate the weights jump about, so the best epoch is not the last."""
    folder = tmp_path_factory.mktemp("runs") / "digits-at"
    given = {"arch": "fc-a", "data": "digits", "norm": "linf", "eps": 0.05, "steps": 2, "device": "cpu"}
    bench.train(folder, epochs=8, lr=30, schedule="constant", **given)
    return folder


def test_a_run_folder_needs_no_flags_and_reports_overfit(bench_eval, trained):
    finished = bench_eval(trained, "--suite=pgd", "--json")
    result, run = finished.json, finished.json["training"]
    assert (result["name"], result["data"]["name"]) == ("digits-at", "digits")
    assert (result["threat"]["norm"], result["threat"]["eps"]) == ("linf", 0.05)
    assert [stored.name for stored in read_results([trained])] == ["digits-at"]
    best, last = (
        bench_eval(trained / f"{name}.safetensors", "--suite=pgd", "--json").json for name in ("best", "last")
    )
    assert (best["name"], best["outcomes"]) == ("digits-at-best", result["outcomes"])
    best, last = best["accuracy"]["pgd20"], last["accuracy"]["pgd20"]
    assert best != last
    assert (run["last_pgd20"], run["overfit"]) == pytest.approx((last, 100 * (best - last) / best))
    assert f"Overfit {run['overfit']:.2f}%" in finished.err


def test_another_norm_brings_its_own_radius(bench_eval, trained):
    result = bench_eval(trained, "--norm=l2", "--suite=pgd", "--n=5", "--out=other", "--json").json
    assert result["threat"] == pytest.approx({"norm": "l2", "eps": 128 / 255, "step": 15 / 255})


def test_folders_that_are_not_finished_runs(bench_eval, trained, tmp_path):
    assert "not a run folder" in bench_eval(tmp_path).mistake
    (tmp_path / "config.json").write_bytes((trained / "config.json").read_bytes())
    assert "0 of 8 epochs" in bench_eval(tmp_path).mistake


def test_a_results_two_commands_repeat_it_in_an_empty_folder(bench_eval, capsys, tmp_path, monkeypatch, no_plots):
    bench.train(tmp_path / "my runs/first", arch="fc-a", data="digits", epochs=1, steps=1, train_size=100, seed=3)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for number, named in enumerate([tmp_path / "my runs/first", "first"]):
        result = bench_eval(named, "--suite=pgd", "--n=20", "--json").json
        (empty := tmp_path / f"empty{number}").mkdir()
        monkeypatch.chdir(empty)
        assert main(shlex.split(result["training"]["command"])[1:]) == 0
        capsys.readouterr()
        again = bench_eval(*shlex.split(result["command"])[2:], "--json").json
        assert (again["name"], again["model"], again["outcomes"]) == ("first", result["model"], result["outcomes"])


def test_the_saved_file_holds_the_clean_images_and_both_predictions(bench_eval, files, pictures, tmp_path):
    bench_eval(*files.words, "--suite=pgd", "--save-adversarial=breaks.npz", "--examples=3")
    saved = {name: torch.from_numpy(values) for name, values in np.load("breaks.npz").items()}
    assert torch.equal(saved["x_clean"], files.x)
    assert torch.equal(saved["predictions"], files.model(saved["x_adv"]).argmax(1))
    assert torch.equal(saved["clean_predictions"], files.model(files.x).argmax(1))
    assert sorted(path.suffix for path in tmp_path.glob("runs/linear/results/*.examples.*")) == [".pdf", ".png"]


@pytest.mark.parametrize("part", [{"n": 10}, {"autoattack_n": 10}])
def test_a_part_of_a_sorted_file_stands_for_the_whole(files, part):
    order = files.y.argsort()
    result = bench.evaluate(files.model, files.x[order], files.y[order], eps=0, **part)
    assert len(set(result.labels.split()[:10])) >= len(files.y.unique()) - 1


@pytest.mark.parametrize(
    ("shape", "norm", "eps"),
    [((1, 28, 28), "linf", 0.3), ((3, 160, 160), "linf", 4 / 255), ((3, 32, 32), "l2", 128 / 255)],
)
def test_the_default_radius_is_the_fields_for_the_data(shape, norm, eps):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * shape[0], 2))
    assert bench.evaluate(model, torch.rand(2, *shape), torch.arange(2), norm=norm, suite="pgd").threat.eps == eps


def test_a_model_that_uses_batch_statistics_is_flagged(files):
    model = nn.Sequential(files.model, nn.BatchNorm1d(5, track_running_stats=False))
    assert "batch_statistics" in [flag.code for flag in bench.evaluate(model, files.x, files.y, eps=0).flags]
