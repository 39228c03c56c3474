"""Entries in the format of RobustBench's model list, for users who want to submit a model there."""

from collections.abc import Sequence
from typing import Any

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import AUTOATTACK, BEST_KNOWN, CLEAN, Checkpoint
from bench.leaderboards.render.summary import json_text
from bench.leaderboards.text import digest, radius, slug
from bench.records.intervals import score
from bench.wording import counted

ENTRY_SIGNATURE = "Measured with robustness-bench"


def robustbench_files(boards: Sequence[Board]) -> dict[str, str]:
    """Return an entry, by its path, for each model that met standard AutoAttack under a threat that RobustBench has."""
    files = {}
    for board in boards:
        threat = board.peer_name
        for seed in board.checkpoints:
            if board.eps and threat and AUTOATTACK in seed.outcomes and seed.autoattack_standard:
                path = f"robustbench/{slug(board.data_key)}/{threat}/{_file_stem(board, seed)}.json"
                files[path] = json_text(_entry(board, seed))
    return files


def _file_stem(board: Board, seed: Checkpoint) -> str:
    model = seed.model
    optional = filter(None, [seed.code.get("network"), model.layout])
    return f"{slug(seed.name)}-{digest(board.id, model.sha256, model.arch, model.normalization, *optional)}"


def _entry(board: Board, seed: Checkpoint) -> dict[str, Any]:
    examples = len(seed.outcomes[AUTOATTACK])
    accuracy = {key: f"{score([seed.outcomes[key][:examples]]).mean:.2f}" for key in (CLEAN, AUTOATTACK, BEST_KNOWN)}
    sample = counted(examples, "test example")
    if examples < board.examples:
        sample = f"a subset, the first {sample} of {board.examples:,}"
    footnote = [f"{ENTRY_SIGNATURE} on {sample}.", *board.data_notes, *(flag.message for flag in seed.flags)]
    footnote += [f"{text.capitalize()}." for text in seed.protocols[AUTOATTACK].autoattack_departures.values()]
    entry = {
        "link": "",
        "name": seed.name,
        "authors": "",
        "additional_data": bool(seed.training and seed.training.settings.get("extra_data")),
        "number_forward_passes": 1,
        "dataset": board.data_key,
        "venue": "Unpublished",
        "architecture": seed.model.arch,
        "eps": radius(board.eps),
        "clean_acc": accuracy[CLEAN],
        "reported": accuracy[AUTOATTACK],
        "autoattack_acc": accuracy[AUTOATTACK],
        "footnote": " ".join(footnote),
        "unreliable": any(flag.doubts(AUTOATTACK) for flag in seed.flags),
    }
    if accuracy[BEST_KNOWN] != accuracy[AUTOATTACK]:
        entry["external"] = accuracy[BEST_KNOWN]
    return entry
