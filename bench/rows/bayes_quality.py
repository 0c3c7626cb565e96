"""Empirical Bayes: error, calibration, and what binning and tables cost. Half of the data sets have unequal sigmas."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastnmm as nm
from bench.table import figure
from tests.means.bayes import naive, problems
from tests.means.bayes.problems import compare_groups, signs, with_zeros

TABLE = "Empirical Bayes"


def on_a_grid(law):
    """Return a continuous law as narrow normals, which data with a sigma of ½ or more cannot tell from it."""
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


def beside_zeros(share, prior):
    return nm.Prior(np.r_[share, (1 - share) * prior.weights], np.r_[0, prior.means], np.r_[0, prior.sds])


# Calibration is judged on these too. A fit is tempted to move the zeros of the one-sided ones, a small sample of the
# faint one often looks like pure noise, and clusters need more components than a fit has.
UNKIND_PRIORS = {
    "30% zeros and exponential": beside_zeros(0.3, on_a_grid(stats.expon())),
    "30% zeros and N(1, ¼)": beside_zeros(0.3, nm.Prior(1, 1, 0.5)),
    "5% at 4": nm.Prior([0.95, 0.05], [0, 4], 0),
    "N(0, 4)": nm.Prior(1, 0, 2),
    "100 clusters of sd 1": nm.Prior(np.ones(100), 50 * np.arange(100), 1),
    "50 clusters of sd 5": nm.Prior(np.ones(50), 1000 * np.arange(50), 5),
}
FAINT = nm.Prior(1, 0, 0.5)
HALF_AT_ONE = nm.Prior([1, 1], [0, 1], 0)  # the worst known for sign rates: it is narrower than the sceptic allows
DATA_SETS = {10: 150, 30: 100, 100: 100, 300: 40, 1000: 20, 5000: 10, 100_000: 2}  # for each prior and kind of sigma
LONG_LIST = 100  # discoveries, from which the share of false signs in one data set means something


class Outcome(NamedTuple):
    """For each data set."""

    error: np.ndarray
    found: np.ndarray
    false_signs: np.ndarray
    coverage_90: np.ndarray
    coverage_95: np.ndarray


def draw(rng, prior, shape, unequal):
    component = rng.choice(len(prior.weights), shape, p=prior.weights)
    mu = rng.normal(prior.means[component], prior.sds[component])
    sigma = 2 ** rng.uniform(-1, 1, shape) if unequal else 1.0
    return mu, rng.normal(mu, sigma), sigma


def data_sets(prior, n, unequal, times=1):
    return draw(np.random.default_rng([n, unequal]), prior, (times * DATA_SETS[n], n), unequal)


def outcome(mu, z, sigma):
    posterior = nm.empirical_bayes(z, sigma, axis=1)
    found = posterior.lfsr() < 0.05
    false = found & np.where(posterior.sf(0) > 0.5, mu <= 0, mu >= 0)
    covered = [(lower <= mu) & (mu <= upper) for lower, upper in map(posterior.interval, (0.9, 0.95))]
    errors = (posterior.mean() - mu) ** 2
    return Outcome(errors.sum(axis=1), found.sum(axis=1), false.sum(axis=1), *np.mean(covered, axis=2))


@functools.cache
def outcomes(name, n):
    """Return them by field, kind of sigma and data set."""
    prior = {**PRIORS, **UNKIND_PRIORS, "faint": FAINT}[name]
    return Outcome(*np.stack([outcome(*data_sets(prior, n, unequal)) for unequal in (False, True)], axis=1))


def every_outcome(least_n, *more_names):
    return [outcomes(name, n) for name in [*PRIORS, *UNKIND_PRIORS, *more_names] for n in DATA_SETS if n >= least_n]


def error_over_the_oracles(n):
    ratios = []
    for name, prior in PRIORS.items():
        for unequal, errors in zip((False, True), outcomes(name, n).error, strict=True):
            mu, z, sigma = data_sets(prior, n, unequal)
            ratios.append(errors.sum() / np.sum((nm.posterior_mean(z, sigma, prior=prior) - mu) ** 2))
    return stats.gmean(ratios)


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


@figure(
    TABLE, "false signs among `lfsr() < 0.05`, pooled: worst prior, n from 10 to 10⁵", floor=0.05, lower_is_better=True
)
def false_signs():
    return max(each.false_signs.sum() / each.found.sum() for each in every_outcome(10))


@figure(
    TABLE,
    "false signs among `lfsr() < 0.05`, worst data set with 100 found",
    floor=0.08,
    goal=0.05,
    lower_is_better=True,
)
def false_signs_in_the_worst_data_set():
    lists = [(each, each.found >= LONG_LIST) for each in every_outcome(100)]
    return max(np.max(each.false_signs[is_long] / each.found[is_long], initial=0) for each, is_long in lists)


@figure(
    TABLE,
    "false signs, pooled, with half of 5,000 means at 0 and half at 1",
    floor=0.06,
    goal=0.05,
    lower_is_better=True,
)
def false_signs_at_their_worst():
    each = outcome(*data_sets(HALF_AT_ONE, 5000, unequal=False, times=5))
    return each.false_signs.sum() / each.found.sum()


def in_correlated_blocks(rng, shape):
    shared = np.repeat(rng.standard_normal((shape[0], shape[1] // 50)), 50, axis=1)
    return np.sqrt(0.8) * shared + np.sqrt(0.2) * rng.standard_normal(shape)


def share_with_any_discovery(noise, sizes):
    shares = []
    for n in sizes:
        z = noise(np.random.default_rng(n), (min(200, 10**6 // n), n))
        shares.append(np.mean(nm.empirical_bayes(z, 1, axis=1).lfsr().min(axis=1) < 0.05))
    return max(shares)


for name, noise, sizes, floor in [
    ("pure noise", lambda rng, shape: rng.standard_normal(shape), DATA_SETS, 0.05),
    ("0.1 + 0.9 × noise", lambda rng, shape: rng.normal(0.1, 0.9, shape), DATA_SETS, 0.05),
    ("blocks of 50 with correlation 0.8, from n = 1000", in_correlated_blocks, [1000, 6000, 100_000], 0.2),
]:
    name = f"data sets with any discovery, worst n: {name}"
    measure = functools.partial(share_with_any_discovery, noise, sizes)
    figure(TABLE, name, floor=floor, goal=min(floor, 0.05), lower_is_better=True)(measure)


@figure(TABLE, "found, of 5,000 means from N(0, 4)", floor=1400, goal=1900)
def found_among_dense_means():
    _, z, sigma = data_sets(UNKIND_PRIORS["N(0, 4)"], 5000, unequal=False, times=4)
    return np.mean(np.sum(nm.empirical_bayes(z, sigma, axis=1).lfsr() < 0.05, axis=1))


@figure(TABLE, "coverage of 90% intervals, worst prior from n = 30", floor=0.78, goal=0.88)
def coverage_in_small_samples():
    return min(each.coverage_90.mean() for each in every_outcome(30, "faint"))


@figure(TABLE, "coverage of 95% intervals, worst prior from n = 300", floor=0.9, goal=0.94)
def coverage():
    return min(each.coverage_95.mean() for each in every_outcome(300, "faint"))


@figure(TABLE, "coverage of 95% intervals, worst data set from n = 5,000", floor=0.8, goal=0.9)
def coverage_in_the_worst_data_set():
    return min(each.coverage_95.min() for each in every_outcome(5000, "faint"))


def with_a_covariate(curve, rng, n):
    x, centre = curve(rng, n)
    mu = rng.normal(centre, 0.3)
    return mu, rng.normal(mu), 1.0, None, x


# Data as users make it: the means, the estimates and their standard errors, and perhaps df and a covariate.
USERS_DATA = {
    **problems.TEXTBOOK,
    "small and large groups": problems.small_and_large_groups,
    "null where noisy": problems.null_where_noisy,
    "a cluster and an outlier": problems.cluster_and_outlier,
    **{name: functools.partial(with_a_covariate, curve) for name, curve in problems.CURVES.items()},
}
CONFIDENCES = 0.5, 0.8, 0.95


@functools.cache
def on_users_data(name):
    """Return, for each size and data set, the coverage at each confidence, the error over the raw data's, and signs."""
    rows = []
    for n in 1000, 3000, 10_000:
        rng = np.random.default_rng(n + 1)
        for _ in range(4):
            mu, z, sigma, *more = USERS_DATA[name](rng, n)
            posterior = nm.empirical_bayes(z, sigma, **dict(zip(("df", "covariates"), more, strict=False)))
            covered = [problems.coverage(posterior, mu, confidence) for confidence in CONFIDENCES]
            rows.append([*covered, np.sum((posterior.mean() - mu) ** 2) / np.sum((z - mu) ** 2), *signs(posterior, mu)])
    return np.reshape(rows, (3, 4, -1))


def coverage_on_users_data(column):
    return min(on_users_data(name)[..., column].mean(axis=1).min() for name in USERS_DATA)


USERS_TABLE = "Empirical Bayes from n = 1000, on rates, counts, effect sizes, replicates and skewed covariates"
for column, (floor, goal) in enumerate([(0.4, 0.48), (0.72, 0.78), (0.88, 0.94)]):
    name = f"coverage of {CONFIDENCES[column]:.0%} intervals, worst kind of data"
    figure(USERS_TABLE, name, floor=floor, goal=goal)(functools.partial(coverage_on_users_data, column))


@figure(USERS_TABLE, "coverage of 95% intervals, worst data set", floor=0.88, goal=0.94)
def coverage_in_the_worst_of_users_data_sets():
    return min(on_users_data(name)[..., 2].min() for name in USERS_DATA)


@figure(USERS_TABLE, "error over the raw data's, worst data set", floor=1, lower_is_better=True)
def error_on_users_data():
    return max(on_users_data(name)[..., 3].max() for name in USERS_DATA)


def false_signs_on_users_data(names):
    return max(on_users_data(name)[..., 5].sum() / on_users_data(name)[..., 4].sum() for name in names)


for name, names in [
    ("relative lifts", ["relative lifts"]),
    ("worst kind of data other than lifts", USERS_DATA.keys() - {"relative lifts"}),
]:
    measure = functools.partial(false_signs_on_users_data, names)
    figure(USERS_TABLE, f"false signs among `lfsr() < 0.05`, {name}", floor=0.05, lower_is_better=True)(measure)


def coverage_of_faint_means(confidence):
    mu, z, sigma = data_sets(nm.Prior(1, 0, 0.3), 1000, unequal=False, times=10)
    return problems.coverage(nm.empirical_bayes(z, sigma, axis=1), mu, confidence)


for confidence, floor in (0.5, 0.4), (0.8, 0.72):
    name = f"coverage of {confidence:.0%} intervals, 1,000 means from N(0, 0.3²)"
    figure(TABLE, name, floor=floor, goal=confidence)(functools.partial(coverage_of_faint_means, confidence))


@figure(TABLE, "false signs with three replicates against three, 90% nulls", floor=0.05, lower_is_better=True)
def false_signs_with_df():
    rng = np.random.default_rng(0)
    mu = with_zeros(0.9, rng, rng.normal(0, 3, (10, 10_000)))
    z, sigma = compare_groups(rng, mu, rng.lognormal(0, 0.5, mu.shape))
    found, wrong = signs(nm.empirical_bayes(z, sigma, df=4, axis=1), mu)
    return wrong / found


def read(folder, name, **options):
    """Return one of the real tables. docs/bayes.md says where they come from."""
    if not (folder / name).exists():
        pytest.skip(f"{folder} has no {name}")
    return pd.read_csv(folder / name, **options)


REAL = {"lower_is_better": True, "needs_real_data": True}


@figure(
    TABLE, "yeast, three replicates against three like ones: splits in 40 with any discovery", floor=4, goal=1, **REAL
)
def yeast(folder, splits=200):
    counts = read(folder, "yeast_counts.csv.gz", index_col=0)
    logs = np.log2(counts[counts.mean(axis=1) >= 5].filter(like="WT").to_numpy() + 0.5)
    logs -= np.median(logs - logs.mean(axis=1, keepdims=True), axis=0)
    rng = np.random.default_rng(2)
    misled = 0
    for _ in range(splits):
        first, second = logs.T[rng.choice(logs.shape[1], (2, 3), replace=False)]
        sigma = np.sqrt((first.var(axis=0, ddof=1) + second.var(axis=0, ddof=1)) / 3)
        misled += nm.empirical_bayes(first.mean(axis=0) - second.mean(axis=0), sigma, df=4).lfsr().min() < 0.05
    return 40 * misled / splits


def batting(covariates, folder):
    """Return the error in predicting each season's second half from its first, less the second half's own noise."""
    table = read(folder, "batting.csv.gz", index_col="id")
    table = table.assign(z=np.arcsin(np.sqrt((table.H + 0.25) / (table.AB + 0.5))), sigma=0.5 / np.sqrt(table.AB))
    table = table.assign(log_AB=np.log(table.AB))
    errors = np.zeros(2)
    for _, year in table.groupby("year"):
        first, second = (year[year.season == half] for half in (1, 2))
        ours = nm.posterior_mean(first.z, first.sigma, covariates=first[covariates])
        errors += [((estimate - second.z) ** 2 - second.sigma**2).sum() for estimate in (ours, first.z)]
    return errors[0] / errors[1]


for name, covariates, floor, goal in [
    ("log `AB`", ["log_AB"], 0.52, 0.45),
    ("log `AB` and `pitcher`", ["log_AB", "pitcher"], 0.37, 0.32),
]:
    name = f"batting, following {name}: error over the raw data's"
    figure(TABLE, name, floor=floor, goal=goal, **REAL)(functools.partial(batting, covariates))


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
