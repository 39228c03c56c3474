"""How comparisons look in a notebook: a small table, the plot, and the sentences. Every name is escaped."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from html import escape

from bench.figures import plot_png
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.render.ablation import ablation_tables
from bench.leaderboards.render.pairs import difference_cell, verdict_cell
from bench.leaderboards.render.plots import intervals_plot
from bench.leaderboards.render.styles import styles_of
from bench.leaderboards.render.table import Cell, Column, Table, text_column
from bench.leaderboards.text import fixed


def comparisons_html(pairs: Sequence[Comparison], remarks: Sequence[str]) -> str:
    places = _places(pairs)
    parts = [_table_html(table) for table in [_summary(pairs, places), *ablation_tables(pairs)]]
    names = [" ".join([pair.side_names[0], place]).strip() for pair, place in zip(pairs, places, strict=True)]
    if plot := intervals_plot(pairs, names, styles_of([[pair.row for pair in pairs]])):
        picture = base64.b64encode(plot_png(replace(plot, caption=""))).decode()
        parts.append(f'<img alt="The differences, with their 95% intervals" src="data:image/png;base64,{picture}">')
    parts += [f"<p>{escape(text)}</p>" for text in [*(pair.sentence for pair in pairs), *remarks]]
    # The classes keep MathJax from reading dollar signs in a name as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _places(pairs: Sequence[Comparison]) -> list[str]:
    """Say where each pair was compared, by as much as tells the pairs apart."""
    has_several_threats = len({pair.row.threat for pair in pairs}) > 1
    places = []
    for pair in pairs:
        words = [f"on {pair.condition}"] if pair.condition else []
        if has_several_threats:
            words.append(f"at {pair.row.threat.label}")
        places.append(" ".join(words))
    return places


def _summary(pairs: Sequence[Comparison], places: list[str]) -> Table:
    def accuracies(side: int) -> list[Cell]:
        return [Cell(fixed(pair.accuracies[side], 2)) for pair in pairs]

    columns = [
        text_column("Side", [pair.side_names[0] for pair in pairs]),
        text_column("Baseline", [pair.side_names[1] for pair in pairs]),
        *([text_column("Where", places)] if any(places) else []),
        Column("Side (%)", accuracies(0)),
        Column("Baseline (%)", accuracies(1)),
        Column("Difference (95% interval)", [difference_cell(pair.robust) for pair in pairs]),
        Column("Verdict", [verdict_cell(pair, pair.verdict) for pair in pairs], numeric=False),
    ]
    measures = dict.fromkeys(pair.row.criterion.name for pair in pairs if pair.row.criterion)
    threats = dict.fromkeys(pair.row.threat.label for pair in pairs)
    return Table(f"Compared by {' or '.join(measures)}, at {' or '.join(threats)}", "", columns)


def _table_html(table: Table) -> str:
    headings = "".join(f"<th>{escape(column.heading)}</th>" for column in table.columns)
    lines = [
        "".join(f"<td>{escape(f'{cell.text} {cell.aside}'.strip())}</td>" for cell in line) for line in table.lines
    ]
    body = "".join(f"<tr>{line}</tr>" for line in [headings, *lines])
    return f"<p><b>{escape(table.title)}</b></p><table>{body}</table>"
