"""Turning settings into cells, and deciding which folder holds each."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.plugins.calling import ATTACK, Bound
from bench.plugins.naming import is_own, plugin_from
from bench.records.run import Run
from bench.records.store import TRIALS
from bench.settings import TRANSFER, parse_settings
from bench.suites import SUITES
from bench.sweep.cells import Cell, stored_config
from bench.sweep.digests import Digests
from bench.sweep.ranges import combinations
from bench.sweep.spec import Axes, Point, Spec, is_parameter
from bench.sweep.spelling import folder_name, run_key, spelling
from bench.threats import make_threat
from bench.training.same_run import resumed_settings, stored_settings
from bench.training.settings import TrainSettings, layered, refuse_unknown_parameters, train_settings

MOST_CELLS = 2000


class CellMaker:
    """A point is some settings, laid over the sweep's [train]. Points that give equal settings give one cell."""

    def __init__(self, spec: Spec, out: Path) -> None:
        self.spec, self.out, self._digests = spec, out, Digests()
        self._evaluation = _with_attack_parameters(spec.evaluation)
        patterns = [f"{home}*/{name}" for home in ("", f"{TRIALS}/") for name in ("config.json", "results")]
        folders = sorted({path.parent for pattern in patterns for path in out.glob(pattern)})
        self._configs = {folder: config for folder in folders if (config := stored_config(folder))}
        self._begun = {folder: stored_settings(config) for folder, config in self._configs.items()}
        self._begun_folders = {
            (folder.parent, run_key(run, folder.parent)): folder for folder, run in self._begun.items()
        }
        self._cells: dict[tuple[bool, str], Cell] = {}

    def settings(self, point: Point) -> TrainSettings:
        """A parameter that its plug-in lacks is dropped, like a setting that its method does not read."""
        return resumed_settings(self.spec.train | point, self._configs.values())

    def reported_runs(self) -> dict[Path, TrainSettings]:
        """Return the runs in the sweep's folder that are no trials, whichever command made them."""
        made = {cell.folder: cell.training for cell in self._cells.values() if Run(cell.folder).config_path.exists()}
        return {folder: run for folder, run in (self._begun | made).items() if folder.parent == self.out}

    def cell(self, point: Point, *, trial: bool = False) -> Cell:
        return self.cells([point], trial=trial)[0]

    def cells(self, points: Iterable[Point], *, trial: bool = False) -> list[Cell]:
        """A run that has begun keeps its folder, whatever it would be called now."""
        home = self.out / TRIALS if trial else self.out
        wanted = [(run_key(settings := self.settings(point)), settings, point) for point in points]
        new: dict[str, tuple[TrainSettings, Point]] = {}
        for key, settings, point in wanted:
            if (trial, key) not in self._cells:
                new.setdefault(key, (settings, point))

        taken = {cell.folder for cell in self._cells.values()}
        as_stored = {key: run_key(settings, home) for key, (settings, _) in new.items()}
        uses = Counter(as_stored.values())  # Two paths may be stored as one name.
        begun = {key: self._begun_folders.get((home, stored)) for key, stored in as_stored.items() if uses[stored] == 1}
        begun = {key: folder for key, folder in begun.items() if folder not in taken}
        taken.update(filter(None, begun.values()))
        for key, (settings, point) in new.items():
            folder = begun.get(key) or _first_free(home, folder_name(settings, point), taken)
            taken.add(folder)
            self._cells[trial, key] = self._new_cell(folder, settings, trial)
        return [self._cells[trial, key] for key, *_ in wanted]

    def stand_in(self, point: Point, guess: Point, mark: str, *, trial: bool = False) -> Cell:
        """Return a cell for estimates and status, in place of one whose tuned settings are not known yet."""
        home = self.out / TRIALS if trial else self.out
        folder = home / folder_name(self.settings(point), point, mark)
        return self._new_cell(folder, self.settings(point | guess), trial)

    def refuse_unread_parameters(self, points: list[Point]) -> None:
        """Refuse a key such as `method.share` unless at least one of these points has a plug-in that takes it."""
        given = [layered(self.spec.train | point) for point in points]
        for key in dict.fromkeys(key for settings in given for key in settings if is_parameter(key)):
            owner, having = key.partition(".")[0], [settings for settings in given if key in settings]
            if not any(key in spelling(train_settings(settings)) for settings in having):
                for settings in having:
                    refuse_unknown_parameters({owner: settings.get(owner), key: settings[key]})
                raise UsageError(_no_plugin(key))

    def _new_cell(self, folder: Path, training: TrainSettings, trial: bool) -> Cell:
        given: Point = {"data_dir": training.data_dir, "device": training.device, "plain": training.plain}
        given |= {"trust_code": training.trust_code} | self._evaluation
        autoattack_seeds = given.pop("autoattack_seeds", [training.seed])
        try:
            settings = parse_settings(EvalSettings, given)
            norm, limits = settings.norm or training.norm, training.threats()[0].limits
            make_threat(norm, settings.eps, settings.step, shift=settings.shift, limits=limits).check()
        except UsageError as error:
            raise UsageError(f"For the evaluation: {error}") from None
        if training.seed not in autoattack_seeds:
            others = tuple(attack for attack in SUITES[settings.suite] if attack != "autoattack")
            settings = replace(settings, suite=next(name for name in SUITES if SUITES[name] == others))
        return Cell(folder, training, settings, trial, self._digests)


def refuse_too_many(cells: int) -> None:
    if cells > MOST_CELLS:
        raise UsageError(f"That makes {cells:,} cells, and a sweep holds at most {MOST_CELLS:,}. Split it up.")


def _first_free(home: Path, name: str, taken: set[Path]) -> Path:
    numbered = (home / f"{name}-{number}" for number in itertools.count(2))
    return next(folder for folder in itertools.chain([home / name], numbered) if folder not in taken)


def _with_attack_parameters(evaluation: Point) -> Point:
    """Turn each combination of an attack's parameters into one more attack on every cell."""
    axes = {key.partition(".")[2]: values for key, values in evaluation.items() if is_parameter(key)}
    if not axes:
        return evaluation
    attacks = evaluation.get("attack", [])
    attacks = attacks if isinstance(attacks, list) else [attacks]
    plugins = {attack: plugin_from(attack) for attack in attacks if is_own(attack) and not attack.startswith(TRANSFER)}
    users = {attack: plugin for attack, plugin in plugins.items() if plugin.location != "torchattacks"}
    is_one_function = len({plugin.target for plugin in plugins.values()}) == 1
    axes_of: dict[str, Axes] = {attack: {} for attack in attacks}
    for name, values in axes.items():
        takers = list(plugins) if is_one_function else [a for a in users if Bound(users[a], ATTACK).takes(name)]
        if not takers:
            raise UsageError(_no_plugin(f"attack.{name}"))
        for attack in takers:
            axes_of[attack][name] = values
    varied = [
        str(plugins[attack].given(parameters)) if parameters else attack
        for attack in attacks
        for parameters in combinations(axes_of[attack])
    ]
    return {key: value for key, value in evaluation.items() if not is_parameter(key)} | {"attack": varied}


def _no_plugin(key: str) -> str:
    return (
        f"{key} is a parameter of a FILE.py:callable given as {key.partition('.')[0]}, and the sweep has none with it. "
        "Built-in ones have plain settings, such as kl-weight."
    )
