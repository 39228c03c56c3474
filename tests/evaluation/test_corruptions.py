import shlex

import numpy as np
import pytest
import torch

import bench
from bench.evaluation.batches import Journal
from bench.evaluation.figures.corruptions import STANDARD
from bench.records.store import read_results
from tests.evaluation.specimens import Around


def corrupt(files, folder, names=("fog", "snow")):
    """Noise that grows with the severity, as bytes with the channel last."""
    folder.mkdir()
    np.save(folder / "labels.npy", files.y.repeat(5).byte().numpy())
    for name in names:
        noisy = torch.cat([files.x + 0.04 * severity * torch.randn(files.x.shape) for severity in range(1, 6)])
        np.save(folder / f"{name}.npy", (255 * noisy.clamp(0, 1)).byte().permute(0, 2, 3, 1).numpy())
    return folder


@pytest.fixture
def folder(files, tmp_path):
    return corrupt(files, tmp_path / "noisy")


def by_hand(files, path, count):
    x = torch.from_numpy(np.load(path)).view(5, 40, 36)[:, :count] / 255
    return [100 * int((files.model(own).argmax(1) == files.y[:count]).sum()) / count for own in x]


@pytest.mark.parametrize("count", [7, 40])
def test_each_corruption_and_severity_on_the_first_n(bench_eval, files, folder, tmp_path, count):
    finished = bench_eval(
        *files.words, "--suite=pgd", "--corruptions=noisy", f"--n={count}", "--batch-size=1", "--json"
    )
    found = finished.json["corruptions"]
    expected = {name: by_hand(files, folder / f"{name}.npy", count) for name in ("fog", "snow")}
    assert (found["name"], found["examples"], found["accuracy"]) == ("noisy", count, expected)
    assert found["mean"] == pytest.approx(np.mean(list(expected.values())))
    assert f"noisy: {found['mean']:.2f}%" in finished.err
    assert folder.name in shlex.split(finished.json["command"])
    assert [result.to_dict() for result in read_results([tmp_path / "runs"])] == [finished.json]


def test_corruptions_from_python_with_labels_of_one_severity_and_other_layouts(files, folder):
    def measured():
        return bench.evaluate(files.model, files.x, files.y, eps=0, corruptions=folder).corruptions

    before = measured()
    np.save(folder / "labels.npy", files.y.numpy())
    np.save(folder / "fog.npy", np.load(folder / "fog.npy").transpose(0, 3, 1, 2) / 255)
    (folder / "._snow.npy").write_text("left by a Mac")
    assert measured() == before


def test_a_missing_standard_corruption_is_named_and_extra_ones_are_told_apart(bench_eval, files, tmp_path):
    folder = corrupt(files, tmp_path / "all", [*STANDARD, "spatter"])
    result = bench_eval(*files.without_threat, "--eps=0", "--corruptions", folder, "--json").json
    standard = np.mean([result["corruptions"]["accuracy"][name] for name in STANDARD])
    assert f"the mean is {standard:.2f}%" in result["notes"]["corruptions"][0]
    (folder / "frost.npy").unlink()
    assert "not RobustBench's: frost.npy." in bench_eval(*files.without_threat, "--eps=0", "--corruptions", folder).out


def rewrite(change, *names):
    def damage(folder):
        for name in names:
            np.save(folder / name, change(np.load(folder / name)))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "labels.npy").unlink(), "labels.npy is missing"),
        (lambda folder: folder.rename(folder.with_name("gone")), "no folder"),
        (lambda folder: (folder / "snow.npy").write_bytes((folder / "fog.npy").read_bytes()[:900]), "snow.npy is cut"),
        (lambda folder: (folder / "snow.npy").write_bytes(b""), "snow.npy is cut"),
        (rewrite(lambda rows: rows[:160], "snow.npy"), "snow.npy has 160 rows, where 200"),
        (rewrite(lambda rows: rows[:160], "fog.npy", "snow.npy"), "snow.npy has 160 rows, where 200"),
        (rewrite(lambda rows: rows[:150], "labels.npy"), "labels.npy has 150 rows, where 200"),
        (rewrite(lambda rows: rows[:160], "labels.npy", "fog.npy", "snow.npy"), "are short"),
        (rewrite(lambda rows: rows[:, :5], "snow.npy"), "1×5×6, but the model is evaluated on 1×6×6"),
        (rewrite(lambda rows: rows + 9, "labels.npy"), "5 outputs, but the labels"),
    ],
)
def test_a_faulty_folder_of_corruptions_is_named_before_any_attack(bench_eval, files, folder, damage, message):
    damage(folder)
    finished = bench_eval(*files.words, "--corruptions", folder)
    assert message in finished.mistake
    assert "pgd20" not in finished.err


def test_only_a_changed_corruption_is_measured_again_even_under_another_threat(files, folder, monkeypatch):
    def evaluate(**given):
        return bench.evaluate_checkpoint(files.weights, **files.given | {"suite": "pgd", "corruptions": folder} | given)

    before, stages, write = evaluate().corruptions, [], Journal.write
    rewrite(lambda rows: 255 - rows, "snow.npy")(folder)
    monkeypatch.setattr(Journal, "write", lambda *given: (stages.append(given[1].split()[0]), write(*given)))
    after = evaluate(eps=0.02).corruptions
    assert [stage for stage in stages if stage in before.accuracy] == ["snow"]
    assert after.accuracy == {"fog": before.accuracy["fog"], "snow": by_hand(files, folder / "snow.npy", 40)}
    assert after.sha256 != before.sha256


def test_a_folder_with_the_counts_and_types_of_cifar_10_c(tmp_path):
    """Its files have 50,000 rows of 32×32×3 bytes. Only the rows that are read are written, so the file is sparse."""
    labels = torch.randint(10, (10_000,), generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "labels.npy", labels.repeat(5).byte().numpy())
    fog = np.lib.format.open_memmap(tmp_path / "fog.npy", "w+", np.uint8, (50_000, 32, 32, 3))
    for severity in range(5):  # The top row of pixels spells the label, in fewer images as the fog thickens.
        legible = 100 - 20 * severity
        spelled = torch.cat([labels[:legible], (labels[legible:100] + 1) % 10]).numpy()
        fog[10_000 * severity + np.arange(100), 0, spelled] = 255
    fog.flush()
    reader = Around(torch.nn.Identity(), before=lambda x: x[:, 0, 0, :10])
    found = bench.evaluate(reader, torch.rand(100, 3, 32, 32), labels[:100], eps=0, n=100, corruptions=tmp_path)
    assert found.corruptions.accuracy == {"fog": [100, 80, 60, 40, 20]}
