"""Empirical Bayes on a table in text or Parquet: read its numbers, and write it again with more columns.

Importing this package imports PyArrow, so the command does so only when it runs.
"""

import argparse
import math
import re
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from fastnmm import empirical_bayes
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.report import Report, draw_fit
from fastnmm._cli.tables import parquet
from fastnmm._cli.tables.numbers import has_number, read_labels, read_numbers
from fastnmm._cli.tables.table import Table, as_text, columns_named, ending, find_column
from fastnmm._cli.tables.text import Wanted, open_text, write_text
from fastnmm._engine import tasks
from fastnmm._means.bayes.trend import Trend
from fastnmm._types import Floats

TEXT_ENDINGS = ".csv", ".tsv", ".txt"
ADDED = ("posterior_mean", "posterior_sd", "lower", "upper", "lfsr")
CLEAR_SIGN = 0.05  # the false sign rate below which a row is counted in the report
TOTAL_LABEL = r"\s*(grand )?(total|sum)s?:?\s*"
TOTAL_TOLERANCE = 1e-3  # of the sum of the magnitudes, since the cells may be rounded


def add_posteriors(options: argparse.Namespace, draft: Path, picture: Path | None) -> Report:
    """Write the input to `draft` with its new columns, and return what to print."""
    pa.set_cpu_count(tasks.thread_count(options.workers))  # our own tasks follow it too
    added_names = [options.prefix + name for name in ADDED]
    wanted = Wanted(
        numbers=[name for name in (options.estimate, options.se, options.df) if isinstance(name, str)],
        covariates=options.covariate + options.category,
    )
    table, writes_parquet = _open(options, wanted, scratch=draft.with_name(f"{draft.name}.cells"))
    _require_new(table, added_names)
    columns = {name: find_column(table.path, name, table.schema.names) for name in wanted.names}
    if columns[options.estimate] in map(columns.get, wanted.names[1:]):
        raise ValueError("--estimate names the same column as --se, --df, --covariate or --category")

    categories = options.category + [name for name in options.covariate if _holds_labels(table, columns[name])]
    labels = {name: read_labels(table, columns[name]) for name in categories}
    numeric = {name: columns[name] for name in wanted.names if name in wanted.numbers or name not in labels}
    numbers, decimal_mark = _checked_numbers(table, numeric, options)

    estimates = numbers[options.estimate]
    total_row = _total_row(table, estimates)
    if total_row is not None:
        estimates[total_row] = np.nan
    errors = numbers.get(options.se, options.sigma)
    df = numbers.get(options.df, options.df)
    covariates = {name: (numbers | labels)[name] for name in wanted.covariates}
    _require_usable(table, wanted, columns, labels | numbers)

    posterior = empirical_bayes(
        estimates, errors, df=df, covariates=covariates or None, prior=options.prior, workers=options.workers
    )
    if picture:
        draw_fit(picture, posterior)
    lfsr = posterior.lfsr()
    added = dict(zip(added_names, (posterior.mean(), posterior.std(), *posterior.interval(), lfsr), strict=True))
    if writes_parquet:
        parquet.write_parquet(table, added, draft)
    else:
        write_text(table, added, draft, decimal_mark, keep_title=_is_in_place(options))

    trend = cast(Trend, posterior.trend)  # a list only with an axis
    slopes = [{"per": per, "centre": rise, "log_spread": trend.log_spread[per]} for per, rise in trend.centre.items()]
    return {
        "title_lines": (table.dialect and len(table.dialect.title)) or None,
        "rows": estimates.size,
        "missing": int(np.isnan(lfsr).sum()),
        "total_row": None if total_row is None else total_row + 1,
        "zero_se": int(np.sum((errors == 0) & ~np.isnan(estimates))),
        "trend": slopes or None,
        "clear_sign": int(np.sum(lfsr < CLEAR_SIGN)),
        "log_likelihood": float(posterior.log_likelihood),
    }


def _is_in_place(options: argparse.Namespace) -> bool:
    return bool(options.output.exists() and options.output.samefile(options.input))


def _open(options: argparse.Namespace, wanted: Wanted, scratch: Path) -> tuple[Table, bool]:
    """Return the input's table and whether OUT is Parquet, unless OUT's name promises another kind of file."""
    path, out = options.input, options.output
    if path.is_dir():
        raise Unsupported(f"{path} is a folder: join its parts in one file, as pandas' read_parquet and to_parquet do")
    names_parquet = out.suffix.lower() in parquet.PARQUET_ENDINGS
    if out.suffix.lower() == ".bgz" or not (names_parquet or ending(out) in (*TEXT_ENDINGS, ending(path))):
        raise Unsupported(f"{out} must end in .csv, .tsv, .txt or as IN does, perhaps with .gz (not .bgz), or .parquet")
    if parquet.is_parquet(path):
        return parquet.open_parquet(path), ending(out) not in TEXT_ENDINGS or _is_in_place(options)
    return open_text(path, wanted, options.encoding, scratch), names_parquet


def _require_new(table: Table, added_names: list[str]) -> None:
    stored = [re.sub(r"^\('(.*?)'(, '')+\)$", r"\1", name) for name in table.schema.names]  # as in a MultiIndex
    for name in added_names:
        if columns_named(name, stored):
            raise ValueError(f"{table.path} already has a column {name!r}: name the new ones apart, with --prefix eb_")


def _holds_labels(table: Table, column: int) -> bool:
    """Return whether a covariate is a category. Text among numbers is more likely a slip, so that makes none."""
    return parquet.is_categorical(table, column) or not has_number(table, column)


def _checked_numbers(
    table: Table, columns: dict[str, int], options: argparse.Namespace
) -> tuple[dict[str, Floats], str]:
    """Return columns of numbers by name, and their decimal mark. Refuse other text, and a stray percent sign."""
    in_order, decimal_mark = read_numbers(table, list(columns.values()), options.decimal)
    read = dict(zip(columns, in_order, strict=True))
    under_mark = " with a decimal comma" if decimal_mark == "," else ""
    for name, numbers in read.items():
        other_fix = "name the column with --category" if name in options.covariate else "leave the cell empty"
        table.refuse(columns[name], numbers.unread, f"is not a number{under_mark}; correct it, or {other_fix}")

    # Beside a bare number, 2.5% could be 2.5 or 0.025. The value of --sigma is bare, and so are degrees of freedom.
    all_percent = {name for name in read if (read[name].is_percent == np.isfinite(read[name].values)).all()}
    for name, numbers in read.items():
        in_one_unit = {options.estimate, options.se} if name in (options.estimate, options.se) else {name}
        if not in_one_unit <= all_percent - {options.df}:
            problem = "is ambiguous beside numbers without the sign: give % to every estimate and error, or to none"
            table.refuse(columns[name], numbers.is_percent, problem)
    return {name: numbers.values for name, numbers in read.items()}, decimal_mark


def _require_usable(table: Table, wanted: Wanted, columns: dict[str, int], values: dict[str, Floats]) -> None:
    """Refuse the first cell that the fit cannot take. The fit would refuse it too, but could not say where it is."""
    estimate, *scales = wanted.numbers
    table.refuse(columns[estimate], np.isinf(values[estimate]), "is infinite; leave the cell empty")

    is_complete = ~np.isnan(values[estimate])
    for name in scales:
        table.refuse(columns[name], values[name] < 0, "is negative, as no standard error or degrees of freedom can be")
        is_complete &= ~np.isnan(values[name])
    if not is_complete.any():
        raise ValueError(f"{table.path} has no row with a number in {' and '.join(wanted.numbers)}")
    for name in wanted.covariates:
        if isinstance(values[name], np.ndarray):
            is_bad = is_complete & ~np.isfinite(values[name])
            table.refuse(columns[name], is_bad, "is no finite number, which a covariate must be")


def _total_row(table: Table, estimates: Floats) -> int | None:
    """Return the last row if it is labelled as a total and is the sum of the others. It would spoil the fit."""
    is_given = ~np.isnan(estimates)
    if np.count_nonzero(is_given) < 2:
        return None
    last = estimates.size - 1 - int(is_given[::-1].argmax())
    with np.errstate(over="ignore", invalid="ignore"):
        tolerance = TOTAL_TOLERANCE * np.abs(estimates).sum(where=is_given)
        is_the_sum = math.isclose(estimates[last], estimates[:last].sum(where=is_given[:last]), abs_tol=tolerance)
    if not is_the_sum:
        return None
    labels = [as_text(cells)[0].as_py() for cells in table.cells_of(last) if not pa.types.is_nested(cells.type)]
    return last if any(re.fullmatch(TOTAL_LABEL, label or "", re.IGNORECASE) for label in labels) else None
