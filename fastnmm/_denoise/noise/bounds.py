"""Upper bounds on the variance of white noise, which hold where fine structure fills every cell.

A signal only adds power, so each way of looking at the data bounds the noise. A tone, a chirp or a grating leaves most
frequencies empty. Spikes and steps leave many neighbours alike. Smooth signals and tones can be predicted between gaps.
"""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.noise.patches import Patches
from fastnmm._engine.blocks import Array
from fastnmm._kernels.cpu.wavelet.noise import share_below

TOLERANCE = 1.5  # real noise is not quite normal, so a bound counts only when the variance is this far above it
SIGNIFICANT = 2.5  # standard errors, on top of that
FEWEST_SQUARES = 8  # independent ones, for a bound
SMALLEST_PATCH = 32  # that has a spectrum worth reading
FAR_ABOVE = 10  # variances: the noise alone seldom gives such a square

RUN_LENGTHS = 12, 8, 5, 3  # a long run predicts more tones, and a short one fits between more gaps
RUNS_FOR_A_SAMPLE = 6  # at least, for each sample of a run
PREDICTION_ERROR = 0.3  # relative, of the variance from so few runs


class Quantile(NamedTuple):
    share: float
    value: float  # for noise of unit variance


# A periodogram of noise is exponential, and a difference is normal.
PERIODOGRAM_QUARTILE = Quantile(1 / 4, -math.log(3 / 4))
PERIODOGRAM_MEDIAN = Quantile(1 / 2, math.log(2))
SQUARE_OCTILE = Quantile(1 / 8, 0.157311**2)


class Bound(NamedTuple):
    variance: Array
    error: Array  # relative

    @classmethod
    def none(cls, rows: int) -> "Bound":
        return cls(np.full(rows, np.inf), np.zeros(rows))

    def refutes(self, variance: Array | float) -> Array:
        return np.asarray(variance > self.variance * TOLERANCE * np.exp(SIGNIFICANT * self.error))


def at_quantile(squares: Array, quantile: Quantile, independent: float) -> Bound:
    """For each row, the variance of noise that has the same quantile. Squares that are 0 or NaN are left out."""
    size = math.prod(squares.shape[1:])
    if size * independent < FEWEST_SQUARES:
        return Bound.none(len(squares))
    ordered = np.where(squares > 0, squares, np.inf).reshape(len(squares), size)
    ordered.sort(axis=1)
    rows = np.arange(len(ordered))
    rank = quantile.share * np.count_nonzero(ordered < np.inf, axis=1)
    variance = ordered[rows, rank.astype(np.intp)] / quantile.value
    below = np.maximum(independent * rank, 0.5)
    error = 1 / np.sqrt(below) + 1 / below  # the lower tail of a quantile is long when few lie below it

    # Squares that are far too large for that noise are the signal's, and had pushed the quantile up.
    rank = quantile.share * np.count_nonzero(ordered < FAR_ABOVE * variance[:, None], axis=1)
    return Bound(ordered[rows, rank.astype(np.intp)] / quantile.value, error)


def _against(variance: Array | float, squares: Array, quantile: Quantile, independent: float) -> Bound:
    """The same, but only for the rows whose `variance` it might refute. Counting is much quicker than sorting."""
    flat = squares.reshape(len(squares), math.prod(squares.shape[1:]))
    limits = np.full(len(flat), variance * (quantile.value / TOLERANCE))
    shares = np.empty(len(flat))
    share_below(np.ascontiguousarray(flat), limits, shares)
    (rows,) = np.nonzero(shares > quantile.share)
    bound = Bound.none(len(squares))
    if rows.size:
        bound.variance[rows], bound.error[rows] = at_quantile(flat[rows], quantile, independent)
    return bound


def by_frequency(patches: Patches, periodograms: Array, variance: Array | float) -> Bound:
    if patches.window.weights.size < SMALLEST_PATCH:
        return Bound.none(len(periodograms))
    return _against(variance, periodograms, PERIODOGRAM_QUARTILE, min(1 / patches.window.smear, patches.independent))


def by_neighbours(patches: Patches, variance: Array) -> list[Bound]:
    """From the first differences, and from the third, which a slope does not reach."""
    values = patches.values if patches.dead is None else np.where(patches.dead, np.nan, patches.values)
    first = values[..., 1:] - values[..., :-1]
    second = first[..., 1:] - first[..., :-1]
    third = second[..., 1:] - second[..., :-1]
    found = []
    for differences, squared_weights in (first, 2), (third, 20):
        squares = np.square(differences, out=differences)
        bound = _against(variance * squared_weights, squares, SQUARE_OCTILE, patches.independent)
        found.append(Bound(bound.variance / squared_weights, 2 * bound.error))  # squaring doubles a relative error
    return found


def least_variance(runs: Array) -> float | None:
    """Of any mix of a run's samples, over the runs that have no gap."""
    length = runs.shape[-1]
    complete = runs[~np.isnan(runs).any(axis=-1)]
    if len(complete) < RUNS_FOR_A_SAMPLE * length:
        return None
    least = np.linalg.svd(complete - complete.mean(), compute_uv=False)[-1]
    # Marchenko and Pastur's lower edge says how far below the variance chance takes the least.
    return float(least / (math.sqrt(len(complete)) - math.sqrt(length))) ** 2


def by_prediction(patches: Patches, rows: Array) -> Bound:
    """For some rows that have gaps, whose fill spoils a spectrum."""
    variance = np.full(len(patches.values), np.inf)
    error = np.zeros(len(patches.values))
    lengths = [length for length in RUN_LENGTHS if length <= patches.values.shape[-1]]
    for row in rows:
        live = _live(patches, row)
        for length in lengths:
            each = map(least_variance, np.lib.stride_tricks.sliding_window_view(live, length, axis=-1))
            found = [least for least in each if least is not None]
            if 2 * len(found) > len(live):
                variance[row] = np.median(found)
                error[row] = PREDICTION_ERROR / math.sqrt(len(found))
                break
    return Bound(variance, error)


def _live(patches: Patches, row: int) -> Array:
    return np.asarray(np.where(patches.dead is not None and patches.dead[row], np.nan, patches.values[row]))
