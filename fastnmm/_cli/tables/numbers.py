"""Columns of numbers or of labels, from cells as people type them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._cli.tables.table import Table, as_text, may_hold
from fastnmm._engine import tasks
from fastnmm._types import Floats, Mask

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


def has_number(table: Table, column: int) -> bool:
    """Return whether any cell of a column is a number, with either decimal mark."""
    whole_cell = f"(?i)^{LIKE_A_NUMBER.pattern}$"
    return any(pc.match_substring_regex(text, whole_cell).true_count for text in _trimmed(table, column))


def read_labels(table: Table, column: int) -> "pa.DictionaryArray | Floats":
    """Return a column as categories, or as 1 and 0 if it is TRUE and FALSE. `NA` is a label: it may name a region."""
    parts = [pc.if_else(pc.equal(text, ""), None, text).dictionary_encode() for text in _trimmed(table, column)]
    labels = pa.chunked_array(parts, pa.dictionary(pa.int32(), pa.string())).combine_chunks()
    words = pc.ascii_lower(labels.dictionary)
    if pc.is_in(words, pa.array([*FLAGS, *MISSING])).false_count:
        return labels
    return pc.index_in(words, pa.array(FLAGS)).take(labels.indices).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _trimmed(table: Table, column: int) -> Iterator[pa.Array]:
    return (pc.utf8_trim(as_text(batch[0]), SPACES + '"') for batch in table.batches(column))


def read_numbers(table: Table, columns: Sequence[int], decimal_mark: str | None) -> tuple[list[Numbers], str]:
    """Return these columns and their decimal mark. Unless it is given, that is the one that reads more cells."""
    usual_mark, other_mark = ",." if table.dialect and table.dialect.delimiter == ";" else ".,"

    def read_with(mark: str) -> list[Numbers]:
        return tasks.collect(lambda column: _numbers(table, column, mark), columns, pa.cpu_count())

    usual = read_with(decimal_mark or usual_mark)
    every_part = (batch[0] for column in columns for batch in table.batches(column) if not _is_numeric(batch[0]))
    if decimal_mark or not any(may_hold(as_text(cells), other_mark) for cells in every_part):
        return usual, decimal_mark or usual_mark

    other = read_with(other_mark)
    failures, other_failures = (sum(numbers.unread.sum() for numbers in reading) for reading in (usual, other))
    if other_failures < failures:
        return other, other_mark
    if not other_failures:  # every cell is a number both ways, as 1,234 is, so the two must agree
        problem = "may have a decimal mark or a thousands mark: give --decimal . or --decimal ,"
        for column, first, second in zip(columns, usual, other, strict=True):
            table.refuse(column, (first.values != second.values) & ~np.isnan(first.values), problem)
    return usual, usual_mark


def _numbers(table: Table, column: int, mark: str) -> Numbers:
    parts = [_parsed(batch[0], mark) for batch in table.batches(column)]
    values = pa.chunked_array([values for values, _ in parts], pa.float64())
    is_percent = pa.chunked_array([signs for _, signs in parts], pa.bool_())
    return Numbers(np.require(values.to_numpy(), requirements="W"), values.is_null().to_numpy(), is_percent.to_numpy())


def _is_numeric(cells: pa.Array) -> bool:
    return bool(pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_decimal(cells.type))


def _parsed(cells: pa.Array, mark: str) -> tuple[pa.Array, pa.Array]:
    """Return the cells as floats, and which have a percent sign. A missing cell is NaN, and any other text is null."""
    no_signs = pa.repeat(False, len(cells))
    if _is_numeric(cells):
        stored = as_text(cells) if pa.types.is_decimal(cells.type) else cells  # a direct cast may round wrongly
        return stored.cast(pa.float64(), safe=False).fill_null(np.nan), no_signs

    text = pc.ascii_lower(pc.utf8_trim(as_text(cells), SPACES + '"'))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
    if mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "'"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):  # what follows is several times slower, and is seldom needed
        return text.cast(pa.float64()).fill_null(np.nan), no_signs

    plain = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), f"[{SPACES}]*%$", "")
    ungrouped = pc.replace_substring_regex(plain, THOUSANDS_MARK, "")
    values = pc.if_else(pc.match_substring_regex(plain, NUMBER), ungrouped, None).cast(pa.float64())
    return pc.if_else(text.is_null(), np.nan, values), pc.ends_with(text, "%").fill_null(False)
