"""A table as every format sees it: plain text, to be escaped by whoever writes it out."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bench.leaderboards.checkpoints import BEST_KNOWN, CLEAN, COMBINED
from bench.leaderboards.rows import Row
from bench.leaderboards.text import fixed
from bench.records.intervals import Score, Spread
from bench.suites import attack_of
from bench.wording import counted

_NOT_ATTACKS = {
    CLEAN: ("Natural", "accuracy on the clean examples"),
    COMBINED: ("Combined", "examples that survived each of the attacks that all rows met"),
    BEST_KNOWN: ("Best known", "examples that survived every attack that reached them"),
}


@dataclass(frozen=True)
class Field:
    text: str
    aside: str = ""  # set smaller where the format can: a deviation, an interval, a row's details
    value: float | None = None  # to sort by
    best: bool = False
    parts: tuple[tuple[str, float], ...] = ()  # the aside's numbers, for a CSV
    verdict: str = ""  # which gives it a colour
    link: str = ""

    @property
    def whole(self) -> str:
        return f"{self.text} {self.aside}".strip()


MISSING = Field("–")


@dataclass(frozen=True)
class Column:
    heading: str
    fields: list[Field]
    numeric: bool = True
    minor: bool = False  # left out of a narrow terminal
    on_phone: bool = True  # false where it would push the deciding column off the screen
    meaning: str = ""
    names: bool = False  # says what each line is about


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: list[Column]
    notes: list[str] = dataclasses.field(default_factory=list)
    row_ids: list[str] = dataclasses.field(default_factory=list)  # by line: the rows that it is about, spaced
    terms: dict[str, str] = dataclasses.field(default_factory=dict)  # abbreviations in the body
    alerts: list[str] = dataclasses.field(default_factory=list)  # notes on flagged rows
    source: str = ""  # the address of published figures

    @property
    def glossary(self) -> dict[str, str]:
        return {column.heading: column.meaning for column in self.columns if column.meaning} | self.terms

    @property
    def rows(self) -> list[tuple[Field, ...]]:
        return list(zip(*(column.fields for column in self.columns), strict=True))

    def top(self, count: int = 10) -> "Table":
        if len(self.rows) <= count:
            return self
        columns = [replace(column, fields=column.fields[:count]) for column in self.columns]
        note = f"The first {count} of {len(self.rows)} rows; index.html has them all."
        return replace(self, columns=columns, notes=[*self.notes, note])

    def lines(self, escape: Callable[[str], str], bold: str, link: str = "{0}") -> list[list[str]]:
        """The body for a text format. `bold` wraps the best values, as in "**{0}**", and `link` an address."""

        def written(field: Field) -> str:
            form = bold if field.best else link if field.link else "{0}"
            return f"{form.format(escape(field.text), field.link)} {escape(field.aside)}".strip()

        return [list(map(written, row)) for row in self.rows]


def heading(key: str) -> str:
    return _NOT_ATTACKS[key][0] if key in _NOT_ATTACKS else attack_of(key).column


def meaning(key: str) -> str:
    return _NOT_ATTACKS[key][1] if key in _NOT_ATTACKS else f"accuracy under {attack_of(key).meaning}"


def names(rows: Sequence[Row], title: str = "Row") -> Column:
    return Column(title, [Field(row.name + " †" * bool(row.flags)) for row in rows], numeric=False, names=True)


def seed_counts(counts: Sequence[int]) -> Column:
    return Column("Seeds", [Field(str(count), value=count) for count in counts], on_phone=False)


def interval(score: Score) -> Field:
    return Field(f"{score.low:.1f}–{score.high:.1f}", value=score.low, parts=(("high", score.high),))


def figures(
    rows: Sequence[Row], spreads: Sequence[Spread | None], *, bold: bool = True, digits: int = 2
) -> list[Field]:
    """Means with their deviations. The highest of the unflagged rows is bold, unless they are all equal."""
    sound = {found.mean for row, found in zip(rows, spreads, strict=True) if found and not row.flags}
    winner = max(sound) if bold and len(sound) > 1 else None

    def field(row: Row, found: Spread) -> Field:
        aside = "" if found.sd is None else f"±{found.sd:.{digits}f}"
        parts = () if found.sd is None else (("sd", found.sd),)
        made = Field(fixed(found.mean, digits), aside, found.mean, found.mean == winner and not row.flags, parts)
        if isinstance(found, Score) and found.seeds < len(row.checkpoints):
            return replace(made, aside=f"{aside} ({counted(found.seeds, 'seed')})".strip())
        return made

    return [field(row, found) if found else MISSING for row, found in zip(rows, spreads, strict=True)]


def filled(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if any(field is not MISSING for field in column.fields)]
