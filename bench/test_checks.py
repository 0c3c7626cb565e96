"""The checks on normal draws and on many cores can fail."""

import numpy as np
import pytest

from bench.cores import Row, shortfall
from bench.rows.random import same_quantiles


@pytest.mark.parametrize(("n", "mean", "sigma"), [(100, 0.7, 1), (2**16, 0.7, 1), (2**16, 0.03, 1), (2**16, 0, 1.05)])
def test_draws_from_another_law_are_rejected(n, mean, sigma):
    ours, theirs = np.random.default_rng(0).standard_normal((2, n))
    same_quantiles(ours, theirs)
    with pytest.raises(AssertionError):
        same_quantiles(mean + sigma * ours, theirs)


def test_the_floors_for_many_cores_are_judged_where_there_are_that_many():
    scaling, against_prange = Row("call", print), Row("call", print, must_scale=False, prange=print)
    assert shortfall(scaling, {1: 7.9, 16: 1}, None)
    assert not shortfall(scaling, {1: 8.1, 16: 1}, None)
    assert not shortfall(scaling, {1: 1, 2: 1}, None)
    assert shortfall(against_prange, {1: 2, 16: 1}, 0.89)
    assert not shortfall(against_prange, {1: 2, 16: 1}, 0.91)
