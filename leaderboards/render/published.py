"""Other people's figures for a board's data set and norm, in tables of their own."""

import csv
import re
from importlib.resources import files

from bench.norms import NORMS

from ..boards import Board
from ..labels import method_name
from .table import Cell, Column, Table

Records = list[dict[str, str]]


def dataset_key(board: Board) -> str:
    """The spelling that the published files use: CIFAR-10.npz holds cifar10."""
    return re.sub(r"[-_ ]", "", board.data.lower())


def published_tables(board: Board) -> list[Table]:
    engm = _read("engm-l2.csv", board) if board.norm == "l2" else []
    robustbench = [record for record in _read("robustbench.csv", board) if record["norm"] == board.norm]
    return [make(records, board) for make, records in ((_engm, engm), (_robustbench, robustbench)) if records]


def _engm(records: Records, board: Board) -> Table:
    return Table(
        "Published: the ENGM paper",
        "Not measured here. Dabouei, Taherkhani, Soleymani and Nasrabadi, Revisiting Outer Optimization in Adversarial "
        f"Training, ECCV 2022, supplement, Table 1: {dataset_key(board)}, ℓ2, ε = 128/255.",
        [
            Column("Method", [Cell(method_name(record["method"])) for record in records], numeric=False),
            Column("Outer", [Cell(record["outer"].upper()) for record in records], numeric=False),
            *_numbers(records, natural="Natural", pgd20="PGD-20", autoattack="AA", overfit="Overfit (%)"),
        ],
        ["The supplement names no architecture and does not define Overfit."],
    )


def _robustbench(records: Records, board: Board) -> Table:
    records = sorted(records, key=lambda record: (-float(record["best_known"]), record["model"]))
    marks = {"extra_data": "extra", "synthetic_noted": "synthetic"}
    added = [", ".join(mark for key, mark in marks.items() if record[key] == "true") for record in records]
    return Table(
        "Published: RobustBench",
        f"Not measured here. RobustBench (Croce et al.), March 2025: {dataset_key(board)}, {NORMS[board.norm].symbol}.",
        [
            Column("Model", [Cell(record["model"]) for record in records], numeric=False),
            Column("Architecture", [Cell(record["architecture"]) for record in records], numeric=False, minor=True),
            Column("ε", [Cell(record["eps"]) for record in records], numeric=False),
            *_numbers(records, clean="Natural", autoattack="AA", best_known="Best known"),
            Column("Added data", [Cell(mark or "–") for mark in added], numeric=False),
        ],
        ["Synthetic marks the entries whose footnote mentions generated data; others may have used some too."],
    )


def _numbers(records: Records, **headings: str) -> list[Column]:
    return [
        Column(heading, [Cell(record[key], value=float(record[key])) for record in records])
        for key, heading in headings.items()
    ]


def _read(name: str, board: Board) -> Records:
    assert __package__
    text = (files(__package__.rpartition(".")[0]) / "published" / name).read_text(encoding="utf-8")
    return [record for record in csv.DictReader(text.splitlines()) if record["dataset"] == dataset_key(board)]
