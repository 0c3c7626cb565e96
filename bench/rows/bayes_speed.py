"""Empirical Bayes: time and memory, with the default prior."""

import functools

import numpy as np
import pytest

import fastnmm as nm
from bench.peers import ashr
from bench.table import Race, growth, row, search_memory, sparse

CHECKED = 10**6  # elements, whose errors are compared


def with_noise(mu, unequal):
    """The data and its sigma: 1, or from ½ to 2."""
    sigma = 2 ** np.random.default_rng(1).uniform(-1, 1, mu.size) if unequal else 1.0
    return mu + sigma * nm.normal(mu.size, rng=2), sigma


def sparse_means(n):
    return 3.0 * (np.random.default_rng(0).integers(10, size=n, dtype=np.uint8) == 0)


def error(estimate, mu):
    return np.mean((estimate[:CHECKED] - mu[:CHECKED]) ** 2)


def race(z, sigma, peer, agree):
    def ours(out=None):
        return nm.posterior_mean(z, sigma, out=out)

    return Race(ours, peer, agree, search_memory(z), into=ours)


def no_worse(mu):
    def agree(ours, theirs):
        assert error(ours, mu) <= error(theirs, mu)

    return agree


@row("`posterior_mean`, 10⁵, a sigma each", "R's `ashr::ash`", 10**5, 12, 100, unequal=True)
@row("`posterior_mean`, 10⁵", "R's `ashr::ash`", 10**5, 50, 500, unequal=False)
def against_ashr(n, unequal):
    if not ashr.is_installed():
        pytest.skip("Rscript, with the package ashr, is not on the path")
    mu = sparse_means(n)
    z, sigma = with_noise(mu, unequal)
    return race(z, sigma, ashr.PosteriorMeans(z, sigma), no_worse(mu))


def by_em(z, steps=100):
    """Return the posterior means under atoms σ/5 apart, weighted by EM, as a user would write it in NumPy."""
    atoms = np.arange(z.min(), z.max() + 0.2, 0.2)
    likelihoods = np.exp(-0.5 * (z[:, None] - atoms) ** 2)
    weights = np.full(atoms.size, 1 / atoms.size)
    for _ in range(steps):
        weights *= (1 / (likelihoods @ weights)) @ likelihoods / z.size
    return likelihoods @ (weights * atoms) / (likelihoods @ weights)


def about_as_good(mu):
    def agree(ours, theirs):
        assert error(ours, mu) <= 1.05 * error(theirs, mu)

    return agree


@row("`posterior_mean`, 10³", "100 steps of EM in NumPy", 10**3, 3, 10)
def small(n):
    mu = sparse_means(n)
    z, sigma = with_noise(mu, unequal=False)
    return Race(lambda: nm.posterior_mean(z, sigma), lambda: by_em(z), about_as_good(mu))


@row("`posterior_mean`, 300 rows of 10³", "itself on one core", 300_000, 1.5, 1.9)
def many_rows(n):
    z, sigma = with_noise(sparse_means(n), unequal=False)
    rows = z.reshape(-1, min(n, 1000))
    return Race(*(functools.partial(nm.posterior_mean, rows, sigma, axis=1, workers=workers) for workers in (2, 1)))


@row("`posterior_mean`, 10⁸", "our `sure_shrink`", 10**8, 0.25, 0.8)
def against_sure_shrink(n):
    mu = sparse_means(n)
    z, sigma = with_noise(mu, unequal=False)
    return race(z, sigma, lambda: nm.sure_shrink(z, sigma), no_worse(mu))


@row("`posterior_mean`, 10⁸, a sigma each", "itself with one sigma", 10**8, 0.1, 0.4)
def with_a_sigma_each(n):
    mu = sparse_means(n)
    z, sigma = with_noise(mu, unequal=True)
    with_one_sigma = sparse(n)
    oracle = nm.posterior_mean(z[:CHECKED], sigma[:CHECKED], prior=nm.Prior([0.9, 0.1], [0, 3], 0))

    def agree(ours, _):
        assert error(ours, mu) < 1.01 * error(oracle, mu)

    return race(z, sigma, lambda: nm.posterior_mean(with_one_sigma, 1.0), agree)


@row("`posterior_mean`, 10⁶ Cauchy means", "itself on normal means", 10**6, 0.2, 0.7)
def with_heavy_tails(n):
    mu = np.random.default_rng(0).standard_cauchy(n)
    z, sigma = with_noise(mu, unequal=False)
    with_light_tails, _ = with_noise(nm.normal(n, rng=0), unequal=False)

    def agree(ours, _):
        assert error(ours, mu) < 0.79  # the oracle's is 0.77

    return race(z, sigma, lambda: nm.posterior_mean(with_light_tails, sigma), agree)


growth("posterior_mean", lambda z, **options: nm.posterior_mean(z, 1.0, **options), search_memory, takes_out=True)
