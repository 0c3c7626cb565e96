import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests import naive
from tests.conftest import sparse

SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, max_side=20)


@st.composite
def data_and_parameters(draw):
    """An array, and two parameters of any shapes that broadcast against it."""
    z = draw(
        arrays.arrays(draw(st.sampled_from([np.float32, np.float64])), SHAPES, elements=st.floats(-8, 8, width=32))
    )
    shapes = st.tuples(*(st.sampled_from([1, length]) for length in z.shape)) | st.just(())
    return z, *(draw(arrays.arrays(float, shapes, elements=st.floats(0, 4))) for _ in range(2))


@given(data_and_parameters())
def test_maps_match_numpy(case):
    z, threshold, _ = case
    for fast, plain in (nm.soft_threshold, naive.soft_threshold), (nm.hard_threshold, naive.hard_threshold):
        assert_array_equal(fast(z, threshold), plain(z, threshold).astype(z.dtype), strict=True)


@given(data_and_parameters(), st.sampled_from([None, 0, -1]))
def test_soft_sure_matches_numpy(case, axis):
    assert_allclose(nm.soft_sure(*case, axis=axis), naive.soft_sure(*case, axis), atol=1e-9, strict=True)


@given(data_and_parameters(), st.sampled_from([None, 0, -1]))
def test_estimate_sigma_matches_numpy(case, axis):
    assert_array_equal(nm.estimate_sigma(case[0], axis=axis), naive.estimate_sigma(case[0], axis), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("offset", [0, 1, 5])
def test_large_output_at_any_alignment(rng, dtype, offset):
    z = rng.standard_normal((9, 1_000_003), dtype)
    threshold, guarded = rng.random((9, 1)), np.full(z.size + 8, 7, dtype)
    out = guarded[offset : offset + z.size].reshape(z.shape)
    assert nm.soft_threshold(z, threshold, out=out) is out
    assert_array_equal(out, naive.soft_threshold(z, threshold).astype(dtype))
    assert (np.delete(guarded, np.s_[offset : offset + z.size]) == 7).all()
    assert_array_equal(nm.soft_threshold(z, threshold), out)


@pytest.mark.parametrize("threshold", [0, 1e-170, 1e-149, 0.1, 2**0.5, 1.9, 1e149, 1e153])
@pytest.mark.parametrize("size", [3, 16, 31, 70_001])
def test_the_shortcut_for_a_plain_vector_has_the_same_bits(rng, threshold, size):
    near = [np.nextafter(threshold, 0), threshold, np.nextafter(threshold, np.inf), 1e-200, 1e200, 0.7]
    for choices in near, near[:3]:
        z = rng.choice(choices, size) * rng.choice([-1, 1], size)
        assert nm.soft_sure(z, threshold, 1.3) == nm.soft_sure(z, threshold, 1.3, axis=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_shortcut_finds_a_bad_value_in_any_place(bad):
    for place in range(29):
        z = np.zeros(29)
        z[place] = bad
        with pytest.raises(ValueError, match=f"index {place}"):
            nm.soft_sure(z, 1, 1)


@pytest.mark.parametrize("threshold", [0.0, 1.0, np.inf])
def test_what_is_cut_is_never_minus_zero(threshold):
    z = np.array([-0.0, 0.0, -1.0, 1.0, -0.5])
    result = nm.soft_threshold(z, threshold)
    assert not np.signbit(result[np.abs(z) <= threshold]).any()


def test_soft_sure_averages_to_the_true_loss(rng):
    mu, sigma = np.repeat([0.0, 1.0, 4.0], [30, 10, 10]), np.linspace(0.5, 2, 50)[None]
    z = mu + sigma * rng.standard_normal((40_000, 50))
    gap = nm.soft_sure(z, 1.2, sigma, axis=1) - np.sum((nm.soft_threshold(z, 1.2) - mu) ** 2, axis=1)
    assert abs(gap.mean()) < 4 * gap.std() / 200 < 0.5


@pytest.mark.parametrize("n", [1, 7, 1000, 2**18 - 1, 2**18, 2**20 + 1])
@pytest.mark.parametrize("decimals", [1, 7, 15])
def test_whole_curve(rng, n, decimals):
    z = sparse(rng, n).round(decimals)
    thresholds, sure = nm.sure_curve(z, 0.9)
    expected = naive.sure_curve(z, 0.9)
    assert_array_equal(thresholds, expected[0])
    assert_allclose(sure, expected[1], rtol=0, atol=1e-12 * n)


@pytest.mark.parametrize("unequal", [False, True])
@pytest.mark.parametrize("n", [50, 300_000])
def test_curve_on_a_grid_in_any_order(rng, unequal, n):
    z, grid = sparse(rng, n).round(1), [2.0, 0.0, 0.5, np.inf, 0.5, 1.05, 1e300]
    sigma = rng.uniform(0.5, 2, n) if unequal else 1.5
    thresholds, sure = nm.sure_curve(z, sigma, grid)
    assert_array_equal(thresholds, grid)
    assert_allclose(sure, [naive.soft_sure(z, t, sigma) for t in grid], rtol=0, atol=1e-11 * n)


def test_whole_curve_with_a_sigma_for_each_element(rng):
    z, sigma = sparse(rng, 200).round(1), rng.uniform(0.5, 2, 200)
    thresholds, sure = nm.sure_curve(z, sigma)
    assert_array_equal(thresholds, np.unique(np.append(0, np.abs(z))))
    assert_allclose(sure, [naive.soft_sure(z, t, sigma) for t in thresholds])


@pytest.mark.parametrize("n", [300, 300_000])
def test_sure_shrink_and_its_hybrid(rng, n):
    z = np.stack([rng.standard_normal(n), 2 * sparse(rng, n), 20 * rng.standard_normal(n)], axis=1)
    sigma = np.array([[1.0, 2.0, 1.0]])
    for hybrid, rule in (False, lambda *a: naive.sure_threshold(*a)[0]), (True, naive.hybrid_threshold):
        thresholds = [rule(column, s) for column, s in zip(z.T, sigma[0], strict=True)]
        assert_allclose(
            nm.sure_shrink(z, sigma, axis=0, hybrid=hybrid), naive.soft_threshold(z, thresholds), atol=1e-14
        )


def test_hybrid_needs_one_sigma(rng):
    z = sparse(rng, 100)
    assert_array_equal(nm.sure_shrink(z, np.ones(100), hybrid=True), nm.sure_shrink(z, 1, hybrid=True))
    with pytest.raises(ValueError, match="one sigma for each vector"):
        nm.sure_shrink(z, rng.random(100), hybrid=True)


@pytest.mark.parametrize("hybrid", [False, True])
def test_no_noise_returns_the_data(rng, hybrid):
    z = np.append(0, sparse(rng, 100))
    assert_array_equal(nm.sure_shrink(z, 0, hybrid=hybrid), z)
    assert nm.sure_threshold(z, 0) == (0, 0)


def test_universal_threshold():
    assert nm.universal_threshold(1, 3) == 0
    assert_allclose(nm.universal_threshold(1e6, [1, 2]), [5.256521769756932, 10.513043539513864])


@pytest.mark.parametrize("n", [1, 2, 100, 2**18, 2**18 + 1])
@pytest.mark.parametrize("signal", [0, 1, 3, 30])
@pytest.mark.parametrize("q", [0.05, 0.9, 1])
def test_fdr_threshold(rng, n, signal, q):
    z = 2 * (rng.standard_normal((2, n)) + signal * (rng.random(n) < 0.3))
    expected = [naive.fdr_threshold(row, sigma, q) for row, sigma in zip(z, (2, 1.5), strict=True)]
    assert_array_equal(nm.fdr_threshold(z, [[2], [1.5]], q=q, axis=1), expected)
