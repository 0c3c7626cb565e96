"""As much of CuPy as we use, on NumPy. It is as strict as CuPy: arrays never cross to or from the host unasked."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_names = str.split

# Each of these is also CuPy's, which a test checks where CuPy is installed.
METHODS = _names("""
    T all any argmax argmin argsort astype clip copy dtype fill imag item itemsize max mean min nbytes ndim nonzero
    ravel real repeat reshape shape size sort squeeze strides sum swapaxes take tolist transpose view
""")
FUNCTIONS = _names("""
    abs arange argsort array_split ascontiguousarray atleast_1d broadcast_to clip concatenate copyto count_nonzero diff
    einsum empty empty_like expand_dims flatnonzero full isfinite isnan matmul max maximum may_share_memory minimum
    moveaxis ndim nonzero ones ones_like pad reshape searchsorted shape size sort split sqrt square stack sum take
    take_along_axis tensordot transpose where zeros zeros_like
""")

DEVICES = 2


class _Current(threading.local):
    device = 0
    stream = None


current = _Current()
free_bytes = float("inf")


def _unwrapped(value, indexing=False):
    if isinstance(value, ndarray):
        assert value.device.id == current.device or indexing, "an array was used while another GPU was current"
        return value.memory
    if isinstance(value, np.ndarray) and not indexing:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(item, indexing) for item in value)
    return value


def _wrapped(value, device=None):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value), device)
    return type(value)(_wrapped(item, device) for item in value) if type(value) in (list, tuple) else value


def _on_gpu(function):
    def call(*arguments, **options):
        with np.errstate(all="ignore"):
            result = function(*_unwrapped(arguments), **{name: _unwrapped(value) for name, value in options.items()})
        if function is np.empty:
            if result.nbytes > free_bytes:
                raise MemoryError(f"Out of memory allocating {result.nbytes:,} bytes")
            result[...] = np.nan if result.dtype.kind in "fc" else 77
        return bool(result) if function is np.may_share_memory else _wrapped(result)

    return call


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, memory, device=None):
        self.memory = memory
        self.device = SimpleNamespace(id=current.device if device is None else device)
        self.data = SimpleNamespace(ptr=memory.ctypes.data)
        self.flags = SimpleNamespace(**{name: getattr(memory.flags, name) for name in ("c_contiguous", "fnc")})

    def get(self):
        return self.memory.copy()

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(name)
        member = getattr(self.memory, name)
        if name in ("reshape", "transpose", "view"):  # views need no kernel, and so no current device
            return lambda *arguments: _wrapped(member(*arguments), self.device.id)
        if callable(member):
            return lambda *arguments, **options: _on_gpu(getattr(np.ndarray, name))(self, *arguments, **options)
        return _wrapped(member, self.device.id)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        assert "where" not in options
        return _on_gpu(getattr(ufunc, method))(*arguments, **options)

    def __array_function__(self, function, types, arguments, options):
        return (
            _on_gpu(function)(*arguments, **options)
            if function.__name__ in [*FUNCTIONS, *vars(fft)]
            else NotImplemented
        )

    def __getitem__(self, index):
        return _wrapped(self.memory[_unwrapped(index, indexing=True)], self.device.id)

    def __setitem__(self, index, value):
        _unwrapped(self)[_unwrapped(index, indexing=True)] = _unwrapped(value)

    def __len__(self):
        return len(self.memory)

    def __bool__(self):
        return bool(self.memory)

    def __int__(self):
        return int(self.memory)

    def __float__(self):
        return float(self.memory)


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values if dtype in (None, values.dtype) else values.astype(dtype)
    return ndarray(np.array(values, dtype))


def from_dlpack(tensor):
    return ndarray(tensor.array.memory, tensor.array.device.id)


@contextlib.contextmanager
def _current(name, value):
    before = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, before)


class Stream(contextlib.ExitStack):
    def __init__(self, non_blocking=False):
        super().__init__()
        self.ptr = id(self)
        self.waits = 0

    def __enter__(self):
        self.enter_context(_current("stream", self))
        return self

    def synchronize(self):
        self.waits += 1


NULL_STREAM = Stream()
cuda = SimpleNamespace(
    Device=lambda number: _current("device", number),
    Stream=Stream,
    get_current_stream=lambda: current.stream or NULL_STREAM,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: DEVICES, getDevice=lambda: current.device, CUDARuntimeError=RuntimeError
    ),
)
fft = SimpleNamespace(**{name: _on_gpu(getattr(np.fft, name)) for name in ("fft", "irfft", "rfft")})
globals().update({name: _on_gpu(getattr(np, name)) for name in FUNCTIONS})
