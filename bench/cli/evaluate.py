"""bench eval: measure the robustness of a run folder or anyone's checkpoint."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bench.cli.flags import add_settings, given_settings
from bench.evaluation.settings import EvalSettings
from bench.norms import NORMS
from bench.settings import spelled
from bench.suites import ATTACKS
from bench.wording import counted

if TYPE_CHECKING:
    from rich.console import Console

    from bench.leaderboards.record import Result

_NAMES = {"clean": "Clean", "best_known": "Best known"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a run folder, a weights file, timm:NAME or robustbench:NAME")
    parser.add_argument("--out", metavar="DIR", help="the folder for results (the run's, or runs/NAME)")
    add_settings(parser, EvalSettings)


def run(args: Namespace) -> int:
    from bench.cli.console import output_console, print_json, reporting
    from bench.evaluation.checkpoints import evaluate_checkpoint

    with reporting() as progress:
        result = evaluate_checkpoint(args.checkpoint, args.out, progress=progress, **given_settings(args, EvalSettings))
    _show(result, output_console(args.json))
    if args.json:
        print_json(result.to_dict())
    return 0


def _name(key: str, result: Result) -> str:
    if key not in ATTACKS:
        return _NAMES.get(key, key.replace("autoattack/", "  after "))
    name = ATTACKS[key].name.removeprefix("the ")
    if key == "autoattack" and not result.autoattack_standard:
        name += " (rand)" if result.autoattack_version == "rand" else " (non-standard)"
    return name[0].upper() + name[1:]


def _show(result: Result, console: Console) -> None:
    from rich import box
    from rich.table import Table

    norm = NORMS[result.threat.norm].symbol
    heading = f"{result.name} on {result.data.name}, {norm} ε = {spelled(result.threat.eps)}"
    console.print(f"\n{heading}", style="bold", soft_wrap=True)
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in ("Accuracy (%)", "Examples", "Seconds"):
        table.add_column(column, justify="right")
    for key, percent in result.accuracy.items():
        seconds = f"{result.seconds[key]:.1f}" if key in result.seconds else ""
        style = "bold" if key == "best_known" else "dim" if key.startswith("autoattack/") else ""
        table.add_row(_name(key, result), f"{percent:.2f}", f"{len(result.outcomes[key]):,}", seconds, style=style)
    console.print(table)
    if (run := result.training) and run.last_pgd20 is not None and run.overfit is not None:
        console.print(
            f"Last checkpoint: PGD-20 {run.last_pgd20:.2f}%. Overfit {run.overfit:.2f}% (best: epoch {run.epoch})."
        )
    for key, notes in result.notes.items():
        console.print(f"{_name(key, result)}: {' '.join(notes)}", soft_wrap=True)
    for key, refused in result.refused.items():
        if refused:
            console.print(f"{key}: {counted(refused, 'point')} refused, outside the ball or [0, 1].", soft_wrap=True)
    if result.data.note:
        console.print(f"Data: {result.data.note}", soft_wrap=True)
    for flag in result.flags:
        console.print(f"Flagged: {flag.message}", style="red", soft_wrap=True)
    if not result.flags and result.threat.eps:
        console.print("No check raised a doubt.")
