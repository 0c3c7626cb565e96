"""The fixture `cp`: CuPy where there is a GPU, and otherwise a stand-in, with kernels run in a simulator.

Every kernel that the stand-in has launched is then compiled, for the types that it was launched with. The fixture
`traffic` counts what a call asks of the GPU at its real size, with the kernels left out.
"""

import contextlib
import importlib
import importlib.util
import math
import pkgutil
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from fastnmm._engine.vectors import device
from fastnmm._kernels import cache
from fastnmm._kernels import cuda as cuda_package
from fastnmm._kernels.cuda import compiler, runtime, stream
from tests.gpu import simulated_cupy

HAS_GPU = bool(importlib.util.find_spec("cupy")) and importlib.import_module("cupy").cuda.is_available()
only_simulated = pytest.mark.skipif(HAS_GPU, reason="looks into the stand-in for CuPy")
only_real = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

CUDA_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(cuda_package.__path__, f"{cuda_package.__name__}.")
]
# With these in place of the kernels' constants, a few hundred elements take every path. A test module adds its own in
# a dict named TINY.
TINY = {"WARP": 2, "THREADS": 4, "SEGMENT": 20, "MOST_SEGMENTS": 4, "AT_ONCE": 90, "SORTED_AT_ONCE": 90}
TINY |= {"SHARE": 70, "SHARED_BINS": 8, "BINNING_THREADS": 4, "GATHERED": 32, "LONGEST_IN_SHARED": 8}
TINY_BLOCKS = {"LONGEST_CALL": 250, "COPIED": 110, "SEARCHED_IN_A_PASS": 16, "SHORT": 100}

launches = []  # since the module's first test
variants = {}  # that are still to be compiled, with the threads of a block and the bytes of each argument
one_kernel_at_a_time = threading.Lock()


def size(simulated, real):
    return real if HAS_GPU else simulated


def rebuilt(kind, words, as_array):
    """Return the argument that a kernel sees, from the launcher's words."""
    if isinstance(kind, compiler.ArrayKind):
        _, _, count, itemsize, array, *layout = (next(words) for _ in range(5 + 2 * kind.ndim))
        assert (count, itemsize, *layout) == (array.size, array.itemsize, *array.shape, *array.strides)
        assert array.device.id == simulated_cupy.current.device
        return as_array(array.memory)
    if isinstance(kind, tuple):
        return getattr(kind[0], "_make", tuple)([rebuilt(member, words, as_array) for member in kind[1:]])
    return next(words)


@contextlib.contextmanager
def stand_in_for_cupy(run, as_array):
    """Give the package the stand-in, on which a launch calls `run(kernel, grid, block, arguments)`."""

    def loaded(kernel, kinds, threads, device):
        def launch(grid, block, words, shared_bytes):
            sizes = tuple(8 if isinstance(word, simulated_cupy.ndarray) else np.asarray(word).nbytes for word in words)
            variants[kernel, kinds] = threads, sizes
            launches.append(SimpleNamespace(kernel=kernel, kinds=kinds, stream=simulated_cupy.current_stream()))
            simulated_cupy.traffic.launches += 1
            with one_kernel_at_a_time:
                run(kernel, grid, block, rebuilt(kinds, iter(words), as_array))

        return launch

    runtime.cupy.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", simulated_cupy)
        patch.setattr(runtime, "_loaded", loaded)
        patch.setattr(stream, "_tables", {})
        yield patch
    runtime.cupy.cache_clear()


def check_compiled(kernel, kinds, threads, sizes):
    """Compile a kernel for an H100. The PTX is cached beside the CPU's kernels, until their sources change."""
    name, key = f"ptx.{kernel.__name__}", (compiler._identity(kernel), kinds, threads)
    if found := cache.load(name, key):
        ptx = found[1].decode()
    else:
        ptx = compiler.to_ptx(kernel, kinds, threads, "90")
        compiler._assembled(ptx, "90")
        cache.save(name, key, ptx.encode())

    parameters = re.search(r"\.entry[^(]*\(([^)]*)\)", ptx)[1]
    assert tuple(int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", parameters)) == sizes
    shared = sum(map(int, re.findall(r"\.shared [^;\[]*\[(\d+)\];", ptx)))
    assert shared + runtime.SCRATCH_BYTES <= 48 * 1024
    assert not any(f"{atomic}.add.f" in ptx for atomic in ("atom", "global", "shared")), "sums must repeat"
    if kernel.__module__.endswith(".stream"):
        assert "mul.rn.f64" in ptx, "the far quantile's product must not be fused, which no simulator shows"


@pytest.fixture(scope="module")
def real_constants():
    """Each constant that the simulator's tests replace, with its module and its real value.

    Once they are all back in place, the kernels that were launched are compiled.
    """
    pytest.importorskip("numba_cuda")
    yield []
    while variants:
        (kernel, kinds), (threads, sizes) = variants.popitem()
        check_compiled(kernel, kinds, threads, sizes)


@pytest.fixture(scope="module")
def cp(request, real_constants):
    if HAS_GPU:
        yield importlib.import_module("cupy")
        return
    from tests.gpu import simulator

    launches.clear()
    tiny = TINY | getattr(request.module, "TINY", {})
    replaced = [(module, name, tiny[name]) for module in CUDA_MODULES for name in tiny.keys() & vars(module)]
    replaced += [(device, name, value) for name, value in TINY_BLOCKS.items()]
    with stand_in_for_cupy(simulator.run, simulator.Memory) as patch:
        for module, name, value in replaced:
            real_constants.append((module, name, getattr(module, name)))
            patch.setattr(module, name, value)
        yield simulated_cupy


@pytest.fixture
def traffic(real_constants):
    """A function that makes a call with the kernels left out, and returns its `simulated_cupy.Traffic`.

    `traffic.cp` makes its arrays: `empty` and `zeros` touch no memory, so they may be of any size. Where Python steers
    by what a kernel wrote, a keyword with the kernel's name gives a function of its arguments to run in its place.
    """
    models = {}

    def run(kernel, grid, block, arguments):
        assert math.prod(block) <= 1024
        assert grid[0] < 2**31
        assert max(grid[1:], default=0) < 2**16
        models.get(kernel.__name__, lambda *_: None)(*arguments)

    def count(call, **kernels):
        models.update(kernels)
        simulated_cupy.traffic = simulated_cupy.Traffic()
        call()
        return simulated_cupy.traffic

    count.cp = simulated_cupy
    with stand_in_for_cupy(run, np.asarray) as patch:
        patch.setattr(simulated_cupy, "multiprocessors", 132)
        patch.setattr(simulated_cupy, "poisons_new_arrays", False)
        for module, name, value in real_constants:
            patch.setattr(module, name, value)
        yield count
