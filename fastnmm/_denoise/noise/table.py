"""The values of the `noise` argument. The first is the default."""

from fastnmm._denoise.noise import gaussian, poisson

MODELS = {
    "gaussian": gaussian.MODEL,
    "poisson": poisson.MODEL,
}
