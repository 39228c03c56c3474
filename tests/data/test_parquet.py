import os

import numpy as np
import pytest
from PIL import Image

from bench.data.arrays import split_from_arrays
from bench.data.headers import example_values
from bench.data.loading import load_dataset, load_extra
from bench.errors import UsageError


@pytest.fixture
def hub_set(pictures, labels, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["eel", "cat", "dog"]))
    return lambda y=labels: datasets.Dataset.from_dict({"img": [*map(Image.fromarray, pictures)], "kind": y}, features)


def test_hugging_face_data_in_each_form(tmp_path, hub_set, pictures, labels):
    from datasets import DatasetDict

    hub_set().to_parquet(tmp_path / "one.parquet")
    parts = {"train": hub_set(labels[::-1]), "validation": hub_set(), "test": hub_set(np.full(12, -1))}
    DatasetDict(parts).save_to_disk(tmp_path / "saved")
    (tmp_path / "hub/data").mkdir(parents=True)
    for name, part in parts.items():
        for shard in range(2):
            part.shard(2, shard).to_parquet(tmp_path / f"hub/data/{name}-0000{shard}-of-00002.parquet")
    for form in ("one.parquet", "saved", "hub"):
        data = load_dataset(str(tmp_path / form), need_train=False)
        assert data.test.digest() == split_from_arrays(pictures, labels).digest()
        assert data.label_names() == ["eel", "cat", "dog"] and example_values(str(tmp_path / form), None) == 768
    assert data.train.labels.tolist() == labels[::-1].tolist()
    matched = load_dataset(str(tmp_path / "hub"), class_names={"cat": 0, "dog": 1, "eel": 2})
    assert matched.test.labels.tolist() == [2, 0, 1] * 4
    assert load_extra(str(tmp_path / "one.parquet"), (3, 8, 8), matched).labels.tolist() == [2, 0, 1] * 4
    (tmp_path / "one.parquet").write_bytes(b"PAR1")
    with pytest.raises(UsageError, match=r"one\.parquet"):
        load_dataset(str(tmp_path / "one.parquet"))


def save_files(folder, table, names):
    """The file at place n holds n + 1 rows, so a split's length tells which files it was read from."""
    for rows, name in enumerate(names, 1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        table.select(range(rows)).to_parquet(folder / f"{name}.parquet")
    return str(folder)


@pytest.mark.parametrize(
    ("names", "test_rows"),
    [
        (["data/id_test-00000-of-00001", "data/test-00000-of-00001-5f3a", "data/test_ood-00000-of-00001"], 2),
        (["pets_train", "pets_dev"], 2),
        (["default/train/0000", "default/eval/0000", "default/eval/0001"], 5),
        (["test_0", "test_1"], 3),
        (["cats", "dogs"], 3),
    ],
)
def test_splits_are_named_by_their_files_or_folders(tmp_path, hub_set, names, test_rows):
    assert len(load_dataset(save_files(tmp_path / "set", hub_set(), names), need_train=False).test) == test_rows


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["test-00000-of-00003", "test-00002-of-00003"], "Shard 1 is missing.*2 of 3"),
        (["test-00000-of-00002"], "Shard 1 is missing"),
        (["test/0000", "test/0002"], "Shard 1 is missing"),
        (["test-00000-of-00001", "test-00000-of-00002", "test-00001-of-00002"], "several versions"),
        (["test_2019", "test_2020"], "--test-split 'test_2019'"),
        (["en/test", "fr/test"], "--test-split 'en/test'"),
    ],
)
def test_missing_shards_and_rival_test_splits_are_refused(tmp_path, hub_set, names, cause):
    with pytest.raises(UsageError, match=cause):
        load_dataset(save_files(tmp_path / "set", hub_set(), names), need_train=False)


def test_a_file_replaced_under_the_same_date_is_read_again(tmp_path, hub_set, labels):
    path = tmp_path / "set.parquet"
    for stored in (labels, labels[::-1]):
        hub_set(stored).to_parquet(path)
        os.utime(path, (0, 0))
        assert load_dataset(str(path), need_train=False).test.labels.tolist() == stored.tolist()


def test_a_column_divides_one_file(tmp_path, hub_set, labels):
    hub_set().add_column("split", ["train"] * 8 + ["test"] * 4).to_parquet(tmp_path / "set.parquet")
    data = load_dataset(str(tmp_path / "set.parquet"), need_train=False)
    assert (len(data.train), data.test.labels.tolist()) == (8, labels[8:].tolist())


def test_a_listed_class_that_the_model_spells_otherwise(tmp_path, hub_set, labels):
    def read(model_names, **options):
        data = load_dataset(str(tmp_path / "set.parquet"), class_names=model_names, need_train=False, **options)
        return data.test.labels.tolist()

    hub_set().to_parquet(tmp_path / "set.parquet")  # It lists eel, cat and dog.
    assert read(["eel", "cat", "hound"]) == labels.tolist()
    for unclear in (["cat", "eel", "hound"], ["eel", "canine", "feline"]):
        with pytest.raises(UsageError, match=r"'dog'.*--class-order listed"):
            read(unclear)
    assert read(["eel", "feline", "hound"], class_order="listed") == labels.tolist()
