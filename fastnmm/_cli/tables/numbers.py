"""Columns of numbers, from cells as people type them."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnmm._cli.tables.table import Table, as_text, may_hold
from fastnmm._engine import tasks
from fastnmm._types import Floats, Mask

# What R, pandas, SQL, spreadsheets, SAS and Stata write for a missing value, in any case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", ".")
SPACES = " \t\u00a0\u202f"  # the last two do not break, and group thousands in French
THOUSANDS_MARK = f"[,'’{SPACES}]"
NUMBER = (
    r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity"
    rf"|[1-9]\d{{0,2}}({THOUSANDS_MARK}\d{{3}})+(\.\d*)?)$"
)


class Numbers(NamedTuple):
    columns: Sequence[Floats]  # NaN where a cell is missing, or is no number
    unread: Sequence[Mask]  # where it is no number
    decimal_mark: str


def read_numbers(table: Table, columns: Sequence[int], decimal_mark: str | None) -> Numbers:
    """Return the values in these columns. Without a `decimal_mark`, the one that makes more cells numbers is meant."""
    usual_mark, other_mark = ",." if table.dialect.delimiter == ";" else ".,"
    numbers = _read(table, columns, decimal_mark or usual_mark)
    every_part = (batch[0] for column in columns for batch in table.batches(column) if not _is_numeric(batch[0]))
    if not decimal_mark and any(may_hold(as_text(cells), other_mark) for cells in every_part):
        other = _read(table, columns, other_mark)
        failures, other_failures = (sum(map(np.count_nonzero, reading.unread)) for reading in (numbers, other))
        if other_failures < failures:
            numbers = other
        elif not other_failures:  # every cell is a number both ways, as 1,234 is, so the two must agree
            problem = "may have a decimal mark or a thousands mark: give --decimal . or --decimal ,"
            for column, values, other_values in zip(columns, numbers.columns, other.columns, strict=True):
                table.refuse(column, (values != other_values) & ~np.isnan(values), problem)

    under_mark = " with a decimal comma" if numbers.decimal_mark == "," else ""
    for column, unread in zip(columns, numbers.unread, strict=True):
        table.refuse(column, unread, f"is not a number{under_mark}; correct it, or leave the cell empty")
    return numbers


def _read(table: Table, columns: Sequence[int], mark: str) -> Numbers:
    def read(column: int) -> tuple[Floats, Mask]:
        values = pa.chunked_array([_parsed(batch[0], mark) for batch in table.batches(column)], pa.float64())
        return np.require(values.to_numpy(), requirements="W"), values.is_null().to_numpy()

    values, unread = zip(*tasks.collect(read, columns, pa.cpu_count()), strict=True)
    return Numbers(values, unread, mark)


def _is_numeric(cells: pa.Array) -> bool:
    return bool(pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_decimal(cells.type))


def _parsed(cells: pa.Array, mark: str) -> pa.Array:
    """Return the cells as floats: NaN where one is missing, and null where it is no number."""
    if _is_numeric(cells):
        stored = as_text(cells) if pa.types.is_decimal(cells.type) else cells  # a direct cast may round wrongly
        return stored.cast(pa.float64(), safe=False).fill_null(np.nan)

    text = pc.ascii_lower(pc.utf8_trim(as_text(cells), SPACES + '"'))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
    if mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "'"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):  # what follows is several times slower, and is seldom needed
        return text.cast(pa.float64()).fill_null(np.nan)

    flags = pc.index_in(text, pa.array(["false", "true"]))
    if flags.null_count == text.null_count:  # one among numbers would be a slip
        return flags.cast(pa.float64()).fill_null(np.nan)

    text = pc.replace_substring(text, "−", "-")
    ungrouped = pc.replace_substring_regex(text, THOUSANDS_MARK, "")
    values = pc.if_else(pc.match_substring_regex(text, NUMBER), ungrouped, None).cast(pa.float64())
    return pc.if_else(text.is_null(), np.nan, values)
