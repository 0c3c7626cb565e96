import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastnmm as nm
from tests.conftest import figures

both_kinds = pytest.mark.parametrize("absolute", [False, True])


@both_kinds
def test_known_moments(absolute):
    for row in figures("gaussian_max")["values"]:
        law, known = nm.max_distribution(row["n"], 3, absolute=absolute), row["max_abs" if absolute else "max"]
        assert_allclose(
            [law.mean() / 3, law.var() / 9, law.std() ** 2 / 9],
            np.float64([known["mean"], known["var"], known["var"]]),
            rtol=1e-12,
            atol=1e-14,
        )


@both_kinds
@pytest.mark.parametrize("n", [1, 2, 17, 10**6, 10**18])
def test_accurate_far_into_both_tails(n, absolute):
    law = nm.max_distribution(n, 2, absolute=absolute)
    with mpmath.workdps(400):
        for p in 1e-300, 1e-100, 1e-12, 0.01, 0.3, 0.9:
            for x, is_lower in (law.ppf(p), True), (law.isf(p), False):
                u = mpmath.mpf(x) / 2
                one = mpmath.erf(u / mpmath.sqrt(2)) if absolute else mpmath.ncdf(u)
                exact = [one**n, 1 - one**n, n * (1 + absolute) * one ** (n - 1) * mpmath.npdf(u) / 2]
                assert_allclose([law.cdf(x), law.sf(x), law.pdf(x)], np.float64(exact), rtol=1e-10)
                assert_allclose(float(exact[not is_lower]), p, rtol=1e-10)


@both_kinds
def test_the_ends_of_the_support(absolute):
    law = nm.max_distribution(5, absolute=absolute)
    assert_array_equal(law.cdf([-np.inf, np.inf, np.nan]), [0, 1, np.nan])
    assert_array_equal(law.pdf([-np.inf, np.inf]), 0)
    assert_array_equal(law.ppf([0, 1, 1.5, -1]), [0 if absolute else -np.inf, np.inf, np.nan, np.nan])
    point = nm.max_distribution(5, 0, absolute=absolute)
    assert (point.mean(), point.std(), point.ppf(0.3), *point.cdf([-1, 0, 1])) == (0, 0, 0, 0, 1, 1)


@both_kinds
def test_draws_follow_the_law(absolute):
    huge, small = (nm.max_distribution(n, absolute=absolute) for n in (1e18, 50))
    assert stats.kstest(huge.rvs(5000, random_state=0), huge.cdf).pvalue > 0.01
    assert stats.kstest(nm.gaussian_max(50, size=5000, absolute=absolute, rng=0), small.cdf).pvalue > 0.01


@both_kinds
def test_correlated_maxima(absolute):
    options = {"size": (3, 4000), "absolute": absolute, "rng": 5}
    assert_allclose(nm.correlated_max(4 * np.eye(70), **options), nm.gaussian_max(70, 2, **options), atol=1e-12)
    copies = nm.correlated_max(np.ones((70, 70)), **options)
    assert stats.kstest(copies.ravel(), nm.max_distribution(1, absolute=absolute).cdf).pvalue > 0.01
    assert_array_equal(nm.correlated_max(np.ones((70, 70)), workers=3, **options), copies)


def test_equicorrelated_maxima_have_the_known_mean():
    peaks = nm.correlated_max(0.6 + 0.4 * np.eye(30), size=50_000, rng=0)
    assert abs(peaks.mean() - np.sqrt(0.4) * nm.max_distribution(30).mean()) < 4 * stats.sem(peaks)
