"""The pacer, on a clock that the test sets."""

import pytest

from fastnmm._engine import pacing


def pace(monkeypatch, count, threads, cost, speed_up, first_call=0.0):
    """Return the time taken over that of the quicker way, and the time of the longest task."""
    clock, pieces = [0.0], []

    def run(task, items, workers):
        seconds = cost * sum(map(len, items)) / (speed_up if workers > 1 else 1)
        clock[0] += 1e-4 + seconds + (0 if pieces else first_call)
        for item in items:
            task(item)

    monkeypatch.setattr(pacing.tasks, "run", run)
    monkeypatch.setattr(pacing.time, "perf_counter", lambda: clock[0])
    pacing.Pacer(threads, calls_python=True).run(pieces.append, range(count))
    assert [item for piece in pieces for item in piece] == list(range(count))
    return (clock[0] - first_call) / (count * cost / max(speed_up, 1)), cost * max(map(len, pieces))


@pytest.mark.parametrize(("threads", "speed_up"), [(2, 0.5), (2, 1.9), (16, 0.2), (16, 14)])
@pytest.mark.parametrize(("count", "cost"), [(500_000, 4e-6), (3000, 1e-3), (2000, 1.0)])
@pytest.mark.parametrize("first_call", [0, 2])
def test_work_runs_the_quicker_way_in_short_tasks(monkeypatch, threads, speed_up, count, cost, first_call):
    slowdown, longest = pace(monkeypatch, count, threads, cost, speed_up, first_call)
    assert slowdown < 1.1
    assert longest <= max(cost, 4 * pacing.TASK_SECONDS)
