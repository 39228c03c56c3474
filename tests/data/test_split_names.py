import pytest

from bench.data.loading import load_dataset
from bench.errors import UsageError


@pytest.fixture(params=["folders", "arrays"])
def with_splits(request, tmp_path, save_folder, npz, pictures, labels):
    """The split at place n has n + 3 examples, so a length tells which one was read."""

    def save(names):
        sizes = {name: size for size, name in enumerate(names, 3)}
        if request.param == "arrays":
            x = {f"x_{name}": pictures[:size] for name, size in sizes.items()}
            return npz(**x, **{f"y_{name}": labels[:size] for name, size in sizes.items()})
        for name, size in sizes.items():
            save_folder(tmp_path / name, images=pictures[:size])
        return str(tmp_path)

    return save


@pytest.mark.parametrize(
    "names",
    [
        ("train", "test", "test_noisy", "id_test", "val", "dev"),
        ("train", "dev"),
        ("training", "eval", "train_extra"),
        ("seg_train", "seg_test", "seg_test_2"),
    ],
)
def test_the_splits_with_one_possible_reading_are_taken(with_splits, names):
    data = load_dataset(with_splits(names), need_train=False)
    assert (len(data.train), len(data.test)) == (3, 4)
    assert all(name in data.notices[0] for name in names[2:])


@pytest.mark.parametrize("names", [("test_ood", "id_test"), ("test_ood", "val"), ("dev", "val")])
def test_an_unclear_test_split_is_asked_about_when_it_is_needed(with_splits, names):
    source = with_splits(("train", *names))
    with pytest.raises(UsageError, match=f"'{names[0]}'.*--test-split"):
        load_dataset(source, need_train=False)
    assert load_dataset(source).test is None
    assert len(load_dataset(source, test_split=names[1]).test) == 5
    with pytest.raises(UsageError, match=r"no split of that name.*'train'"):
        load_dataset(source, test_split="final")


def test_classes_whose_names_mention_a_split_stay_classes(tmp_path, save_folder):
    assert load_dataset(save_folder(tmp_path, ("test_tube", "train", "bullet_train")), need_train=False).classes == 3
