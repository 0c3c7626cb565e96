"""What a design gives back: its coefficients, and a curve to evaluate."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastnmm._means.regression.rules import Coefficients, Shrunk

Floats = NDArray[np.float64]


class Curve(Protocol):
    """A fitted curve. Both methods take a sorted vector of positions within the data's range."""

    def values(self, x: Floats) -> Floats: ...

    def variances(self, x: Floats) -> Floats:
        """The expected squared error of the curve."""


class Expansion(NamedTuple):
    design: str
    noisy: Coefficients
    shrunk: Shrunk
    curve: Curve


class Noise(NamedTuple):
    sigma: float
    freedom: float  # the estimate's degrees of freedom; infinite if sigma was given
