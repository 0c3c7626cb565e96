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
