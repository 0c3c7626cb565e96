"""Regression: the error of the default fit, the coverage of its intervals, and its speed."""

import functools

import numpy as np
from scipy.interpolate import make_smoothing_spline

import fastnmm as nm
from bench.table import Race, figure, row

TABLE = "Regression"
DATA_SETS = 200
POINTS = 200
SIGMA = 0.02


def anywhere(rng):
    return rng.random(POINTS)


def outside_a_gap(rng):
    """Return x with none between 0.3 and 0.7."""
    x = 0.6 * rng.random(POINTS)
    return np.where(x < 0.3, x, x + 0.4)


def line(x):
    return 2 * x


def wave(x):
    return np.sin(6 * x)


@functools.cache
def fits(draw_x, curve):
    rng = np.random.default_rng(0)
    xs = [draw_x(rng) for _ in range(DATA_SETS)]
    return [(x, nm.basis_regression(x, curve(x) + SIGMA * rng.standard_normal(POINTS))) for x in xs]


def error(draw_x, curve):
    return np.mean([(fit.predict(x) - curve(x)) ** 2 for x, fit in fits(draw_x, curve)]) / SIGMA**2


@figure(TABLE, "error over σ², 200 random x: a line with a gap", floor=0.04, lower_is_better=True)
def line_with_a_gap():
    return error(outside_a_gap, line)


@figure(TABLE, "error over σ², 200 random x: sin 6x", floor=0.09, lower_is_better=True)
def smooth_wave():
    return error(anywhere, wave)


@figure(TABLE, "coverage of 95% intervals, sin 6x", floor=0.93)
def coverage():
    covered = []
    for x, fit in fits(anywhere, wave):
        lower, upper = fit.interval(x)
        covered.append((lower < wave(x)) & (wave(x) < upper))
    return np.mean(covered)


@figure(TABLE, "coverage of 95% intervals in the tenth of 1000 x that has 20 times the noise", floor=0.92)
def coverage_under_uneven_noise():
    rng = np.random.default_rng(0)
    covered = []
    for x in rng.random((DATA_SETS, 1000)):
        is_noisy = x > 0.9
        y = wave(x) + np.where(is_noisy, 2, 0.1) * rng.standard_normal(x.size)
        lower, upper = nm.basis_regression(x, y).interval(x)
        covered.append(((lower < wave(x)) & (wave(x) < upper))[is_noisy].mean())
    return np.mean(covered)


@figure(TABLE, 'error over that of `design="rank"`, 10⁵ points: the worst rough curve', floor=1, lower_is_better=True)
def rough_curves():
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(10**5))
    doppler = np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05))
    random_walk = np.cumsum(rng.standard_normal(x.size)) / 30

    ratios = []
    for truth in doppler, random_walk, np.sin(300 * x), np.sin(10_000 * x):
        y = truth + 0.1 * rng.standard_normal(x.size)
        default, by_ranks = (nm.basis_regression(x, y, design=design).predict(x) for design in ("spline", "rank"))
        ratios.append(np.sum((default - truth) ** 2) / np.sum((by_ranks - truth) ** 2))
    return max(ratios)


def noisy_wave(m):
    x = np.linspace(0, 1, m)
    return x, wave(x) + 0.1 * np.random.default_rng(0).standard_normal(m)


def both_near_the_wave(ours, theirs):
    for fitted in ours, theirs:
        assert np.mean((fitted - wave(np.linspace(0, 1, fitted.size))) ** 2) < 0.1**2


@row("`basis_regression`, 10³", "SciPy's `make_smoothing_spline`", 10**3, 3)
def against_a_smoothing_spline(m):
    x, y = noisy_wave(m)
    return Race(
        lambda: nm.basis_regression(x, y).predict(x), lambda: make_smoothing_spline(x, y)(x), both_near_the_wave
    )


@row("`basis_regression`, 10⁶", "itself on 10⁵, per element", 10**6, 1 / 1.5)
def growth(m):
    def fitted(x, y):
        return nm.basis_regression(x, y).predict(x)

    long, short = noisy_wave(m), noisy_wave(m // 10)
    return Race(lambda: fitted(*long), lambda: fitted(*short), both_near_the_wave, peer_share=0.1)
