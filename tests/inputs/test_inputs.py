"""Awkward input gets the right answer, and bad input a clear error."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests import naive
from tests.conftest import sparse

MAPS = {"soft": lambda z, **k: nm.soft_threshold(z, 1, **k), "hard": lambda z, **k: nm.hard_threshold(z, 1, **k)}
ESTIMATORS = MAPS | {
    "sure_shrink": lambda z, **k: nm.sure_shrink(z, 1, **k),
    "james_stein": lambda z, **k: nm.james_stein(z, 1, target="mean", **k),
}
NEED_FINITE = {
    "soft_sure": lambda z, **k: nm.soft_sure(z, 1, 1, **k),
    "sure_threshold": lambda z, **k: nm.sure_threshold(z, 1, **k),
    "unequal": lambda z, **k: nm.sure_threshold(z, np.linspace(1, 2, np.size(z)).reshape(np.shape(z)), **k),
    "sure_curve": lambda z, **k: nm.sure_curve(z, 1, **k),
    "grid": lambda z, **k: nm.sure_curve(z, 1, [0.5, 1], **k),
    "sure_shrink": ESTIMATORS["sure_shrink"],
    "james_stein": ESTIMATORS["james_stein"],
    "linear_sure": lambda z, **k: nm.linear_sure(z, 0.5, 1, **k),
    "estimate_sigma": nm.estimate_sigma,
    "fdr_threshold": lambda z, **k: nm.fdr_threshold(z, 1, **k),
}
ALL = ESTIMATORS | NEED_FINITE


def each(functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


def read_only(z):
    return np.frombuffer(z.tobytes(), z.dtype).reshape(z.shape)


LAYOUTS = {
    "read-only": read_only,
    "big-endian": lambda z: z.astype(">f8"),
    "reversed": lambda z: z[::-1, :, ::-1],
    "Fortran": np.asfortranarray,
    "transposed": lambda z: z.transpose(1, 0, 2),
    "unaligned": lambda z: np.frombuffer(b"." + z.tobytes(), offset=1).reshape(z.shape),
    "float16": lambda z: z.astype(np.float16),
    "int32": lambda z: z.astype(np.int32),
    "bool": lambda z: z > 0,
    "list": np.ndarray.tolist,
    "nothing masked": np.ma.masked_invalid,
}


@each(ALL)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 4, 5), (7, 211, 203)])
def test_any_layout_gives_the_bits_of_a_native_copy(rng, function, layout, shape):
    z = LAYOUTS[layout](sparse(rng, *shape))
    native = np.array(z, np.result_type(np.asarray(z).dtype, np.float32), order="C")
    assert_array_equal(function(z), function(native.copy()), strict=True)
    assert_array_equal(z, native)


@each(ALL)
def test_the_same_bits_for_any_workers(rng, function):
    z = sparse(rng, 1_500_001)
    for workers in 2, 3, 7, -1:
        assert_array_equal(function(z, workers=workers), function(z, workers=1))


def test_the_same_bits_for_any_workers_along_an_axis(rng):
    z = sparse(rng, 3000, 400)
    for function in (NEED_FINITE[name] for name in NEED_FINITE.keys() - {"sure_curve", "grid"}):
        for workers in 2, 3, 7:
            assert_array_equal(function(z, axis=0, workers=workers), function(z, axis=0, workers=1))


def test_small_cases():
    assert_array_equal(nm.soft_threshold([0.0, 3, 0, -5], 0), [0, 3, 0, -5])
    assert nm.sure_threshold([10.0, -12, 15, 20], 1) == (0, 4)
    assert nm.sure_threshold([0.5, 1.5], 1).threshold == 0.5
    assert nm.soft_threshold(3, 1) == 2
    assert nm.sure_threshold(0.5, 1) == (0.5, -0.75)
    assert_array_equal(
        nm.soft_threshold(np.int16([-32768, -5, 32767]), 10), np.float32([-32758, 0, 32757]), strict=True
    )


def test_nan_and_infinity_pass_through_maps():
    z = [np.nan, np.inf, -np.inf, 0.5]
    for function in MAPS.values():
        assert_array_equal(function(z), [np.nan, np.inf, -np.inf, 0])


@pytest.mark.parametrize("function", [nm.soft_threshold, nm.hard_threshold])
@pytest.mark.parametrize("dtype", [np.float32, float, complex])
def test_an_infinite_threshold_zeroes_only_what_is_finite(function, dtype):
    assert_array_equal(function(np.array([np.inf, -np.inf, 3e38], dtype), np.inf), [np.inf, -np.inf, 0])


def test_float32_is_compared_with_the_threshold_as_given():
    z = np.float32([0.1])  # a little above 0.1
    assert nm.hard_threshold(z, 0.1) == z
    assert nm.soft_threshold(z, 0.1) > 0
    assert nm.soft_sure(z, 0.1, 1) == pytest.approx(1.01)


def test_float32_sums_do_not_stall():
    z = np.broadcast_to(np.float32([0.3, -0.9, 1.1, 5.0]), (25_000_000, 4))
    threshold, sure = naive.sure_threshold(z[0], 1)
    assert nm.sure_threshold(z, 1) == (threshold, pytest.approx(25e6 * sure, abs=1e-4))
    assert nm.soft_sure(z, 1, 1) == pytest.approx(25e6 * naive.soft_sure(z[0], 1, 1), rel=1e-12)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    z = np.broadcast_to(np.repeat(np.float32([0.5, 0.5, 0.5, 8]), 1024), (2**19 + 2**18, 4096))
    assert nm.sure_threshold(z, 1) == (0.5, -0.25 * z.size)
    assert nm.soft_sure(z, 0.5, 1) == -0.25 * z.size


def test_complex_values_keep_their_phase():
    assert_allclose(nm.soft_threshold([3 + 4j, 0j, 0.5j], 1), [2.4 + 3.2j, 0, 0])
    z = np.complex64([[3 + 4j, 1j], [3 + 4j, 9j]])
    assert_array_equal(nm.hard_threshold(z, [[1], [5]]), np.complex64([[3 + 4j, 0], [0, 9j]]), strict=True)


@each(NEED_FINITE)
def test_complex_is_refused_elsewhere(function):
    with pytest.raises(TypeError, match="z must be real"):
        function([3 + 4j])


@each(NEED_FINITE)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("n", [11, 600_001])
def test_the_first_value_that_is_not_finite_is_named(rng, function, bad, n):
    z = sparse(rng, n)
    z[-1] = bad
    with pytest.raises(ValueError, match=f"index {n - 1}$"):
        function(z)
    z[3] = bad
    with pytest.raises(ValueError, match=r"index \(0, 3\)"):
        function(z[None])


@each(ALL)
@pytest.mark.filterwarnings("ignore:.*converting a masked element")  # from the sigmas that this test makes
def test_what_is_not_plain_numbers_is_refused(function):
    hidden = np.ma.masked_equal([1.0, -9999, 2], -9999)
    for z in hidden, [hidden, hidden], [[[1, 2, 3]], (hidden,)], [[1.0, np.ma.masked]]:
        with pytest.raises(ValueError, match="z has masked"):
            function(z)
    with pytest.raises(TypeError, match="z must hold numbers"):
        function(["a", "b"])
    if np.finfo(np.longdouble).bits > 64:
        with pytest.raises(TypeError, match="long double"):
            function(np.ones(3, np.longdouble))


@pytest.mark.parametrize("bad", [-1, np.nan, [1, -1, 1], [1, np.nan, 1], [1, 1], [[1, 1, 1]]])
def test_bad_parameters_are_named(bad):
    with pytest.raises(ValueError, match=r"^threshold"):
        nm.soft_threshold([1, 2, 3], bad)
    with pytest.raises(ValueError, match=r"^sigma"):
        nm.sure_threshold([1, 2, 3], bad)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"workers": 0}, ValueError),
        ({"workers": 1.5}, TypeError),
        ({"axis": 1}, ValueError),
        ({"axis": "x"}, TypeError),
        ({"sigma": np.inf}, ValueError),
        ({"sigma": None}, TypeError),
        ({"max_threshold": -1}, ValueError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))}"):
        nm.sure_threshold([1.0, 2.0], **{"sigma": 1} | options)


def test_a_sigma_for_each_row_must_keep_its_axis(rng):
    z = sparse(rng, 6, 6)
    with pytest.raises(ValueError, match="keepdims=True"):
        nm.sure_shrink(z, nm.estimate_sigma(z, axis=1), axis=1)
    assert nm.estimate_sigma(z, axis=1, keepdims=True).shape == (6, 1)
    assert nm.sure_threshold(z, 1, keepdims=True).sure.shape == (1, 1)


def test_empty_arrays():
    assert nm.soft_threshold(np.empty((0, 3)), 1).shape == (0, 3)
    assert nm.soft_sure([], 1, 1) == 0
    assert nm.sure_threshold(np.empty((0, 3)), 1, axis=1).threshold.shape == (0,)
    for name in "sure_threshold", "sure_curve", "estimate_sigma", "fdr_threshold":
        with pytest.raises(ValueError, match="z is empty"):
            NEED_FINITE[name]([])


@each(ESTIMATORS)
def test_out(rng, function):
    z = sparse(rng, 700, 500)
    expected = function(z)
    for out in np.empty((500, 700)).T, np.empty((700, 1000))[:, ::2], np.empty(z.shape, ">f8"), z:
        assert function(z, out=out) is out
        assert_array_equal(out, expected)


@each(ESTIMATORS)
def test_a_refused_call_writes_nothing(rng, function):
    z = sparse(rng, 101)
    before = z.copy()
    for out in z[1:], z[99::-1], z[:50], read_only(z[1:]):
        with pytest.raises(ValueError, match=r"^out"):
            function(z[:100], out=out)
    for out in np.empty(101, int), np.empty(101, np.float32), [0.0] * 101:
        with pytest.raises(TypeError, match=r"^out"):
            function(z, out=out)
    assert_array_equal(z, before)


def test_sure_shrink_in_place_leaves_bad_data_whole(rng):
    z = np.append(sparse(rng, 600_000), np.nan)
    before = z.copy()
    with pytest.raises(ValueError, match="NaN"):
        nm.sure_shrink(z, 1, out=z)
    assert_array_equal(z, before)


@pytest.mark.parametrize("name", ["soft", "soft_sure", "sure_shrink", "estimate_sigma"])
@pytest.mark.slow
def test_memory_maps_with_heavy_ties_are_not_copied(rng, tmp_path, name):
    z, out = (np.lib.format.open_memmap(tmp_path / file, "w+", ">f8", (10**7,)) for file in "ab")
    z[:] = sparse(rng, z.size).round()
    options = {"out": out} if name in ESTIMATORS else {}
    expected = ALL[name](np.array(z, float))
    tracemalloc.start()
    result = ALL[name](z, workers=2, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < z.nbytes / 3
    assert_array_equal(result, expected)
