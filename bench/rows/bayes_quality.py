"""Empirical Bayes: error, calibration, and what binning and tables cost. Half of the data sets have unequal sigmas."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import stats

import fastnmm as nm
from bench.table import figure
from tests.means.bayes import naive

TABLE = "Empirical Bayes"


def on_a_grid(law):
    """A continuous law as narrow normals, which data with a sigma of ½ or more cannot tell from it."""
    edges = np.arange(-60, 60.01, 0.125)
    weights = np.diff(law.cdf(edges))
    used = weights > 1e-9
    return nm.Prior(weights[used], (edges[:-1] + edges[1:])[used] / 2, 0.05)


PRIORS = {
    "5% at 5": nm.Prior([0.95, 0.05], [0, 5], 0),
    "10% at 3": nm.Prior([0.9, 0.1], [0, 3], 0),
    "N(0, 1)": nm.Prior(1, 0, 1),
    "N(10, 1)": nm.Prior(1, 10, 1),
    "Laplace": on_a_grid(stats.laplace()),
    "t₃": on_a_grid(stats.t(3)),
    "20% from N(0, 9)": nm.Prior([0.8, 0.2], 0, [0, 3]),
    "±2": nm.Prior([0.5, 0.5], [-2, 2], 0),
    "exponential": on_a_grid(stats.expon(scale=2)),
}
PURE_NOISE = nm.Prior(1, 0, 0)
FAINT = nm.Prior(1, 0, 0.5)  # the hardest for intervals, since a small sample of it often looks like pure noise
DATA_SETS = {10: 150, 30: 100, 100: 100, 1000: 20}  # by n, for each prior and each kind of sigma


class Outcome(NamedTuple):
    error: float
    oracle_error: float
    false_signs: float
    coverage: float


def draw(rng, prior, shape, unequal):
    component = rng.choice(len(prior.weights), shape, p=prior.weights)
    mu = rng.normal(prior.means[component], prior.sds[component])
    sigma = 2 ** rng.uniform(-1, 1, shape) if unequal else 1.0
    return mu, rng.normal(mu, sigma), sigma


def outcome(prior, n, data_sets, unequal):
    mu, z, sigma = draw(np.random.default_rng([n, unequal]), prior, (data_sets, n), unequal)
    posterior = nm.empirical_bayes(z, sigma, axis=1)
    estimate = posterior.mean()
    lower, upper = posterior.interval(0.9)
    found = posterior.lfsr() < 0.05
    false = found & (np.sign(posterior.ppf(0.5)) != np.sign(mu))
    return Outcome(
        error=np.sum((estimate - mu) ** 2),
        oracle_error=np.sum((nm.posterior_mean(z, sigma, prior=prior) - mu) ** 2),
        false_signs=np.mean(false.sum(axis=1) / np.maximum(found.sum(axis=1), 1)),
        coverage=np.mean((lower <= mu) & (mu <= upper)),
    )


def outcomes(n, priors, times=1):
    """By field, prior and kind of sigma."""
    table = [[outcome(prior, n, times * DATA_SETS[n], unequal) for unequal in (False, True)] for prior in priors]
    return Outcome(*np.moveaxis(table, -1, 0))


@functools.cache
def of_the_nine(n):
    return outcomes(n, PRIORS.values())


def error_over_the_oracles(n):
    return stats.gmean(of_the_nine(n).error / of_the_nine(n).oracle_error, axis=None)


for n, floor, goal in (100, 1.18, 1.10), (1000, 1.04, 1.01):
    name = f"error over the oracle's, n = {n}, geometric mean of nine priors"
    figure(TABLE, name, floor=floor, goal=goal, lower_is_better=True)(functools.partial(error_over_the_oracles, n))


def total_error(count, value):
    mu = np.where(np.arange(1000) < count, value, 0)
    z = np.random.default_rng(count + value).normal(mu, size=(100, mu.size))
    return np.sum((nm.posterior_mean(z, 1, axis=1) - mu) ** 2) / len(z)


for count, value, floor in (50, 3, 170), (50, 5, 62), (500, 5, 140):
    name = f"total error, n = 1000 with {count} means at {value}"
    figure(TABLE, name, floor=floor, lower_is_better=True)(functools.partial(total_error, count, value))


@figure(TABLE, "false signs among `lfsr() < 0.05`, worst case from n = 10", floor=0.06, goal=0.05, lower_is_better=True)
def false_signs():
    # Under pure noise a data set's share is 0 or 1, so it takes more of them.
    tables = [of_the_nine(n) for n in DATA_SETS] + [outcomes(n, [PURE_NOISE], times=3) for n in DATA_SETS]
    return max(table.false_signs.mean(axis=1).max() for table in tables)


@figure(TABLE, "coverage of 90% intervals, worst prior from n = 30", floor=0.78, goal=0.88)
def coverage():
    sizes = [n for n in DATA_SETS if n >= 30]
    tables = [of_the_nine(n) for n in sizes] + [outcomes(n, [FAINT], times=2) for n in sizes]
    return min(table.coverage.mean(axis=1).min() for table in tables)


@figure(TABLE, "binned and tabulated against exact, worst mean in 10⁻³σ", floor=2, goal=0.1, lower_is_better=True)
def approximation():
    rng = np.random.default_rng(0)
    worst = 0
    for prior in PRIORS.values():
        for unequal in False, True:
            _, z, sigma = draw(rng, prior, 50_000, unequal)
            exact = naive.Posterior(z, sigma, naive.unbinned_prior(z, sigma)).mean()
            worst = max(worst, np.max(np.abs(nm.posterior_mean(z, sigma) - exact) / sigma))
    return 1000 * worst
