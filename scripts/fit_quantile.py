"""Fit the rational function in fastnmm/_kernels/formulas/stream.py, by reweighted least squares in 60 digits."""

import mpmath as mp

mp.mp.dps = 60
DEGREE = 9
NODES = 90
GREATEST_ROOT = 8.07  # just past √(−log₂ p) for the last word, whose p is 2⁻⁶⁵
ROUNDS = 14
EVEN_ROUNDS = 3  # in which the denominator settles, before the nodes are reweighted


def magnitude(root):
    """−Φ⁻¹(p), where `root` is √(−log₂ p)."""
    return mp.sqrt(2) * mp.erfinv(1 - 2 * mp.mpf(2) ** (-root * root))


def value(coefficients, x):
    return mp.polyval(coefficients[::-1], x)


def least_squares(points, scales):
    """The numerator and the denominator that bring numerator(x) − y·denominator(x), times each scale, nearest 0."""
    rows = [[x**k for k in range(1, DEGREE + 1)] + [-y * x**k for k in range(1, DEGREE)] for x, y in points]
    matrix = mp.diag(scales) * mp.matrix(rows)
    targets = mp.matrix([y for _, y in points])
    solution = list(mp.lu_solve(matrix.T * matrix, matrix.T * mp.diag(scales) * targets))
    return [0, *solution[:DEGREE]], [1, *solution[DEGREE:]]


def fit():
    # Chebyshev nodes in the logarithm of the root. The variable is root − 1, which keeps every coefficient positive.
    roots = [mp.mpf(GREATEST_ROOT) ** ((1 + mp.cos(mp.pi * (k + 0.5) / NODES)) / 2) for k in range(NODES)]
    points = [(root - 1, magnitude(root)) for root in roots]

    weights = [mp.mpf(1)] * NODES
    denominator = [1]
    for round_number in range(ROUNDS):
        scales = [mp.sqrt(weight) / value(denominator, x) for weight, (x, _) in zip(weights, points, strict=True)]
        numerator, denominator = least_squares(points, scales)
        errors = [abs(value(numerator, x) / value(denominator, x) - y) for x, y in points]
        if round_number >= EVEN_ROUNDS:  # Lawson's step toward the least maximum error
            weights = [weight * error / max(errors) for weight, error in zip(weights, errors, strict=True)]
    return numerator, denominator, max(errors)


if __name__ == "__main__":
    numerator, denominator, error = fit()
    print(f"NUMERATOR = {tuple(map(float, numerator))}")
    print(f"DENOMINATOR = {tuple(map(float, denominator))}")
    print(f"# largest error {float(error):.1e}")
