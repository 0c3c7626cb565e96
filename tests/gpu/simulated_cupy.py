"""As much of CuPy as we use, on NumPy. It is as strict as CuPy: arrays never cross to or from the host unasked."""

import contextlib
import ctypes
import dataclasses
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
    abs arange argsort array_split ascontiguousarray atleast_1d broadcast_to clip concatenate copyto count_nonzero
    cumsum diff einsum empty empty_like expand_dims flatnonzero full isfinite isnan matmul max maximum minimum moveaxis
    ndim nonzero ones ones_like pad reshape searchsorted shape size sort split sqrt square stack sum take
    may_share_memory take_along_axis tensordot transpose where zeros zeros_like
""")

DEVICES = 2


class _Current(threading.local):
    device = 0
    stream = None


current = _Current()
free_bytes = float("inf")
poisons_new_arrays = True
flushes_subnormals = False  # as CuPy's arithmetic does in float32; it is slow to imitate
multiprocessors = 1


@dataclasses.dataclass
class Traffic:
    """What has been asked of the GPU."""

    launches: int = 0  # of our own kernels
    library_calls: int = 0  # of CuPy's functions that launch theirs
    reads: int = 0  # by the host, each of which waits for the GPU
    bytes_read: int = 0
    bytes_sent: int = 0


traffic = Traffic()
NEED_NO_KERNEL = _names("""
    array_split atleast_1d broadcast_to empty empty_like expand_dims may_share_memory moveaxis ndim ravel reshape shape
    size split squeeze swapaxes transpose
""")


def _read(memory):
    traffic.reads += 1
    traffic.bytes_read += memory.nbytes
    return memory


def _unwrapped(value, indexing=False):
    if isinstance(value, ndarray):
        assert value.device.id == current.device or indexing, "an array was used while another GPU was current"
        return value.memory
    if isinstance(value, np.ndarray) and not indexing:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(item, indexing) for item in value)
    return value


def _array(memory, device=None):
    array = object.__new__(ndarray)
    array.memory = memory
    array.device = SimpleNamespace(id=current.device if device is None else device)
    array.flags = SimpleNamespace(c_contiguous=memory.flags.c_contiguous, fnc=memory.flags.fnc)
    return array


def _wrapped(value, device=None):
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value), device)
    return type(value)(_wrapped(item, device) for item in value) if type(value) in (list, tuple) else value


def _flushed(value):
    if not (flushes_subnormals and isinstance(value, ndarray) and value.dtype == np.float32):
        return value
    is_subnormal = np.abs(value.memory) < np.finfo(np.float32).tiny
    return _array(np.where(is_subnormal, np.float32(0), value.memory), value.device.id)


def _on_gpu(function):
    def call(*arguments, **options):
        if function.__name__ in ("item", "tolist"):
            _read(arguments[0].memory)
        elif function.__name__ not in NEED_NO_KERNEL:
            traffic.library_calls += 1
        with np.errstate(all="ignore"):
            result = function(*_unwrapped(arguments), **{name: _unwrapped(value) for name, value in options.items()})
        if function is np.empty:
            if result.nbytes > free_bytes:
                raise MemoryError(f"Out of memory allocating {result.nbytes:,} bytes")
            if poisons_new_arrays:
                result[...] = np.nan if result.dtype.kind in "fc" else 77
            else:  # no kernel will fill it, and zeros cost no memory
                result = np.zeros(*arguments, **options)
        return _wrapped(result)

    return call


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __new__(cls, shape, dtype=float, memptr=None, strides=None, order="C"):
        if memptr is None:
            return _on_gpu(np.empty)(shape, dtype, order)
        room = (ctypes.c_char * memptr.mem.size).from_address(memptr.mem.ptr)
        room.owner = memptr.mem
        return _array(np.ndarray(shape, dtype, room, memptr.ptr - memptr.mem.ptr, strides, order))

    @property
    def data(self):
        base = self.memory
        while isinstance(base, np.ndarray):
            base = base.base
        return SimpleNamespace(ptr=self.memory.ctypes.data, mem=getattr(base, "owner", None))

    def get(self, stream=None, out=None, blocking=True):
        if out is None:
            return _read(self.memory).copy()
        assert (out.shape, out.dtype, out.flags.c_contiguous) == (self.shape, self.dtype, True)
        out[...] = _read(self.memory)
        return out

    def set(self, values):
        assert (values.shape, values.dtype, self.flags.c_contiguous) == (self.shape, self.dtype, True)
        traffic.bytes_sent += values.nbytes
        self.memory[...] = values

    def __reduce__(self):
        return asarray, (self.get(),)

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
        result = _on_gpu(getattr(ufunc, method))(*map(_flushed, arguments), **options)
        if flushes_subnormals:
            result.memory[...] = _flushed(result).memory
        return result

    def __array_function__(self, function, types, arguments, options):
        return (
            _on_gpu(function)(*arguments, **options)
            if function.__name__ in [*FUNCTIONS, *vars(fft)]
            else NotImplemented
        )

    def __getitem__(self, index):
        return _wrapped(self.memory[_unwrapped(index, indexing=True)], self.device.id)

    def __setitem__(self, index, value):
        traffic.library_calls += 1
        _unwrapped(self)[_unwrapped(index, indexing=True)] = _unwrapped(value)

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(_read(self.memory))

    def __int__(self):
        return int(_read(self.memory))

    def __float__(self):
        return float(_read(self.memory))


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values if dtype in (None, values.dtype) else values.astype(dtype)
    memory = np.array(values, dtype)
    traffic.bytes_sent += memory.nbytes
    return _array(memory.astype(memory.dtype.newbyteorder("="), copy=False))


def from_dlpack(tensor):
    return _array(tensor.array.memory, tensor.array.device.id)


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

    def record(self):
        return self

    def wait_event(self, event):
        assert isinstance(event, Stream)


NULL_STREAM = Stream()


def current_stream():
    return current.stream or NULL_STREAM


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size = ptr, size


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


cuda = SimpleNamespace(
    UnownedMemory=UnownedMemory,
    MemoryPointer=lambda memory, offset: SimpleNamespace(mem=memory, ptr=memory.ptr + offset),
    Device=lambda number: _current("device", number),
    Stream=Stream,
    alloc_pinned_memory=bytearray,
    get_current_stream=current_stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: DEVICES,
        cudaDevAttrMultiProcessorCount=16,
        deviceGetAttribute=lambda *_: multiprocessors,
        memGetInfo=lambda: (min(free_bytes, 80 << 30), 80 << 30),
        getDevice=lambda: current.device,
        CUDARuntimeError=RuntimeError,
    ),
)
fft = SimpleNamespace(**{name: _on_gpu(getattr(np.fft, name)) for name in ("fft", "irfft", "rfft")})
globals().update({name: _on_gpu(getattr(np, name)) for name in FUNCTIONS})
