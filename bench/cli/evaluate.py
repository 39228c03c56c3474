"""bench eval: measure the robustness of runs or anyone's checkpoints."""

from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from bench.cli.flags import add_settings, given_settings
from bench.errors import UsageError
from bench.evaluation.asked_threats import asked_threats, is_value_of
from bench.evaluation.settings import EvalSettings
from bench.plugins.naming import plugin_in
from bench.threats import THREATS

_SEVERAL = {
    "norm": f"{', '.join(THREATS)}, or several as l2,linf (the run's, else l2)",
    "eps": "the threat's size: a radius, a count of pixels, a patch's side or degrees (the run's, else by the data). "
    "Several: 2/255,4/255, or linf:8/255,l2:0.5",
}


class _Several(Action):
    """Keeps a list for each use of the flag. A later word that is no value of it names a model."""

    def __call__(self, parser: ArgumentParser, args: Namespace, words: Any, option: str | None = None) -> None:
        models = [word for word in words[1:] if Path(word).exists() or not is_value_of(self.dest, word)]
        values = [words[0], *(word for word in words[1:] if word not in models)]
        setattr(args, self.dest, [*(getattr(args, self.dest) or []), values])
        args.checkpoint = [*(args.checkpoint or []), *models]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="*",
        action="extend",
        help="a run folder, a folder of runs, a weights file, FILE.py:callable, timm:NAME, hf:NAME or robustbench:NAME",
    )
    parser.add_argument("--out", metavar="DIR", help="the folder for results (the run's, or runs/NAME)")
    parser.conflict_handler = "resolve"
    threats = parser.add_argument_group("threats, one or several")
    add_settings(parser, EvalSettings)
    for name, meaning in _SEVERAL.items():
        threats.add_argument(
            f"--{name}", nargs="+", action=_Several, metavar="NORM" if name == "norm" else "RADIUS", help=meaning
        )


def run(args: Namespace) -> int:
    if not args.checkpoint and plugin_in(args.arch):  # The function returns a trained model.
        args.checkpoint, args.arch = [args.arch], None
    if not args.checkpoint:
        raise UsageError("A checkpoint, a run folder or a folder of runs is required. See bench eval --help.")
    from bench.cli.console import leads, output_console, print_json, reporting
    from bench.cli.evaluation_report import show_evaluations, show_result
    from bench.evaluation.flow import evaluate_checkpoint
    from bench.evaluation.many import evaluate_all, holds_runs, threats_meant

    given, console = given_settings(args, EvalSettings), output_console(args.json)
    one_model = len(args.checkpoint) == 1 and not holds_runs(args.checkpoint[0])
    threats = asked_threats(given.get("norm"), given.get("eps"))
    if one_model and len(threats) == 1 and len(threats_meant(threats[0], args.checkpoint[0])) == 1:
        with reporting() as progress:
            result = evaluate_checkpoint(
                args.checkpoint[0], args.out, progress=progress, **given | threats[0]._asdict()
            )
        show_result(result, console)
        if args.json:
            print_json(result.to_dict())
        return 0
    with reporting() as progress:
        found = evaluate_all(args.checkpoint, args.out, progress=progress, **given)
    show_evaluations(found, console)
    if args.json:
        print_json(found.to_dict())
    # Only the leader reports a failure. Otherwise torchrun would end it before it has printed.
    return 1 if found.failed and leads() else 0
