"""Writes what goes into a paper, and an archive for an audit, from stored results."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.files import write_file
from bench.leaderboards.boards import Board
from bench.leaderboards.generating import leaderboard
from bench.leaderboards.paper.archive import SIGNATURE, Choices, make_archive
from bench.leaderboards.paper.columns import chosen_columns
from bench.leaderboards.paper.figures import Figure, paper_figures
from bench.leaderboards.paper.groups import Group, groups_of
from bench.leaderboards.paper.main_table import main_table
from bench.leaderboards.paper.methods_paragraph import methods_paragraph
from bench.leaderboards.paper.tables import appendix_tuning_tables, differences_tables, paper_ablation_tables
from bench.leaderboards.paper.typesetting import fitted_table
from bench.leaderboards.render.table import Table
from bench.leaderboards.text import digest, once_each
from bench.wording import listing

ARCHIVE, PREVIEW = "archive.zip", "preview.tex"
_PLOT_SIGNATURE = "bench-export-figure"
_HEADER = re.compile(rf"% {SIGNATURE.decode()} \((\w+)\)\.[^\n]*\n")
_NEEDS = {"table-": r" It needs \usepackage{booktabs}.", "figures": r" It needs \usepackage{graphicx}."}


@dataclass(frozen=True)
class Export:
    out: Path
    written: list[Path]
    removed: list[Path]  # The files of an earlier export for which there are no results any more.
    code: list[str]  # The user's files that the archive holds.
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        files = {"written": list(map(str, self.written)), "removed": list(map(str, self.removed))}
        return {"kind": "bench-export", "format": 1, **files, "code": self.code, "warnings": self.warnings}


def export(
    paths: Sequence[Path | str] | Path | str,
    out: Path | str,
    *,
    columns: Sequence[str] | str | None = None,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    balanced: bool | None = None,
    weights: bool = False,
) -> Export:
    """Write a paper's tables, figures and paragraph of methods into `out`, with one archive for an audit.

    `columns` chooses what the main table shows of each data set and threat. With `weights`, the archive also holds
    each run's best checkpoint. The other keywords are those of `leaderboard`.
    """
    places = [Path(path).expanduser() for path in ([paths] if isinstance(paths, Path | str) else paths)]
    if (out := Path(out).expanduser()).exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; the export needs a folder.")
    boards = leaderboard(places, baseline=baseline, names=names, balanced=balanced).boards
    groups = groups_of(boards)
    figures = list(paper_figures(boards, groups))
    texts = {out / name: _signed(name, text) for name, text in _texts(boards, groups, figures, columns).items()}
    archive = make_archive(places, boards, Choices(baseline, names or {}, balanced, weights))

    written = [*texts, *(out / figure.file for figure in figures), out / ARCHIVE]
    if foreign := [str(path) for path in written if path.exists() and not _is_as_we_wrote_it(path)]:
        raise UsageError(
            f"The export would replace {listing(foreign)}, which it did not write or which you have edited since. "
            "Move those, or choose another --out."
        )
    others = [path for pattern in ("*.tex", "*.bib", "figures/*.pdf") for path in sorted(out.glob(pattern))]
    left_over = [path for path in others if path not in written and _is_left_over(path)]
    for path, text in texts.items():
        write_file(path, text.encode(errors="replace"))
    _draw(out, figures)
    archive.write(out / ARCHIVE)
    for path in left_over:
        path.unlink()
    warnings = once_each([*(warning for board in boards for warning in board.warnings), *archive.warnings])
    return Export(out, written, left_over, archive.code, warnings)


def _texts(
    boards: Sequence[Board], groups: Sequence[Group], figures: Sequence[Figure], columns: Sequence[str] | str | None
) -> dict[str, str]:
    """Return every file of text by its name, in the order in which a paper would have them."""
    paragraph, references = methods_paragraph(groups)
    tables = {
        "main": [main_table(groups, chosen_columns(columns, groups))],
        "differences": differences_tables(boards, groups),
        "ablation": paper_ablation_tables(groups),
        "tuning": appendix_tuning_tables(boards, groups),
    }
    parts = {"methods.tex": paragraph} | {f"table-{name}.tex": _floats(tables[name], name) for name in tables}
    parts["figures.tex"] = "\n".join(figure.latex for figure in figures)
    parts = {name: text for name, text in parts.items() if text}
    return parts | {"references.bib": references, PREVIEW: _preview(parts)}


def _floats(tables: Iterable[Table], name: str) -> str:
    return "\n".join(
        fitted_table(table, f"tab:{name}" if number == 1 else f"tab:{name}-{number}")
        for number, table in enumerate(tables, start=1)
    )


def _preview(parts: Iterable[str]) -> str:
    """Write an article that holds every part. It also shows how to take them into a paper."""
    inputs = [f"\\input{{{Path(name).stem}}}" for name in parts]
    return "\n".join([
        r"\documentclass{article}", r"\usepackage{booktabs,graphicx}", r"\begin{document}", *inputs[:2],
        *(line for later in inputs[2:] for line in (later, r"\clearpage")),
        r"\bibliographystyle{plain}", r"\bibliography{references}", r"\end{document}", "",
    ])  # fmt: skip


def _draw(out: Path, figures: Sequence[Figure]) -> None:
    from bench.figures import save_plot  # Matplotlib is slow to import.

    for figure in figures:
        save_plot(out / figure.file, figure.plot, _PLOT_SIGNATURE, figure.inches)


def _signed(name: str, text: str) -> str:
    """Begin a text with a hash of the rest, by which a later export sees that the user has edited it."""
    text = text.encode(errors="replace").decode()
    needs = next((sentence for start, sentence in _NEEDS.items() if name.startswith(start)), "")
    return f"% {SIGNATURE.decode()} ({digest(text)}).{needs}\n{text}"


def _is_as_we_wrote_it(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".pdf":
        return _PLOT_SIGNATURE.encode() in path.read_bytes()
    if path.suffix == ".zip":
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - len(SIGNATURE), 0))  # A zip file ends with its comment.
            return file.read() == SIGNATURE
    text = path.read_text(encoding="utf-8", errors="replace")
    header = _HEADER.match(text)
    return header is not None and header[1] == digest(text[header.end() :])


def _is_left_over(path: Path) -> bool:
    """A copy that the user made under another name is theirs, though it has our header."""
    has_our_name = re.fullmatch(
        r"table-(differences|ablation|tuning)\.tex|figures\.tex|differences\.pdf|.+-[0-9a-f]{8}(-balanced)?-[a-z]+\.pdf",
        path.name,
    )
    return bool(has_our_name) and _is_as_we_wrote_it(path)
