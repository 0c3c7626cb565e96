"""A curve from noisy points that crowd at one end, with the smoothing chosen by SURE."""

import numpy as np

import fastnmm as nm


def curve(x):
    return np.sin(2 * x) / (1 + x)


rng = np.random.default_rng(0)
x = rng.exponential(size=5000)
fit = nm.basis_regression(x, curve(x) + 0.3 * rng.standard_normal(x.size))
lower, upper = fit.interval(1)
print(f"sigma {fit.sigma:.3f} (truly 0.3); the curve at 1 is between {lower:.3f} and {upper:.3f}, with 95% confidence")
for at in 0.1, 0.5, 1, 2, 4:
    print(f"x = {at:3}: fit {fit.predict(at):6.3f}, truth {curve(at):6.3f}")
