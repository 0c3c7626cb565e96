"""The public calls: check the arguments, and fit a prior to each vector in one pass."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.vectors import Block, Vectors, vectors_of
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Parameter
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.cpu.bayes.points import Points
from fastnmm._kernels.cpu.bayes.posterior import MEAN
from fastnmm._means.bayes import averaging, families, summary, tables
from fastnmm._means.bayes.families import Mixture
from fastnmm._means.bayes.points import points_of
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.statistics import Model, packed
from fastnmm._means.bayes.summary import Summary
from fastnmm._means.bayes.tables import BusyCells
from fastnmm._types import Axis, Estimate

FAMILIES: dict[str, Callable[[Points], Mixture]] = {
    "auto": averaging.average_prior,
    "normal": lambda points: families.fit_normal(points).prior,
    "point_normal": lambda points: families.fit_point_normal(points).prior,
    "scale_mixture": lambda points: families.fit_scale_mixture(points).prior,
    "npmle": lambda points: families.fit_npmle(points).prior,
}


def prior_of(mixture: Mixture, unit: float) -> Prior:
    """A fitted mixture, in the units of the data."""
    with np.errstate(over="ignore"):  # a component reaches beyond the data, which may be near the greatest float
        means, sds = np.clip([mixture.means * unit, mixture.sds * unit], -sys.float_info.max, sys.float_info.max)
    return Prior(mixture.weights, means, sds)


class _Fitted(NamedTuple):
    prior: Prior
    busy_cells: BusyCells
    valid: bool


@dataclass(frozen=True)
class _FitPrior:
    """The reduction of a vector to its prior."""

    prior: str | Prior
    sigma_varies: bool
    vectors: int

    def summarise(self, blocks: Iterable[Block]) -> Summary:
        return summary.summarised(blocks, self.sigma_varies)

    def merge(self, first: Summary, second: Summary) -> Summary:
        return summary.merged(first, second)

    def finish(self, whole: Summary) -> _Fitted:
        if isinstance(self.prior, Prior):
            prior = self.prior
        elif len(whole.cells):
            points, unit = points_of(whole, self.sigma_varies)
            prior = prior_of(FAMILIES[self.prior](points), unit)
        else:
            prior = Prior(1.0, 0.0, 0.0)
        return _Fitted(prior, tables.busy_cells(whole.cells, self.sigma_varies, self.vectors), whole.valid)


def _refuse(z: Vectors, sigma: Parameter) -> None:
    """Say where the pass met what it cannot use. This costs more passes, and the array operations suit any back end."""
    faults = {
        "sigma must be at least 0, but is negative": np.less(sigma, 0),
        "z has an infinity": np.isinf(z.array) & np.less(sigma, np.inf),
    }
    for message, is_faulty in faults.items():
        if is_faulty.any():
            index = tuple(map(int, np.unravel_index(int(is_faulty.argmax()), is_faulty.shape)))
            raise ValueError(f"{message} at index {index[0] if len(index) == 1 else index}" if index else message)


def _checked(z: Any, sigma: Any, prior: Any, axis: Any, workers: Any) -> tuple[Vectors, Parameter]:
    if not isinstance(prior, Prior) and not (isinstance(prior, str) and prior in FAMILIES):
        raise ValueError(f"prior must be one of {', '.join(map(repr, FAMILIES))}, or a Prior, not {prior!r}")
    vectors = checks.vectors(checks.masked_as_nan(z, "z"), axis, workers)
    if isinstance(prior, str):
        vectors.require_values()
    return vectors, checks.unchecked_parameter(checks.masked_as_nan(sigma, "sigma"), "sigma", vectors.array)


def _fit(z: Vectors, sigma: Parameter, prior: str | Prior) -> tuple[Model, list[Prior]]:
    """The model, and the prior of each vector."""
    # A given prior is the same for every vector, so they can share one summary and one table.
    groups = vectors_of(z.array, None, z.workers) if isinstance(prior, Prior) else z
    sigma_varies = checks.varies_along(sigma, groups.axis)
    reduction = _FitPrior(prior, sigma_varies, groups.count)
    fitted: list[_Fitted] = groups.reduce(reduction, sigma, finish=reduction.finish)
    if not all(each.valid for each in fitted):
        _refuse(z, sigma)

    priors = [each.prior for each in fitted]
    busy_cells = tables.of_all_vectors([each.busy_cells for each in fitted])
    model = Model(z, sigma, groups.numbers(), packed(priors), busy_cells, sigma_varies)
    return model, [prior] * z.count if isinstance(prior, Prior) else priors


@labelled("fitted")
def empirical_bayes(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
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
        It refers to `z` and `sigma` and holds no copy, so leave them unchanged while it is in use.

    See Also
    --------
    posterior_mean : The estimates alone.

    Notes
    -----
    The model is zᵢ ~ N(μᵢ, σᵢ²) with μᵢ ~ g, so the means must not depend on their standard errors. The prior g is a
    mixture of normals, fitted to the marginal likelihood in one pass over the data. With nothing to fit, it is an atom
    at 0.

    "auto" averages a normal, a point-normal, a scale mixture and three free-form fits of different smoothness, with
    Akaike weights. It then mixes in a broad normal with weight 4/(n + 4), and last an atom at 0 with weight
    3/(n + 3). So 0 should mean "no effect": subtract any other baseline from `z`.

    References
    ----------
    .. [1] J. Kiefer and J. Wolfowitz, "Consistency of the maximum likelihood estimator in the presence of infinitely
       many incidental parameters", Annals of Mathematical Statistics 27, 1956.
    .. [2] M. Stephens, "False discovery rates: a new deal", Biostatistics 18, 2017.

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
    model, priors = _fit(*_checked(z, sigma, prior, axis, workers), prior)
    return Posterior(model, priors)


@labelled("estimate")
def posterior_mean(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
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
    vectors, noise = _checked(z, sigma, prior, axis, workers)
    vectors.check_out(out)
    model, _ = _fit(vectors, noise, prior)
    estimate: Estimate = model.statistic(MEAN, out=out)
    return estimate
