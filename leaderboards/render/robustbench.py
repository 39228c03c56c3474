"""Models as RobustBench entries."""

from collections.abc import Sequence
from typing import Any

from bench.norms import NORMS
from bench.wording import counted

from ..boards import Board
from ..entries import Entry
from ..text import digest, radius, slug
from .published import dataset_key
from .summary import json_text

PATTERN = "robustbench/*/L*/*.json"
SIGNATURE = "Measured with robustness-bench"  # tells our entries from a user's own in the same folder


def robustbench_files(boards: Sequence[Board]) -> dict[str, str]:
    """One entry for each model on which standard AutoAttack ran."""
    files = {}
    for board in boards:
        for entry in board.entries:
            if "autoattack" in entry.outcomes and entry.autoattack_standard:
                model = entry.model
                name = f"{slug(entry.name)}-{digest(board.id, model.sha256, model.arch, model.normalization)}"
                path = f"robustbench/{slug(dataset_key(board))}/{NORMS[board.norm].peer_name}/{name}.json"
                files[path] = json_text(_fields(board, entry))
    return files


def _fields(board: Board, entry: Entry) -> dict[str, Any]:
    examples = len(entry.outcomes["autoattack"])
    clean, autoattack, best_known = (
        f"{100 * entry.outcomes[key][:examples].count('1') / examples:.2f}"
        for key in ("clean", "autoattack", "best_known")
    )
    sample = counted(examples, "test example")
    if examples < board.examples:
        sample = f"a subset, the first {sample} of {board.examples:,}"
    footnote = [f"{SIGNATURE} on {sample}.", *board.data_notes, *(flag.message for flag in entry.flags)]
    fields = {
        "link": "",
        "name": entry.name,
        "authors": "",
        "additional_data": bool(entry.training and entry.training.settings.get("extra_data")),
        "number_forward_passes": 1,
        "dataset": dataset_key(board),
        "venue": "Unpublished",
        "architecture": entry.model.arch,
        "eps": radius(board.eps),
        "clean_acc": clean,
        "reported": autoattack,
        "autoattack_acc": autoattack,
        "footnote": " ".join(footnote),
        "unreliable": bool(entry.flags),
    }
    return fields | ({"external": best_known} if float(best_known) < float(autoattack) else {})
