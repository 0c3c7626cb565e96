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
from typing import TypeVar

Result = TypeVar("Result")

SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has no SIGHUP
REPEAT_AFTER = 0.1  # seconds: too short for a person to notice


class Stopped(KeyboardInterrupt):
    """A request to stop. Once a plain KeyboardInterrupt has left an `exec`, Python kills itself at exit."""


class _StopRequest:
    """Whether a running command has been asked to stop."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.is_running = False
        self.withdrawn = threading.Event()

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.signal = signal.Signals(number)
        is_cleaning_up = sys.exception() is not None
        if self.is_running and not is_cleaning_up:
            raise Stopped

    def repeat(self) -> None:
        while not self.withdrawn.wait(REPEAT_AFTER):
            if self.signal:
                _thread.interrupt_main(self.signal)

    def run(self, command: Callable[[], Result]) -> Result:
        try:
            self.is_running = True
            return command()
        except Exception:
            if self.signal:  # the error is what a library made of the request
                raise Stopped from None
            raise
        finally:
            self.is_running = False


def _report_unless_stopped(dropped: "sys.UnraisableHookArgs") -> None:
    if dropped.exc_type is not Stopped:
        sys.__unraisablehook__(dropped)


def run(command: Callable[[], Result]) -> Result:
    """Return the command's result, or raise `Stopped`. A signal that is ignored, as under `nohup`, stays ignored."""
    request = _StopRequest()
    heeded = [stop for stop in SIGNALS if signal.getsignal(stop) is not signal.SIG_IGN]
    earlier_handlers = {stop: signal.signal(stop, request.handle) for stop in heeded}
    earlier_hook = sys.unraisablehook
    sys.unraisablehook = _report_unless_stopped
    repeater = threading.Thread(target=request.repeat)
    repeater.start()
    try:
        return request.run(command)
    finally:
        request.withdrawn.set()
        repeater.join()
        sys.unraisablehook = earlier_hook
        for stop, handler in earlier_handlers.items():
            signal.signal(stop, handler)
