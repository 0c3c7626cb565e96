"""`denoise`, `fit_denoiser`, and the fitted `Denoiser`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._denoise import arguments, pipeline
from fastnmm._denoise.arguments import Data, Options
from fastnmm._denoise.noise import report
from fastnmm._denoise.noise import table as noise_table
from fastnmm._denoise.noise.report import FittedNoise
from fastnmm._denoise.pipeline import Pipeline
from fastnmm._engine import gpu
from fastnmm._inputs.docstrings import documented
from fastnmm._inputs.labels import Labels, sample
from fastnmm._inputs.public import labelled_like_fit, public
from fastnmm._types import Estimate, PerVector

METHODS = tuple(arguments.METHODS)
NOISES = tuple(noise_table.MODELS)

# Why nothing was removed.
NO_NOISE_FOUND = (
    "nothing there is surely noise; if it has some, give its sigma or a noise sample, or choose the 'correlated' model "
    "of noise"
)
NOTHING_TO_REMOVE = (
    "the data or the noise sample is too short, all gaps, or all but constant; check which axes are transformed"
)
MOST_NAMED = 8  # of the channels or signals that are left as they were

Axes = int | str | Sequence[int | str] | None

with_options = documented(
    x="""x : array_like
        The data, real or complex. NaN, infinite and masked entries are gaps, and come back as they were. So do exactly
        constant patches, such as saturation or padding. A raw Bayer mosaic is recognised as four channels.""",
    sigma="""sigma : float or array_like, optional
        The standard deviation of white noise, which is estimated by default. It may be one number, a sequence with one
        for each channel or signal, or an array that broadcasts against `x`. In a map with one for each sample, 0 leaves
        the sample as it is, and infinity or NaN makes it a gap. For complex data it is that of each part.""",
    axes="""axes : int, str or sequence of them, optional
        The one to three axes to transform. The others index separate signals. By default, all but `channel_axis`.""",
    channel_axis="""channel_axis : int or str, optional
        The axis of colours or other channels, which the default method denoises together.""",
    method="""method : {"surelet", "sure", "universal", "bayes"}, default "surelet"
        A form of SURE-LET, or a soft threshold for each band of the decimated transform: SURE's, the universal one, or
        BayesShrink's. Those three are faster, but cannot take a map of sigmas.""",
    wavelet="""wavelet : str or pywt.Wavelet, optional
        An orthogonal wavelet, in place of the method's own choice.""",
    levels="""levels : int, optional
        How many levels of it, in place of the method's own choice.""",
    noise="""noise : {"auto", "gaussian", "poisson", "poisson-gaussian", "correlated"}, default "auto"
        The model of the noise: white; that of counts; white, with variance = gain × mean + a constant; or with a level
        for each band. "auto" estimates a mixture of them, separately for each signal. It is "gaussian" if `sigma` is
        given.""",
    noise_sample="""noise_sample : array_like, optional
        Noise alone, such as a dark frame or a stretch of silence, with the axes and channels of one signal and any
        length. The level of each band is measured from it. It cannot be given with `sigma`.""",
    out="""out : ndarray, optional
        Where to write the result. It must not overlap `x`.""",
    device="""device : str, optional
        "cpu", "cuda", or a numbered GPU such as "cuda:1". By default it is where `x` lies. Data that is not on the GPU
        passes through it in pieces, and comes back as the kind of array that it was.""",
)


class Denoiser:
    """A fitted denoiser, as `fit_denoiser` returns it.

    Call it on the data that it was fitted on, or on more like it: it carries its model of the noise, and fits nothing
    again. One that was fitted on a single signal takes any signal with as many axes and channels, or a batch of them
    along leading axes. One that was fitted on a batch needs a batch of that shape, and one that was given a map of
    sigmas needs signals of the map's shape. Labelled data is matched by the names of its dimensions.

    Parameters
    ----------
    fit : object
        What `fit_denoiser` has found. Use that function to make a `Denoiser`.

    Attributes
    ----------
    sigma : float or ndarray
        The typical standard deviation of a sample's noise, for each signal and channel, with those axes in the data's
        order. It is 0 for a channel that is left as it is. It can be passed to `denoise` as `sigma`.
    noise : FittedNoise
        What was found: the model, sigma, the gain, and the correlation of neighbours.
    mse : float, ndarray or None
        For each signal, SURE's estimate of the mean squared error of a sample. It is never negative. It is None unless
        the noise was given and fits the data of every signal, because a sigma that is 2% off can move it by a third.

    See Also
    --------
    fit_denoiser : Make one.

    Notes
    -----
    It can be pickled, to be passed between processes that run the same version.

    Examples
    --------
    >>> from fastnmm import fit_denoiser, normal
    >>> denoiser = fit_denoiser(normal((64, 64), sigma=3, rng=0))
    >>> round(float(denoiser.sigma))
    3
    >>> denoiser(normal((5, 40, 50), sigma=3, rng=1)).shape
    (5, 40, 50)
    """

    _labels: Labels | None = None

    def __init__(self, fit: Pipeline) -> None:
        self._pipeline = fit
        self.noise: FittedNoise = report.describe(fit.noise, fit.layout)
        self.sigma: PerVector = np.copy(self.noise.sigma)[()]
        self.mse: PerVector | None = fit.mse()

    def __repr__(self) -> str:
        return f"<Denoiser for {self.noise}; mse={self.mse}>"

    @labelled_like_fit
    @with_options
    def __call__(
        self,
        x: ArrayLike,
        *,
        out: Any = None,
        workers: int | None = None,
        progress: bool = False,
        device: str | None = None,
    ) -> Estimate:
        """Denoise data like that of the fit.

        Parameters
        ----------
        {x, out, workers, progress, device}

        Returns
        -------
        ndarray
            The estimate, as `denoise` returns it.
        """
        data = Data.of(x, "x", complex_ok=True, device=gpu.chosen(device, x, out))
        return pipeline.apply(self._pipeline, data, out, workers, progress)


@public("fitted", noise_sample=sample)
@with_options
def fit_denoiser(
    x: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    axes: Axes = None,
    channel_axis: int | str | None = None,
    method: str = "surelet",
    wavelet: Any = None,
    levels: int | None = None,
    noise: str = "auto",
    noise_sample: ArrayLike | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Denoiser:
    """Fit what `denoise` would apply to `x`, to use it again or to read what it found.

    Parameters
    ----------
    {x, sigma, axes, channel_axis, method, wavelet, levels, noise, noise_sample, workers, progress}

    Returns
    -------
    Denoiser
        Calling it on `x` gives the result of `denoise`.

    See Also
    --------
    denoise : Fit and apply in one call. It describes the default method.

    Examples
    --------
    >>> import numpy as np
    >>> from fastnmm import fit_denoiser, normal
    >>> truth = 20 * np.sin(np.arange(256) / 4) * np.cos(np.arange(256) / 6)[:, None]
    >>> x = truth + normal(truth.shape, sigma=5, rng=0)
    >>> denoiser = fit_denoiser(x, sigma=5)
    >>> bool(abs(denoiser.mse / np.mean((denoiser(x) - truth) ** 2) - 1) < 0.2)
    True
    """
    options = Options(sigma, axes, channel_axis, method, wavelet, levels, noise, noise_sample, workers, progress)
    fit = pipeline.fit(Data.of(x, "x", complex_ok=True), options, to_keep=True)
    _warn_of_unchanged(fit, options)
    return Denoiser(fit)


@public("estimate", noise_sample=sample)
@with_options
def denoise(
    x: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    axes: Axes = None,
    channel_axis: int | str | None = None,
    method: str = "surelet",
    wavelet: Any = None,
    levels: int | None = None,
    noise: str = "auto",
    noise_sample: ArrayLike | None = None,
    out: Any = None,
    workers: int | None = None,
    progress: bool = False,
    device: str | None = None,
) -> Estimate:
    """Remove the noise from a signal, an image or a volume, or from a batch of them.

    Parameters
    ----------
    {x, sigma, axes, channel_axis, method, wavelet, levels, noise, noise_sample, out, workers, progress, device}

    Returns
    -------
    ndarray
        The estimate, in the units of `x`. It is float32 for float32, float16 and integers of up to 16 bits, and
        otherwise float64, or complex like `x`. Masked and labelled data comes back so, and Dask or Zarr data as a lazy
        Dask array.

    Warns
    -----
    UserWarning
        If nothing is removed from some channel or signal whose `sigma` is not 0. The warning names them.

    See Also
    --------
    fit_denoiser : Keep the fit, to use it again or to read what it found.

    Notes
    -----
    The default method is a form of SURE-LET [1]_ on the undecimated wavelet transform. Let v be the variance of a
    coefficient's noise, which the model gives as V(band) × g(position), and E the mean square of the coefficients
    around it. Each of three gates removes the share 1/(1 + (E/tv)⁴) of the coefficient, for t = 3, 8 and 64. Each band
    mixes its gates with the bounded weights that minimise Stein's unbiased estimate of the error. A long signal of one
    axis is also gated in local cosines, and the same estimate gives each basis its share. Last, what was removed is
    checked: wherever its mean over a box is about six standard errors from 0 or more, that mean is given back.

    References
    ----------
    .. [1] T. Blu and F. Luisier, "The SURE-LET approach to image denoising", IEEE Transactions on Image Processing
       16(11), 2007.

    Examples
    --------
    >>> import numpy as np
    >>> from fastnmm import denoise, normal
    >>> truth = 5 * np.sin(np.arange(4096) / 200)
    >>> bool(np.std(denoise(truth + normal(4096, rng=0)) - truth) < 0.2)
    True
    """
    options = Options(sigma, axes, channel_axis, method, wavelet, levels, noise, noise_sample, workers, progress)
    data = Data.of(x, "x", complex_ok=True, device=gpu.chosen(device, x, out))
    fit = pipeline.fit(data, options, to_keep=False, out=out)
    _warn_of_unchanged(fit, options)
    return pipeline.apply(fit, data, out, workers, progress)


def _warn_of_unchanged(fit: Pipeline, options: Options) -> None:
    """Name the signals and channels that a fit leaves as they are, unless the caller asked for that."""
    if fit.noise is None or fit.noise.sigma.all():
        return
    layout = fit.layout
    is_left = np.asarray(fit.noise.sigma.reshape(layout.signal_count, layout.channels, -1).max(axis=2) == 0)
    if fit.given is not None:
        is_left &= fit.given > 0
    if not is_left.any():
        return

    signals = np.flatnonzero(is_left.any(axis=1))
    channels = np.flatnonzero(is_left.any(axis=0))
    names = []
    if not is_left[signals].all():
        names.append(_listed("channel", channels.tolist()))
    if not is_left[:, channels].all():
        places = np.transpose(np.unravel_index(signals, layout.batch_shape)).tolist()
        names.append(_listed("signal", [tuple(place) if len(place) > 1 else place[0] for place in places]))
    where = " from " + "some of " * (not is_left[np.ix_(signals, channels)].all()) + " in ".join(names) if names else ""
    reason = NO_NOISE_FOUND if options.sigma is None and options.noise_sample is None else NOTHING_TO_REMOVE
    warnings.warn(f"nothing was removed{where}, since {reason}", UserWarning, stacklevel=_frames_to_caller())


def _listed(noun: str, items: Sequence[object]) -> str:
    names = [str(item) for item in items[:MOST_NAMED]]
    if len(items) > MOST_NAMED:
        names.append(f"{len(items) - MOST_NAMED:,} more")
    return f"{noun} {names[0]}" if len(names) == 1 else f"{noun}s {', '.join(names[:-1])} and {names[-1]}"


def _frames_to_caller() -> int:
    """Return how many frames up the first one outside this package is. Labelled data passes through more of ours."""
    frame = inspect.currentframe()
    count = 0
    while frame and frame.f_globals.get("__name__", "").startswith("fastnmm."):
        frame = frame.f_back
        count += 1
    return count
