import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from bench.data.loading import load_dataset, load_extra, split_from_arrays
from bench.errors import UsageError


def evaluation_data(root, **options):
    return load_dataset(str(root), need_train=False, **options)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("train", "val"), ("Training", "Validation")])
def test_an_untidy_folder_reads_as_the_arrays_do(tmp_path, save_folder, pictures, labels, train, test):
    names = ("café au lait", "cafés", "thé")
    save_folder(tmp_path / train, names, suffix=".PNG")
    opaque = np.pad(pictures, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    save_folder(tmp_path / test, [unicodedata.normalize("NFD", name) for name in names], opaque)
    for folder in (tmp_path, tmp_path / train, tmp_path / train / "thé"):
        for litter in (".DS_Store", "._00.png", "Thumbs.db", "README.txt"):
            (folder / litter).write_text("litter")
        save_folder(folder / ".ipynb_checkpoints")
    data = load_dataset(str(tmp_path))
    assert (data.name, data.classes, data.augmentation) == (tmp_path.name, 3, "crop-flip")
    assert data.train.digest() == data.test.digest() == split_from_arrays(pictures, labels).digest()


@pytest.mark.parametrize("deepen", [lambda x: x, lambda x: x.astype(np.uint16) * 257])
def test_grey_images_have_one_channel_unless_mixed_with_colour(tmp_path, save_folder, pictures, labels, deepen):
    grey = pictures[..., 0]
    data = evaluation_data(save_folder(tmp_path, images=deepen(grey)))
    assert (data.test.digest(), data.augmentation) == (split_from_arrays(grey, labels).digest(), "none")
    save_folder(tmp_path, images=pictures[:1])
    mixed = np.concatenate([pictures[:1], grey[1:, ..., None].repeat(3, 3)])
    assert evaluation_data(tmp_path).test.digest() == split_from_arrays(mixed, labels).digest()


@pytest.mark.parametrize(
    ("names", "expected", "classes"),
    [
        (("truck", "bus", "train"), [2, 0, 1], 3),
        (("10", "2", "007"), [10, 2, 7], 11),
        (("n01440764", "n15075141", "n02102040"), [0, 999, 217], 1000),
    ],
)
def test_folder_names_give_labels(tmp_path, save_folder, pictures, names, expected, classes):
    data = evaluation_data(save_folder(tmp_path, names, pictures[:3]))
    assert data.classes == classes and data.train is None
    order = np.argsort(expected)
    assert data.test.digest() == split_from_arrays(pictures[order], np.array(expected)[order]).digest()


def test_the_first_examples_have_the_class_proportions_of_all(tmp_path, pictures):
    for name, count in (("common", 9), ("rare/nested", 3)):
        (tmp_path / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(pictures[index]).save(tmp_path / name / f"{index}.bmp")
    assert evaluation_data(tmp_path).test.labels.view(3, 4).sum(1).tolist() == [1, 1, 1]


def test_unlabelled_test_images_give_way_to_validation(tmp_path, save_folder, pictures):
    save_folder(tmp_path / "train")
    save_folder(tmp_path / "val", images=pictures[:6])
    save_folder(tmp_path, ["test"] * 3)
    assert len(load_dataset(str(tmp_path)).test) == 6


def test_splits_without_classes_are_not_taken_for_classes(tmp_path, save_folder):
    with pytest.raises(UsageError, match="train holds no class folders"):
        evaluation_data(save_folder(tmp_path, ("train", "test", "test")))


@pytest.mark.parametrize("part", ["train", "test"])
def test_a_class_missing_from_one_split_is_named(tmp_path, save_folder, part):
    save_folder(tmp_path / "train")
    save_folder(tmp_path / "test")
    shutil.rmtree(tmp_path / part / "dog")
    with pytest.raises(UsageError, match=f"{part} has no class folder 'dog'"):
        load_dataset(str(tmp_path))
    (tmp_path / part / "dog").mkdir()
    with pytest.raises(UsageError, match="dog holds no images"):
        load_dataset(str(tmp_path))


@pytest.mark.parametrize("kept_bytes", [0, 20, 200])
def test_a_corrupt_image_is_named(tmp_path, save_folder, kept_bytes):
    save_folder(tmp_path)
    file = tmp_path / "dog" / "04.png"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(UsageError, match=r"dog.04\.png"):
        evaluation_data(tmp_path).test.digest()


def test_mixed_sizes_name_two_files(tmp_path, save_folder, pictures):
    save_folder(tmp_path)
    Image.fromarray(pictures[0, :9]).save(tmp_path / "eel" / "odd.png")
    with pytest.raises(UsageError, match=r"00\.png is 16×16 but .*odd\.png is 16×9.*--image-size N"):
        evaluation_data(tmp_path)


@pytest.mark.parametrize(("side", "fraction", "interpolation"), [(8, 1.0, "bilinear"), (96, 0.95, "bicubic")])
def test_a_models_preprocessing_is_resize_then_centre_crop(
    tmp_path, save_folder, pictures, side, fraction, interpolation
):
    from torchvision import transforms

    images = [pictures[0, :11], pictures[1, :, :9], pictures[2, ..., 0]]
    options = {"image_size": (3, side, side), "crop_fraction": fraction, "interpolation": interpolation}
    split = evaluation_data(save_folder(tmp_path, images=images), **options).test
    resize = transforms.Resize(int(side / fraction), transforms.InterpolationMode(interpolation))
    usual = transforms.Compose([resize, transforms.CenterCrop(side), transforms.ToTensor()])
    expected = torch.stack([usual(Image.fromarray(image).convert("RGB")) for image in images])
    assert torch.equal(split.inputs(torch.arange(3)), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_pixels_are_read_only_when_asked_for(tmp_path, save_folder, pictures, device):
    split = evaluation_data(save_folder(tmp_path)).test.to(device).select(torch.tensor([5, 1]))
    save_folder(tmp_path, images=255 - pictures)
    batch = split.inputs(torch.arange(2, device=device))
    assert batch.device.type == device and split.labels.tolist() == [2, 1]
    assert torch.equal(batch.cpu(), torch.from_numpy(255 - pictures[[5, 1]]).permute(0, 3, 1, 2) / 255)


def test_extra_data_from_a_folder_is_fitted_to_the_training_shape(tmp_path, save_folder, pictures, labels):
    source = save_folder(tmp_path)
    assert load_extra(source, (3, 16, 16)).digest() == split_from_arrays(pictures, labels).digest()
    assert load_extra(source, (1, 8, 8)).inputs(torch.arange(2)).shape == (2, 1, 8, 8)
