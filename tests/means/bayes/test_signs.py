"""Sign rates and intervals of the default, on priors that tempt a fit to move the atom, and on clustered means."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests.means.bayes import naive
from tests.means.bayes.problems import coverage, signs, with_zeros

ONE_SIDED = {
    "exponential": lambda rng, shape: with_zeros(0.3, rng, rng.exponential(1, shape)),
    "normal": lambda rng, shape: with_zeros(0.3, rng, rng.normal(1, 0.5, shape)),
}


@pytest.mark.parametrize("means", ONE_SIDED.values(), ids=ONE_SIDED)
def test_zeros_beside_positive_effects_are_not_called_positive(rng, means):
    mu = means(rng, (20, 5000))
    posterior = nm.empirical_bayes(rng.normal(mu), 1, axis=1)
    found, wrong = signs(posterior, mu)
    assert found > 20 * 250
    assert wrong < 0.04 * found
    assert coverage(posterior, mu) > 0.94


def test_a_null_that_is_slightly_off_has_no_discoveries(rng):
    assert nm.empirical_bayes(rng.normal(0.1, 0.9, (10, 6000)), 1, axis=1).lfsr().min() > 0.2


def test_dense_effects_are_still_found(rng):
    mu = rng.normal(0, 2, (20, 5000))
    found, wrong = signs(nm.empirical_bayes(rng.normal(mu), 1, axis=1), mu)
    assert found > 20 * 1450
    assert wrong < 0.01 * found


def test_the_rate_is_the_greater_of_two(rng):
    z = rng.normal(ONE_SIDED["exponential"](rng, 1000))
    posterior = nm.empirical_bayes(z, 1)
    sizes = 0.5 * 2 ** (np.arange(11) / 2)
    sceptic = naive.sceptic(z, 1, np.r_[0, sizes, sizes / 2, sizes / 2], np.r_[0, 0 * sizes, sizes, -sizes])
    own, doubted = naive.Posterior(z, 1, posterior.prior), naive.Posterior(z, 1, sceptic)
    sides = [np.maximum(own.tail(0.0, side), np.minimum(doubted.tail(0.0, side), 0.9)) for side in (1, -1)]
    assert_allclose(posterior.lfsr(), np.minimum(*sides), rtol=0.01)
    assert_allclose(posterior.mean(), own.mean(), atol=1e-12)


@pytest.mark.parametrize("n", [500, 50_000])
@pytest.mark.parametrize("side", [1, -1])
def test_tails_quantiles_and_draws_agree_with_the_rate(rng, n, side):
    posterior = nm.empirical_bayes(side * rng.normal(ONE_SIDED["normal"](rng, n)), 1)
    lfsr = posterior.lfsr()
    assert_allclose(np.minimum(posterior.cdf(0), posterior.sf(-1e-300)), lfsr, rtol=2e-4)
    lower, upper = posterior.interval()
    is_clear = np.abs(lfsr / 0.025 - 1) > 2e-4
    assert_array_equal(((lower > 0) | (upper < 0))[is_clear], (lfsr < 0.025)[is_clear])

    x = np.linspace(-2, 2, 9)[:, None]
    assert_allclose(posterior.cdf(x) + posterior.sf(x), 1, atol=2e-4)
    assert np.diff(posterior.cdf(x), axis=0).min() > -2e-4
    for q in 0.025, 0.3, 0.8:
        quantiles = posterior.ppf(q)
        assert posterior.cdf(quantiles + 1e-3).min() >= q >= posterior.cdf(quantiles - 1e-3).max()
    assert_allclose(np.mean(side * posterior.rvs(100_000 // n, rng) <= 0), lfsr.mean(), atol=0.03)


def test_a_few_rows_of_rounding_error_change_nothing(rng):
    mu = with_zeros(0.8, rng, rng.normal(0, 2, (10, 3000)))
    sigma = rng.lognormal(0, 0.3, mu.shape)
    z = rng.normal(mu, sigma)
    tiny = np.full((10, 10), 2e-16)
    with_them = nm.empirical_bayes(np.c_[z, tiny], np.c_[sigma, tiny], axis=1).lfsr()
    alone = nm.empirical_bayes(z, sigma, axis=1).lfsr()
    assert with_them[:, 3000:].min() > 0.5
    assert_allclose(with_them[:, :3000][alone < 0.1], alone[alone < 0.1], atol=0.02)


@pytest.mark.parametrize("n", [3000, 300_000])
def test_intervals_cover_clustered_means(rng, n):
    mu = 50 * rng.integers(100, size=n) + rng.standard_normal(n)
    z = rng.normal(mu)
    posterior = nm.empirical_bayes(z, np.ones(n))
    assert 0.935 < coverage(posterior, mu) < 0.965
    assert np.mean((posterior.mean() - mu) ** 2) < 0.6  # the oracle's is 0.5


@pytest.mark.parametrize("n", [3000, 100_000])
def test_wide_clusters_are_no_worse_than_the_raw_data(rng, n):
    mu = 1000 * rng.integers(50, size=n) + rng.normal(0, 5, n)
    z = rng.normal(mu)
    assert np.sum((nm.posterior_mean(z, 1) - mu) ** 2) < 0.99 * np.sum((z - mu) ** 2)


def test_neither_order_nor_chunks_nor_units_move_the_estimates(rng):
    sigma = rng.lognormal(0, 0.5, 100_000)
    z = rng.normal(rng.lognormal(3, 1.5, sigma.size), sigma)
    expected = nm.posterior_mean(z, sigma) / sigma
    order = np.argsort(z)
    assert_allclose(nm.posterior_mean(z[order], sigma[order]) / sigma[order], expected[order], rtol=0, atol=1e-6)
    assert_allclose(nm.posterior_mean(100 * z, 100 * sigma) / (100 * sigma), expected, rtol=0, atol=1e-6)
    assert_allclose(nm.posterior_mean(da.from_array(z, 7000), sigma).compute() / sigma, expected, rtol=0, atol=1e-6)
