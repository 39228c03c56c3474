import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import bench
from bench.data.loading import load_dataset
from bench.errors import ModelError
from bench.models.heads import with_new_head
from bench.models.input_size import resized_side
from bench.models.libraries import imagenet_names
from bench.models.normalization import Normalized
from bench.models.registry import build_network
from bench.models.sources import open_model

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("no_plots")

IMAGE = (3, 32, 32)
NAMES = {0: "eel", 1: "cat, kitty", 2: "dog"}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Tiny models in the hub's layout, and photos of several sizes."""
    root = tmp_path_factory.mktemp("hf")
    models = {
        "vit": (
            transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, intermediate_size=16, id2label=NAMES)),
            transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
        ),
        "convnext": (
            transformers.ConvNextForImageClassification(
                transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1], id2label=NAMES)
            ),
            transformers.ConvNextImageProcessor(size={"shortest_edge": 32}),
        ),
        "dinov2": (
            transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
            transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32),
        ),
    }
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(root / name)
    random = np.random.default_rng(0)
    for part, count in (("train", 12), ("test", 4)):
        for index in range(count):
            (folder := root / "photos" / part / ("kitty", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(41 + 3 * index, 50, 3), dtype=np.uint8)).save(
                folder / f"{index}.png"
            )
    return root


@pytest.mark.parametrize("name", ["vit", "convnext"])
def test_logits_equal_the_librarys_own_on_image_files(folders, name):
    source = open_model(f"hf:{folders / name}")
    test = load_dataset(str(folders / "photos"), image_format=source.image_format, class_names=source.class_names).test
    assert (source.name, source.has_head, test.labels.tolist()) == (name, True, [1, 2, 1, 2])
    ours = Normalized(source.build(test.shape, 3)[0], source.normalization).eval()(test.inputs(torch.arange(4)))
    images = [Image.open(folders / "photos" / file) for file in test.names()]
    inputs = transformers.AutoImageProcessor.from_pretrained(folders / name)(images, return_tensors="pt")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(folders / name)(**inputs).logits
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_a_new_head_keeps_the_backbone_and_reopens_without_the_folder(folders, tmp_path, save, assert_loads_as, name):
    source = open_model(f"hf:{shutil.copytree(folders / name, tmp_path / name)}")
    assert source.has_head == (name == "vit")
    network, arch = source.build(IMAGE, 5)
    tuned, x = with_new_head(network, arch, IMAGE, 5).eval(), torch.rand(2, *IMAGE)
    assert tuned(x).shape == (2, 5)
    assert torch.equal(tuned.model.base_model(x)[0], network.eval().model.base_model(x)[0])
    shutil.rmtree(tmp_path / name)
    assert_loads_as(save(tuned.state_dict()), tuned)


def test_as_an_architecture_it_fits_the_data_or_takes_the_librarys_weights(folders, assert_loads_as):
    arch = f"hf:{folders / 'vit'}"
    assert build_network(arch, (1, 16, 16), 4)(torch.rand(2, 1, 16, 16)).shape == (2, 4)
    assert_loads_as(folders / "vit/model.safetensors", open_model(arch).build(IMAGE, 3)[0].eval(), arch=arch)


def test_code_that_a_folder_names_is_not_run(folders, tmp_path):
    folder = shutil.copytree(folders / "vit", tmp_path / "vit")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert open_model(f"hf:{folder}").has_head
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(ModelError, match="custom code"):
        open_model(f"hf:{folder}")
    assert not (tmp_path / "mark").exists()


def test_preprocessing_that_we_would_not_repeat_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders / "vit", tmp_path / "vit")
    transformers.MobileViTImageProcessor().save_pretrained(folder)  # swaps red and blue
    with pytest.raises(ModelError, match="image processor"):
        open_model(f"hf:{folder}")


@pytest.mark.parametrize(
    ("family", "stored", "side", "at_side"),
    [
        ("EfficientNet", {"size": 32}, 32, {"size": 32}),
        ("EfficientNet", {"size": 32, "rescale_offset": True}, 48, {"size": 48, "rescale_offset": True}),
        ("Levit", {"size": 32, "crop_size": 32}, 56, {"size": 56, "crop_size": 56}),
        ("ConvNext", {"size": 32}, 384, {"size": 384}),
        ("ConvNext", {"size": 384}, 32, {"size": 32}),
        ("Bit", {"size": 40, "crop_size": 32}, 64, {"size": 80, "crop_size": 64}),
    ],
)
def test_inputs_equal_the_processors_at_any_size(folders, tmp_path, family, stored, side, at_side):
    folder, kind = shutil.copytree(folders / "vit", tmp_path / "vit"), getattr(transformers, f"{family}ImageProcessor")
    kind(**stored).save_pretrained(folder)
    source, image = open_model(str(folder)), Image.open(folders / "photos/train/dog/9.png")
    pixels = source.image_format.at((3, side, side)).transform()(image) / 255
    mean, std = (torch.tensor(part).view(-1, 1, 1) for part in (source.normalization.mean, source.normalization.std))
    expected = kind(**at_side)(image, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close((pixels - mean) / std, expected, atol=1e-4, rtol=0)


def test_a_transformer_is_fine_tuned_at_another_size_and_again_with_the_same_resizing(folders, tmp_path):
    options = {"data": str(folders / "photos"), "epochs": 1, "eps": 0}
    bench.train(tmp_path / "first", init=f"hf:{folders / 'vit'}", image_size=48, **options)
    bench.train(tmp_path / "second", init=str(tmp_path / "first"), **options)
    squashed = open_model(f"hf:{folders / 'vit'}").image_format.at((3, 48, 48))
    expected = load_dataset(options["data"], image_format=squashed).test
    assert bench.evaluate_checkpoint(tmp_path / "second").data.sha256 == expected.digest()
    assert resized_side(str(tmp_path / "second")) == 48


def test_the_default_radius_follows_the_models_size(folders, tmp_path):
    bench.train(tmp_path, init=f"hf:{folders / 'vit'}", data=str(folders / "photos"), norm="linf", epochs=1, steps=1)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["eps"] == 8 / 255
    assert (resized_side("timm:resnet18.a1_in1k"), resized_side("timm:vit_base_patch16_384")) == (224, 384)


@pytest.mark.parametrize("class_folder", ["n01443537", "goldfish", "1", "2"])
def test_a_background_class_shifts_no_label(folders, tmp_path, class_folder):
    names = dict(enumerate(["background", *imagenet_names()]))
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, intermediate_size=16, id2label=names))
    model.classifier.bias.data[2] = 100  # always a goldfish, which is ImageNet's class 1
    model.save_pretrained(tmp_path / "model")
    shutil.copy(folders / "vit/preprocessor_config.json", tmp_path / "model")
    shutil.copytree(folders / "photos/test/dog", tmp_path / "data/test" / class_folder)
    result = bench.evaluate_checkpoint(f"hf:{tmp_path / 'model'}", tmp_path / "out", data=str(tmp_path / "data"), eps=0)
    assert result.accuracy["clean"] == 100


@pytest.mark.parametrize("name", ["vit", "convnext", "dinov2"])
def test_fine_tuning_with_engm_and_evaluating_the_run(folders, tmp_path, name):
    start = shutil.copytree(folders / name, tmp_path / name)
    options = {"data": str(folders / "photos"), "epochs": 1, "steps": 1, "batch_size": 4, "norm": "linf"}
    bench.train(tmp_path / "run", init=f"hf:{start}", outer="engm", **options)
    shutil.rmtree(start)
    result = bench.evaluate_checkpoint(tmp_path / "run", suite="pgd")
    expected = load_dataset(options["data"], image_format=open_model(f"hf:{folders / name}").image_format).test
    assert result.data.sha256 == expected.digest()
