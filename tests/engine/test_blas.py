from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import fastnmm as nm

COV = 0.5 + 0.5 * np.eye(40)


@pytest.mark.parametrize(
    "call",
    [
        partial(nm.correlated_max, COV, size=20_000),
        partial(nm.correlated_max, factor=COV[:, :39], size=20_000),
        lambda **options: nm.simulate_risk(nm.sure_shrink, np.zeros(40), cov=COV, replicates=30_001, **options).losses,
    ],
)
def test_the_threads_of_blas_change_no_bit_and_are_left_as_they_were(call):
    with threadpool_limits(1):
        expected = call(rng=0, workers=1)
    before = threadpool_info()
    for workers in 1, 3:
        assert_array_equal(call(rng=0, workers=workers), expected)
    assert threadpool_info() == before
