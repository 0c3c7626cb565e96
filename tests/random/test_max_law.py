import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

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
@pytest.mark.parametrize("n", [1, 1.25, 2, 17, 10**6, 10**18])
def test_accurate_far_into_both_tails(n, absolute):
    law = nm.max_distribution(n, 2, absolute=absolute)
    with mpmath.workdps(400):
        for p in 1e-300, 1e-100, 1e-12, 0.01, 0.3, 0.9:
            for x, is_lower in (law.ppf(p), True), (law.isf(p), False):
                u = mpmath.mpf(x) / 2
                one = mpmath.erf(u / mpmath.sqrt(2)) if absolute else mpmath.ncdf(u)
                exact = [one**n, 1 - one**n, n * (1 + absolute) * one ** (n - 1) * mpmath.npdf(u) / 2]
                assert_allclose([law.cdf(x), law.sf(x), law.pdf(x)], np.float64(exact), rtol=1e-10)
                logs = np.float64([mpmath.log(value) for value in exact])
                assert_allclose([law.logcdf(x), law.logsf(x), law.logpdf(x)], logs, rtol=1e-10)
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


def test_logarithms_reach_where_probabilities_underflow():
    law = nm.max_distribution(37.5)
    assert_allclose(law.logcdf(-40), 37.5 * stats.norm.logcdf(-40), rtol=1e-13)
    assert_allclose(law.logsf(100), np.log(37.5) + stats.norm.logsf(100), rtol=1e-13)
    assert_allclose(law.logpdf(100), np.log(37.5) + stats.norm.logpdf(100), rtol=1e-13)
    assert_array_equal(law.logsf([-np.inf, np.inf, np.nan]), [0, -np.inf, np.nan])


def test_one_normal_has_scipys_median_and_interval():
    for ours, theirs in (False, stats.norm(0, 2)), (True, stats.halfnorm(0, 2)):
        law = nm.max_distribution(1, 2, absolute=ours)
        assert_allclose(law.median(), theirs.median(), atol=1e-15)
        assert_allclose(law.interval([0.5, 0.9, 1]), theirs.interval([0.5, 0.9, 1]))
        assert_allclose(law.interval(), theirs.interval(0.95))
    with pytest.raises(ValueError, match="confidence"):
        law.interval(95)


@both_kinds
def test_the_mean_for_a_fractional_n(absolute):
    law = nm.max_distribution(1.5, absolute=absolute)
    mean, _ = integrate.quad(lambda x: x * law.pdf(x), 0 if absolute else -12, 12, epsabs=1e-12)
    assert_allclose(law.mean(), mean, rtol=1e-9)


@pytest.mark.parametrize("n", [0.99, -3, np.nan, np.inf])
def test_n_is_at_least_one(n):
    with pytest.raises(ValueError, match="n must"):
        nm.max_distribution(n)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_any_scale(scale):
    law, unit = nm.max_distribution(50, scale), nm.max_distribution(50)
    assert_allclose(np.array([law.mean(), law.std(), law.median()]) / scale, [unit.mean(), unit.std(), unit.median()])
    for x in 2, 45:
        assert_allclose(law.pdf(x * scale), np.exp(unit.logpdf(x) - np.log(scale)), rtol=1e-11)
    assert_allclose(nm.max_bound(50, scale, t=2 / scale) / scale, nm.max_bound(50, t=2))
