import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, optimize, stats

import fastnmm as nm

every_rule = pytest.mark.parametrize("shrink", ["monotone", "truncate", "soft", "james_stein"])


both_designs = pytest.mark.parametrize("design", ["rank", "uniform"])


def curve(x):
    return np.sin(7 * x) + 2 * x


@pytest.mark.parametrize("shrink", ["monotone", "truncate", "soft"])
@pytest.mark.parametrize(("design", "skew"), [("rank", 1), ("rank", 5), ("uniform", 1)])
def test_regression_improves_with_more_data(rng, shrink, design, skew):
    errors, fresh = [], rng.random(2000) ** skew
    for m in 200, 2000, 20_000:
        x = rng.random(m) ** skew
        fit = nm.basis_regression(x, curve(x) + rng.standard_normal(m) / 2, shrink=shrink, design=design)
        errors.append(np.mean((fit.predict(fresh) - curve(fresh)) ** 2))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < (0.005 if shrink == "soft" else 0.002)  # a soft threshold also biases the large coefficients
    assert fit.sigma == pytest.approx(0.5, rel=0.05)


@every_rule
@both_designs
@pytest.mark.parametrize("decimals", [1, 9])
def test_regression_ignores_offset_and_order(rng, shrink, design, decimals):
    x = rng.random(600).round(decimals)
    y, grid, options = curve(x) + rng.standard_normal(600), np.linspace(-1, 2, 50), {"shrink": shrink, "design": design}
    fit, order = nm.basis_regression(x, y, **options), np.lexsort((y, x))
    assert_allclose(
        nm.basis_regression(x, y + 1000, **options).predict(grid), fit.predict(grid) + 1000, rtol=0, atol=1e-8
    )
    assert_array_equal(nm.basis_regression(x[order], y[order], **options).predict(grid), fit.predict(grid))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict([-5, 5]), fit.predict([x.min(), x.max()]))
    assert fit.coefficients[0] == fit.raw_coefficients[0] == pytest.approx(y.mean())
    assert fit.sigma == pytest.approx(1, rel=0.15)


def test_ties_are_accounted_for_in_sure(rng):
    x = np.sort(rng.integers(0, 25, 60)) * 40.0 - 300
    averaging = (x == x[:, None]) / np.sum(x == x[:, None], axis=1)
    transform = fft.dct(averaging, norm="ortho", axis=0) / np.sqrt(60)
    y, variances = np.sin(x / 200) + 0.3 * rng.standard_normal(60), 0.09 * np.sum(transform**2, axis=1)
    fit = nm.basis_regression(x, y, sigma=0.3)
    raw, factors = transform @ y, fit.coefficients / fit.raw_coefficients
    assert_allclose(fit.raw_coefficients, raw, atol=1e-12)
    assert_allclose(fit.sure, nm.linear_sure(raw, factors, np.sqrt(variances)))
    assert (np.diff(factors) < 1e-12).all()
    steps = optimize.LinearConstraint(np.diff(np.eye(59), axis=0), ub=0)
    best = optimize.minimize(
        lambda b: 1e3 * nm.linear_sure(raw, np.append(1, b), np.sqrt(variances)),
        np.full(59, 0.5),
        bounds=[(0, 1)] * 59,
        constraints=steps,
    )
    assert fit.sure <= best.fun / 1e3 + 1e-9

    truth = transform @ np.sin(x / 200)
    fits = [
        nm.basis_regression(x, np.sin(x / 200) + rng.standard_normal(60), sigma=1, shrink="james_stein", n_basis=30)
        for _ in range(2000)
    ]
    gap = [fit.sure - np.sum((fit.coefficients - truth[:30]) ** 2) for fit in fits]
    assert abs(np.mean(gap)) < 4 * stats.sem(gap)


def test_without_ties_the_rules_are_the_librarys(rng):
    x = rng.random(300)
    y, sigma = curve(x) + rng.standard_normal(300), 1 / np.sqrt(300)
    for shrink, rule in ("soft", nm.sure_shrink), ("james_stein", nm.james_stein):
        fit = nm.basis_regression(x, y, sigma=1, shrink=shrink)
        assert_allclose(fit.coefficients[1:], rule(fit.raw_coefficients[1:], sigma), atol=1e-14)
    assert_allclose(fit.sure, sigma**2 + nm.james_stein_sure(fit.raw_coefficients[1:], sigma))
    assert_allclose(nm.basis_regression(x, y, sigma=0).predict(x), y)


def test_another_basis(rng):
    def sines(index, x):
        return np.sqrt(2) * np.sin(np.pi * (index + 1) * x)

    x = rng.random(5000)
    y = 3 * sines(1, x) + rng.standard_normal(5000)
    fit = nm.basis_regression(x, y, design="uniform", basis=sines, n_basis=6)
    assert_allclose(fit.raw_coefficients, [np.mean(y * sines(index, x)) for index in range(6)])
    assert fit.predict(0.25) == pytest.approx(3 * np.sqrt(2), abs=0.3)


@every_rule
def test_regression_on_next_to_nothing(shrink):
    assert nm.basis_regression([1], [5], sigma=1, shrink=shrink).predict(0) == 5
    assert_allclose(nm.basis_regression([2, 2, 2], [1, 2, 6], shrink=shrink).predict([0, 2]), 3)
    assert_allclose(nm.basis_regression(range(9), [4] * 9, shrink=shrink).predict(3.5), 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [1, 2]}, "one length"),
        ({"y": [1, np.nan, 3]}, "y has a NaN"),
        ({"design": "uniform"}, r"\[0, 1\]"),
        ({"basis": np.cos}, "basis"),
        ({"n_basis": 4}, "n_basis"),
        ({"shrink": "hard"}, "shrink"),
    ],
)
def test_bad_regression_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nm.basis_regression(**{"x": [1, 2, 3], "y": [1, 2, 3]} | options)
