"""What a fit has found out about the noise, as users see it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastnmm._denoise.layout import Layout
from fastnmm._denoise.noise.model import Noise

Figures = float | NDArray[np.float64]

MOST_LISTED = 4  # more figures than this are printed as a range


@dataclass(frozen=True, eq=False)
class FittedNoise:
    """The noise that `fit_denoiser` found, as `Denoiser.noise` gives it. It prints as one line.

    Each figure is a number, or an array like `Denoiser.sigma` with one for each signal and channel.

    Parameters
    ----------
    model : str or ndarray of str
        "gaussian", "poisson", "poisson-gaussian" or "correlated". In a batch each signal has its own. "auto" mixes
        them, and a mix has the last of those names that makes up a quarter of it.
    sigma : float or ndarray
        The typical standard deviation of a sample's noise, or 0 where nothing is removed.
    gain : float or ndarray
        Under the two Poisson models, how much the variance grows for each unit of brightness, which is the value of one
        photon. It is 0 where the variance was not found to grow.
    constant : float or ndarray
        The rest of the variance, which is gain × mean + constant. A detector's offset can make it negative.
    correlation : float or ndarray
        Of the noise in neighbouring samples, averaged over the axes. It is 0 for white noise.

    See Also
    --------
    fit_denoiser : Fit a model of the noise.

    Examples
    --------
    >>> import numpy as np
    >>> from fastnmm import fit_denoiser
    >>> photons = np.random.default_rng(0).poisson(np.linspace(1, 40, 512), (512, 512))
    >>> noise = fit_denoiser(100 + 3 * photons).noise
    >>> noise.model, round(noise.gain)
    ('poisson-gaussian', 3)
    """

    model: str | NDArray[np.str_]
    sigma: Figures
    gain: Figures
    constant: Figures
    correlation: Figures

    def __str__(self) -> str:
        names, counts = np.unique(self.model, return_counts=True)
        if not np.size(self.sigma):
            return "no data"
        if names.size == 1:
            parts = [f"{names[0]} noise"]
        else:
            parts = [" and ".join(f"{name} noise in {count}" for name, count in zip(names, counts, strict=True))]
        parts.append(f"sigma {_listed(self.sigma, '.3g')}")
        if np.any(self.gain):
            parts.append(f"gain {_listed(self.gain, '.3g')}")
        if np.any(self.correlation):
            parts.append(f"correlation of neighbours {_listed(self.correlation, '.2f')}")
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<FittedNoise: {self}>"


def _listed(figures: Figures, style: str) -> str:
    if np.size(figures) > MOST_LISTED:
        return f"{np.min(figures):{style}} to {np.max(figures):{style}}"
    return " ".join(format(figure, style) for figure in np.ravel(figures))


def describe(noise: Noise | None, layout: Layout) -> FittedNoise:
    """Return the noise in the data's units and order of axes. An empty array has no fit."""
    if noise is None:
        return FittedNoise("gaussian", *np.empty((4, 0)))
    gain = np.zeros_like(noise.sigma) if noise.gain is None else noise.gain
    constant = noise.sigma**2 if noise.constant is None else np.where(gain > 0, noise.constant, noise.sigma**2)
    correlation = np.zeros_like(noise.sigma) if noise.correlation is None else noise.correlation.copy()

    with np.errstate(over="ignore"):
        constant = constant * noise.unit * noise.unit
    return FittedNoise(
        model=noise.model.reshape(layout.batch_shape) if layout.batch_shape else str(noise.model[0]),
        sigma=layout.per_channel(noise.sigma * noise.unit),
        gain=layout.per_channel(gain * noise.unit),
        constant=layout.per_channel(constant),
        correlation=layout.per_channel(correlation),
    )
