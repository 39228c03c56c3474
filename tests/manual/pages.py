"""Finding the commands and the code that the README, the manual and --help show."""

import ast
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from bench.cli.help import GUIDES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_LAUNCHER = r"(?:torchrun [^`\n]*?-m (?:-- )?)?"
_PLACEHOLDER = re.compile(r"…|(?<![\w./-])[A-Z]+(?![\w/=-])")


@dataclass(frozen=True)
class Command:
    page: Path | None  # The examples of --help are on no page.
    line: str  # It begins after "bench".

    @property
    def words(self):
        return shlex.split(self.line, comments=True)

    def __str__(self):
        return f"{self.page.name if self.page else '--help'}: bench {self.line}"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands_in(text):
    """Find each command that stands on a line of its own in a block, or whole within a sentence."""
    text = re.sub(r" *\\\n *", " ", text)
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    shell = "".join(re.findall(r"^```(?:sh|bash|console)\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    lines = re.findall(rf"^(?:\$ )?{_LAUNCHER}bench (.+)", shell, re.MULTILINE)
    lines += re.findall(rf"^ {{4,}}{_LAUNCHER}bench (.+)", prose, re.MULTILINE)
    # In a sentence, `bench compare --json` only names a flag, and `bench eval FOLDER` a pattern.
    inline = re.findall(r"`bench (\w+ [^-`][^`\n]*|(?:train|speed) --\S+ [^`\n]+)`", prose)
    lines += [line for line in inline if not _PLACEHOLDER.search(line)]
    return [re.split(r" {2,}| #", line)[0] for line in lines]  # A remark may follow.


def all_commands():
    found = [Command(page, line) for page in PAGES for line in commands_in(page.read_text(encoding="utf-8"))]
    examples = [example for guide in GUIDES.values() for example in guide.examples.values()]
    found += [Command(None, example.removeprefix("bench ")) for example in examples]
    once = {}
    for command in found:
        # Each page has its own mine.toml. Any other command does the same wherever it stands.
        once.setdefault((command.line, command.page if ".toml" in command.line else None), command)
    return list(once.values())


def definitions(page):
    """Return the imports, functions and classes of a page's Python, without the calls that use them."""
    kept = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
    nodes = [node for block in blocks(page, "python") for node in ast.parse(block).body if isinstance(node, kept)]
    return [node for node in nodes if not ast.unparse(node).endswith("...")]  # That is only a signature.
