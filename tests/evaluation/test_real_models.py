"""Other people's checkpoints, the two model hubs and the reference models."""

import json
from pathlib import Path

import numpy as np
import pyautoattack
import pytest
import timm
import torch
from PIL import Image

from bench.models.zoo import import_robustbench
from tests.evaluation.specimens import verdicts

CIFAR_CNN = "/".join(",".join(str(v / 255) for v in side) for side in [(125.3, 123.0, 113.9), (63.0, 62.1, 66.7)])
REFERENCE = {
    "resnet2b": ["resnet2b.pth", "resnet2b", "cifar10", "linf", "2/255"],
    "cifar_cnn": ["cifar_cnn.pth", "cifar_cnn", CIFAR_CNN, "l2", "128/255"],
    "small_bn_l2": ["small_bn_l2.pt", "small_bn", "none", "l2", "128/255"],
}


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_models_raise_no_flag_and_keep_their_known_survivors(bench_eval, shared, cifar10_npz, name):
    file, arch, normalize, norm, eps = REFERENCE[name]
    folder, count = shared / "reference", 60
    words = [f"--arch={folder}/nets.py:{arch}", f"--normalize={normalize}", f"--norm={norm}", f"--eps={eps}"]
    result = bench_eval(folder / file, *words, "--data", cifar10_npz, "--n", count, "--suite=all", "--json").json
    assert result["flags"] == []
    known = json.loads((folder / "survivors.json").read_text())[name]
    for ours, theirs, allowed in [("clean", "clean", 0), ("best_known", "square", 1)]:
        kept = {example for example, verdict in enumerate(result["outcomes"][ours]) if verdict == "1"}
        assert len(kept ^ {example for example in known[theirs] if example < count}) <= allowed


def test_the_resnet_in_pyautoattacks_wheel_needs_no_other_flag(bench_eval, cifar10_npz):
    weights = Path(pyautoattack.__file__).parent / "examples/model_test.pt"
    result = bench_eval(weights, "--data", cifar10_npz, "--norm=linf", "--n=2", "--suite=pgd", "--json").json
    assert (result["model"]["arch"], result["model"]["normalization"]) == ("resnet18", "none")
    assert (result["accuracy"]["clean"], result["accuracy"]["pgd20"], result["flags"]) == (100, 0, [])


def test_timm_on_a_folder_uses_the_models_own_size_and_normalisation(bench_eval, tmp_path, monkeypatch):
    config = {"input_size": (3, 32, 32), "crop_pct": 0.8, "mean": (0.4, 0.5, 0.6), "std": (0.1, 0.2, 0.3)}
    network = timm.create_model("resnet10t", num_classes=3, pretrained_cfg_overlay=config).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, **_: network)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 4, 3), dtype=np.uint8)
    images = [Image.fromarray(small).resize((50 + 10 * i, 70)) for i, small in enumerate(pixels)]
    x = torch.stack(list(map(timm.data.create_transform(**timm.data.resolve_model_data_config(network)), images)))
    network.fc.bias.data -= network(x).mean(0).detach()
    for number, image in enumerate(images):
        (tmp_path / f"photos/{number % 3}").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"photos/{number % 3}/{number}.png")

    words = ["--data=photos", "--eps=0", "--save-adversarial=seen.npz", "--json"]
    result = bench_eval("timm:resnet10t.c3_in1k", *words).json
    assert (result["name"], result["model"]["normalization"]) == ("resnet10t.c3_in1k", "0.4,0.5,0.6/0.1,0.2,0.3")
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(torch.from_numpy(np.load("seen.npz")["x_adv"]), x * std + mean)
    assert result["outcomes"]["clean"] == verdicts(network(x).argmax(1) == torch.arange(6) % 3)
    attacked = bench_eval("timm:resnet10t.c3_in1k", "--data=photos", "--norm=linf", "--suite=pgd", "--json").json
    assert attacked["accuracy"]["pgd20"] == 0 < attacked["accuracy"]["clean"]


def test_robustbench_from_a_file_in_the_cache(bench_eval, tmp_path, monkeypatch):
    robustbench = import_robustbench()
    monkeypatch.setattr(robustbench.utils, "download_gdrive_new", lambda *_: pytest.fail("it tried to download"))
    monkeypatch.setenv("BENCH_ROBUSTBENCH_DIR", str(tmp_path))
    network = robustbench.model_zoo.cifar10.linf["Wong2020Fast"]["model"]().eval()
    (tmp_path / "cifar10/Linf").mkdir(parents=True)
    torch.save(network.state_dict(), tmp_path / "cifar10/Linf/Wong2020Fast.pt")
    x = torch.rand(2, 3, 32, 32)
    y = (network(x).argmax(1) + torch.arange(2)) % 10
    np.savez(tmp_path / "two.npz", x_test=x.numpy(), y_test=y.numpy())
    result = bench_eval("robustbench:Wong2020Fast", "--data=two.npz", "--eps=0", "--json").json
    assert (result["name"], result["threat"]["norm"]) == ("Wong2020Fast", "linf")
    assert result["outcomes"]["clean"] == "10"
