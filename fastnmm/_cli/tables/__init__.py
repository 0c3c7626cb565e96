"""Empirical Bayes on a table in text or Parquet: read its numbers, and write it again with more columns.

Importing this package imports PyArrow, so the command does so only when it runs.
"""

import argparse
import math
import re
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from fastnmm import empirical_bayes
from fastnmm._cli import preview
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.report import Figures
from fastnmm._cli.tables import parquet
from fastnmm._cli.tables.numbers import Numbers, flags_of, has_number, read_categories, read_numbers
from fastnmm._cli.tables.table import Table, as_text, columns_named, ending, find_column
from fastnmm._cli.tables.text_reading import Wanted, open_text
from fastnmm._cli.tables.text_writing import write_text
from fastnmm._engine import tasks
from fastnmm._means.bayes.trend import Trend
from fastnmm._types import Floats

TEXT_ENDINGS = ".csv", ".tsv", ".txt"
ADDED = ("posterior_mean", "posterior_sd", "lower", "upper", "lfsr")
CLEAR_SIGN = 0.05  # the false sign rate below which a row is counted in the report
TOTAL_LABEL = r"\s*(grand )?(total|sum)s?:?\s*"
TOTAL_TOLERANCE = 1e-3  # of the sum of the magnitudes, since the cells may be rounded


class _Columns(NamedTuple):
    """The columns that the options name, by those names."""

    places: dict[str, int]
    numbers: dict[str, Floats]
    categories: dict[str, pa.DictionaryArray]
    decimal_mark: str


def add_posteriors(options: argparse.Namespace, draft: Path, picture: Path | None) -> Figures:
    """Write the input to `draft` with its new columns, and return what to print."""
    pa.set_cpu_count(tasks.thread_count(options.workers))  # our own tasks follow it too
    added_names = [options.prefix + name for name in ADDED]
    table, writes_parquet = _open(options, scratch=draft.with_name(f"{draft.name}.cells"))
    _require_new(table, added_names)
    columns = _read_columns(table, options)

    estimates = columns.numbers[options.estimate]
    total_row = _total_row(table, estimates)
    if total_row is not None:
        estimates[total_row] = np.nan
    errors = columns.numbers.get(options.se, options.sigma)
    df = columns.numbers.get(options.df, options.df)
    _require_usable(table, options, columns)

    values = columns.numbers | columns.categories
    covariates = {name: values[name] for name in options.covariate + options.category} or None
    posterior = empirical_bayes(
        estimates, errors, df=df, covariates=covariates, prior=options.prior, workers=options.workers
    )
    if picture:
        preview.draw_fit(picture, posterior)
    lfsr = posterior.lfsr()
    added = dict(zip(added_names, (posterior.mean(), posterior.std(), *posterior.interval(), lfsr), strict=True))
    if writes_parquet:
        parquet.write_parquet(table, added, draft)
    else:
        write_text(table, added, draft, columns.decimal_mark, keep_title=_is_in_place(options))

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


def _numeric_names(options: argparse.Namespace) -> list[str]:
    """Return the names of the columns that must hold numbers."""
    return [name for name in (options.estimate, options.se, options.df) if isinstance(name, str)]


def _open(options: argparse.Namespace, scratch: Path) -> tuple[Table, bool]:
    """Return the input's table and whether OUT is Parquet, unless OUT's name promises another kind of file."""
    path, out = options.input, options.output
    if path.is_dir():
        raise Unsupported(f"{path} is a folder: join its parts in one file, as pandas' read_parquet and to_parquet do")
    reads_parquet = parquet.is_parquet(path)
    is_like_input = ending(out) == ending(path)
    names_parquet = out.suffix.lower() in parquet.PARQUET_ENDINGS
    if out.suffix.lower() == ".bgz" or not (names_parquet or is_like_input or ending(out) in TEXT_ENDINGS):
        raise Unsupported(f"{out} must end in .csv, .tsv, .txt or as IN does, perhaps with .gz (not .bgz), or .parquet")
    if reads_parquet:
        return parquet.open_parquet(path), ending(out) not in TEXT_ENDINGS or _is_in_place(options)
    wanted = Wanted(_numeric_names(options), options.covariate + options.category)
    return open_text(path, wanted, options.encoding, scratch), names_parquet


def _require_new(table: Table, added_names: list[str]) -> None:
    stored = [re.sub(r"^\('(.*?)'(, '')+\)$", r"\1", name) for name in table.schema.names]  # as in a MultiIndex
    for name in added_names:
        if columns_named(name, stored):
            raise ValueError(f"{table.path} already has a column {name!r}: name the new ones apart, with --prefix eb_")


def _read_columns(table: Table, options: argparse.Namespace) -> _Columns:
    """Return the named columns. A covariate is a category if it is stored as one, or has no number in it."""
    numeric_names = _numeric_names(options)
    others = [*numeric_names[1:], *options.covariate, *options.category]
    places = {name: find_column(table.path, name, table.schema.names) for name in (options.estimate, *others)}
    if places[options.estimate] in map(places.get, others):
        raise ValueError("--estimate names the same column as --se, --df, --covariate or --category")

    categories = {name: read_categories(table, places[name]) for name in options.category}
    flags = {}
    for name in (name for name in options.covariate if name not in categories):
        is_declared = parquet.is_categorical(table, places[name])
        if has_number(table, places[name]) and not is_declared:
            numeric_names.append(name)
            continue
        labels = read_categories(table, places[name])
        if is_declared or (as_flags := flags_of(labels)) is None:
            categories[name] = labels
        else:
            flags[name] = as_flags

    read = read_numbers(table, [places[name] for name in numeric_names], options.decimal)
    under_mark = " with a decimal comma" if read.decimal_mark == "," else ""
    for name, unread in zip(numeric_names, read.unread, strict=True):
        fix = "or name the column with --category" if name in options.covariate else "or leave the cell empty"
        table.refuse(places[name], unread, f"is not a number{under_mark}; correct it, {fix}")
    _require_one_unit(table, options, numeric_names, places, read)
    return _Columns(places, dict(zip(numeric_names, read.columns, strict=True)) | flags, categories, read.decimal_mark)


def _require_one_unit(
    table: Table, options: argparse.Namespace, names: list[str], places: dict[str, int], read: Numbers
) -> None:
    """Refuse a percent sign unless every number that must be in its unit has one too."""
    is_bare = {
        name: np.isfinite(values) & ~signs
        for name, values, signs in zip(names, read.columns, read.is_percent, strict=True)
    }
    for name, signs in zip(names, read.is_percent, strict=True):
        alike = [options.estimate, options.se] if name in (options.estimate, options.se) else [name]
        if signs.any() and (name == options.df or any(other is None or is_bare[other].any() for other in alike)):
            problem = "is ambiguous beside numbers without the sign: give % to every estimate and error, or to none"
            table.refuse(places[name], signs, problem)


def _require_usable(table: Table, options: argparse.Namespace, columns: _Columns) -> None:
    """Refuse the first cell that the fit cannot take. The fit would refuse it too, but could not say where it is."""
    places, numbers = columns.places, columns.numbers
    estimate, *scales = _numeric_names(options)
    table.refuse(places[estimate], np.isinf(numbers[estimate]), "is infinite; leave the cell empty")

    is_complete = ~np.isnan(numbers[estimate])
    for name in scales:
        table.refuse(places[name], numbers[name] < 0, "is negative, as no standard error or degrees of freedom can be")
        is_complete &= ~np.isnan(numbers[name])
    if not is_complete.any():
        raise ValueError(f"{table.path} has no row with a number in {' and '.join([estimate, *scales])}")
    for name in (name for name in options.covariate if name in numbers):
        is_bad = is_complete & ~np.isfinite(numbers[name])
        table.refuse(places[name], is_bad, "is no finite number, which a covariate must be")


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
