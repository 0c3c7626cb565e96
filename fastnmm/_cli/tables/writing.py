"""Writing a table as it came, with more columns."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnmm._cli.tables.database import identifier, literal
from fastnmm._cli.tables.kinds import kind_of
from fastnmm._cli.tables.table import Table, column
from fastnmm._cli.tables.text import BYTE_ORDER_MARK

Columns = Mapping[str, NDArray[np.floating[Any]]]

USUAL_GROUP_ROWS = 122_880  # DuckDB's default
GROUP_BYTES = 2**25  # so that a group for each thread is well within DuckDB's memory limit
CELL_BYTES = 16  # in memory, beside a cell's text
SAMPLED_ROWS = 1000


def write(table: Table, added: Columns, path: Path, *, decimal_mark: str, keep_title: bool) -> None:
    """NaN in an added column is written as a missing value. The decimal mark and the title are for text."""
    first_added = len(table.names)
    table.database.register("added", {column(first_added + n): values for n, values in enumerate(added.values())})
    names = [*table.names, *added]
    cells = [column(number) for number in range(len(names))]

    kind = kind_of(path)
    if kind.format == "parquet":
        labels = [name or f"column{number}" for number, name in enumerate(names)]  # it has no unnamed columns
        cells = [f"{cell} AS {identifier(label)}" for cell, label in zip(cells, labels, strict=True)]
        options = _parquet_options(table)
    else:
        if decimal_mark != ".":
            cells[first_added:] = [f"replace({cell}::VARCHAR, '.', '{decimal_mark}')" for cell in cells[first_added:]]
        delimiter = "\t" if kind.format == "tsv" else _csv_delimiter(table, decimal_mark)
        options = _text_options(table, names, delimiter, keep_title)
        options += f", COMPRESSION {'gzip' if kind.gzipped else 'none'}"

    query = f"SELECT {', '.join(cells)} FROM {table.rows} POSITIONAL JOIN added"
    table.database.execute(f"COPY ({query}) TO {literal(str(path))} ({options})")


def _parquet_options(table: Table) -> str:
    options = f"FORMAT parquet, ROW_GROUP_SIZE {_rows_in_a_group(table)}"

    # The metadata says, for one, which columns are a pandas index.
    pairs = ", ".join(f"{literal(key)}: from_hex('{value.hex()}')" for key, value in table.metadata.items())
    return f"{options}, KV_METADATA {{{pairs}}}" if pairs else options


def _rows_in_a_group(table: Table) -> int:
    """A row group is built in memory, so that of a wide table must be short."""
    sample = f"(FROM {table.rows} LIMIT {SAMPLED_ROWS})"
    [lengths] = table.database.execute(f"SELECT avg(strlen(COLUMNS(*)::VARCHAR)) FROM {sample}").fetchall()
    row_bytes = sum(CELL_BYTES + (length or 0) for length in lengths)
    return max(min(int(GROUP_BYTES / row_bytes), USUAL_GROUP_ROWS), 1)


def _csv_delimiter(table: Table, decimal_mark: str) -> str:
    if kind_of(table.path).format == "csv" and table.dialect.delimiter:
        return table.dialect.delimiter
    return ";" if decimal_mark == "," else ","


def _text_options(table: Table, names: list[str], delimiter: str, keep_title: bool) -> str:
    """The header goes in as a prefix, since DuckDB would rename columns that are unnamed or repeat."""
    dialect = table.dialect
    top = io.StringIO()
    top.write(BYTE_ORDER_MARK if dialect.byte_order_mark else "")
    top.write(dialect.title if keep_title else "")
    csv.writer(top, delimiter=delimiter, lineterminator=dialect.line_end).writerow(names)

    line_end = literal(dialect.line_end)
    return (
        f"FORMAT csv, DELIMITER {literal(delimiter)}, NEW_LINE {line_end}, HEADER false, "
        f"PREFIX {literal(top.getvalue())}, SUFFIX {line_end}"
    )
