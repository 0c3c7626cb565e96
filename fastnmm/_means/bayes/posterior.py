"""What `empirical_bayes` returns."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._inputs.labels import Labels, elementwise
from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes.posterior import LOG_LFSR, MEAN, QUANTILE, STD
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.statistics import Model
from fastnmm._types import Estimate, PerVector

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
    priors : list of Prior
        The prior of each vector.

    Attributes
    ----------
    prior : Prior or list of Prior
        The fitted prior. With `axis`, a list with one for each vector, in C order.

    Examples
    --------
    >>> from fastnmm import Prior, empirical_bayes
    >>> posterior = empirical_bayes([0.0, 4.0], 1, prior=Prior(1, 0, 1))
    >>> posterior.mean()
    array([0., 2.])
    """

    _labels: Labels | None = None

    def __init__(self, model: Model, priors: list[Prior]) -> None:
        self._model = model
        self._priors = priors
        self.prior: Prior | list[Prior] = priors[0] if model.z.axis is None else priors

    def __repr__(self) -> str:
        z = self._model.z
        return f"<Posterior of shape {z.array.shape}{'' if z.axis is None else f', along axis {z.axis}'}>"

    def _labelled(self, values: Any) -> Estimate:
        result: Estimate = values if self._labels is None else self._labels.wrap(values)
        return result

    @functools.cached_property
    def log_likelihood(self) -> PerVector:
        """The log marginal likelihood of the elements that enter the fit; with `axis`, one for each vector."""
        totals = self._model.log_likelihood()
        if self._labels is not None:
            totals = self._labels.renamed("log_likelihood").wrap_reduced(totals, self._model.z.axis)
        return totals  # type: ignore[no-any-return]

    def mean(self) -> Estimate:
        """Compute the posterior means: the estimates with the least expected squared error.

        Returns
        -------
        ndarray
            E[μᵢ | zᵢ].

        Examples
        --------
        >>> from fastnmm import Prior, empirical_bayes
        >>> empirical_bayes([5.0, 5.0], [1, 2], prior=Prior(1, 0, 1)).mean()
        array([2.5, 1. ])
        """
        return self._labelled(self._model.statistic(MEAN))

    def std(self) -> Estimate:
        """Compute the posterior standard deviations.

        Returns
        -------
        ndarray
            √Var[μᵢ | zᵢ].

        Examples
        --------
        >>> from fastnmm import Prior, empirical_bayes
        >>> empirical_bayes([5.0], 3, prior=Prior(1, 0, 4)).std()
        array([2.4])
        """
        return self._labelled(self._model.statistic(STD))

    def _quantiles(self, q: Array) -> Any:
        z = self._model.z.array
        if q.ndim > z.ndim:
            return np.stack([self._quantiles(part) for part in q])
        operand = checks.parameter(np.array(q, ndmin=z.ndim), "q", z)
        return self._model.statistic(QUANTILE, operand)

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

        Examples
        --------
        >>> from fastnmm import Prior, empirical_bayes
        >>> empirical_bayes([1.0, 5.0], 1, prior=Prior([0.9, 0.1], 0, [0, 3])).ppf(0.5).round(2)
        array([0. , 4.5])
        """
        probabilities = _probabilities(elementwise(q, "q", self._labels), "q")
        quantiles: Estimate = self._quantiles(probabilities)
        return quantiles if probabilities.ndim > self._model.z.array.ndim else self._labelled(quantiles)

    def interval(self, confidence: float = 0.95) -> tuple[Estimate, Estimate]:
        """Compute credible intervals with equal tails.

        Parameters
        ----------
        confidence : float, optional
            The least posterior probability that each interval holds its mean, with both ends included.

        Returns
        -------
        lower, upper : ndarray
            The quantiles at (1 − confidence)/2 and (1 + confidence)/2.

        Examples
        --------
        >>> from fastnmm import Prior, empirical_bayes
        >>> lower, upper = empirical_bayes([1.0, 5.0], 1, prior=Prior([0.9, 0.1], 0, [0, 3])).interval()
        >>> lower.round(1), upper.round(1)
        (array([0. , 2.6]), array([1. , 6.4]))
        """
        level = float(_probabilities(checks.number(confidence, "confidence"), "confidence"))
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def lfsr(self) -> Estimate:
        """Compute the local false sign rates: the chance that each mean is 0, or has the less likely sign.

        Returns
        -------
        ndarray
            min(P(μᵢ ≤ 0 | zᵢ), P(μᵢ ≥ 0 | zᵢ)). Its average over a list is the share of false signs to expect there.

        References
        ----------
        .. [1] M. Stephens, "False discovery rates: a new deal", Biostatistics 18, 2017.

        Examples
        --------
        >>> from fastnmm import Prior, empirical_bayes
        >>> empirical_bayes([1.0, 3.0, 5.0], 1, prior=Prior([0.9, 0.1], 0, [0, 3])).lfsr().round(3)
        array([0.957, 0.333, 0.   ])
        """
        rates: Estimate = self._model.statistic(LOG_LFSR)
        return rates if self._labels is None else self._labels.renamed("lfsr").wrap(rates)

    def to_frame(self, confidence: float = 0.95) -> "pandas.DataFrame":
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

        Examples
        --------
        >>> from fastnmm import Prior, empirical_bayes
        >>> empirical_bayes([0.0, 5.0], 3, prior=Prior(1, 0, 4)).to_frame().round(2)
             z  sigma  posterior_mean  posterior_sd  lower  upper  lfsr
        0  0.0    3.0             0.0           2.4   -4.7    4.7  0.50
        1  5.0    3.0             3.2           2.4   -1.5    7.9  0.09
        """
        import pandas

        z = self._model.z.array
        lower, upper = self.interval(confidence)
        columns = {
            "z": z,
            "sigma": np.broadcast_to(self._model.sigma, z.shape),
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
        return pandas.DataFrame({name: np.asarray(values).ravel() for name, values in columns.items()}, index)
