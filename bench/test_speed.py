import functools
import time
import timeit
import tracemalloc

import numpy as np
import pytest

from bench.table import ROWS

SECONDS_FOR_A_ROW = 8
PAUSE = 0.05  # seconds; OpenMP's threads spin after a loop, and would take a core from the next turn


def peak_memory(race):
    """The most bytes that NumPy, numba and Python hold at once during our call."""
    call = race.ours if race.into is None else functools.partial(race.into, np.asarray(race.ours()))
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def after_a_pause(call, repeats):
    """The seconds that the calls take, once the threads of the last turn have stopped spinning."""
    time.sleep(PAUSE)
    return timeit.timeit(call, number=repeats)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_speed(row, benchmark, tiny, results):
    race = row.prepare(min(row.size, 40_000) if tiny else row.size)
    ours = race.ours()
    started = time.perf_counter()
    theirs = race.peer()
    first_peer_time = time.perf_counter() - started
    race.agree(ours, theirs)
    del ours, theirs
    if tiny:
        benchmark.pedantic(race.ours)
        return

    # Ours and the peer take turns, so that both meet the same moods of the machine.
    calls = max(10**6 // row.size, 1) if first_peer_time < 0.05 else 1
    one_round = first_peer_time * calls + timeit.timeit(race.ours, number=calls)
    peer_times = []

    def peers_turn():
        peer_times.append(after_a_pause(race.peer, calls))
        time.sleep(PAUSE)

    benchmark.pedantic(
        lambda: timeit.timeit(race.ours, number=calls),
        setup=peers_turn,
        rounds=int(np.clip(SECONDS_FOR_A_ROW / (one_round + 2 * PAUSE), 3, 40)),
    )
    seconds, peer_seconds = benchmark.stats["min"] / calls, min(peer_times) / calls / race.peer_share
    figures = {"seconds": seconds, "ratio": peer_seconds / seconds, "memory": None}
    if race.memory:
        figures["memory"] = peak_memory(race) / race.memory
    benchmark.extra_info.update(figures)
    results.speed.append((row, figures))
    assert figures["ratio"] >= row.floor
    assert (figures["memory"] or 0) <= 1
