"""A table that is read in batches of rows, whatever its file."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._types import Estimate, Mask

MOST_LISTED = 40  # columns, in a message
MOST_COLUMNS = 2000  # each column of each batch has a fixed cost, which beyond this outweighs that of its cells
GZIP_ENDINGS = (".gz", ".bgz")


@dataclass(frozen=True)
class Dialect:
    """How a text file was saved. The output follows it, so that the program that saved one can open the other."""

    delimiter: str | None = None  # None if there is only one column
    inner_quote: str | None = '""'  # how a quote is written within a quoted cell; None if cells are never quoted
    line_end: str = "\n"
    byte_order_mark: bool = False
    title: tuple[str, ...] = ()  # the lines above the header


@dataclass(frozen=True)
class Table:
    path: Path
    schema: pa.Schema  # its names are the file's, so they may be empty, or repeat
    batches: Callable[[int | None], Iterator[pa.RecordBatch]]  # of the column with this number, or of all
    place: Callable[[int], str]  # where a row, counted from 0, is in the file
    dialect: Dialect | None = None  # None for Parquet
    not_for_text: Mapping[str, str] = field(default_factory=dict)  # what each column holds that text cannot, by name

    def cells_of(self, row: int) -> list[pa.Array]:
        """Return one row, as an array of one cell for each column."""
        for batch in self.batches(None):
            if row < len(batch):
                break
            row -= len(batch)
        return list(batch.slice(row, 1).columns)

    def refuse(self, column: int, is_bad: Mask, problem: str) -> None:
        """Refuse the first bad cell of a column, if it has one, and say where it is."""
        if is_bad.any():
            row = int(is_bad.argmax())
            name, cell = self.schema.names[column], as_text(self.cells_of(row)[column])[0].as_py() or ""
            raise ValueError(f"{self.path}, {self.place(row)}, column {name!r}: {cell!r:.60} {problem}")

    def batches_with(self, added: Mapping[str, Estimate]) -> Iterator[list[pa.Array]]:
        """Yield the columns of each batch, followed by its share of the added ones, in which NaN becomes null."""
        start = 0
        for batch in self.batches(None):
            rows = slice(start, start + len(batch))
            yield batch.columns + [pa.array(values[rows], from_pandas=True) for values in added.values()]
            start = rows.stop


def ending(path: Path) -> str:
    """Return the suffix that gives a table's kind: that of `a.CSV.gz` is `.csv`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in GZIP_ENDINGS else name.suffix


def columns_named(name: str, names: Sequence[str]) -> list[int]:
    """Return the numbers of the columns with this name. Case and spacing are ignored unless one matches exactly."""
    exact = [number for number, candidate in enumerate(names) if candidate == name]
    wanted = _loosely(name)
    return exact or [number for number, candidate in enumerate(names) if _loosely(candidate) == wanted]


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(' "')


def find_column(path: Path, name: str, names: Sequence[str]) -> int:
    """Return the number of the column that the user means."""
    numbers = columns_named(name, names)
    if not numbers:
        listed = ", ".join(f"{candidate!r:.60}" for candidate in names[:MOST_LISTED])
        others = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
        raise ValueError(f"{path} has no column {name!r}; its columns are {listed}{others}")
    if len(numbers) > 1:
        places = " and ".join(str(number + 1) for number in numbers)
        raise ValueError(f"{path} has more than one column named {name!r}, numbers {places}: rename one")
    return numbers[0]


def as_text(cells: pa.Array) -> pa.Array:
    """Return cells of any type as strings. A duration gets its unit, and lists and records become JSON."""
    if pa.types.is_duration(cells.type):
        return pc.binary_join_element_wise(cells.cast(pa.string()), cells.type.unit, " ")
    if not isinstance(cells, pa.ExtensionArray):  # a cast would give the bytes that store it
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return cells.cast(pa.string())
    return pa.array([None if value is None else _spelled(value) for value in cells.to_pylist()], pa.string())


def _spelled(value: object) -> str:
    if isinstance(value, list | dict):
        # JSON has no NaN or infinity, so reading Python's words for them back makes them strings.
        plain = json.loads(json.dumps(value, default=_spelled), parse_constant=str)
        return json.dumps(plain, ensure_ascii=False)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def may_hold(cells: pa.Array, characters: str) -> bool:
    """Return False if no string has any of these ASCII characters. One search of all their bytes is very quick."""
    content = cells.buffers()[2].to_pybytes()
    return any(character in content for character in characters.encode())
