"""A table of any file, which is read in batches of rows, and can be written as text."""

import contextlib
import gzip
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._engine import tasks
from fastnmm._types import Estimate

MOST_COLUMNS = 2000  # each column of each batch has a fixed cost, which beyond this outweighs that of its cells
GZIP_ENDINGS = (".gz", ".bgz")
GZIP_LEVEL = 1  # digits hardly compress better at higher levels, which take several times as long
PIECE_ROWS = 2**13  # are a task for a thread that writes


class Dialect(NamedTuple):
    """How a text file was saved. The output follows it, so that the program that saved one can open the other."""

    delimiter: str | None = None  # None for Parquet, or if there is only one column
    inner_quote: str | None = '""'  # how a quote is written within a quoted cell; None if cells are never quoted
    line_end: str = "\n"
    byte_order_mark: str = ""
    title: Sequence[str] = ()  # the lines above the header

    def joined_rows(self, columns: Sequence[pa.Array]) -> bytes:
        """Return the rows of these columns of strings, as the file has them."""
        cells = [self._quoted(column).fill_null('""' if self.delimiter == " " else "") for column in columns]
        rows = pc.binary_join_element_wise(*cells, self.delimiter)
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), self.line_end)[0]
        return bytes(text.as_buffer()) + self.line_end.encode()

    def _quoted(self, cells: pa.Array) -> pa.Array:
        """Return the cells, with quotes around those that need them."""
        special = f'{self.delimiter}"\r\n'
        if self.inner_quote is None or not may_hold(cells, special):
            return cells
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', self.inner_quote), '"', "")
        return pc.if_else(pc.match_substring_regex(cells, f"[{special}]"), quoted, cells)


class Table:
    path: Path
    schema: pa.Schema  # its names are the file's, so they may be empty, or repeat
    dialect = Dialect()

    def batches(self, column: int | None) -> Iterator[pa.RecordBatch]:
        """Yield the rows of the column with this number, or of all."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        """Return where a row, counted from 0, is in the file."""
        return f"row {row + 1}"

    def exact_text(self, name: str, cells: pa.Array) -> pa.Array:
        """Return the cells of a column as strings, or refuse them if the strings would not mean the same."""
        return cells

    def cells_of(self, row: int) -> list[pa.Array]:
        """Return one row, as an array of one cell for each column."""
        for batch in self.batches(None):
            if row < len(batch):
                break
            row -= len(batch)
        return list(batch.slice(row, 1).columns)

    def batches_with(self, added: Mapping[str, Estimate]) -> Iterator[list[pa.Array]]:
        """Yield the columns of each batch, followed by its share of the added ones, in which NaN becomes null."""
        start = 0
        for batch in self.batches(None):
            rows = slice(start, start + len(batch))
            yield batch.columns + [pa.array(values[rows], from_pandas=True) for values in added.values()]
            start = rows.stop

    def write_text(self, added: Mapping[str, Estimate], path: Path, decimal_mark: str, keep_title: bool) -> None:
        """Write the table and then the added columns. PyArrow's own writer would quote every string, on one thread."""
        dialect = self._dialect_for(ending(path), decimal_mark)
        own_names = self.schema.names

        def packed(content: bytes) -> bytes:
            """Return the content as it is stored. Pieces of gzip, one after another, are a gzip file."""
            return gzip.compress(content, GZIP_LEVEL, mtime=0) if path.suffix.lower() == ".gz" else content

        def piece(columns: list[pa.Array]) -> bytes:
            results = [as_text(values) for values in columns[len(own_names) :]]
            if decimal_mark != ".":
                results = [pc.replace_substring(cells, ".", decimal_mark) for cells in results]
            if dialect.delimiter == " ":
                results = [cells.fill_null("NA") for cells in results]
            return packed(dialect.joined_rows([*map(self.exact_text, own_names, columns), *results]))

        top = dialect.byte_order_mark + "".join(dialect.title if keep_title else ())
        names = [pa.array([name or None], pa.string()) for name in (*own_names, *added)]
        with path.open("wb") as file:
            file.write(packed(top.encode() + dialect.joined_rows(names)))
            for columns in self.batches_with(added):
                starts = range(0, len(columns[0]), PIECE_ROWS)
                pieces = [[cells.slice(start, PIECE_ROWS) for cells in columns] for start in starts]
                tasks.run(piece, pieces, pa.cpu_count(), lambda _, content: file.write(content))

    def _dialect_for(self, suffix: str, decimal_mark: str) -> Dialect:
        """Return the table's dialect, with another delimiter if the output's name calls for one."""
        given = self.dialect
        means_tabs = suffix == ".tsv" or (suffix == ".txt" and given.delimiter != " ")
        if given.delimiter and suffix == ending(self.path) and not means_tabs:
            return given
        delimiter = "\t" if suffix != ".csv" else ";" if decimal_mark == "," else ","
        return given if delimiter == given.delimiter else given._replace(delimiter=delimiter, inner_quote='""')


def ending(path: Path) -> str:
    """Return the suffix that gives a table's kind: that of `a.CSV.gz` is `.csv`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in GZIP_ENDINGS else name.suffix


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
