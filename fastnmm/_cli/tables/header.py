"""The header of a text table, which is the row that has the columns asked for. That shows the delimiter too."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastnmm._cli.tables.numbers import MISSING
from fastnmm._cli.tables.syntax import Quoting, Syntax
from fastnmm._cli.tables.table import columns_named, find_column

DELIMITERS = ("\t", ";", ",", "|", " ")  # the first of equals wins: a lone column may hold decimal commas
LIKE_A_NUMBER = re.compile(r"[+−-]?[.,]?\d[\d\s.,'’]*(e[+-]?\d+)?")


class Row(NamedTuple):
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
        find_column(path, name, header.cells)
    _refuse_table_above(path, header, rows)

    # R's write.table gives row names no cell in the header. Between commas, one more cell may be a decimal comma.
    below = [row.cells for row in rows if row.syntax == header.syntax and row.lines.start >= header.lines.stop]
    has_more = all(len(cells) == len(header.cells) + 1 for cells in below) and any(cells[-1].strip() for cells in below)
    return header._replace(cells=["", *header.cells]) if has_more and header.syntax.delimiter != "," else header


def _refuse_table_above(path: Path, header: Row, rows: list[Row]) -> None:
    """Refuse a title that looks like a table: two successive rows of one width, with a number in the second."""
    for first, second in itertools.pairwise(row for row in rows if row.lines.stop <= header.lines.start):
        is_prose = second.syntax.delimiter == " " != header.syntax.delimiter or second.cells[0].startswith("#")
        is_alike = first.syntax == second.syntax and len(first.cells) == len(second.cells)
        is_filled = all(sum(map(bool, row.cells)) >= min(len(header.cells), 2) for row in (first, second))
        has_number = any(LIKE_A_NUMBER.fullmatch(cell.strip().lower()) for cell in second.cells)
        if is_alike and is_filled and has_number and not is_prose:
            raise ValueError(
                f"{path}, line {header.lines.start + 1}: this header comes after another table, at line "
                f"{first.lines.start + 1}, and a file has one header; split the file, or begin each title line with #"
            )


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
        for header in (header for header in named if header.syntax == row.syntax):
            # A row of data may begin with a row name, and may lack cells at its end except between spaces.
            lacking = [] if row.syntax.delimiter == " " else ["?"] * len(header.cells)
            if is_data(row.cells + lacking, header, wanted) or is_data(row.cells[1:], header, wanted):
                return header
    # Spaces part the words of any sentence, so without data below they are no sign of a header.
    return next((header for header in named if header.syntax.delimiter != " "), None)


def _likeliest_header(rows: list[Row]) -> Row:
    """Return the first full row under the delimiter that splits the rows most evenly, for a message to list."""
    shapes = Counter((row.syntax, len(row.cells)) for row in rows)
    syntax, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape]))
    alike = [row for row in rows if row.syntax == syntax]
    return next((row for row in alike if sum(map(bool, row.cells)) >= max(width - 1, min(width, 2))), alike[0])
