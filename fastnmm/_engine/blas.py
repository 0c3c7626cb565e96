"""Linear algebra and FFTs whose bits do not depend on the number of threads.

BLAS rounds the rows at the edge of each of its threads' shares differently, and a cluster's workers give it one thread.
Our tasks already fill the cores, so it has one everywhere.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._types import Array

FFT_ROOM = 1 << 20  # values
_thread = threading.local()


@functools.cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  # SciPy has a BLAS of its own, and only those that are loaded are found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """The limit of a BLAS that has one for the whole process, held from the first user's entry to the last one's exit.

    threadpoolctl lets only the thread that set a limit lift it. The first user may not be the last, so a thread is
    started to hold it.
    """

    limit: Any = None

    def reset(self) -> None:
        """Start with no limit, as a forked child must: it has neither the holder nor the users."""
        self._lift()
        self.lock = threading.Lock()
        self.users: set[object] = set()
        self.unwanted = threading.Event()
        self.holder = threading.Thread()

    __init__ = reset

    def _hold(self, ready: threading.Event, unwanted: threading.Event) -> None:
        try:
            self.limit = _libraries().limit(limits=1)
        finally:
            ready.set()
        unwanted.wait()
        self._lift()

    def _lift(self) -> None:
        if self.limit is not None:
            self.limit.restore_original_limits()
            self.limit = None

    def enter(self, user: object) -> None:
        with self.lock:
            self.users.add(user)
            if len(self.users) == 1:
                ready, self.unwanted = threading.Event(), threading.Event()
                self.holder = threading.Thread(target=self._hold, args=(ready, self.unwanted), daemon=True)
                with contextlib.suppress(RuntimeError):  # with no thread to be had, the user's own limit must do
                    self.holder.start()
                    ready.wait()

    def leave(self, user: object) -> None:
        with self.lock:
            self.users.discard(user)
            if not self.users:
                self.unwanted.set()
                if self.holder.is_alive():
                    self.holder.join()


_shared = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.reset)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep BLAS on one thread inside, whatever other threads do. Put it around a loop of products, to save time."""
    libraries = _libraries()
    user = object()
    try:
        _shared.enter(user)
        with libraries.limit(limits=1):  # for a BLAS that has a limit for each thread, such as MKL
            yield
    finally:
        _shared.leave(user)


@one_thread()
def product(left: Array, right: Array) -> Array:
    """Return the sum of products over the last axis of `left` and the first of `right`."""
    return np.tensordot(left, gpu.beside(left, right), axes=1)


def real_fft(lines: Array) -> Array:
    """Return the FFT along the last axis of float64 values. This thread's next call may overwrite the result."""
    shape = *lines.shape[:-1], lines.shape[-1] // 2 + 1
    size = math.prod(shape)
    if type(lines) is not np.ndarray or size > FFT_ROOM:
        return gpu.library_of(lines).fft.rfft(lines)  # type: ignore[no-any-return]
    if not hasattr(_thread, "room"):  # it is kept, since fresh pages are slow, and freeing them holds the GIL
        _thread.room = np.empty(FFT_ROOM, complex)
    return np.fft.rfft(lines, out=_thread.room[:size].reshape(shape))
