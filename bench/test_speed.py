import time
import timeit
import tracemalloc

import numpy as np
import pytest

from .table import ROWS

SECONDS_FOR_A_ROW = 8


def extra_memory(call):
    """Peak bytes allocated by NumPy, numba and Python during a call, less its result if that is new."""
    tracemalloc.start()
    result = call()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - (min(result.nbytes, held) if isinstance(result, np.ndarray) else 0)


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
    benchmark.pedantic(
        lambda: timeit.timeit(race.ours, number=calls),
        setup=lambda: peer_times.append(timeit.timeit(race.peer, number=calls)),
        rounds=int(np.clip(SECONDS_FOR_A_ROW / one_round, 3, 40)),
    )
    seconds, peer_seconds = benchmark.stats["min"] / calls, min(peer_times) / calls / race.peer_share
    figures = {"seconds": seconds, "ratio": peer_seconds / seconds, "memory": None}
    if race.memory:
        figures["memory"] = extra_memory(race.ours) / race.memory
    benchmark.extra_info.update(figures)
    results.speed.append((row, figures))
    assert figures["ratio"] >= row.floor
    assert (figures["memory"] or 0) <= 1
