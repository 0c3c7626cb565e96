"""Writing a table as text. PyArrow's own writer would quote every string, and uses one thread."""

import gzip
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.tables.table import Dialect, Table, as_text, ending, may_hold
from fastnmm._engine import tasks
from fastnmm._types import Estimate

PIECE_ROWS = 2**13  # are a task for a thread
GZIP_LEVEL = 1  # digits hardly compress better at higher levels, which take several times as long


def write_text(table: Table, added: Mapping[str, Estimate], path: Path, decimal_mark: str, keep_title: bool) -> None:
    """Write the table with the added columns after its own."""
    dialect = _dialect(table, ending(path), decimal_mark)
    own_names = table.schema.names

    def packed(content: bytes) -> bytes:
        """Return the content as it is stored. Pieces of gzip, one after another, are a gzip file."""
        return gzip.compress(content, GZIP_LEVEL, mtime=0) if path.suffix.lower() == ".gz" else content

    def piece(columns: list[pa.Array]) -> bytes:
        results = [as_text(values) for values in columns[len(own_names) :]]
        if decimal_mark != ".":
            results = [pc.replace_substring(cells, ".", decimal_mark) for cells in results]
        if dialect.delimiter == " ":
            results = [cells.fill_null("NA") for cells in results]
        own = [_exact_text(table, name, cells) for name, cells in zip(own_names, columns, strict=False)]
        return packed(_lines(own + results, dialect))

    top = ("\ufeff" if dialect.byte_order_mark else "") + "".join(dialect.title if keep_title else ())
    names = [pa.array([name or None], pa.string()) for name in (*own_names, *added)]
    with path.open("wb") as file:
        file.write(packed(top.encode() + _lines(names, dialect)))
        for columns in table.batches_with(added):
            starts = range(0, len(columns[0]), PIECE_ROWS)
            pieces = [[cells.slice(start, PIECE_ROWS) for cells in columns] for start in starts]
            tasks.run(piece, pieces, pa.cpu_count(), lambda _, content: file.write(content))


def _exact_text(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return the cells of a column as strings, or refuse them if the strings would not mean the same."""
    contents = table.not_for_text.get(name)
    # PyArrow prints a date that is out of its range as another date or as a complaint, so each must read back.
    is_date = pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type)
    try:
        text = as_text(cells)
        is_exact = text.cast(cells.type).equals(cells) if is_date else True
    except (OverflowError, ValueError):
        is_exact = False
    if contents or not is_exact or (pa.types.is_time(cells.type) and may_hold(text, "<")):
        raise Unsupported(
            f"{table.path}, column {name!r}: {contents or 'a date or time that is infinite or out of range'} "
            "cannot be written as text; turn that column into strings first"
        )
    return text


def _dialect(table: Table, suffix: str, decimal_mark: str) -> Dialect:
    """Return the input's dialect, with another delimiter if the output's name calls for one."""
    given = table.dialect or Dialect()
    means_tabs = suffix == ".tsv" or (suffix == ".txt" and given.delimiter != " ")
    if given.delimiter and suffix == ending(table.path) and not means_tabs:
        return given
    delimiter = "\t" if suffix != ".csv" else ";" if decimal_mark == "," else ","
    return given if delimiter == given.delimiter else replace(given, delimiter=delimiter, inner_quote='""')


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
