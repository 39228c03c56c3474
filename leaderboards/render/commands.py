"""The commands that repeat a model's training and evaluations, as they would be typed in an empty folder."""

from dataclasses import dataclass, replace
from pathlib import PurePath

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import Checkpoint
from bench.leaderboards.render.known_data import known_data
from bench.leaderboards.text import once_each, slug
from bench.plugins.naming import plugin_in
from bench.records.run import Invocation


@dataclass(frozen=True)
class Commands:
    train: str | None
    evaluations: list[str]
    files: list[str]  # The user's files that the commands read.
    notes: list[str]

    @property
    def lines(self) -> list[str]:
        return [self.train, *self.evaluations] if self.train else self.evaluations


def commands_of(board: Board, checkpoint: Checkpoint) -> Commands:
    results = sorted(checkpoint.results, key=lambda result: result.command)
    training = checkpoint.training.invocation if checkpoint.training else None
    train, evaluations, files, notes = None, [], [], []
    run_folder = f"runs/{slug(checkpoint.name)}-{checkpoint.model.sha256[:6]}"

    if training:
        public = _with_public_data(training, board)
        if public != training:
            notes.append(
                f"The run read {training.flags['data']}, a local copy of {public.flags['data']}. "
                "If its training images were in another order, these commands give other weights."
            )
        train = replace(public, flags=public.flags | {"out": run_folder}).line("bench", "train")
        files += public.files

    for result in results:
        if not result.invocation:
            evaluations.append(f"# In Python: {result.command}")
            continue
        source = run_folder if training else result.model.source
        is_download = ":" in source and not plugin_in(source)
        if not training and not is_download:
            files.append(source)
        public = _with_public_data(result.invocation, board)
        evaluations.append(public.line("bench", "eval", source))
        files += public.files
    return Commands(train, once_each(evaluations), once_each(files), notes)


def _with_public_data(typed: Invocation, board: Board) -> Invocation:
    """Name the public data set in place of a local copy of it, which no reader has.

    A file counts as a copy if it bears that data set's name and the board's examples are known to come from it.
    """
    known, file = known_data(board), typed.flags.get("data")
    if not known or not isinstance(file, str) or slug(PurePath(file).stem).replace("-", "").lower() != known.name:
        return typed
    if file == known.name:
        return typed
    return Invocation(typed.flags | {"data": known.name}, [name for name in typed.files if name != file])
