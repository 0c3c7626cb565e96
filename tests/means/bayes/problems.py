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


def statistics(posterior):
    """Rows of the mean, the sd, the ends of the interval and the false sign rate."""
    return np.array([posterior.mean(), posterior.std(), *posterior.interval(), posterior.lfsr()])
