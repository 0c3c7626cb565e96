"""What would hold each large call back on many cores, measured on two. It needs Linux, Python 3.11 and an idle machine.

"GIL held" is the share of a call on one thread for which it holds the GIL. Once threads compete, each release
also costs a wake-up. "Alone" is the share of a call's work that one of two threads does while the other waits.
A call cannot speed up by more than one over either share.
"""

import argparse
import ctypes
import functools
import os
import sys
import threading
import time
import traceback

import numba
import numpy as np

from bench import large_calls, pages

# The most that is allowed of a call that has a floor on 16 cores.
GIL_FLOOR = 0.02
ALONE_FLOOR = 0.03

LEAST_SECONDS = 0.2  # for which each measure is repeated

POLLS, HELD, RELEASES, STOP = range(4)  # the words that the watching thread shares


@functools.cache
def watcher():
    """Compile a loop that polls the GIL. In Python 3.11 the current thread state is its holder's, or null."""
    holder = ctypes.CFUNCTYPE(ctypes.c_size_t)(("_PyThreadState_UncheckedGet", ctypes.pythonapi))

    @numba.njit("void(int64[::1])", nogil=True)
    def watch(counts):
        was_held = True
        while not counts[STOP]:
            is_held = holder() != 0
            counts[POLLS] += 1
            counts[HELD] += is_held
            counts[RELEASES] += was_held and not is_held
            was_held = is_held

    return watch


def watch_gil(call):
    """Return the share of `call` for which the GIL is held, its seconds, and how often it releases the GIL."""
    cores = os.sched_getaffinity(0)
    counts = np.zeros(4, np.int64)
    thread = threading.Thread(target=watcher(), args=(counts,))
    thread.start()
    try:
        os.sched_setaffinity(thread.native_id, {max(cores)})
        os.sched_setaffinity(0, {min(cores)})
        time.sleep(0.01)
        before, started = counts.copy(), time.perf_counter()
        call()
        seconds, seen = time.perf_counter() - started, counts - before
    finally:
        counts[STOP] = 1
        thread.join()
        os.sched_setaffinity(0, cores)
    return seen[HELD] / max(seen[POLLS], 1), seconds, seen[RELEASES]


def share_alone(call):
    """Return the share of the work of `call`, which uses two threads, that one of them does alone.

    With `alone` seconds of such work and `shared` of the rest, the call takes alone + shared / 2 by the clock, and
    alone + shared of the processor's time. Unlike a speed-up, this is not misled when threads compete for memory.
    Waiting for the GIL counts as alone. It misses up to 0.1 ms after each compiled loop, while the idle thread spins.
    """
    used_before, started = time.process_time(), time.perf_counter()
    call()
    seconds, used = time.perf_counter() - started, time.process_time() - used_before
    return float(np.clip((2 * seconds - used) / used, 0, 1))


def least(measure, call):
    """Return the least of several measures, since other work on the machine raises them."""
    started = time.perf_counter()
    results = []
    while len(results) < 3 or time.perf_counter() - started < LEAST_SECONDS:
        results.append(measure(call))
    return min(results)


def measure(large_call, data):
    """Return the call's cells in the table, and whether it is within both floors."""
    call = large_call.prepare(data)
    call(workers=2)  # compiles, and starts the threads
    held, seconds, releases = least(watch_gil, functools.partial(call, workers=1))
    alone = least(share_alone, functools.partial(call, workers=2))
    is_within = large_call.floor is None or (held < GIL_FLOOR and alone < ALONE_FLOOR)
    between_releases = pages.duration(seconds / max(releases, 1))
    return [large_call.name, pages.duration(seconds), f"{held:.1%}", between_releases, f"{alone:.1%}"], is_within


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    large_calls.add_arguments(parser)
    options = parser.parse_args()
    if sys.version_info[:2] != (3, 11) or sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("This measure needs Linux, Python 3.11 and two cores.")

    data = large_calls.Data(options.scale)
    print(pages.markdown(["call", "on one core", "GIL held", "released every", "alone"], []), flush=True)
    problems = []
    for call in large_calls.chosen(options.phrases):
        try:
            cells, is_within = measure(call, data)
        except Exception:
            traceback.print_exc(limit=-3)
            problems.append(f"{call.name}: it was not measured")
            continue
        print(pages.line(cells), flush=True)
        if not is_within and options.scale == 1:
            problems.append(f"{call.name}: the floors are {GIL_FLOOR:.0%} with the GIL, and {ALONE_FLOOR:.0%} alone")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
