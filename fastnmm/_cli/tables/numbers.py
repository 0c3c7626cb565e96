"""Columns of numbers, from cells as people type them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnmm._cli.tables.database import literal
from fastnmm._cli.tables.table import Table, column

DECIMAL_MARKS = (".", ",")
# What R, pandas, SQL, spreadsheets, SAS and Stata write for a missing value, in any case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", ".")
SPACES = " \t\u00a0\u202f"  # the last two do not break, and group thousands in French
NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")


class Numbers(NamedTuple):
    columns: list[NDArray[np.float64]]  # NaN where a cell is missing
    decimal_mark: str


def read_numbers(table: Table, numbers: Sequence[int], decimal_mark: str | None) -> Numbers:
    """The columns with these numbers. Without a `decimal_mark`, the cells must show which is meant."""
    as_text = [number for number in numbers if not NUMERIC_TYPE.fullmatch(table.types[number])]
    mark = decimal_mark or _decimal_mark(table, as_text)

    values = [
        _parsed(number, mark) if number in as_text else f"coalesce({column(number)}::DOUBLE, 'nan')"
        for number in numbers
    ]
    selected = ", ".join(f"{value} AS value_{position}" for position, value in enumerate(values))
    fetched = table.database.execute(f"SELECT {selected} FROM {table.rows}").fetchnumpy()

    for number, array in zip(numbers, fetched.values(), strict=True):
        failed = np.ma.getmaskarray(array)
        if failed.any():
            under_mark = " with a decimal comma" if mark == "," else ""
            problem = f"is not a number{under_mark}; correct it, or leave the cell empty"
            raise table.bad_cell(int(failed.argmax()), number, problem)
    return Numbers([np.asarray(array) for array in fetched.values()], mark)


def _parsed(number: int, mark: str) -> str:
    """SQL for a cell's value: NaN if it is missing, and NULL if it is no number."""
    thousands_mark = f"[{_other(mark)}{SPACES}'’]"
    plain = literal(rf"[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?|inf|infinity)")
    grouped = literal(rf"[+-]?[1-9]\d{{0,2}}({thousands_mark}\d{{3}})+([{mark}]\d*)?")

    cell = _text(number)
    cleaned = f"lower(replace(trim({cell}, {literal(SPACES)}), '−', '-'))"
    ungrouped = f"regexp_replace({cleaned}, {literal(thousands_mark)}, '', 'g')"

    # Cleaning costs more than all the rest, so the first case spares the usual cell.
    return f"""CASE
        WHEN regexp_full_match({cell}, {plain}) THEN {_as_double(cell, mark)}
        WHEN {cleaned} IN ({", ".join(map(literal, MISSING))}) THEN 'nan'::DOUBLE
        WHEN regexp_full_match({cleaned}, {plain}) THEN {_as_double(cleaned, mark)}
        WHEN regexp_full_match({cleaned}, {grouped}) THEN {_as_double(ungrouped, mark)}
    END"""


def _text(number: int) -> str:
    return f"coalesce({column(number)}::VARCHAR, '')"


def _as_double(text: str, mark: str) -> str:
    with_point = text if mark == "." else f"replace({text}, ',', '.')"
    return f"try_cast({with_point} AS DOUBLE)"


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _decimal_mark(table: Table, as_text: Sequence[int]) -> str:
    """The mark under which more cells are numbers. Where either would do, as for 1,234, it must be the delimiter's."""
    if not as_text:
        return "."
    usual = "," if table.dialect.delimiter == ";" else "."
    other = _other(usual)
    rows = table.rows

    has_other = [f"contains({_text(number)}, '{other}') AND trim({_text(number)}) <> '.'" for number in as_text]
    if not table.database.execute(f"SELECT 1 FROM {rows} WHERE {' OR '.join(has_other)} LIMIT 1").fetchall():
        return usual

    failures = {}
    for mark in DECIMAL_MARKS:
        counts = " + ".join(f"count_if(({_parsed(number, mark)}) IS NULL)" for number in as_text)
        [(failures[mark],)] = table.database.execute(f"SELECT {counts} FROM {rows}").fetchall()
    if failures[usual] != failures[other]:
        return min(DECIMAL_MARKS, key=failures.__getitem__)
    if failures[usual]:
        return usual

    for number, condition in zip(as_text, has_other, strict=True):
        flags = table.database.execute(f"SELECT {condition} AS flag FROM {rows}").fetchnumpy()["flag"]
        if flags.any():
            problem = "may have a decimal mark or a thousands mark: give --decimal . or --decimal ,"
            raise table.bad_cell(int(flags.argmax()), number, problem)
    return usual
