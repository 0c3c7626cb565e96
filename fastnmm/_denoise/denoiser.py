"""`denoise`, `fit_denoiser`, and the fitted `Denoiser`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._denoise import banks, batches, classic
from fastnmm._denoise.fits import Fits, Recipe
from fastnmm._denoise.fitting import make_recipe
from fastnmm._denoise.layout import Layout
from fastnmm._engine import drivers, pool
from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data
from fastnmm._inputs.labels import labelled

METHODS = "surelet", *classic.METHODS
NOISES = "gaussian", "poisson"
Axes = int | str | Sequence[int | str] | None


def _values_and_mask(x: Any) -> tuple[Data, Array | None]:
    values, mask = (x, None) if checks.is_chunked(x) else checks.split_mask(x, "x")
    return checks.data(values, "x"), mask


class Denoiser:
    """What `fit_denoiser` returns. Call it on the data that it was fitted on, or on more like it.

    One that was fitted on a single signal takes any signal with as many axes and channels, or a batch of them along
    leading axes. One that was fitted on a batch needs a batch of that shape. It can be pickled, to be passed between
    processes that run the same version.

    Attributes
    ----------
    sigma
        The noise level of each signal and channel: 0 for one that is left as it is, and 1 for counts.
    mse
        For each signal, SURE's estimate of the squared error of a sample. None unless sigma was given, because a small
        error in sigma moves it a long way.
    """

    def __init__(self, recipe: Recipe, layout: Layout, fits: Fits | None, sigma_was_given: bool) -> None:
        self._recipe, self._layout, self._fits = recipe, layout, fits
        self.sigma: Any = layout.per_channel(fits.sigma.copy()) if fits else np.empty(0)
        self.mse: Any = fits.mse.mean(axis=1).reshape(layout.batch_shape)[()] if fits and sigma_was_given else None

    def __repr__(self) -> str:
        return f"Denoiser(sigma={self.sigma}, mse={self.mse})"

    @labelled("estimate")
    def __call__(self, x: ArrayLike, *, out: Any = None, workers: int | None = None, progress: bool = False) -> Any:
        values, mask = _values_and_mask(x)
        layout = self._layout if values.shape == self._layout.shape else self._layout.like(values.shape)
        return self._apply(x, values, mask, layout, out, workers, progress)

    def _apply(
        self, x: Any, values: Data, mask: Array | None, layout: Layout, out: Any, workers: int | None, progress: bool
    ) -> Any:
        pool.check_workers(workers)
        drivers.check_out(out, values, in_place=False)
        if not values.size:
            return values.astype(working_dtype(values.dtype)) if out is None else out
        if not self._fits:
            raise ValueError("this denoiser was fitted on an empty array")
        if checks.is_chunked(values):
            from fastnmm._denoise import lazy

            return lazy.apply(self._recipe, layout, self._fits, x)
        if self._recipe.poisson and out is not None:
            batches.refuse_negative_counts(layout, values, mask)
        result = np.empty(values.shape, working_dtype(values.dtype)) if out is None else out
        with pool.progress_bar(values.size, "samples", progress) as advance:
            batches.apply(self._recipe, layout, self._fits, values, mask, np.asarray(result), workers, advance)
        if out is None and (mask is not None or isinstance(x, np.ma.MaskedArray)):
            return np.ma.masked_array(result, False if mask is None else mask.copy())
        return result


def _given_sigmas(sigma: Any, values: Data, layout: Layout) -> Array:
    """A row of the channels' sigmas for each signal."""
    given = np.asarray(math.nan if sigma is None else checks.parameter(sigma, "sigma", values), float)
    for axis in layout.axes if given.ndim else ():
        given = np.asarray(checks.per_vector(given, "sigma", axis, "denoising") if given.ndim else given)
    one_each = tuple(1 if axis in layout.axes else length for axis, length in enumerate(layout.shape))
    return np.asarray(layout.signals(np.broadcast_to(given, one_each))).reshape(-1, layout.channels)


def _fit(
    x: Any,
    values: Data,
    mask: Array | None,
    sigma: Any,
    axes: Axes,
    channel_axis: Any,
    method: str,
    wavelet: Any,
    levels: int | None,
    noise: str,
    workers: int | None,
    progress: bool,
    settle: bool,
) -> Denoiser:
    pool.check_workers(workers)
    checks.choice(method, "method", METHODS)
    checks.choice(noise, "noise", NOISES)
    if noise == "poisson" and sigma is not None:
        raise ValueError("sigma cannot be given with noise='poisson', where the counts set the noise")
    layout = Layout.of(values.shape, axes, channel_axis, is_table=hasattr(x, "columns"))
    shape, levels = layout.signal_shape, None if levels is None else checks.count(levels, "levels", 1)
    if levels and values.size and levels > (most := max(max(shape) - 1, 1).bit_length()):
        raise ValueError(f"levels is {levels}, but x has room for {most} at most")
    taps = None if wavelet is None else banks.wavelet_taps(wavelet)
    recipe, fits = make_recipe(method, taps, levels, noise == "poisson", shape), None
    if values.size and checks.is_chunked(values):
        from fastnmm._denoise import lazy

        fits = lazy.fit(recipe, layout, values, _given_sigmas(sigma, values, layout), settle, workers)
    elif values.size:
        with pool.progress_bar(values.size, "samples fitted", progress) as advance:
            fits = batches.fit(
                recipe, layout, values, mask, _given_sigmas(sigma, values, layout), settle, workers, advance
            )
    return Denoiser(recipe, layout, fits, sigma is not None)


@labelled("other")
def fit_denoiser(
    x: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    axes: Axes = None,
    channel_axis: int | str | None = None,
    method: str = "surelet",
    wavelet: Any = None,
    levels: int | None = None,
    noise: str = "gaussian",
    workers: int | None = None,
    progress: bool = False,
) -> Denoiser:
    """Fit what `denoise` would apply to `x`, with the same options, to use it again or to read its `sigma` and `mse`.

    >>> from fastnmm import normal
    >>> denoiser = fit_denoiser(normal((64, 64), sigma=3, rng=0))
    >>> round(float(denoiser.sigma)), denoiser(normal((5, 40, 50), sigma=3, rng=1)).shape
    (3, (5, 40, 50))
    """
    values, mask = _values_and_mask(x)
    return _fit(
        x, values, mask, sigma, axes, channel_axis, method, wavelet, levels, noise, workers, progress, settle=True
    )


@labelled("estimate")
def denoise(
    x: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    axes: Axes = None,
    channel_axis: int | str | None = None,
    method: str = "surelet",
    wavelet: Any = None,
    levels: int | None = None,
    noise: str = "gaussian",
    out: Any = None,
    workers: int | None = None,
    progress: bool = False,
) -> Any:
    """Remove white noise from a signal, an image or a volume, or from a batch of them.

    Parameters
    ----------
    x
        The data. NaN, infinite and masked entries are gaps, and come back as they were. So do exactly constant patches.
    sigma
        The standard deviation of the noise, or an array with one for each signal or channel. Estimated by default.
    axes
        The one to three axes to transform. The others index separate signals. The default is all but `channel_axis`.
    channel_axis
        The axis of colours or other channels, which the default method denoises together.
    method
        "surelet", or a soft threshold for each band of the decimated transform: "sure", "universal" or "bayes".
    wavelet, levels
        An orthogonal PyWavelets wavelet, and how many levels of it, in place of the method's own choice.
    noise
        "gaussian", or "poisson" for counts.
    out
        Where to write the result. It must not overlap `x`.

    Examples
    --------
    >>> from fastnmm import normal
    >>> truth = 5 * np.sin(np.arange(4096) / 200)
    >>> bool(np.std(denoise(truth + normal(4096, rng=0)) - truth) < 0.2)
    True
    """
    values, mask = _values_and_mask(x)
    drivers.check_out(out, values, in_place=False)
    denoiser = _fit(
        x, values, mask, sigma, axes, channel_axis, method, wavelet, levels, noise, workers, progress, settle=False
    )
    return denoiser._apply(x, values, mask, denoiser._layout, out, workers, progress)
