import numpy as np
import pytest
import torch

from bench.errors import UsageError
from bench.hardware.cluster import Cluster
from bench.training.feed import Feed, batch_sizes
from bench.training.settings import train_settings


def numbered(path, first, count, classes=10):
    """Vectors that tell which example they are; the label is its last digit."""
    numbers = np.arange(first, first + count)
    np.savez(path, x_train=np.repeat(numbers[:, None], 5, 1).astype("float32") / 4096, y_train=numbers % classes)
    return path


@pytest.fixture
def feed(tmp_path):
    data = numbered(tmp_path / "data.npz", 0, 1000)
    return lambda **given: Feed(train_settings({"data": data, "batch_size": 100} | given), torch.device("cpu"))


def numbers(x):
    return (x[:, 0] * 4096).round().long()


def epoch(feed, number=1):
    x, y = map(torch.cat, zip(*feed.batches(number), strict=True))
    return numbers(x), y


def test_an_epoch_is_every_example_that_is_not_held_out_once(feed):
    first = feed(train_size=500)
    (seen, labels), held_out = epoch(first), numbers(first.validation.inputs(torch.arange(len(first.validation))))
    assert len(held_out) == 50
    assert sorted([*seen.tolist(), *held_out.tolist()]) == list(range(500))
    assert torch.equal(labels, seen % 10)
    for other in (epoch(first, 2)[0], epoch(feed(train_size=500, seed=1))[0]):
        assert other.tolist() != seen.tolist()
        assert set(other.tolist()) == set(seen.tolist())


def test_label_noise_shuffles_that_share_of_the_training_labels_for_good(feed):
    noisy = feed(label_noise=0.4)
    seen, labels = epoch(noisy)
    assert 0.33 < (labels != seen % 10).float().mean() <= 0.4  # a tenth of them get their own class back
    assert torch.equal(labels.bincount(), (seen % 10).bincount())
    later, later_labels = epoch(noisy, 2)
    assert torch.equal(later_labels[later.argsort()], labels[seen.argsort()])
    assert torch.equal(noisy.validation.labels, feed().validation.labels)


@pytest.mark.parametrize(("ratio", "count"), [(None, 70), (0.25, 25), (0, 0), (1, 100)])
def test_extra_data_fills_its_share_of_every_batch_and_of_every_process(feed, tmp_path, ratio, count):
    mixed = feed(extra_data=numbered(tmp_path / "extra.npz", 2000, 300), extra_ratio=ratio)
    for x, y in mixed.batches(1):
        extra = numbers(x) >= 2000
        assert extra.sum() == count
        assert torch.equal(y, numbers(x) % 10)
        assert all(abs(Cluster(rank, 4).shard(extra).sum() - count / 4) <= 1 for rank in range(4))


def test_extra_data_with_other_classes_is_refused(feed, tmp_path):
    with pytest.raises(UsageError, match="label 11, but there are 10 classes"):
        feed(extra_data=numbered(tmp_path / "extra.npz", 0, 30, classes=12))


@pytest.mark.parametrize(
    ("examples", "sizes"), [(8, [4, 4]), (9, [4, 5]), (10, [4, 4, 2]), (3, [3]), (5, [5]), (4, [4])]
)
def test_a_last_batch_of_one_joins_the_one_before(examples, sizes):
    assert batch_sizes(examples, 4, 2) == sizes


@pytest.mark.parametrize("given", [{"batch_size": 1}, {"train_size": 2}, {"val_size": 5000}])
def test_too_few_examples_for_a_batch_are_refused(feed, given):
    with pytest.raises(UsageError, match="at least 2 examples"):
        feed(**given)
