"""What `bench eval` prints at its end."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from bench.cli.leaderboard import show_table
from bench.evaluation.figures import FIGURES
from bench.evaluation.figures.figure import FigureTable
from bench.leaderboards.checkpoints import grouped
from bench.leaderboards.render.profile import corruption_tables
from bench.leaderboards.render.ranking import ranking_table
from bench.leaderboards.render.threats import threat_tables
from bench.leaderboards.text import plain
from bench.records.result import FEWEST_FOR_WORST_CLASS, Result
from bench.suites import ATTACKS, attack_of
from bench.wording import counted, listing

if TYPE_CHECKING:
    from bench.evaluation.many import Evaluations

# These keys of a result's `seconds` and `notes` are not attacks.
_TITLES = {
    "opening": "Opening the model and data",
    "checks": "Checks for masked gradients",
    "tuning": "Making the quick copy",
    **{figure.key: figure.title for figure in FIGURES},
}
_MOST_CLASSES, _MOST_PADDED_COLUMNS = 10, 7
_SECONDS_WORTH_A_ROW = 0.05


def show_result(result: Result, console: Console) -> None:
    """Print one result. The details come first, so that the main figure and its flags stay on the screen."""
    console.print(f"\n{result.name} on {result.data.name}, {result.threat.label}", style="bold", soft_wrap=True)
    _show_table(_class_table(result), console)
    for figure in FIGURES:
        if table := figure.table(result):
            _show_table(table, console)
    console.print(_attack_table(result))
    _show_headline(result, console)
    _show_remarks(result, console)


def show_evaluations(found: "Evaluations", console: Console) -> None:
    """Print several results as one table of models against threats."""
    tables = [*threat_tables(found.boards, least=1)] or [ranking_table(board) for board in found.boards]
    corruptions = [table for board in found.boards for table in corruption_tables(board)]
    for same in grouped(corruptions, repr).values():  # They do not depend on the threat, so each is shown once.
        show_table(same[0], console)
    for table in tables:
        show_table(table, console)
    if any(row["worst_case"] is None for table in found.to_dict()["threats"] for row in table["rows"]):
        console.print("A worst case needs every threat. Name them with --norm and --eps, and every row meets them.")
    for remark in dict.fromkeys(found.remarks):
        console.print(plain(remark), soft_wrap=True)
    for source, results in grouped(found.results, lambda result: result["source"]).items():
        if codes := list(dict.fromkeys(flag["code"] for result in results for flag in result["flags"])):
            console.print(plain(f"Flagged: {source} ({listing(codes)})."), style="red", soft_wrap=True)
    for source, error in dict.fromkeys((failure["source"], failure["error"]) for failure in found.failed):
        console.print(plain(f"Failed: {source}. {error}"), style="red", soft_wrap=True)


def _empty_table(headings: Sequence[str]) -> Table:
    crowded = len(headings) > _MOST_PADDED_COLUMNS
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=crowded)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _show_table(described: FigureTable, console: Console) -> None:
    if described.rows:
        table = _empty_table(described.headings)
        for row in described.rows:
            table.add_row(*map(plain, row))
        console.print(table)
    if described.caption:
        console.print(plain(described.caption), soft_wrap=True)
    console.print()


def _class_table(result: Result) -> FigureTable:
    headings = ["Class", "Examples", "Clean (%)", "Best known (%)", "95% interval"]
    per_class, classes = result.per_class, counted(len(result.per_class), "class")
    hardest = sorted(result.telling_classes, key=lambda name: per_class[name]["accuracy"])
    if not hardest:
        return FigureTable(headings, [], f"The examples are of {classes}, none with enough for a figure of its own.")
    rows = []
    for name in hardest[:_MOST_CLASSES]:
        found = per_class[name]
        percents = [f"{found['clean']:.2f}", f"{found['accuracy']:.2f}"]
        rows.append([name, f"{found['examples']:,}", *percents, _interval(found["low"], found["high"])])

    worst, title = per_class[hardest[0]], "Worst class"
    if len(hardest) < len(per_class):
        title += f" of those with {FEWEST_FOR_WORST_CLASS} examples or more"
    caption = f"{title}: {hardest[0]}, {worst['accuracy']:.2f}% ({_interval(worst['low'], worst['high'])})."
    if len(rows) < len(per_class):
        caption += f" The result lists all {classes}."
    return FigureTable(headings, rows, caption)


def _attack_table(result: Result) -> Table:
    table = _empty_table(["", "Accuracy (%)", "Examples", "Seconds"])
    # What an attack left correct is no accuracy if its points were refused.
    spoilt = {flag.attack for flag in result.flags if flag.code == "points_refused"}
    for key, percent in result.accuracy.items():
        accuracy = "refused" if key in spoilt else f"{percent:.2f}"
        seconds = f"{result.seconds[key]:.1f}" if key in result.seconds else ""
        style = "bold" if key == "best_known" else ""
        if key.startswith("autoattack/"):
            style = "dim"
        table.add_row(_title(key, result), accuracy, f"{len(result.outcomes[key]):,}", seconds, style=style)
    for key, title in _TITLES.items():
        if result.seconds.get(key, 0) >= _SECONDS_WORTH_A_ROW:
            table.add_row(title, "", "", f"{result.seconds[key]:.1f}", style="dim")
    return table


def _show_headline(result: Result, console: Console) -> None:
    kind = "Robust accuracy, best known" if result.threat.eps else "Clean accuracy"
    interval = _interval(result.interval.low, result.interval.high)
    headline = f"{kind}: {result.accuracy['best_known']:.2f}% (95% interval {interval})."
    console.print(headline, style="bold", soft_wrap=True)
    for figure in FIGURES:
        if sentence := figure.sentence(result):
            console.print(plain(sentence), soft_wrap=True)
    if (run := result.training) and run.last_pgd20 is not None and run.overfit is not None:
        console.print(
            f"Last checkpoint: PGD-20 {run.last_pgd20:.2f}%. Overfit {run.overfit:.2f}% (best: epoch {run.epoch})."
        )


def _show_remarks(result: Result, console: Console) -> None:
    for key, notes in result.notes.items():
        console.print(f"{_title(key, result)}: {' '.join(notes)}", soft_wrap=True)
    for key, refused in result.refused.items():
        if refused and key not in {flag.attack for flag in result.flags}:
            console.print(f"{key}: {counted(refused, 'point')} refused, outside the threat.", soft_wrap=True)
    if result.data.note:
        console.print(f"Data: {result.data.note}", soft_wrap=True)
    attacks = [key for key in result.outcomes if key in ATTACKS and len(result.outcomes[key]) == result.examples]
    for flag in result.flags:
        reach = "" if flag.doubts_best_of(attacks) else " The best known accuracy does not rest on that attack."
        console.print(f"Flagged: {flag.message}{reach}", style="red", soft_wrap=True)
    if not result.flags and result.threat.eps:
        console.print("No check raised a doubt.")


def _interval(low: float, high: float) -> str:
    return f"{low:.1f}–{high:.1f}"


def _title(key: str, result: Result) -> str:
    """Return what the terminal calls a key of the result's outcomes, seconds or notes."""
    if key not in ATTACKS:
        titles = {"clean": "Clean", "best_known": "Best known", **_TITLES}
        return titles.get(key, key.replace("autoattack/", "  after "))
    name = attack_of(key).name.removeprefix("the ")
    if key == "autoattack" and key in result.outcomes and not result.autoattack_standard:
        name += " (rand)" if result.autoattack_version == "rand" else " (non-standard)"
    return name[0].upper() + name[1:]
