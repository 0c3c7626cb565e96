"""The values of the `noise` argument. The first is the default."""

from fastnmm._denoise.noise import auto, correlated, gaussian, poisson, poisson_gaussian

MODELS = {
    "auto": auto.MODEL,
    "gaussian": gaussian.MODEL,
    "poisson": poisson.MODEL,
    "poisson-gaussian": poisson_gaussian.MODEL,
    "correlated": correlated.MODEL,
}
