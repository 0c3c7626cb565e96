"""Reading a table in text.

The header is the row that has the columns asked for, which shows the delimiter too. The rows below it are split into
cells once, into a scratch file from which they are then read in batches. Python's `csv` defines how they are split, and
PyArrow does it far quicker where rows are tidy.
"""

import array
import csv
import enum
import gzip
import io
import itertools
import os
import re
import zlib
from _csv import Reader
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from fastnmm._cli.errors import check_size, decoding
from fastnmm._cli.tables.columns import LIKE_A_NUMBER, MISSING, Column, columns_named, find_column
from fastnmm._cli.tables.table import GZIP_ENDINGS, MOST_COLUMNS, Dialect, Table

ESCAPE = "\uffff"  # a code point that Unicode leaves to programs for their own use
DELIMITERS = ("\t", ";", ",", "|", " ")  # the first of equals wins: a lone column may hold decimal commas
HEAD_LINES = 1000  # the header must be among these
HEAD_CHARACTERS = 2**20  # or among fewer, if they are long
LONGEST_ROW = 2**21  # characters
BLOCK_CHARACTERS = 2**22  # are split at once
BLOCK_CHARACTERS_A_COLUMN = 2**14  # or so many for each column, so that a wide table's batches are not too short
BAD_QUOTE = 'a quote is never closed, or text follows it, or a cell is over 2 MB; within quotes, a quote is written ""'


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

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> Reader:
        """Return a `csv` reader of the lines."""
        quote = None if self.quoting is Quoting.NONE else '"'
        skips = quote is not None or self.delimiter == " "
        return csv.reader(
            lines, delimiter=self.delimiter, quotechar=quote, escapechar=ESCAPE, skipinitialspace=skips, strict=strict
        )

    def head_rows(self, head: str) -> Iterator["_Row"]:
        """Yield the rows that are not empty, and forgive bad quotes."""
        reader = self.reader(self.lines(head), strict=False)
        start = 0
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(cells, self, range(start, reader.line_num))
            start = reader.line_num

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


class _Row(NamedTuple):
    cells: list[str]
    syntax: Syntax
    lines: range  # those of the file that it takes up, from 0


class _BadRow(csv.Error):
    """A row that cannot be read under one way of quoting."""


class TextTable(Table):
    """The table whose header has the `names`, under the first way of quoting that suits every row."""

    def __init__(self, path: Path, names: list[str], numbers: list[str], encoding: str, copy: Path) -> None:
        self.path = path
        self.names = names
        self.numbers = numbers  # those of the names whose cells must be numbers
        self.copy = os.fsencode(copy)
        csv.field_size_limit(LONGEST_ROW)
        opener = gzip.open if path.suffix.lower() in GZIP_ENDINGS else open
        failures = []
        for quoting in Quoting:
            self.line = 0  # which is being read, from 1
            try:
                with opener(path, "rt", encoding=encoding, newline="") as file:
                    self._read_header(file, quoting)
                    self._copy_rows(file)
                return
            except csv.Error as error:
                failures.append((self.line, error if isinstance(error, _BadRow) else BAD_QUOTE))
            except UnicodeError as error:
                raise ValueError(
                    f"{path} is not {encoding} text ({error}): give its encoding, as in --encoding cp1252 or "
                    "--encoding utf-16, or if it is a workbook or an archive, save the table as CSV"
                ) from error
            except (gzip.BadGzipFile, zlib.error, EOFError):
                with decoding(path, "gzip"):
                    raise
        line, problem = max(failures, key=lambda failure: failure[0])  # the way that went furthest is the likeliest
        raise ValueError(f"{path}, line {line}: {problem}")

    def batches(self, column: int | None) -> Iterator[pa.RecordBatch]:
        only_these = pa.ipc.IpcReadOptions(included_fields=None if column is None else [column])
        with pa.OSFile(self.copy) as source:
            reader = pa.ipc.open_file(source, options=only_these)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    def place(self, row: int) -> str:
        return f"row {row + 1} (line {next(itertools.islice(itertools.chain(*self.starts), row, None))})"

    def _whole_lines(self, file: TextIO, characters: int) -> str:
        """Read about so many characters, up to the end of a line."""
        text, rest = file.read(characters), file.readline(LONGEST_ROW + 1)
        if len(rest) > LONGEST_ROW:
            raise ValueError(f"{self.path} has a row of over {LONGEST_ROW >> 20} MB")
        return text + rest

    def _read_header(self, file: TextIO, quoting: Quoting) -> None:
        start = self._whole_lines(file, HEAD_CHARACTERS)
        if "\0" in start.partition("\n")[0]:
            raise UnicodeError("its first line has NUL bytes")
        head = io.StringIO(start.removeprefix("\ufeff"), newline="").readlines()[:HEAD_LINES]
        self.header = self._find_header("".join(head), quoting)
        cells, syntax, lines = self.header
        check_size(self.path, len(cells), "columns", "leave some out", MOST_COLUMNS)
        if quoting is Quoting.NONE and syntax.delimiter in ",;":
            raise csv.Error  # a CSV needs its quotes, since its cells often hold the delimiter
        self.line = lines.start + 1
        next(syntax.reader(syntax.lines("".join(head[lines.start :]))))  # the search for it forgave bad quotes

        # The output is UTF-8, which a spreadsheet that saves in another encoding recognises only by the mark.
        needs_mark = start.startswith("\ufeff") or "é".encode(file.encoding, "ignore") != "é".encode()
        is_from_r = quoting is Quoting.LOOSE and syntax.delimiter == " "  # only there does R read backslashes back
        self.schema = pa.schema([(name, pa.string()) for name in cells])
        self.dialect = Dialect(
            delimiter=syntax.delimiter if len(cells) > 1 else None,
            inner_quote=None if quoting is Quoting.NONE else '\\"' if is_from_r else '""',
            line_end="\r\n" if head[lines.stop - 1].endswith("\r\n") else "\n",
            byte_order_mark="\ufeff" if needs_mark else "",
            title=head[: lines.start],
        )

    def _find_header(self, head: str, quoting: Quoting) -> _Row:
        """Return the header among a file's first lines, with a cell added for row names if it lacks one."""
        rows = [row for delimiter in DELIMITERS for row in Syntax(delimiter, quoting).head_rows(head)]
        if not rows:
            raise ValueError(f"{self.path} is empty")
        header = self._named_header(rows) or _likeliest_header(rows)
        for name in self.names:
            find_column(self.path, name, header.cells)
        self._refuse_table_above(header, rows)

        # R's write.table gives row names no cell in the header. Between commas, one more cell may be a decimal comma.
        below = [row.cells for row in rows if row.syntax == header.syntax and row.lines.start >= header.lines.stop]
        has_more = {len(cells) for cells in below} == {len(header.cells) + 1} and any(row[-1].strip() for row in below)
        return header._replace(cells=["", *header.cells]) if has_more and header.syntax.delimiter != "," else header

    def _named_header(self, rows: list[_Row]) -> _Row | None:
        """Return the last row with the wanted names before the first row of data. A title may have those names too."""
        named: list[_Row] = []  # one line, under each delimiter that gives it the names
        for row in sorted(rows, key=lambda row: row.lines.start):
            if all(columns_named(name, row.cells) for name in self.names):
                named = [other for other in named if other.lines == row.lines] + [row]
            for header in (header for header in named if header.syntax == row.syntax):
                # A row of data may begin with a row name, and may lack cells at its end except between spaces.
                lacking = [] if row.syntax.delimiter == " " else ["?"] * len(header.cells)
                if self._is_data(row.cells + lacking, header) or self._is_data(row.cells[1:], header):
                    return header
        # Spaces part the words of any sentence, so without data below they are no sign of a header.
        return next((header for header in named if header.syntax.delimiter != " "), None)

    def _is_data(self, cells: Sequence[str], header: _Row) -> bool:
        """Return whether the cells fill a row, with a number or a missing value in each column of numbers."""
        under_names = (cells[columns_named(name, header.cells)[0]].strip(' "').lower() for name in self.numbers)
        is_full = len(cells) >= len(header.cells)
        return is_full and all(cell in MISSING or LIKE_A_NUMBER.fullmatch(cell) for cell in under_names)

    def _refuse_table_above(self, header: _Row, rows: list[_Row]) -> None:
        """Refuse a title that looks like a table: two successive rows of one width, with a number in the second."""
        for first, second in itertools.pairwise(row for row in rows if row.lines.stop <= header.lines.start):
            is_prose = second.syntax.delimiter == " " != header.syntax.delimiter or second.cells[0].startswith("#")
            is_alike = first.syntax == second.syntax and len(first.cells) == len(second.cells)
            is_filled = all(sum(map(bool, row.cells)) >= min(len(header.cells), 2) for row in (first, second))
            is_numeric = any(LIKE_A_NUMBER.fullmatch(cell.strip().lower()) for cell in second.cells)
            if is_alike and is_filled and is_numeric and not is_prose:
                raise ValueError(
                    f"{self.path}, line {header.lines.start + 1}: this header comes after another table, at line "
                    f"{first.lines.start + 1}, and a file has one header; split it, or begin each title line with #"
                )

    def _copy_rows(self, file: TextIO) -> None:
        """Copy the cells below the header to the scratch file."""
        cells, _, lines = self.header
        file.seek(0)
        for _ in range(lines.stop):
            file.readline()
        self.line = lines.stop + 1
        self.starts: list[Sequence[int]] = []  # the line on which each row starts, for each block
        self.most_cells = 0  # in any row, before short ones were filled
        with pa.OSFile(self.copy, "wb") as sink, pa.ipc.new_file(sink, self.schema) as writer:
            while text := self._whole_lines(file, max(BLOCK_CHARACTERS, len(cells) * BLOCK_CHARACTERS_A_COLUMN)):
                writer.write_batch(pa.record_batch(self._split(text, file), self.schema))

        # If the header is longer than every row, a stray cell in it could have moved names off their numbers.
        named = {find_column(self.path, name, cells) for name in self.names}
        passed_over = (Column(self, number) for number in set(range(max(named))) - named)
        if "".join(cells[self.most_cells :]).strip() and any(column.has_number() for column in passed_over):
            raise ValueError(
                f"{self.path}, line {lines.start + 1}: the header has {len(cells)} cells and no row has more than "
                f"{self.most_cells}, so its names may stand over the wrong columns; give it one cell for each column"
            )

    def _split(self, text: str, file: TextIO) -> list[pa.Array]:
        """Return the columns of the rows that start in `text`. The last may go on in the file."""
        syntax, width = self.header.syntax, len(self.schema)
        first_line = self.line
        if columns := syntax.tidy_columns(text, width):
            self.line += len(columns[0])
            self.starts.append(range(first_line, self.line))
            self.most_cells = width
            return columns

        lines = syntax.lines(text)
        reader = syntax.reader(itertools.chain(lines, itertools.chain.from_iterable(map(syntax.lines, file))))
        every_cell: list[str] = []
        starts = array.array("q")
        while reader.line_num < len(lines):
            cells = next(reader)
            self.most_cells = max(self.most_cells, len(cells))
            if first_line + reader.line_num > self.line + 1:
                self._refuse_merged_rows(cells)
            if len(cells) != width:
                cells = self._to_width(cells)
            if cells:
                every_cell += cells
                starts.append(self.line)
            self.line = first_line + reader.line_num
        self.starts.append(starts)
        return [pa.array([cell or None for cell in every_cell[number::width]], pa.string()) for number in range(width)]

    def _refuse_merged_rows(self, cells: list[str]) -> None:
        """Refuse a row of several lines if they are rows of data themselves, which two stray quotes have joined."""
        delimiter = self.header.syntax.delimiter
        unquoted = Syntax(delimiter, Quoting.NONE)
        text = delimiter.join(cell if "\n" in cell or "\r" in cell else cell.replace(delimiter, "_") for cell in cells)
        if sum(self._is_data(part, self.header) for part in unquoted.reader(unquoted.lines(text))) > 1:
            raise _BadRow('a quote opens a cell that holds whole rows; a cell that is just a quote is written """"')

    def _to_width(self, cells: list[str]) -> list[str]:
        """Return a short or long row with as many cells as the header, or with none if it is an empty line."""
        width = len(self.schema)
        delimiter, quoting = self.header.syntax
        if width > 1 and len(cells) <= 1 and not "".join(cells).strip():
            return []

        count = f"the row has {len(cells)} cells and the header {width}"
        if any(cells[width:]):
            raise _BadRow(f"{count}; a cell that holds {delimiter!r} must be in quotes, and a file has one header")
        if len(cells) < width and delimiter == " ":
            raise _BadRow(f"{count}; between spaces, a missing value must be written NA")
        if len(cells) < width and quoting is Quoting.NONE and '"' in "".join(cells):
            raise _BadRow(f"{count}, and its quotes do not pair up")
        return cells[:width] + [""] * (width - len(cells))


def _likeliest_header(rows: list[_Row]) -> _Row:
    """Return the first full row under the delimiter that splits the rows most evenly, for a message to list."""
    shapes = Counter((row.syntax, len(row.cells)) for row in rows)
    syntax, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape]))
    alike = [row for row in rows if row.syntax == syntax]
    return next((row for row in alike if sum(map(bool, row.cells)) >= max(width - 1, min(width, 2))), alike[0])
