"""Tables in text.

The header is the row that has the columns asked for, which shows the delimiter too. The rows below it are split into
cells once, into a scratch file from which they are then read in batches. Python's `csv` defines how they are split, and
PyArrow does it far quicker where rows are tidy.
"""

import array
import contextlib
import csv
import enum
import gzip
import io
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from fastnmm._cli.errors import Unsupported, check_size, decoding
from fastnmm._cli.tables.numbers import LIKE_A_NUMBER, MISSING, has_number
from fastnmm._cli.tables.table import (
    GZIP_ENDINGS,
    MOST_COLUMNS,
    Dialect,
    Table,
    as_text,
    columns_named,
    ending,
    find_column,
    may_hold,
)
from fastnmm._engine import tasks
from fastnmm._types import Estimate

if TYPE_CHECKING:
    from _csv import Reader

ESCAPE = "\uffff"  # a code point that Unicode leaves to programs for their own use

DELIMITERS = ("\t", ";", ",", "|", " ")  # the first of equals wins: a lone column may hold decimal commas
HEAD_LINES = 1000  # the header must be among these
HEAD_CHARACTERS = 2**20  # or among fewer, if they are long
LONGEST_ROW = 2**21  # characters
BLOCK_CHARACTERS = 2**22  # are split at once
BLOCK_CHARACTERS_A_COLUMN = 2**14  # or so many for each column, so that a wide table's batches are not too short
BAD_QUOTE = 'a quote is never closed, or text follows it, or a cell is over 2 MB; within quotes, a quote is written ""'

PIECE_ROWS = 2**13  # are a task for a thread
GZIP_LEVEL = 1  # digits hardly compress better at higher levels, which take several times as long


class Quoting(enum.Enum):
    """The ways that files use quotes, in the order in which they are tried."""

    STANDARD = enum.auto()  # a cell may be in quotes, and a quote within it is doubled
    LOOSE = enum.auto()  # that quote may have a backslash instead, as from R, and spaces may follow the cell
    NONE = enum.auto()  # a quote is a character like any other


class Syntax(NamedTuple):
    delimiter: str  # a space stands for any number of them
    quoting: Quoting

    def lines(self, text: str) -> list[str]:
        """Return the lines of `text`, as `reader` takes them."""
        text = "\n" + self._standard(text).replace(ESCAPE, 2 * ESCAPE)
        if self.delimiter == " ":
            text = re.sub(r" (?<!  ) *+(?![^\r\n])", "", text)  # spaces at the end of a line start no cell
        elif self.quoting is not Quoting.NONE:
            # The reader skips spaces at the start of a cell, to find the quote in `a, "b"`. Others are the cell's own.
            text = re.sub(rf'([{self.delimiter}\r\n]) (?! *")', rf"\1{ESCAPE} ", text)
        return io.StringIO(text[1:], newline="").readlines()

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> "Reader":
        """Return a `csv` reader of the lines."""
        quote = None if self.quoting is Quoting.NONE else '"'
        skips = quote is not None or self.delimiter == " "
        return csv.reader(
            lines, delimiter=self.delimiter, quotechar=quote, escapechar=ESCAPE, skipinitialspace=skips, strict=strict
        )

    def tidy_columns(self, text: str, width: int) -> list[pa.Array] | None:
        """Return the columns if each line is one row of `width` cells, and None otherwise. Empty cells are null."""
        if text.startswith("\ufeff"):  # PyArrow would drop it from the cell, as a byte order mark
            return None
        content = self._standard(text).encode()
        has_quotes = self.quoting is not Quoting.NONE and b'"' in content
        if has_quotes:
            # PyArrow refuses no quote, wherever it stands.
            cell = rf'([^"{self.delimiter}\r\n]*|"([^"\r\n]|"")*")'
            whole_cells = rf"^({cell}[{self.delimiter}\r\n])*{cell}$"
            if not pc.match_substring_regex(pa.scalar(content), whole_cells).as_py():
                return None
        elif self.delimiter == " ":
            content = _without_padding(content)

        as_typed = {f"f{number}": pa.string() for number in range(width)}
        parsing = ParseOptions(delimiter=self.delimiter, quote_char=has_quotes and '"', ignore_empty_lines=False)
        converting = ConvertOptions(column_types=as_typed, null_values=[""], strings_can_be_null=True)
        try:
            table = read_csv(pa.BufferReader(content), ReadOptions(autogenerate_column_names=True), parsing, converting)
        except pa.ArrowInvalid:
            return None

        columns, beyond = table.columns[:width], table.columns[width:]
        if len(columns) < width or any(cells.null_count < len(cells) for cells in beyond):
            return None
        # An empty line has come back as a row of nulls. Between spaces, padding may have come back as a null.
        with_nulls = [cells.null_count > 0 for cells in columns]
        is_doubtful = any(with_nulls) if self.delimiter == " " else all(with_nulls)
        return None if is_doubtful else [cells.combine_chunks() for cells in columns]

    def _standard(self, text: str) -> str:
        """Return the text with any loose quoting made standard."""
        if self.quoting is not Quoting.LOOSE:
            return text
        spaces_after_cell = rf'"(?<![{self.delimiter}"]") ++(?![^{self.delimiter}\r\n])'
        return re.sub(spaces_after_cell, '"', text).replace('\\"', '""')


def _without_padding(content: bytes) -> bytes:
    """Return the lines with one space between cells, and none at either end."""
    codes = np.frombuffer(b"\n" + content + b"\n", np.uint8)
    for neighbour in 1, -1:
        beside = np.roll(codes, neighbour)
        is_gap = (beside == ord(" ")) | (beside == ord("\n")) | (beside == ord("\r"))
        codes = codes[~(is_gap & (codes == ord(" ")))]
    return codes[1:-1].tobytes()


class Wanted(NamedTuple):
    """The names of the columns asked for, by which the header is found."""

    numbers: list[str]
    covariates: list[str]  # whose cells may be numbers or text

    @property
    def names(self) -> list[str]:
        return self.numbers + self.covariates


class _Row(NamedTuple):
    cells: list[str]
    syntax: Syntax
    lines: range  # those of the file that it takes up, from 0


class _Block(NamedTuple):
    columns: list[pa.Array]
    lines: Sequence[int]  # on which each row starts
    next_line: int
    most_cells: int  # in any row, before short ones were filled


class _BadRow(Exception):
    """A row that cannot be read under one way of quoting. It has the row's line, and the problem."""


def open_text(path: Path, wanted: Wanted, encoding: str, copy: Path) -> Table:
    """Return the table whose header has the `wanted` columns, under the first way of quoting that suits every row."""
    csv.field_size_limit(LONGEST_ROW)
    opener = gzip.open if path.suffix.lower() in GZIP_ENDINGS else open
    failures = []
    for quoting in Quoting:
        try:
            with opener(path, "rt", encoding=encoding, newline="") as file:
                return _load(path, file, wanted, quoting, copy)
        except _BadRow as failure:
            failures.append(failure.args)
        except UnicodeError as error:
            raise ValueError(
                f"{path} is not {encoding} text ({error}): give its encoding, as in --encoding cp1252 or --encoding "
                "utf-16, or if it is a workbook or an archive, save the table as CSV"
            ) from error
        except csv.Error as error:
            raise ValueError(f"{path} has a row of over {LONGEST_ROW >> 20} MB") from error
        except (gzip.BadGzipFile, zlib.error, EOFError):
            with decoding(path, "gzip"):
                raise
    line, problem = max(failures, key=lambda failure: failure[0])  # the way that went furthest is likeliest the file's
    raise ValueError(f"{path}, line {line}: {problem}")


def _load(path: Path, file: TextIO, wanted: Wanted, quoting: Quoting, copy: Path) -> Table:
    """Find the header, copy the cells below it to the scratch file, and return the table that reads them there."""
    start = _whole_lines(file, HEAD_CHARACTERS)
    if "\0" in start.partition("\n")[0]:
        raise UnicodeError("its first line has NUL bytes")
    head = io.StringIO(start.removeprefix("\ufeff"), newline="").readlines()[:HEAD_LINES]
    header = _find_header(path, "".join(head), wanted, quoting)
    check_size(path, len(header.cells), "columns", "leave some out", MOST_COLUMNS)
    if quoting is Quoting.NONE and header.syntax.delimiter in ",;":
        raise _BadRow(0, BAD_QUOTE)  # a CSV needs its quotes, since its cells often hold the delimiter
    try:
        next(header.syntax.reader(header.syntax.lines("".join(head[header.lines.start :]))))
    except csv.Error as error:  # the search for the header forgave bad quotes
        raise _BadRow(header.lines.start + 1, BAD_QUOTE) from error

    file.seek(0)
    for _ in range(header.lines.stop):
        file.readline()
    schema = pa.schema([(name, pa.string()) for name in header.cells])
    lines = []
    line = header.lines.stop + 1
    most_cells = 0
    with pa.OSFile(os.fsencode(copy), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        while text := _whole_lines(file, max(BLOCK_CHARACTERS, len(schema) * BLOCK_CHARACTERS_A_COLUMN)):
            rows = _split(text, file, line, header, wanted)
            writer.write_batch(pa.record_batch(rows.columns, schema))
            lines.append(rows.lines)
            line = rows.next_line
            most_cells = max(most_cells, rows.most_cells)

    def batches(column: int | None) -> Iterator[pa.RecordBatch]:
        only_these = pa.ipc.IpcReadOptions(included_fields=None if column is None else [column])
        with pa.OSFile(os.fsencode(copy)) as source:
            reader = pa.ipc.open_file(source, options=only_these)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    def place(row: int) -> str:
        return f"row {row + 1} (line {next(itertools.islice(itertools.chain(*lines), row, None))})"

    is_from_r = quoting is Quoting.LOOSE and header.syntax.delimiter == " "  # only there does R read backslashes back
    dialect = Dialect(
        delimiter=header.syntax.delimiter if len(header.cells) > 1 else None,
        inner_quote=None if quoting is Quoting.NONE else '\\"' if is_from_r else '""',
        line_end="\r\n" if head[header.lines.stop - 1].endswith("\r\n") else "\n",
        # The output is UTF-8, which a spreadsheet that saves in another encoding recognises only by the mark.
        byte_order_mark=start.startswith("\ufeff") or "é".encode(file.encoding, "ignore") != "é".encode(),
        title=tuple(head[: header.lines.start]),
    )
    table = Table(path, schema, batches, place, dialect)
    if any(name.strip() for name in header.cells[most_cells:]):
        _refuse_shifted_header(table, header, wanted, most_cells)
    return table


def _refuse_shifted_header(table: Table, header: _Row, wanted: Wanted, most_cells: int) -> None:
    """Refuse a header that is longer than every row, if a stray cell in it could have moved names off their numbers."""
    columns = {find_column(table.path, name, header.cells) for name in wanted.names}
    if any(has_number(table, column) for column in set(range(max(columns))) - columns):
        raise ValueError(
            f"{table.path}, line {header.lines.start + 1}: the header has {len(header.cells)} cells and no row has "
            f"more than {most_cells}, so its names may stand over the wrong columns; give it one cell for each column"
        )


def _whole_lines(file: TextIO, characters: int) -> str:
    """Read about so many characters, up to the end of a line."""
    text, rest = file.read(characters), file.readline(LONGEST_ROW + 1)
    if len(rest) > LONGEST_ROW:
        raise csv.Error
    return text + rest


def _split(text: str, file: TextIO, first_line: int, header: _Row, wanted: Wanted) -> _Block:
    """Return the rows that start in `text`. The last may go on in the file."""
    syntax, width = header.syntax, len(header.cells)
    if columns := syntax.tidy_columns(text, width):
        next_line = first_line + len(columns[0])
        return _Block(columns, range(first_line, next_line), next_line, width)

    lines = syntax.lines(text)
    reader = syntax.reader(itertools.chain(lines, itertools.chain.from_iterable(map(syntax.lines, file))))
    every_cell: list[str] = []
    row_lines = array.array("q")
    line = first_line
    most_cells = 0
    try:
        while reader.line_num < len(lines):
            cells = next(reader)
            most_cells = max(most_cells, len(cells))
            next_line = first_line + reader.line_num
            if next_line > line + 1:
                _refuse_merged_rows(cells, line, header, wanted)
            if len(cells) != width:
                cells = _to_width(cells, line, header)
            if cells:
                every_cell += cells
                row_lines.append(line)
            line = next_line
    except csv.Error as error:
        raise _BadRow(line, BAD_QUOTE) from error
    columns = [pa.array([cell or None for cell in every_cell[number::width]], pa.string()) for number in range(width)]
    return _Block(columns, row_lines, line, most_cells)


def _refuse_merged_rows(cells: list[str], line: int, header: _Row, wanted: Wanted) -> None:
    """Refuse a row of several lines if they are rows of data themselves, which two stray quotes have joined."""
    delimiter = header.syntax.delimiter
    unquoted = header.syntax._replace(quoting=Quoting.NONE)
    text = delimiter.join(cell if "\n" in cell or "\r" in cell else cell.replace(delimiter, "_") for cell in cells)
    if sum(_is_data(part, header, wanted) for part in unquoted.reader(unquoted.lines(text))) > 1:
        raise _BadRow(line, 'a quote opens a cell that holds whole rows; a cell that is just a quote is written """"')


def _to_width(cells: list[str], line: int, header: _Row) -> list[str]:
    """Return a short or long row with as many cells as the header, or with none if it is an empty line."""
    width, delimiter = len(header.cells), header.syntax.delimiter
    if width > 1 and len(cells) <= 1 and not "".join(cells).strip():
        return []

    count = f"the row has {len(cells)} cells and the header {width}"
    if any(cells[width:]):
        raise _BadRow(line, f"{count}; a cell that holds {delimiter!r} must be in quotes, and a file has one header")
    if len(cells) < width and delimiter == " ":
        raise _BadRow(line, f"{count}; between spaces, a missing value must be written NA")
    if len(cells) < width and header.syntax.quoting is Quoting.NONE and '"' in "".join(cells):
        raise _BadRow(line, f"{count}, and its quotes do not pair up")
    return cells[:width] + [""] * (width - len(cells))


def _find_header(path: Path, head: str, wanted: Wanted, quoting: Quoting) -> _Row:
    """Return the header among a file's first lines, with a cell added for row names if it lacks one."""
    rows = [row for delimiter in DELIMITERS for row in _head_rows(head, Syntax(delimiter, quoting))]
    if not rows:
        raise ValueError(f"{path} is empty")
    header = _named_header(rows, wanted) or _likeliest_header(rows)
    for name in wanted.names:
        find_column(path, name, header.cells)
    _refuse_table_above(path, header, rows)

    # R's write.table gives row names no cell in the header. Between commas, one more cell may be a decimal comma.
    below = [row.cells for row in rows if row.syntax == header.syntax and row.lines.start >= header.lines.stop]
    has_more = all(len(cells) == len(header.cells) + 1 for cells in below) and any(cells[-1].strip() for cells in below)
    return header._replace(cells=["", *header.cells]) if has_more and header.syntax.delimiter != "," else header


def _refuse_table_above(path: Path, header: _Row, rows: list[_Row]) -> None:
    """Refuse a title that looks like a table: two successive rows of one width, with a number in the second."""
    for first, second in itertools.pairwise(row for row in rows if row.lines.stop <= header.lines.start):
        is_prose = second.syntax.delimiter == " " != header.syntax.delimiter or second.cells[0].startswith("#")
        is_alike = first.syntax == second.syntax and len(first.cells) == len(second.cells)
        is_filled = all(sum(map(bool, row.cells)) >= min(len(header.cells), 2) for row in (first, second))
        is_numeric = any(LIKE_A_NUMBER.fullmatch(cell.strip().lower()) for cell in second.cells)
        if is_alike and is_filled and is_numeric and not is_prose:
            raise ValueError(
                f"{path}, line {header.lines.start + 1}: this header comes after another table, at line "
                f"{first.lines.start + 1}, and a file has one header; split the file, or begin each title line with #"
            )


def _is_data(cells: Sequence[str], header: _Row, wanted: Wanted) -> bool:
    """Return whether the cells fill a row, with a number or a missing value in each column of numbers."""
    under_names = (cells[columns_named(name, header.cells)[0]].strip(' "').lower() for name in wanted.numbers)
    is_full = len(cells) >= len(header.cells)
    return is_full and all(cell in MISSING or LIKE_A_NUMBER.fullmatch(cell) for cell in under_names)


def _head_rows(head: str, syntax: Syntax) -> list[_Row]:
    reader = syntax.reader(syntax.lines(head), strict=False)
    rows = []
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append(_Row(cells, syntax, range(start, reader.line_num)))
        start = reader.line_num
    return rows


def _named_header(rows: list[_Row], wanted: Wanted) -> _Row | None:
    """Return the last row with the wanted names before the first row of data. A title may have those names too."""
    named: list[_Row] = []  # one line, under each delimiter that gives it the names
    for row in sorted(rows, key=lambda row: row.lines.start):
        if all(columns_named(name, row.cells) for name in wanted.names):
            named = [other for other in named if other.lines == row.lines] + [row]
        for header in (header for header in named if header.syntax == row.syntax):
            # A row of data may begin with a row name, and may lack cells at its end except between spaces.
            lacking = [] if row.syntax.delimiter == " " else ["?"] * len(header.cells)
            if _is_data(row.cells + lacking, header, wanted) or _is_data(row.cells[1:], header, wanted):
                return header
    # Spaces part the words of any sentence, so without data below they are no sign of a header.
    return next((header for header in named if header.syntax.delimiter != " "), None)


def _likeliest_header(rows: list[_Row]) -> _Row:
    """Return the first full row under the delimiter that splits the rows most evenly, for a message to list."""
    shapes = Counter((row.syntax, len(row.cells)) for row in rows)
    syntax, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape]))
    alike = [row for row in rows if row.syntax == syntax]
    return next((row for row in alike if sum(map(bool, row.cells)) >= max(width - 1, min(width, 2))), alike[0])


def write_text(table: Table, added: Mapping[str, Estimate], path: Path, decimal_mark: str, keep_title: bool) -> None:
    """Write the table and then the added columns. PyArrow's own writer would quote every string, on one thread."""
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
        return packed(_joined_rows(own + results, dialect))

    top = ("\ufeff" if dialect.byte_order_mark else "") + "".join(dialect.title if keep_title else ())
    names = [pa.array([name or None], pa.string()) for name in (*own_names, *added)]
    with path.open("wb") as file:
        file.write(packed(top.encode() + _joined_rows(names, dialect)))
        for columns in table.batches_with(added):
            starts = range(0, len(columns[0]), PIECE_ROWS)
            pieces = [[cells.slice(start, PIECE_ROWS) for cells in columns] for start in starts]
            tasks.run(piece, pieces, pa.cpu_count(), lambda _, content: file.write(content))


def _exact_text(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return the cells of a column as strings, or refuse them if the strings would not mean the same."""
    if name not in table.not_for_text:
        forms = [cells]
        if getattr(cells.type, "tz", None):  # PyArrow drops the seconds that a zone's offset had before about 1900
            forms.append(cells.cast(pa.timestamp(cells.type.unit, "UTC")))
        for form in forms:
            with contextlib.suppress(OverflowError, ValueError):
                text = as_text(form)
                if _reads_back(text, form):
                    return text
    contents = table.not_for_text.get(name, "a date or time that is infinite or out of range")
    raise Unsupported(f"{table.path}, column {name!r}: {contents} cannot be written as text; convert it to strings")


def _reads_back(text: pa.Array, cells: pa.Array) -> bool:
    """Return whether dates were printed rightly. PyArrow prints one that is out of range as another, or in <...>."""
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return bool(text.cast(cells.type).equals(cells))
    return not (pa.types.is_time(cells.type) and may_hold(text, "<"))


def _dialect(table: Table, suffix: str, decimal_mark: str) -> Dialect:
    """Return the input's dialect, with another delimiter if the output's name calls for one."""
    given = table.dialect or Dialect()
    means_tabs = suffix == ".tsv" or (suffix == ".txt" and given.delimiter != " ")
    if given.delimiter and suffix == ending(table.path) and not means_tabs:
        return given
    delimiter = "\t" if suffix != ".csv" else ";" if decimal_mark == "," else ","
    return given if delimiter == given.delimiter else replace(given, delimiter=delimiter, inner_quote='""')


def _joined_rows(columns: Sequence[pa.Array], dialect: Dialect) -> bytes:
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
