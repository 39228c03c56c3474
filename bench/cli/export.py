"""bench export: write a paper's tables, figures and methods, and an archive for an audit."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bench.cli.leaderboard import add_board_arguments
from bench.wording import counted, listing

_CONTENTS = {
    "methods.tex": "a paragraph of methods",
    "table-main.tex": "the main table",
    "table-differences.tex": "the differences, with their intervals and verdicts",
    "table-ablation.tex": "the ablation",
    "table-tuning.tex": "the tuning, for an appendix",
    "references.bib": "what the paragraph cites",
    "preview.tex": "an article that holds all of these",
    "archive.zip": "what an auditor needs to get the same tables",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="the folder to write (default: <first path>/paper)")
    parser.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="what the main table shows of each data set and threat (natural,robust). Also difference, an attack "
        "such as pgd20 or autoattack, best-known, proved, balanced, plain, worst-class, overfit, passes, time or seeds",
    )
    add_board_arguments(parser)
    parser.add_argument("--weights", action="store_true", help="also put each run's best checkpoint into the archive")


def run(args: Namespace) -> int:
    from bench.leaderboards.paper.exporting import export
    from bench.leaderboards.text import plain

    first = args.paths[0]
    done = export(
        args.paths,
        args.out or (first.parent if first.is_file() else first) / "paper",
        columns=args.columns,
        baseline=args.baseline,
        names=dict(args.name),
        balanced=args.balanced,
        weights=args.weights,
    )
    figures = sum(path.suffix == ".pdf" for path in done.written)
    contents = _CONTENTS | {"figures.tex": f"{counted(figures, 'figure')} with captions; the PDFs are in figures/"}
    lines = [f"Wrote to {done.out}:"]
    lines += [f"  {path.name:<22} {contents[path.name]}" for path in done.written if path.name in contents]
    if done.code:
        lines.append(f"The archive holds your code: {listing(done.code, 20)}.")
    lines += [f"Warning: {warning}" for warning in done.warnings]
    print("\n".join(map(plain, lines)), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(done.to_dict()))
    return 0
