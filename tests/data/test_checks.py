import numpy as np
import pytest
import torch

from bench.data import faults
from bench.data.faults import narrow_range, seen_in_training, training_record
from bench.data.loading import load_dataset
from bench.data.split import ArraySplit


def split(x):
    return ArraySplit(x, torch.zeros(len(x), dtype=torch.int64))


def images(count, top=256):
    return torch.randint(top, (count, 1, 4, 4), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("make", "narrow"),
    [
        (lambda: images(9, 17), True),
        (lambda: images(9, 17).flatten(1), True),
        (lambda: images(9) / 255 / 255, True),
        (lambda: images(9, 128), False),
        (lambda: torch.rand(9, 50) / 10, False),
    ],
)
def test_values_at_the_bottom_of_the_range(make, narrow):
    assert bool(narrow_range(split(make()))) == narrow


@pytest.mark.parametrize(("trained", "leaked", "flagged"), [(500, 0, 0), (500, 3, 1), (20_000, 0, 0), (20_000, 100, 1)])
def test_training_images_in_a_later_test_set_are_found_in_any_format(trained, leaked, flagged):
    train, test = images(trained), images(1000)
    record = training_record([split(train)], split(test))
    later = torch.cat([train[:leaked], images(1000 - leaked)]) / 255
    assert bool(seen_in_training(record, split(later))) == flagged


@pytest.mark.parametrize(("repeated", "sentence"), [(2, None), (20, "20 of the 1,000")])
def test_the_test_set_that_training_saw_is_counted_exactly(repeated, sentence):
    train = images(20_000)
    test = split(torch.cat([train[:repeated], images(1000 - repeated)]))
    found = seen_in_training(training_record([split(train)], test), test)
    assert (found and found[:15]) == sentence


@pytest.mark.parametrize("most_files", [6, 100])
def test_training_images_are_found_in_another_format_and_at_another_size(
    tmp_path, save_folder, pictures, monkeypatch, most_files
):
    def read(name, images, suffix, **options):
        folder = save_folder(tmp_path / name, images=images, suffix=suffix)
        return load_dataset(folder, need_train=False, **options).test

    monkeypatch.setattr(faults, "_MOST_FILES", most_files)
    grey = pictures[..., 0]
    record = training_record([read("trained", grey, ".bmp", image_size=(3, 8, 8))], None)
    assert seen_in_training(record, read("converted", grey, ".png"))
    assert seen_in_training(record, read("resized", grey, ".tiff", image_size=(3, 12, 12)))
    assert seen_in_training(record, split(torch.from_numpy(grey[:, None] / 255).float()))
    assert not seen_in_training(record, read("new", ~grey, ".png"))


def test_the_runs_that_a_model_started_from_count_too():
    first, second = split(images(50)), split(images(50))
    records = [training_record([trained], None) for trained in (first, second)]
    assert not seen_in_training(records[1], first)
    assert seen_in_training(records[1], first, earlier=records[:1]).startswith("50 of the 50")


def test_scans_that_differ_only_below_eight_bits_are_different_images():
    scans = torch.from_numpy(np.random.default_rng(0).integers(40_000, 40_050, (40, 1, 4, 4)) / 65535).float()
    record = training_record([split(scans[:20])], None)
    assert not seen_in_training(record, split(scans[20:]))
    assert seen_in_training(record, split(scans[10:]))
