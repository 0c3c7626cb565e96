"""Writing a table as text. PyArrow's own writer would quote every string, and uses one thread."""

import gzip
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._cli.tables.table import Dialect, Table, as_text, ending, may_hold
from fastnmm._engine import tasks
from fastnmm._types import Estimate

PIECE_ROWS = 2**13  # are a task for a thread
GZIP_LEVEL = 1  # digits hardly compress better at higher levels, which take several times as long


def write_text(table: Table, added: Mapping[str, Estimate], path: Path, decimal_mark: str, keep_title: bool) -> None:
    """Write the table with the added columns after its own."""
    dialect = _dialect(table, ending(path), decimal_mark)
    width = len(table.schema)

    def packed(content: bytes) -> bytes:
        """Return the content as it is stored. Pieces of gzip, one after another, are a gzip file."""
        return gzip.compress(content, GZIP_LEVEL, mtime=0) if path.suffix.lower() == ".gz" else content

    def piece(columns: list[pa.Array]) -> bytes:
        results = [as_text(values) for values in columns[width:]]
        if decimal_mark != ".":
            results = [pc.replace_substring(cells, ".", decimal_mark) for cells in results]
        if dialect.delimiter == " ":
            results = [cells.fill_null("NA") for cells in results]
        return packed(_lines([*map(as_text, columns[:width]), *results], dialect))

    top = ("\ufeff" if dialect.byte_order_mark else "") + "".join(dialect.title if keep_title else ())
    names = [pa.array([name or None], pa.string()) for name in (*table.schema.names, *added)]
    with path.open("wb") as file:
        file.write(packed(top.encode() + _lines(names, dialect)))
        for columns in table.batches_with(added):
            starts = range(0, len(columns[0]), PIECE_ROWS)
            pieces = [[cells.slice(start, PIECE_ROWS) for cells in columns] for start in starts]
            tasks.run(piece, pieces, pa.cpu_count(), lambda _, content: file.write(content))


def _dialect(table: Table, suffix: str, decimal_mark: str) -> Dialect:
    """Return the input's dialect, with another delimiter if the output's name calls for one."""
    given = table.dialect.delimiter
    means_tabs = suffix == ".tsv" or (suffix == ".txt" and given != " ")
    if given and suffix == ending(table.path) and not means_tabs:
        return table.dialect
    delimiter = "\t" if suffix != ".csv" else ";" if decimal_mark == "," else ","
    return table.dialect if delimiter == given else replace(table.dialect, delimiter=delimiter, inner_quote='""')


def _lines(columns: Sequence[pa.Array], dialect: Dialect) -> bytes:
    """Return the rows of these columns of strings, as the file has them."""
    cells = [_quoted(column, dialect).fill_null('""' if dialect.delimiter == " " else "") for column in columns]
    rows = pc.binary_join_element_wise(*cells, dialect.delimiter)
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), dialect.line_end)[0]
    return bytes(text.as_buffer()) + dialect.line_end.encode()


def _quoted(cells: pa.Array, dialect: Dialect) -> pa.Array:
    """Return the cells, with quotes around those that need them."""
    special = f'{dialect.delimiter}"\r\n'
    if dialect.inner_quote is None or not may_hold(cells, special):
        return cells
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', dialect.inner_quote), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, f"[{special}]"), quoted, cells)
