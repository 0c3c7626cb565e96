from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import fft, stats

import fastnmm as nm
from tests.conftest import sparse

SOFT = partial(nm.soft_threshold, threshold=1.1)


@pytest.mark.parametrize("n", [5, 1000, 5000])
def test_differences_give_the_closed_forms(rng, n):
    z = 2 * sparse(rng, n)
    for estimator, expected in [
        (SOFT, nm.soft_sure(z, 1.1, 2)),
        (lambda z: 0.3 * z, nm.linear_sure(z, 0.3, 2)),
        (nm.james_stein, nm.james_stein_sure(z, 2)),
        (
            partial(nm.james_stein, target="mean", positive=False),
            nm.james_stein_sure(z, 2, target="mean", positive=False),
        ),
    ]:
        sure, stderr = nm.sure(estimator, z, 2, rng=0)
        assert abs(sure - expected) <= 4 * stderr + 1e-7 * n
        assert stderr == 0 or n > 1000


def test_scale_offset_shape_and_precision(rng):
    z = sparse(rng, 10, 20)
    assert_allclose(nm.sure(lambda z: z / 2, z * 1e-100, 1e-100).sure, nm.linear_sure(z, 0.5, 1) * 1e-200)
    assert_allclose(nm.sure(lambda z: (z + 1e9) / 2, z + 1e9, 1).sure, nm.linear_sure(z, 0.5, 1), rtol=1e-3)
    assert_allclose(nm.sure(lambda z: np.float32(z / 2), z, 1).sure, nm.linear_sure(z, 0.5, 1), rtol=1e-3)
    sigma = rng.random((10, 1))
    assert_allclose(nm.sure(lambda z: nm.soft_threshold(z, 1.1, out=z), z, sigma).sure, nm.soft_sure(z, 1.1, sigma))


@pytest.mark.parametrize("rank", [4, 2])
@pytest.mark.slow
def test_unbiased_under_a_covariance_with_a_jacobian_that_is_not_symmetric(rng, rank):
    root, mix, mu = rng.standard_normal((4, rank)), np.triu(rng.standard_normal((4, 4))), np.array([1, 0, -1, 0.5])
    cov, draws = root @ root.T, mu + rng.standard_normal((200_000, rank)) @ root.T

    def estimator(z):
        return np.tanh(z) @ mix.T

    def jacobian(z):
        return mix / np.cosh(z)[..., None, :] ** 2

    formula = (
        np.sum((estimator(draws) - draws) ** 2, 1) - np.trace(cov) + 2 * np.einsum("ij,rji->r", cov, jacobian(draws))
    )
    gap = formula - np.sum((estimator(draws) - mu) ** 2, 1)
    assert abs(gap.mean()) < 4 * stats.sem(gap) < 0.2
    for z, expected in zip(draws[:5], formula, strict=False):
        for given in jacobian, jacobian(z), None:
            assert nm.sure(estimator, z, cov=cov, jacobian=given) == (pytest.approx(expected, abs=1e-6), 0)
        sure, stderr = nm.sure(estimator, z, cov=cov, probes=400, rng=1)
        assert abs(sure - expected) < 4 * stderr + 1e-6 < 5


def test_a_diagonal_jacobian(rng):
    z, cov = sparse(rng, 30), 0.5 + np.diag(rng.random(30))
    expected = nm.soft_sure(z, 1.1, np.sqrt(cov.diagonal()))
    assert_allclose(nm.sure(SOFT, z, cov=cov, jacobian=lambda z: np.abs(z) > 1.1).sure, expected)


@pytest.mark.parametrize("n", [1, 3, 30, 1000, 100_000])
def test_jumps_are_refused(rng, n):
    for _ in range(3 if n > 1000 else 30):
        with pytest.raises(ValueError, match="hard_threshold' jumps"):
            nm.sure(partial(nm.hard_threshold, threshold=2), rng.standard_normal(n), 1)


@pytest.mark.parametrize("n", [50, 5000])
@pytest.mark.parametrize("level", [0, 1000, 10_000])
def test_an_estimator_may_be_float32_inside(rng, n, level):
    def smooth(z):
        return fft.idct(fft.dct(z) * np.linspace(1, 0, n, dtype=z.dtype))

    z = level + sparse(rng, n)
    for estimator in smooth, lambda z: (z + level) / 2:
        inside = nm.sure(lambda z, f=estimator: f(z.astype(np.float32)).astype(float), z, 1, rng=0)
        assert inside.sure == pytest.approx(nm.sure(estimator, z, 1, rng=0).sure, abs=0.05 * np.sqrt(n))


def test_many_small_jumps_are_counted(rng):
    z = sparse(rng, 200)
    assert nm.sure(lambda z: np.round(z / 2, 3), z, 1).sure == pytest.approx(nm.linear_sure(z, 0.5, 1), abs=0.5)


def test_a_moderate_jump_is_counted_unless_a_jacobian_is_given(rng):
    z = rng.standard_normal(100_000)
    hard = partial(nm.hard_threshold, threshold=0.4)
    risk = nm.hard_risk(np.zeros(z.size), 0.4, 1)
    assert nm.sure(hard, z, 1, probes=1, rng=0).sure == pytest.approx(risk, rel=0.03)  # without the jumps, 0.4 of it
    with pytest.raises(ValueError, match=r"jumps by 0\.4 sigma"):
        nm.sure(hard, z, 1, jacobian=np.abs(z) > 0.4)


def test_the_posterior_mean_has_a_sure(rng):
    mu = 3.0 * (rng.random(500) < 0.2)
    z = mu + rng.standard_normal(500)
    loss = np.sum((nm.posterior_mean(z, 1) - mu) ** 2)
    assert nm.sure(nm.posterior_mean, z, 1, probes=8, rng=0).sure == pytest.approx(loss, abs=3 * np.sqrt(2 * 500))


def test_a_solver_may_stop_at_its_tolerance(rng):
    """The lasso's divergence is the number of its coefficients that are not 0."""
    design = np.linalg.qr(rng.standard_normal((30, 10))).Q @ (np.eye(10) + 0.1)
    rate = 1 / np.linalg.norm(design, 2) ** 2

    def lasso(z):
        beta = np.zeros(10)
        while True:
            moved = beta + rate * design.T @ (z - design @ beta)
            beta, before = moved - moved.clip(-rate, rate), beta
            if np.abs(beta - before).max() < 1e-3:
                return beta

    z = design @ np.repeat([5.0, 0], 5) + rng.standard_normal(30)
    expected = np.sum((design @ lasso(z) - z) ** 2) - 30 + 2 * np.count_nonzero(lasso(z))
    assert nm.sure(lambda z: design @ lasso(z), z, 1).sure == pytest.approx(expected, abs=0.5)


def test_data_far_above_its_noise_is_not_a_jump(rng):
    assert nm.sure(lambda z: z, 1e15 * rng.standard_normal(20), 1).sure == 20


def test_a_steep_estimator_is_not_a_jump(rng):
    z = rng.standard_normal(50)
    assert np.isfinite(nm.sure(lambda z: np.clip(1e4 * z, -1, 1), z, 1).sure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"sigma": 1, "cov": np.eye(2)}, "exactly one"),
        ({"cov": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"cov": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"cov": [[1e20, 0], [0, -1]]}, "semi-definite"),
        ({"cov": np.eye(3)}, "cov has shape"),
        ({"sigma": 1, "jacobian": np.eye(3)}, "jacobian has shape"),
        ({"sigma": 1, "probes": 0}, "probes"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nm.sure(SOFT, [1.0, 2.0], **options)


@pytest.mark.parametrize("scale", [1e-150, 1e-100, 1e100, 1e150])
@pytest.mark.parametrize("options", [{}, {"probes": 8, "rng": 0}])
def test_any_scale(rng, scale, options):
    z, cov = sparse(rng, 20), 0.3 + 0.7 * np.eye(20)
    for noise, scaled in ({"sigma": 1}, {"sigma": scale}), ({"cov": cov}, {"cov": cov * scale**2}):
        result = nm.sure(nm.james_stein, z * scale, **scaled, **options)
        assert_allclose(np.array(result) / scale**2, nm.sure(nm.james_stein, z, **noise, **options), rtol=1e-6)


def test_terms_beyond_the_range_of_floats(rng):
    z = rng.standard_normal(30)
    assert nm.sure(lambda z: z, 1e300 * z, 1e300).sure == np.inf
    assert_allclose(nm.sure(lambda z: 0 * z, [3e154, 0, 0, 0], 1.45e154).sure, 5.9e307)
    assert_allclose(nm.sure(lambda z: z + 1, 1e-300 * z, 1e-300).sure, 30)
    for scale in 1e-300, 1e300:
        with pytest.raises(ValueError, match="jumps"):
            nm.sure(partial(nm.hard_threshold, threshold=scale), scale * z, scale)


def test_labelled_arguments_are_aligned(rng):
    names = list("abcde")
    z, sigma = rng.standard_normal(5), rng.random(5) + 0.5
    cov, mix = np.diag(sigma**2) + 0.2, rng.standard_normal((5, 5))
    series = pd.Series(z, names)
    assert nm.sure(SOFT, series, pd.Series(sigma, names)[::-1]) == nm.sure(SOFT, z, sigma)
    frames = [pd.DataFrame(matrix, names, names).iloc[::-1, [1, 0, 2, 4, 3]] for matrix in (cov, mix)]
    by_label = nm.sure(mix.dot, series, cov=frames[0], jacobian=frames[1])
    assert_allclose(by_label, nm.sure(mix.dot, z, cov=cov, jacobian=mix))
