"""Other people's figures for a board's data set and threat, in tables of their own."""

import csv
from importlib.resources import files

from bench.leaderboards.boards import Board
from bench.leaderboards.render.table import Cell, Column, Table, text_column
from bench.methods import method_named, outer_named

Records = list[dict[str, str]]
_ADDED_DATA = {"extra_data": "extra", "synthetic_noted": "synthetic"}


def published_tables(board: Board, *, everything: bool = False) -> list[Table]:
    """The ENGM paper's table stands only beside rows that clip gradients, unless `everything` is asked for."""
    if not board.peer_name:
        return []
    setting = f"{board.data_key}, {board.threat_info.as_threat().symbol}"
    tables = []
    if (everything or any(row.is_clipped for row in board.rows)) and (
        records := _read(f"engm-{board.norm}.csv", board)
    ):
        tables.append(_paper_table(records, setting))
    if records := [record for record in _read("robustbench.csv", board) if record["norm"] == board.norm]:
        tables.append(_robustbench_table(records, setting))
    return tables


def _paper_table(records: Records, setting: str) -> Table:
    return Table(
        "Published: the ENGM paper",
        "Not measured here. Dabouei, Taherkhani, Soleymani and Nasrabadi, Revisiting Outer Optimization in Adversarial "
        f"Training, ECCV 2022, supplement, Table 1: {setting}, ε = 128/255.",
        [
            text_column("Method", [method_named(record["method"]).title for record in records], names=True),
            text_column("Outer", [outer_named(record["outer"]).title for record in records]),
            *_number_columns(records, natural="Natural", pgd20="PGD-20", autoattack="AA", overfit="Overfit (%)"),
        ],
        ["The supplement names no architecture and does not define Overfit."],
        source="https://www.ecva.net/papers/eccv_2022/papers_ECCV/html/7022_ECCV_2022_paper.php",
    )


def _robustbench_table(records: Records, setting: str) -> Table:
    records = sorted(records, key=lambda record: (-float(record["best_known"]), record["model"]))
    models = [Cell(record["model"], link=record["link"]) for record in records]
    added = [", ".join(word for key, word in _ADDED_DATA.items() if record[key] == "true") for record in records]
    return Table(
        "Published: RobustBench",
        f"Not measured here. RobustBench (Croce et al.), March 2025: {setting}.",
        [
            Column("Model", models, numeric=False, names=True),
            text_column("Architecture", [record["architecture"] for record in records], on_phone=False),
            text_column("ε", [record["eps"] for record in records]),
            *_number_columns(records, clean="Natural", autoattack="AA", best_known="Best known"),
            text_column("Added data", added),
        ],
        ["Synthetic marks the entries whose footnote mentions generated data; others may have used some too."],
        source="https://robustbench.github.io",
    )


def _number_columns(records: Records, **headings: str) -> list[Column]:
    return [
        Column(heading, [Cell(record[key], float(record[key])) for record in records])
        for key, heading in headings.items()
    ]


def _read(name: str, board: Board) -> Records:
    file = files("bench.leaderboards") / "published" / name
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    return [record for record in csv.DictReader(text.splitlines()) if record["dataset"] == board.data_key]
