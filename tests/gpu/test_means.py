"""Thresholds, sums, shrinkage and searches give the CPU's answers on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm._engine.vectors.device import DeviceVectors
from fastnmm._means.searches import ranks, threshold
from tests.conftest import sparse
from tests.gpu.conftest import only_real, size

N = size(301, 10_000_001)
ROWS, WIDTH = size((7, 13), (20_001, 301))

LAYOUTS = {
    "float64": lambda z: z,
    "float32": lambda z: z.astype(np.float32),
    "int16": lambda z: (4 * z).astype(np.int16),
    "strided": lambda z: z[::-2],
    "transposed": lambda z: z.T,
}


def both(cp, function, *arguments, layout=LAYOUTS["float64"], **options):
    """Return the results on a GPU and on the CPU. The layout is applied to the data where it lies."""
    z, *others = arguments
    uploaded = [cp.asarray(value) if isinstance(value, np.ndarray) else value for value in others]
    return function(layout(cp.asarray(z)), *uploaded, **options), function(layout(z), *others, **options)


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert_array_equal(ours.get(), theirs)
    assert_array_equal(np.signbit(ours.get()[theirs == 0]), np.signbit(theirs[theirs == 0]))


def assert_same_sums(ours, theirs):
    assert type(ours) is type(theirs)
    assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("function", [nm.soft_threshold, nm.hard_threshold])
def test_thresholds_have_the_same_bits(cp, rng, function, layout):
    assert_same_bits(*both(cp, function, sparse(rng, 3, N // 3), 0.7, layout=layout))


@pytest.mark.parametrize("function", [nm.soft_threshold, nm.hard_threshold])
@pytest.mark.parametrize("threshold", [0, 1, np.inf])
def test_special_values_pass_through(cp, function, threshold):
    assert_same_bits(*both(cp, function, np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1e308, 5e-324]), threshold))


@pytest.mark.parametrize("shape", [(ROWS, 1), (1, 2 * WIDTH), (ROWS, 2 * WIDTH)])
def test_a_threshold_for_each_row_column_or_element(cp, rng, shape):
    z, threshold = sparse(rng, ROWS, 2 * WIDTH), rng.random(shape)
    assert_same_bits(*both(cp, nm.soft_threshold, z, threshold))
    assert_same_bits(nm.soft_threshold(cp.asarray(z), threshold), nm.soft_threshold(z, threshold))


def test_complex_values_keep_their_phase(cp, rng):
    ours, theirs = both(cp, nm.soft_threshold, sparse(rng, N) + 1j * sparse(rng, N), 1)
    assert_allclose(ours.get(), theirs, rtol=0, atol=1e-14)


def test_out_may_be_the_input_or_strided(cp, rng):
    z = sparse(rng, N)
    in_place, room = cp.asarray(z), cp.zeros(2 * N)
    nm.sure_shrink(in_place, 1, out=room[::2])
    assert nm.sure_shrink(in_place, 1, out=in_place) is in_place
    assert_same_bits(in_place, nm.sure_shrink(z, 1))
    assert_same_bits(room[::2], nm.sure_shrink(z, 1))
    assert not room[1::2].any()
    with pytest.raises(ValueError, match="out overlaps"):
        nm.soft_threshold(room[1:], 1, out=room[:-1])


SUMS = [nm.soft_sure, nm.soft_risk, nm.hard_risk, nm.linear_sure, nm.linear_risk]


@pytest.mark.parametrize("function", SUMS)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sums(cp, rng, function, axis):
    z = sparse(rng, 3, N // 3)
    assert_same_sums(*both(cp, function, z, 0.7, 1.1, axis=axis))
    assert_same_sums(*both(cp, function, z, rng.random((3, 1)), 0.5 + rng.random(z.shape), axis=axis))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_sums_in_any_layout_are_the_same_on_every_run(cp, rng, layout):
    z = sparse(rng, 3, N // 3)
    ours, theirs = both(cp, nm.soft_sure, z, 0.7, 1, layout=layout)
    assert_same_sums(ours, theirs)
    assert nm.soft_sure(layout(cp.asarray(z)), 0.7, 1) == ours


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("target", [0.5, "mean"])
def test_james_stein(cp, rng, axis, target):
    z = sparse(rng, ROWS, WIDTH)
    sigma = 1.0 if axis is None else 0.5 + rng.random((ROWS, 1))
    ours, theirs = both(cp, nm.james_stein, z, sigma, axis=axis, target=target)
    assert_allclose(ours.get(), theirs, rtol=0, atol=1e-12)
    for function in nm.james_stein_sure, nm.james_stein_risk:
        assert_allclose(*both(cp, function, z, sigma, axis=axis, target=target), rtol=1e-11, atol=1e-11)
    assert_same_sums(*both(cp, nm.oracle_factor, z, 0.5 + rng.random(z.shape), axis=axis))


SIGNALS = {
    "sparse": sparse,
    "ties": lambda rng, *shape: sparse(rng, *shape).round(),
    "zeros": lambda rng, *shape: np.zeros(shape),
    "all large": lambda rng, *shape: 100 + sparse(rng, *shape),
    "float32": lambda rng, *shape: sparse(rng, *shape).astype(np.float32),
}


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=SIGNALS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((N,), None), ((ROWS, WIDTH), 1), ((WIDTH, ROWS), 0), ((ROWS, 7), 1), ((2, N // 2), 1)]
)
def test_searches_find_the_same_threshold(cp, rng, signal, shape, axis):
    z = signal(rng, *shape)
    for sigma, most in (1.0, np.inf), (1.0, 0.5), (0.5 + rng.random(shape), np.inf):
        ours, theirs = both(cp, nm.sure_threshold, z, sigma, axis=axis, max_threshold=most)
        assert_array_equal(ours.threshold, theirs.threshold)
        assert_allclose(ours.sure, theirs.sure, rtol=0, atol=1e-12 * z.size)
    assert_array_equal(*both(cp, nm.estimate_sigma, z, axis=axis))
    assert_array_equal(*both(cp, nm.fdr_threshold, z, 1, axis=axis))


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_searches_at_any_scale(cp, rng, scale):
    z = scale * sparse(rng, N)
    assert_same_bits(*both(cp, nm.sure_shrink, z, scale))
    assert_same_bits(*both(cp, nm.sure_shrink, z, scale * (0.5 + rng.random(N))))


@pytest.mark.parametrize(("shape", "axis"), [((N,), None), ((ROWS, 7), 1), ((2, size(13, 3000)), 1)])
def test_subnormal_float32_values_are_not_taken_for_zero(cp, rng, shape, axis):
    z = (1e-39 * sparse(rng, *shape)).astype(np.float32)
    for sigma in 1e-39, (1e-39 * (0.5 + rng.random(shape))).astype(np.float32):
        assert_same_bits(*both(cp, nm.sure_shrink, z, sigma, axis=axis))
    assert_array_equal(*both(cp, nm.estimate_sigma, z, axis=axis))
    assert_array_equal(nm.soft_threshold(cp.asarray(z), 0, out=cp.empty(shape)).get(), z)


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=SIGNALS)
@pytest.mark.parametrize("capacity", size([12, 1000], [10_000, 10**8]))
def test_survivors_are_thinned_out_where_they_lie(cp, rng, monkeypatch, signal, capacity):
    z = signal(rng, N)
    sigmas = 1.0, 0.5 + rng.random(N)
    expected = [nm.sure_threshold(z, sigma) for sigma in sigmas], nm.estimate_sigma(z)
    monkeypatch.setattr(DeviceVectors, "_capacity", lambda *_: capacity)
    for module in ranks, threshold:
        monkeypatch.setattr(module, "FEW", 2)
    found = [nm.sure_threshold(cp.asarray(z), sigma) for sigma in sigmas]
    assert [best.threshold for best in found] == [best.threshold for best in expected[0]]
    assert_allclose(found, expected[0], rtol=0, atol=1e-12 * N)
    assert found == [nm.sure_threshold(cp.asarray(z), sigma) for sigma in sigmas]
    assert nm.estimate_sigma(cp.asarray(z)) == expected[1]


def test_hybrid_and_curves(cp, rng):
    z = sparse(rng, ROWS, WIDTH)
    assert_same_bits(*both(cp, nm.sure_shrink, z, 0.5 + rng.random((ROWS, 1)), axis=1, hybrid=True))
    for sigma in 1, 0.5 + rng.random(z.shape):
        for grid in None, np.linspace(0, 3, 7):
            assert_same_sums(*both(cp, nm.sure_curve, z, sigma, grid))


NEED_FINITE = {
    "sum": lambda z, **options: nm.soft_sure(z, 1, 1, **options),
    "search": lambda z, **options: nm.sure_shrink(z, 1, **options),
    "sigma each": lambda z, **options: nm.sure_shrink(z, np.ones(z.shape), **options),
    "median": nm.estimate_sigma,
    "step up": lambda z, **options: nm.fdr_threshold(z, 1, **options),
}


@pytest.mark.parametrize("function", NEED_FINITE.values(), ids=NEED_FINITE)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("axis", [None, 1])
def test_what_is_not_finite_is_named(cp, rng, function, bad, axis):
    z = sparse(rng, ROWS, WIDTH)
    z[5, 3] = bad
    with pytest.raises(ValueError, match=r"NaN or an infinity at index \(5, 3\)"):
        function(cp.asarray(z), axis=axis)


def test_empty_arrays(cp):
    empty = cp.zeros((0, 3))
    assert nm.soft_threshold(empty, 1).shape == (0, 3)
    assert nm.sure_shrink(empty, 1, axis=1).shape == (0, 3)
    assert nm.soft_sure(empty, 1, 1) == 0
    with pytest.raises(ValueError, match="z is empty"):
        nm.sure_threshold(empty, 1)


@only_real
def test_more_than_2_to_the_32_elements(cp):
    n = 2**32 + 5
    if cp.cuda.Device().mem_info[0] < 5 * n:
        pytest.skip("needs 22 GB on the GPU")
    z = cp.full(n, 0.25, np.float32)
    z[-1] = 3
    assert nm.soft_sure(z, 1, 1) == (n - 1) * (0.25**2 - 1) + 2
    assert nm.sure_threshold(z, 1).threshold == 0.25
    nm.soft_threshold(z, 1, out=z)
    assert (float(z[-2]), float(z[-1])) == (0, 2)
