import json

import pytest
import torch
from scipy.fft import dctn

import bench
from bench.models.registry import build_network
from bench.training.settings import train_settings


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (1, 8, 8), (3, 9, 14), (7, 5, 3), (1, 1, 1)])
def test_any_image_fits_and_every_pixel_counts(shape):
    x = torch.rand(2, *shape, requires_grad=True)
    logits = build_network("patch-cnn", shape, 5).eval()(x)
    logits[:, 0].sum().backward()
    assert logits.shape == (2, 5) and x.grad.all()


def test_the_first_layer_gives_multiples_of_each_patchs_cosine_transform():
    x = torch.rand(40, 3, 8, 4, generator=torch.Generator().manual_seed(0))
    found = build_network("patch-cnn", (3, 8, 4), 2)[0](x)[:, :, 1, 0]
    expected = torch.from_numpy(dctn(x[:, :, 4:].numpy() - 0.5, axes=(1, 2, 3))).flatten(1)
    likeness, waves = torch.cosine_similarity(found[:, :, None], expected[:, None], dim=0).max(1)
    assert likeness.min() > 0.9999 and len(set(waves.tolist())) == 16 and waves[0] == 0


def test_one_rapid_epoch_has_its_own_recipe_only_on_its_own_network():
    def recipe(**given):
        settings = train_settings({"preset": "rapid", "device": "cpu", "epochs": 1} | given)
        return settings.arch, settings.lr

    assert recipe() == recipe(arch="patch-cnn") == ("patch-cnn", 0.04)
    assert [recipe(epochs=2), recipe(arch="small-cnn")] == [("rapid-cnn", 0.03), ("small-cnn", 0.03)]
    assert recipe(optimizer="sgd") == ("patch-cnn", 0.1)


def test_the_same_command_goes_on_with_a_run_of_the_former_recipe(tmp_path, no_plots):
    command = {"preset": "rapid", "device": "cpu", "epochs": 1, "train_size": 80}
    former = bench.train(tmp_path, arch="rapid-cnn-12", **command)
    assert bench.train(tmp_path, **command).history == former.history
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["arch"] == "rapid-cnn-12"
