"""Draws, maxima and simulation."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnmm as nm
from bench.peers import random as random_peers
from bench.table import MB, Race, growth, row


def mkl_normal():
    pytest.importorskip("mkl_random", reason="the optional peer mkl_random is not installed")
    return random_peers.mkl_normal()


@row("`normal`, 10⁷, one core", "`mkl_random`, ICDF", 10**7, 0.45, 1.2, peer=mkl_normal)
@row(
    "`normal`, 10⁷, one core", "NumPy `Generator`", 10**7, 5, 15, peer=lambda: np.random.default_rng(0).standard_normal
)
def normal(n, peer):
    def agree(ours, theirs):
        assert_allclose(*(np.quantile(z, [0.1, 0.3, 0.5, 0.7, 0.9]) for z in (ours, theirs)), atol=12 / np.sqrt(n))

    return Race(lambda: nm.normal(n, rng=0, workers=1), functools.partial(peer(), n), agree, 64 * MB)


@row(
    "`gaussian_max`, 10⁹, one core",
    "`mkl_random`, in chunks",
    10**9,
    4,
    10,
    peer=lambda: functools.partial(random_peers.chunked_max, mkl_normal()),
)
@row(
    "`gaussian_max`, 10⁹, one core", "NumPy `Generator`, in chunks", 10**9, 35, 100, peer=lambda: random_peers.numpy_max
)
def gaussian_max(n, peer):
    def agree(ours, theirs):
        assert_allclose([ours, theirs], nm.max_bound(n), atol=1.2)

    return Race(lambda: nm.gaussian_max(n, rng=0, workers=1), functools.partial(peer(), n), agree, 64 * MB)


@row("`gaussian_max`, 10⁹, two cores", "itself on one", 10**9, 1.6, 1.95)
def gaussian_max_on_two(n):
    return Race(*(functools.partial(nm.gaussian_max, n, rng=0, workers=workers) for workers in (2, 1)), memory=64 * MB)


@row("`simulate_risk` of `sure_shrink`, 10⁴ × 10³", "vectorised NumPy, in chunks", 10**7, 4, 12, name="sure_shrink")
@row("`simulate_risk` of `james_stein`, 10⁴ × 10³", "vectorised NumPy, in chunks", 10**7, 6, 20, name="james_stein")
def simulate_risk(n, name):
    mu, replicates = 3.0 * (np.arange(1000) % 10 == 0), n // 1000
    return Race(
        lambda: nm.simulate_risk(getattr(nm, name), mu, 1.0, replicates=replicates, rng=0),
        lambda: random_peers.simulate_risk(getattr(random_peers, name), mu, replicates),
        lambda ours, theirs: assert_allclose(ours.risk, theirs, atol=6 * ours.stderr),
        64 * MB + 3 * 2 * mu.nbytes,
    )


growth(
    "normal", lambda z, **options: nm.normal(z.size, rng=0, dtype=z.dtype, **options), lambda z: 64 * MB, takes_out=True
)
