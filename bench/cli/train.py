"""bench train: train a classifier, or resume its training."""

import shlex
from argparse import ArgumentParser, Namespace

from bench.cli.flags import add_settings, given_settings
from bench.training.settings import TrainSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run's folder (runs/DATA-METHOD-OUTER-NORM-seedS)")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these settings; flags override it")
    parser.add_argument(
        "--preset",
        metavar="NAME",
        help="rapid, fine-tune (default for a pretrained --init), none, or a published run such as ft/cnn-b/cifar10",
    )
    add_settings(parser, TrainSettings)


def run(args: Namespace) -> int:
    from bench.cli.console import output_console, print_json, reporting
    from bench.training.flow import train

    given = given_settings(args, TrainSettings)
    with reporting() as progress:
        trained = train(args.out, progress=progress, config=args.config, preset=args.preset, **given)
    best = trained.best
    robust = f" and {best['val_robust']:.1f}% {trained.validation_attack}" if trained.attacked else ""
    which = f"Best epoch: {trained.best_epoch}, with" if trained.chose_an_epoch else "The returned model has"
    if trained.best_epoch == 0:
        which = "No epoch clearly beat the starting weights, so they stay the best, with"
    output_console(args.json).print(
        f"{which} {best['val_clean']:.1f}% clean{robust} "
        f"on the validation images.\nNext: bench eval {shlex.quote(str(trained.folder))}",
        soft_wrap=True,
    )
    if args.json:
        print_json({"folder": str(trained.folder), "best_epoch": trained.best_epoch, "history": trained.history})
    return 0
