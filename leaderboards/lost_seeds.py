"""Seeds that diverged, or on which the user's code failed. They leave no result, and a row's survivors flatter it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.files import walk
from bench.leaderboards.checkpoints import Checkpoint, Recipe, Settings, recipe_from, recipe_settings, settings_of
from bench.records.divergence import DIVERGENCE_FILE, read_divergence
from bench.records.paths import file_name, with_paths, without_folders
from bench.records.run import Run
from bench.records.store import TRIALS
from bench.wording import listing


@dataclass(frozen=True)
class LostSeed:
    name: str  # The name of its run.
    seed: Any
    epoch: int  # The epoch in which its training ended.
    cause: str  # A whole sentence.
    settings: Settings
    code: dict[str, str]

    @property
    def recipe(self) -> Recipe:
        return recipe_from(self.settings, self.code)

    def shares_recipe_with(self, checkpoint: Checkpoint) -> bool:
        run = checkpoint.training
        return run is not None and recipe_from(settings_of(run), checkpoint.stored_code) == self.recipe


def diverged_folders(paths: Iterable[Path]) -> list[Path]:
    """Find the runs that diverged in these folders. A tuning's trials are no seeds of any row."""
    folders = set()
    for root in (path.resolve() for path in paths if path.is_dir()):
        for folder, subfolders, names in walk(root):
            subfolders[:] = [name for name in subfolders if name != TRIALS]
            if DIVERGENCE_FILE in names:
                folders.add(folder)
    return sorted(folders)


def read_lost_seeds(paths: Iterable[Path]) -> list[LostSeed]:
    lost = []
    for folder in diverged_folders(paths):
        if divergence := read_divergence(folder):
            config = Run(folder).config()
            settings = recipe_settings(with_paths(config.settings, file_name), config.data_sha256)
            cause = without_folders(divergence.cause)
            lost.append(
                LostSeed(folder.name, config.settings.get("seed"), divergence.epoch, cause, settings, config.code)
            )
    return lost


def how_they_ended(lost: Sequence[LostSeed]) -> str:
    """Say in whole sentences when training ended on these seeds, and why on the first."""
    when = listing([f"seed {run.seed} in epoch {run.epoch}" for run in lost])
    return f"Training diverged or failed for {when}. {lost[0].cause}"
