"""Parsing the command, and turning failures into one message and an exit status."""

import re
import signal
import sys
import warnings
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from bench import __version__
from bench.cli import compare, demo, evaluate, export, leaderboard, speed, status, sweep, train, versus
from bench.cli.help import help_text
from bench.cli.pipes import outliving_closed_pipes
from bench.cli.typos import refuse_typos
from bench.errors import RunError, UsageError
from bench.wording import guess_or_choices

_COMMANDS = {
    "demo": demo,
    "versus": versus,
    "train": train,
    "eval": evaluate,
    "sweep": sweep,
    "status": status,
    "compare": compare,
    "leaderboard": leaderboard,
    "export": export,
    "speed": speed,
}


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.13, argparse would take the value in `--range -1,1` for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def format_help(self) -> str:
        return help_text(self, every_flag=False)


class _HelpAll(Action):
    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, option: str | None = None) -> None:
        print(help_text(parser, every_flag=True), end="")
        parser.exit()


def _parser() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="bench", description="Train classifiers adversarially, evaluate and rank them.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).partition(": ")[2]
        # An abbreviation would become ambiguous, and so break, when a later release adds a flag.
        command = commands.add_parser(name, help=summary.rstrip("."), description=module.__doc__, allow_abbrev=False)
        command.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every option and exit")
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object; the rest goes to stderr")
    return parser, commands.choices


def read_command(words: list[str]) -> Namespace:
    """Parse the words after `bench`, and refuse every mistake that shows without importing torch."""
    parser, commands = _parser()
    if words and not words[0].startswith("-") and words[0] not in commands:
        raise UsageError(f"There is no command {words[0]!r}. {guess_or_choices(words[0][:4].lower(), commands)}")
    if words[:2] == ["eval", "checkpoint"] and len(words) > 2 and not words[2].startswith("-"):
        words = ["eval", *words[2:]]
    args, unknown = parser.parse_known_args(words)
    if args.command is None:
        parser.print_help()
        return args
    if unknown:
        flags = [flag for flag in commands[args.command]._option_string_actions if flag.startswith("--")]
        guess = guess_or_choices(unknown[0].partition("=")[0].lower(), flags)
        hint = guess if guess.endswith("?") else f"See bench {args.command} --help."
        raise UsageError(f"bench {args.command} does not take {unknown[0]}. {hint}")
    refuse_typos(commands[args.command], args)
    return args


@outliving_closed_pipes()
def main(argv: Sequence[str] | None = None) -> int:
    warnings.filterwarnings("ignore", message=r".*torch\.jit\.", category=FutureWarning)  # It comes from timm.
    # Under torchrun, a one-channel kernel draws this warning, although its two layouts are the same bytes.
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = read_command(list(sys.argv[1:] if argv is None else argv))
        return int(_COMMANDS[args.command].run(args)) if args.command else 2
    except UsageError as error:
        return _fail(f"Error: {error}", 2)
    except RunError as error:
        return _fail(f"Error: {error}", 1)
    except KeyboardInterrupt:
        return _fail("Stopped. Run the same command again to continue.", 130)
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
