"""How a result looks in a notebook: a small table beside its plot. Every name and message is escaped."""

import base64
import warnings
from html import escape
from io import BytesIO

from bench.figures import CLEAN, OTHER, ROBUST, panels
from bench.records.balance import balanced_score
from bench.records.intervals import Score, score
from bench.records.result import Result
from bench.suites import attack_of

_TITLES = {"clean": "Clean", "best_known": "Best known"}
_PROVED = "Proved"
_LONGEST_TICK = 24  # characters


def result_html(result: Result) -> str:
    scores = _scores(result)
    rows = "".join(
        f"<tr><th>{escape(title)}</th><td>{found.mean:.2f}</td><td>{found.low:.1f}–{found.high:.1f}</td>"
        f"<td>{found.examples:,}</td></tr>"
        for title, found in scores.items()
    )
    table = f"<table><tr><th></th><th>Accuracy (%)</th><th>95% interval</th><th>Examples</th></tr>{rows}</table>"
    picture = f'<img alt="A plot of the accuracies" src="data:image/png;base64,{_plot(result, scores)}">'
    remarks = [f"Flagged: {flag.message}" for flag in result.flags]
    remarks += [note for notes in result.notes.values() for note in notes]
    # The classes keep MathJax from reading dollar signs in a name as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(_heading(result))}</b></p>'
        f'<div style="display: flex; flex-wrap: wrap; gap: 2em; align-items: center">{table}{picture}</div>'
        f"{''.join(f'<p>{escape(remark)}</p>' for remark in remarks)}</div>"
    )


def _heading(result: Result) -> str:
    return f"{result.name} on {result.data.name}, {result.threat.label}"


def _scores(result: Result) -> dict[str, Score]:
    """Score each attack by its title. One whose points were refused has no accuracy."""
    spoilt = {flag.attack for flag in result.flags if flag.code == "points_refused"}
    outcomes = {
        _TITLES.get(key) or attack_of(key).column: kept
        for key, kept in result.outcomes.items()
        if key not in spoilt and not key.startswith("autoattack/")
    }
    if result.proved:
        outcomes[_PROVED] = result.proved.outcomes
    scores = {title: score([kept]) for title, kept in outcomes.items()}
    if result.labels and result.mean_over_classes:
        scores["Mean over classes"] = balanced_score([result.outcomes["best_known"]], result.labels)
    return scores


def _plot(result: Result, scores: dict[str, Score]) -> str:
    """Draw accuracy against the radius if that was measured, and else each accuracy. Return a PNG in base64."""
    figure, ((panel,),) = panels(rows=1, columns=1, width=4.4, height=max(2.4, 0.3 * len(scores)))
    if result.curve:
        radii, percents = zip(*result.curve, strict=True)
        panel.plot(radii, percents, color=ROBUST, drawstyle="steps-post" if result.smallest else "default")
        panel.axvline(result.threat.eps, color=OTHER, linestyle=":")
        panel.set(xlabel="radius", ylabel="accuracy (%)", xlim=(0, None), ylim=(0, 100))
    else:
        for place, (title, found) in enumerate(scores.items()):
            colour = {_TITLES["clean"]: CLEAN, _PROVED: OTHER}.get(title, ROBUST)
            panel.plot([found.low, found.high], [place, place], color=colour, clip_on=False)
            panel.plot(found.mean, place, "o", color=colour, clip_on=False)
        panel.set_yticks(range(len(scores)), [title[:_LONGEST_TICK] for title in scores], parse_math=False)
        panel.set(xlabel="accuracy (%), with its 95% interval", xlim=(0, 100), ylim=(len(scores) - 0.5, -0.5))
    picture = BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name may be in a script that the font lacks.
        figure.savefig(picture, format="png", dpi=90)
    return base64.b64encode(picture.getvalue()).decode()
