"""Draws, maxima and simulation."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastnmm as nm
from bench.peers import random as peers
from bench.table import MB, Race, growth, row

MKL = "`mkl_random`, its fastest generator"
NUMPY = "NumPy `Generator`"
NUMPY_IN_CHUNKS = "vectorised NumPy, in chunks"
EMBEDDING = "circulant embedding in NumPy"
MAXIMA = 200


def mkl_normal():
    pytest.importorskip("mkl_random", reason="the optional peer mkl_random is not installed")
    return peers.mkl_normal()


def numpy_normal():
    return np.random.default_rng(0).standard_normal


def same_quantiles(ours, theirs):
    probabilities = [0.1, 0.3, 0.5, 0.7, 0.9]
    assert_allclose(np.quantile(ours, probabilities), np.quantile(theirs, probabilities), atol=12 / np.sqrt(ours.size))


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


@row("`gaussian_max`, 10⁹, two cores", "itself on one", 10**9, 1.6, 1.95)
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


@row("`simulate_risk` of `sure_shrink`, 10⁴ × 10³", NUMPY_IN_CHUNKS, 10**7, 4, 12, name="sure_shrink")
@row("`simulate_risk` of `james_stein`, 10⁴ × 10³", NUMPY_IN_CHUNKS, 10**7, 10, 20, name="james_stein")
def simulate_risk(values, name):
    mu = 3.0 * (np.arange(1000) % 10 == 0)
    replicates = values // mu.size
    return Race(
        lambda: nm.simulate_risk(getattr(nm, name), mu, 1.0, replicates=replicates, rng=0),
        lambda: peers.simulate_risk(getattr(peers, name), mu, replicates),
        lambda ours, theirs: assert_allclose(ours.risk, theirs, atol=6 * ours.stderr),
        64 * MB + 3 * 2 * mu.nbytes,
    )


def normal_like(z, **options):
    return nm.normal(z.size, rng=0, dtype=z.dtype, **options)


growth("normal", normal_like, lambda z: 64 * MB, takes_out=True)
