import functools
import time
import tracemalloc

import numpy as np
import pytest

from bench.table import ROWS

LONG_CALL = 3  # seconds; a longer call is not repeated just to guess its time
LONG_ROUND = 9  # seconds; a longer round is run only once
SHORTEST_TURN = 0.005  # seconds; shorter calls are repeated up to this, so that the timer's own cost is lost
WARM_UP = 0.02  # seconds
PAUSE = 0.05  # seconds
IDLE = 0.5  # of a core, during a pause


def peak_memory(race):
    """Return the most bytes that NumPy, numba and Python hold at once during our call."""
    call = race.ours if race.into is None else functools.partial(race.into, np.asarray(race.ours()))
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def seconds_of(call, repeats=1):
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - started


def wait_until_idle():
    """Wait for OpenMP's threads, which spin after a loop and would take a core from the next turn."""
    while True:
        used_before = time.process_time()
        time.sleep(PAUSE)
        if time.process_time() - used_before < IDLE * PAUSE:
            return


def settle(call, is_short):
    """Wait until the process is idle, and then repeat a short call to wake the machine up."""
    wait_until_idle()
    started = time.perf_counter()
    while is_short and time.perf_counter() - started < WARM_UP:
        call()


# The races that the docs show come first, so that a run which is cut short has measured them.
@pytest.mark.parametrize("row", sorted(ROWS, key=lambda row: row.is_against_ourselves), ids=lambda row: row.key)
def test_speed(row, benchmark, tiny, seconds_a_row, results):
    race = row.prepare(min(row.size, 40_000) if tiny else row.size)
    ours = race.ours()
    started = time.perf_counter()
    theirs = race.peer()
    peer_guess = time.perf_counter() - started
    race.agree(ours, theirs)
    del ours, theirs
    if tiny:
        benchmark.pedantic(lambda: None)
        return

    if peer_guess < 1 + LONG_CALL:  # the first call may have compiled
        peer_guess = seconds_of(race.peer)
    our_guess = seconds_of(race.ours) if peer_guess < LONG_CALL else peer_guess
    calls = max(int(SHORTEST_TURN / max(our_guess, peer_guess)), 1)
    one_round = calls * (our_guess + peer_guess) + 2 * (PAUSE + WARM_UP)
    fewest_rounds = 3 if one_round < LONG_ROUND else 1
    peer_times = []

    # Ours and the peer take turns, so that both meet the same moods of the machine.
    def peers_turn():
        settle(race.peer, peer_guess < WARM_UP)
        peer_times.append(seconds_of(race.peer, calls))
        settle(race.ours, our_guess < WARM_UP)

    rounds = max(int(seconds_a_row / one_round), fewest_rounds)
    benchmark.pedantic(lambda: seconds_of(race.ours, calls), setup=peers_turn, rounds=rounds)
    seconds = benchmark.stats["min"] / calls
    peer_seconds = min(peer_times) / calls / race.peer_share
    figures = {"seconds": seconds, "ratio": peer_seconds / seconds, "memory": None}
    if race.memory:
        figures["memory"] = peak_memory(race) / race.memory
    benchmark.extra_info.update(figures)
    results.add_speed(row, figures)
    assert figures["ratio"] >= row.floor
    assert (figures["memory"] or 0) <= 1
