import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse, special, stats
from scipy.sparse.linalg import LinearOperator

import fastnmm as nm
from fastnmm._inputs.covariance import Covariance
from fastnmm._random import roots
from fastnmm._random.stationary import root_of, without_wide_kernels

both_kinds = pytest.mark.parametrize("absolute", [False, True])

KERNELS = {
    "exponential": lambda r: np.exp(-r),
    "gaussian": lambda r: np.exp(-(r**2)),
    "matern 3/2": lambda r: (1 + r) * np.exp(-r),
    "matern 5/2": lambda r: (1 + r + r**2 / 3) * np.exp(-r),
    "cauchy": lambda r: 1 / (1 + r**2),
}


def isotropic(kernel, shape, length):
    return KERNELS[kernel](np.sqrt(np.sum(np.indices(shape) ** 2, axis=0)) / length)


def dense(autocov):
    points = np.indices(autocov.shape).reshape(autocov.ndim, -1)
    return autocov[tuple(np.abs(points[:, :, None] - points[:, None]))]


def covariance_of(root):
    """Exactly, from the fields that unit vectors give."""
    fields = root.colour(np.eye(root.normals)).reshape(root.normals, -1)
    return fields.T @ fields


def assert_reproduced(autocov, tolerance=2e-6):
    root, sigma = root_of(autocov)
    assert np.abs(covariance_of(root) - dense(autocov) / sigma**2).max() < tolerance


@both_kinds
def test_a_matrix(absolute):
    options = {"size": (3, 4000), "absolute": absolute, "rng": 5}
    assert_allclose(nm.correlated_max(4 * np.eye(70), **options), nm.gaussian_max(70, 2, **options), atol=1e-12)
    copies = nm.correlated_max(np.ones((70, 70)), **options)
    assert stats.kstest(copies.ravel(), nm.max_distribution(1, absolute=absolute).cdf).pvalue > 0.01
    assert_array_equal(nm.correlated_max(np.ones((70, 70)), workers=3, **options), copies)


def test_equicorrelated_maxima_have_the_known_mean():
    peaks = nm.correlated_max(0.6 + 0.4 * np.eye(30), size=50_000, rng=0)
    assert abs(peaks.mean() - np.sqrt(0.4) * nm.max_distribution(30).mean()) < 4 * stats.sem(peaks)


@pytest.mark.parametrize("decimals", [2, 3, 4, 6])
@pytest.mark.parametrize("n", [6, 200])
def test_a_rounded_matrix_is_accepted(rng, n, decimals):
    data = rng.standard_normal((n, 4)) * rng.uniform(0.5, 2, (n, 1))
    sds = rng.uniform(1, 100, n)
    correlation = np.corrcoef(data).round(decimals)
    assert np.linalg.eigvalsh(correlation)[0] < -1e-8
    for cov in correlation, np.float32(correlation), correlation * np.outer(sds, sds), np.cov(data).round(decimals + 1):
        root, sigma = Covariance.checked(cov).root, np.sqrt(cov.diagonal(), dtype=float)
        assert_allclose(np.linalg.norm(root, axis=1), sigma, rtol=1e-6)
        assert np.abs((root @ root.T - cov) / np.outer(sigma, sigma)).max() < 8 / 10**decimals


@pytest.mark.parametrize(
    "cov",
    [
        [[1, 1.001], [1.001, 1]],
        [[1, 0.9, 0.9], [0.9, 1, 0.6], [0.9, 0.6, 1]],
        1.1 * np.eye(12) - 0.1,
        linalg.toeplitz([1, 0.51, *[0] * 200]),
        linalg.toeplitz([1, 0.9, *[0.01] * 200]),
    ],
)
def test_rounding_does_not_excuse_what_is_no_covariance(cov):
    with pytest.raises(ValueError, match="cov is not positive semi-definite"):
        nm.correlated_max(cov)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "shape", [(2,), (7,), (600,), (3, 4), (1, 9, 1), pytest.param((30, 20), marks=pytest.mark.slow), (5, 6, 4)]
)
@pytest.mark.parametrize("reach", [0.02, 0.3, 3])
def test_ordinary_autocovariances_are_reproduced(kernel, shape, reach):
    assert_reproduced(3 * isotropic(kernel, shape, reach * max(shape)))


LAGS = np.arange(601.0)
WALK = np.random.default_rng(0).standard_normal(601).cumsum()
SERIES = {
    "white": 1.0 * (LAGS == 0),
    "constant": np.ones(601),
    "moving average": 2.0 * (LAGS == 0) - (LAGS == 1),
    "alternating": (-0.999) ** LAGS,
    "sinusoid": np.cos(0.3 * LAGS),
    "sinusoid in noise": np.cos(0.3 * LAGS) + 0.9**LAGS,
    "damped": np.cos(0.3 * LAGS) * 0.999**LAGS,
    "seasonal": 0.9**LAGS + (LAGS % 12 == 0),
    "band-limited": np.sinc(LAGS / 7.3),
    "long memory": ((LAGS + 1) ** 1.8 + np.abs(LAGS - 1) ** 1.8) / 2 - LAGS**1.8,
    "antipersistent": ((LAGS + 1) ** 0.4 + np.abs(LAGS - 1) ** 0.4) / 2 - LAGS**0.4,
    "a sample's": np.correlate(WALK, WALK, "full")[600:],
}


@pytest.mark.parametrize("name", SERIES)
def test_ordinary_series_are_reproduced(name):
    assert_reproduced(SERIES[name])


def test_a_separable_field_with_a_short_axis():
    assert_reproduced(np.multiply.outer(isotropic("gaussian", (14, 12), 1), isotropic("matern 5/2", (4,), 5)))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["exponential", "matern 5/2"])
def test_a_long_range_with_a_scale_for_each_axis(kernel):
    x, y, z = np.indices((16, 12, 4))
    autocov = KERNELS[kernel](np.sqrt(x**2 + (1.7 * y) ** 2 + (0.6 * z) ** 2) / 10)
    attempt = next(without_wide_kernels(autocov))
    assert attempt.error < 1e-6
    assert_allclose(sum(map(covariance_of, attempt.root.parts)), dense(autocov), atol=1e-6, rtol=0)


def test_fields_that_are_no_function_of_distance():
    x, y = np.indices((32, 20))
    assert_reproduced(np.exp(-x / 20) * np.cos(y / 2) + isotropic("matern 3/2", x.shape, 15))
    assert_reproduced(special.j0(np.hypot(x, y) / 2), 1e-4)  # its spectrum is a ring, which no method has exactly
    assert_reproduced(np.exp(-x / 30) + (1 + y / 9) * np.exp(-y / 9))


def test_a_period_shorter_than_twice_the_field_in_three_dimensions():
    autocov = np.zeros((12, 9, 10))
    autocov[:2, :2, :2] = [[[1, 0.1], [0.15, 0.02]], [[-0.1, 0], [0.01, 0.005]]]
    assert root_of(autocov)[0].normals < 2 * autocov.size
    assert_reproduced(autocov, 1e-12)


def test_padding_mends_an_embedding():
    autocov = isotropic("exponential", (14, 11), 8)
    assert min(attempt.error for attempt in roots.direct(autocov)) > 1e-3
    padded = next(attempt for attempt in roots.padded(autocov, [1.5, 2]) if attempt.error <= 1e-6)
    assert_allclose(covariance_of(padded.root), dense(autocov), atol=1e-6, rtol=0)


@pytest.mark.parametrize("n", [100, 700])
@pytest.mark.parametrize("length", [20, 500])
def test_a_rounded_autocovariance_is_accepted(n, length):
    autocov = isotropic("gaussian", (n,), length)
    assert_reproduced(autocov.round(4), 3e-3)
    assert_reproduced(np.float32(autocov), 1e-5)


@pytest.mark.parametrize("n", [50, 100_000])
def test_what_is_no_autocovariance_is_refused(n):
    lags = np.arange(n)
    for autocov in lags < 5, (lags == 0) + 0.52 * (lags == 1), np.exp(-((lags / n) ** 3)), lags, -(0.5**lags):
        with pytest.raises(ValueError, match=r"autocov is (no covariance:|not positive semi-definite)"):
            nm.correlated_max(autocov=autocov)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        nm.correlated_max(autocov=isotropic("gaussian", (40, 40), 3) > 0.5)


@both_kinds
@pytest.mark.parametrize("autocov", [4 * 0.9 ** np.arange(100), isotropic("matern 3/2", (12, 9), 1)], ids=np.shape)
def test_maxima_from_an_autocovariance_have_the_law_of_the_dense_form(autocov, absolute):
    options = {"size": 20_000, "absolute": absolute}
    peaks = nm.correlated_max(autocov=autocov, rng=0, workers=1, **options)
    assert stats.ks_2samp(peaks, nm.correlated_max(dense(autocov), rng=1, **options)).pvalue > 0.01
    assert_array_equal(nm.correlated_max(autocov=autocov, rng=0, workers=3, **options), peaks)


def as_operator(matrix):
    return LinearOperator(matrix.shape, matvec=lambda vector: np.einsum("ij,j", matrix, vector), dtype=float)


@both_kinds
@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array, sparse.lil_matrix, as_operator])
def test_a_factor_in_any_form(rng, form, absolute):
    factor = rng.integers(-3, 4, (20_000, 5))
    draws = nm.normal((70, 5), rng=2) @ factor.T
    peaks = nm.correlated_max(factor=form(factor), size=70, absolute=absolute, rng=2)
    assert_allclose(peaks, (np.abs(draws) if absolute else draws).max(axis=1))


def test_a_factor_has_the_law_of_the_dense_form(rng):
    factor = rng.standard_normal((30, 8))
    by_factor = nm.correlated_max(factor=factor, size=20_000, rng=0)
    assert stats.ks_2samp(by_factor, nm.correlated_max(factor @ factor.T, size=20_000, rng=1)).pvalue > 0.01


def test_an_operator_stays_on_the_calling_thread_unless_asked():
    threads, both = set(), threading.Barrier(2, timeout=60)
    spy = LinearOperator((10**6, 10**6), lambda vector: threads.add(threading.get_ident()) or vector, dtype=float)
    nm.correlated_max(factor=spy, size=8)
    assert threads == {threading.get_ident()}
    meeting = LinearOperator(spy.shape, lambda vector: [both.wait(), vector][1], dtype=float)
    assert_array_equal(nm.correlated_max(factor=meeting, size=2, rng=0, workers=2), nm.gaussian_max(1e6, size=2, rng=0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"autocov": (1.0 + np.arange(10**6)) ** -0.3},
        lambda: {"autocov": isotropic("exponential", (1000, 1000), 50)},
        lambda: {"autocov": isotropic("exponential", (100, 100, 100), 5)},
        lambda: {"autocov": isotropic("matern 3/2", (1000, 1000), 500)},
        lambda: {"factor": np.ones((10**6, 30), np.float32)},
        lambda: {"factor": sparse.diags_array([1.0, 0.5], offsets=[0, 1], shape=(10**6, 10**6), format="csr")},
    ],
)
def test_a_million_variables_in_bounded_memory(make, capsys):
    form = make()
    tracemalloc.start()
    peaks = nm.correlated_max(size=3, rng=0, workers=1, absolute=True, progress=True, **form)
    _, memory = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert memory < 64e6 + 20 * 8e6
    assert (peaks > 0).all()
    assert "maxima" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_any_scale(scale):
    autocov = isotropic("matern 3/2", (20,), 2)
    for name, given, power in ("cov", dense(autocov), 0.5), ("autocov", autocov, 0.5), ("factor", dense(autocov), 1):
        peaks = nm.correlated_max(size=5, rng=0, **{name: given * scale})
        assert_allclose(peaks / scale**power, nm.correlated_max(size=5, rng=0, **{name: given}))


def test_degenerate_cases():
    assert nm.correlated_max(autocov=[4], rng=0) == nm.normal(sigma=2, rng=0)
    assert nm.correlated_max(autocov=np.zeros((5, 5))) == 0
    assert nm.correlated_max(autocov=[1, 0.5], size=(0, 2)).shape == (0, 2)


def test_labelled_arguments_are_aligned():
    autocov, names = np.array([2, 0.8, 0.3]), list("abc")
    shuffled = pd.DataFrame(dense(autocov), names, names)[["b", "c", "a"]]
    assert nm.correlated_max(shuffled, rng=0) == pytest.approx(nm.correlated_max(dense(autocov), rng=0))
    assert nm.correlated_max(autocov=pd.Series(autocov)[::-1], rng=0) == nm.correlated_max(autocov=autocov, rng=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"cov": np.eye(2), "autocov": [1, 0]}, "exactly one"),
        ({"autocov": 1}, "1 to 3 dimensions"),
        ({"autocov": np.ones((2,) * 4)}, "1 to 3 dimensions"),
        ({"autocov": []}, "empty"),
        ({"autocov": [1, np.nan]}, "autocov has a NaN"),
        ({"autocov": [0.5, 1, 0.5]}, r"must start with lag 0.*\[1\]"),
        ({"factor": [1, 2]}, "n × k"),
        ({"factor": np.ones((3, 0))}, "n × k"),
        ({"factor": [[1], [-np.inf]]}, "factor has a NaN"),
        ({"factor": sparse.csr_array([[1], [np.nan]])}, "factor has a NaN"),
        ({"factor": sparse.csr_array([[1j]])}, "factor must be real"),
        ({"factor": as_operator(np.array([[np.nan]]))}, "result of factor has a NaN"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nm.correlated_max(**options)


@pytest.mark.parametrize(("n", "size"), [(30_000, 45), (70_000, 17), (500_000, 9)])
def test_batches_that_are_shared_out_evenly_give_the_same_bits(n, size):
    peaks = [nm.correlated_max(autocov=0.9 ** np.arange(n), size=size, rng=0, workers=each) for each in (1, 2, 7)]
    assert_array_equal(peaks[1:], [peaks[0]] * 2)
    assert len(set(peaks[0])) == size
