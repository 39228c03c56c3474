"""A table as plain data. Each format escapes the text itself when it writes the table out."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None  # The number that the text rounds. Sorting and CSV files use it.
    error: str = ""  # A deviation or an interval, as it is shown after the text.
    error_values: dict[str, float] = field(default_factory=dict)  # The numbers in it, each with its name.
    remark: str = ""  # Words that qualify the text, such as "(exploratory)".
    best: bool = False
    verdict: str = ""  # The page colours a cell by its verdict.
    link: str = ""

    @property
    def aside(self) -> str:
        """Return what follows the text, which is set smaller where the format allows it."""
        return f"{self.error} {self.remark}".strip()


MISSING = Cell("–")


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[Cell]
    numeric: bool = True
    minor: bool = False  # A narrow terminal leaves a minor column out.
    on_phone: bool = True  # This is false for a column that would push the deciding one off a phone's screen.
    meaning: str = ""
    names: bool = False  # This column says what each line is about.
    value_heading: str = ""  # The heading of the cells' values in a CSV file, if it needs a unit or another word.
    group: str = ""  # In a paper's table, the heading that it shares with its neighbours.

    @property
    def is_empty(self) -> bool:
        return all(cell is MISSING for cell in self.cells)


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    row_ids: list[str] = field(default_factory=list)  # For each line, the ids of its board rows, separated by spaces.
    alerts: list[str] = field(default_factory=list)  # Notes that stand out, such as why a row is not ranked.
    source: str = ""  # The address of published figures.
    in_terminal: bool = True  # This is false for a table that holds no news, which only the files then show.

    @property
    def glossary(self) -> dict[str, str]:
        return {column.heading: column.meaning for column in self.columns if column.meaning}

    @property
    def lines(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def top(self, count: int = 10) -> "Table":
        """Return the first lines, with a note if that leaves some out."""
        if len(self.lines) <= count:
            return self
        columns = [replace(column, cells=column.cells[:count]) for column in self.columns]
        note = f"These are the first {count} of {len(self.lines)} lines; index.html has them all."
        return replace(self, columns=columns, notes=[*self.notes, note])


@dataclass(frozen=True)
class WrittenTable:
    """A table in a text format. The page copies a filtered or sorted table by picking lines of the body."""

    start: list[str]
    body: list[str]  # There is one entry for each of the table's lines.
    end: list[str]

    @property
    def text(self) -> str:
        return "\n".join([*self.start, *self.body, *self.end]) + "\n"


def text_column(heading: str, texts: list[str], *, names: bool = False, on_phone: bool = True) -> Column:
    cells = [Cell(text) if text else MISSING for text in texts]
    return Column(heading, cells, numeric=False, names=names, on_phone=on_phone)


def without_empty(columns: list[Column]) -> list[Column]:
    return [column for column in columns if not column.is_empty]
