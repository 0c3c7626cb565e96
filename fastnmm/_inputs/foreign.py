"""The one place that recognises other libraries' arrays, reads their values, and gives them back on a GPU.

`numpy.asarray` takes them all, but drops masks and units, and gets some nulls and dates wrong, in silence. A class is
known by its name, so no library is imported before the user has imported it. To add one, write a reader and list it in
`READERS`.
"""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import gpu
from fastnmm._types import Array

Reader = Callable[[Any, str], Any]  # takes an argument and its name

LABELLED = ("pandas.Series", "pandas.DataFrame", "xarray.DataArray")
CUPY, TORCH, JAX = "cupy.ndarray", "torch.Tensor", "jaxlib.ArrayImpl"


@functools.cache
def _kind_of_class(cls: type) -> str | None:
    """Return the key in `READERS` for a class or its nearest base, or None."""
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((name for name in names if name in READERS), None)


def kind_of(value: Any) -> str | None:
    """Return the name of a foreign array's class, such as "pandas.Series", or None for any other value."""
    return _kind_of_class(value.__class__)


def is_labelled(value: object) -> bool:
    """Return whether a value has labels along its axes."""
    return kind_of(value) in LABELLED


def lies_on_gpu(value: Any) -> bool:
    """Return whether a value is a CuPy array, or one of PyTorch's or JAX's on a CUDA GPU."""
    kind = kind_of(value)
    if kind == JAX:  # which may also belong to a GPU, and lie in the host's pinned memory
        return value.sharding.memory_kind == "device" and any(device.platform == "gpu" for device in value.devices())
    return kind == CUPY or (kind == TORCH and value.is_cuda)


@contextlib.contextmanager
def writing_to(out: Any) -> Iterator[Any]:
    """Yield what our kernels write to in place of `out`, which for a tensor on a GPU is CuPy's view of it."""
    if kind_of(out) == JAX:
        raise TypeError("out cannot be a JAX array, which must not be changed")
    if kind_of(out) != TORCH or not out.is_cuda:
        yield out
        return
    if out.is_neg() or out.is_conj():
        raise ValueError("out is a negated or conjugated view of a tensor, which cannot be written to here")
    view = read(out, "out")
    try:
        yield view
    finally:
        sys.modules["torch"].autograd.graph.increment_version(out)  # or autograd would trust the values that it saved
        with gpu.using(gpu.device_of(view)):
            gpu.finish()


def read(value: Any, name: str) -> Any:
    """Return a foreign array as a NumPy array, with NaN for nulls, and without a copy if that can be done.

    What has a mask gives a `numpy.ma` array, what is chunked stays so, and what lies on a GPU gives a CuPy array. Lists
    that hold foreign arrays are stacked. Any other value comes back as it is.
    """
    if kind := kind_of(value):
        if unit := unit_of(value):
            raise TypeError(
                f"{name} is in units of {unit}, which would be ignored here: pass plain numbers, with one unit for the "
                "data and all that is measured like it"
            )
        return READERS[kind](value, name)
    if not _holds_foreign_arrays(value):
        return value

    items = [as_numpy(item, name) for item in value]
    if len({item.shape for item in items}) > 1:
        raise ValueError(f"{name} is not an array: its items have different shapes")
    has_mask = any(isinstance(item, np.ma.MaskedArray) for item in items)
    return np.ma.stack(items) if has_mask else np.stack(items)


def as_numpy(value: Any, name: str) -> Array:
    """Return any array-like as a NumPy array, which may be masked. One on a GPU is copied to the host."""
    values = gpu.to_host(read(value, name))
    try:
        array: Array = np.asanyarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    return array


def _holds_foreign_arrays(value: Any) -> bool:
    """Return whether a value is a list or a tuple with a foreign array at any depth."""
    if not isinstance(value, list | tuple):
        return False
    classes = set(map(type, value))
    if any(map(_kind_of_class, classes)):
        return True
    is_nested = any(issubclass(cls, list | tuple) for cls in classes)
    return is_nested and any(map(_holds_foreign_arrays, value))


def unit_of(value: Any) -> Any:
    """Return a quantity's physical unit, or None if the value is plain numbers."""
    kind = kind_of(value)
    if kind == "pint.PlainQuantity":
        return value.units if dict(value.unit_items()) else None
    if kind and kind.startswith("astropy."):
        unit = getattr(value, "unit", None)
        return unit if str(unit or "") else None
    return None


def without_unit(value: Any) -> Any:
    """Return a quantity's numbers, in its own unit and with any mask."""
    return READERS[str(kind_of(value))](value, "")


def _read_as_it_is(array: Any, name: str) -> Any:
    """Return an array that the checks and the engine understand."""
    return array


@functools.cache
def _tensor_memory(cupy: Any) -> type:
    class TensorMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
        """The storage of a tensor. Results that are made beside it come from PyTorch's allocator, too."""

        tensor: Any

        def allocate(self, size: int) -> Any:
            return _torch_view(self.tensor.new_empty(size, dtype=sys.modules["torch"].uint8)).data

    return TensorMemory


def _torch_view(tensor: Any) -> Array:
    """Return CuPy's view of a tensor. DLPack makes our stream wait for the work that fills it."""
    cupy = gpu.cupy()
    view: Array = cupy.from_dlpack(tensor)
    if not view.size:
        return view
    storage = tensor.untyped_storage()
    memory = _tensor_memory(cupy)(storage.data_ptr(), storage.nbytes(), tensor, tensor.device.index)
    memory.tensor = tensor
    start = cupy.cuda.MemoryPointer(memory, tensor.data_ptr() - storage.data_ptr())
    return cupy.ndarray(view.shape, view.dtype, start, view.strides)  # type: ignore[no-any-return]


class Origin(NamedTuple):
    """The kind of array that the data came as, and its GPU. A fit keeps this for its later results."""

    kind: str | None
    device: gpu.Device

    def wrap(self, values: Array) -> Any:
        """Return values as that kind of array, on that GPU. Unless it is CuPy's, they are ready to be read."""
        with gpu.using(self.device):
            array = gpu.to_gpu(values)
            if self.kind == CUPY:
                return array
            gpu.finish()
            if self.kind == TORCH:
                return _as_tensor(array)
            return importlib.import_module("jax.dlpack").from_dlpack(array)


def _as_tensor(array: Any) -> Any:
    """Return a tensor that PyTorch's allocator owns, so that `record_stream` and `empty_cache` apply to it."""
    torch = sys.modules["torch"]
    view = torch.from_dlpack(array)
    if not hasattr(array.data.mem, "tensor"):
        owned = view.clone()
        torch.cuda.current_stream(owned.device).synchronize()  # CuPy may reuse the array's memory at once
        return owned
    storage = array.data.mem.tensor.untyped_storage()
    offset = (array.data.ptr - storage.data_ptr()) // array.itemsize
    return view.new_empty(0).set_(storage, offset, view.shape, view.stride())


def _read_torch(tensor: Any, name: str) -> Any:
    """Return a view of a tensor, or a copy if its negation or conjugation is still to be carried out."""
    if tensor.requires_grad:
        raise ValueError(f"{name} needs gradients, which would be lost here: pass {name}.detach()")
    tensor = tensor.resolve_conj().resolve_neg()
    return _torch_view(tensor) if tensor.is_cuda else np.asarray(tensor)


def _read_jax(array: Any, name: str) -> Any:
    """Return a view of a JAX array. On a GPU, DLPack makes our stream wait for the work that fills it."""
    return gpu.cupy().from_dlpack(array) if lies_on_gpu(array) else np.asarray(array)


def _read_dask(array: Any, name: str) -> Any:
    """Return a Dask array whose chunks are NumPy's."""
    if kind_of(array._meta) in (None, "numpy.MaskedArray"):
        return array
    return array.map_blocks(as_numpy, name, meta=as_numpy(array._meta, name))


def _read_xarray(array: Any, name: str) -> Any:
    """Return a DataArray's values. Those in a chunked store stay there, if Dask is installed to read them."""
    is_in_store = array.chunks is None and not array.variable._in_memory and array.encoding.get("preferred_chunks")
    if is_in_store and importlib.util.find_spec("dask"):
        array = array.chunk(dict.fromkeys(array.dims, "auto"))
    return read(array.data, name)


def _read_astropy(array: Any, name: str) -> Array:
    """Return the values of a Quantity, a Masked array, a table's column or an NDData, with any mask."""
    values = np.asarray(array.data if kind_of(array) == "astropy.NDData" else array)
    mask = getattr(array, "mask", None)
    return values if mask is None else np.ma.masked_array(values, mask)


def _read_arrow(column: Any, name: str) -> Array:
    """Return an Arrow column's values."""
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):  # left to Arrow, a null in a chunked one takes another row's value
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type) or (pa.types.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    return np.asarray(column)


def _read_polars(column: Any, name: str) -> Array:
    """Return a Polars Series' values."""
    import polars as pl

    if column.dtype == pl.Struct:
        return _read_table(column.struct.unnest(), name)
    if column.dtype in (pl.Decimal, pl.Int128) or (column.dtype == pl.Boolean and column.null_count()):
        column = column.cast(pl.Float64)
    return np.asarray(column)


def _read_table(table: Any, name: str) -> Array:
    """Return columns of numbers side by side. Left to Polars, dates beside numbers would become numbers."""
    if str(kind_of(table)).startswith("pyarrow."):
        columns = zip(table.column_names, table.columns, strict=True)
    else:
        columns = table.items() if is_labelled(table) else table.to_dict().items()
    titled = [(title, read(column, name)) for title, column in columns]
    _require_numbers(((title, array.dtype) for title, array in titled), name)
    return np.column_stack([array for _, array in titled]) if titled else np.empty((len(table), 0))


def _require_numbers(columns: Iterable[tuple[Any, Any]], name: str) -> None:
    """Raise unless each column, given by its title and dtype, holds numbers."""
    for title, dtype in columns:
        if numpy_dtype(dtype).kind not in "biufc":
            raise TypeError(f"{name} must hold numbers, but its column {title!r} holds {dtype}")


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the NumPy dtype for one of pandas', NA aside. It is `object` for what is neither a number nor a time."""
    if isinstance(dtype, np.dtype):
        return dtype

    import pandas as pd

    if isinstance(dtype, pd.CategoricalDtype):
        return numpy_dtype(dtype.categories.dtype)
    if isinstance(dtype, pd.SparseDtype):
        return numpy_dtype(dtype.subtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return numpy_dtype(dtype.base)
    if isinstance(dtype, pd.ArrowDtype):
        dtype = _decoded(dtype)

    plain: np.dtype[Any] = np.dtype(getattr(dtype, "numpy_dtype", object))
    is_decimal = plain.kind == "O" and pd.api.types.is_numeric_dtype(dtype)
    return np.dtype(np.float64) if is_decimal else plain


def _decoded(dtype: Any) -> Any:
    """Return the dtype of the values that one of pandas' Arrow dtypes holds, if it is dictionary-encoded."""
    import pandas as pd
    import pyarrow as pa

    return pd.ArrowDtype(dtype.pyarrow_dtype.value_type) if pa.types.is_dictionary(dtype.pyarrow_dtype) else dtype


def _read_pandas(column: Any, name: str) -> Array:
    """Return the values of a Series, an Index or an extension array."""
    import pandas as pd

    dtype = numpy_dtype(column.dtype)
    if isinstance(column.dtype, pd.ArrowDtype):
        column = column.astype(_decoded(column.dtype))
    if dtype.kind in "mM":
        return np.asarray(column.to_numpy(dtype, na_value=np.array("NaT", dtype)[()]))
    if dtype.kind == "O" or isinstance(column.dtype, np.dtype) or not np.any(pd.isna(column)):
        return np.asarray(column.to_numpy(dtype))
    return np.asarray(column.astype(np.result_type(dtype, np.float32)))


def _read_pandas_frame(frame: Any, name: str) -> Array:
    """Return a pandas frame as a matrix, which is a view if its columns share one NumPy dtype."""
    dtypes = set(frame.dtypes)
    if dtypes and all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in dtypes):
        return np.asarray(frame.to_numpy(np.result_type(*dtypes)))
    _require_numbers(frame.dtypes.items(), name)
    return _read_table(frame, name)


READERS: dict[str, Reader] = {
    "numpy.MaskedArray": _read_as_it_is,
    "zarr.Array": _read_as_it_is,
    CUPY: _read_as_it_is,
    TORCH: _read_torch,
    JAX: _read_jax,
    "dask.Array": _read_dask,
    "xarray.DataArray": _read_xarray,
    "pandas.Series": _read_pandas,
    "pandas.Index": _read_pandas,
    "pandas.ExtensionArray": _read_pandas,
    "pandas.DataFrame": _read_pandas_frame,
    "pyarrow.Array": _read_arrow,
    "pyarrow.ChunkedArray": _read_arrow,
    "pyarrow.RecordBatch": _read_table,
    "pyarrow.Table": _read_table,
    "polars.Series": _read_polars,
    "polars.DataFrame": _read_table,
    "astropy.Quantity": _read_astropy,
    "astropy.Masked": _read_astropy,
    "astropy.BaseColumn": _read_astropy,
    "astropy.NDData": _read_astropy,
    "pint.PlainQuantity": lambda quantity, name: read(quantity.magnitude, name),  # which may be any kind of array
}
