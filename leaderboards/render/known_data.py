"""The public data sets that a board can recognise by their examples, whatever file held them."""

from dataclasses import dataclass

from bench.leaderboards.boards import Board


@dataclass(frozen=True)
class KnownData:
    name: str  # What `--data` calls it.
    class_names: list[str]  # An array file holds only their numbers.
    test_sha256: str  # The hash of the whole test set.
    train_sha256: str  # The hash of the whole training set, in the order in which our runs read it.


_KNOWN = [
    KnownData(
        "cifar10",
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
        test_sha256="5636e76fe907413f2ec2c8fab05b59619848808c777c369596661c4ee6c96cba",
        train_sha256="59c87f654737ece29800cd6415e894f6f887fdc5591dfa7de29ce0618fdba5f7",
    )
]


def known_data(board: Board) -> KnownData | None:
    """Return the data set that the board was tested on, or that its rows were trained on."""
    hashes = {board.data_sha256, *(run.data_sha256 for row in board.rows for run in row.runs)}
    return next((known for known in _KNOWN if hashes & {known.test_sha256, known.train_sha256}), None)
