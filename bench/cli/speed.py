"""bench speed: measure this machine's speed against the usual code."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bench.speed import KEYS

if TYPE_CHECKING:
    from rich.console import Console

    from bench.speed.report import SpeedReport


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", metavar="KEY", default=KEYS, help=f"some of {', '.join(KEYS)}")
    parser.add_argument("--data", metavar="DATA", help="what whole runs train on, such as cifar10 (made-up digits)")
    parser.add_argument("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or mps (the best there is)")


def run(args: Namespace) -> int:
    from bench.cli.console import output_console, print_json, reporting
    from bench.speed.report import measure_speed

    with reporting() as progress:
        report = measure_speed(args.only, data=args.data, device=args.device, progress=progress)
    _show(report, output_console(args.json))
    if args.json:
        print_json(report.to_dict())
    return 0


def _show(report: SpeedReport, console: Console) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column("", no_wrap=True)
    for heading in ("Median\nratio", "Range\n(rounds)", "Ours (s)\n+ warm-up", "Peer (s)\n+ warm-up"):
        table.add_column(heading, justify="right", no_wrap=True)
    for comparison in report.comparisons:
        ours, peer = (comparison.over, comparison.under)[:: 1 if comparison.is_cost else -1]
        ratios = comparison.ratios
        times = [f"{timing.median:.3g} + {timing.warm_up:.1f}" for timing in (ours, peer)]
        spread = f"{min(ratios):.2f}–{max(ratios):.2f} ({len(ratios)})"
        table.add_row(comparison.key, f"{comparison.ratio:.2f}×", spread, *times)
    console.print(f"\n{report.device}", style="bold")
    console.print(table, "")
    for comparison in report.comparisons:
        line = f"{comparison.key}: {'cost over' if comparison.is_cost else 'speed-up over'} {comparison.description}."
        if counts := report.survivors.get(comparison.key):
            line += f" Survivors: ours {counts['ours']}, peer {counts['peer']}; {counts['different']} verdicts differ."
        console.print(line, soft_wrap=True)
    figures = report.figures
    if "rapid_epochs" in figures:
        console.print(
            f"Under the fast attack, --preset rapid --epochs {figures['rapid_epochs']} has "
            f"{figures['rapid_accuracy']:.1f}% and the usual recipe {figures['usual_accuracy']:.1f}%.",
            soft_wrap=True,
        )
    if "rapid_epoch_gain" in figures:
        console.print(f"One rapid epoch ends {figures['rapid_epoch_gain']:.2f}× sooner than on rapid-cnn-12.")
    if "engm_memory" in figures:
        console.print(f"ENGM's peak memory is {figures['engm_memory']:.2f}× MSGD's.")
    if "matmul_share" in figures:
        share, rate = figures["matmul_share"], figures["matmul_gflops"]
        console.print(f"The training step runs at {share:.0%} of the matrix-multiply rate of {rate:,.0f} GFLOP/s.")
