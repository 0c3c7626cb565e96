import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import jit
from tests.conftest import sparse


@numba.njit(parallel=True)
def fill_in_parallel(z, estimates, sures):
    for row in numba.prange(len(z)):
        threshold, sure = jit.sure_threshold(z[row], 1)
        estimates[0, row] = jit.soft_threshold(z[row], threshold)
        estimates[1, row] = jit.hard_threshold(z[row], threshold)
        estimates[2, row] = jit.sure_shrink(z[row], 1.0)
        estimates[3, row] = jit.james_stein(z[row], 1.0)
        sures[0, row] = sure
        sures[1, row] = jit.soft_sure(z[row], 1, 1)


def users_loop(z):
    results = np.zeros((4, *z.shape)), np.zeros((2, len(z)))
    fill_in_parallel(z, *results)
    return results


def expected_from(z):
    threshold, sure = nm.sure_threshold(z, 1, axis=1, keepdims=True)
    soft = nm.sure_shrink(z, 1, axis=1)
    estimates = [soft, nm.hard_threshold(z, threshold), soft, nm.james_stein(z, 1, axis=1)]
    return estimates, [sure.ravel(), nm.soft_sure(z, 1, 1, axis=1)]


def test_strided_integers(rng):
    z = np.int16(3 * sparse(rng, 100))[::2]
    assert_array_equal(jit.james_stein(z, 1), nm.james_stein(z, 1), strict=True)


def test_estimators_in_a_users_parallel_loop(rng):
    z = sparse(rng, 20, 501)
    for ours, expected in zip(users_loop(z), expected_from(z), strict=True):
        assert_array_equal(ours, expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_row_gets_nan_and_the_rest_are_right(rng, bad):
    z = sparse(rng, 20, 501)
    expected_results = expected_from(z)
    z[3, 77] = bad
    for ours, expected in zip(users_loop(z), map(np.array, expected_results), strict=True):
        expected[:, 3] = np.nan
        assert_array_equal(ours, expected)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_bad_parameters_give_nan(bad):
    z = np.arange(5.0)
    results = [jit.james_stein(z, bad), jit.sure_shrink(z, bad), jit.sure_threshold(z, bad), jit.soft_sure(z, 1.0, bad)]
    if bad != np.inf:
        results += [jit.soft_threshold(z, bad), jit.hard_threshold(z, bad), jit.soft_threshold(2.0, bad)]
        results += [jit.soft_sure(z, bad, 1.0)]
    assert np.isnan(np.hstack(results)).all()


def test_short_vectors_and_no_noise():
    empty, z = np.ones(0), np.array([1e-310, -2e-310, 0.0, 0.0])
    assert np.isnan(jit.sure_threshold(empty, 1.0)).all()
    assert jit.sure_shrink(empty, 1.0).size == jit.james_stein(empty, 1.0).size == jit.soft_sure(empty, 1.0, 1.0) == 0
    assert_array_equal(jit.james_stein(np.ones(2), 5.0), 1)
    assert_array_equal([jit.james_stein(z, 0.0), jit.sure_shrink(z, 0.0)], [z, z])


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e150, 1e300])
def test_any_scale(rng, scale):
    z = sparse(rng, 100)
    for estimator in jit.james_stein, jit.sure_shrink:
        assert_allclose(estimator(z * scale, scale) / scale, estimator(z, 1.0), atol=1e-14)
    assert jit.soft_sure(z * scale, scale, scale) == nm.soft_sure(z * scale, scale, scale)


def test_thresholds_take_scalars():
    values = [-3.0, -1.0, 0.5, 2.0, np.nan, np.inf]
    for ours, public in (jit.soft_threshold, nm.soft_threshold), (jit.hard_threshold, nm.hard_threshold):
        for threshold in 1.0, np.inf:
            assert_array_equal([ours(value, threshold) for value in values], public(values, threshold))
    assert numba.njit(lambda: jit.soft_threshold(5, 2) + jit.hard_threshold(np.float32(1.5), 1))() == 4.5


@numba.njit(parallel=True)
def users_draws(key, out):
    for row in numba.prange(len(out)):
        jit.normal(key, 5 + row * out[0].size, out[row])
    return out


def test_draws_fill_any_layout_in_c_order():
    out = np.zeros((6, 5), np.float32, order="F")
    assert_array_equal(jit.normal(jit.key(3), 0, out), nm.normal(out.shape, rng=3, dtype=np.float32))


def test_draws_are_the_stream_on_any_number_of_threads():
    for threads in 1, numba.config.NUMBA_NUM_THREADS:
        numba.set_num_threads(threads)
        out = np.zeros((30, 1001))
        assert_array_equal(users_draws(jit.key(3), out), nm.normal(out.shape, rng=3, start=5))


def test_draws_outside_the_stream_are_nan():
    key = jit.key(0)
    for start in -1.0, 0.5, np.nan, 2.0**63:
        assert np.isnan(jit.normal(key, start, np.zeros(3))).all()
    assert np.isnan(jit.normal(key[:2], 0.0, np.zeros(3))).all()
    with pytest.raises(numba.TypingError, match="array of floats"):
        jit.normal(key, 0, np.zeros(3, int))
