"""Fitted priors: against R, against the conditions for a maximum, and on awkward data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import fastnmm as nm
from tests.conftest import figures
from tests.means.bayes import naive
from tests.means.bayes.problems import FAMILIES, MEANS, draw, statistics

R_CASES = figures("empirical_bayes")["cases"]


@pytest.mark.parametrize("case", R_CASES.values(), ids=R_CASES)
@pytest.mark.parametrize(
    # The last two have grids of their own, which are not R's.
    ("family", "likelihood_tolerance", "tolerance"),
    [("normal", 1e-4, 1e-4), ("point_normal", 1e-4, 1e-4), ("scale_mixture", 0.4, 0.05), ("npmle", 0.4, 0.15)],
)
def test_fits_agree_with_r(case, family, likelihood_tolerance, tolerance):
    theirs = case["fits"][family]
    posterior = nm.empirical_bayes(case["z"], case["sigma"], prior=family)
    assert_allclose(posterior.log_likelihood, theirs["log_likelihood"], rtol=0, atol=likelihood_tolerance)
    assert_allclose(posterior.mean()[:8], theirs["mean"], rtol=0, atol=tolerance)


def test_the_normal_fit_has_its_closed_form(rng):
    z = 5 + 3 * rng.standard_normal(100_000)
    prior = nm.empirical_bayes(z, 2, prior="normal").prior
    assert_allclose([prior.means[0], prior.sds[0]], [z.mean(), np.sqrt(z.var() - 4)], rtol=1e-6)
    assert nm.empirical_bayes(z, 4, prior="normal").prior.sds[0] == 0


def test_the_point_normal_fit_is_a_maximum(rng):
    _, z, sigma = draw(rng, "sparse", 500)

    def deviance(parameters):
        null, sd = parameters
        return -naive.Posterior(z, sigma, nm.Prior([null, 1 - null], 0, [0, sd])).log_likelihood

    best = optimize.minimize(deviance, [0.5, 2], bounds=[(0.01, 0.99), (0.1, 20)], tol=1e-12)
    prior = nm.empirical_bayes(z, sigma, prior="point_normal").prior
    assert_allclose([prior.weights[0], prior.sds[1]], best.x, rtol=1e-4)


@pytest.mark.parametrize("means", MEANS)
def test_mixtures_are_the_best_on_their_grids(rng, means):
    _, z, _ = draw(rng, means, 400, unequal=False)
    atoms = 0.2 * np.arange(np.floor(5 * z.min()), np.ceil(5 * z.max()))
    sds = np.append(0, 0.1 * 2 ** (np.arange(50) / 2))
    assert naive.optimality_gap(z, 1, naive.unbinned_prior(z, 1.0, "npmle"), atoms, 0) < 1e-3
    assert naive.optimality_gap(z, 1, naive.unbinned_prior(z, 1.0, "scale_mixture"), 0, sds) < 1e-3


@pytest.mark.parametrize("means", MEANS)
@pytest.mark.parametrize("unequal", [False, True])
def test_binning_hardly_changes_the_estimates(rng, means, unequal):
    _, z, sigma = draw(rng, means, 20_000, unequal)
    exact = naive.Posterior(z, sigma, naive.unbinned_prior(z, sigma)).mean()
    assert_allclose(nm.posterior_mean(z, sigma) / sigma, exact / sigma, rtol=0, atol=2e-3)


def test_the_default_comes_close_to_the_oracle(rng):
    mu, z, sigma = draw(rng, "sparse", 20_000)
    oracle = naive.Posterior(z, sigma, nm.Prior([0.9, 0.1], [0, 4], 0)).mean()
    posterior = nm.empirical_bayes(z, sigma)
    assert np.sum((posterior.mean() - mu) ** 2) < 1.01 * np.sum((oracle - mu) ** 2)
    found = posterior.lfsr() < 0.05
    assert np.mean(mu[found] == 0) < 0.02
    assert np.mean(found[mu > 0]) > 0.5


@pytest.mark.parametrize("n", [10, 1000, 100_000])
def test_pure_noise_has_no_discoveries(rng, n):
    posterior = nm.empirical_bayes(rng.standard_normal(n), 1)
    assert posterior.lfsr().min() > 0.05
    assert np.sum(posterior.mean() ** 2) < 8


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("z", [[0.0], [0.5], [30.0], [-30.0, 30.0], [0.0, 1.0], [3.3] * 50, [1e9] * 100_000], ids=len)
def test_few_or_equal_values(family, z):
    mean, sd, lower, upper, lfsr = statistics(nm.empirical_bayes(z, 1, prior=family))
    assert_allclose(mean, z, rtol=0, atol=1)
    assert ((sd <= 1.1) & (lower <= upper) & (lfsr >= 0) & (lfsr <= 1)).all()


def test_one_value_gets_about_its_own_interval():
    assert_allclose(nm.empirical_bayes([30.0], 1).interval(), [[28.04], [31.96]], atol=0.15)


@pytest.mark.parametrize("family", ["auto", "scale_mixture", "npmle"])
@pytest.mark.parametrize("outlier", [1e6, -9.97e36, 1e300])
@pytest.mark.parametrize("unequal", [False, True])
def test_an_outlier_stays_and_hardly_moves_the_rest(rng, family, outlier, unequal):
    mu, z, sigma = draw(rng, "sparse", 3000, unequal)
    error_without = np.sum((nm.posterior_mean(z, sigma, prior=family) - mu)[1:] ** 2)
    z[0] = outlier
    posterior = nm.empirical_bayes(z, sigma, prior=family)
    assert_allclose(posterior.mean()[0], outlier, rtol=2e-7)
    assert_allclose(np.sum((posterior.mean() - mu)[1:] ** 2), error_without, rtol=0.03)
    assert posterior.lfsr()[0] == 0
    if family != "npmle":
        assert_allclose(posterior.std()[0], np.ravel(sigma)[0], rtol=0.1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n", [300, 60_000])
def test_sigmas_over_ten_orders_of_magnitude(rng, family, n):
    mu = rng.standard_normal(n)
    sigma = 10 ** rng.uniform(-5, 5, n)
    z = mu + sigma * rng.standard_normal(n)
    standardised_errors = (nm.posterior_mean(z, sigma, prior=family) - mu) * np.sqrt(1 + sigma**-2)
    assert 0.85 < np.sqrt(np.mean(standardised_errors**2)) < 1.15


def test_sigmas_that_no_prior_can_span_are_refused(rng):
    sigma = np.repeat([1e-100, 1], 200)
    with pytest.raises(ValueError, match=r"sigma ranges from about \de-100 to 1, .* fit the groups apart"):
        nm.posterior_mean(5 * sigma * rng.standard_normal(400), sigma)


@pytest.mark.parametrize("useless", [1e10, 1e300])
def test_useless_elements_do_not_coarsen_the_fit(rng, useless):
    mu, z, sigma = draw(rng, "sparse", 3000)
    alone = nm.posterior_mean(z, sigma)
    diluted = nm.posterior_mean(np.append(z, np.zeros(2000)), np.append(sigma, np.full(2000, useless)))[:3000]
    assert_allclose(np.sum((diluted - mu) ** 2), np.sum((alone - mu) ** 2), rtol=0.03)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("unequal", [False, True])
def test_any_scale_gives_the_answer_at_scale_one(rng, family, unequal):
    _, z, sigma = draw(rng, "sparse", 300, unequal)
    expected = statistics(nm.empirical_bayes(z, sigma, prior=family))
    for scale in 1e-300, 1e-150, 1e150, 1e300:
        scaled = statistics(nm.empirical_bayes(z * scale, sigma * scale, prior=family))
        scaled[:4] /= scale
        assert_allclose(scaled, expected, rtol=0, atol=2e-3 if unequal else 1e-5)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_tables_work_at_any_scale(rng, scale):
    _, z, sigma = draw(rng, "sparse", 100_000)
    assert_allclose(nm.posterior_mean(z * scale, sigma * scale) / scale, nm.posterior_mean(z, sigma), atol=2e-3)


@pytest.mark.parametrize("sort", [False, True])
def test_a_far_cluster_keeps_its_shape_among_heavy_tails(rng, sort):
    mu = 30 * rng.standard_cauchy(300_000)
    mu[::3] = 1e6 + rng.choice([-2, 2], mu[::3].size)
    z = mu + rng.standard_normal(mu.size)
    if sort:
        mu = mu[np.argsort(z)]
        z = np.sort(z)
    errors = (nm.posterior_mean(z, 1) - mu) ** 2
    in_cluster = np.abs(mu - 1e6) < 3
    assert errors[in_cluster].mean() < 0.35  # the oracle's is 0.27
    assert errors[~in_cluster].mean() < 1.01


@pytest.mark.parametrize(("baselines", "unequal"), [([1e7], False), ([-3e11], True), ([0, 1e7, 5e8], False)])
def test_heavy_tails_are_shrunk_as_well_far_from_zero(rng, baselines, unequal):
    mu, z, sigma = draw(rng, "sparse", 200_000, unequal)
    tails = 1e5 * rng.standard_cauchy(mu.size) * (rng.random(mu.size) < 0.3)
    shift = tails + rng.choice(baselines, mu.size)
    error = np.mean((nm.posterior_mean(z + shift, sigma) - shift - mu) ** 2)
    assert error < 0.55 * np.mean((z - mu) ** 2)  # the oracle's is about 0.4 of it


@pytest.mark.parametrize("n", range(500, 508))  # NumPy adds in groups of 8, so the length decides how a sum rounds
def test_elements_that_say_nothing_stay_out_of_the_fit(rng, n):
    _, z, sigma = draw(rng, "skewed", n)
    more_z = np.append(z, [50, 50, 50, np.nan])
    more_sigma = np.append(sigma, [0, np.inf, np.nan, 1])
    alone = nm.empirical_bayes(z, sigma)
    together = nm.empirical_bayes(more_z, more_sigma)
    assert together.prior == alone.prior
    assert together.log_likelihood == alone.log_likelihood
    assert_allclose(together.mean()[n:], [50, alone.prior.weights @ alone.prior.means, np.nan, np.nan])


@pytest.mark.parametrize("family", FAMILIES)
def test_with_nothing_to_fit(family):
    assert_array_equal(nm.posterior_mean([1.0, -2.0], 0, prior=family), [1, -2])
    assert np.isnan(nm.posterior_mean([np.nan, 1.0], [1, np.nan], prior=family)).all()
