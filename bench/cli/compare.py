"""bench compare: say whether runs, recipes or checkpoints are more robust than a baseline."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bench.cli.leaderboard import add_balanced_flag
from bench.wording import counted

if TYPE_CHECKING:
    from bench.leaderboards.comparing import ComparisonReport, ThreatComparisons


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("baseline", help="a run folder, a result file, or a folder or quoted pattern of seeds")
    parser.add_argument("others", nargs="+", metavar="other", help="the same, for each that is held against it")
    parser.add_argument(
        "--attack",
        metavar="KEY",
        help="compare by one figure, such as autoattack, clean or proved (all attacks that every side met)",
    )
    add_balanced_flag(parser)
    parser.add_argument("--weights", action="store_true", help="compare these very weights, not their recipes")


def run(args: Namespace) -> int:
    from bench.leaderboards.comparing import compare
    from bench.leaderboards.text import plain

    report = compare(args.baseline, *args.others, attack=args.attack, weights=args.weights, balanced=args.balanced)
    lines = [line for threat in report.threats for line in _lines_under_one_threat(threat)]
    lines.append(" ".join(_how_to_read(report)))
    lines += [f"Warning: {warning}" for warning in report.warnings]
    print("\n".join(map(plain, lines)), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report.to_dict()))
    return 0


def _lines_under_one_threat(found: ThreatComparisons) -> Iterator[str]:
    first, threat = found.comparisons[0], found.threat.as_threat()
    examples = counted(first.contrast.examples, "shared example")
    yield f"{found.data}, {threat.symbol}, {threat.size_label}: {examples}, by {found.criterion.name}."
    for row in [first.control, *(comparison.row for comparison in found.comparisons)]:
        clean, robust = row.scores["clean"].mean, row.scores[first.attack].mean
        seeds = f", {counted(len(row.checkpoints), 'seed')}" if row.runs or len(row.checkpoints) > 1 else ""
        yield f"  {robust:6.2f}%  {row.name} (clean {clean:.2f}%{seeds})"
    for comparison in found.comparisons:
        yield comparison.sentence
    yield ""


def _how_to_read(report: ComparisonReport) -> Iterator[str]:
    from bench.leaderboards.comparisons import TOO_FEW_SEEDS

    yield "Each interval is at 95%, and stays so if you add seeds."
    if any(comparison.exploratory for comparison in report.comparisons):
        yield "Among many exploratory verdicts, some will be false."
    if any(comparison.obstacle in TOO_FEW_SEEDS.values() for comparison in report.comparisons):
        yield "One seed leaves out seed noise; --weights gives a verdict on these very weights."
