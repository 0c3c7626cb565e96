"""The public calls, and the checks of their arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks, foreign
from fastnmm._inputs.labels import Labels, elementwise, labelled, labels_of
from fastnmm._kernels.formulas.bayes import MEAN
from fastnmm._means.bayes.fitting import FAMILIES, fit
from fastnmm._means.bayes.model import Observations
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior
from fastnmm._types import Axis, Estimate


def _by_name(covariates: Any, name: str, labels: Labels | None) -> Any:
    """Return labelled covariates by name, in the data's order. Several lie along an axis that the data lacks."""
    if foreign.is_labelled(covariates):
        own = labels_of(covariates)
        if own.goes_by_name and labels is not None and labels.goes_by_name:
            extra = [dimension for dimension in own.names if dimension not in labels.names]
        else:
            extra = [own.names[-1]] if own.ndim == 1 + (1 if labels is None else labels.ndim) else []

        if len(extra) != 1:
            title = covariates.name if own.ndim == 1 or own.goes_by_name else None
            covariates = {"covariate" if title is None else title: covariates}
        elif own.goes_by_name:
            parts = (covariates.isel({extra[0]: at}, drop=True) for at in range(covariates.sizes[extra[0]]))
            covariates = _named(covariates[extra[0]].values.tolist(), parts)
        else:
            covariates = _named(covariates.columns, (column for _, column in covariates.items()))

    if isinstance(covariates, Mapping):
        return {title: elementwise(values, name, labels) for title, values in covariates.items()}
    return elementwise(covariates, name, labels)


def _named(titles: Any, columns: Any) -> dict[Any, Any]:
    if len(set(titles)) < len(titles):
        raise ValueError(f"covariates has a name more than once, among {list(titles)}")
    return dict(zip(titles, columns, strict=True))


def _checked_covariates(covariates: Any, z: checks.Data) -> dict[str, checks.Parameter]:
    if covariates is None:
        return {}
    if not isinstance(covariates, Mapping):
        array = checks.masked_as_nan(covariates, "covariates")
        if array.ndim == z.ndim:
            covariates = {"covariate": array}
        elif array.ndim == z.ndim + 1:
            covariates = {f"covariate {at}": array[..., at] for at in range(array.shape[-1])}
        else:
            raise ValueError(
                f"covariates has shape {array.shape} and the data {z.shape}: it must have a value, or a row of values, "
                "for each element"
            )

    checked = {}
    for title, given in covariates.items():
        values = checks.masked_as_nan(given, "covariates")
        if values.ndim != z.ndim or any(
            own not in (1, length) for own, length in zip(values.shape, z.shape, strict=True)
        ):
            raise ValueError(
                f"covariates must have a value for each element, but {title!r} has shape {values.shape} "
                f"and the data {z.shape}"
            )
        checked[str(title)] = checks.unchecked_parameter(values, "covariates", z)
    return checked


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
    return Observations(vectors, sigma, df, _checked_covariates(covariates, vectors.array))


@labelled("fitted", covariates=_by_name)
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
        A value, or a row of values, for each element; or a dict of named arrays. The prior's centre and spread follow
        them where that fits better. `Posterior.trend` says what was found.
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

    "auto" averages fits from a single normal to a free-form mixture, with Akaike weights, and lets the centre and the
    spread follow log sigma where the data clearly shows that they do. Data cannot tell an atom at 0 from mass just
    beside it, so sign rates and intervals must also hold under a second, sceptical prior that peaks at 0. So 0 should
    mean "no effect": subtract any other baseline from `z`.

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


@labelled("estimate", covariates=_by_name)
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
