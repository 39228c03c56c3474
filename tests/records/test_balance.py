import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from bench.records.balance import balanced_score, example_weights, one_class_dominates
from bench.records.intervals import score


def spelled(values, between=" "):
    return between.join(str(int(value)) for value in values)


def test_the_mean_over_classes_is_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.choice(3, 200, p=[0.8, 0.15, 0.05])
    seeds = [np.where(random.random(200) < 0.7, labels, 0) for _ in range(3)]
    expected = [100 * balanced_accuracy_score(labels, predicted) for predicted in seeds]
    found = balanced_score([spelled(predicted == labels, "") for predicted in seeds], spelled(labels))
    assert (found.mean, found.sd) == pytest.approx((np.mean(expected), np.std(expected, ddof=1)))
    assert 100 * np.mean((seeds[0] == labels) * example_weights(spelled(labels))) == pytest.approx(expected[0])


def test_classes_of_one_size_give_the_plain_score():
    outcomes = ["11101100", "10101110"]
    assert vars(balanced_score(outcomes, "0 1 0 1 0 1 0 1 0 0")) == pytest.approx(vars(score(outcomes)))


@pytest.mark.parametrize(("sizes", "accuracies"), [((90, 10), (0.97, 0.5)), ((72, 42), (0.9, 0.8))])
def test_the_interval_covers_the_truth(sizes, accuracies):
    labels, chances = spelled(np.repeat([0, 1], sizes)), np.repeat(accuracies, sizes)
    samples = np.random.default_rng(0).random((600, len(chances))) < chances
    scores = [balanced_score([spelled(sample, "")], labels) for sample in samples]
    assert 0.92 < np.mean([found.low <= 100 * np.mean(accuracies) <= found.high for found in scores]) < 0.98


def test_only_a_large_class_among_enough_examples_dominates():
    cases = {(72, 42): True, (91, 5, 4): True, (55, 45): False, (40, 33, 27): False, (7, 3): False, (50,): False}
    assert {sizes: one_class_dominates(spelled(np.repeat(range(len(sizes)), sizes))) for sizes in cases} == cases
