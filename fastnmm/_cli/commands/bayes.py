"""Add posterior means, intervals and false sign rates to a table of estimates."""

import argparse
import codecs
import functools
from pathlib import Path

from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import require
from fastnmm._cli.report import Report, plot_draft
from fastnmm._inputs import checks
from fastnmm._means.bayes.fitting import FAMILIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="a table: text, which may be gzipped, or Parquet")
    add("output", type=Path, metavar="OUT", help=".csv, .tsv, either with .gz, .parquet, or IN")
    add("--estimate", required=True, metavar="COLUMN", help="the column of estimates")
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--se", metavar="COLUMN", help="the column of their standard errors")
    noise.add_argument("--sigma", type=float, metavar="S", help="one standard error for all: 1 for z-scores")
    add("--df", type=_name_or_number, metavar="COLUMN_OR_NUMBER", help="their degrees of freedom")
    add_columns = functools.partial(add, nargs="+", action="extend", default=[], metavar="COLUMN")
    add_columns("--covariate", help="numbers or labels for the prior to follow")
    add_columns("--category", help="covariates that are labels although they have numbers, such as chromosomes")
    add("--prior", choices=list(FAMILIES), default="auto", help="the family to fit (default: auto)")
    add("--plot", type=Path, metavar="PNG", help="draw the fitted prior and the shrinkage")
    add("--encoding", type=_encoding, default="utf-8", metavar="E", help="of IN (default: utf-8)")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , if IN leaves it open")
    add("--prefix", default="", metavar="TEXT", help="put this before the names of the new columns")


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


def run(options: argparse.Namespace) -> Report:
    # Refuse what can be refused before a long read.
    if options.sigma is not None:
        checks.number(options.sigma, "--sigma")
    if isinstance(options.df, float):
        checks.number(options.df, "--df", infinite=True)
    require("pyarrow", "tables", "reading a table")
    from fastnmm._cli import tables

    with plot_draft(options.plot, [options.input, options.output]) as picture, replacing(options.output) as draft:
        return tables.add_posteriors(options, draft, picture)
