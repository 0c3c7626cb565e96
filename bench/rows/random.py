"""Draws, maxima and simulation."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastnmm as nm
from bench.estimators import own_james_stein, sparse_means
from bench.peers import random as peers
from bench.table import MB, Race, growth, row

MKL = "`mkl_random`, its fastest generator"
NUMPY = "NumPy `Generator`"
NUMPY_IN_CHUNKS = "vectorised NumPy, in chunks"
EMBEDDING = "circulant embedding in NumPy"
ON_ONE = "itself on one"
MAXIMA = 200


def mkl_normal():
    pytest.importorskip("mkl_random", reason="the optional peer mkl_random is not installed")
    return peers.mkl_normal()


def numpy_normal():
    return np.random.default_rng(0).standard_normal


def same_quantiles(ours, theirs):
    """Both must pass Kolmogorov's test for standard normals. Even 100 draws of N(0.7, 1) fail it."""
    for draws in ours, theirs:
        assert stats.kstest(draws[: 10**6], "norm").pvalue > 0.001


@row("`normal`, 10⁷, one core", MKL, 10**7, 0.9, 1.5, peer=mkl_normal)
@row("`normal`, 10⁷, one core", NUMPY, 10**7, 5, 15, peer=numpy_normal)
@row("`normal`, 2¹⁶, one core", MKL, 2**16, 0.9, 1.5, peer=mkl_normal)
def normal(n, peer):
    ours = functools.partial(nm.normal, n, rng=0, workers=1)
    return Race(ours, functools.partial(peer(), n), same_quantiles, 64 * MB, into=lambda out: ours(out=out))


@row("`normal(100, rng=generator)`", NUMPY, 100, 0.3, 1)
def few_normals(n):
    generator = np.random.default_rng(0)
    return Race(lambda: nm.normal(n, rng=generator), lambda: generator.standard_normal(n), same_quantiles)


def mkl_max():
    return functools.partial(peers.chunked_max, mkl_normal())


@row("`gaussian_max`, 10⁹, one core", "`mkl_random`, in chunks", 10**9, 4, 10, peer=mkl_max)
@row("`gaussian_max`, 10⁹, one core", f"{NUMPY}, in chunks", 10**9, 35, 100, peer=lambda: peers.numpy_max)
def gaussian_max(n, peer):
    def agree(ours, theirs):
        assert_allclose([ours, theirs], nm.max_bound(n), atol=1.2)

    return Race(lambda: nm.gaussian_max(n, rng=0, workers=1), functools.partial(peer(), n), agree, 64 * MB)


@row("`gaussian_max`, 10⁹, two cores", ON_ONE, 10**9, 1.6, 1.95)
def gaussian_max_on_two(n):
    call = functools.partial(nm.gaussian_max, n, rng=0)
    return Race(lambda: call(workers=2), lambda: call(workers=1), memory=64 * MB)


def autoregressive(lags):
    return 0.9**lags


def long_memory(lags):
    """It never dies out, so the embedding cannot be shortened."""
    return (1 + lags) ** -0.4


@row("`correlated_max(autocov=...)`, long memory, 10⁵, 200 draws", EMBEDDING, 10**5, 2, 5, kernel=long_memory)
@row("`correlated_max(autocov=...)`, AR(1), 10⁵, 200 draws", EMBEDDING, 10**5, 2, 5, kernel=autoregressive)
def correlated_max(n, kernel):
    def agree(ours, theirs):
        assert stats.ks_2samp(ours, theirs).pvalue > 0.001

    autocov = kernel(np.arange(n + 1.0))
    return Race(
        lambda: nm.correlated_max(autocov=autocov[:n], size=MAXIMA, rng=0, workers=2),
        lambda: peers.circulant_maxima(autocov, MAXIMA),
        agree,
        64 * MB + 2 * 20 * autocov.nbytes,
    )


def against_numpy(estimator, vectorised, n, replicates):
    mu = sparse_means(n)
    return Race(
        lambda: nm.simulate_risk(estimator, mu, 1.0, replicates=replicates, rng=0),
        lambda: peers.simulate_risk(vectorised, mu, replicates),
        lambda ours, theirs: assert_allclose(ours.risk, theirs, atol=6 * ours.stderr),
        64 * MB + 3 * 2 * mu.nbytes,
    )


@row("`simulate_risk` of `sure_shrink`, 10⁴ × 10³", NUMPY_IN_CHUNKS, 10**7, 4, 12, name="sure_shrink")
@row("`simulate_risk` of `james_stein`, 10⁴ × 10³", NUMPY_IN_CHUNKS, 10**7, 10, 20, name="james_stein")
def simulate_risk(values, name):
    return against_numpy(getattr(nm, name), getattr(peers, name), 1000, values // 1000)


@row("`simulate_risk` of your `njit` estimator, 10⁴ × 10³", NUMPY_IN_CHUNKS, 10**7, 5, 12, n=1000)
@row("`simulate_risk` of your `njit` estimator, 10⁶ × 10", NUMPY_IN_CHUNKS, 10**7, 1.5, 4, n=10)
def simulate_compiled(values, n):
    return against_numpy(own_james_stein, peers.james_stein, n, values // n)


def random_means(rng, replicates):
    return rng.standard_normal((replicates, 10))


def one_random_mean(rng):
    return rng.standard_normal(10)


A_GENERATOR_EACH = "a Python loop that makes a generator for each replicate"


@row("`simulate_risk` with `mu(rng)`, 10⁴ × 10", A_GENERATOR_EACH, 10**5, 0.8, 1, in_blocks=False)
@row("`simulate_risk` with `mu(rng, replicates)`, 10⁵ × 10", "vectorised NumPy", 10**6, 1, 2, in_blocks=True)
def bayes_risk(values, in_blocks):
    mu, peer = (random_means, peers.bayes_risk) if in_blocks else (one_random_mean, peers.bayes_risk_in_a_loop)
    return Race(
        lambda: nm.simulate_risk(nm.james_stein, mu, 1.0, replicates=values // 10, rng=0),
        lambda: peer(mu, values // 10),
        lambda ours, theirs: assert_allclose(ours.risk, theirs, atol=6 * ours.stderr),
        64 * MB,
    )


@row(
    "`simulate_risk` of `posterior_mean`, 300 × 10³, two cores", ON_ONE, 300_000, 1.5, 1.9, estimator=nm.posterior_mean
)
@row("`simulate_risk` of your `njit` estimator, 10⁵ × 12, two cores", ON_ONE, 1_200_000, 1.5, 1.9, n=12)
def simulate_on_two(values, estimator=own_james_stein, n=1000):
    call = functools.partial(nm.simulate_risk, estimator, sparse_means(n), 1.0, replicates=values // n, rng=0)
    return Race(lambda: call(workers=2).losses, lambda: call(workers=1).losses)


def normal_like(z, **options):
    return nm.normal(z.size, rng=0, dtype=z.dtype, **options)


growth("normal", normal_like, lambda z: 64 * MB, takes_out=True, call_from=lambda z, start: normal_like(z, start=start))
