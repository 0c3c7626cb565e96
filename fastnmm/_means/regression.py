"""Nonparametric regression as a normal means problem: expand y in a basis, and shrink the coefficients."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks
from fastnmm._means.threshold import soft_threshold, sure_threshold

Basis = Callable[[int, Array], Any]


@dataclass(frozen=True, eq=False)
class RegressionFit:
    """What `basis_regression` returns. `sure` estimates the total squared error of the coefficients."""

    coefficients: Array = field(repr=False)
    raw_coefficients: Array = field(repr=False)
    sigma: np.float64
    sure: np.float64
    _curve: Callable[[Array], Any] = field(repr=False)

    def predict(self, x: ArrayLike) -> Any:
        """The fitted curve at `x`. Beyond the data it keeps the value at the nearest end."""
        return self._curve(checks.finite_floats(x, "x"))[()]


class _Means(NamedTuple):
    """Noisy coefficients, and what the rules need of their covariance Σ."""

    z: Array
    variances: Array
    largest: float  # eigenvalue of Σ, or a bound on it
    weighted: float  # zᵀΣz


def _by_factors(means: _Means, factors: Array) -> tuple[Array, float]:
    return factors * means.z, np.sum(((1 - factors) * means.z) ** 2 + (2 * factors - 1) * means.variances)


def _monotone(means: _Means) -> tuple[Array, float]:
    """SURE is Σz²(b − (1 − v/z²))² and a constant, so this is a weighted isotonic regression."""
    from scipy.optimize import isotonic_regression

    weights = np.maximum(means.z**2, 1e-30 * means.largest) / means.largest
    factors = isotonic_regression(1 - means.variances / means.largest / weights, weights=weights, increasing=False).x
    return _by_factors(means, factors.clip(0, 1))


def _truncate(means: _Means) -> tuple[Array, float]:
    costs = np.cumsum(np.append(0, (means.z**2 - 2 * means.variances)[::-1]))[::-1]  # of dropping all from each on
    return _by_factors(means, 1.0 * (np.arange(means.z.size) < np.argmin(costs)))


def _soft(means: _Means) -> tuple[Array, float]:
    threshold, sure = sure_threshold(means.z, np.sqrt(means.variances))
    return soft_threshold(means.z, threshold), sure


def _james_stein(means: _Means) -> tuple[Array, float]:
    """With tr Σ − 2λ(Σ) for (n − 2)σ², which is the same for equal variances and still gains for unequal ones."""
    trace, squares = means.variances.sum(), np.sum(means.z**2)
    pull = max(trace - 2 * means.largest, 0)
    if squares <= pull or not pull:
        return _by_factors(means, np.full(means.z.size, float(not pull)))
    estimate, sure = _by_factors(means, np.full(means.z.size, 1 - pull / squares))
    return estimate, sure + 4 * (pull / squares) * (means.weighted / squares)


_RULES = {"monotone": _monotone, "truncate": _truncate, "soft": _soft, "james_stein": _james_stein}


class _Ranks:
    """Sorted data, in groups of tied x. Order within a group means nothing, so only its mean and scatter count."""

    def __init__(self, x: Array, y: Array) -> None:
        self.x, self.starts, self.sizes = np.unique(x, return_index=True, return_counts=True)
        self.y, self.m = y, y.size

    def means(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, self.starts) / self.sizes)

    def coefficients(self, count: int) -> Array:
        from scipy.fft import dct

        return np.asarray(dct(self.means(self.y).repeat(self.sizes), norm="ortho")[:count] / math.sqrt(self.m))

    def curve(self, coefficients: Array) -> Array:
        """At each distinct x."""
        from scipy.fft import idct

        return self.means(idct(coefficients, n=self.m, norm="ortho") * math.sqrt(self.m))

    def noise_shares(self) -> Array:
        """How much of each cosine's variance survives the averaging of ties.

        That is φᵀPφ, for the matrix P that averages. A product of cosines is a sum of two, in i − j and in i + j + 1,
        so it is the Fourier transform of P's sums along diagonals and antidiagonals.
        """
        if self.x.size == self.m:
            return np.ones(self.m)
        starts, sizes = self.starts.repeat(self.sizes), self.sizes.repeat(self.sizes)
        lag = np.arange(self.m) - starts
        weights, middle = (1 - lag / sizes) / np.where(lag, 1, 2), 2 * starts + sizes
        sums = sum(
            np.bincount(at, share * weights, 2 * self.m)
            for at, share in ((lag, 2), (middle - lag, 1), (middle + lag, 1))
        )
        return np.append(1, np.fft.rfft(sums).real[1 : self.m].clip(0) / self.m)

    def sigma(self) -> float:
        """From the scatter within groups, and unless that is ample, from the highest quarter of the frequencies."""
        from scipy.fft import dct

        means, freedom = self.means(self.y), self.m - self.x.size
        squares = np.sum((self.y - means.repeat(self.sizes)) ** 2)
        if freedom < means.size:
            highest = dct(means, norm="ortho")[1:][-max(means.size // 4, 1) :]
            squares, freedom = squares + np.sum(highest**2) / np.mean(1 / self.sizes), freedom + highest.size
        if not freedom:
            raise ValueError("one point cannot show its own noise: give sigma")
        return math.sqrt(squares / freedom)


def _cosine(index: int, x: Array) -> Array:
    return np.asarray(math.sqrt(2 if index else 1) * np.cos(math.pi * index * x))


def _evaluate(basis: Basis, index: int, x: Array) -> Array:
    values = checks.finite_floats(basis(index, x.copy()), f"basis({index}, x)")
    if values.shape not in ((), x.shape):
        raise ValueError(f"basis({index}, x) has shape {values.shape}, but x has {x.shape}")
    return np.broadcast_to(values, x.shape)


def _series(basis: Basis, coefficients: Array, ends: tuple[float, float], x: Array) -> Array:
    inside = np.clip(x, *ends).ravel()
    return np.reshape(
        sum(weight * _evaluate(basis, index, inside) for index, weight in enumerate(coefficients)), x.shape
    )


def _shrunk(
    raw: Array, variances: Array, fixed: int, rule: str, largest: float, weighted: float
) -> tuple[Array, np.float64]:
    """All but the first `fixed` coefficients shrunk, and SURE."""
    if raw.size <= fixed or not largest:
        return raw.copy(), variances.sum()
    estimate, sure = _RULES[rule](_Means(raw[fixed:], variances[fixed:], largest, weighted))
    return np.append(raw[:fixed], estimate), variances[:fixed].sum() + sure


def _on_ranks(ranks: _Ranks, level: float, sigma: float, rule: str, count: int) -> RegressionFit:
    raw, variance = ranks.coefficients(count), sigma**2 / ranks.m
    weighted = variance * np.sum(ranks.sizes * ranks.curve(np.append(0, raw[1:])) ** 2) / ranks.m
    raw[0] += level
    coefficients, sure = _shrunk(raw, variance * ranks.noise_shares()[:count], 1, rule, variance, weighted)
    curve = functools.partial(np.interp, xp=ranks.x, fp=coefficients[0] + ranks.curve(np.append(0, coefficients[1:])))
    return RegressionFit(coefficients, raw, np.float64(sigma), sure, curve)


def _on_uniform(x: Array, y: Array, basis: Basis, sigma: float, rule: str, count: int) -> RegressionFit:
    if x[0] < 0 or x[-1] > 1 or x.size < 2:
        raise ValueError("design='uniform' needs two or more x, all within [0, 1]; design='rank' takes any")
    # The other functions are orthogonal to a constant one, so centring y changes only their variance, for the better.
    constant = int(np.allclose(np.abs(first := _evaluate(basis, 0, x)), 1) and np.ptp(first) < 1)
    centred = y - constant * y.mean()
    products = ((centred if index else y) * _evaluate(basis, index, x) for index in range(count))
    raw, variances = np.array([(terms.mean(), terms.var(ddof=1) / y.size) for terms in products]).T
    free = slice(constant, None)
    coefficients, sure = _shrunk(
        raw, variances, constant, rule, variances[free].max(initial=0), np.sum(variances[free] * raw[free] ** 2)
    )
    return RegressionFit(
        coefficients, raw, np.float64(sigma), sure, functools.partial(_series, basis, coefficients, (x[0], x[-1]))
    )


def basis_regression(
    x: ArrayLike,
    y: ArrayLike,
    *,
    sigma: float | None = None,
    shrink: str = "monotone",
    design: str = "rank",
    basis: Basis | None = None,
    n_basis: int | None = None,
) -> RegressionFit:
    """Fit a smooth curve to (x, y), with the smoothing chosen by SURE. The constant term is never shrunk.

    Parameters
    ----------
    sigma
        The noise in y. By default it is estimated from tied x and from the highest frequencies.
    shrink
        "monotone" (factors that never rise with frequency), "truncate", "soft" or "james_stein".
    design
        "rank" expands in cosines of x's ranks, which suits any x and takes O(m log m). "uniform" is for x uniform on
        [0, 1]: each coefficient is the mean of y times a basis function, and its variance is estimated.
    basis
        For "uniform": `basis(l, x)`, orthonormal on [0, 1], with l from 0. The default is cosines.
    n_basis
        How many functions to use. The default is m for "rank", and ⌈√m⌉ for "uniform".

    Examples
    --------
    >>> from fastnmm import normal
    >>> x = np.linspace(0, 3, 2000) ** 2
    >>> round(float(basis_regression(x, np.sin(x) + normal(2000, sigma=0.2, rng=0)).predict(np.pi / 2)), 1)
    1.0
    """
    xs, ys = checks.finite_floats(x, "x", ndim=1), checks.finite_floats(y, "y", ndim=1)
    checks.choice(shrink, "shrink", _RULES)
    checks.choice(design, "design", ["rank", "uniform"])
    if xs.size != ys.size or not xs.size:
        raise ValueError(f"x and y must have one length, above 0, not {xs.size} and {ys.size}")
    if basis is not None and design == "rank":
        raise ValueError("basis needs design='uniform'; design='rank' always uses cosines")
    usual = xs.size if design == "rank" else math.ceil(math.sqrt(xs.size))
    if (count := usual if n_basis is None else checks.count(n_basis, "n_basis", 1)) > xs.size:
        raise ValueError(f"n_basis is {count}, but there are only {xs.size} points")
    order = np.lexsort((ys, xs))  # by y too, so that not even rounding depends on the order of the rows
    xs, ys = xs[order], ys[order]
    ranks = _Ranks(xs, ys - ys.mean())
    noise = ranks.sigma() if sigma is None else checks.number(sigma, "sigma")
    if design == "rank":
        return _on_ranks(ranks, ys.mean(), noise, shrink, count)
    return _on_uniform(xs, ys, basis or _cosine, noise, shrink, count)
