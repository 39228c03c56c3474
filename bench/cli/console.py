"""Where a command's progress and its final output go."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console

from bench.progress import Progress
from bench.progress_display import shown_on


def leads() -> bool:
    """Say whether this process reports. Under torchrun only the first one does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"


def output_console(as_json: bool) -> Console:
    """Return the console for a command's final output. Users' names pass through it, so it reads no markup."""
    return Console(stderr=as_json, markup=False, emoji=False, highlight=False, quiet=not leads())


def print_json(content: Any) -> None:
    if leads():
        print(json.dumps(content))


@contextmanager
def reporting() -> Iterator[Progress]:
    """Show progress on standard error, and send there whatever a library or the user's model prints."""
    console = output_console(as_json=True)
    with redirect_stdout(sys.stderr):
        yield shown_on(console)
