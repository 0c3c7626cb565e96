"""The header of a text table, which is the row that has the columns asked for. That shows the delimiter too."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fastnmm._cli.tables.table import columns_named, no_such_column

DELIMITERS = ("\t", ";", ",", "|")  # the first of equals wins: a lone column may hold decimal commas


@dataclass(frozen=True)
class Row:
    cells: list[str]
    delimiter: str
    lines: range  # those of the file that it takes up, from 0


def find_header(path: Path, lines: Sequence[str], wanted: Sequence[str]) -> Row:
    """The header among a file's first lines. Where a title has the wanted names too, it is the wider row."""
    rows = [row for delimiter in DELIMITERS for row in _rows(lines, delimiter)]
    if not rows:
        raise ValueError(f"{path} is empty")

    def names_found(row: Row) -> int:
        return sum(bool(columns_named(name, row.cells)) for name in wanted)

    header = max(rows, key=lambda row: (names_found(row), len(row.cells)))
    if not names_found(header):
        header = _likeliest_header(rows)
    for name in wanted:
        if not columns_named(name, header.cells):
            raise no_such_column(path, name, header.cells)

    below = [row for row in rows if row.delimiter == header.delimiter and row.lines.start >= header.lines.stop]
    return replace(header, cells=["", *header.cells]) if _has_row_names(header, below) else header


def _rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    reader = csv.reader(_with_spaces_before_quotes_dropped(lines, delimiter), delimiter=delimiter)
    rows = []
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append(Row(cells, delimiter, range(start, reader.line_num)))
        start = reader.line_num
    return rows


def _with_spaces_before_quotes_dropped(lines: Sequence[str], delimiter: str) -> list[str]:
    """DuckDB reads `a, "b"` as a and b."""
    return [line.replace(f'{delimiter} "', f'{delimiter}"') for line in lines]


def _likeliest_header(rows: list[Row]) -> Row:
    """To list the columns in a message: the first full row, under the delimiter that splits the rows most evenly."""
    shapes = Counter((row.delimiter, len(row.cells)) for row in rows)
    delimiter, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape], shape[1]))
    alike = [row for row in rows if row.delimiter == delimiter]
    return next((row for row in alike if sum(map(bool, row.cells)) >= max(width - 1, min(width, 2))), alike[0])


def _has_row_names(header: Row, below: list[Row]) -> bool:
    """R's write.table starts each row with its name, and gives that column no cell in the header.

    Between commas, one more cell may as well be a decimal comma, so those rows are left to be refused.
    """
    one_more_cell = all(len(row.cells) == len(header.cells) + 1 for row in below)
    return header.delimiter != "," and one_more_cell and any(row.cells[-1].strip() for row in below)
