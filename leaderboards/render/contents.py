"""Which tables a board has, and in what order every format shows them."""

from bench.leaderboards.boards import Board, per_board
from bench.leaderboards.render.ablation import ablation_tables
from bench.leaderboards.render.pairs import baseline_table, pair_tables
from bench.leaderboards.render.profile import class_tables, corruption_tables, figure_tables
from bench.leaderboards.render.ranking import ranking_table, subset_tables
from bench.leaderboards.render.table import Table
from bench.leaderboards.render.tuning import tuning_tables


def board_tables(board: Board) -> list[Table]:
    """Return the tables of a board's own figures. The first is the ranking."""
    against = [baseline_table(board, board.baseline)] if board.comparisons else []
    return [ranking_table(board), *against, *further_tables(board), *tuning_tables(board)]


@per_board
def further_tables(board: Board) -> list[Table]:
    makers = (pair_tables, subset_tables, class_tables, figure_tables, corruption_tables)
    return [*ablation_tables(board.planned), *(table for make in makers for table in make(board))]
