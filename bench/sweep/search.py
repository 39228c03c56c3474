"""Choosing among a search's candidates, by validation accuracy alone."""

from statistics import fmean

from bench.sweep.cells import Cell


def winner(candidates: list[list[Cell]]) -> list[Cell]:
    """The cells of the best candidate that is trained on every seed. Of equals, the first listed wins."""
    whole = [cells for cells in candidates if all(cell.state() in ("trained", "finished") for cell in cells)]
    return max(whole, key=mean_validation, default=[])


def mean_validation(cells: list[Cell]) -> list[float]:
    """PGD-10 accuracy, then clean accuracy, as in the choice of the best epoch."""
    return [round(fmean(values), 9) for values in zip(*(cell.note()["validation"] for cell in cells), strict=True)]
