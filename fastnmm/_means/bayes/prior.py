"""The one form that every prior takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._types import Floats

_ROUNDING = 1e-12  # weights whose sum is this close to 1 keep their bits


@dataclass(frozen=True, init=False, eq=False)
class Prior:
    """A mixture of normal distributions, as a prior for the means.

    Parameters
    ----------
    weights : array_like
        The share of each component. They are divided by their sum.
    means : array_like
        The mean of each component, or one number for all.
    sds : array_like
        The standard deviation of each component, or one number for all. A component with 0 is an atom.

    Attributes
    ----------
    weights, means, sds : ndarray
        Read-only, with one entry for each component.

    See Also
    --------
    empirical_bayes : Fits a prior, or uses a given one.

    Examples
    --------
    Nine effects in ten are exactly zero, and the rest are N(0, 3²):

    >>> from fastnmm import Prior, posterior_mean
    >>> prior = Prior([0.9, 0.1], 0, [0, 3])
    >>> posterior_mean([1.0, 3.0, 6.0], 1, prior=prior).round(2)
    array([0.05, 1.8 , 5.4 ])
    """

    weights: Floats
    means: Floats
    sds: Floats

    def __init__(self, weights: ArrayLike, means: ArrayLike, sds: ArrayLike) -> None:
        given = {"weights": weights, "means": means, "sds": sds}
        fields = {name: checks.values(value, name, signed=name == "means") for name, value in given.items()}
        size = fields["weights"].size
        for name, values in fields.items():
            if values.ndim > 1 or (values.ndim == 1 and values.size != size):
                raise ValueError(f"{name} must be a number or 1-D and as long as weights, not of shape {values.shape}")

        total = fields["weights"].sum(dtype=float)
        if not 0 < total < math.inf:
            raise ValueError(f"weights must have a positive, finite sum, not {total}")
        if abs(total - 1) > _ROUNDING:
            fields["weights"] = fields["weights"] / total

        for name, values in fields.items():
            own = np.full(size, values, float)
            own.setflags(write=False)
            object.__setattr__(self, name, own)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prior) and all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def __reduce__(self) -> tuple[object, ...]:
        return Prior, (self.weights, self.means, self.sds)
