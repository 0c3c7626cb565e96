"""The public calls, and the checks of their arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._inputs.public import public
from fastnmm._kernels.formulas.bayes import MEAN
from fastnmm._means.bayes.covariates import by_name, checked_covariates
from fastnmm._means.bayes.fitting import FAMILIES, fit
from fastnmm._means.bayes.model import Observations
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior
from fastnmm._types import Axis, Estimate


def _checked(z: Any, sigma: Any, df: Any, covariates: Any, prior: Any, axis: Any, workers: Any) -> Observations:
    if not isinstance(prior, Prior) and not (isinstance(prior, str) and prior in FAMILIES):
        raise ValueError(f"prior must be one of {', '.join(map(repr, FAMILIES))}, or a Prior, not {prior!r}")
    if isinstance(prior, Prior) and covariates is not None:
        raise ValueError("a Prior is used as it is, so it cannot follow covariates; leave out one or the other")

    vectors = checks.vectors(checks.masked_as_nan(z, "z"), axis, workers)
    if isinstance(prior, str):
        vectors.require_values()
    sigma = checks.unchecked_parameter(checks.masked_as_nan(sigma, "sigma"), "sigma", vectors.array)
    df = math.inf if df is None else checks.unchecked_parameter(checks.masked_as_nan(df, "df"), "df", vectors.array)
    if np.ndim(df) == 0 and not df > 0:
        raise ValueError(f"df must be above 0, not {df}")
    return Observations(vectors, sigma, df, *checked_covariates(covariates, vectors.array))


@public("fitted", covariates=by_name)
def empirical_bayes(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    df: ArrayLike | None = None,
    covariates: ArrayLike | Mapping[str, ArrayLike] | None = None,
    prior: str | Prior = "auto",
    axis: Axis = None,
    workers: int | None = None,
) -> Posterior:
    """Learn the distribution of the true means from all the estimates, and give each mean's posterior.

    Parameters
    ----------
    z : array_like
        The estimates. One that is NaN or masked gets NaN.
    sigma : float or array_like
        Their standard errors: one number, one for each vector or one for each element. An element with 0 is known, one
        with infinity gets the prior, and one with NaN or a mask gets NaN. None of these enters the fit.
    df : float or array_like, optional
        Says that `sigma` was itself estimated, on so many degrees of freedom: one number, or one for each element. The
        sigmas are then shrunk toward each other, so that one of 0 is no longer certainty, and the noise has t tails.
    covariates : array_like or dict, optional
        A value, or a row of values, for each element; or a table, or a dict of named arrays. Text and categorical types
        are categories. There may be 1,000 numeric columns and levels in all. The prior's centre and spread follow them
        where that fits better, and `Posterior.trend` says what was found.
    prior : {"auto", "normal", "point_normal", "scale_mixture", "npmle"} or Prior, optional
        The default averages several fits, and is the one to use for intervals and false sign rates. The others are
        fitted by maximum likelihood: a normal with any mean (the random-effects model), an atom at 0 and a normal
        around it, any mixture of normals around 0, and any distribution at all. A `Prior` is used as it is.
    axis : int or str, optional
        Each slice along it gets a prior of its own. By default the whole array has one.
    workers : int, optional
        The most threads to use. The result does not depend on it.

    Returns
    -------
    Posterior
        It refers to its arguments and holds no copy, so leave them unchanged while it is in use.

    See Also
    --------
    posterior_mean : The estimates alone.

    Notes
    -----
    The model is zᵢ ~ N(μᵢ, σᵢ²) with μᵢ ~ g. The prior g is a mixture of normals, fitted to the marginal likelihood.
    With nothing to fit, it is an atom at 0.

    "auto" averages fits from a single normal to a free-form mixture, with Akaike weights. Data cannot tell an atom at 0
    from mass just beside it, so sign rates and intervals must also hold under a second, sceptical prior that peaks at
    0. So 0 should mean "no effect": subtract any other baseline from `z`.

    The prior follows nothing but `covariates`. If precise elements differ from noisy ones, pass the log of the sample
    size. Pass log sigma only if sigma was not computed from the estimate, as that of a rate or a count is.

    References
    ----------
    .. [1] J. Kiefer and J. Wolfowitz, "Consistency of the maximum likelihood estimator in the presence of infinitely
       many incidental parameters", Annals of Mathematical Statistics 27, 1956.
    .. [2] M. Stephens, "False discovery rates: a new deal", Biostatistics 18, 2017.
    .. [3] G. K. Smyth, "Linear models and empirical Bayes methods for assessing differential expression in microarray
       experiments", Statistical Applications in Genetics and Molecular Biology 3, 2004.

    Examples
    --------
    Of a thousand effects, the first fifty are real:

    >>> import numpy as np
    >>> from fastnmm import empirical_bayes, normal
    >>> z = np.where(np.arange(1000) < 50, 5, 0) + normal(1000, rng=0)
    >>> posterior = empirical_bayes(z, sigma=1)
    >>> found = posterior.lfsr() < 0.05
    >>> int(found[:50].sum()), int(found[50:].sum())
    (46, 0)
    """
    return Posterior(fit(_checked(z, sigma, df, covariates, prior, axis, workers), prior, for_signs=True))


@public("estimate", covariates=by_name)
def posterior_mean(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    df: ArrayLike | None = None,
    covariates: ArrayLike | Mapping[str, ArrayLike] | None = None,
    prior: str | Prior = "auto",
    axis: Axis = None,
    out: Estimate | None = None,
    workers: int | None = None,
) -> Estimate:
    """Estimate the means by empirical Bayes, which suits sparse and dense means and unequal standard errors alike.

    Parameters
    ----------
    z : array_like
        The estimates. One that is NaN or masked gets NaN.
    sigma : float or array_like
        Their standard errors: one number, one for each vector or one for each element. See `empirical_bayes` for 0,
        infinity and NaN.
    df : float or array_like, optional
        The degrees of freedom of `sigma`, if it was estimated, as in `empirical_bayes`.
    covariates : array_like or dict, optional
        Values that the prior's centre and spread may follow, as in `empirical_bayes`.
    prior : {"auto", "normal", "point_normal", "scale_mixture", "npmle"} or Prior, optional
        The family to fit, or the prior itself, as in `empirical_bayes`.
    axis : int or str, optional
        Each slice along it gets a prior of its own. By default the whole array has one.
    out : ndarray, optional
        Where to write the result. It may be `z` itself.
    workers : int, optional
        The most threads to use. The result does not depend on it.

    Returns
    -------
    ndarray
        E[μᵢ | zᵢ] under the fitted prior, with the shape and the labels of `z`. It is lazy for chunked data.

    See Also
    --------
    empirical_bayes : The whole posterior, with intervals and false sign rates.

    Examples
    --------
    >>> import numpy as np
    >>> from fastnmm import normal, posterior_mean, sure_shrink
    >>> mu = np.where(np.arange(1000) < 50, 5, 0)
    >>> z = mu + normal(1000, rng=0)
    >>> [round(np.sum((estimate - mu) ** 2)) for estimate in (z, sure_shrink(z, 1), posterior_mean(z, 1))]
    [988, 177, 69]
    """
    observed = _checked(z, sigma, df, covariates, prior, axis, workers)
    observed.z.check_out(out)
    estimate: Estimate = fit(observed, prior, for_signs=False).statistic(MEAN, out=out)
    return estimate
