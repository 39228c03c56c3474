"""Our reading of image files, held against the transforms of the libraries that the models come from."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from bench.models.image_format import ImageFormat
from bench.models.sources import open_model

IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    for size in [(300, 410), (200, 90)]
]


def assert_same_pixels(image_format, theirs):
    ours = image_format.transform()
    for image in IMAGES:
        torch.testing.assert_close(ours(image) / 255, theirs(image), rtol=0, atol=1e-5)


def test_every_imagenet_entry_of_the_zoo(robustbench, monkeypatch):
    enums, dicts = robustbench.model_zoo.enums, robustbench.model_zoo.model_dicts
    create = timm.create_model

    def without_weights(*arguments, **options):
        with torch.device("meta"):
            return create(*arguments, **options)

    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))  # timm reads its values
    monkeypatch.setattr(timm, "create_model", without_weights)
    formats = set()
    for threat, models in dicts[enums.BenchmarkDataset.imagenet].items():
        for name in models:
            image_format = open_model(f"robustbench:imagenet/{threat.value}/{name}").image_format
            theirs = robustbench.data.get_preprocessing(enums.BenchmarkDataset.imagenet, threat, name, None)
            if (image_format, repr(theirs)) not in formats:
                formats.add((image_format, repr(theirs)))
                assert_same_pixels(image_format, theirs)
    assert {image_format.crop_mode for image_format, _ in formats} == {"center", "squash", "crop"}


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_crop_modes(mode):
    config = timm.data.resolve_data_config(
        pretrained_cfg={"input_size": (3, 64, 64), "crop_pct": 0.9, "crop_mode": mode}
    )
    mean, std = (torch.tensor(config[name]).view(3, 1, 1) for name in ("mean", "std"))
    assert_same_pixels(
        ImageFormat.from_timm(config), lambda image: timm.data.create_transform(**config)(image) * std + mean
    )


def test_timms_test_size_comes_with_its_test_crop():
    stated = timm.models.get_pretrained_cfg("resnet18.a1_in1k").to_dict()
    config = timm.data.resolve_data_config(pretrained_cfg=stated, use_test_size=True)
    assert config["crop_pct"] != stated["crop_pct"]
    theirs = timm.data.create_transform(**config | {"mean": (0, 0, 0), "std": (1, 1, 1)})
    assert_same_pixels(ImageFormat.from_timm(stated).at(config["input_size"]), theirs)
