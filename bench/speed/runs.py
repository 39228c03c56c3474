"""Races of whole runs: an epoch of ENGM, the first round of a verdict, and the time to equal robustness."""

from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

import bench
from bench.data.loading import load_dataset
from bench.speed.specimens import save_painted_digits
from bench.speed.timing import Race, Timing, seconds
from bench.suites import VERDICT_SUITE
from bench.sweep.sides import HeldOut
from bench.tuner.tuning import usual_budget

_ONE_RAPID_EPOCH: dict[str, Any] = {"preset": "rapid", "epochs": 1}
_USUAL_RECIPE = {"arch": "small-cnn", "epochs": 3, "schedule": "one-cycle", "lr": 0.2, "augment": "none"}
_RAPID_EPOCHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# Validation keeps the share of the epoch that it has on all of CIFAR-10.
_PART_OF_AN_EPOCH = {"train_size": 8000, "val_size": 160, "val_share": 0.1}
_EPOCH_ROUNDS = 3
# These counts are those of `bench versus at trades`, in which TRADES tunes its rate, its decay and λ.
_SIDES, _TUNED_SETTINGS, _SEEDS = ("at", "trades"), 3, 3
_PEER_TRIALS, _PEER_ARCH = 5, "rapid-cnn-12"


class _Cost(NamedTuple):
    """The seconds that one seed takes."""

    training: float
    scoring: float


class RunBench:
    """Trains on `data`, or else on made-up digits, in folders under `scratch`."""

    def __init__(self, device: torch.device, data: str | None, scratch: Path) -> None:
        self.device, self._given_data, self._scratch = device, data, scratch
        self._folders = (scratch / str(number) for number in count())
        self.figures: dict[str, float] = {}

    @cached_property
    def _data(self) -> str:
        # What happens once in a process, such as imports, would otherwise count against the first run.
        bench.train(next(self._folders), train_size=40, device=str(self.device), **_ONE_RAPID_EPOCH)
        return self._given_data or save_painted_digits(self._scratch / "painted.npz")

    def _training(self, run: Path, **given: Any) -> partial[Any]:
        return partial(bench.train, run, data=self._data, device=str(self.device), **given)

    def _scoring(self, run: Path, suite: str) -> partial[Any]:
        return partial(bench.evaluate_checkpoint, run, suite=suite, device=str(self.device))

    def engm_epoch(self) -> list[Race]:
        """Time an epoch with ENGM and one with MSGD, from the first update to the end of validation."""
        timings = {"engm": Timing(0), "msgd": Timing(0)}
        for number in range(_EPOCH_ROUNDS):
            for outer in sorted(timings, reverse=number % 2 == 1):
                trained = self._training(next(self._folders), outer=outer, **_ONE_RAPID_EPOCH, **_PART_OF_AN_EPOCH)()
                timings[outer].rounds.append(trained.history[0]["seconds"])
        about = "our MSGD; --preset rapid --epochs 1"
        return [Race("engm_epoch", about, timings["engm"], timings["msgd"], is_cost=True)]

    def versus(self) -> list[Race]:
        """Estimate the first round of `bench versus at trades`, which would take many minutes, from a seed a side."""
        ours, peer = [], []
        for method in _SIDES:
            ours.append(self._seed(VERDICT_SUITE, method=method))
            peer.append(self._seed("fast", method=method, arch=_PEER_ARCH))
        self.figures["rapid_epoch_gain"] = sum(cost.training for cost in peer) / sum(cost.training for cost in ours)
        trials = usual_budget(_TUNED_SETTINGS)
        about = (
            f"{_PEER_TRIALS} trials a side on {_PEER_ARCH} under --suite fast, where we make {trials}; "
            f"each with {_SEEDS} seeds, and estimated from the times of one"
        )
        return [Race("versus", about, self._round(ours, trials), self._round(peer, _PEER_TRIALS), is_cost=True)]

    def _seed(self, suite: str, **given: Any) -> _Cost:
        run = next(self._folders)
        training = seconds(self._training(run, **_ONE_RAPID_EPOCH, **given), self.device)
        return _Cost(training, seconds(self._scoring(run, suite), self.device))

    def _round(self, sides: list[_Cost], trials: int) -> Timing:
        """A trial holds out some training images and is scored on those, so each part of a seed's time is scaled."""
        dataset = load_dataset(self._data)
        assert dataset.train is not None and dataset.test is not None
        held_out = HeldOut.of(len(dataset.train), len(dataset.test)).images
        trainings = _SEEDS + trials * (1 - held_out / len(dataset.train))
        scorings = _SEEDS + trials * held_out / len(dataset.test)
        return Timing(0, [sum(trainings * cost.training + scorings * cost.scoring for cost in sides)])

    def equal_robustness(self) -> list[Race]:
        """Race the usual short recipe against the shortest `--preset rapid` that is as robust under the fast attack.

        There is no comparison if none is, within the usual recipe's time.
        """

        def trained(**given: Any) -> tuple[Timing, float]:
            run = next(self._folders)
            taken = seconds(self._training(run, **given), self.device)
            return Timing(0, [taken]), self._scoring(run, VERDICT_SUITE)().accuracy["fast"]

        usual, to_reach = trained(**_USUAL_RECIPE)
        for epochs in _RAPID_EPOCHS:
            rapid, reached = trained(preset="rapid", epochs=epochs)
            if reached >= to_reach or rapid.median > usual.median:
                break
        self.figures |= {"usual_accuracy": to_reach, "rapid_accuracy": reached, "rapid_epochs": epochs}
        about = f"three epochs of PGD-10 on small-cnn, to equal robustness on {Path(self._data).stem}"
        return [Race("rapid", about, usual, rapid)] if reached >= to_reach else []
