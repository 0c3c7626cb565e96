"""The `fastnmm` program."""

import argparse
import importlib
import pkgutil
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from fastnmm._cli import commands, errors, report, stopping, streaming

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130  # what a shell reports after Ctrl-C
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastnmm", description="Fast, exact estimation in the normal means model.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = choices.add_parser(found.name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--workers", type=int, metavar="W", help="threads to use (default: every core)")
        command.add_argument("--json", action="store_true", help="print the results as JSON")
        command.set_defaults(run=module.run)
    return parser


def _with_sigmas_joined(words: Sequence[str]) -> list[str]:
    """Return the words with the numbers after --sigma joined, since argparse would take the file names too."""
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] == ["--sigma"] and NUMBER.fullmatch(word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    options = _parser().parse_args(_with_sigmas_joined(sys.argv[1:] if argv is None else argv))
    options.progress = sys.stderr.isatty()
    streaming.WORKERS.set(options.workers)
    streaming.PROGRESS.set(options.progress)
    try:
        with errors.printing_warnings():
            figures = stopping.run(lambda: options.run(options))
    except KeyboardInterrupt:
        print("fastnmm: interrupted", file=sys.stderr)
        return INTERRUPTED
    except errors.EXPECTED as error:
        print("fastnmm:", errors.one_line(error), file=sys.stderr)
        return FAILED

    print(report.as_json(figures) if options.json else report.as_text(figures))
    return FAILED if figures.get("failed") else 0  # of several files, some may have failed
