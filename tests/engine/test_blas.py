from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import fastnmm as nm
from tests.conftest import output_of, python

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


def limits():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_the_limit_lasts_until_the_last_user_leaves_and_not_in_a_forked_child():
    code = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        from fastnmm._engine import blas
        from tests.engine.test_blas import limits

        first, second, other_thread = blas.one_thread(), blas.one_thread(), ThreadPoolExecutor(1)
        before = limits()
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        print(other_thread.submit(limits).result())
        if hasattr(os, "fork") and not os.fork():
            os._exit(limits() != before)
        assert not hasattr(os, "fork") or not os.wait()[1]
        other_thread.submit(second.__exit__, None, None, None).result()
        print(limits() == before)
    """
    assert output_of(python(code, OPENBLAS_NUM_THREADS="2")).split() == ["{1}", "True"]


def test_concurrent_calls_have_the_bits_of_a_lone_one_and_change_nothing():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import fastnmm as nm
        from tests.engine.test_blas import limits

        def peaks(n):
            return nm.correlated_max(0.9 ** abs(np.subtract.outer(range(n), range(n))), size=300, rng=0).tobytes()

        alone = [peaks(n) for n in (200, 300)]
        before = limits()
        print(list(ThreadPoolExecutor(4).map(peaks, [200, 300] * 6)) == alone * 6, limits() == before)
    """
    assert output_of(python(code, OPENBLAS_NUM_THREADS="2")) == "True True"
