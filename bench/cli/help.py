"""What `--help` shows: a command's examples, and the flags that most people need. `--help-all` shows every flag."""

from argparse import Action, ArgumentParser, RawDescriptionHelpFormatter
from dataclasses import dataclass
from textwrap import fill, wrap

_WIDTH = 78


@dataclass(frozen=True)
class Guide:
    examples: dict[str, str]  # Each says what it is for, and then gives the command.
    common_flags: str = ""  # They are shown in this order. Without any, all flags are shown.


GUIDES = {
    "": Guide(
        {
            "See it work, offline": "bench demo",
            "Is TRADES more robust than adversarial training?": "bench versus at trades --epochs 12",
            "Attack a checkpoint that you already have": "bench eval model.pt --data cifar10 --norm linf",
        }
    ),
    "demo": Guide({"Compare three ways of training, and write a page under runs/demo": "bench demo"}),
    "versus": Guide(
        {
            "Is TRADES more robust than adversarial training, on the built-in digits?": (
                "bench versus at trades --epochs 12"
            ),
            "Hold your own loss against TRADES on CIFAR-10": (
                "bench versus trades mine.py:pairing --data cifar10 --preset rapid"
            ),
            "A side can be several words. See what the question would cost": (
                "bench versus at 'at engm' 'at augment=cutmix' --epochs 12 --dry-run"
            ),
        },
        "--data --preset --arch --epochs --norm --eps --gap --max-seeds --trials --tune --workers --dry-run --out",
    ),
    "train": Guide(
        {
            "Train on the built-in digits": "bench train --epochs 12",
            "Get a robust CIFAR-10 model in minutes": "bench train --preset rapid --data cifar10 --norm linf",
            "Run the usual 200 epochs of TRADES, on a GPU": "bench train --method trades --data cifar10",
            "Fine-tune on a folder of photos": "bench train --init timm:resnet18.a1_in1k --data flowers",
        },
        "--data --preset --method --outer --norm --eps --arch --init --epochs --lr --weight-decay --seed --out",
    ),
    "eval": Guide(
        {
            "Attack a run, on its own data and under its own threat": "bench eval runs/mine",
            "Attack anyone's checkpoint, quickly": "bench eval model.pt --data cifar10 --norm linf --suite fast",
            "Check a paper's figure": "bench eval model.pt --data cifar10 --norm linf --claim 53.4",
        },
        "--data --norm --eps --suite --n --arch --normalize --claim --curve --save-adversarial --out --json",
    ),
    "sweep": Guide(
        {
            "List the runs of your grid, and estimate the time": "bench sweep mine.toml --dry-run",
            "Run them, or go on with them": "bench sweep mine.toml",
            "Run a built-in sweep on a cluster": "bench sweep engm-l2 --slurm partition=gpu time=12:00:00",
        },
        "--dry-run --workers --slurm --seeds --trials --data --arch --epochs --suite --n --method --out",
    ),
    "status": Guide({"See how far a sweep or a run is": "bench status runs/mine"}),
    "compare": Guide(
        {
            "Is TRADES more robust? Each pattern holds one recipe's seeds": "bench compare 'runs/at-*' 'runs/trades-*'",
            "Compare two single models": "bench compare runs/at-0 runs/trades-0 --weights",
        }
    ),
    "leaderboard": Guide(
        {
            "Rank all results under runs, and write a page": "bench leaderboard runs",
            "Hold every row against adversarial training": "bench leaderboard runs --baseline at --out site",
        }
    ),
    "export": Guide(
        {
            "Write a paper's tables, figures and methods, and an archive": "bench export runs --out paper",
            "Choose the main table's columns": "bench export runs --out paper --columns natural,robust,difference",
        }
    ),
    "speed": Guide(
        {
            "Measure everything, on an idle machine": "bench speed",
            "Measure only the time to equal robustness": "bench speed --only rapid --data cifar10",
        }
    ),
}

# What a flag's value is called, where the kind of value (N, NUMBER, PATH or NAME) would say too little.
VALUE_NAMES = {
    "arch": "NETWORK",
    "attack": "ATTACK",
    "augment": "LIST",
    "claim": "PERCENT",
    "corruptions": "DIR",
    "data": "DATA",
    "data_dir": "DIR",
    "device": "DEVICE",
    "ema": "DECAY",
    "eps": "RADIUS",
    "fixed": "LIST",
    "freeze": "LIST",
    "gap": "POINTS",
    "ignore": "LIST",
    "image_size": "PIXELS",
    "init": "MODEL",
    "labels": "FILE",
    "lr": "RATE",
    "mask": "FILE",
    "method": "METHOD",
    "norm": "NORM",
    "other_threats": "LIST",
    "range": "LOW,HIGH",
    "save_adversarial": "FILE",
    "shift": "PIXELS",
    "suite": "SUITE",
    "target": "CLASS",
    "trainer": "FILE.py:NAME",
    "weight_decay": "DECAY",
}


class _Formatter(RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Keep a name such as preact-resnet18 in one piece, so that it can be copied."""
        return wrap(text, width, break_on_hyphens=False, break_long_words=False)


def help_text(parser: ArgumentParser, *, every_flag: bool) -> str:
    guide = GUIDES[parser.prog.removeprefix("bench").strip()]
    positionals = [action for action in parser._actions if not action.option_strings]
    sections: dict[str | None, list[Action]] = {group.title: group._group_actions for group in parser._action_groups}
    ending = None
    if guide.common_flags and not every_flag:
        common = [parser._option_string_actions[flag] for flag in guide.common_flags.split()]
        sections = {"positional arguments": positionals, "common options": common}
        ending = f"For all options, run {parser.prog} --help-all."

    formatter = _Formatter(parser.prog, max_help_position=27)
    any_options = Action(["options"], "options", nargs=0)  # In the usage line, it stands for all the flags.
    formatter.add_usage(None, [any_options, *positionals], [])
    formatter.add_text(fill(parser.description or "", _WIDTH))
    examples = [f"  # {purpose}\n  {command}" for purpose, command in guide.examples.items()]
    formatter.add_text("\n".join(["examples:", *examples]))
    for title, actions in sections.items():
        formatter.start_section(title)
        formatter.add_arguments(actions)
        formatter.end_section()
    formatter.add_text(ending)
    return formatter.format_help()
