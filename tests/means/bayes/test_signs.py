"""Sign rates and intervals of the default, on priors that tempt a fit to move the atom, and on clustered means."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests.means.bayes import naive
from tests.means.bayes.problems import TEXTBOOK, cluster_and_outlier, coverage, null_where_noisy, signs, with_zeros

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


def test_rates_intervals_and_tails_match_their_formulas(rng):
    z = rng.normal(ONE_SIDED["exponential"](rng, 1000))
    posterior = nm.empirical_bayes(z, 1)
    sizes = 0.5 * 2 ** (np.arange(11) / 2)
    sceptic = naive.sceptic(z, 1, np.r_[0, sizes, sizes / 2, sizes / 2], np.r_[0, 0 * sizes, sizes, -sizes])
    own, doubted = naive.Posterior(z, 1, naive.resolved(posterior.prior, z.size)), naive.Posterior(z, 1, sceptic)
    assert_allclose(posterior.mean(), naive.Posterior(z, 1, posterior.prior).mean(), atol=1e-12)
    assert_allclose(posterior.std(), own.std(), rtol=1e-6)

    sides = [np.maximum(own.tail(0.0, side), np.minimum(doubted.tail(0.0, side), 0.9)) for side in (1, -1)]
    assert_allclose(posterior.lfsr(), np.minimum(*sides), rtol=0.01)
    half_the_atom = np.minimum(doubted.tail(0.0) - doubted.weights[:, 0] / 2, 0.9)
    assert_allclose(posterior.cdf(0), np.maximum(own.tail(0.0), half_the_atom), rtol=0.01)

    reach = np.where(posterior.lfsr() >= 0.25, 0, np.inf)
    assert_allclose(posterior.interval(0.5), [own.ppf(0.25).clip(max=reach), own.ppf(0.75).clip(-reach)], atol=1e-6)


@pytest.mark.parametrize("n", [500, 50_000])
@pytest.mark.parametrize("side", [1, -1])
def test_intervals_agree_with_the_rate_and_quantiles_and_draws_with_the_tails(rng, n, side):
    posterior = nm.empirical_bayes(side * rng.normal(ONE_SIDED["normal"](rng, n)), 1)
    lfsr = posterior.lfsr()
    against = np.minimum(posterior.cdf(0), posterior.sf(-1e-300))
    assert ((lfsr / 2 * (1 - 2e-4) <= against) & (against <= lfsr * (1 + 2e-4))).all()
    lower, upper = posterior.interval()
    is_clear = np.abs(lfsr / 0.025 - 1) > 2e-4
    assert_array_equal(((lower > 0) | (upper < 0))[is_clear], (lfsr < 0.025)[is_clear])

    x = np.linspace(-2, 2, 9)[:, None]
    assert_allclose(posterior.cdf(x) + posterior.sf(x), 1, atol=2e-4)
    assert np.diff(posterior.cdf(x), axis=0).min() > -2e-4
    for q in 0.025, 0.3, 0.8:
        quantiles = posterior.ppf(q)
        assert posterior.cdf(quantiles + 1e-3).min() >= q >= posterior.cdf(quantiles - 1e-3).max()
    assert_allclose(np.mean(posterior.rvs(100_000 // n, rng) <= 0), posterior.cdf(0).mean(), atol=0.01)


@pytest.mark.parametrize("data", TEXTBOOK.values(), ids=TEXTBOOK)
def test_standard_errors_that_are_computed_from_the_estimates(rng, data):
    mu, z, sigma = data(rng, 3000)
    posterior = nm.empirical_bayes(z, sigma)
    assert not posterior.trend
    assert coverage(posterior, mu) > 0.91
    assert np.sum((posterior.mean() - mu) ** 2) < 0.8 * np.sum((z - mu) ** 2)


@pytest.mark.parametrize("side", [1, -1])
def test_a_sigma_that_follows_the_estimate_gives_no_false_signs(rng, side):
    mu = with_zeros(0.8, rng, rng.normal(0, 0.25, (5, 3000))).clip(-0.9)
    control, treated = rng.poisson([np.full(mu.shape, 80), 80 * (1 + mu)])
    sigma = treated / control * np.sqrt(1 / treated + 1 / control)
    found, wrong = signs(nm.empirical_bayes(side * (treated / control - 1), sigma, axis=1), side * mu)
    assert found > 100
    assert wrong < 0.04 * found


def test_noisy_nulls_do_not_borrow_certainty_from_precise_effects(rng):
    mu, z, sigma = null_where_noisy(rng, 2000)
    found, wrong = signs(nm.empirical_bayes(z, sigma), mu)
    assert found > 900
    assert wrong <= 8


def test_sigmas_that_tie_stay_in_one_quarter(rng):
    sigma = np.where(rng.random(2000) < 0.2, 0.5, 2.0)
    mu = rng.normal(3, 1, 2000) * (sigma < 1)
    found, wrong = signs(nm.empirical_bayes(rng.normal(mu, sigma), sigma), mu)
    assert found > 350
    assert wrong <= 3


def test_faint_effects_keep_their_intervals_and_their_likelier_sign(rng):
    mu = rng.normal(0, 0.3, (40, 2000))
    z = rng.normal(mu)
    posterior = nm.empirical_bayes(z, 1, axis=1)
    assert coverage(posterior, mu, 0.5) > 0.4
    assert coverage(posterior, mu, 0.8) > 0.72
    assert posterior.sf(0)[z > 2].mean() > 0.5


@pytest.mark.parametrize(("n", "data_sets"), [(2000, 30), (300_000, 4)])
def test_a_narrow_cluster_beside_an_outlier_is_not_taken_for_atoms(rng, n, data_sets):
    for _ in range(data_sets):
        mu, z, sigma = cluster_and_outlier(rng, n)
        assert coverage(nm.empirical_bayes(z, sigma), mu) > 0.88


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_an_svalue_is_the_mean_rate_of_all_that_are_as_sure(rng, axis):
    z = np.round(3 * rng.standard_normal((30, 20)))  # with many ties
    z[3, 4] = np.nan
    posterior = nm.empirical_bayes(z, 1, axis=axis)
    lfsr = posterior.lfsr()
    expected = np.full(z.shape, np.nan)
    for row, column in np.argwhere(~np.isnan(z)):
        others = {None: lfsr, 0: lfsr[:, column], 1: lfsr[row]}[axis]
        expected[row, column] = others[others <= lfsr[row, column]].mean()
    assert_allclose(posterior.svalue(), expected, rtol=1e-12)


def test_svalues_give_a_longer_list_that_keeps_its_promise(rng):
    mu = with_zeros(0.7, rng, rng.normal(0, 3, 10_000))
    z = rng.normal(mu)
    posterior = nm.empirical_bayes(pd.Series(z), 1)
    found = posterior.svalue() < 0.05
    assert posterior.svalue().name == "svalue"
    assert found.sum() > 1.2 * np.sum(posterior.lfsr() < 0.05)
    assert 0.03 < np.mean(np.sign(z[found]) != np.sign(mu[found])) < 0.06
    assert nm.empirical_bayes(4.0, 1).svalue() == nm.empirical_bayes(4.0, 1).lfsr()
    with pytest.raises(ValueError, match="svalue needs all of z"):
        nm.empirical_bayes(da.from_array(z), 1).svalue()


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
