"""The pruned searches give what a full sort gives."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm._engine.vectors import Vectors
from tests import naive
from tests.conftest import figures, sparse


def two_minima(rng, n):
    """Two clusters, at which SURE is almost exactly equal."""
    return np.where(np.arange(n) % 2, 0.5, 1.5) * (1 + 1e-9 * rng.standard_normal(n))


KINDS = {
    "sparse": sparse,
    "noise": lambda rng, n: rng.standard_normal(n),
    "dense": lambda rng, n: 30 * rng.standard_normal(n),
    "faint": lambda rng, n: 1e-9 * rng.standard_normal(n),
    "whole": lambda rng, n: sparse(rng, n).round(),
    "near ties": lambda rng, n: sparse(rng, n).round() * (1 + 2.0**-52 * rng.integers(0, 4, n)),
    "ties among others": lambda rng, n: np.where(rng.random(n) < 0.5, 1.2, sparse(rng, n)),
    "two minima": two_minima,
    "two values": lambda rng, n: np.where(np.arange(n) % 2, 0.5, 1.5),
    "nearly flat": lambda rng, n: rng.rayleigh(1, n),
    "flat": lambda rng, n: rng.permutation(np.sqrt(-2 * np.log((np.arange(n) + 0.5) / n))),
    "every scale": lambda rng, n: 2.0 ** rng.uniform(-500, 100, n),
    "zeros": lambda rng, n: np.zeros(n),
    "equal": lambda rng, n: np.full(n, -0.7),
}
SIZES = [1, 2, 7, 8, 9, 16, 17, 63, 64, 65, 160, 161, 2047, 2048, 2049, 2**16 + 1, 2**18, 2**18 + 1, 2**20 + 3]


def assert_exact(z, sigma, max_threshold=np.inf):
    found = nm.sure_threshold(z, sigma, max_threshold=max_threshold)
    candidates, curve = naive.sure_curve(z, sigma)
    in_passes = nm.sure_threshold(z, sigma, axis=0, max_threshold=max_threshold)  # an axis rules out the short cut
    tolerance = 1e-12 * np.sum(np.broadcast_to(sigma, len(z)) ** 2)
    for threshold, sure in found, in_passes:
        assert threshold <= max_threshold
        (true_sure,) = curve[candidates == threshold]
        assert true_sure <= curve[candidates <= max_threshold].min() + tolerance
        assert abs(sure - true_sure) <= tolerance
    return found, in_passes


@pytest.mark.parametrize("kind", KINDS)
def test_exact_at_sizes_around_every_boundary(rng, kind):
    for n in SIZES:
        z = KINDS[kind](rng, n)
        assert_array_equal(*assert_exact(z, 1.0))
        assert nm.estimate_sigma(z) == naive.estimate_sigma(z)
    assert_array_equal(nm.sure_curve(z, 1).thresholds, naive.sure_curve(z, 1)[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("room", [300, 40_000])
def test_exact_when_the_survivors_cannot_be_held(rng, monkeypatch, kind, room):
    monkeypatch.setattr(Vectors, "_capacity", lambda _: max(room, 20_000 * ("flat" in kind)))
    z = KINDS[kind](rng, 300_000)
    assert_exact(z, 1.0)
    assert_exact(z, 1.0, max_threshold=1.0)
    assert nm.estimate_sigma(z) == naive.estimate_sigma(z)
    assert nm.estimate_sigma(z[1:]) == naive.estimate_sigma(z[1:])


SIGMAS = {
    "similar": lambda rng, n: rng.uniform(0.5, 2, n),
    "all one": lambda rng, n: np.ones(n),
    "many scales": lambda rng, n: 10 ** rng.uniform(-8, 2, n),
    "mostly zero": lambda rng, n: 3.0 * (rng.random(n) < 0.3),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sigmas", SIGMAS)
def test_exact_with_a_sigma_for_each_element(rng, monkeypatch, kind, sigmas):
    for n in 2, 9, 24, 25, 65, 2049, 2**18 + 1:
        assert_array_equal(*assert_exact(KINDS[kind](rng, n), SIGMAS[sigmas](rng, n)))
    monkeypatch.setattr(Vectors, "_capacity", lambda _: 40_000 if "flat" in kind else 600)
    assert_exact(KINDS[kind](rng, n), SIGMAS[sigmas](rng, n), max_threshold=1.5)


@pytest.mark.parametrize("n", [65, 2049])
@pytest.mark.parametrize("axis", [None, 0])
def test_the_order_of_ties_changes_no_bit(rng, n, axis):
    # Threads leave ties in any order, which shuffling on one thread stands for.
    z, sigma = KINDS["equal"](rng, n), SIGMAS["many scales"](rng, n)
    found = {tuple(nm.sure_threshold(z, rng.permutation(sigma), axis=axis, workers=1)) for _ in range(300)}
    assert len(found) == 1


@pytest.mark.parametrize("n", [1000, 300_000])
@pytest.mark.parametrize("max_threshold", [0, 0.3, 0.5, 1, np.nextafter(1, 0), 50])
def test_max_threshold(rng, n, max_threshold):
    for kind in "sparse", "whole", "two values":
        assert_exact(KINDS[kind](rng, n), 1.1, max_threshold)
        assert_exact(KINDS[kind](rng, n), SIGMAS["similar"](rng, n), max_threshold)


@pytest.mark.parametrize("case", figures("sure_thresholds")["cases"], ids=lambda case: case["name"])
def test_known_answers(case):
    threshold, sure = nm.sure_threshold(case["z"], case["sigma"])
    assert threshold == case["threshold"]
    assert_allclose(sure, case["sure"], rtol=1e-12, atol=1e-12)


@given(st.lists(st.integers(-16, 16), min_size=1, max_size=90), st.integers(1, 12), st.booleans(), st.randoms())
def test_a_tie_goes_to_the_smallest_when_arithmetic_is_exact(quarters, sigma, unequal, random):
    z = np.array(quarters) / 4
    sigma = np.array([random.randint(0, 12) for _ in z]) / 4 if unequal else sigma / 4
    sure, threshold = min((sure, threshold) for threshold, sure in naive.brute_force(z, sigma).items())
    assert nm.sure_threshold(z, sigma) == (threshold, sure)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=40), st.floats(1e-300, 1e300))
def test_exact_at_any_scale(z, sigma):
    curve = naive.brute_force(z, sigma)
    found = curve[Fraction(nm.sure_threshold(z, sigma).threshold)]
    assert found - min(curve.values()) <= len(z) * Fraction(sigma) ** 2 / 10**12


@pytest.mark.parametrize("n", [1000, 300_000])
@pytest.mark.parametrize(("dtype", "power"), [(np.float64, 400), (np.float64, 900), (np.float32, 60)])
def test_scaling_the_data_scales_the_answer(rng, n, dtype, power):
    z = sparse(rng, n).astype(dtype)
    for scale in 2.0**power, 2.0**-power:
        assert nm.sure_threshold(z * dtype(scale), scale).threshold == nm.sure_threshold(z, 1).threshold * scale
        assert nm.estimate_sigma(z * dtype(scale)) == nm.estimate_sigma(z) * scale
        assert_array_equal(
            nm.sure_shrink(z * dtype(scale), scale, hybrid=True), nm.sure_shrink(z, 1, hybrid=True) * scale
        )


@pytest.mark.parametrize("shape", [(5, 40, 3), (3, 70_000, 2), (9, 300_000, 1)])
@pytest.mark.parametrize("sigma_varies", [(), (0,), (0, 2), (1,), (0, 1, 2)])
def test_axis_gives_the_same_bits_as_a_loop(rng, shape, sigma_varies):
    z = sparse(rng, *shape)
    sigma = rng.uniform(0.5, 2, [length if at in sigma_varies else 1 for at, length in enumerate(shape)])
    found = [*nm.sure_threshold(z, sigma, axis=1), nm.soft_sure(z, 1, sigma, axis=1), nm.estimate_sigma(z, axis=1)]
    for i, k in np.ndindex(shape[::2]):
        vector, noise = z[i, :, k].copy(), sigma[i % len(sigma), :, k % sigma.shape[2]]
        alone = [*nm.sure_threshold(vector, noise), nm.soft_sure(vector, 1, noise), nm.estimate_sigma(vector)]
        assert [result[i, k] for result in found] == alone
