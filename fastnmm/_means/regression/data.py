"""The data of a regression: x as floats near 1, the rows in order of x, and the level of the noise in y."""

import datetime
import math
from typing import NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fastnmm._inputs import checks, foreign
from fastnmm._means.squares import unit_of_largest
from fastnmm._types import Array, Floats, Integers

KINDS_OF_TIME = {"M": "dates", "m": "durations"}
NANOSECONDS_PER_SECOND = 1e9
HALF_WORD = np.uint32(1 << 31)  # a 64-bit integer's multiple of it, and what remains, are both exact in float64

NOISY_SHARE = 0.25  # of the frequencies: the highest are taken to hold noise alone
SMOOTH_SHARE = 0.25  # the lowest hold the curve's slope, and only 2.5% of the noise in differences

# The noise may change between bins of at least this many rows. The search costs the square of their number.
FEWEST_ROWS_IN_BIN = 5
MOST_BINS = 200
# The cost of a step, over log m. Schwarz's criterion gives 2, for its place and its height. Squared differences that
# share a row are correlated, which makes their sums vary 1.5 times as much as those of independent squares.
STEP_PENALTY = 2 * 1.5
# A variance below this share of the mean adds nothing to an interval, beside the bias of smoothing.
NEGLIGIBLE_VARIANCE = 0.01


class Abscissa(NamedTuple):
    """A map from the user's x to positions. Integers and times lose no digits: their origin is taken off first."""

    origin: Array
    unit: float

    @classmethod
    def of(cls, x: Array) -> Self:
        """Return the map that gives this x positions of size 1."""
        origin = np.zeros(()) if x.dtype.kind in "fb" else np.asarray(x.min())
        return cls(origin, unit_of_largest(_offsets(x, origin)).item())

    def positions(self, x: Array) -> Floats:
        """Return the position of each x, which must be of the kind that was fitted."""
        if not x.size:
            return np.empty(x.shape)
        given = KINDS_OF_TIME.get(x.dtype.kind, "numbers")
        fitted = KINDS_OF_TIME.get(self.origin.dtype.kind, "numbers")
        if given != fitted:
            raise TypeError(f"x holds {given}, but this fit needs {fitted}")

        with np.errstate(over="ignore"):  # far beyond the data, which is the same as at its end
            return np.asarray(_offsets(x, self.origin) / self.unit)


def read_x(x: ArrayLike) -> Array:
    """Return x as an array of finite numbers, dates or durations."""
    values = foreign.read(x, "x")
    if not checks.is_chunked(values):
        values = foreign.as_numpy(values, "x")
        if values.size and isinstance(values.flat[0], datetime.date | datetime.timedelta):
            values = np.reshape([_as_numpy_time(item) for item in values.flat], values.shape)
        if values.dtype.kind in KINDS_OF_TIME:
            missing = np.isnat(values) | np.ma.getmaskarray(values)
            if missing.any():
                raise ValueError(f"x has a missing time at index {np.argmax(missing)}")
            return np.asarray(values)

    numbers = checks.in_memory(values, "x")
    checks.require_finite(numbers, "x")
    return numbers


def _as_numpy_time(item: datetime.date | datetime.timedelta) -> np.datetime64 | np.timedelta64:
    """Return one of Python's or pandas' dates or durations as NumPy's, in UTC."""
    if hasattr(item, "to_numpy"):  # pandas' own, which has nanoseconds
        return item.to_numpy()  # type: ignore[no-any-return]
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item)


def _offsets(x: Array, origin: Array) -> Floats:
    """Return x − origin, rounded only once it is small. Times are in nanoseconds, whatever their own unit."""
    (whole, rest), (origin_whole, origin_rest) = _split(x), _split(origin)
    scale = NANOSECONDS_PER_SECOND if x.dtype.kind in KINDS_OF_TIME else 1
    return np.asarray((whole - origin_whole) * scale + (rest - origin_rest))


def _split(x: Array) -> tuple[Floats, Floats]:
    """Return each x in two exact parts. Those of a time are its whole seconds, and the nanoseconds that remain."""
    if x.dtype.kind not in KINDS_OF_TIME:
        rest = np.fmod(x, HALF_WORD)
        return (x - rest).astype(np.float64), rest.astype(np.float64)
    seconds = x.astype(f"{x.dtype.kind}8[s]")
    in_months = np.datetime_data(x.dtype)[0] in ("M", "Y")  # which NumPy will not subtract seconds from
    nanoseconds = np.zeros(x.shape) if in_months else (x - seconds) / np.timedelta64(1, "ns")
    return seconds.astype(np.int64).astype(np.float64), nanoseconds


class SortedData:
    """The rows in order of x, in groups of tied x. Order within a group means nothing."""

    def __init__(self, x: Floats, y: Floats) -> None:
        order = np.argsort(x)
        self.x = x[order]
        self.count = x.size
        self.starts = np.flatnonzero(np.append(True, np.diff(self.x) != 0))  # of the groups
        self.sizes = np.diff(self.starts, append=x.size)
        self.distinct_x = self.x[self.starts]
        self.tie_freedom = x.size - self.starts.size  # the degrees of freedom within the groups
        # Ties are sorted by y, so that not even rounding depends on the order of the rows.
        self.y = y[np.lexsort((y, x)) if self.tie_freedom else order]

    def without_copies(self) -> Self:
        """Keep one row for each x, if tied rows always agree exactly although neighbouring x mostly differ.

        Independent noise would part the tied rows too, so they are copies. The mean at each x stays as it is.
        """
        y = self.y[self.starts]
        always_agree = self.tie_freedom and np.array_equal(self.y, y.repeat(self.sizes))
        return type(self)(self.distinct_x, y) if always_agree and np.count_nonzero(np.diff(y)) > y.size / 2 else self

    def group_means(self, values: Floats) -> Floats:
        """Return the mean of each group, given a value for each row."""
        return np.asarray(np.add.reduceat(values, self.starts) / self.sizes)


class NoiseLevel(NamedTuple):
    sigma: float  # its root mean square over the rows
    freedom: float  # the estimate's degrees of freedom; infinite if sigma was given
    relative: Floats | None = None  # each row's variance over sigma², if that varies


def estimate_noise(data: SortedData, values: Floats) -> NoiseLevel:
    """Estimate sigma from the scatter of `values` at tied x and, if ties are few, their highest frequencies."""
    means = data.group_means(values)
    squares = np.sum((values - means.repeat(data.sizes)) ** 2)
    freedom = data.tie_freedom
    if freedom < means.size:
        highest = scipy.fft.dct(means, norm="ortho")[1:][-max(int(NOISY_SHARE * means.size), 1) :]
        squares += np.sum(highest**2) / np.mean(1 / data.sizes)
        freedom += highest.size

    if not freedom:
        raise ValueError("one point cannot show its own noise: give sigma")
    return NoiseLevel(math.sqrt(squares / freedom), freedom)


def with_steps(noise: NoiseLevel, data: SortedData, values: Floats) -> NoiseLevel:
    """Fit the noise's variance as a step function of x. Where it has no clear step, return `noise` as it is.

    This uses differences between neighbours, since a fit that has followed the noise leaves none in its residuals.
    """
    if not noise.sigma or data.starts.size < 2:
        return noise
    means = data.group_means(values)
    scatter = np.add.reduceat((values - means.repeat(data.sizes)) ** 2, data.starts)
    spectrum = scipy.fft.dct(means)
    spectrum[: int(SMOOTH_SHARE * means.size)] = 0
    differences = np.diff(scipy.fft.idct(spectrum)) ** 2 / (1 / data.sizes[1:] + 1 / data.sizes[:-1])
    either_side = np.convolve(np.pad(differences, 1, "edge"), [0.5, 0.5], "valid")
    squares = (scatter + either_side) / noise.sigma**2 + NEGLIGIBLE_VARIANCE * data.sizes

    counts = np.append(data.starts, data.count)
    totals = np.append(0, np.cumsum(squares))
    bin_count = min(data.count // FEWEST_ROWS_IN_BIN, MOST_BINS)
    bins = np.unique(np.searchsorted(counts, np.linspace(0, data.count, bin_count + 1)))
    steps = bins[_change_points(counts[bins], totals[bins], STEP_PENALTY * math.log(data.count))]
    if steps.size <= 2:
        return noise

    # A variance from few rows is uncertain. With n − 2 for n, it is that of Student's t.
    sizes = np.diff(counts[steps])
    variances = np.diff(totals[steps]) / np.maximum(sizes - 2, 1)
    return noise._replace(relative=variances.repeat(sizes))


def _change_points(counts: Integers, totals: Floats, penalty: float) -> list[int]:
    """Return the edges, with both ends, of the stretches of equal variance that best explain some squares.

    `counts` and `totals` are cumulative. This is optimal partitioning: a stretch costs −2 log likelihood and `penalty`.
    """
    least_costs = np.zeros(counts.size)
    last_starts = np.zeros(counts.size, int)
    for stop in range(1, counts.size):
        sizes = counts[stop] - counts[:stop]
        costs = least_costs[:stop] + sizes * np.log((totals[stop] - totals[:stop]) / sizes) + penalty
        last_starts[stop] = np.argmin(costs)
        least_costs[stop] = costs.min()

    edges = [counts.size - 1]
    while edges[-1]:
        edges.append(int(last_starts[edges[-1]]))
    return edges[::-1]
