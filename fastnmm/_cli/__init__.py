"""The `fastnmm` program."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from fastnmm._cli import denoise, maxima, shrink

COMMANDS = {"shrink": shrink, "maxima": maxima, "denoise": denoise}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastnmm", description="Fast, exact estimation in the normal means model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--workers", type=int, metavar="W", help="threads to use (default: every core)")
        command.add_argument("--json", action="store_true", help="print the figures as JSON")
        command.set_defaults(run=module.run)
    return parser


def _readable(figure: Any) -> str:
    values = np.ravel(figure)
    if values.size > 8:
        return f"{values.min():.7g} to {values.max():.7g}, mean {values.mean():.7g} (--json lists all {values.size})"
    return " ".join(format(value, ".7g" if values.dtype.kind == "f" else "") for value in values)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    options.progress = sys.stderr.isatty()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    try:
        figures = options.run(options)
    except KeyboardInterrupt:
        print("fastnmm: interrupted", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print("fastnmm:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    if options.json:
        print(json.dumps({name: np.asarray(figure).tolist() for name, figure in figures.items()}))
    else:
        print(*(f"{name:<10} {_readable(figure)}" for name, figure in figures.items() if figure is not None), sep="\n")
    return 0
