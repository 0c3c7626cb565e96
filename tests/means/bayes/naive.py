"""Empirical Bayes in plain NumPy, from the formulas: every element is its own point, and nothing is tabulated."""

import numpy as np
from scipy import special, stats

import fastnmm as nm
from fastnmm._means.bayes.fitting import fit_points


def log_densities(z, sigma, means, sds):
    """By element and component."""
    z, sigma = np.broadcast_arrays(z, sigma)
    return stats.norm.logpdf(z[:, None], means, np.hypot(sigma[:, None], sds))


class Posterior:
    def __init__(self, z, sigma, prior):
        z, sigma = np.broadcast_arrays(np.asarray(z, float), np.asarray(sigma, float))
        with np.errstate(divide="ignore"):
            logs = np.log(prior.weights) + log_densities(z, sigma, prior.means, prior.sds)
        self.log_likelihood = special.logsumexp(logs, axis=1).sum()
        self.weights = special.softmax(logs, axis=1)
        factor = prior.sds**2 / (prior.sds**2 + sigma[:, None] ** 2)
        self.means = prior.means + factor * (z[:, None] - prior.means)
        self.sds = np.sqrt(factor) * sigma[:, None]

    def mean(self):
        return (self.weights * self.means).sum(axis=1)

    def std(self):
        return np.sqrt((self.weights * (self.sds**2 + (self.means - self.mean()[:, None]) ** 2)).sum(axis=1))

    def tail(self, x, side=1):
        """P(mu <= x), or P(mu >= x) for side -1."""
        past = side * (np.reshape(x, (-1, 1)) - self.means)
        each = np.where(self.sds > 0, special.ndtr(past / np.where(self.sds > 0, self.sds, 1)), past >= 0)
        return (self.weights * each).sum(axis=1)

    def lfsr(self):
        return np.minimum(self.tail(0.0), self.tail(0.0, -1))

    def ppf(self, q):
        low = (self.means - 40 * self.sds).min(axis=1) - 1
        high = (self.means + 40 * self.sds).max(axis=1)
        for _ in range(80):
            middle = (low + high) / 2
            reached = self.tail(middle) >= q
            low = np.where(reached, low, middle)
            high = np.where(reached, middle, high)
        return high


def optimality_gap(z, sigma, prior, means, sds):
    """A bound on the log-likelihood that any mixture of these components gains over the prior (Lindsay's)."""
    marginal = special.logsumexp(log_densities(z, sigma, prior.means, prior.sds), b=prior.weights, axis=1)
    return np.exp(log_densities(z, sigma, means, sds) - marginal[:, None]).sum(axis=0).max() - len(z)


def unbinned_prior(z, sigma, family="auto"):
    """The library's fit, given the elements themselves in place of the summary. It shows what binning costs."""
    points = np.column_stack(np.broadcast_arrays(z, sigma, 1.0, 0.0, 0.0, 0.0))
    return nm.Prior(*fit_points(points, family).mixture.T)
