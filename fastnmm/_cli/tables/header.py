"""The header of a text table, which is the row that has the columns asked for. That shows the delimiter too."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fastnmm._cli.tables.numbers import MISSING
from fastnmm._cli.tables.syntax import Quoting, Syntax
from fastnmm._cli.tables.table import columns_named, no_such_column

DELIMITERS = ("\t", ";", ",", "|", " ")  # the first of equals wins: a lone column may hold decimal commas
LIKE_A_NUMBER = re.compile(r"[+−-]?[.,]?\d[\d\s.,'’]*(e[+-]?\d+)?")


@dataclass(frozen=True)
class Row:
    cells: list[str]
    syntax: Syntax
    lines: range  # those of the file that it takes up, from 0


def find_header(path: Path, head: str, wanted: Sequence[str], quoting: Quoting) -> Row:
    """Return the header among a file's first lines, with a cell added for row names if it lacks one."""
    rows = [row for delimiter in DELIMITERS for row in _rows(head, Syntax(delimiter, quoting))]
    if not rows:
        raise ValueError(f"{path} is empty")

    header = _named_header(rows, wanted) or _likeliest_header(rows)
    for name in wanted:
        if not columns_named(name, header.cells):
            raise no_such_column(path, name, header.cells)

    below = [row for row in rows if row.syntax == header.syntax and row.lines.start >= header.lines.stop]
    return replace(header, cells=["", *header.cells]) if _has_row_names(header, below) else header


def is_data(cells: Sequence[str], header: Row, wanted: Sequence[str]) -> bool:
    """Return whether the cells fill a row, with a number or a missing value under each wanted name."""
    under_names = (cells[columns_named(name, header.cells)[0]].strip(' "').lower() for name in wanted)
    is_full = len(cells) >= len(header.cells)
    return is_full and all(cell in MISSING or LIKE_A_NUMBER.fullmatch(cell) for cell in under_names)


def _rows(head: str, syntax: Syntax) -> list[Row]:
    reader = syntax.reader(syntax.lines(head), strict=False)
    rows = []
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append(Row(cells, syntax, range(start, reader.line_num)))
        start = reader.line_num
    return rows


def _named_header(rows: list[Row], wanted: Sequence[str]) -> Row | None:
    """Return the last row with the wanted names before the first row of data. A title may have those names too."""
    named: list[Row] = []  # one line, under each delimiter that gives it the names
    for row in sorted(rows, key=lambda row: row.lines.start):
        if all(columns_named(name, row.cells) for name in wanted):
            named = [other for other in named if other.lines == row.lines] + [row]
        for header in named:
            if row.syntax == header.syntax and _is_first_data(row, header, wanted):
                return header
    # Spaces part the words of any sentence, so without data below they are no sign of a header.
    return next((header for header in named if header.syntax.delimiter != " "), None)


def _is_first_data(row: Row, header: Row, wanted: Sequence[str]) -> bool:
    """Return whether a row is data, allowing for a row name, and for cells lacking at its end except between spaces."""
    lacking = [] if row.syntax.delimiter == " " else ["?"] * len(header.cells)
    return is_data(row.cells + lacking, header, wanted) or is_data(row.cells[1:], header, wanted)


def _likeliest_header(rows: list[Row]) -> Row:
    """Return the first full row under the delimiter that splits the rows most evenly, for a message to list."""
    shapes = Counter((row.syntax, len(row.cells)) for row in rows)
    syntax, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape]))
    alike = [row for row in rows if row.syntax == syntax]
    return next((row for row in alike if sum(map(bool, row.cells)) >= max(width - 1, min(width, 2))), alike[0])


def _has_row_names(header: Row, below: list[Row]) -> bool:
    """Return whether each row starts with a name that has no cell in the header, as from R's write.table.

    Between commas, one more cell may as well be a decimal comma, so those rows are left to be refused.
    """
    one_more_cell = all(len(row.cells) == len(header.cells) + 1 for row in below)
    return header.syntax.delimiter != "," and one_more_cell and any(row.cells[-1].strip() for row in below)
