"""bench versus: tune, train and attack two or more recipes until it is settled which is more robust."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

from bench.cli.flags import add_settings, given_settings
from bench.cli.sweep import add_running_arguments, sbatch_options, show_report, typed_again
from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.sweep.ranges import range_in
from bench.sweep.spec import EVALUATION_OVERRIDES, VersusSettings
from bench.training.settings import TrainSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("baseline", help="a side, in words: trades, 'at engm', mine.py:loss or 'at augment=cutmix'")
    parser.add_argument("others", nargs="*", metavar="other", help="the same, for each that is held against it")
    parser.add_argument(
        "--ablate",
        nargs="+",
        action="extend",
        metavar="PART",
        help="hold the one side against itself without each part, such as share, msgd or augment=none",
    )
    add_settings(parser, VersusSettings)
    parser.add_argument(
        "--tune",
        action="append",
        metavar="NAME=VALUES",
        help="search this range or list, as in lr=0.01:1 or ema=0,0.99",
    )
    add_running_arguments(parser, "runs/DATA-BASELINE-vs-OTHER")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of training settings; flags override it")
    parser.add_argument("--preset", metavar="NAME", help="training settings for all sides, such as rapid")
    evaluation: Any = parser.add_argument_group("evaluation (the fast attack alone, on all test images)")
    add_settings(evaluation, EvalSettings, EVALUATION_OVERRIDES)
    add_settings(parser, TrainSettings)


def run(args: Namespace) -> int:
    from bench.cli.console import print_json, reporting
    from bench.leaderboards.planning import record_command
    from bench.sweep.runner import Runner
    from bench.sweep.versus import settle, versus_spec

    names = [*(field.name for field in fields(VersusSettings)), *EVALUATION_OVERRIDES, "config", "preset"]
    given = given_settings(args, TrainSettings) | {name: getattr(args, name) for name in names}
    sides, tune = [args.baseline, *args.others], dict(map(_range, args.tune or []))
    if len(tune) < len(args.tune or []):
        raise UsageError("--tune names a setting twice. Give all its values at once, as in lr=0.03,0.1,0.3.")
    with reporting() as progress:
        spec = versus_spec(sides, tune, given, args.ablate or [])
        report = settle(
            spec, Runner(spec, args.out, args.workers, sbatch_options(args), progress), dry_run=args.dry_run
        )
    typed = given | {"tune": args.tune, "ablate": args.ablate, "out": args.out}
    if not args.dry_run:
        record_command(report.out, typed_again(["bench", "versus", *sides], typed), filter(None, [args.config]))

    def typed_with(seeds: int, trials: int | None) -> str:
        flags = typed | {"workers": args.workers} | ({"trials": trials} if trials else {"max_seeds": seeds})
        return typed_again(["bench", "versus", *sides], flags | {"slurm": sbatch_options(args)})

    show_report(report, args.json, args.dry_run, typed_with)
    if args.json:
        print_json((report.versus or report).to_dict())
    return 1 if report.failed else 0


def _range(word: str) -> tuple[str, list[str]]:
    name, _, listed = word.partition("=")
    values = [value.strip() for value in listed.split(",") if value.strip()]
    if not name.strip() or (len(values) < 2 and not range_in(name, listed)):
        raise UsageError(f"--tune takes a range or a list, as in lr=0.01:1 or method.share=0.1,0.3,1, not {word!r}.")
    return name, values
