"""The checks on normal draws and on many cores can fail."""

import numpy as np
import pytest

from bench import cores
from bench.large_calls import LargeCall
from bench.rows.random import same_quantiles


@pytest.mark.parametrize(("n", "mean", "sigma"), [(100, 0.7, 1), (2**16, 0.7, 1), (2**16, 0.03, 1), (2**16, 0, 1.05)])
def test_draws_from_another_law_are_rejected(n, mean, sigma):
    ours, theirs = np.random.default_rng(0).standard_normal((2, n))
    same_quantiles(ours, theirs)
    with pytest.raises(AssertionError):
        same_quantiles(mean + sigma * ours, theirs)


def test_the_floors_for_many_cores_are_judged_where_there_are_that_many():
    scaling, against_prange = LargeCall("call", 8, 14, print), LargeCall("call", None, None, print, prange=print)
    assert cores.shortfall(scaling, [1, 16], {"seconds": [7.9, 1]})
    assert not cores.shortfall(scaling, [1, 16], {"seconds": [8.1, 1]})
    assert not cores.shortfall(scaling, [1, 2], {"seconds": [1, 1]})
    assert cores.shortfall(against_prange, [1, 16], {"seconds": [2, 1], "prange": 0.89})
    assert not cores.shortfall(against_prange, [1, 16], {"seconds": [2, 1], "prange": 0.91})


def test_a_row_that_raises_is_reported_and_the_rest_are_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "best_time", lambda call: 1.0)
    calls = [LargeCall("broken", 8, 14, lambda data: 1 / 0), LargeCall("sound", 8, 14, lambda data: dict)]
    cores.measure_all(calls, 1, [1, 2], tmp_path / "run.json")
    run = cores.load([tmp_path / "run.json"])
    assert list(run["rows"]) == ["sound"]
    assert list(cores.problems(calls, run)) == ["broken: it was not measured"]
