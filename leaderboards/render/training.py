"""What a board's rows trained, in words for a reader who has not seen the commands."""

from collections.abc import Iterable

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import Settings
from bench.leaderboards.labels import is_unattacked
from bench.leaderboards.render.cells import shared_outer
from bench.leaderboards.rows import Row
from bench.leaderboards.text import setting
from bench.methods import Method, OuterOptimizer, all_parameters, method_named, outer_named
from bench.threats import make_threat
from bench.wording import counted

_MOST_ALTERNATIVES = 3


def what_was_trained(board: Board) -> str:
    """Return a sentence or two on the networks, data, epochs and attacks. It is empty for outside checkpoints."""
    rows = [row for row in board.rows if row.runs]
    if not rows:
        return ""
    networks = _either(
        f"{setting('arch', row.settings.get('arch'))} ({counted(row.checkpoints[0].model.parameters, 'parameter')})"
        for row in rows
    )
    data = _either(_training_data(row.settings) for row in rows)
    epochs = _either(counted(row.settings.get("epochs", 0), "epoch") for row in rows)
    attacks = _either(_attack(row.settings, board) for row in rows)
    sentence = f"Trained: {networks} on {data} for {epochs}, against {attacks}."
    if len(rows) > 1 and (outer := shared_outer(rows)):
        sentence += f" Every row uses {outer}."
    return sentence


def abbreviations(board: Board) -> dict[str, str]:
    """Return what the board's methods and outer optimisers are called, each with what it means."""
    trained = [row.settings for row in board.rows if row.runs]
    parts: list[Method | OuterOptimizer] = [method_named(str(settings.get("method"))) for settings in trained]
    parts += [outer_named(str(settings.get("outer"))) for settings in trained]
    return dict(sorted((part.title, part.meaning) for part in parts if part.meaning))


def parameter_meanings(board: Board) -> dict[str, str]:
    """Explain the methods' parameters that the rows' labels or tuned settings show."""
    shown = {detail.partition("=")[0] for row in board.rows for detail in [*row.details, *row.tuned]}
    return {name: parameter.meaning for name, parameter in all_parameters().items() if name in shown}


def settings_read(row: Row) -> Settings:
    """Return a row's settings without those that its training ignored."""
    ignored = {"data_sha256"}
    if _takes_one_step(row.settings):
        ignored |= {"step", "steps"}
    return {key: value for key, value in row.settings.items() if key not in ignored}


def _takes_one_step(settings: Settings) -> bool:
    return settings.get("inner") == "quick"


def _training_data(settings: Settings) -> str:
    size, held_out = settings.get("train_size"), settings.get("val_size")
    if not size:
        return "the whole training set"
    if held_out and not settings.get("val_share"):
        return counted(size - held_out, "example")
    return f"{counted(size, 'example')} (validation included)"


def _attack(settings: Settings, board: Board) -> str:
    if is_unattacked(settings):
        return "no attack"
    if _takes_one_step(settings):
        attack = "a one-step attack (N-FGSM)"
    elif settings.get("inner", "pgd") == "pgd":
        attack = f"{settings.get('steps')}-step projected gradient descent (PGD)"
    else:
        attack = f"the attack {setting('inner', settings['inner'])}"
    if not trained_as_tested(settings, board):
        attack += f" at {make_threat(settings['norm'], settings['eps']).label}"
    if others := settings.get("other_threats"):
        attack += f", also at {setting('other_threats', others)}"
    return attack


def trained_as_tested(settings: Settings, board: Board) -> bool:
    return (settings.get("norm"), settings.get("eps")) == (board.norm, board.eps)


def _either(phrases: Iterable[str]) -> str:
    distinct = sorted(set(phrases), key=lambda phrase: (len(phrase), phrase))
    shown = distinct[:_MOST_ALTERNATIVES]
    if len(distinct) > len(shown):
        shown.append(counted(len(distinct) - len(shown), "other"))
    return " or ".join(shown)
