"""Reading a text table. It is split into cells once, into a scratch file from which it is then read in batches."""

import array
import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from fastnmm._cli.errors import decoding
from fastnmm._cli.tables.header import Row, find_header, is_data
from fastnmm._cli.tables.syntax import Quoting
from fastnmm._cli.tables.table import GZIP_ENDINGS, Dialect, Table, require_narrow

HEAD_LINES = 1000  # the header must be among these
HEAD_CHARACTERS = 2**20  # or among fewer, if they are long
LONGEST_ROW = 2**21  # characters
BLOCK_CHARACTERS = 2**22  # are split at once
BLOCK_CHARACTERS_A_COLUMN = 2**14  # or so many for each column, so that a wide table's batches are not too short
BAD_QUOTE = 'a quote is never closed, or text follows it, or a cell is over 2 MB; within quotes, a quote is written ""'

Block = tuple[list[pa.Array], Sequence[int], int]  # its columns, the line on which each row starts, and the next line


class _BadRow(Exception):
    """A row that cannot be read under one way of quoting. It has the row's line, and the problem."""


def open_text(path: Path, wanted: Sequence[str], encoding: str, copy: Path) -> Table:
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


def _load(path: Path, file: TextIO, wanted: Sequence[str], quoting: Quoting, copy: Path) -> Table:
    """Find the header, copy the cells below it to the scratch file, and return the table that reads them there."""
    start = _whole_lines(file, HEAD_CHARACTERS)
    if "\0" in start.partition("\n")[0]:
        raise UnicodeError("its first line has NUL bytes")
    head = io.StringIO(start.removeprefix("\ufeff"), newline="").readlines()[:HEAD_LINES]
    header = find_header(path, "".join(head), wanted, quoting)
    require_narrow(path, len(header.cells))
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
    with pa.OSFile(str(copy), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        while text := _whole_lines(file, max(BLOCK_CHARACTERS, len(schema) * BLOCK_CHARACTERS_A_COLUMN)):
            columns, row_lines, line = _split(text, file, line, header, wanted)
            writer.write_batch(pa.record_batch(columns, schema))
            lines.append(row_lines)

    def batches(column: int | None) -> Iterator[pa.RecordBatch]:
        only_these = pa.ipc.IpcReadOptions(included_fields=None if column is None else [column])
        with pa.OSFile(str(copy)) as source:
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
    return Table(path, schema, batches, place, dialect)


def _whole_lines(file: TextIO, characters: int) -> str:
    """Return so many more characters of the file, and the rest of the line in which they end."""
    text, rest = file.read(characters), file.readline(LONGEST_ROW + 1)
    if len(rest) > LONGEST_ROW:
        raise csv.Error
    return text + rest


def _split(text: str, file: TextIO, first_line: int, header: Row, wanted: Sequence[str]) -> Block:
    """Return the rows that start in `text`. The last may go on in the file."""
    syntax, width = header.syntax, len(header.cells)
    if columns := syntax.tidy_columns(text, width):
        next_line = first_line + len(columns[0])
        return columns, range(first_line, next_line), next_line

    lines = syntax.lines(text)
    reader = syntax.reader(itertools.chain(lines, itertools.chain.from_iterable(map(syntax.lines, file))))
    every_cell: list[str] = []
    row_lines = array.array("q")
    line = first_line
    try:
        while reader.line_num < len(lines):
            cells = next(reader)
            next_line = first_line + reader.line_num
            if next_line > line + 1:
                _refuse_merged_rows(cells, line, header, wanted)
            if len(cells) != width:
                cells = _fitted(cells, line, header)
            if cells:
                every_cell += cells
                row_lines.append(line)
            line = next_line
    except csv.Error as error:
        raise _BadRow(line, BAD_QUOTE) from error
    columns = [pa.array([cell or None for cell in every_cell[number::width]], pa.string()) for number in range(width)]
    return columns, row_lines, line


def _refuse_merged_rows(cells: list[str], line: int, header: Row, wanted: Sequence[str]) -> None:
    """Refuse a row of several lines if they are rows of data themselves, which two stray quotes have joined."""
    delimiter = header.syntax.delimiter
    unquoted = header.syntax._replace(quoting=Quoting.NONE)
    text = delimiter.join(cell if "\n" in cell or "\r" in cell else cell.replace(delimiter, "_") for cell in cells)
    if sum(is_data(part, header, wanted) for part in unquoted.reader(unquoted.lines(text))) > 1:
        raise _BadRow(line, 'a quote opens a cell that holds whole rows; a cell that is just a quote is written """"')


def _fitted(cells: list[str], line: int, header: Row) -> list[str]:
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
