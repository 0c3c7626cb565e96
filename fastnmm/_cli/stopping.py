"""Stopping a command on Ctrl-C, SIGTERM or SIGHUP, by an exception, so that its drafts are removed.

The exception comes up wherever the main thread happens to be. Python drops it in a finaliser or a callback, a library
may catch it or raise another, and it would cut short any cleaning up. So the request is kept, and repeated until the
command has ended.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from fastnmm._cli.report import Report

SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has no SIGHUP
REPEAT_AFTER = 0.1  # seconds: too short for a person to notice


class Stopped(KeyboardInterrupt):
    """A request to stop. Once a plain KeyboardInterrupt has left an `exec`, Python kills itself at exit."""


def run(command: Callable[[], Report]) -> Report:
    """Return the command's result, or raise `Stopped`. A signal that is ignored, as under `nohup`, stays ignored."""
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
