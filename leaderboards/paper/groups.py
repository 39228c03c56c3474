"""The groups of a paper's table: each is the rows of one board that were trained with one network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import grouped
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.render.cells import short_names
from bench.leaderboards.render.pairs import both_names
from bench.leaderboards.rows import Row
from bench.leaderboards.text import joined, once_each, setting
from bench.wording import counted


@dataclass(frozen=True, eq=False)
class Group:
    board: Board
    rows: dict[str, Row]  # By the name of the method, which is the same in every group.
    network: str  # It is empty unless one question was asked on several networks.
    heading: str = ""  # It names whatever tells this group from the others.

    @property
    def pairs(self) -> list[Comparison]:
        return [pair for pair in self.board.asked if pair.row in self.rows.values()]

    @property
    def details(self) -> str:
        """Return what the names of its rows leave out because all have it."""
        return ", ".join(_shared_details(self.board))

    @property
    def facts(self) -> list[str]:
        return [self.board.data, self.network, self.board.threat, self.details]


def groups_of(boards: Sequence[Board]) -> list[Group]:
    names = method_names(boards)
    groups = []
    for board in boards:
        networks = {
            side: _network(side)
            for pair in board.planned
            if board.repeats_a_question
            for side in (pair.row, pair.control)
        }
        by_network = grouped(board.rows, lambda row: networks.get(row, ""))  # noqa: B023
        groups += [Group(board, {names[row]: row for row in by_network[key]}, key) for key in sorted(by_network)]
    return [replace(group, heading=_heading(group, groups)) for group in groups]


def method_names(boards: Sequence[Board]) -> dict[Row, str]:
    """Name each row as shortly as tells it apart in its group, so that a method has one name in all groups.

    The name leaves out the network, an outer optimiser that all rows share, and what its whole board shares.
    """
    rows = [row for board in boards for row in board.rows]
    shared = {row: _shared_details(board) for board in boards for row in board.rows}
    bare = [replace(row, details=[detail for detail in row.details if detail not in shared[row]]) for row in rows]
    names = dict(zip(rows, short_names(bare).values(), strict=True))
    repeated = [pair for board in boards if board.repeats_a_question for pair in board.planned]
    names |= {side: side.side_name for pair in repeated for side in (pair.row, pair.control) if side.side_name}
    ablated = [pair for board in boards for pair in board.planned if pair.lacked_part]
    if len({pair.side_names[1] for pair in ablated}) == 1:
        names |= {pair.row: pair.variant for pair in ablated}
    return names


def names_in_order(boards: Sequence[Board]) -> list[str]:
    """List the methods as a plan has them, each baseline before its rivals. Any others follow by name."""
    names = method_names(boards)
    planned = [names[side] for board in boards for pair in board.planned for side in (pair.control, pair.row)]
    chosen = [names[board.baseline] for board in boards if len(board.candidates) == 1]
    return once_each([*planned, *chosen, *sorted(names.values())])


def comparison_names(boards: Sequence[Board], pairs: Sequence[Comparison]) -> tuple[list[str], str]:
    """Name each pair, and the baseline if all pairs have the same one. Their names then leave it out."""
    names = method_names(boards)
    if len(baselines := {names[pair.control] for pair in pairs}) == 1:
        return [names[pair.row] for pair in pairs], baselines.pop()
    return [both_names(pair, names) for pair in pairs], ""


def _shared_details(board: Board) -> list[str]:
    """List the phrases, such as inner=quick, that the labels of all of a board's rows have."""
    first, *others = board.rows
    if not others or any(row.display_name for row in board.rows):
        return []
    return [detail for detail in first.details if all(detail in row.details for row in others)]


def for_each(groups: Sequence[Group], phrase_of: Callable[[Group], str]) -> str:
    """Give a phrase once if it holds for all groups, and else each phrase with the groups for which it holds."""
    by_phrase = grouped(groups, phrase_of)
    if len(by_phrase) == 1:
        return next(iter(by_phrase))
    return joined([f"{phrase} ({'; '.join(group.heading for group in same)})" for phrase, same in by_phrase.items()])


def _network(row: Row) -> str:
    return setting("arch", row.settings.get("arch"))


def _heading(group: Group, groups: Sequence[Group]) -> str:
    facts_by_kind = zip(*(other.facts for other in groups), strict=True)
    words = [fact for fact, of_all in zip(group.facts, facts_by_kind, strict=True) if fact and len(set(of_all)) > 1]
    alike = [other.board for other in groups if other.facts == group.facts]
    if len(alike) > 1:
        words.append(counted(group.board.examples, "example"))
    if sum(board.examples == group.board.examples for board in alike) > 1:
        words.append(f"hash {group.board.data_sha256[:8]}")
    return ", ".join(words)
