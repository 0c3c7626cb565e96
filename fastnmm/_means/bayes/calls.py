"""The public calls, and the checks of their arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.operands import Operand
from fastnmm._inputs import checks, foreign
from fastnmm._inputs.docstrings import documented
from fastnmm._inputs.labels import Labels, elementwise, labels_of
from fastnmm._inputs.public import public
from fastnmm._kernels.formulas.bayes import MEAN
from fastnmm._means.bayes.fitting import FAMILIES, fit
from fastnmm._means.bayes.model import FittedModel, Observations
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.trend import MOST_COLUMNS
from fastnmm._types import Array, Axis, Estimate

_observations = documented(
    z="""z : array_like
        The estimates. One that is NaN or masked gets NaN.""",
    sigma="""sigma : float or array_like
        Their standard errors: one number, one for each vector or one for each element. An element with 0 is known, one
        with infinity gets the prior, and one with NaN or a mask gets NaN. None of these enters the fit.""",
    df="""df : float or array_like, optional
        Says that `sigma` was itself estimated, on so many degrees of freedom: one number, or one for each element. The
        sigmas are then shrunk toward each other, so that one of 0 is no longer certain, and the noise has t tails.""",
    covariates="""covariates : array_like or dict, optional
        A value, or a row of values, for each element; or a table, or a dict of named arrays. Text and categorical types
        are categories. There may be 1,000 numeric columns and levels in all. The prior's centre and spread follow them
        where that fits better, and `Posterior.trend` says what was found.""",
    prior="""prior : {"auto", "normal", "point_normal", "scale_mixture", "npmle"} or Prior, optional
        The default averages several fits, and is the one to use for intervals and false sign rates. The others are
        fitted by maximum likelihood: a normal with any mean (the random-effects model), an atom at 0 and a normal
        around it, any mixture of normals around 0, and any distribution at all. A `Prior` is used as it is.""",
    axis="""axis : int or str, optional
        Each slice along it gets a prior of its own. By default the whole array has one.""",
)


class _Category(np.ndarray[Any, Any]):
    """The values of a covariate that is a category even if they are numbers."""


def _by_name(covariates: Any, name: str, labels: Labels | None) -> Any:
    """Return labelled covariates by name, in the data's order. Several lie along an axis that the data lacks."""
    kind = foreign.kind_of(covariates)
    if kind == "polars.DataFrame":
        covariates = _named(covariates.columns, covariates.get_columns())
    elif kind in ("pyarrow.Table", "pyarrow.RecordBatch"):
        covariates = _named(covariates.column_names, covariates.columns)
    elif foreign.is_labelled(covariates):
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
        return {title: _in_order(values, name, labels) for title, values in covariates.items()}
    return _in_order(covariates, name, labels)


def _named(titles: Sequence[Any], columns: Iterable[Any]) -> dict[Any, Any]:
    if len(set(titles)) < len(titles):
        raise ValueError(f"covariates has a name more than once, among {list(titles)}")
    return dict(zip(titles, columns, strict=True))


def _in_order(given: Any, name: str, labels: Labels | None) -> Any:
    """Return plain values in the data's order. Those of pandas', Polars' or Arrow's categorical types are marked."""
    values = elementwise(given, name, labels)
    type_name = str(getattr(given, "dtype", getattr(given, "type", ""))).lower()
    return np.asarray(values).view(_Category) if type_name.startswith(("categor", "dictionary", "enum")) else values


def _level_name(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value
    if str(value) in ("None", "nan", "<NA>", "NaT"):
        return "(missing)"
    return str(value).removesuffix(".0")  # whole numbers become floats beside a null


def _coded(values: Array) -> tuple[Array, list[str]]:
    """Return the number of each element's level, and the levels' names in an order that is not the data's."""
    if values.dtype.kind in "biuf":
        distinct, codes = np.unique(values, return_inverse=True)
        return codes.reshape(values.shape), list(map(_level_name, distinct))
    seen: dict[object, int] = {}
    codes = np.fromiter((seen.setdefault(value, len(seen)) for value in values.flat), np.int32, values.size)
    names = list(map(_level_name, seen))
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names], np.int32)[codes].reshape(values.shape), list(numbers)


def _numbers_and_levels(given: Any) -> tuple[checks.Data, list[str]]:
    """Return a covariate's numbers, and the names of the levels that they stand for if it is a category."""
    if isinstance(given, _Category):
        return _coded(np.asarray(given))
    if isinstance(given, list | tuple | np.ndarray):
        given = foreign.as_numpy(given, "covariates")
        if given.dtype.kind in "USTO" and any(isinstance(value, str | bytes) for value in given.flat):
            text, mask = checks.split_mask(given, "covariates")
            return _coded(text if mask is None else np.where(mask, np.array(None), text))
    return checks.masked_as_nan(given, "covariates"), []


def _checked_covariates(covariates: Any, z: checks.Data) -> tuple[dict[str, Operand], dict[str, list[str]]]:
    """Return each covariate's numbers, and the names of its levels, of which a numeric one has none."""
    if covariates is None:
        return {}, {}
    covariates = _by_name(covariates, "covariates", None)  # `public` does not look into a dict
    if not isinstance(covariates, Mapping):
        array = np.asanyarray(covariates) if isinstance(covariates, list | tuple) else covariates
        if np.ndim(array) <= z.ndim:
            covariates = {"covariate": array}
        elif np.ndim(array) == z.ndim + 1:
            array = checks.data(array, "covariates") if checks.is_chunked(array) else array
            covariates = {f"covariate {at}": array[..., at] for at in range(array.shape[-1])}
        else:
            raise ValueError(
                f"covariates has shape {array.shape} and the data {z.shape}: it must have a value, or a row of values, "
                "for each element"
            )

    checked, levels = {}, {}
    columns = 0
    for title, given in covariates.items():
        values, names = _numbers_and_levels(given)
        if values.ndim != z.ndim or any(own not in (1, full) for own, full in zip(values.shape, z.shape, strict=True)):
            raise ValueError(
                f"covariates must have a value for each element, but {title!r} has shape {values.shape} "
                f"and the data {z.shape}"
            )
        columns += len(names) or 1
        if columns > MOST_COLUMNS:
            cause = f"{title!r} is a category with {len(names):,} levels" if names else f"{title!r} is one too many"
            raise ValueError(f"covariates may have {MOST_COLUMNS:,} numeric columns and levels in all, and {cause}")
        checked[str(title)] = checks.unchecked_parameter(values, "covariates", z)
        levels[str(title)] = names
    return checked, levels


def _fitted(
    z: Any, sigma: Any, df: Any, covariates: Any, prior: Any, axis: Any, workers: Any, out: Any, *, for_signs: bool
) -> FittedModel:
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
    covariates, levels = _checked_covariates(covariates, vectors.array)
    vectors.check_out(out)
    return fit(Observations(vectors, sigma, df, covariates), levels, prior, for_signs)


@public("fitted", covariates=_by_name)
@_observations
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
    {z, sigma, df, covariates, prior, axis, workers}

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
    Sign rates and intervals must also hold under a sceptical prior that peaks at 0, so 0 should mean "no effect":
    subtract any other baseline from `z`. Pass log sigma as a covariate only if it was not computed from the estimate.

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
    return Posterior(_fitted(z, sigma, df, covariates, prior, axis, workers, None, for_signs=True))


@public("estimate", covariates=_by_name)
@_observations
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
    {z, sigma, df, covariates, prior, axis, out, workers}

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
    model = _fitted(z, sigma, df, covariates, prior, axis, workers, out, for_signs=False)
    return model.statistic(MEAN, out=out)
