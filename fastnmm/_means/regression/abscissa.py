"""x as float64 of moderate size, whether it came as floats, as integers beyond 2⁵³, or as dates or durations."""

import datetime
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastnmm._inputs import checks
from fastnmm._inputs.units import unit_of_largest

Floats = NDArray[np.float64]

KINDS_OF_TIME = {"M": "dates", "m": "durations"}
NANOSECONDS_PER_SECOND = 1e9
HALF_WORD = 32  # bits: each half of a 64-bit integer is exact in float64


@dataclass(frozen=True, eq=False)
class Abscissa:
    """A map from the user's x to positions. Integers and times lose no digits: their origin is taken off first."""

    origin: NDArray[Any]
    unit: float

    @classmethod
    def of(cls, x: NDArray[Any]) -> Self:
        origin = np.zeros(()) if x.dtype.kind in "fb" else np.asarray(x.min())
        return cls(origin, unit_of_largest(_offsets(x, origin)).item())

    @classmethod
    def identity(cls) -> Self:
        return cls(np.zeros(()), 1.0)

    def positions(self, x: NDArray[Any]) -> Floats:
        given = KINDS_OF_TIME.get(x.dtype.kind, "numbers")
        fitted = KINDS_OF_TIME.get(self.origin.dtype.kind, "numbers")
        if given != fitted and x.size:
            raise TypeError(f"x holds {given}, but this fit needs {fitted}")
        if not x.size:
            return np.empty(x.shape)

        with np.errstate(over="ignore"):  # far beyond the data, which is the same as at its end
            return np.asarray(_offsets(x, self.origin) / self.unit)


def read_x(x: Any) -> NDArray[Any]:
    """A checked array of finite numbers, dates or durations."""
    if _holds_time_objects(x):
        x = np.reshape([_as_numpy_time(item) for item in np.ravel(x)], np.shape(x))

    if _first_item(x).dtype.kind in KINDS_OF_TIME:
        missing = np.isnat(x) | np.ma.getmaskarray(x)
        if missing.any():
            raise ValueError(f"x has a missing time at index {np.argmax(missing)}")
        return np.asarray(x)

    numbers: NDArray[Any] = checks.in_memory(x, "x")
    checks.require_finite(numbers, "x")
    return numbers


def _first_item(x: Any) -> NDArray[Any]:
    """As an array, to show x's type without converting all of it before the checks have seen it."""
    while isinstance(x, list | tuple) and x:
        x = x[0]
    return np.asarray(x).ravel()[:1] if isinstance(x, np.ndarray) or not hasattr(x, "chunks") else np.empty(0)


def _holds_time_objects(x: Any) -> bool:
    first = _first_item(x)
    return first.dtype.kind == "O" and first.size > 0 and isinstance(first[0], datetime.date | datetime.timedelta)


def _as_numpy_time(item: Any) -> Any:
    if hasattr(item, "to_numpy"):  # pandas' own, which has nanoseconds
        return item.to_numpy()
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item)


def _offsets(x: NDArray[Any], origin: NDArray[Any]) -> Floats:
    """x − origin, rounded only once it is small. Times are in nanoseconds, whatever their own unit."""
    if x.dtype.kind in KINDS_OF_TIME:
        seconds, nanoseconds = _split_time(x)
        origin_seconds, origin_nanoseconds = _split_time(origin)
        return np.asarray((seconds - origin_seconds) * NANOSECONDS_PER_SECOND + (nanoseconds - origin_nanoseconds))

    if x.dtype.kind in "iu" and origin.dtype.kind in "iu":
        high, low = _split_integer(x)
        origin_high, origin_low = _split_integer(origin)
        return np.asarray((high - origin_high) * 2.0**HALF_WORD + (low - origin_low))

    return np.asarray(x.astype(np.float64) - origin.astype(np.float64))


def _split_time(times: NDArray[Any]) -> tuple[Floats, Floats]:
    seconds = times.astype(f"{times.dtype.kind}8[s]")
    in_months = np.datetime_data(times.dtype)[0] in ("M", "Y")  # which NumPy will not subtract seconds from
    nanoseconds = np.zeros(times.shape) if in_months else (times - seconds) / np.timedelta64(1, "ns")
    return seconds.astype(np.int64).astype(np.float64), nanoseconds


def _split_integer(integers: NDArray[Any]) -> tuple[Floats, Floats]:
    high, low = np.divmod(integers.astype(f"{integers.dtype.kind}8"), 2**HALF_WORD)
    return high.astype(np.float64), low.astype(np.float64)
