"""Empirical Bayes on a table in text or Parquet: read its numbers, and write it again with more columns.

Importing this package imports PyArrow, so the command does so only when it runs.
"""

import argparse
import math
import re
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from fastnmm import empirical_bayes
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.report import Report, draw_fit
from fastnmm._cli.tables import parquet
from fastnmm._cli.tables.columns import Column, columns_named, find_column, read_numbers
from fastnmm._cli.tables.table import Table, as_text, ending
from fastnmm._cli.tables.text import TextTable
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
    path, out = options.input, options.output
    if path.is_dir():
        raise Unsupported(f"{path} is a folder: join its parts in one file, as pandas' read_parquet and to_parquet do")
    writes_parquet = out.suffix.lower() in parquet.PARQUET_ENDINGS
    if out.suffix.lower() == ".bgz" or not (writes_parquet or ending(out) in (*TEXT_ENDINGS, ending(path))):
        raise Unsupported(f"{out} must end in .csv, .tsv, .txt or as IN does, perhaps with .gz (not .bgz), or .parquet")
    is_in_place = out.exists() and out.samefile(path)

    measured = [name for name in (options.estimate, options.se, options.df) if isinstance(name, str)]
    names = measured + options.covariate + options.category
    if parquet.is_parquet(path):
        table: Table = parquet.ParquetTable(path)
        writes_parquet = is_in_place or ending(out) not in TEXT_ENDINGS
    else:
        table = TextTable(path, names, measured, options.encoding, draft.with_name(f"{draft.name}.cells"))
    added_names = [options.prefix + name for name in ADDED]
    stored = [re.sub(r"^\('(.*?)'(, '')+\)$", r"\1", name) for name in table.schema.names]  # as in a MultiIndex
    if taken := [name for name in added_names if columns_named(name, stored)]:
        raise ValueError(f"{path} already has a column {taken[0]!r}: name the new ones apart, with --prefix eb_")
    columns = {name: Column(table, find_column(path, name, table.schema.names)) for name in names}
    if columns[options.estimate] in map(columns.get, names[1:]):
        raise ValueError("--estimate names the same column as --se, --df, --covariate or --category")

    categories = options.category + [name for name in options.covariate if columns[name].holds_labels()]
    labels = {name: columns[name].labels() for name in categories}
    numeric = {name: columns[name] for name in names if name in measured or name not in labels}
    numbers, decimal_mark = _checked_numbers(numeric, options)
    estimates = numbers[options.estimate]
    if total_row := _total_row(table, estimates):
        estimates[total_row - 1] = np.nan
    errors = numbers.get(options.se, options.sigma)
    df = numbers.get(options.df, options.df)
    covariates = {name: (numbers | labels)[name] for name in names[len(measured) :]}
    _require_usable(path, columns, {name: numbers[name] for name in measured}, covariates)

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
        table.write_text(added, draft, decimal_mark, keep_title=is_in_place)

    trend = cast(Trend, posterior.trend)  # a list only with an axis
    slopes = [{"per": per, "centre": rise, "log_spread": trend.log_spread[per]} for per, rise in trend.centre.items()]
    return {
        "title_lines": len(table.dialect.title) or None,
        "rows": estimates.size,
        "missing": int(np.isnan(lfsr).sum()),
        "total_row": total_row,
        "zero_se": int(np.sum((errors == 0) & ~np.isnan(estimates))),
        "trend": slopes or None,
        "clear_sign": int(np.sum(lfsr < CLEAR_SIGN)),
        "log_likelihood": float(posterior.log_likelihood),
    }


def _checked_numbers(columns: dict[str, Column], options: argparse.Namespace) -> tuple[dict[str, Floats], str]:
    """Return columns of numbers by name, and their decimal mark. Refuse other text, and a stray percent sign."""
    in_order, decimal_mark = read_numbers(list(columns.values()), options.decimal)
    read = dict(zip(columns, in_order, strict=True))
    under_mark = " with a decimal comma" if decimal_mark == "," else ""
    for name, numbers in read.items():
        other_fix = "name the column with --category" if name in options.covariate else "leave the cell empty"
        columns[name].refuse(numbers.unread, f"is not a number{under_mark}; correct it, or {other_fix}")

    # Beside a bare number, 2.5% could be 2.5 or 0.025. The value of --sigma is bare, and so are degrees of freedom.
    all_percent = {name for name in read if (read[name].is_percent == np.isfinite(read[name].values)).all()}
    for name, numbers in read.items():
        in_one_unit = {options.estimate, options.se} if name in (options.estimate, options.se) else {name}
        if not in_one_unit <= all_percent - {options.df}:
            problem = "is ambiguous beside numbers without the sign: give % to every estimate and error, or to none"
            columns[name].refuse(numbers.is_percent, problem)
    return {name: numbers.values for name, numbers in read.items()}, decimal_mark


def _require_usable(path: Path, columns: dict[str, Column], values: dict[str, Floats], others: dict[str, Any]) -> None:
    """Refuse the first cell that the fit cannot take. The fit would refuse it too, but could not say where it is."""
    estimate, *scales = values
    columns[estimate].refuse(np.isinf(values[estimate]), "is infinite; leave the cell empty")

    is_complete = ~np.isnan(values[estimate])
    for name in scales:
        columns[name].refuse(values[name] < 0, "is negative, as no standard error or degrees of freedom can be")
        is_complete &= ~np.isnan(values[name])
    if not is_complete.any():
        raise ValueError(f"{path} has no row with a number in {' and '.join(values)}")
    for name, covariate in others.items():
        if isinstance(covariate, np.ndarray):
            columns[name].refuse(is_complete & ~np.isfinite(covariate), "is no finite number, as a covariate must be")


def _total_row(table: Table, estimates: Floats) -> int | None:
    """Return the last row, from 1, if it is labelled as a total and is the sum of the others. It would spoil a fit."""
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
    return last + 1 if any(re.fullmatch(TOTAL_LABEL, label or "", re.IGNORECASE) for label in labels) else None
