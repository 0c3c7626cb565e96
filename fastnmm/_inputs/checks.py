"""Argument checks. What passes them is safe to hand to a kernel."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from fastnmm._engine.blocks import CONVERTED, FLOAT32, FLOAT64, Array, Rows, cut, working_dtype

Data = Any  # a NumPy or a Dask array
Parameter = Any  # a float, or an array with as many dimensions as the data


def is_chunked(value: Any) -> bool:
    return type(value).__module__.startswith(("dask.", "zarr.")) and hasattr(value, "chunks")


def numeric_dtype(dtype: np.dtype[Any], name: str, complex_ok: bool = False) -> None:
    if dtype.kind == "c" and not complex_ok:
        raise TypeError(f"{name} must be real, not complex")
    if dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not {dtype}")
    if dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(f"{name} is long double, which would lose digits here; convert it to double precision first")


def split_mask(value: Any, name: str) -> tuple[Array, Array | None]:
    """The values as a plain array, and their mask if any is masked."""
    try:
        if isinstance(value, list | tuple) and any(isinstance(item, np.ma.MaskedArray) for item in value):
            value = np.ma.stack(value)
        masked = isinstance(value, np.ma.MaskedArray) and np.ma.getmask(value).any()
        return np.asarray(value), np.ma.getmaskarray(value) if masked else None
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def data(value: Any, name: str = "z", complex_ok: bool = False) -> Data:
    """A NumPy array of numbers, or a Dask array if the value is chunked. Never a copy of an array."""
    if type(value) is np.ndarray:
        if value.dtype is FLOAT64 or value.dtype is FLOAT32:
            return value
    elif is_chunked(value):
        from fastnmm._engine.chunked import as_dask

        value = as_dask(value, name)
    else:
        value, mask = split_mask(value, name)
        if mask is not None:
            raise ValueError(f"{name} has masked entries; drop or fill them first, with .compressed() or .filled()")
    numeric_dtype(value.dtype, name, complex_ok)
    return value


def in_memory(value: Any, name: str) -> Array:
    if is_chunked(value):
        raise TypeError(f"{name} is chunked, and this needs all of it at once; if it fits, pass numpy.asarray({name})")
    array: Array = data(value, name)
    return array


def finite_floats(value: Any, name: str, ndim: int | None = None) -> Array:
    """A float64 array, for the functions that work on small data."""
    array = in_memory(value, name).astype(np.float64, copy=False)
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D, not of shape {array.shape}")
    require_finite(array, name)
    return array


def first_not_finite(array: Array) -> tuple[int, ...] | None:
    rows = Rows(array, max(array.size, 1), working_dtype(array.dtype))
    for span in cut((0, array.size), rows.width, CONVERTED, CONVERTED):
        finite = np.isfinite(rows.read(span))
        if not finite.all():
            return tuple(map(int, np.unravel_index(span[0] + finite.argmin(), array.shape)))
    return None


def require_finite(array: Data, name: str = "z") -> None:
    """Costs a pass, so on large data it is called only after a kernel has met something that is not finite."""
    if isinstance(array, np.ndarray):
        index = first_not_finite(array)
    else:
        from fastnmm._engine import chunked

        index = chunked.first_not_finite(array)
    if index is not None:
        raise ValueError(f"{name} has a NaN or an infinity at index {index[0] if len(index) == 1 else index}")


def _within(low: float, high: float, name: str, signed: bool, infinite: bool) -> None:
    if not (low > -math.inf if signed else low >= 0) or not (infinite or high < math.inf):
        wanted = "finite" if signed else "at least 0" if infinite else "finite and at least 0"
        raise ValueError(f"{name} must be {wanted}, not {high if high == math.inf and not infinite else low}")


def number(value: Any, name: str, *, signed: bool = False, infinite: bool = False) -> float:
    """A float that is at least 0 and finite, unless it may be `signed` or `infinite`."""
    if type(value) is not float and type(value) is not int:
        array = np.asarray(data(value, name))
        if array.ndim:
            raise ValueError(f"{name} must be one number, not an array of shape {array.shape}")
    result = float(value)
    if not 0 <= result < math.inf:
        _within(result, result, name, signed, infinite)
    return result


def values(array: Any, name: str, signed: bool = False, infinite: bool = False) -> Array:
    """An array whose entries would all pass `number`."""
    checked = in_memory(array, name)
    if checked.size:
        _within(float(checked.min()), float(checked.max()), name, signed, infinite)
    return checked


def parameter(value: Any, name: str, z: Data, *, signed: bool = False, infinite: bool = False) -> Parameter:
    """A `number`, or an array of them that broadcasts against `z`."""
    if type(value) is float or type(value) is int:
        return number(value, name, signed=signed, infinite=infinite)
    array = data(value, name)
    if not array.ndim:
        return number(array, name, signed=signed, infinite=infinite)
    if array.ndim != z.ndim:
        raise ValueError(
            f"{name} has shape {array.shape} and the data {z.shape}: it must be one number or have as many dimensions. "
            "If it comes from a reduction along an axis, pass keepdims=True there"
        )
    if any(mine not in (1, theirs) for mine, theirs in zip(array.shape, z.shape, strict=True)):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to the data's {z.shape}")
    if is_chunked(array) and is_chunked(z):
        return array.map_blocks(values, name, signed, infinite, meta=np.empty((0,) * array.ndim, array.dtype))
    array = values(array, name, signed, infinite)
    return float(array.item()) if array.size == 1 else array


def varies_along(value: Parameter, axis: int | None) -> bool:
    """Whether a parameter has more than one entry for some vector."""
    return type(value) is not float and (axis is None or value.shape[axis] != 1)


def per_vector(value: Parameter, name: str, axis: int | None, user: str) -> Parameter:
    """A parameter with one entry for each vector, from one whose entries are equal along each."""
    if not varies_along(value, axis):
        return value
    if not value.size:
        return 0.0
    low, high = (np.asarray(extreme(axis=axis, keepdims=True)) for extreme in (value.min, value.max))
    if (low != high).any():
        raise ValueError(f"{user} needs one {name} for each vector, but {name} varies along one")
    return float(low.item()) if low.size == 1 else low


def axis(value: Any, ndim: int, name: str = "axis") -> int | None:
    """An axis counted from 0, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, or a dimension's name for a DataArray, not {value!r}")
    if not -ndim <= value < ndim:
        raise ValueError(f"{name} {value} is out of range for data with {ndim} dimensions")
    return operator.index(value) % ndim


def count(value: Any, name: str, least: int = 0) -> int:
    """A whole number, which may be written as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not (least <= value < math.inf and value == math.floor(value)):  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
    return int(math.floor(value))  # noqa: RUF046


def shape(size: Any) -> tuple[int, ...]:
    if size is None:
        return ()
    return tuple(count(length, "size") for length in (size if np.iterable(size) else [size]))


def choice(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be something that numpy.random.default_rng takes: {error}") from None


def _same_elements(first: Array, second: Array) -> bool:
    return first.__array_interface__["data"][0] == second.__array_interface__["data"][0] and (
        (first.shape, first.strides, first.itemsize) == (second.shape, second.strides, second.itemsize)
    )


def output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Any, in_place: bool = True) -> Array:
    """`out` as a plain array. It may be one of the inputs if `in_place`, but not overlap them in any other way."""
    if not isinstance(out, np.ndarray) or (type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray)):
        raise TypeError(f"out must be a plain NumPy array or a memory map, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype != dtype and not np.can_cast(dtype, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the result's {dtype}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    for array in inputs:
        if not isinstance(array, np.ndarray) or (in_place and array is out):
            continue
        if np.shares_memory(out, array) and not (in_place and _same_elements(out, array)):
            raise ValueError(f"out overlaps the input{' without being the input itself' if in_place else ''}")
    return np.asarray(out)
