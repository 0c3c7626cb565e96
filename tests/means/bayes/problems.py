"""Seeded data, and a look at all of a posterior at once."""

import numpy as np

FAMILIES = "auto", "normal", "point_normal", "scale_mixture", "npmle"

MEANS = {
    "sparse": lambda rng, n: 4.0 * (rng.random(n) < 0.1),
    "shifted": lambda rng, n: 10 + rng.standard_normal(n),
    "skewed": lambda rng, n: rng.exponential(2, n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
}


def draw(rng, means, n, unequal=True):
    """The means, the data and sigma."""
    mu = MEANS[means](rng, n)
    sigma = 2 ** rng.uniform(-1, 1, n) if unequal else 1.0
    return mu, mu + sigma * rng.standard_normal(n), sigma


def with_zeros(share, rng, values):
    return values * (rng.random(values.shape) >= share)


def compare_groups(rng, mu, sd, replicates=3):
    """The difference between the means of two groups, and its estimated standard error."""
    first, second = sd * rng.standard_normal((2, replicates, *mu.shape))
    variance = (first.var(axis=0, ddof=1) + second.var(axis=0, ddof=1)) / replicates
    return mu + first.mean(axis=0) - second.mean(axis=0), np.sqrt(variance)


def signs(posterior, mu):
    """How many signs have a rate below 0.05, and how many of those are wrong."""
    found = posterior.lfsr() < 0.05
    return found.sum(), np.sum(found & (np.sign(posterior.ppf(0.5)) != np.sign(mu)))


def coverage(posterior, mu, confidence=0.95):
    lower, upper = posterior.interval(confidence)
    return np.mean((lower <= mu) & (mu <= upper))


def statistics(posterior):
    """Rows of the mean, the sd, the ends of the interval and the false sign rate."""
    return np.array([posterior.mean(), posterior.std(), *posterior.interval(), posterior.lfsr()])


def _rates(rng, n):
    trials = np.rint(rng.lognormal(6.5, 0.5, n))
    mu = rng.beta(20, 380, n)
    z = rng.binomial(trials.astype(int), mu) / trials
    return mu, z, np.sqrt(z * (1 - z) / trials)


def _counts(rng, n):
    mu = rng.gamma(100, 1, n)
    z = rng.poisson(mu).astype(float)
    return mu, z, np.sqrt(z)


def _effect_sizes(rng, n, group=20):
    mu = rng.normal(0.5, 0.4, n)
    df = 2 * group - 2
    z = rng.normal(mu, np.sqrt(2 / group)) / np.sqrt(rng.chisquare(df, n) / df) * (1 - 3 / (4 * df - 1))
    return mu, z, np.sqrt(2 / group + z**2 / (4 * group))


def _correlations(rng, n, pairs=50):
    mu = np.tanh(rng.normal(0.4, 0.2, n))
    x, noise = rng.standard_normal((2, pairs, n))
    y = mu * x + np.sqrt(1 - mu**2) * noise
    z = np.mean((x - x.mean(axis=0)) * (y - y.mean(axis=0)), axis=0) / x.std(axis=0) / y.std(axis=0)
    return mu, z, (1 - z**2) / np.sqrt(pairs - 1)


def _lifts(rng, n, visitors=5000):
    mu = with_zeros(0.5, rng, rng.normal(0, 0.1, n))
    control, treated = rng.binomial(visitors, [np.full(n, 0.05), 0.05 * (1 + mu)])
    return mu, treated / control - 1, treated / control * np.sqrt(1 / treated + 1 / control - 2 / visitors)


# Each gives the means, and the estimates with the textbook's standard errors, which are computed from the estimates.
TEXTBOOK = {
    "rates": _rates,
    "counts": _counts,
    "Hedges' g": _effect_sizes,
    "correlations": _correlations,
    "relative lifts": _lifts,
}


def small_and_large_groups(rng, n):
    """The means of groups, of which a tenth have 3 members and the rest 1,000, with their errors and their df."""
    mu = rng.standard_normal(n)
    sizes = np.where(rng.random(n) < 0.1, 3, 1000)
    sigma = 5 / np.sqrt(sizes)
    return mu, rng.normal(mu, sigma), sigma * np.sqrt(rng.chisquare(sizes - 1) / (sizes - 1)), sizes - 1


def null_where_noisy(rng, n):
    """Half of the elements are precise and real, and half are noisy and null."""
    is_precise = rng.random(n) < 0.5
    mu = rng.normal(3, 1, n) * is_precise
    sigma = np.where(is_precise, 0.5, 2.0) * rng.lognormal(0, 0.1, n)
    return mu, rng.normal(mu, sigma), sigma


def cluster_and_outlier(rng, n):
    mu = np.append(rng.normal(10, 0.3, n - 1), 30)
    return mu, rng.normal(mu), 1.0


def with_codes(code, count):
    def make(rng, n):
        x = rng.uniform(0, 4, n)
        return np.where(np.arange(n) < count, code, x), 1 + x

    return make


# Each gives a covariate, and the centre of the means that follows it.
CURVES = {
    "log": lambda rng, n: (x := rng.lognormal(0, 1.5, n), 5 + np.log(x)),
    "root": lambda rng, n: (x := rng.lognormal(0, 1.5, n), 5 + np.sqrt(x)),
    "skewed line": lambda rng, n: (x := rng.lognormal(0, 1.5, n), 5 + x),
    "parabola": lambda rng, n: (x := rng.standard_normal(n), 5 + x**2),
    "p-values that underflow": lambda rng, n: (np.exp(-745 * (x := rng.random(n))), np.full(n, 5.0) + 0.1 * x),
    "two wild values": with_codes(-1.79e308, 2),
    "a code for missing": with_codes(-999, 200),
}
