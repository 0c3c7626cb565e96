"""CSV and TSV files. Python decodes the rows into a scratch file, from which DuckDB reads each cell as text."""

import contextlib
import csv
import functools
import glob
import gzip
import itertools
import uuid
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fastnmm._cli.errors import decoding
from fastnmm._cli.tables.database import Database, literal
from fastnmm._cli.tables.header import Row, find_header
from fastnmm._cli.tables.kinds import kind_of
from fastnmm._cli.tables.table import Dialect, Table, column, require_narrow

BYTE_ORDER_MARK = "\ufeff"
HEAD_LINES = 1000  # the header must be among these
HEAD_CHARACTERS = 2**20  # or fewer lines, if they are long
LONGEST_ROW = 2**21  # bytes, as in DuckDB
COPIED_AT_ONCE = 2**20  # characters


@dataclass(frozen=True)
class _File:
    path: Path
    encoding: str

    @contextlib.contextmanager
    def open(self, newline: str | None = "") -> Iterator[IO[str]]:
        opener = gzip.open if kind_of(self.path).gzipped else open
        try:
            with opener(self.path, "rt", encoding=self.encoding, newline=newline) as file:
                yield file
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not {self.encoding} text ({error}): give its encoding, as in --encoding cp1252 or "
                "--encoding utf-16"
            ) from error
        except (gzip.BadGzipFile, zlib.error, EOFError):
            with decoding(self.path, "gzip"):
                raise

    def records(self, header: Row) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header that DuckDB reads, with the number of its first line. Slow, and for messages."""
        with self.open() as file:
            lines = itertools.islice(file, header.lines.stop, None)
            reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
            line = header.lines.stop + 1
            try:
                for cells in reader:
                    is_blank = cells in ([], [""]) and len(header.cells) > 1
                    if not is_blank:
                        yield line, cells
                    line = header.lines.stop + reader.line_num + 1
            except csv.Error as error:
                raise ValueError(
                    f"{self.path}, line {line}: a quote is never closed, or text follows it, or a cell is over "
                    f'{LONGEST_ROW >> 20} MB ({error}); a quote within a quoted cell is written ""'
                ) from error


def open_text(database: Database, path: Path, wanted: Sequence[str], encoding: str, scratch: Path) -> Table:
    """The table whose header has the `wanted` columns."""
    csv.field_size_limit(LONGEST_ROW)
    source = _File(path, encoding)
    with source.open() as file:
        head = file.readlines(HEAD_CHARACTERS)[:HEAD_LINES] or [""]
    is_marked = head[0].startswith(BYTE_ORDER_MARK)
    head[0] = head[0].removeprefix(BYTE_ORDER_MARK)
    if "\0" in head[0]:
        raise ValueError(f"{path} is not {encoding} text, as its first line has NUL bytes: try --encoding utf-16")

    try:
        header = find_header(path, head, wanted)
    except csv.Error as error:
        raise ValueError(f"{path} has a cell of over {LONGEST_ROW >> 20} MB") from error
    require_narrow(path, len(header.cells))

    dialect = Dialect(
        delimiter=header.delimiter if len(header.cells) > 1 else None,
        line_end="\r\n" if head[header.lines.stop - 1].endswith("\r\n") else "\n",
        # The output is UTF-8, which a spreadsheet that saves in another encoding recognises only by the mark.
        byte_order_mark=is_marked or not _is_utf_8(encoding),
        title="".join(head[: header.lines.start]),
    )
    return Table(
        path=path,
        database=database,
        rows=_load(database, source, header, scratch / "rows"),
        names=header.cells,
        types=["VARCHAR"] * len(header.cells),
        place=functools.partial(_place, source, header),
        dialect=dialect,
    )


def _is_utf_8(encoding: str) -> bool:
    return "é".encode(encoding, "ignore") == "é".encode()


def _load(database: Database, source: _File, header: Row, copy: Path) -> str:
    """Copy the rows to where DuckDB can read them, check that it reads them all, and return the SQL for them."""
    import duckdb

    # After a quote that is never closed, DuckDB drops the rest of a file without a word. Then it misses this last row.
    end_mark = uuid.uuid4().hex
    reader = _reader(copy, header)

    # DuckDB takes one kind of line end in a file. Making them alike changes those in cells too, so it is second.
    for newline in ("", None):
        _copy_rows(source, header, copy, newline, end_mark)
        with contextlib.suppress(duckdb.InvalidInputException):
            if database.execute(f"SELECT count(*) FROM {reader} WHERE c0 = '{end_mark}'").fetchall() == [(1,)]:
                return f"(FROM {reader} WHERE c0 IS DISTINCT FROM '{end_mark}' AND {_is_not_blank(header)})"
        _refuse_bad_row(source, header)
    raise ValueError(f"{source.path} has a row of over {LONGEST_ROW >> 20} MB, or quotes that do not pair up")


def _copy_rows(source: _File, header: Row, copy: Path, newline: str | None, end_mark: str) -> None:
    with source.open(newline) as file, copy.open("w", encoding="utf-8", newline="") as target:
        last_of_header = list(itertools.islice(file, header.lines.stop))[-1]
        line_end = last_of_header[len(last_of_header.rstrip("\r\n")) :] or "\n"
        # DuckDB takes the kind of line end from the first that it meets, even in a cell.
        target.write(f"header{line_end}")

        ends_a_line = True
        while text := file.read(COPIED_AT_ONCE):
            target.write(text)
            ends_a_line = text[-1] in "\r\n"
        target.write(("" if ends_a_line else line_end) + end_mark + line_end)


def _reader(copy: Path, header: Row) -> str:
    columns = ", ".join(f"{column(number)}: 'VARCHAR'" for number in range(len(header.cells)))
    return f"""read_csv(
        {literal(glob.escape(str(copy)))}, columns = {{{columns}}}, delim = {literal(header.delimiter)}, quote = '"',
        escape = '"', header = true, auto_detect = false, hive_partitioning = false, allow_quoted_nulls = false,
        null_padding = true, parallel = false, max_line_size = {LONGEST_ROW}
    )"""


def _is_not_blank(header: Row) -> str:
    """SQL that passes over a line of spaces. DuckDB passes over empty lines, but for a lone column's empty cells."""
    others = ", ".join(map(column, range(1, len(header.cells))))
    return f"NOT (coalesce(c0 <> '' AND trim(c0) = '', false) AND coalesce({others}) IS NULL)" if others else "true"


def _refuse_bad_row(source: _File, header: Row) -> None:
    width = len(header.cells)
    for line, cells in source.records(header):
        if any(cells[width:]):
            raise ValueError(
                f"{source.path}, line {line}: the row has {len(cells)} cells and the header {width}; a cell that "
                f"holds {header.delimiter!r} must be in quotes"
            )


def _place(source: _File, header: Row, row: int) -> str:
    with contextlib.suppress(ValueError):  # Python's reader is stricter about spaces after a quote
        for line, _ in itertools.islice(source.records(header), row, None):
            return f"row {row + 1} (line {line})"
    return f"row {row + 1}"
