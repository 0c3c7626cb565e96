"""Finding a table's columns by name, and reading them as numbers or labels, from cells as people type them."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._cli.tables.table import Table, as_text, may_hold
from fastnmm._engine import tasks
from fastnmm._types import Floats, Mask

MOST_LISTED = 40  # columns, in a message
# What R, pandas, SQL, spreadsheets, SAS and Stata write for a missing value, in any case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", ".")
FLAGS = "false", "true"  # by their values
SPACES = " \t\u00a0\u202f"  # the last two do not break, and group thousands in French
THOUSANDS_MARK = f"[,'’{SPACES}]"
LIKE_A_NUMBER = re.compile(rf"[+−-]?[.,]?\d[\d\s.,'’{SPACES}]*(e[+-]?\d+)?%?")
NUMBER = (
    r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity"
    rf"|[1-9]\d{{0,2}}({THOUSANDS_MARK}\d{{3}})+(\.\d*)?)$"
)


class Numbers(NamedTuple):
    """One column, read with one decimal mark."""

    values: Floats  # NaN where a cell is missing, or is no number
    unread: Mask  # where it is no number
    is_percent: Mask


class Column(NamedTuple):
    table: Table
    number: int

    def parts(self) -> Iterator[pa.Array]:
        return (batch[0] for batch in self.table.batches(self.number))

    def refuse(self, is_bad: Mask, problem: str) -> None:
        """Refuse the first bad cell, if there is one, and say where it is."""
        table, number = self
        if is_bad.any():
            row = int(is_bad.argmax())
            name, cell = table.schema.names[number], as_text(table.cells_of(row)[number])[0].as_py() or ""
            raise ValueError(f"{table.path}, {table.place(row)}, column {name!r}: {cell!r:.60} {problem}")

    def has_number(self) -> bool:
        """Return whether any cell is a number, with either decimal mark."""
        whole_cell = f"(?i)^{LIKE_A_NUMBER.pattern}$"
        return any(pc.match_substring_regex(_trimmed(cells), whole_cell).true_count for cells in self.parts())

    def holds_labels(self) -> bool:
        """Return whether a covariate is a category. Text among numbers is more likely a slip, so that makes none."""
        field = self.table.schema.field(self.number)
        # Of categories that are numbers, only pandas' metadata tells.
        described = (self.table.schema.pandas_metadata or {}).get("columns", ())
        kinds = [entry["pandas_type"] for entry in described if entry.get("field_name") == field.name]
        return pa.types.is_dictionary(field.type) or "categorical" in kinds or not self.has_number()

    def labels(self) -> "pa.DictionaryArray | Floats":
        """Return categories, or 1 and 0 for TRUE and FALSE. `NA` is a label: it may name a region."""
        parts = [pc.if_else(pc.equal(text, ""), None, text).dictionary_encode() for text in map(_trimmed, self.parts())]
        labels = pa.chunked_array(parts, pa.dictionary(pa.int32(), pa.string())).combine_chunks()
        words = pc.ascii_lower(labels.dictionary)
        if pc.is_in(words, pa.array([*FLAGS, *MISSING])).false_count:
            return labels
        flags = pc.index_in(words, pa.array(FLAGS)).take(labels.indices)
        return flags.cast(pa.float64()).to_numpy(zero_copy_only=False)

    def numbers(self, mark: str) -> Numbers:
        parts = [_parsed(cells, mark) for cells in self.parts()]
        values = pa.chunked_array([values for values, _ in parts], pa.float64())
        is_percent = pa.chunked_array([signs for _, signs in parts], pa.bool_()).to_numpy()
        return Numbers(np.require(values.to_numpy(), requirements="W"), values.is_null().to_numpy(), is_percent)


def columns_named(name: str, names: Sequence[str]) -> list[int]:
    """Return the numbers of the columns with this name. Case and spacing are ignored unless one matches exactly."""
    exact = [number for number, candidate in enumerate(names) if candidate == name]
    wanted = _loosely(name)
    return exact or [number for number, candidate in enumerate(names) if _loosely(candidate) == wanted]


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(' "')


def find_column(path: Path, name: str, names: Sequence[str]) -> int:
    """Return the number of the column that the user means."""
    numbers = columns_named(name, names)
    if not numbers:
        listed = ", ".join(f"{candidate!r:.60}" for candidate in names[:MOST_LISTED])
        others = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
        raise ValueError(f"{path} has no column {name!r}; its columns are {listed}{others}")
    if len(numbers) > 1:
        places = " and ".join(str(number + 1) for number in numbers)
        raise ValueError(f"{path} has more than one column named {name!r}, numbers {places}: rename one")
    return numbers[0]


def read_numbers(columns: Sequence[Column], decimal_mark: str | None) -> tuple[list[Numbers], str]:
    """Return these columns and their decimal mark. Unless it is given, that is the one that reads more cells."""
    usual_mark, other_mark = ",." if columns[0].table.dialect.delimiter == ";" else ".,"
    usual = tasks.collect(lambda column: column.numbers(decimal_mark or usual_mark), columns, pa.cpu_count())
    typed = (as_text(cells) for column in columns for cells in column.parts() if not _is_numeric(cells))
    if decimal_mark or not any(may_hold(text, other_mark) for text in typed):
        return usual, decimal_mark or usual_mark

    other = tasks.collect(lambda column: column.numbers(other_mark), columns, pa.cpu_count())
    failures, other_failures = (sum(numbers.unread.sum() for numbers in reading) for reading in (usual, other))
    if other_failures < failures:
        return other, other_mark
    if not other_failures:  # every cell is a number both ways, as 1,234 is, so the two must agree
        problem = "may have a decimal mark or a thousands mark: give --decimal . or --decimal ,"
        for column, first, second in zip(columns, usual, other, strict=True):
            column.refuse((first.values != second.values) & ~np.isnan(first.values), problem)
    return usual, usual_mark


def _trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(as_text(cells), SPACES + '"')


def _is_numeric(cells: pa.Array) -> bool:
    return bool(pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_decimal(cells.type))


def _parsed(cells: pa.Array, mark: str) -> tuple[pa.Array, pa.Array]:
    """Return the cells as floats, and which have a percent sign. A missing cell is NaN, and any other text is null."""
    no_signs = pa.repeat(False, len(cells))
    if _is_numeric(cells):
        stored = as_text(cells) if pa.types.is_decimal(cells.type) else cells  # a direct cast may round wrongly
        return stored.cast(pa.float64(), safe=False).fill_null(np.nan), no_signs

    text = pc.ascii_lower(_trimmed(cells))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
    if mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "'"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):  # what follows is several times slower, and is seldom needed
        return text.cast(pa.float64()).fill_null(np.nan), no_signs

    plain = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), f"[{SPACES}]*%$", "")
    ungrouped = pc.replace_substring_regex(plain, THOUSANDS_MARK, "")
    values = pc.if_else(pc.match_substring_regex(plain, NUMBER), ungrouped, None).cast(pa.float64())
    return pc.if_else(text.is_null(), np.nan, values), pc.ends_with(text, "%").fill_null(False)
