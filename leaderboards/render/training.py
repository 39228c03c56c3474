"""What a board's rows trained, in words for a reader who has not seen the commands."""

from collections.abc import Iterable, Mapping, Sequence

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import Settings, grouped
from bench.leaderboards.labels import is_unattacked
from bench.leaderboards.render.cells import shared_outer
from bench.leaderboards.rows import Row
from bench.leaderboards.text import setting
from bench.methods import Method, OuterOptimizer, all_parameters, method_named, outer_named
from bench.plugins.naming import is_own
from bench.threats import make_threat
from bench.wording import counted

_MOST_ALTERNATIVES = 3


def what_was_trained(board: Board) -> str:
    """Return a sentence or two on the networks, data, epochs and attacks. It is empty for outside checkpoints."""
    rows = [row for row in board.rows if row.runs]
    if not rows:
        return ""
    sentence = f"Trained: {training_phrase(dict.fromkeys(rows, board))}."
    if len(rows) > 1 and (outer := shared_outer(rows)):
        sentence += f" Every row uses {outer}."
    return sentence


def training_phrase(boards: Mapping[Row, Board], *, with_optimizer: bool = True) -> str:
    """Name the networks, data, epochs and attacks of some rows, each of which is given with its board."""
    trained = [row for row in boards if row.runs]
    with_own_loop = [row for row in trained if "trainer" in row.settings]
    with_our_loop = [row for row in trained if row not in with_own_loop]
    phrases = [_by_our_loop(with_our_loop, boards, with_optimizer)] if with_our_loop else []
    if with_own_loop:
        loops = _either(setting("trainer", row.settings["trainer"]) for row in with_own_loop)
        data = _either(_training_data(row.settings) for row in with_own_loop)
        phrases.append(f"{_networks(with_own_loop)} on {data} by the loop {loops}")
    return "; and ".join(phrases)


def _networks(rows: Sequence[Row]) -> str:
    by_name = grouped(rows, lambda row: row.settings.get("arch") or row.checkpoints[0].model.arch)
    return _either(_network(arch, same) for arch, same in by_name.items())


def _by_our_loop(rows: Sequence[Row], boards: Mapping[Row, Board], with_optimizer: bool) -> str:
    data = _either(_training_data(row.settings) for row in rows)
    epochs = _either(counted(row.settings.get("epochs", 0), "epoch") for row in rows)
    attacks = _either(_attack(row.settings, boards[row]) for row in rows)
    optimizers = _unusual_optimizers(rows) if with_optimizer else ""
    return f"{_networks(rows)} on {data} for {epochs}{optimizers}, against {attacks}"


def _unusual_optimizers(rows: Sequence[Row]) -> str:
    """A reader takes MSGD and ENGM for SGD, unless told otherwise."""
    names = {setting("optimizer", row.settings.get("optimizer", "sgd")) for row in rows}
    return "" if names == {"sgd"} else f" with the optimiser {_either(names)}"


def _network(arch: str, rows: Sequence[Row]) -> str:
    """One network has more parameters on data with more classes or pixels."""
    sizes = sorted({row.checkpoints[0].model.parameters for row in rows})
    size = counted(sizes[0], "parameter") if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,} parameters"
    return f"{setting('arch', arch)} ({size})"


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
    threat = make_threat(settings["norm"], settings["eps"], shift=settings.get("shift"))
    if threat.has_search and not is_own(settings.get("inner", "pgd")):
        attack = "a search of the allowed inputs"
    elif _takes_one_step(settings):
        attack = "a one-step attack (N-FGSM)"
    elif settings.get("inner", "pgd") == "pgd":
        attack = f"{settings.get('steps')}-step projected gradient descent (PGD)"
    else:
        attack = f"the attack {setting('inner', settings['inner'])}"
    if not trained_as_tested(settings, board):
        attack += f" at {threat.label}"
        if mask := settings.get("mask"):
            attack += f" under the mask {mask}"
        elif board.threat_info.mask:
            attack += " without a mask"
    if others := settings.get("other_threats"):
        attack += f", also at {setting('other_threats', others)}"
    return attack


def trained_as_tested(settings: Settings, board: Board) -> bool:
    tested = board.threat_info
    return (
        (settings.get("norm"), settings.get("eps")) == (tested.norm, tested.eps)
        and settings.get("shift") in (None, tested.shift)
        and bool(settings.get("mask")) == bool(tested.mask)
    )


def _either(phrases: Iterable[str]) -> str:
    distinct = sorted(set(phrases), key=lambda phrase: (len(phrase), phrase))
    shown = distinct[:_MOST_ALTERNATIVES]
    if len(distinct) > len(shown):
        shown.append(counted(len(distinct) - len(shown), "other"))
    return " or ".join(shown)
