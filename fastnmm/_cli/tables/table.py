"""A table that DuckDB can read, whatever its file."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.tables.database import Database

MOST_LISTED = 40  # columns, in a message
# DuckDB holds 2,048 cells of each column at each step of a query, and must do so within its memory limit.
MOST_COLUMNS = 2000


@dataclass(frozen=True)
class Dialect:
    """How a text file was saved. The output follows it, so that the program that saved one can open the other."""

    delimiter: str | None = None  # None if there is only one column
    line_end: str = "\n"
    byte_order_mark: bool = False
    title: str = ""  # the lines above the header


@dataclass(frozen=True)
class Table:
    path: Path
    database: Database
    rows: str  # SQL for the rows in order, with their columns named by `column`
    names: list[str]  # as in the file: they may be empty, or repeat
    types: list[str]  # DuckDB's
    place: Callable[[int], str]  # where a row, counted from 0, is in the file
    dialect: Dialect = field(default_factory=Dialect)
    metadata: dict[str, bytes] = field(default_factory=dict)  # of Parquet

    def find(self, name: str) -> int:
        """The number of the column that the user means."""
        numbers = columns_named(name, self.names)
        if not numbers:
            raise no_such_column(self.path, name, self.names)
        if len(numbers) > 1:
            places = " and ".join(str(number + 1) for number in numbers)
            raise ValueError(f"{self.path} has more than one column named {name!r}, numbers {places}: rename one")
        return numbers[0]

    def text_of(self, row: int) -> list[str]:
        """The cells of one row."""
        [cells] = self.database.execute(f"SELECT COLUMNS(*)::VARCHAR FROM {self.rows} LIMIT 1 OFFSET {row}").fetchall()
        return [cell or "" for cell in cells]

    def bad_cell(self, row: int, number: int, problem: str) -> ValueError:
        cell = self.text_of(row)[number]
        return ValueError(f"{self.path}, {self.place(row)}, column {self.names[number]!r}: {cell!r:.60} {problem}")


def require_narrow(path: Path, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise Unsupported(f"{path} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}: leave some out")


def column(number: int) -> str:
    """A column's name in SQL."""
    return f"c{number}"


def columns_named(name: str, names: Sequence[str]) -> list[int]:
    """The columns with just this name, or failing that, with it in another case or with other spacing."""
    exact = [number for number, candidate in enumerate(names) if candidate == name]
    wanted = _loosely(name)
    return exact or [number for number, candidate in enumerate(names) if _loosely(candidate) == wanted]


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def no_such_column(path: Path, name: str, names: Sequence[str]) -> ValueError:
    listed = ", ".join(f"{candidate!r:.60}" for candidate in names[:MOST_LISTED])
    others = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ValueError(f"{path} has no column {name!r}; its columns are {listed}{others}")
