"""The data of a regression: numbers, dates or durations as floats near 1, and the rows in order of x."""

import datetime
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks, foreign
from fastnmm._means.squares import unit_of_largest
from fastnmm._types import Array, Floats, Integers

KINDS_OF_TIME = {"M": "dates", "m": "durations"}
NANOSECONDS_PER_SECOND = 1e9
HALF_WORD = 32  # bits: each half of a 64-bit integer is exact in float64


@dataclass(frozen=True, eq=False)
class Abscissa:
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
    if x.dtype.kind in KINDS_OF_TIME:
        seconds, nanoseconds = _split_time(x)
        origin_seconds, origin_nanoseconds = _split_time(origin)
        return np.asarray((seconds - origin_seconds) * NANOSECONDS_PER_SECOND + (nanoseconds - origin_nanoseconds))

    if x.dtype.kind in "iu" and origin.dtype.kind in "iu":
        high, low = _split_integer(x)
        origin_high, origin_low = _split_integer(origin)
        return np.asarray((high - origin_high) * 2.0**HALF_WORD + (low - origin_low))

    return np.asarray(x.astype(np.float64) - origin.astype(np.float64))


def _split_time(times: Array) -> tuple[Floats, Floats]:
    """Return the whole seconds of each time, and the nanoseconds that remain."""
    seconds = times.astype(f"{times.dtype.kind}8[s]")
    in_months = np.datetime_data(times.dtype)[0] in ("M", "Y")  # which NumPy will not subtract seconds from
    nanoseconds = np.zeros(times.shape) if in_months else (times - seconds) / np.timedelta64(1, "ns")
    return seconds.astype(np.int64).astype(np.float64), nanoseconds


def _split_integer(integers: Array) -> tuple[Floats, Floats]:
    """Return the high and the low half of each integer."""
    high, low = np.divmod(integers.astype(f"{integers.dtype.kind}8"), 2**HALF_WORD)
    return high.astype(np.float64), low.astype(np.float64)


@dataclass(frozen=True, eq=False)
class SortedData:
    """The rows in order of x, in groups of tied x. Order within a group means nothing."""

    x: Floats
    y: Floats
    starts: Integers  # of the groups
    sizes: Integers

    @classmethod
    def of(cls, x: Floats, y: Floats) -> Self:
        """Return the rows sorted and grouped."""
        order = np.argsort(x)
        starts = np.flatnonzero(np.append(True, np.diff(x[order]) != 0))
        if starts.size < x.size:
            order = np.lexsort((y, x))  # by y too, so that not even rounding depends on the order of the rows
        return cls(x[order], y[order], starts, np.diff(starts, append=x.size))

    def without_copies(self) -> Self:
        """Keep one row for each x, if tied rows always agree exactly although neighbouring x mostly differ.

        Independent noise would part the tied rows too, so they are copies. The mean at each x stays as it is.
        """
        y = self.y[self.starts]
        if np.array_equal(self.y, y.repeat(self.sizes)) and np.count_nonzero(np.diff(y)) > y.size / 2:
            return type(self)(self.distinct_x, y, np.arange(y.size), np.ones_like(self.sizes))
        return self

    @property
    def count(self) -> int:
        return self.x.size

    @property
    def distinct_x(self) -> Floats:
        return self.x[self.starts]

    @property
    def tie_freedom(self) -> int:
        """Return the degrees of freedom within the groups."""
        return self.count - self.starts.size

    def group_means(self, values: Floats) -> Floats:
        """Return the mean of each group, given a value for each row."""
        return np.asarray(np.add.reduceat(values, self.starts) / self.sizes)
