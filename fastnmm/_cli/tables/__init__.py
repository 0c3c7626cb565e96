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
from fastnmm._cli import preview
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.report import Figures
from fastnmm._cli.tables.numbers import read_numbers
from fastnmm._cli.tables.parquet import open_parquet, write_parquet
from fastnmm._cli.tables.table import Table, columns_named, ending, find_column, is_parquet
from fastnmm._cli.tables.text_reading import open_text
from fastnmm._cli.tables.text_writing import write_text
from fastnmm._engine import tasks
from fastnmm._means.bayes.trend import Trend
from fastnmm._types import Floats

ADDED = ("posterior_mean", "posterior_sd", "lower", "upper", "lfsr")
CLEAR_SIGN = 0.05  # the false sign rate below which a row is counted in the report
TOTAL_LABEL = r"\s*(grand )?(total|sum)s?:?\s*"
TOTAL_TOLERANCE = 1e-3  # of the sum of the magnitudes, since the cells may be rounded


def add_posteriors(options: argparse.Namespace, draft: Path, picture: Path | None) -> Figures:
    """Write the input to `draft` with its new columns, and return what to print."""
    pa.set_cpu_count(tasks.thread_count(options.workers))  # our own tasks follow it too
    wanted = [name for name in (options.estimate, options.se, options.df, *options.covariate) if isinstance(name, str)]
    added_names = [options.prefix + name for name in ADDED]
    table = _open(options, wanted, added_names, scratch=draft.with_name(f"{draft.name}.cells"))
    columns = {name: find_column(table.path, name, table.schema.names) for name in wanted}
    numbers = read_numbers(table, list(columns.values()), options.decimal)

    values = dict(zip(columns, numbers.columns, strict=True))
    estimates = values[options.estimate]
    total_row = _total_row(table, estimates)
    if total_row is not None:
        estimates[total_row] = np.nan
    errors = values.get(options.se, options.sigma)
    df = values.get(options.df, options.df)
    covariates = {name: values[name] for name in options.covariate} or None
    _require_usable(table, options, columns, values)

    posterior = empirical_bayes(
        estimates, errors, df=df, covariates=covariates, prior=options.prior, workers=options.workers
    )
    if picture:
        preview.draw_fit(picture, posterior)
    lfsr = posterior.lfsr()
    added = dict(zip(added_names, (posterior.mean(), posterior.std(), *posterior.interval(), lfsr), strict=True))
    if is_parquet(draft):
        write_parquet(table, added, draft)
    else:
        is_in_place = options.output.exists() and options.output.samefile(options.input)
        write_text(table, added, draft, numbers.decimal_mark, keep_title=is_in_place)

    trend = cast(Trend, posterior.trend)  # a list only with an axis
    slopes = [{"per": per, "centre": rise, "log_spread": trend.log_spread[per]} for per, rise in trend.centre.items()]
    return {
        "title_lines": len(table.dialect.title) or None,
        "rows": estimates.size,
        "missing": int(np.isnan(lfsr).sum()),
        "total_row": None if total_row is None else total_row + 1,
        "zero_se": int(np.sum((errors == 0) & ~np.isnan(estimates))),
        "trend": slopes or None,
        "clear_sign": int(np.sum(lfsr < CLEAR_SIGN)),
        "log_likelihood": float(posterior.log_likelihood),
    }


def _open(options: argparse.Namespace, wanted: list[str], added_names: list[str], scratch: Path) -> Table:
    """Return the input's table, unless OUT's name promises another kind of file, or the new columns are there."""
    path, out = options.input, options.output
    is_text = ending(out) in {".csv", ".tsv", ".txt", ending(path)} - {".parquet"}
    if out.suffix.lower() == ".bgz" or not (is_text or is_parquet(out)):
        raise Unsupported(f"{out} must end in .csv, .tsv, .txt or as IN does, perhaps with .gz (not .bgz), or .parquet")
    if path.is_dir():
        raise Unsupported(f"{path} is a folder: join its parts in one file, as pandas' read_parquet and to_parquet do")

    table = open_parquet(path) if is_parquet(path) else open_text(path, wanted, options.encoding, scratch)
    stored = [re.sub(r"^\('(.*?)'(, '')+\)$", r"\1", name) for name in table.schema.names]  # as in a MultiIndex
    for name in added_names:
        if columns_named(name, stored):
            raise ValueError(f"{path} already has a column {name!r}: name the new ones apart, with --prefix eb_")
    return table


def _require_usable(
    table: Table, options: argparse.Namespace, columns: dict[str, int], values: dict[str, Floats]
) -> None:
    """Refuse the first cell that the fit cannot take. The fit would refuse it too, but could not say where it is."""
    scales = [name for name in (options.se, options.df) if name in values]
    if columns[options.estimate] in map(columns.get, scales + options.covariate):
        raise ValueError("--estimate names the same column as --se, --df or --covariate")
    table.refuse(columns[options.estimate], np.isinf(values[options.estimate]), "is infinite; leave the cell empty")

    is_complete = ~np.isnan(values[options.estimate])
    for name in scales:
        table.refuse(columns[name], values[name] < 0, "is negative, as no standard error or degrees of freedom can be")
        is_complete &= ~np.isnan(values[name])
    if not is_complete.any():
        raise ValueError(f"{table.path} has no row with a number in {' and '.join([options.estimate, *scales])}")
    for name in options.covariate:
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
    return last if any(re.fullmatch(TOTAL_LABEL, cell, re.IGNORECASE) for cell in table.text_of(last)) else None
