"""Add posterior means, intervals and false sign rates to a table of estimates."""

import argparse
import codecs
import contextlib
import math
import re
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastnmm import Posterior, empirical_bayes, plot
from fastnmm._cli import report, tables
from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import require
from fastnmm._cli.tables.table import columns_named
from fastnmm._inputs import checks
from fastnmm._means.bayes.fitting import FAMILIES

Floats = NDArray[np.float64]

ADDED = ("posterior_mean", "posterior_sd", "lower", "upper", "lfsr")
CLEAR_SIGN = 0.05  # the false sign rate below which a row is counted in the report
TOTAL_LABEL = r"\s*(grand )?(total|sum)s?:?\s*"
TOTAL_TOLERANCE = 1e-3  # of the sum of the magnitudes, since the cells may be rounded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help="a .csv, .tsv, .csv.gz, .tsv.gz or .parquet file")
    parser.add_argument("output", type=Path, metavar="OUT", help="any of those kinds; it may be IN")
    parser.add_argument("--estimate", required=True, metavar="COLUMN", help="the column of estimates")
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--se", metavar="COLUMN", help="the column of their standard errors")
    noise.add_argument("--sigma", type=float, metavar="S", help="one standard error for all: 1 for z-scores")
    parser.add_argument("--prior", choices=list(FAMILIES), default="auto", help="the family to fit (default: auto)")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the fitted prior and the shrinkage")
    parser.add_argument("--encoding", type=_encoding, default="utf-8", metavar="E", help="of IN (default: utf-8)")
    parser.add_argument("--decimal", choices=tables.DECIMAL_MARKS, metavar="MARK", help=". or , if IN leaves it open")
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put this before the names of the new columns")


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding, as utf-8, cp1252 and utf-16 are") from None


def run(options: argparse.Namespace) -> report.Figures:
    _check_options(options)
    added_names = [options.prefix + name for name in ADDED]

    with contextlib.ExitStack() as stack:
        plot_draft = stack.enter_context(replacing(options.plot)) if options.plot else None
        draft = stack.enter_context(replacing(options.output))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=draft.parent)))
        database = stack.enter_context(tables.connect(scratch, options.workers))

        wanted = [options.estimate] if options.se is None else [options.estimate, options.se]
        if tables.kind_of(options.input).format == "parquet":
            table = tables.open_parquet(database, options.input)
        else:
            table = tables.open_text(database, options.input, wanted, options.encoding, scratch)
        columns = [table.find(name) for name in wanted]
        _require_new(table, added_names)

        numbers = tables.read_numbers(table, columns, options.decimal)
        estimates = numbers.columns[0]
        errors = options.sigma if options.se is None else numbers.columns[1]
        _require_usable(table, columns, estimates, errors)
        total_row = _total_row(table, estimates)
        if total_row is not None:
            estimates[total_row] = np.nan

        posterior = empirical_bayes(estimates, errors, prior=options.prior, workers=options.workers)
        if plot_draft:
            _draw(posterior, plot_draft)
        lower, upper = posterior.interval()
        lfsr = posterior.lfsr()
        added = dict(zip(added_names, (posterior.mean(), posterior.std(), lower, upper, lfsr), strict=True))

        is_in_place = options.output.exists() and options.output.samefile(options.input)
        tables.write(table, added, draft, decimal_mark=numbers.decimal_mark, keep_title=is_in_place)

    return {
        "rows": estimates.size,
        "missing": int(np.isnan(lfsr).sum()),
        "total_row": None if total_row is None else total_row + 1,
        "clear_sign": int(np.sum(lfsr < CLEAR_SIGN)),
        "log_likelihood": float(posterior.log_likelihood),
    }


def _check_options(options: argparse.Namespace) -> None:
    """What can be refused before a long read."""
    tables.kind_of(options.input)
    tables.kind_of(options.output)
    if options.sigma is not None:
        checks.number(options.sigma, "--sigma")
    if options.plot:
        if options.plot.suffix.lower() != ".png":
            raise ValueError(f"--plot writes a PNG, so {options.plot} must end in .png")
        require("matplotlib", "plot", "--plot")


def _require_new(table: tables.Table, added_names: list[str]) -> None:
    for name in added_names:
        if columns_named(name, table.names):
            raise ValueError(f"{table.path} already has a column {name!r}: name the new ones apart, as in --prefix eb_")


def _require_usable(table: tables.Table, columns: list[int], estimates: Floats, errors: Floats | float) -> None:
    if len(set(columns)) < len(columns):
        raise ValueError("--estimate and --se name the same column")
    if np.isinf(estimates).any():
        raise table.bad_cell(int(np.isinf(estimates).argmax()), columns[0], "is infinite; leave the cell empty")
    is_negative = np.less(errors, 0)
    if is_negative.any():
        raise table.bad_cell(int(is_negative.argmax()), columns[1], "is negative, which a standard error cannot be")
    if (np.isnan(estimates) | np.isnan(errors)).all():
        raise ValueError(f"{table.path} has no row with both an estimate and its standard error")


def _total_row(table: tables.Table, estimates: Floats) -> int | None:
    """A last row that is labelled as a total and is the sum of the others. It would spoil the fit."""
    last = estimates.size - 1 - int(np.isnan(estimates[::-1]).argmin())
    with np.errstate(over="ignore", invalid="ignore"):
        tolerance = TOTAL_TOLERANCE * np.nansum(np.abs(estimates))
        is_the_sum = math.isclose(estimates[last], np.nansum(estimates[:last]), abs_tol=tolerance)
    if not last or not is_the_sum:
        return None
    return last if any(re.fullmatch(TOTAL_LABEL, cell, re.IGNORECASE) for cell in table.text_of(last)) else None


def _draw(posterior: Posterior, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.prior(posterior, ax=left)
    plot.shrinkage(posterior, ax=right)
    figure.savefig(path, format="png")
