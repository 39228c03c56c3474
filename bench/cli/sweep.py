"""bench sweep: train, evaluate and rank a grid of runs, or resume it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bench.cli.flags import add_settings
from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.settings import command_line, flag
from bench.sweep.spec import EVALUATION_OVERRIDES, FILTERS, TRAINING_OVERRIDES, preset_names
from bench.training.settings import TrainSettings
from bench.wording import duration

if TYPE_CHECKING:
    from rich.console import Console

    from bench.leaderboards.comparisons import Comparison
    from bench.sweep.runner import CellReport, SweepReport

_MOST_LINES = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sweep", help=f"a TOML file or a preset: {', '.join(preset_names())}")
    add_running_arguments(parser, "runs/NAME")
    overrides: Any = parser.add_argument_group("replace the sweep's settings")
    overrides.add_argument(
        "--seeds", nargs="+", action="extend", metavar="SEED", help="the seeds themselves, as in 0,1,2"
    )
    overrides.add_argument("--trials", metavar="N", help="the number of settings that each row tries")
    add_settings(overrides, TrainSettings, TRAINING_OVERRIDES)
    add_settings(overrides, EvalSettings, EVALUATION_OVERRIDES)
    part = parser.add_argument_group("run a part of the grid")
    for name in FILTERS:
        part.add_argument(flag(name), nargs="+", action="extend", metavar="NAME", help=f"only cells with this {name}")


def add_running_arguments(parser: ArgumentParser, out: str) -> None:
    parser.add_argument("--out", metavar="DIR", help=f"the folder for the runs and the leaderboard ({out})")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="list the cells and estimate the time. It trains nothing, but imports the code that the settings name",
    )
    parser.add_argument(
        "--workers",
        metavar="N",
        help="runs at a time on each GPU, or on the CPU (1; on a CPU, a contest runs one for each side)",
    )
    parser.add_argument(
        "--slurm",
        nargs="*",
        action="extend",
        metavar="OPTION[=VALUE]",
        help="run each cell as a Slurm job, with these sbatch options",
    )


def run(args: Namespace) -> int:
    given = {name: getattr(args, name) for name in (*TRAINING_OVERRIDES, *EVALUATION_OVERRIDES, "trials")}
    for name in (*FILTERS, "seeds"):
        if words := getattr(args, name):
            given[name] = [part for word in words for part in word.split(",") if part.strip()]
    return sweep_and_show(
        args.sweep, args.out, args.json, dry_run=args.dry_run, workers=args.workers, slurm=sbatch_options(args), **given
    )


def sweep_and_show(source: str, out: str | None, as_json: bool, *, dry_run: bool = False, **given: Any) -> int:
    from bench.cli.console import print_json, reporting
    from bench.leaderboards.planning import record_command
    from bench.sweep.sweeping import run_sweep

    with reporting() as progress:
        report = run_sweep(source, out, dry_run=dry_run, progress=progress, **given)
    if not dry_run:
        record_command(report.out, typed_again(["bench", "sweep", source], given | {"out": out}), [source])

    def typed_with(seeds: int, trials: int | None) -> str:
        flags = given | {"out": out, "seeds": ",".join(map(str, range(seeds)))} | ({"trials": trials} if trials else {})
        return typed_again(["bench", "sweep", source], flags)

    show_report(report, as_json, dry_run, typed_with)
    if as_json:
        print_json(report.to_dict())
    return 1 if report.failed else 0


def show_report(
    report: SweepReport, as_json: bool, dry_run: bool, typed_with: Callable[[int, int | None], str]
) -> None:
    """`typed_with` gives the same command with other numbers of seeds and trials."""
    from bench.cli.console import output_console
    from bench.cli.leaderboard import show

    console = output_console(as_json)
    if dry_run:
        _show_cells(report, console)
    elif report.versus:
        _show_answers(report, console, typed_with)
    elif report.leaderboard:
        show(report.leaderboard, console)
    if report.failed:
        _show_failures(report, output_console(as_json=True))


def typed_again(words: list[str], flags: dict[str, Any]) -> str:
    if (options := flags.get("slurm")) is not None:
        flags |= {"slurm": [name if value is True else f"{name}={value}" for name, value in options.items()] or True}
    return command_line(
        words, {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
    )


def sbatch_options(args: Namespace) -> dict[str, str | bool] | None:
    return None if args.slurm is None else dict(map(_sbatch_option, args.slurm))


def _sbatch_option(word: str) -> tuple[str, str | bool]:
    name, equals, value = word.partition("=")
    if not name or (equals and not value):
        raise UsageError(f"--slurm takes sbatch's options, such as partition=gpu or exclusive, and not {word!r}.")
    return name, value or True


def _show_cells(report: SweepReport, console: Console) -> None:
    from rich import box
    from rich.table import Column, Table

    figures = (Column(heading, justify="right", no_wrap=True) for heading in ("Passes", "Time"))
    table = Table(
        Column("Cell", overflow="fold"), "State", *figures, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    for name, cells in _lines_of(report.cells).items():
        table.add_row(name, _states(cells) if len(cells) > 1 else cells[0].state, *_costs(cells))
    console.print()
    console.print(table)
    console.print(f"\nCells in {report.out}: {_states(report.cells)}.", soft_wrap=True)
    if report.passes and report.estimated_seconds:
        left = "Left to do, if every seed is needed" if report.may_stop_early else "Left to do"
        console.print(
            f"{left}: {_count(report.passes)} passes (one example, forward or backward), "
            f"in about {duration(report.estimated_seconds)}.\n"
            "This is an estimate, from a few steps timed on this machine.",
            soft_wrap=True,
        )


def _lines_of(cells: list[CellReport]) -> dict[str, list[CellReport]]:
    """Give each cell a line. If they would not fit on a screen, a recipe's trials share one, and so do its runs."""
    if len(cells) <= _MOST_LINES:
        return {cell.name: [cell] for cell in cells}
    lines: dict[str, list[CellReport]] = {}
    for cell in cells:
        lines.setdefault(f"{cell.recipe}: {'trials' if cell.trial else 'runs'}", []).append(cell)
    return lines


def _states(cells: list[CellReport]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(cell.state for cell in cells).items())


def _costs(cells: list[CellReport]) -> tuple[str, str]:
    if any(cell.passes is None for cell in cells):
        return "?", "?"
    if not (passes := sum(cell.passes or 0 for cell in cells)):
        return "", ""
    return _count(passes), duration(sum(cell.estimated_seconds or 0 for cell in cells))


def _show_answers(report: SweepReport, console: Console, typed_with: Callable[[int, int | None], str]) -> None:
    from bench.cli.leaderboard import show_table

    assert report.versus
    for table in report.versus.ablation_tables:
        show_table(table, console)
    lines = ["", *(f"Warning: {warning}" for warning in report.versus.warnings)]
    lines += [comparison.sentence for comparison in report.versus.comparisons]
    lines += _next_steps(report.versus.comparisons, typed_with)
    if report.leaderboard:
        lines.append(f"The page: {report.out / 'leaderboard' / 'index.html'}")
    if conclusions := report.versus.conclusions:
        lines += ["", *conclusions]
    console.print("\n".join(lines), soft_wrap=True)


def _next_steps(comparisons: list[Comparison], typed_with: Callable[[int, int | None], str]) -> list[str]:
    """Give the command that goes on with the open questions, with more trials or more seeds."""
    from bench.leaderboards.comparisons import UNDECIDED
    from bench.leaderboards.study import looks_up_to

    if not (still_open := [pair for pair in comparisons if pair.verdict == UNDECIDED]):
        return []
    seeds = max(pair.seeds for pair in still_open)
    held_by_tuning = [pair for pair in still_open if pair.needs_trials or pair.contrast.headroom_outweighs(seeds)]
    if trials := [side.search.trials for pair in held_by_tuning for side in pair.sides if side.search]:
        return [f"Next: {typed_with(seeds, 2 * max(trials))}"]
    enough = [need.seeds for pair in still_open for need in pair.needs if need.examples == pair.contrast.examples]
    least = max([*enough, seeds + 1])
    command = f"Next: {typed_with(next(look for look in looks_up_to(2 * least) if look >= least), None)}"
    if enough:
        return [command]
    return ["More seeds will narrow what is open, but hardly settle it without more test images.", command]


def _show_failures(report: SweepReport, console: Console) -> None:
    console.print(f"\nFailed: {len(report.failed)} of {len(report.cells)}. The same command retries.", style="red")
    for cell in report.failed:
        console.print(f"  {cell.name}: {cell.error}", soft_wrap=True)


def _count(passes: int) -> str:
    return f"{passes:.1e}".replace("e+0", "e").replace("e+", "e")
