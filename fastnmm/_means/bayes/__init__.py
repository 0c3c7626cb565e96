"""Empirical Bayes: fit a prior to the data, and give each mean's posterior under it.

One pass reduces each vector to cells (`summary`). Weighted points stand in for them (`points`) while a prior is fitted
(`families`, `averaging`, `weights`). A second pass maps each element to a statistic (`statistics`, `tables`).
"""

from fastnmm._means.bayes.fitting import empirical_bayes, posterior_mean
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior

__all__ = ["Posterior", "Prior", "empirical_bayes", "posterior_mean"]
