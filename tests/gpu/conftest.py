"""The fixture `cp`: CuPy where there is a GPU, and otherwise a stand-in, with kernels run in numba's simulator.

Every kernel that the simulator has run is then compiled to PTX, for the types that it was launched with.
"""

import contextlib
import importlib.util
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from fastnmm._engine.vectors import device
from fastnmm._kernels.cuda import runtime
from tests.gpu import simulated_cupy

HAS_GPU = bool(importlib.util.find_spec("cupy")) and importlib.import_module("cupy").cuda.is_available()
only_simulated = pytest.mark.skipif(HAS_GPU, reason="looks into the stand-in for CuPy")
only_real = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# The simulator starts a Python thread for each of the GPU's. With these, a few hundred elements take every path.
TINY = {"THREADS": 2, "LEAST_BLOCKS": 2, "SEGMENT": 50, "COUNTED": 70, "SHARED_BINS": 8, "AT_ONCE": 90}
TINY |= {"TALLIED": 80, "SHARED_SLOTS": 8, "SLOTS": 1024}
TINY_BLOCKS = {"LONGEST_CALL": 250, "COPIED": 110, "SWEPT_IN_A_PASS": 16, "SHORT": 100}
CUDA_MODULES = [module for name, module in sys.modules.items() if name.startswith("fastnmm._kernels.cuda.")]

ptx = {}  # by kernel and types


def size(simulated, real):
    return real if HAS_GPU else simulated


class Memory:
    """An array as a kernel sees it. An index out of bounds, even a negative one, is an error."""

    def __init__(self, array):
        self.array, self.size, self.shape, self.dtype = array, array.size, array.shape, array.dtype

    @property
    def _numba_type_(self):
        return type_of(self.array)

    def checked(self, index):
        assert all(isinstance(at, int | np.integer) and at >= 0 for at in (index if type(index) is tuple else [index]))
        return index

    def __getitem__(self, index):
        found = self.array[self.checked(index)]
        return Memory(found) if isinstance(found, np.ndarray) else found

    def __setitem__(self, index, value):
        self.array[self.checked(index)] = value

    def __len__(self):
        return len(self.array)


def as_memory(array, sync):
    assert array.device.id == simulated_cupy.current.device
    return Memory(array.memory)


def type_of(value):
    from numba.cuda.typing.typeof import typeof

    return typeof(value)


def forget_compiled_kernels():
    runtime._compiled.cache_clear()
    runtime._device_function.cache_clear()


class Recorded:
    """A simulated kernel, which notes each launch."""

    launches = []  # noqa: RUF012

    def __init__(self, kernel, simulated):
        self.kernel, self.simulated = kernel, simulated

    def __getitem__(self, configuration):
        def launch(*arguments):
            types = tuple(map(type_of, arguments))
            self.launches.append(SimpleNamespace(kernel=self.kernel, types=types, stream=configuration[2]))
            self.simulated[configuration[:2]](*arguments)

        return launch


@contextlib.contextmanager
def simulated_gpu():
    from numba import cuda
    from numba.cuda import simulator
    from numba.cuda.simulator.kernel import BlockManager, BlockThread

    def jit(function=None, device=False):
        """A device function that does not use `cuda` runs as it is, without the simulator's costly wrapper."""
        if device:
            return lambda function: simulator.jit(function, device=True) if "cuda" in function.__globals__ else function
        return simulator.jit(function)

    def run_without_warnings(thread, run=BlockThread.run):
        with np.errstate(all="ignore"):  # as on a GPU, integers wrap and floats overflow in silence
            run(thread)

    def run_block(manager, block, *arguments, run=BlockManager.run):
        """Threads that never meet take turns on this one, which is far quicker. They go last first, unlike a CPU."""
        if {"syncthreads", "block_sum"} & set(manager._f.__code__.co_names):
            return run(manager, block, *arguments)
        thread = threading.current_thread()
        thread.blockIdx = SimpleNamespace(x=manager._grid_dim[0] - 1 - block[0])
        with np.errstate(all="ignore"):
            for number in reversed(range(manager._block_dim[0])):
                thread.threadIdx = SimpleNamespace(x=number)
                manager._f(*arguments)

    compiled = runtime._compiled
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # the simulator polls its threads, holding the GIL
    forget_compiled_kernels()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", simulated_cupy)
        patch.setattr(runtime, "_libraries", lambda: (simulated_cupy, cuda))
        patch.setattr(runtime, "_compiled", lambda kernel: Recorded(kernel, compiled(kernel)))
        patch.setattr(runtime, "PRIMITIVES", {})  # the simulator has no libdevice, so they run as Python
        patch.setattr(cuda, "jit", jit)
        patch.setattr(cuda, "gpus", [contextlib.nullcontext()] * simulated_cupy.DEVICES)
        patch.setattr(cuda, "external_stream", lambda pointer: pointer)
        patch.setattr(cuda, "as_cuda_array", as_memory)
        patch.setattr(BlockManager, "run", run_block)
        patch.setattr(BlockThread, "run", run_without_warnings)
        for module in CUDA_MODULES:
            for name in TINY.keys() & vars(module):
                patch.setattr(module, name, TINY[name])
        for name, value in TINY_BLOCKS.items():
            patch.setattr(device, name, value)
        yield simulated_cupy
    sys.setswitchinterval(interval)
    forget_compiled_kernels()


def compile_to_ptx(kernel, types):
    from numba import cuda
    from numba.cuda import dispatcher

    if (kernel, types) not in ptx:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime, "_libraries", lambda: (simulated_cupy, cuda))
            patch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))
            ptx[kernel, types], _ = cuda.compile_ptx(runtime._translated(kernel), types, cc=(9, 0))
    return ptx[kernel, types]


@pytest.fixture(scope="module")
def cp():
    pytest.importorskip("numba_cuda")
    if HAS_GPU:
        yield importlib.import_module("cupy")
        return
    Recorded.launches.clear()
    with simulated_gpu() as stand_in:
        yield stand_in
    for launch in Recorded.launches:
        code = compile_to_ptx(launch.kernel, launch.types)
        assert ".entry" in code
        assert not any(f"{atomic}.add.f" in code for atomic in ("atom", "global", "shared")), "sums must repeat"
        if launch.kernel.__module__.endswith(".stream"):
            assert "mul.rn.f64" in code, "the far quantile's product must not be fused, which no simulator shows"
