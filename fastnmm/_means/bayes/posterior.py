"""What `empirical_bayes` returns."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks, foreign
from fastnmm._inputs.foreign import Origin
from fastnmm._inputs.labels import Labels, elementwise
from fastnmm._kernels.formulas.bayes import CDF, CENTRE, FIRST, LFSR, LOWER, MEAN, QUANTILE, SCEPTIC, SF, STD, UPPER
from fastnmm._means.bayes.model import FittedModel
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.trend import Trend
from fastnmm._types import Array, Estimate, PerVector

if TYPE_CHECKING:
    import pandas


def _probabilities(value: Any, name: str) -> Array:
    values = checks.values(value, name).astype(float)
    if values.size and values.max() > 1:
        raise ValueError(f"{name} is a probability, so it must be at most 1, not {values.max()}")
    return values


class Posterior:
    """The posterior distribution of each mean, as `empirical_bayes` returns it.

    It works like a frozen SciPy distribution with the shape of the data. Each statistic is computed when it is asked
    for, has the data's labels, and is lazy for chunked data.

    Parameters
    ----------
    model : object
        The data and the fit. Only `empirical_bayes` makes one.

    Examples
    --------
    >>> from fastnmm import Prior, empirical_bayes
    >>> posterior = empirical_bayes([1.0, 3.0, 5.0], 1, prior=Prior([0.9, 0.1], 0, [0, 3]))
    >>> posterior.mean().round(2), posterior.ppf(0.5).round(2)
    (array([0.05, 1.8 , 4.5 ]), array([0.  , 2.07, 4.5 ]))
    >>> posterior.interval()[0].round(1), posterior.sf(2).round(2)
    (array([0. , 0. , 2.6]), array([0.01, 0.51, 1.  ]))
    >>> posterior.lfsr().round(3), posterior.svalue().round(3)
    (array([0.957, 0.333, 0.   ]), array([0.43 , 0.167, 0.   ]))
    """

    _labels: Labels | None = None
    _origin: Origin | None = None

    def __init__(self, model: FittedModel) -> None:
        self._model = model
        self._z = model.observed.z

    def __repr__(self) -> str:
        z = self._z
        return f"<Posterior of shape {z.array.shape}{'' if z.axis is None else f', along axis {z.axis}'}>"

    def _labelled(self, values: Any, name: str | None = None) -> Estimate:
        """Return values with the data's labels if they have its shape. A `name` says that they are not in its units."""
        if self._origin is not None:
            values = self._origin.wrap(values)
        elif self._labels is not None and values.ndim == self._labels.ndim:
            values = (self._labels if name is None else self._labels.renamed(name)).wrap(values)
        return values  # type: ignore[no-any-return]

    def _at(self, statistic: int, x: Array, name: str) -> Any:
        """Return a statistic at values that broadcast against the data, and may have more axes in front."""
        z = self._z.array
        if x.ndim > z.ndim:
            return np.stack([self._at(statistic, part, name) for part in x])
        return self._model.statistic(statistic, checks.unchecked_parameter(np.array(x, ndmin=z.ndim), name, z))

    def _tail(self, statistic: int, x: ArrayLike, name: str) -> Estimate:
        values = checks.in_memory(elementwise(x, "x", self._labels), "x").astype(float)
        if np.isnan(values).any():
            raise ValueError("x must not be NaN")
        return self._labelled(self._at(statistic, values, "x"), name)

    @functools.cached_property
    def prior(self) -> Prior | list[Prior]:
        """The fitted prior of a typical element. With `axis`, a list with one for each vector, in C order."""
        asked_for = self._model.prior
        if isinstance(asked_for, Prior):
            return asked_for if self._z.axis is None else [asked_for] * self._z.count
        priors = []
        for figures in self._model.request.vectors:
            weights, means, sds, _ = self._model.components[int(figures[FIRST]) : int(figures[SCEPTIC])].T.copy()
            means[1:] += figures[CENTRE]
            is_kept = (weights > 0) | (asked_for == "point_normal")  # whose first weight is always the share of zeros
            priors.append(Prior(weights[is_kept], means[is_kept], sds[is_kept]))
        return priors[0] if self._z.axis is None else priors

    @functools.cached_property
    def trend(self) -> Trend | list[Trend]:
        """How the prior's centre and spread follow the covariates. With `axis`, a list.

        Its dicts `centre`, `log_spread` and `typical` hold the slopes by name, and the values at which the prior is
        `prior`. It is false if the prior follows nothing.
        """
        trends = [each.trend.description if each.trend else Trend() for each in self._model.fits]
        trends = trends if any(trends) else [Trend() for _ in range(self._z.count)]  # vectors share a given prior
        return trends[0] if self._z.axis is None else trends

    @functools.cached_property
    def log_likelihood(self) -> PerVector:
        """The log marginal likelihood of the elements that enter the fit; with `axis`, one for each vector."""
        totals = self._model.log_likelihood()
        if self._labels is not None:
            totals = self._labels.renamed("log_likelihood").wrap_reduced(totals, self._z.axis)
        return totals  # type: ignore[no-any-return]

    def mean(self) -> Estimate:
        """Compute the posterior means: the estimates with the least expected squared error.

        Returns
        -------
        ndarray
            E[μᵢ | zᵢ].
        """
        return self._labelled(self._model.statistic(MEAN))

    def std(self) -> Estimate:
        """Compute the posterior standard deviations.

        Returns
        -------
        ndarray
            √Var[μᵢ | zᵢ].
        """
        return self._labelled(self._model.statistic(STD))

    def cdf(self, x: ArrayLike) -> Estimate:
        """Compute the chance that each mean is at most `x`.

        Parameters
        ----------
        x : float or array_like
            A threshold, or an array of them, which broadcasts as in `ppf`.

        Returns
        -------
        ndarray
            P(μᵢ ≤ x | zᵢ).
        """
        return self._tail(CDF, x, "cdf")

    def sf(self, x: ArrayLike) -> Estimate:
        """Compute the chance that each mean is above `x`. Unlike 1 − `cdf`, it keeps the digits of a small chance.

        Parameters
        ----------
        x : float or array_like
            A threshold, or an array of them, which broadcasts as in `ppf`.

        Returns
        -------
        ndarray
            P(μᵢ > x | zᵢ).
        """
        return self._tail(SF, x, "sf")

    def ppf(self, q: ArrayLike) -> Estimate:
        """Compute posterior quantiles.

        Parameters
        ----------
        q : float or array_like
            A probability, or an array of them that broadcasts against the data. Extra leading axes give several
            quantiles of each element, without labels.

        Returns
        -------
        ndarray
            The least x with P(μᵢ ≤ x | zᵢ) ≥ q. One that falls on an atom of the prior is exactly that atom.
        """
        return self._labelled(self._at(QUANTILE, _probabilities(elementwise(q, "q", self._labels), "q"), "q"))

    def rvs(self, size: int | tuple[int, ...] | None = None, rng: Any = None) -> Estimate:
        """Draw the means from their posteriors, independently of each other.

        Parameters
        ----------
        size : int or tuple of int, optional
            How many draws to make of every mean, along new axes in front, without labels. A tuple that ends in the
            data's shape is the whole shape, as in SciPy. By default there is one draw, with the data's labels.
        rng : int or numpy.random.Generator, optional
            Anything that `numpy.random.default_rng` takes.

        Returns
        -------
        ndarray
            The draws.

        Examples
        --------
        The chance that each mean is the greatest:

        >>> import numpy as np
        >>> from fastnmm import Prior, empirical_bayes
        >>> draws = empirical_bayes([0.0, 4.0, 5.0], 1, prior=Prior(1, 0, 4)).rvs(10_000, rng=0)
        >>> (np.bincount(draws.argmax(axis=1)) / 10_000).round(1)
        array([0. , 0.2, 0.8])
        """
        z = self._z.array
        shape = checks.shape(size)
        if not (np.iterable(size) and shape[max(len(shape) - z.ndim, 0) :] == z.shape):
            shape += z.shape
        model = self._model.rearranged(lambda values: np.broadcast_to(values, shape))
        generator = checks.generator(rng)
        if checks.is_chunked(spread := model.observed.z.array):
            from dask.array.random import default_rng

            uniforms = default_rng(generator.integers(2**63)).random(shape, chunks=spread.chunks)
            return self._labelled(model.statistic(QUANTILE, uniforms))
        uniforms = self._z.beside(np.asarray(generator.random(shape)))
        return self._labelled(model.statistic(QUANTILE, uniforms, out=uniforms if z.dtype == float else None))

    def interval(self, confidence: float = 0.95) -> tuple[Estimate, Estimate]:
        """Compute credible intervals with equal tails.

        Parameters
        ----------
        confidence : float, optional
            The least posterior probability that each interval holds its mean, with both ends included.

        Returns
        -------
        lower, upper : ndarray
            The fitted posterior's quantiles at (1 − confidence)/2 and (1 + confidence)/2. With the default prior, an
            interval is stretched to reach 0 wherever `lfsr` is at least (1 − confidence)/2.
        """
        level = float(_probabilities(checks.number(confidence, "confidence"), "confidence"))
        lower, upper = self._model.statistic(LOWER, (1 - level) / 2), self._model.statistic(UPPER, (1 + level) / 2)
        return self._labelled(lower), self._labelled(upper)

    def lfsr(self) -> Estimate:
        """Compute the local false sign rates of Stephens (2017): the chance that each mean is 0, or has the other sign.

        Returns
        -------
        ndarray
            min(P(μᵢ ≤ 0 | zᵢ), P(μᵢ ≥ 0 | zᵢ)). Its average over a list is the share of false signs to expect there.
        """
        return self._labelled(self._model.statistic(LFSR), "lfsr")

    def svalue(self) -> Estimate:
        """Compute the s-values of Stephens (2017), which judge a whole list as a false discovery rate does.

        Returns
        -------
        ndarray
            The mean `lfsr` of all the elements of the same vector that are at least as sure. So ``svalue() < 0.05`` is
            the longest list in which 5% of the signs are expected to be false. The data must not be chunked.
        """
        if checks.is_chunked(self._z.array):
            raise ValueError("svalue needs all of z, which is chunked; use lfsr, or load z if it fits")
        rates = self._model.statistic(LFSR)
        vectors = rates[None] if self._z.axis is None else np.moveaxis(rates, self._z.axis, -1)[None]
        for index in np.ndindex(vectors.shape[: 1 if self._z.axis is None else -1]):
            own = vectors[(*index, ...)]
            ordered = np.sort(own, axis=None)  # NaN comes last, and so stays NaN
            counts = np.searchsorted(ordered, own, side="right")
            own[...] = np.cumsum(ordered, dtype=float)[counts - 1] / counts
        return self._labelled(rates, "svalue")

    def to_frame(self, confidence: float = 0.95) -> pandas.DataFrame:
        """Make a table with a row for each element, in C order. It needs pandas, and is held in memory.

        Parameters
        ----------
        confidence : float, optional
            That of the interval from `lower` to `upper`.

        Returns
        -------
        pandas.DataFrame
            The columns `z`, `sigma`, `posterior_mean`, `posterior_sd`, `lower`, `upper` and `lfsr`, indexed by the
            data's labels or else by position.
        """
        import pandas

        z = self._z.array
        lower, upper = self.interval(confidence)
        columns = {
            "z": z,
            "sigma": np.broadcast_to(self._model.observed.sigma, z.shape),
            "posterior_mean": self.mean(),
            "posterior_sd": self.std(),
            "lower": lower,
            "upper": upper,
            "lfsr": self.lfsr(),
        }
        index = None
        if self._labels is not None:
            index = self._labels.flat_index()
        elif z.ndim > 1:
            index = pandas.MultiIndex.from_product(map(range, z.shape))
        return pandas.DataFrame(
            {name: foreign.as_numpy(values, name).ravel() for name, values in columns.items()}, index
        )
