"""A basis that is orthonormal on [0, 1], for x uniform there. Each coefficient is a mean of y times a function."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._means.regression import rules
from fastnmm._means.regression.data import SortedData
from fastnmm._types import Floats

BasisFunctions = Callable[[int, Floats], ArrayLike]

# The chance that either test refuses x that is truly uniform: too small to stop a long simulation.
FALSE_REFUSALS = 1e-7


def cosine(index: int, x: Floats) -> Floats:
    """Return a function of the default basis."""
    return np.asarray(math.sqrt(2 if index else 1) * np.cos(math.pi * index * x))


def _evaluate(basis: BasisFunctions, index: int, x: Floats) -> Floats:
    """Return a basis function at each x, with the user's result checked."""
    values = checks.finite_floats(basis(index, x.copy()), f"basis({index}, x)")
    if values.shape not in ((), x.shape):
        raise ValueError(f"basis({index}, x) has shape {values.shape}, but x has {x.shape}")
    return np.broadcast_to(values, x.shape)


@dataclass(frozen=True, eq=False)
class SeriesCurve:
    """A weighted sum of the basis functions."""

    basis: BasisFunctions
    shrunk: rules.Shrunk

    def values(self, x: Floats) -> Floats:
        terms = (weight * _evaluate(self.basis, index, x) for index, weight in enumerate(self.shrunk.estimate))
        return np.asarray(sum(terms))

    def variances(self, x: Floats) -> Floats:
        terms = (error * _evaluate(self.basis, index, x) ** 2 for index, error in enumerate(self.shrunk.errors))
        return np.asarray(sum(terms))


def expand(data: SortedData, basis: BasisFunctions, rule: str, count: int) -> rules.Expansion:
    """Return the expansion in the first `count` functions."""
    _require_uniform(data)

    # The other functions are orthogonal to a constant one, so centring y changes only their variance, for the better.
    first = _evaluate(basis, 0, data.x)
    first_is_constant = bool(np.allclose(first, 1) or np.allclose(first, -1))
    centred = data.y - data.y.mean() if first_is_constant else data.y

    z = np.empty(count)
    variances = np.empty(count)
    for index in range(count):
        products = (centred if index else data.y) * _evaluate(basis, index, data.x)
        z[index] = products.mean()
        variances[index] = products.var(ddof=1) / data.count

    free = slice(int(first_is_constant), None)
    noisy = rules.Coefficients(z, variances, variances[free].max(initial=0), np.sum(variances[free] * z[free] ** 2))
    shrunk = rules.shrink(noisy, rule, spare_first=first_is_constant)
    return rules.Expansion("uniform", noisy, shrunk, SeriesCurve(basis, shrunk))


def _require_uniform(data: SortedData) -> None:
    """Raise unless x could be uniform, on a grid or rounded: the means estimate the curve times x's density."""
    x = data.distinct_x
    if x[0] < 0 or x[-1] > 1 or data.count < 2:
        raise ValueError("design='uniform' needs two or more x, all within [0, 1]; the default design takes any")
    refusal = "design='uniform' needs x spread uniformly over [0, 1], but {}; the default design takes any"

    # How far each x is from the ranks of its group, against the Dvoretzky–Kiefer–Wolfowitz bound.
    share_below = data.starts / data.count
    share_up_to = (data.starts + data.sizes) / data.count
    distances = np.maximum(share_below - x, x - share_up_to)
    if distances.max() > math.sqrt(math.log(2 / FALSE_REFUSALS) / (2 * data.count)):
        worst = np.argmax(distances)
        raise ValueError(refusal.format(f"{share_below[worst]:.1%} of x is below {x[worst]:.3g}"))

    # That test is slow to see a hole. Each of the n + 1 spacings of n uniforms is above g with chance (1 − g)ⁿ.
    edges = np.concatenate([[0], x, [1]])
    widest = np.argmax(np.diff(edges))
    left, right = edges[widest : widest + 2]
    if (x.size + 1) * (1 - (right - left)) ** x.size < FALSE_REFUSALS:
        raise ValueError(refusal.format(f"there is none between {left:.3g} and {right:.3g}"))
