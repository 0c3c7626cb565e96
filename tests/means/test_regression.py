import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, interpolate, linalg, optimize, signal, stats

import fastnmm as nm
from fastnmm._means.regression.data import SortedData
from fastnmm._means.regression.spline import Projection

every_rule = pytest.mark.parametrize("shrink", ["monotone", "truncate", "soft", "james_stein"])


every_design = pytest.mark.parametrize("design", ["spline", "rank", "uniform"])


def curve(x):
    return np.sin(7 * x) + 2 * x


@pytest.mark.parametrize("shrink", ["monotone", "truncate", "soft"])
@pytest.mark.parametrize(("design", "skew"), [("spline", 1), ("spline", 5), ("rank", 1), ("rank", 5), ("uniform", 1)])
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
@every_design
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


@pytest.mark.slow
def test_ties_are_accounted_for_in_sure(rng):
    x = np.sort(rng.integers(0, 25, 60)) * 40.0 - 300
    averaging = (x == x[:, None]) / np.sum(x == x[:, None], axis=1)
    transform = fft.dct(averaging, norm="ortho", axis=0) / np.sqrt(60)
    y, variances = np.sin(x / 200) + 0.3 * rng.standard_normal(60), 0.09 * np.sum(transform**2, axis=1)
    fit = nm.basis_regression(x, y, sigma=0.3, design="rank")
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
        nm.basis_regression(
            x, np.sin(x / 200) + rng.standard_normal(60), sigma=1, shrink="james_stein", design="rank", n_basis=30
        )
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
    assert nm.basis_regression([2, 2], [5, 5], shrink=shrink).predict(0) == 5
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
        ({"x": [[1, 2, 3]]}, "1-D"),
        ({"x": np.array(["2020", "NaT", "2022"], "M8[D]")}, "missing time at index 1"),
        ({"x": np.ma.masked_equal([1, 2, 3], 2)}, "masked"),
    ],
)
def test_bad_regression_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nm.basis_regression(**{"x": [1, 2, 3], "y": [1, 2, 3]} | options)


def noisy_curve(rng, m=200, sigma=0.1):
    x = rng.random(m)
    return x, curve(x) + sigma * rng.standard_normal(m)


def test_the_splines_solve_the_plain_eigenproblem(rng):
    x = np.sort(np.append([0, 1], rng.random(58) ** 2))
    sizes = rng.integers(1, 9, 60)
    weights = sizes / sizes.sum()
    basis = Projection(SortedData(x.repeat(sizes), np.zeros(sizes.sum())), knot_count=12)

    b_splines = interpolate.BSpline(basis.knots, np.eye(14), 3)
    edges = np.unique(basis.knots)
    nodes, node_weights = np.polynomial.legendre.leggauss(2)
    points = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2).ravel()
    curvatures = b_splines(points, nu=2)
    roughness = curvatures.T * np.outer(np.diff(edges) / 2, node_weights).ravel() @ curvatures
    _, vectors = linalg.eigh(roughness, b_splines(x).T * weights @ b_splines(x))

    assert_allclose(basis.functions[:, 2:], (vectors * np.sign(vectors[-1]))[:, 2:], atol=1e-5)
    centred = x - weights @ x
    assert_allclose(b_splines(x) @ basis.functions[:, :2], np.c_[np.ones(60), centred / np.sqrt(weights @ centred**2)])


AWKWARD_X = {
    "skewed": lambda rng, m: rng.lognormal(0, 4, m),
    "outlier": lambda rng, m: np.append(rng.random(m - 1), 1e7),
    "bursts": lambda rng, m: rng.random(m) + 1e3 * (np.arange(m) % 2),
    "nearly tied": lambda rng, m: rng.integers(8, size=m) + 1e-6 * rng.random(m),
    "tied but for rounding": lambda rng, m: rng.integers(8, size=m) * (1 + 1e-16 * rng.integers(5, size=m)),
}


@pytest.mark.parametrize("make_x", AWKWARD_X.values(), ids=AWKWARD_X)
@pytest.mark.parametrize(("m", "knot_count"), [(200, 50), (20, 20)])
def test_the_splines_are_orthonormal_on_any_x(rng, make_x, m, knot_count):
    for _ in range(20):
        x = np.unique(make_x(rng, m))
        basis = Projection(SortedData(x, 0 * x), knot_count)
        values = interpolate.BSpline(basis.knots, basis.functions, 3)(x)
        assert_allclose(values.T @ values / x.size, np.eye(values.shape[1]), atol=2e-3)


@every_rule
@pytest.mark.parametrize("make_x", AWKWARD_X.values(), ids=AWKWARD_X)
def test_awkward_x_gives_a_tame_curve(rng, shrink, make_x):
    x = make_x(rng, 300)
    truth = np.sin(3 * np.log1p(x))
    y = truth + 0.1 * rng.standard_normal(300)
    fit = nm.basis_regression(x, y, shrink=shrink)
    assert np.mean((fit.predict(x) - truth) ** 2) < np.mean((y - truth) ** 2)
    assert np.abs(fit.predict(np.linspace(x.min(), x.max(), 2000))).max() < 3
    assert_array_equal(nm.basis_regression(x, np.full(300, 2.0**50), shrink=shrink).predict(x).round(), 2.0**50)


def test_a_gap_is_no_jump(rng):
    x = rng.random(200) * 0.6
    x[x > 0.3] += 0.4
    fit = nm.basis_regression(x, 5 * x + 0.02 * rng.standard_normal(200))
    assert fit.design == "spline"
    assert np.mean((fit.predict(x) - 5 * x) ** 2) < 0.1 * 0.02**2
    assert fit.predict(0.5) == pytest.approx(2.5, abs=0.03)
    assert fit.sigma == pytest.approx(0.02, rel=0.15)


def test_sure_is_unbiased_for_the_splines(rng):
    x = rng.random(60).round(2) ** 2
    options = {"sigma": 1, "shrink": "james_stein", "n_basis": 10}
    truth = nm.basis_regression(x, curve(x) + 1e-9 * rng.random(60), **options).raw_coefficients
    fits = [nm.basis_regression(x, curve(x) + rng.standard_normal(60), **options) for _ in range(500)]
    gaps = [fit.sure - np.sum((fit.coefficients - truth) ** 2) for fit in fits if fit.design == "spline"]
    assert len(gaps) > 490
    assert abs(np.mean(gaps)) < 4 * stats.sem(gaps)


def test_long_rough_series_do_no_worse_than_by_ranks(rng):
    x = np.linspace(0, 1, 20_000)
    for truth in np.sin(200 * x), np.sin(5000 * x), np.cumsum(rng.standard_normal(x.size)) / 10:
        y = truth + 0.3 * rng.standard_normal(x.size)
        default, by_ranks = (nm.basis_regression(x, y, design=design).predict(x) for design in ("spline", "rank"))
        assert np.mean((default - truth) ** 2) <= np.mean((by_ranks - truth) ** 2)


def test_a_larger_sigma_keeps_the_fit_from_following_correlated_noise(rng):
    x, rho = np.linspace(0, 1, 2000), 0.5
    y = curve(x) + 0.3 * signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.standard_normal(x.size))
    fit = nm.basis_regression(x, y, sigma=0.3 * np.sqrt((1 + rho) / (1 - rho)))
    assert np.mean((fit.predict(x) - curve(x)) ** 2) < 0.05 * 0.3**2


@pytest.mark.parametrize("n_basis", [1, 2, 10, 150, 200])
@pytest.mark.parametrize("decimals", [1, 9])
def test_n_basis_is_the_number_of_coefficients(rng, n_basis, decimals):
    x, y = noisy_curve(rng)
    fit = nm.basis_regression(x.round(decimals), y, n_basis=n_basis)
    assert fit.coefficients.shape == (n_basis,)
    assert n_basis < 10 or np.std(fit.predict(x) - curve(x)) < 0.3


@pytest.mark.parametrize("m", range(2, 9))
def test_a_few_points_on_a_line(m):
    x = np.arange(m) ** 1.5
    assert_allclose(nm.basis_regression(x, 2 * x + 1, sigma=1e-6).predict(0.3), 1.6, atol=1e-5)
    assert np.isfinite(nm.basis_regression(x, np.cos(x)).interval(x)).all()


@every_design
def test_intervals_cover_the_curve(rng, design):
    covered, widths = [], []
    for _ in range(40):
        x, y = noisy_curve(rng, 400, sigma=0.5)
        lower, upper = nm.basis_regression(x, y, design=design).interval(x, confidence=0.9)
        covered.append(np.mean((lower < curve(x)) & (curve(x) < upper)))
        widths.append(np.mean(upper - lower))
    assert 0.87 < np.mean(covered) < 0.98
    assert np.mean(widths) < 0.6  # that of one point is 1.6


def test_without_shrinkage_the_interval_is_that_of_least_squares(rng):
    x = rng.random(50)
    y = 1e4 * x + rng.standard_normal(50)
    fit = nm.basis_regression(x, y, sigma=1, n_basis=2)
    half_width = stats.norm.ppf(0.975) * np.sqrt((1 + (x - x.mean()) ** 2 / x.var()) / 50)
    assert_allclose(fit.interval(x), np.polyval(np.polyfit(x, y, 1), x) + np.outer([-1, 1], half_width), atol=1e-4)
    with pytest.raises(ValueError, match="confidence"):
        fit.interval(x, 95)


@pytest.mark.parametrize("design", ["spline", "rank"])
@pytest.mark.parametrize(
    "measure",
    [
        lambda rng, x: 1.0 * (rng.random(x.size) < 0.1 + x / 40),
        lambda rng, x: np.round(20 * x + rng.standard_normal(x.size)),
        lambda rng, x: np.maximum(rng.standard_normal(x.size) - 1 + x / 10, 0),
        lambda rng, x: 10 * rng.geometric(0.5, x.size) / 1.03**x,
        lambda rng, x: rng.binomial(5 + x, 0.05) / (5 + x),
        lambda rng, x: rng.standard_normal(x.size // 2).repeat(2),
    ],
    ids=["yes or no", "steep and rounded", "mostly zero", "deflated counts", "proportions", "each row twice"],
)
def test_every_row_counts(rng, measure, design):
    x = np.arange(20).repeat(100)
    y = measure(rng, x)
    assert nm.basis_regression(x, y, design=design).predict(x).mean() == pytest.approx(y.mean(), rel=1e-9)


@every_design
@pytest.mark.parametrize("decimals", [1, 9])
@pytest.mark.parametrize("sigma", [None, 0.3])
def test_rows_that_a_join_has_copied_count_once(rng, design, decimals, sigma):
    x, y = noisy_curve(rng, sigma=0.3)
    y = y.round(decimals)
    copies = rng.integers(1, 6, x.size)
    copied = nm.basis_regression(x.repeat(copies), y.repeat(copies), design=design, sigma=sigma)
    assert_array_equal(copied.interval(x), nm.basis_regression(x, y, design=design, sigma=sigma).interval(x))


def test_trials_that_all_agree_are_not_copies():
    dose = np.arange(20).repeat(100)
    assert_allclose(nm.basis_regression(dose, dose > 9).predict(dose), dose > 9, atol=1e-9)


UNEVEN_NOISE = {
    "at an end": lambda x: np.where(x > 0.9, 2, 0.1),
    "in a band": lambda x: np.where(np.abs(x - 0.5) < 0.05, 3, 0.1),
    "growing": lambda x: 0.02 * np.exp(5 * x),
}


@every_design
@pytest.mark.parametrize("noise", UNEVEN_NOISE.values(), ids=UNEVEN_NOISE)
@pytest.mark.parametrize("decimals", [2, 9])
def test_intervals_follow_uneven_noise(rng, design, noise, decimals):
    x = rng.random(800).round(decimals)
    is_noisy = noise(x) > noise(x).max() / 2
    fits = [nm.basis_regression(x, curve(x) + noise(x) * rng.standard_normal(800), design=design) for _ in range(30)]
    lower, upper = np.stack([fit.interval(x) for fit in fits], axis=1)
    covered = (lower < curve(x)) & (curve(x) < upper)
    assert covered[:, is_noisy].mean() > 0.9
    assert covered[:, ~is_noisy].mean() > 0.9
    assert np.mean((upper - lower)[:, ~is_noisy]) < 0.7 * np.mean((upper - lower)[:, is_noisy])


@pytest.mark.parametrize("design", ["spline", "rank"])
def test_a_steep_curve_is_not_taken_for_uneven_noise(rng, design):
    x = np.linspace(0, 1, 500)
    y = np.cos(4 * np.pi * x) + 1e-3 * rng.standard_normal(500)
    fit = nm.basis_regression(x, y, design=design)
    known = nm.basis_regression(x, y, design=design, sigma=fit.sigma)
    assert_allclose(np.diff(fit.interval(x), axis=0), np.diff(known.interval(x), axis=0), rtol=0.02)


START = np.datetime64("2024-03-01T12:00:00")
CLOCKS = {
    "int64": lambda ticks: 1_700_000_000_000_000_000 + ticks,
    "uint64": lambda ticks: np.uint64(2**64 - 1000) + ticks.astype(np.uint64),
    "int8": lambda ticks: (ticks - 100).astype(np.int8),
    "nanoseconds": lambda ticks: START + ticks.astype("m8[ns]"),
    "days": lambda ticks: START.astype("M8[D]") + 1000 * ticks,
    "durations": lambda ticks: ticks.astype("m8[h]"),
    "datetime": lambda ticks: [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=int(n)) for n in ticks],
    "date": lambda ticks: pd.Series([datetime.date(2024, 1, 1) + datetime.timedelta(int(n)) for n in ticks]),
    "zoned": lambda ticks: pd.to_datetime(ticks, unit="h", utc=True).tz_convert("Europe/Oslo"),
    "arrow": lambda ticks: pd.Series(START + ticks.astype("m8[s]")).astype("timestamp[us][pyarrow]"),
}


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)
@pytest.mark.parametrize("design", ["spline", "rank"])
def test_large_integers_and_times_give_the_plain_fit(rng, clock, design):
    ticks = rng.permutation(200)
    y = curve(ticks / 200) + 0.1 * rng.standard_normal(200)
    plain = nm.basis_regression(ticks / 200, y, design=design)
    assert_allclose(
        nm.basis_regression(clock(ticks), y, design=design).predict(clock(ticks)), plain.predict(ticks / 200)
    )


def test_times_may_come_in_another_unit_but_not_as_numbers():
    months = np.arange("2020-01", "2021-01", dtype="M8[M]")
    fit = nm.basis_regression(months, (months.astype("M8[D]") - np.datetime64("2020-01-01")).astype(float))
    for noon in np.datetime64("2020-01-11T12", "ns"), pd.Timestamp("2020-01-11 13:00+01:00"):
        assert fit.predict(noon) == pytest.approx(10.5)
    with pytest.raises(TypeError, match="x holds numbers, but this fit needs dates"):
        fit.predict(3.0)


@every_rule
@pytest.mark.parametrize("design", ["spline", "rank"])
@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_the_fit_at_any_scale_is_the_fit_at_scale_one(rng, shrink, design, scale):
    x, y = noisy_curve(rng)
    plain = nm.basis_regression(x, y, shrink=shrink, design=design)
    scaled = nm.basis_regression(x / scale, y * scale, shrink=shrink, design=design)
    assert_allclose(np.divide(scaled.interval(x / scale), scale), plain.interval(x), atol=1e-7)
    assert_allclose(scaled.sigma / scale, plain.sigma)


@pytest.mark.parametrize(
    ("distort", "message"),
    [
        (lambda x: x / 2, "of x is below"),
        (np.square, "of x is below"),
        (lambda x: np.where(np.abs(x - 0.5) < 0.04, x + 0.08, x), "none between"),
    ],
)
def test_uniform_refuses_x_that_is_not(rng, distort, message):
    x, y = noisy_curve(rng, 500)
    with pytest.raises(ValueError, match=message):
        nm.basis_regression(distort(x), y, design="uniform")


def test_uniform_takes_a_coarse_grid(rng):
    x = np.linspace(0, 1, 11).repeat(2000)
    assert nm.basis_regression(x, rng.normal(5, 1, x.size), design="uniform", n_basis=5).predict(0.5) == pytest.approx(
        5, abs=0.1
    )


@pytest.mark.parametrize("design", ["spline", "rank"])
@pytest.mark.parametrize("gap", [3, 300, 3e5])
def test_intervals_widen_in_a_gap_but_not_without_bound(rng, design, gap):
    x = 10 * rng.random(600)
    x[x > 5] += gap
    fit = nm.basis_regression(x, np.sin(5 * x) + 0.1 * rng.standard_normal(600), design=design)
    inside = 5 + gap * np.linspace(0.2, 0.8, 200)
    lower, upper = fit.interval(inside)
    assert np.mean((lower < np.sin(5 * inside)) & (np.sin(5 * inside) < upper)) > 0.8
    assert np.max(upper - lower) < 10
