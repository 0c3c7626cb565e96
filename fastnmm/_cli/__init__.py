"""The `fastnmm` program."""

import _thread
import argparse
import importlib
import pkgutil
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

from fastnmm._cli import commands, errors, report, streaming

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130  # what a shell reports after Ctrl-C
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has no SIGHUP
REPEAT_AFTER = 0.1  # seconds: too short for a person to notice


class Stopped(KeyboardInterrupt):
    """A request to stop. Once a plain KeyboardInterrupt has left an `exec`, Python kills itself at exit."""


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


def _until_stopped(command: Callable[[], report.Report]) -> report.Report:
    """Return the command's result, or raise `Stopped` on a signal, so that its drafts are removed.

    The exception comes up wherever the main thread happens to be. Python drops it in a finaliser or a callback, a
    library may catch it or raise another, and it would cut short any cleaning up. So the request is kept, and repeated
    until the command has ended. A signal that is ignored, as under `nohup`, stays ignored.
    """
    request: signal.Signals | None = None
    is_running = False
    ended = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal request
        request = signal.Signals(number)
        is_cleaning_up = sys.exception() is not None
        if is_running and not is_cleaning_up:
            raise Stopped

    def repeat() -> None:
        while not ended.wait(REPEAT_AFTER):
            if request:
                _thread.interrupt_main(request)

    heeded = [stop for stop in SIGNALS if signal.getsignal(stop) is not signal.SIG_IGN]
    earlier_handlers = {stop: signal.signal(stop, handle) for stop in heeded}
    earlier_hook = sys.unraisablehook
    sys.unraisablehook = lambda dropped: None if dropped.exc_type is Stopped else earlier_hook(dropped)
    repeater = threading.Thread(target=repeat)
    repeater.start()
    try:
        is_running = True
        return command()
    except Exception:
        if request:  # the error is what a library made of the request
            raise Stopped from None
        raise
    finally:
        is_running = False  # before any call, in which a signal could be handled
        ended.set()
        repeater.join()
        sys.unraisablehook = earlier_hook
        for stop, handler in earlier_handlers.items():
            signal.signal(stop, handler)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    options = _parser().parse_args(_with_sigmas_joined(sys.argv[1:] if argv is None else argv))
    options.progress = sys.stderr.isatty()
    streaming.WORKERS.set(options.workers)
    streaming.PROGRESS.set(options.progress)
    try:
        with errors.printing_warnings():
            figures = _until_stopped(lambda: options.run(options))
    except KeyboardInterrupt:
        print("fastnmm: interrupted", file=sys.stderr)
        return INTERRUPTED
    except errors.EXPECTED as error:
        print("fastnmm:", errors.one_line(error), file=sys.stderr)
        return FAILED

    print(report.as_json(figures) if options.json else report.as_text(figures))
    return FAILED if figures.get("failed") else 0  # of several files, some may have failed
