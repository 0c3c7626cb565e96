"""Empirical Bayes in plain NumPy, from the formulas: every element is its own point, and nothing is tabulated."""

import numpy as np
from scipy import optimize, special, stats

import fastnmm as nm
from fastnmm._means.bayes.fitting import fit_points


def log_densities(z, sigma, means, sds):
    """By element and component."""
    z, sigma = np.broadcast_arrays(z, sigma)
    return stats.norm.logpdf(z[:, None], means, np.hypot(sigma[:, None], sds))


def moderated(sigma, df):
    """Smyth's moderated sigmas and their degrees of freedom, with a weighted regression on log(1 + df)."""
    logs = np.log(sigma**2) - special.digamma(df / 2) + np.log(df / 2)
    noise, sizes = np.broadcast_arrays(special.polygamma(1, df / 2), np.log1p(df), sigma)[:2]
    design = np.c_[np.ones(len(sigma)), sizes]
    excess = logs.var()
    for _ in range(100):
        weights = 1 / (noise + excess)
        line = design @ np.linalg.solve(design.T * weights @ design + np.diag([0, 1]), design.T @ (weights * logs))
        excess = np.average((logs - line) ** 2 * len(logs) / (len(logs) - 1) - noise, weights=weights**2)
    prior_df = 2 * optimize.brentq(lambda shape: special.polygamma(1, shape) - excess, 1e-3, 1e6)
    prior_variance = np.exp(line + special.digamma(prior_df / 2) - np.log(prior_df / 2))
    return np.sqrt((prior_df * prior_variance + df * sigma**2) / (prior_df + df)), prior_df + df


def resolved(prior, n, sigma=1.0):
    """The prior, with each component but the atom as wide as half the rms distance of those within a sigma of it,
    and with (1.7σ)²/√m added to its variance, for the m elements there."""
    law = stats.norm(prior.means, np.maximum(prior.sds, 1e-300))
    near = n * (law.cdf(prior.means[:, None] + sigma) - law.cdf(prior.means[:, None] - sigma)) * prior.weights
    m = np.maximum(near.sum(axis=1), 1)
    squares = np.minimum((prior.means[:, None] - prior.means) ** 2, sigma**2) * (prior.sds > 0)
    sds = np.hypot(np.maximum(prior.sds, np.sqrt((near * squares).sum(axis=1) / m) / 2), 1.7 * sigma / m**0.25)
    return nm.Prior(prior.weights, prior.means, np.where(prior.sds > 0, sds, 0))


def sceptic(z, sigma, sds, means=0.0):
    """The likeliest mixture of these components if nine more zeros had been seen, by EM. The atom is first."""
    densities = special.softmax(log_densities(z, sigma, means, sds), axis=1)
    weights = np.full(len(sds), 1 / len(sds))
    for _ in range(20_000):
        weights = weights * (densities.T @ (1 / (densities @ weights))) + 9 * (np.arange(len(sds)) == 0)
        weights /= weights.sum()
    return nm.Prior(weights, means, sds)


class WithTNoise:
    """The posterior of each element by quadrature, under a prior of an atom at 0 and normals."""

    def __init__(self, z, sigma, df, prior):
        self.x = np.linspace(-40, 40, 16_001)
        is_atom = prior.sds == 0
        masses = stats.norm.pdf(self.x[:, None], prior.means[~is_atom], prior.sds[~is_atom]) @ prior.weights[~is_atom]
        masses *= self.x[1] - self.x[0]
        masses[self.x.size // 2] += prior.weights[is_atom].sum()
        joint = masses * stats.t.pdf(z[:, None], np.reshape(df, (-1, 1)), self.x, sigma[:, None])
        self.log_likelihood = np.log(joint.sum(axis=1)).sum()
        self.masses = joint / joint.sum(axis=1, keepdims=True)

    def mean(self):
        return self.masses @ self.x

    def std(self):
        return np.sqrt(self.masses @ self.x**2 - self.mean() ** 2)

    def cdf(self, x):
        return self.masses[:, self.x <= x].sum(axis=1)


class Posterior:
    """The prior's means and sds may have a row for each element."""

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


def unbinned_prior(z, sigma, family="auto", df=np.inf):
    """The library's fit, given the elements themselves in place of the summary. It shows what binning costs."""
    points = np.column_stack(np.broadcast_arrays(0.0, 1 / df, z, sigma, 1.0, 0.0))
    return nm.Prior(*fit_points(points, family)[0].components[:, :3].T)
