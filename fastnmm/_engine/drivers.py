"""Names that are moving to `vectors`."""

from typing import Any

import numpy as np

from fastnmm._engine.vectors import vectors_of
from fastnmm._kernels.means import sums


def check_out(out: Any, z: Any, in_place: bool = True) -> None:
    vectors_of(z, None, None).check_out(out, in_place=in_place)


def squares_in_noise_units(z: Any, centre: Any, sigma: Any, axis: int | None, workers: int | None) -> Any:
    weight = 1 / np.maximum(sigma, 2.0**-1022, dtype=float)
    squares = vectors_of(z, axis, workers).total(sums.powers, centre, weight, constants=(2,))
    return np.where(np.asarray(sigma) > 0, squares, np.inf)
