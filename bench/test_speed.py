import functools
import time
import timeit
import tracemalloc

import numpy as np
import pytest

from bench.table import ROWS

SECONDS_FOR_A_ROW = 3
ELEMENTS_A_TURN = 10**6  # smaller calls are repeated up to this, so that the clock can resolve them
WARM_UP = 0.02  # seconds
PAUSE = 0.05  # seconds; OpenMP's threads spin after a loop, and would take a core from the next turn


def peak_memory(race):
    """The most bytes that NumPy, numba and Python hold at once during our call."""
    call = race.ours if race.into is None else functools.partial(race.into, np.asarray(race.ours()))
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def settle(call, seconds_a_call):
    """Wait for the threads of the last turn to stop spinning. A short call is then repeated, to wake the machine up."""
    time.sleep(PAUSE)
    timeit.timeit(call, number=int(WARM_UP / seconds_a_call))


def seconds_of(call):
    return timeit.timeit(call, number=1)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_speed(row, benchmark, tiny, results):
    race = row.prepare(min(row.size, 40_000) if tiny else row.size)
    race.agree(race.ours(), race.peer())
    if tiny:
        benchmark.pedantic(race.ours)
        return

    # Ours and the peer take turns, so that both meet the same moods of the machine.
    our_guess = seconds_of(race.ours)
    peer_guess = seconds_of(race.peer)
    calls = max(ELEMENTS_A_TURN // row.size, 1) if max(our_guess, peer_guess) < PAUSE else 1
    one_round = calls * (our_guess + peer_guess) + 2 * PAUSE
    peer_times = []

    def peers_turn():
        settle(race.peer, peer_guess)
        peer_times.append(timeit.timeit(race.peer, number=calls))
        settle(race.ours, our_guess)

    benchmark.pedantic(
        lambda: timeit.timeit(race.ours, number=calls),
        setup=peers_turn,
        rounds=int(np.clip(SECONDS_FOR_A_ROW / one_round, 3, 40)),
    )
    seconds = benchmark.stats["min"] / calls
    peer_seconds = min(peer_times) / calls / race.peer_share
    figures = {"seconds": seconds, "ratio": peer_seconds / seconds, "memory": None}
    if race.memory:
        figures["memory"] = peak_memory(race) / race.memory
    benchmark.extra_info.update(figures)
    results.speed.append((row, figures))
    assert figures["ratio"] >= row.floor
    assert (figures["memory"] or 0) <= 1
