"""Posteriors under a given prior."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fastnmm as nm
from fastnmm._engine.vectors.memory import MemoryVectors
from fastnmm._kernels.compiler import kernel
from fastnmm._kernels.cpu.simd.operations import load, store
from fastnmm._kernels.formulas import elementary
from fastnmm._kernels.formulas.bayes import posterior_statistic
from tests.conftest import figures
from tests.means.bayes import naive
from tests.means.bayes.problems import draw, statistics

R_CASES = figures("empirical_bayes")["cases"]
PRIORS = {
    "one normal": nm.Prior(1, 2, 0.5),
    "spike and slab": nm.Prior([0.9, 0.1], 0, [0, 3]),
    "atoms": nm.Prior([0.1, 0.5, 0.3, 0.1], [4, 0, -1, 1.5], 0),
    "many": nm.Prior(np.arange(19), np.linspace(-4, 5, 19), np.arange(19) % 4 / 3),
    "narrow and wide": nm.Prior([0.5, 0.4, 0.1], [0.5, 3, 0], [1e-6, 1e-3, 1e3]),
}


def test_elementary_functions(rng):
    def evaluate(x, positive, out):
        for i in range(0, x.size, 8):
            cdf, pdf = elementary.normal_cdf_and_pdf(load(x, i, 8))
            store(out, i, elementary.exp(load(x, i, 8) * 19.0))
            store(out, i + x.size, elementary.log(load(positive, i, 8)))
            store(out, i + 2 * x.size, cdf)
            store(out, i + 3 * x.size, pdf)

    x = rng.uniform(-37, 37, 4000)
    positive = np.append(np.exp(19 * x[:2000]), 1 + x[2000:] / 1000)
    out = np.empty((4, x.size))
    kernel(evaluate)(x, positive, out)
    assert_allclose(out[:2], [np.exp(19 * x), np.log(positive)], rtol=1e-15)
    assert_allclose(out[2:], [special.ndtr(x), stats.norm.pdf(x)], rtol=1e-12)


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
@pytest.mark.parametrize("unequal", [False, True])
def test_statistics_match_the_formulas(rng, prior, unequal):
    _, z, sigma = draw(rng, "skewed", 203, unequal)
    ours = nm.empirical_bayes(z, sigma, prior=prior)
    plain = naive.Posterior(z, sigma, prior)
    assert ours.prior is prior
    assert_allclose([ours.mean(), ours.std()], [plain.mean(), plain.std()], rtol=1e-10, atol=1e-13)
    assert_allclose(ours.lfsr(), plain.lfsr(), rtol=1e-9, atol=1e-300)
    assert_allclose(ours.log_likelihood, plain.log_likelihood, rtol=1e-12)
    for q in 1e-12, 0.025, 0.5, 0.9:
        assert_allclose(ours.ppf(q), plain.ppf(q), atol=1e-8)
    for x in -7.0, 0.0, 1.5, rng.standard_normal(z.size):
        assert_allclose(ours.cdf(x), plain.tail(x), rtol=1e-8, atol=1e-300)
        assert_allclose(ours.sf(x), plain.tail(np.nextafter(x, np.inf), -1), rtol=1e-8, atol=1e-300)


@kernel
def one_by_one(z, sigma, df, x, unit, shift, request, out):
    for i in range(len(out)):
        out[i] = posterior_statistic(z[i], sigma[i], df, x, 0.0, unit, shift[i], 0.1, 0.01, request)


@pytest.mark.slow
@pytest.mark.parametrize("has_table", [False, True])
def test_the_formula_gives_the_same_for_one_element_at_a_time(rng, monkeypatch, has_table):
    _, z, sigma = draw(rng, "sparse", 200_000 if has_table else 300)
    covariate = z + rng.standard_normal(z.size)
    posterior = nm.empirical_bayes(z, sigma, df=5, covariates=None if has_table else covariate)
    requests = []
    in_memory = MemoryVectors.map
    shift = np.zeros(z.size) if has_table else covariate

    def spy(vectors, formula, *operands, constants, **options):
        if formula is posterior_statistic and vectors.array.shape == z.shape:
            requests.extend(constants)
            operands = *operands[:5], shift, 0.1, 0.01
        return in_memory(vectors, formula, *operands, constants=constants, **options)

    monkeypatch.setattr(MemoryVectors, "map", spy)
    alone = np.empty(300)
    for statistic in lambda _: posterior.mean(), posterior.ppf, posterior.sf:
        together = statistic(0.9)
        assert (len(requests[-1].table.coefficients) > 1) == has_table
        one_by_one(z, sigma, 5.0, 0.9, posterior._model.units.item(), shift, requests[-1], alone)
        assert_allclose(alone, together[:300], rtol=1e-11, atol=1e-13)


def test_draws_follow_the_posterior(rng):
    z = np.array([0.5, 2.5, 6.0, 1.0, np.nan])
    posterior = nm.empirical_bayes(z, [1, 1, 2, 0, 1], prior=PRIORS["spike and slab"])
    draws = posterior.rvs(20_000, rng)
    assert_allclose(draws.mean(axis=0), posterior.mean(), atol=0.05)
    for x in -0.5, 0, 2:
        assert_allclose(np.mean(draws <= x, axis=0)[:4], posterior.cdf(x)[:4], atol=0.012)
    assert abs(np.corrcoef(draws[:, 1], draws[:, 2])[0, 1]) < 0.03
    assert_array_equal(posterior.rvs(rng=1), posterior.rvs(rng=1))
    shapes = [posterior.rvs(size).shape for size in (None, 5, 0, (2, 3), (2, 5), (5,))]
    assert shapes == [(5,), (5, 5), (0, 5), (2, 3, 5), (2, 5), (5,)]


@pytest.mark.parametrize("case", R_CASES.values(), ids=R_CASES)
def test_r_has_the_same_posteriors_under_its_priors(case):
    for fit in case["fits"].values():
        posterior = nm.empirical_bayes(case["z"], case["sigma"], prior=nm.Prior(*fit["prior"]))
        ours = posterior.mean()[:8], posterior.std()[:8], posterior.lfsr()[:8]
        assert_allclose(ours, [fit["mean"], fit["sd"], fit["lfsr"]], rtol=1e-6, atol=1e-7)
        assert_allclose(posterior.log_likelihood, fit["log_likelihood"], atol=1e-6)


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
@pytest.mark.parametrize("unequal", [False, True])
def test_tables_hardly_change_the_statistics(rng, prior, unequal):
    _, z, sigma = draw(rng, "sparse", 100_000, unequal)
    sigma = 0.3 + sigma / 10
    tabulated = statistics(nm.empirical_bayes(z, sigma, prior=prior))[:, :5000]
    sigma = np.broadcast_to(sigma, z.shape)[:5000]
    direct = statistics(nm.empirical_bayes(z[:5000], sigma, prior=prior))
    assert (tabulated != direct).any(), "no table was used"
    assert_allclose(tabulated[:4] / sigma, direct[:4] / sigma, rtol=0, atol=1e-4)
    assert_allclose(tabulated[4], direct[4], rtol=1e-4)
    assert_array_equal(np.sign(tabulated[2:4]), np.sign(direct[2:4]))


def test_quantiles_on_atoms_are_exact():
    posterior = nm.empirical_bayes([0.0] * 5, np.inf, prior=nm.Prior([0.25, 0.5, 0.25], [0.7, 0.1, -0.3], 0))
    assert_array_equal(posterior.ppf([0, 0.2, 0.3, 0.7, 0.8]), [-0.3, -0.3, 0.1, 0.1, 0.7])
    assert_array_equal(posterior.interval(1), [[-0.3] * 5, [0.7] * 5])
    even = nm.empirical_bayes(0.0, 1, prior=nm.Prior([1, 1], [-1, 1], 0))
    assert even.ppf(0.5) == -1


def test_the_nearest_atom_wins_however_small_sigma_is():
    assert_array_equal(nm.posterior_mean([-9.0, 1.0, 3.0], 1e-300, prior=PRIORS["atoms"]), [-1, 1.5, 4])


def test_quantiles_broadcast_as_in_scipy(rng):
    z = rng.standard_normal((2, 3))
    posterior = nm.empirical_bayes(z, 3, prior=nm.Prior(1, 0, 4))
    frozen = stats.norm(0.64 * z, 2.4)
    for q in 0, 1, 1e-300, 1 - 1e-15, [0.1, 0.5, 0.9], rng.random((2, 3)), rng.random((4, 1, 1)):
        assert_allclose(posterior.ppf(q), frozen.ppf(q), rtol=1e-10, atol=1e-10)
    for x in 0, -np.inf, np.inf, 60, [-1, 0, 1], rng.random((4, 1, 1)):
        assert_allclose([posterior.cdf(x), posterior.sf(x)], [frozen.cdf(x), frozen.sf(x)], rtol=1e-10)
    assert_allclose(posterior.interval(0.8), frozen.interval(0.8))


def test_known_vague_and_missing_elements():
    prior = nm.Prior([0.2, 0.8], [0, 1], [0, 2])
    z = [3.0, 0.0, 7.0, np.inf, 1e200, np.nan, 1.0]
    posterior = nm.empirical_bayes(z, [0, 0, np.inf, np.inf, 1e200, np.inf, np.nan], prior=prior)
    known, zero, *vague, missing_z, missing_sigma = statistics(posterior).T
    assert_array_equal([known, zero], [[3, 0, 3, 3, 0], [0, 0, 0, 0, 1]])
    slab = stats.norm(1, 2)
    of_prior = [0.8, np.sqrt(0.8 * 5 - 0.64), slab.ppf(0.025 / 0.8), slab.isf(0.025 / 0.8), 0.2 + 0.8 * slab.cdf(0)]
    assert_allclose(vague, [of_prior] * 3)
    assert np.isnan([missing_z, missing_sigma]).all()
    assert_allclose(posterior.log_likelihood, stats.norm.logpdf(1e200, 0, 1e200))


def test_a_posterior_pickles_and_makes_a_table(rng):
    z = rng.standard_normal((2, 3))
    posterior = pickle.loads(pickle.dumps(nm.empirical_bayes(z, [[1], [2]], prior=PRIORS["many"])))
    assert posterior.prior == PRIORS["many"] != PRIORS["atoms"]
    frame = posterior.to_frame()
    assert list(frame) == ["z", "sigma", "posterior_mean", "posterior_sd", "lower", "upper", "lfsr"]
    assert_array_equal(frame.loc[1, 2], [z[1, 2], 2, *statistics(posterior)[:, 1, 2]])


def test_a_prior_is_normalised_and_keeps_its_own_copy():
    means = np.array([1.0, 2.0])
    prior = nm.Prior([1, 3], means, 0)
    means[0] = 9
    assert_array_equal([prior.weights, prior.means, prior.sds], [[0.25, 0.75], [1, 2], [0, 0]])
    assert not prior.weights.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, -1], 0, 1), "weights must be finite and at least 0"),
        (([0, 0], 0, 1), "positive, finite sum"),
        (([], [], []), "positive, finite sum"),
        (([1, 1], [0, 1, 2], 1), "means must be a number or 1-D"),
        (([[1, 1]], 0, 1), "weights must be a number or 1-D"),
        ((1, np.nan, 1), "means must be finite"),
        ((1, 0, np.inf), "sds must be finite"),
    ],
)
def test_bad_priors_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nm.Prior(*arguments)


def test_bad_probabilities_are_refused():
    posterior = nm.empirical_bayes([1.0, 2.0], 1, prior=PRIORS["atoms"])
    for bad in 95, -0.1, np.nan:
        with pytest.raises(ValueError, match="confidence"):
            posterior.interval(bad)
        with pytest.raises(ValueError, match=r"^q "):
            posterior.ppf(bad)
    with pytest.raises(ValueError, match="x must not be NaN"):
        posterior.cdf(np.nan)
    with pytest.raises(ValueError, match="q has shape"):
        posterior.ppf([0.1, 0.5, 0.9])
