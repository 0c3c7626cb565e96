"""Fit the rational function in fastnmm/_kernels/quantile.py, by reweighted least squares in 60 digits."""

import mpmath as mp

mp.mp.dps = 60
DEGREE, NODES = 9, 90


def magnitude(r):
    """−Φ⁻¹(p), where r = √(−log₂ p)."""
    return mp.sqrt(2) * mp.erfinv(1 - 2 * mp.mpf(2) ** (-r * r))


def fit():
    # Chebyshev nodes in log r, for p from ½ to 2⁻⁶⁵. The variable is r − 1, which keeps every coefficient positive.
    rs = [mp.mpf(8.07) ** ((1 + mp.cos(mp.pi * (k + 0.5) / NODES)) / 2) for k in range(NODES)]
    points = [(r - 1, magnitude(r)) for r in rs]
    weights, below = [mp.mpf(1)] * NODES, [mp.mpf(1)] * NODES
    for step in range(14):
        scales = [mp.sqrt(weight) / q for weight, q in zip(weights, below, strict=True)]
        rows = [[x**k for k in range(1, DEGREE + 1)] + [-y * x**k for k in range(1, DEGREE)] for x, y in points]
        matrix = mp.diag(scales) * mp.matrix(rows)
        solution = list(mp.lu_solve(matrix.T * matrix, matrix.T * mp.diag(scales) * mp.matrix([y for _, y in points])))
        p, q = [0, *solution[:DEGREE]], [1, *solution[DEGREE:]]
        below = [mp.polyval(q[::-1], x) for x, _ in points]
        errors = [abs(mp.polyval(p[::-1], x) / d - y) for (x, y), d in zip(points, below, strict=True)]
        if step > 2:  # Lawson's step toward the least maximum error
            weights = [weight * error / max(errors) for weight, error in zip(weights, errors, strict=True)]
    return p, q, max(errors)


if __name__ == "__main__":
    p, q, error = fit()
    print(f"ABOVE = {tuple(map(float, p))}\nBELOW = {tuple(map(float, q))}\n# largest error {float(error):.1e}")
