"""Add posterior means, intervals and false sign rates to a table of estimates."""

import argparse
import codecs
import contextlib
import math
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from fastnmm import Posterior, empirical_bayes, plot
from fastnmm._cli import report
from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import require
from fastnmm._engine import tasks
from fastnmm._inputs import checks
from fastnmm._means.bayes.fitting import FAMILIES
from fastnmm._types import Floats, Mask

if TYPE_CHECKING:
    from fastnmm._cli.tables import Table
    from fastnmm._means.bayes.trend import Trend

ADDED = ("posterior_mean", "posterior_sd", "lower", "upper", "lfsr")
CLEAR_SIGN = 0.05  # the false sign rate below which a row is counted in the report
TOTAL_LABEL = r"\s*(grand )?(total|sum)s?:?\s*"
TOTAL_TOLERANCE = 1e-3  # of the sum of the magnitudes, since the cells may be rounded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help="a table: text, which may be gzipped, or .parquet")
    parser.add_argument("output", type=Path, metavar="OUT", help=".csv, .tsv, either with .gz, .parquet, or IN")
    parser.add_argument("--estimate", required=True, metavar="COLUMN", help="the column of estimates")
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--se", metavar="COLUMN", help="the column of their standard errors")
    noise.add_argument("--sigma", type=float, metavar="S", help="one standard error for all: 1 for z-scores")
    parser.add_argument("--df", type=_name_or_number, metavar="COLUMN_OR_NUMBER", help="their degrees of freedom")
    parser.add_argument(
        "--covariate",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="numbers that the prior may follow",
    )
    parser.add_argument("--prior", choices=list(FAMILIES), default="auto", help="the family to fit (default: auto)")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the fitted prior and the shrinkage")
    parser.add_argument("--encoding", type=_encoding, default="utf-8", metavar="E", help="of IN (default: utf-8)")
    parser.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=". or , if IN leaves it open")
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put this before the names of the new columns")


def _name_or_number(word: str) -> str | float:
    try:
        return float(word)
    except ValueError:
        return word


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding, as utf-8, cp1252 and utf-16 are") from None


def run(options: argparse.Namespace) -> report.Figures:
    pyarrow = require("pyarrow", "tables", "reading a table")
    from fastnmm._cli import tables

    pyarrow.set_cpu_count(tasks.thread_count(options.workers))  # `tables` follows it in its own tasks too
    _check_options(options)
    tables.require_writable(options.output, options.input)
    added_names = [options.prefix + name for name in ADDED]

    with contextlib.ExitStack() as stack:
        plot_draft = stack.enter_context(replacing(options.plot)) if options.plot else None
        draft = stack.enter_context(replacing(options.output))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=draft.parent)))

        wanted = [name for name in (options.estimate, options.se, options.df) if isinstance(name, str)]
        wanted += options.covariate
        table = tables.open_table(options.input, wanted, options.encoding, scratch)
        table.require_new(added_names)
        numbers = tables.read_numbers(table, [table.find(name) for name in wanted], options.decimal)

        values = dict(zip(wanted, numbers.columns, strict=True))
        estimates = values[options.estimate]
        total_row = _total_row(table, estimates)
        if total_row is not None:
            estimates[total_row] = np.nan
        errors = values.get(options.se, options.sigma)
        df = values.get(options.df, options.df)
        covariates = {name: values[name] for name in options.covariate} or None
        _require_usable(table, options, values)

        posterior = empirical_bayes(
            estimates, errors, df=df, covariates=covariates, prior=options.prior, workers=options.workers
        )
        if plot_draft:
            _draw(posterior, plot_draft)
        lower, upper = posterior.interval()
        lfsr = posterior.lfsr()
        added = dict(zip(added_names, (posterior.mean(), posterior.std(), lower, upper, lfsr), strict=True))

        if tables.is_parquet(draft):
            tables.write_parquet(table, added, draft)
        else:
            is_in_place = options.output.exists() and options.output.samefile(options.input)
            tables.write_text(table, added, draft, numbers.decimal_mark, keep_title=is_in_place)

    return {
        "title_lines": len(table.dialect.title) or None,
        "rows": estimates.size,
        "missing": int(np.isnan(lfsr).sum()),
        "total_row": None if total_row is None else total_row + 1,
        "zero_se": int(np.sum((errors == 0) & ~np.isnan(estimates))),
        "trend": _slopes(posterior) or None,
        "clear_sign": int(np.sum(lfsr < CLEAR_SIGN)),
        "log_likelihood": float(posterior.log_likelihood),
    }


def _check_options(options: argparse.Namespace) -> None:
    """Refuse what can be refused before a long read."""
    if options.sigma is not None:
        checks.number(options.sigma, "--sigma")
    if isinstance(options.df, float):
        checks.number(options.df, "--df", infinite=True)
    if options.plot:
        if options.plot.suffix.lower() != ".png":
            raise ValueError(f"--plot writes a PNG, so {options.plot} must end in .png")
        require("matplotlib", "plot", "--plot")


def _require_usable(table: "Table", options: argparse.Namespace, values: dict[str, Floats]) -> None:
    """Refuse the first cell that the fit cannot take. The fit would refuse it too, but could not say where it is."""

    def refuse(name: str, is_bad: Mask, problem: str) -> None:
        if is_bad.any():
            raise table.bad_cell(int(is_bad.argmax()), table.find(name), problem)

    scales = [name for name in (options.se, options.df) if name in values]
    if table.find(options.estimate) in map(table.find, scales + options.covariate):
        raise ValueError("--estimate names the same column as --se, --df or --covariate")
    refuse(options.estimate, np.isinf(values[options.estimate]), "is infinite; leave the cell empty")

    is_complete = ~np.isnan(values[options.estimate])
    for name in scales:
        refuse(name, values[name] < 0, "is negative, which standard errors and degrees of freedom cannot be")
        is_complete &= ~np.isnan(values[name])
    if not is_complete.any():
        raise ValueError(f"{table.path} has no row with a number in {' and '.join([options.estimate, *scales])}")
    for name in options.covariate:
        refuse(name, is_complete & ~np.isfinite(values[name]), "is no finite number, which a covariate must be")


def _total_row(table: "Table", estimates: Floats) -> int | None:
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


def _slopes(posterior: Posterior) -> list[report.Figures]:
    """Return how much the prior's centre and log spread rise for a unit of each covariate that they follow."""
    trend = cast("Trend", posterior.trend)  # a list only with an axis
    return [{"per": name, "centre": trend.centre[name], "log_spread": trend.log_spread[name]} for name in trend.centre]


def _draw(posterior: Posterior, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.prior(posterior, ax=left)
    plot.shrinkage(posterior, ax=right)
    figure.savefig(path, format="png")
