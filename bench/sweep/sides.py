"""A side is one recipe in a sweep or a contest: its trials, the setting that they lead to, and its reported runs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.records.tuning import Origin, SearchInfo, Trial
from bench.suites import VERDICT_SUITE
from bench.sweep.cell_maker import CellMaker
from bench.sweep.cells import Cell, record_search, reinstate, stored_search, withdraw
from bench.sweep.job import Job
from bench.sweep.ranges import NOTHING_TO_TUNE, Asked, Plan, every_combination, updates, usual_search
from bench.sweep.spec import Point
from bench.sweep.spelling import differing_settings, folder_name, spelling
from bench.threats.mask_files import NO_MASK
from bench.training.settings import TrainSettings, layered
from bench.tuner.space import DECAY, Range, is_number
from bench.tuner.tuning import Tuning
from bench.wording import listing

USUAL_TRIAL_SEED = 1000
_MOST_HELD_OUT, _FEWEST_HELD_OUT = 5000, 1000
_USUAL_VALIDATION_SIZE = 1000
_THREAT = ("norm", "eps", "step", "shift", "mask")
_READ_BY_A_TRIAL = (*_THREAT, "seed", "batch_size", "data_dir", "device", "plain", "trust_code")


@dataclass(frozen=True)
class HeldOut:
    """How many training examples there are, and how many of them a trial leaves out to be scored on."""

    examples: int
    images: int

    @classmethod
    def of(cls, examples: int, tested: int) -> "HeldOut":
        return cls(examples, max(1, min(_MOST_HELD_OUT, examples // 5, max(_FEWEST_HELD_OUT, tested))))


class Side:
    """A new side tunes nothing, until `plan_search` or `plan_combinations` says what it tunes."""

    def __init__(self, maker: CellMaker, words: Point, seeds: list[int], attacked_as: Point | None = None) -> None:
        """`attacked_as` gives the settings whose threat the side must meet, if they are not its own."""
        self.words, self.seeds, self._maker = words, seeds, maker
        self.settings = maker.settings(words)
        self.attacked_as = None if attacked_as is None else maker.settings(attacked_as)
        self._trial_seeds: list[int] = []
        self._held_out: HeldOut | None = None
        self.follows_stored_search = False  # Whether every trial on record is one that this command would allow.
        self._adopt(NOTHING_TO_TUNE, images=1)

    def plan_search(self, asked: Asked, held_out: HeldOut) -> None:
        """Let the tuner propose the trials, and score each on training images that it never saw."""
        given = layered(self._maker.spec.train | self.words)
        self._held_out = held_out
        self._use_own_seed(self._maker.spec.search.seed)
        self._adopt(usual_search(self._settings_at, asked, given, held_out.examples), held_out.images)

    def plan_combinations(self, asked: Asked) -> None:
        """Try every listed combination, and score each by the validation accuracy of its best epoch."""
        plan = every_combination(self._settings_at, asked)
        if len(plan.opening) == 1:
            self.words |= plan.typed(plan.opening[0][0])
            self.settings = self._maker.settings(self.words)
            return
        if (seed := self._maker.spec.search.seed) is None:
            self._trial_seeds = self.seeds
        else:
            self._use_own_seed(seed)
        self._adopt(plan, (self.settings.val_size or _USUAL_VALIDATION_SIZE) * len(self._trial_seeds))
        if len({self.trial_jobs(point)[0] for point, _ in plan.opening}) < len(plan.opening):
            raise UsageError(f"[search.recipe] leaves no difference between some values of {listing(self.tuned)}.")

    def _adopt(self, plan: Plan, images: int) -> None:
        self.plan = plan
        self.tuning = Tuning(plan.space, plan.opening, images, spelling(self.settings))

    def _use_own_seed(self, seed: int | None) -> None:
        self._trial_seeds = [USUAL_TRIAL_SEED if seed is None else seed]
        if self._trial_seeds[0] in self.seeds:
            raise UsageError(f"Seed {self._trial_seeds[0]} is both tuned on and reported. Give [search] another seed.")

    def _settings_at(self, point: Point) -> TrainSettings:
        return self._maker.settings(self.words | point)

    @property
    def label(self) -> str:
        """The name of its runs' folders, without the tuned settings and the seed."""
        return folder_name(self.settings, self.words).rpartition("-seed")[0]

    @property
    def tuned(self) -> list[str]:
        """The names of the settings that it tunes."""
        return list(self.plan.space.values)

    @property
    def lists_its_trials(self) -> bool:
        return bool(self.tuned) and self._held_out is None

    # Trials

    def trial_jobs(self, point: Point) -> list[Job]:
        """Return the work that scores one setting."""
        if self._trial_seeds is self.seeds:
            return [Job(self._run_at(point, seed), evaluates=False) for seed in self.seeds]
        cell = self._maker.cell(self._trial_point(point), trial=True)
        return [self._as_trial(cell)]

    def trial_stand_in(self, number: int) -> Job:
        """Return a job that costs what a trial will whose settings are not known yet."""
        words = self.words | {"seed": self._trial_seeds[0]}
        guess = self._trial_point(self.plan.opening[0][0])
        return self._as_trial(self._maker.stand_in(words, guess, f"-trial{number}", trial=True))

    def finished_trial(self, point: Point, origin: Origin) -> Trial:
        """Read a trial's accuracy in percent. It has none if it diverged, or gives one answer to every image."""
        cells = [job.cell for job in self.trial_jobs(point)]
        if self._held_out:
            return Trial(point, cells[0].held_out_accuracy(), origin)
        by_seed = [cell.work().validation for cell in cells]
        if not all(by_seed):
            return Trial(point, None, origin)
        robust, clean = (round(fmean(column), 9) for column in zip(*filter(None, by_seed), strict=True))
        return Trial(point, robust, origin, clean)

    def _trial_point(self, point: Point) -> Point:
        reported = self.words | self.plan.typed(point)
        trial = reported | self._maker.spec.search.recipe | {"seed": self._trial_seeds[0]}
        if not self._held_out:
            return trial
        examples, full, cheaper = self._held_out.examples, self._maker.settings(reported), self._maker.settings(trial)
        decay = self.plan.space.values.get(DECAY)
        # A shorter trial needs a stronger decay to shrink the weights as much as the reported runs will.
        if isinstance(decay, Range) and decay.times_rate:
            factor = updates(full, examples) / updates(cheaper, examples)
            if factor != 1:
                trial[DECAY] = float(f"{full.weight_decay * factor:.3g}")
        return trial | {"train_size": min(cheaper.train_size or examples, examples - self._held_out.images)}

    def _as_trial(self, cell: Cell) -> Job:
        if not self._held_out:
            return Job(cell, evaluates=False)
        asked = self._under_threat_of(self.attacked_as or self.settings, cell).evaluation
        suite = "pgd" if asked.suite == "pgd" else VERDICT_SUITE  # The fast attack finds what AutoAttack does.
        kept = {name: getattr(asked, name) for name in _READ_BY_A_TRIAL}
        return Job(replace(cell, evaluation=EvalSettings(**kept, suite=suite, n=self._held_out.images)), evaluates=True)

    # Reported runs

    @property
    def chosen(self) -> Trial | None:
        """The trial whose setting the fit prefers, unless none was sound."""
        best = self.tuning.fit.best if self.tuning.trials else None
        return best if best and best.score is not None else None

    def run(self, seed: int) -> Cell:
        """Return the reported run of this seed, at the chosen setting."""
        return self._run_at(self.chosen.settings if self.chosen else {}, seed)

    def run_stand_in(self, seed: int) -> Cell:
        """Return a cell that costs what this seed's run will, while the setting is not chosen yet."""
        first = self.plan.opening[0][0] if self.tuned else {}
        if not self.tuned or self._trial_seeds is self.seeds:
            return self._run_at(first, seed)
        cell = self._maker.stand_in(self.words | {"seed": seed}, self.plan.typed(first), "-tuned")
        return self._under_threat_of(self.attacked_as, cell)

    def untuned_stand_in(self) -> Cell:
        """Return a cell with this side's data. It reserves no folder, whose name would lack the tuned settings."""
        return self._maker.stand_in(self.words | {"seed": self.seeds[0]}, {}, "")

    def stored_seeds(self) -> list[int]:
        """Return the seeds at the chosen setting that the folder holds, which an earlier command may have added."""
        chosen = self.run(self.seeds[0]).training
        return sorted({run.seed for run in self._maker.reported_runs().values() if not differing_settings(run, chosen)})

    def _run_at(self, point: Point, seed: int) -> Cell:
        cell = self._maker.cell(self.words | self.plan.typed(point) | {"seed": seed})
        return self._under_threat_of(self.attacked_as, cell)

    @staticmethod
    def _under_threat_of(shared: TrainSettings | None, cell: Cell) -> Cell:
        """A cell that trains under another threat is still attacked under the shared one."""
        trained, asked = cell.training, cell.evaluation
        if not shared:
            return cell
        if (trained.norm, trained.eps) != (shared.norm, shared.eps) and asked.eps is None and not asked.norm:
            asked = replace(asked, norm=shared.norm, eps=shared.eps)
        if trained.shift != shared.shift and asked.shift is None:
            asked = replace(asked, shift=shared.shift)
        if trained.mask != shared.mask and not asked.mask:
            asked = replace(asked, mask=shared.mask or NO_MASK)
        return replace(cell, evaluation=asked)

    # The record

    def resume_tuning(self) -> None:
        """Take over the trials that this side's runs have on record, so that they need not be here or run again."""
        searches = [
            search
            for folder, run in self._maker.reported_runs().items()
            if self.tuned and (search := stored_search(folder)) and self._is_own_search(search, run)
        ]
        history = max((search.history for search in searches), key=len, default=[])
        self.tuning.trials = [trial for trial in history if self._would_try(trial)]
        self.follows_stored_search = self.tuning.trials == history

    def _is_own_search(self, search: SearchInfo, run: TrainSettings) -> bool:
        terms = (set(search.chosen), search.seeds, search.recipe, search.attack, search.images)
        if terms != (set(self.tuned), self._trial_seeds, self._trial_recipe, *self._scored_by):
            return False
        if not differing_settings(run, self.settings) <= search.chosen.keys():
            return False
        cell = self._run_at(search.chosen, run.seed)
        return not differing_settings(run, cell.training) and cell.work().training_is_over

    def _would_try(self, trial: Trial) -> bool:
        if self.lists_its_trials:
            return trial.score is not None and (trial.settings, "listed") in self.plan.opening
        if trial.origin == "default":
            return trial.settings == self.plan.opening[0][0]
        return trial.origin == "rival" or all(self.plan.space.admits(*item) for item in trial.settings.items())

    @cached_property
    def _trial_recipe(self) -> dict[str, Any]:
        """The settings in which the trials differ from the reported runs."""
        first = self.plan.opening[0][0]
        full, trial = (
            spelling(self._settings_at(self.plan.typed(first))),
            spelling(self.trial_jobs(first)[0].cell.training),
        )
        names = dict.fromkeys([*self._maker.spec.search.recipe, "train_size"])
        return {name: trial.get(name) for name in names if trial.get(name) != full.get(name)}

    @property
    def _scored_by(self) -> tuple[str | None, int | None]:
        """The attack that scores the trials, and on how many images. Validation during training has no entry."""
        if not self._held_out:
            return None, None
        is_pgd = self.trial_jobs(self.plan.opening[0][0])[0].cell.evaluation.suite == "pgd"
        return "pgd20" if is_pgd else "best_known", self._held_out.images

    def search_info(self) -> SearchInfo | None:
        if not (chosen := self.chosen):
            return None
        assert chosen.score is not None
        trials, (attack, images) = self.tuning.trials, self._scored_by
        tried = {name: _distinct([trial.settings[name] for trial in trials]) for name in self.tuned}
        return SearchInfo(
            chosen.settings,
            tried,
            len(trials),
            self._trial_seeds,
            self._trial_recipe,
            chosen.score,
            attack=attack,
            images=images,
            history=list(trials),
            ranges=self._ranges(tried),
            fixed=self.plan.fixed,
            headroom=self.tuning.fit.headroom,
        )

    def _ranges(self, tried: dict[str, list[Any]]) -> dict[str, tuple[float, float]]:
        """A range that grows is given as far as it has grown. That of the decay is the one at the chosen rate."""
        ranges, rate = {}, self.tuning.best["lr"]
        for name, bounds in self.tuning.fit.space.values.items():
            if isinstance(bounds, Range):
                ends = [bounds.rounded(end / rate if bounds.times_rate else end) for end in (bounds.low, bounds.high)]
                ends += [value for value in tried[name] if bounds.grows and value]
                ranges[name] = (min(ends), max(ends))
        return ranges

    def record_choice(self, seeds_to_come: Iterable[int] = ()) -> None:
        """Write the search into the runs at the chosen setting, and put withdrawn ones back on the leaderboard."""
        search = self.search_info()
        for seed in {*self.stored_seeds(), *seeds_to_come}:
            reinstate(self.run(seed).folder)
            record_search(self.run(seed).folder, search)

    def withdraw_earlier_choices(self, claimed: set[Path]) -> list[Path]:
        """Take off the leaderboard the runs that differ from the chosen setting only in what is tuned, and return them.

        The `claimed` folders are some side's reported runs, and stay.
        """
        chosen, withdrawn = self.run(self.seeds[0]).training, []
        for folder, run in sorted(self._maker.reported_runs().items()):
            earlier = stored_search(folder)
            searched = {*self.tuned, *(earlier.chosen if earlier else ())}
            differing = differing_settings(run, chosen)
            was_listed = self.lists_its_trials and any(
                not differing_settings(run, self._settings_at(self.plan.typed(point))) for point, _ in self.plan.opening
            )
            if differing and (differing <= searched or was_listed) and folder not in claimed and withdraw(folder):
                withdrawn.append(folder)
        return withdrawn


def _distinct(values: list[Any]) -> list[Any]:
    """Return each value once: numbers in rising order, and anything else as it came."""
    distinct = list({repr(value): value for value in values}.values())
    return sorted(set(distinct)) if all(map(is_number, distinct)) else distinct
