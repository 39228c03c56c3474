import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from bench.data import images
from bench.data.arrays import split_from_arrays
from bench.data.loading import load_dataset, load_extra
from bench.errors import UsageError
from bench.models.image_format import ImageFormat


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


def test_a_class_missing_from_training_is_refused_by_name(tmp_path, save_folder):
    save_folder(tmp_path / "train")
    save_folder(tmp_path / "test")
    shutil.rmtree(tmp_path / "train/dog")
    with pytest.raises(UsageError, match="train has no class folder 'dog'"):
        load_dataset(str(tmp_path))
    (tmp_path / "train/dog").mkdir()
    with pytest.raises(UsageError, match="dog holds no images"):
        load_dataset(str(tmp_path))


def test_test_classes_are_matched_by_name_and_an_absent_one_is_named(tmp_path, save_folder):
    save_folder(tmp_path / "train")
    save_folder(tmp_path / "test", ("cat", "dog", "EEL"))
    shutil.rmtree(tmp_path / "test/dog")
    data = load_dataset(str(tmp_path))
    assert (data.classes, data.test.labels.tolist()) == (3, [0, 2] * 4)
    assert "test has no class folder 'dog'" in data.notices[0]


def test_extra_data_is_matched_by_name(tmp_path, save_folder, pictures, labels, npz):
    save_folder(tmp_path / "main/train")
    extra = save_folder(tmp_path / "extra", ("Eel", "dog", "dog"), pictures[:2])
    assert load_extra(extra, (3, 16, 16), load_dataset(str(tmp_path / "main"))).labels.tolist() == [1, 2]
    with pytest.raises(UsageError, match=r"2 class folders.*3 classes with no names"):
        load_extra(extra, (3, 16, 16), load_dataset(npz(x_train=pictures, y_train=labels)))
    with pytest.raises(UsageError, match="not know: 'emu'"):
        load_extra(
            save_folder(tmp_path / "odd", ("cat", "dog", "emu")), (3, 16, 16), load_dataset(str(tmp_path / "main"))
        )


def test_numbered_folders_say_their_order_and_can_follow_image_folder(tmp_path, save_folder):
    from torchvision.datasets import ImageFolder

    root = save_folder(tmp_path, ("1", "2", "10"))
    numeric, chosen = evaluation_data(root), evaluation_data(root, class_order="sorted")
    assert numeric.class_names == {"1": 1, "2": 2, "10": 10} and "--class-order sorted" in numeric.notices[0]
    assert chosen.class_names == ImageFolder(root).class_to_idx and not chosen.notices
    assert evaluation_data(root, class_names=chosen.class_names).test.digest() == chosen.test.digest()
    assert not evaluation_data(save_folder(tmp_path / "1/few", ("0", "1", "2"))).notices


@pytest.mark.parametrize("row", ["{name}.png,{label}", "part/{name}.png,{label}", "{name},{label}"])
def test_folders_that_a_table_of_labels_contradicts_are_no_classes(tmp_path, save_folder, labels, row):
    rows = [row.format(name=f"{index:02}", label=label) for index, label in enumerate(labels)]
    for root, names in [(tmp_path / "parts", ("one", "one", "two")), (tmp_path / "classes", ("a", "b", "c"))]:
        save_folder(root, names)
        (root / "labels.csv").write_text("\n".join(["\ufefffile,label", *rows]), encoding="utf-8")
    assert evaluation_data(tmp_path / "classes").classes == 3
    with pytest.raises(UsageError, match=r"labels\.csv.*'one' several labels"):
        evaluation_data(tmp_path / "parts")


def test_a_lone_named_folder_has_no_label(tmp_path, save_folder):
    root = save_folder(tmp_path, ["eel"] * 3)
    with pytest.raises(UsageError, match="one class folder"):
        evaluation_data(root)
    assert set(evaluation_data(root, class_names={"cat": 0, "eel": 1}).test.labels.tolist()) == {1}


def test_grey_gifs_have_one_channel(tmp_path, save_folder, pictures, labels):
    grey = pictures[..., 0]
    data = evaluation_data(save_folder(tmp_path, images=grey, suffix=".gif"))
    assert data.test.digest() == split_from_arrays(grey, labels).digest()


@pytest.mark.parametrize("white", [1023, 65535])
def test_deep_pgm_files_are_scaled_by_their_own_maximum(tmp_path, save_folder, pictures, labels, white):
    grey = pictures[..., 0]
    save_folder(tmp_path, images=grey, suffix=".pgm")
    for file in tmp_path.rglob("*.pgm"):
        deep = (grey[int(file.stem)] / 255 * white).round().astype(">u2")
        file.write_bytes(f"P5 16 16 {white} ".encode() + deep.tobytes())
    read = evaluation_data(tmp_path).test.inputs(torch.arange(12))
    assert np.abs(read[:, 0].numpy() - grey / 255).max() < 1 / white


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_sixteen_bit_scans_keep_every_level(tmp_path, save_folder, pictures, labels, suffix):
    scans = 40_000 + pictures[..., 0].astype(np.uint16)
    expected = torch.from_numpy(scans[:, None].astype(np.float32)) / 65535
    split = evaluation_data(save_folder(tmp_path, images=scans, suffix=suffix)).test
    assert split.digest() == split_from_arrays(expected, labels).digest()
    assert torch.equal(evaluation_data(tmp_path, channels=3).test.full_size(4), expected[4].expand(3, -1, -1))


PROCESSOR = '{"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 8}, "resample": 2}'


@pytest.mark.parametrize("how", [{}, {"crop_mode": "squash"}, {"crop_mode": "border"}, {"processor": PROCESSOR}])
def test_a_scan_is_resized_as_its_eight_bit_copy_is_but_keeps_its_depth(tmp_path, save_folder, pictures, how):
    grey, image_format = pictures[:3, :11, :, 0], ImageFormat((3, 8, 8), border=(0.5,) * 3, **how)
    save_folder(tmp_path / "train", images=grey.astype(np.uint16) * 257)
    save_folder(tmp_path / "test", images=grey)
    data = evaluation_data(tmp_path, image_format=image_format)
    deep, usual = data.train.inputs(torch.arange(3)), data.test.inputs(torch.arange(3))
    assert deep.shape == usual.shape and (deep - usual).abs().max() < 1.1 / 255
    assert len(deep.unique()) > len(usual.unique())


def test_sixteen_bit_colour_is_not_cut_to_eight_bits(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), zlib.compress(b"\0" + bytes(range(6)))
    (tmp_path / "0").mkdir()
    content = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixel) + chunk(b"IEND", b"")
    (tmp_path / "0/deep.png").write_bytes(content)
    with pytest.raises(UsageError, match=r"deep\.png.*16-bit colour"):
        evaluation_data(tmp_path).test.digest()


def test_huge_and_thin_images_are_refused_before_they_fill_the_memory(tmp_path):
    (tmp_path / "0").mkdir()
    Image.new("L", (3000, 2000)).save(tmp_path / "0/photo.png")
    with pytest.raises(UsageError, match=r"3000×2000.*--image-size"):
        evaluation_data(tmp_path)
    Image.new("RGB", (2, 20_000)).save(tmp_path / "0/thread.png")
    split = evaluation_data(tmp_path, image_size=(3, 224, 224)).test
    assert split.example(0).shape == (3, 224, 224)
    with pytest.raises(UsageError, match=r"thread\.png is 2×20000"):
        split.example(1)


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
    with pytest.raises(UsageError, match=r"0\d\.png is 16×16 but .*odd\.png is 16×9.*--image-size N"):
        evaluation_data(tmp_path)


@pytest.mark.parametrize(("side", "fraction", "interpolation"), [(8, 1.0, "bilinear"), (96, 0.95, "bicubic")])
def test_a_models_preprocessing_is_resize_then_centre_crop(
    tmp_path, save_folder, pictures, side, fraction, interpolation
):
    from torchvision import transforms

    images = [pictures[0, :11], pictures[1, :, :9], pictures[2, ..., 0]]
    options = {"image_format": ImageFormat((3, side, side), fraction, interpolation)}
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


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tiff"])
def test_photos_are_upright_in_each_exif_orientation(tmp_path, pictures, suffix):
    upright = pictures[0, :9]
    turned = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    turned += [image.swapaxes(0, 1) for image in (turned[0], turned[1], turned[2], turned[3])]
    (tmp_path / "0").mkdir()
    for orientation, stored in enumerate(turned, 1):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(stored).save(tmp_path / "0" / f"{orientation}{suffix}", exif=exif, lossless=True)
    assert evaluation_data(tmp_path).test.digest() == split_from_arrays(np.stack([upright] * 8), np.zeros(8)).digest()


def test_a_folder_is_identified_by_every_byte_and_not_by_its_place(tmp_path, save_folder, pictures):
    root = save_folder(tmp_path / "set", suffix=".bmp")
    before = evaluation_data(root).test.fingerprint()
    assert evaluation_data(shutil.copytree(root, tmp_path / "moved")).test.fingerprint() == before
    Image.fromarray(~pictures[10]).save(tmp_path / "set/dog/10.bmp")
    assert evaluation_data(root).test.fingerprint() != before


def test_an_edit_of_any_one_of_many_files_is_noticed(tmp_path):
    names = [f"{number}.bmp" for number in range(2100)]
    for name in names:
        (tmp_path / name).write_bytes(b"a")
    split = images.ImageSplit(images.FolderFiles(tmp_path, names), torch.arange(2100), torch.zeros(2100))
    before = split.fingerprint()
    (tmp_path / names[-1]).write_bytes(b"b")
    assert split.fingerprint() != before


def test_an_odd_image_beyond_the_sampled_headers_is_named_when_it_is_read(tmp_path, save_folder, pictures, monkeypatch):
    monkeypatch.setattr(images, "_MOST_HEADERS", 4)
    save_folder(tmp_path)
    Image.fromarray(pictures[1, :9]).save(tmp_path / "dog/01.png")
    split = evaluation_data(tmp_path).test
    with pytest.raises(UsageError, match=r"01\.png.*--image-size"):
        split.digest()


def test_synsets_have_imagenets_names_and_suit_its_models(tmp_path, save_folder):
    names = evaluation_data(save_folder(tmp_path, ("n01440764", "n15075141", "n02102040"))).label_names()
    assert names[0].startswith("tench") and len(names) == 1000
    assert evaluation_data(tmp_path, class_names=names).test.labels[:3].tolist() == [0, 217, 999]


def test_folders_numbered_from_one(tmp_path, save_folder, labels):
    data = evaluation_data(save_folder(tmp_path, "123"), first_label=1)
    assert (data.classes, data.test.labels.tolist()) == (3, labels.tolist())
