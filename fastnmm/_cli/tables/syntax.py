"""Splitting text into cells. Python's `csv` defines how, and PyArrow does it far quicker where rows are tidy."""

import csv
import enum
import io
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

if TYPE_CHECKING:
    from _csv import Reader

ESCAPE = "\uffff"  # a code point that Unicode leaves to programs for their own use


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
