"""The cubic splines that are orthonormal on the data, and orthogonal in their roughness ∫f″² too.

In order of roughness they are the constant, the straight line, and then waves with one more zero each.
See Demmler and Reinsch (1975), "Oscillation matrices with spline smoothing", Numerische Mathematik 24.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from fastnmm._types import Floats

DEGREE = 3
LINES = 2  # the dimension of the functions that have no roughness

# Knots closer than this share of the range are one. Roughness goes as the spacing to the power −3.
CLOSEST_KNOTS = 1e-9
# A spline with this share of the largest eigenvalue of the Gram matrix is too small on the data to be told from 0.
INVISIBLE = 1e-10
# Such a spline may be added to one of norm 1 with coefficients up to this size.
LARGEST_ADDITION = 100


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """The basis, smoothest first, in terms of B-splines."""

    knots: Floats  # with each end repeated, as B-splines need
    b_splines: scipy.sparse.csr_array  # the value of each B-spline (column) at each x
    functions: Floats  # the B-spline coefficients of each basis function (column)

    @classmethod
    def of(cls, x: Floats, weights: Floats, knot_count: int) -> Self:
        """Return the basis for sorted, distinct x from 0 to 1, with weights that add up to 1, in O(x.size + knots³)."""
        knots = _knots_at_quantiles(x, knot_count)
        b_splines = design_matrix(x, knots)
        gram = (b_splines.T @ b_splines.multiply(weights[:, None])).toarray()
        return cls(knots, b_splines, _in_order_of_roughness(gram, knots))


def design_matrix(x: Floats, knots: Floats) -> scipy.sparse.csr_array:
    """Return each B-spline at each x. Sort x, since SciPy looks for each interval from the last."""
    # Nothing is extrapolated, but allowing it skips a slow check of the range.
    return scipy.interpolate.BSpline.design_matrix(x, knots, DEGREE, extrapolate=True)


def _knots_at_quantiles(x: Floats, count: int) -> Floats:
    """Return up to `count` distinct knots at quantiles of x, with each end repeated."""
    inner = x[np.linspace(0, x.size - 1, count).round().astype(np.intp)]
    is_apart = (np.diff(inner, prepend=0) > CLOSEST_KNOTS) & (inner < 1 - CLOSEST_KNOTS)
    return np.concatenate([np.zeros(DEGREE + 1), inner[is_apart], np.ones(DEGREE + 1)])


def _in_order_of_roughness(gram: Floats, knots: Floats) -> Floats:
    """Return the eigenfunctions of roughness against the Gram matrix, as columns of B-spline coefficients.

    The eigenvalues span more orders of magnitude than float64 has digits, and the smallest matter most. So this works
    with the inverse root of roughness, whose largest singular vectors they become. And it works in coordinates where
    the data's inner product is the plain one, so that the result is orthonormal even where rounding blurs its order.
    """
    eigenvalues, vectors = scipy.linalg.eigh(gram, driver="evd")
    visible = eigenvalues > INVISIBLE * eigenvalues[-1]
    norms = np.sqrt(eigenvalues[visible])
    to_coordinates = (vectors[:, visible] * norms).T
    from_coordinates = vectors[:, visible] / norms

    rotation, triangle = scipy.linalg.qr(to_coordinates @ _lines(knots))
    lines = _lines(knots) @ scipy.linalg.inv(triangle[:LINES])
    lines[:, 0] = 1  # exactly, since it carries y's offset
    others = rotation[:, LINES:]

    root = _root_of_hat_gram(knots)
    curvatures = scipy.interpolate.BSpline(knots[2:-2], scipy.linalg.solve_triangular(root, np.eye(len(root))), 1)
    unit_roughness = curvatures.antiderivative(2).c[: len(gram)]
    smoothest_first = np.linalg.svd(others.T @ to_coordinates @ unit_roughness, full_matrices=False).U
    waves = from_coordinates @ others @ smoothest_first

    if waves.size and not visible.all():
        waves = _least_rough(waves, vectors[:, ~visible], root, knots)

    functions = np.hstack([lines, waves])
    functions[:, functions[-1] < 0] *= -1  # each is positive at the right end
    return functions


def _least_rough(waves: Floats, invisible: Floats, root: Floats, knots: Floats) -> Floats:
    """Return each wave plus the mix of splines that vanish on the data which leaves it least rough."""
    curvatures = scipy.interpolate.BSpline(knots, np.eye(len(waves)), DEGREE).derivative(2).c[: len(root)]
    roughness = root @ curvatures
    additions = invisible @ scipy.linalg.lstsq(roughness @ invisible, roughness @ waves)[0]

    # They only nearly vanish, so a huge multiple would show.
    is_moderate = np.abs(additions).max(axis=0) < LARGEST_ADDITION
    return np.asarray(waves - additions * is_moderate)


def _lines(knots: Floats) -> Floats:
    """Return the B-spline coefficients of 1 and of x."""
    knot_averages = np.convolve(knots[1:-1], np.ones(DEGREE) / DEGREE, "valid")
    return np.column_stack([np.ones(knot_averages.size), knot_averages])


def _root_of_hat_gram(knots: Floats) -> Floats:
    """Return the triangle R with ∫g² = ‖Rv‖², for the broken line g with the values v at the knots, as f″ is."""
    widths = np.diff(knots[DEGREE:-DEGREE])
    diagonal = (np.append(widths, 0) + np.append(0, widths)) / 3
    return np.asarray(scipy.linalg.cholesky(np.diag(diagonal) + np.diag(widths / 6, 1)))
