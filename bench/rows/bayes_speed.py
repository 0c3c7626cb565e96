"""Empirical Bayes: time and memory, with the default prior."""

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
