"""Argument checks. What passes them is safe to hand to the engine."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from fastnmm._engine import chunked, gpu
from fastnmm._engine.blocks import first_not_finite as first_not_finite
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.chunked import Data as Data
from fastnmm._engine.chunked import is_chunked as is_chunked
from fastnmm._engine.operands import Operand
from fastnmm._engine.outputs import output as output
from fastnmm._engine.tasks import check_workers, extremes
from fastnmm._engine.vectors import Vectors, vectors_of
from fastnmm._inputs import foreign
from fastnmm._types import Array


def numeric_dtype(dtype: np.dtype[Any], name: str, complex_ok: bool = False) -> None:
    """Raise unless a dtype holds numbers that we can work on without losing digits."""
    if dtype.kind == "c" and not complex_ok:
        raise TypeError(f"{name} must be real, not complex")
    if dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not {dtype}")
    if dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(f"{name} is long double, which would lose digits here; convert it to double precision first")


def split_mask(value: Any, name: str) -> tuple[Array, Array | None]:
    """Return the values as a plain array, and their mask if any is masked."""
    array = foreign.as_numpy(value, name)
    masked = isinstance(array, np.ma.MaskedArray) and np.ma.getmask(array).any()
    return np.asarray(array), np.ma.getmaskarray(array) if masked else None


def _filled_with_nan(array: Array) -> Array:
    """Return floats, with NaN for masked entries."""
    return np.ma.filled(array.astype(working_dtype(array.dtype), copy=False), np.nan)


def masked_as_nan(value: Any, name: str) -> Data:
    """Return `data`, with NaN for masked entries. Only an array that has some is copied."""
    if foreign.lies_on_gpu(value):
        return data_in_place(value, name)
    if not is_chunked(value):
        values, mask = split_mask(value, name)
        array = data(values, name)
        return array if mask is None else _filled_with_nan(np.ma.masked_array(array, mask))
    lazy: chunked.DaskArray = data(value, name)
    return lazy.map_blocks(_filled_with_nan, meta=np.empty((0,) * lazy.ndim, working_dtype(lazy.dtype)))


def data(value: Any, name: str = "z", complex_ok: bool = False) -> Data:
    """Return a NumPy array of numbers, or a Dask array if the value is chunked. A NumPy array is not copied."""
    if type(value) is not np.ndarray:
        value = foreign.read(value, name)
        if is_chunked(value):
            value = chunked.as_dask(value, name)
        else:
            value = chunked.unmasked(foreign.as_numpy(value, name), name)
    numeric_dtype(value.dtype, name, complex_ok)
    return value


def data_in_place(value: Any, name: str = "z", complex_ok: bool = False) -> Data:
    """Return what `data` does, but leave an array that lies on a GPU there."""
    if type(value) is not np.ndarray and gpu.is_on_gpu(value := foreign.read(value, name)):
        numeric_dtype(value.dtype, name, complex_ok)
        return value
    return data(value, name, complex_ok)


def vectors(value: Any, along: Any, workers: Any, name: str = "z", complex_ok: bool = False) -> Vectors:
    """Return the data of a call as vectors along an axis, on the back end that suits it."""
    array = data_in_place(value, name, complex_ok)
    if along is not None:
        along = axis(along, array.ndim)
    if workers is not None:
        check_workers(workers)
    return vectors_of(array, along, workers, name)


def in_memory(value: Any, name: str) -> Array:
    """Return a NumPy array of numbers, and refuse a chunked one."""
    if is_chunked(value):
        raise TypeError(f"{name} is chunked, and this needs all of it at once; if it fits, pass numpy.asarray({name})")
    return data(value, name)


def finite_floats(value: Any, name: str, ndim: int | None = None) -> Array:
    """Return a finite float64 array, for the functions that work on small data."""
    array = in_memory(value, name).astype(np.float64, copy=False)
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D, not of shape {array.shape}")
    require_finite(array, name)
    return array


def require_finite(array: Data, name: str = "z") -> None:
    """Raise if any value is NaN or infinite, and say where the first is."""
    vectors_of(array if is_chunked(array) else np.asarray(array), None, None, name).require_finite()


def _within(low: float, high: float, name: str, signed: bool, infinite: bool) -> None:
    """Raise unless the least and the greatest of some values are allowed. NaN fails either comparison."""
    low_enough = infinite or high < math.inf
    high_enough = low > -math.inf if signed else low >= 0
    if not (low_enough and high_enough):
        wanted = "finite" if signed else "at least 0" if infinite else "finite and at least 0"
        raise ValueError(f"{name} must be {wanted}, not {low if low_enough else high}")


def number(value: Any, name: str, *, signed: bool = False, infinite: bool = False) -> float:
    """Return a float that is at least 0 and finite, unless it may be `signed` or `infinite`."""
    if type(value) is not float and type(value) is not int:
        array = np.asarray(data(value, name))
        if array.ndim:
            raise ValueError(f"{name} must be one number, not an array of shape {array.shape}")
        value = array
    result = float(value)
    if not 0 <= result < math.inf:
        _within(result, result, name, signed, infinite)
    return result


def values(array: Any, name: str, signed: bool = False, infinite: bool = False) -> Array:
    """Return an array whose entries would all pass `number`."""
    return _with_values_checked(in_memory(array, name), name, signed, infinite)


def _with_values_checked(array: Array, name: str, signed: bool, infinite: bool, workers: int | None = 1) -> Array:
    if not array.size:
        return array
    least, greatest = extremes(array, workers)
    if gpu.is_on_gpu(array) and array.dtype == np.float32 and abs(least) < np.finfo(np.float32).tiny:
        array = gpu.widened(array)  # it may hold subnormals, which CuPy would take for 0
        least, greatest = extremes(array, workers)
    _within(least, greatest, name, signed, infinite)
    return array


def unchecked_parameter(value: Any, name: str, z: Data) -> Operand:
    """Return a float, or an array that broadcasts against `z` and lies where it does, whatever its values."""
    array = data_in_place(value, name)
    if not array.ndim:
        return float(array)
    if array.ndim != z.ndim:
        raise ValueError(
            f"{name} has shape {array.shape} and the data {z.shape}: it must be one number or have as many dimensions. "
            "If it comes from a reduction along an axis, pass keepdims=True there"
        )
    if any(mine not in (1, theirs) for mine, theirs in zip(array.shape, z.shape, strict=True)):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to the data's {z.shape}")
    if is_chunked(array) and is_chunked(z):
        return array  # type: ignore[no-any-return]
    if gpu.is_on_gpu(array):
        gpu.require_beside(z, array, name)
    else:
        array = in_memory(array, name)
    return float(array.item()) if array.size == 1 else gpu.beside(z, array)


def parameter(
    value: Any, name: str, z: Data, *, signed: bool = False, infinite: bool = False, workers: int | None = 1
) -> Operand:
    """Return a `number`, or an array of them that broadcasts against `z`. Chunks are checked as they are computed."""
    given = float(value) if type(value) in (float, int) else unchecked_parameter(value, name, z)
    if isinstance(given, float):
        return number(given, name, signed=signed, infinite=infinite)
    if is_chunked(given):
        return given.map_blocks(values, name, signed, infinite, meta=np.empty((0,) * given.ndim, given.dtype))  # type: ignore[no-any-return]
    return _with_values_checked(given, name, signed, infinite, workers)


def varies_along(value: Operand, axis: int | None) -> bool:
    """Return whether a parameter has more than one entry for some vector."""
    return not isinstance(value, float) and (axis is None or value.shape[axis] != 1)


def per_vector(value: Operand, name: str, axis: int | None, user: str, workers: int | None = None) -> Operand:
    """Return a parameter in memory with one entry for each vector, from one whose entries are equal along each."""
    if isinstance(value, float):
        return value
    if not varies_along(value, axis):
        return chunked.in_memory(value, workers=workers)[0]  # type: ignore[no-any-return]
    if not value.size:
        return 0.0
    extremes = value.min(axis=axis, keepdims=True), value.max(axis=axis, keepdims=True)
    low, high = chunked.in_memory(*extremes, workers=workers)
    if (low != high).any():
        raise ValueError(f"{user} needs one {name} for each vector, but {name} varies along one")
    return float(low.item()) if low.size == 1 else low


def axis(value: Any, ndim: int, name: str = "axis") -> int | None:
    """Return an axis counted from 0, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, or a dimension's name for a DataArray, not {value!r}")
    if not -ndim <= value < ndim:
        raise ValueError(f"{name} {value} is out of range for data with {ndim} dimensions")
    return operator.index(value) % ndim


def count(value: Any, name: str, least: int = 0) -> int:
    """Return a whole number, which may be written as a float."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not (least <= value < math.inf and value == math.floor(value)):  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
    return int(math.floor(value))  # noqa: RUF046


def shape(size: Any) -> tuple[int, ...]:
    """Return the shape that a `size` argument asks for."""
    if size is None:
        return ()
    if type(size) is int:
        return (count(size, "size"),)
    return tuple(count(length, "size") for length in (size if np.iterable(size) else [size]))


def choice(value: Any, name: str, choices: Collection[str]) -> None:
    """Raise unless a value is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def generator(rng: Any) -> np.random.Generator:
    """Return the generator that an `rng` argument stands for."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be something that numpy.random.default_rng takes: {error}") from None
