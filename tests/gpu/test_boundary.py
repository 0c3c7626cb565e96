"""What goes in and comes back: kinds of array, devices, streams and errors."""

import importlib.machinery
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests.conftest import output_of, python, sparse
from tests.gpu import simulated_cupy
from tests.gpu.conftest import HAS_GPU, launches, only_real, only_simulated


class Tensor:
    """Stands in for PyTorch's on a GPU."""

    __module__ = "torch"
    is_cuda = True
    device = SimpleNamespace(index=0)

    def __init__(self, array, requires_grad=False, negated=False):
        self.array, self.requires_grad, self.negated = array, requires_grad, negated
        self.shape = array.shape
        self.version = 0
        self.is_allocated = False  # by PyTorch

    def is_neg(self):
        return self.negated

    def is_conj(self):
        return False

    def resolve_conj(self):
        return self

    def resolve_neg(self):
        return Tensor(-self.array) if self.negated else self

    def data_ptr(self):
        return self.array.data.ptr

    def stride(self):
        return [stride // self.array.itemsize for stride in self.array.strides]

    def untyped_storage(self):
        low, high = np.lib.array_utils.byte_bounds(self.array.memory)
        return SimpleNamespace(data_ptr=lambda: low, nbytes=lambda: high - low, tensor=self)

    def new_empty(self, size, dtype=None):
        tensor = Tensor(simulated_cupy.empty(size, dtype or self.array.dtype))
        tensor.is_allocated = True
        return tensor

    def set_(self, storage, offset, shape, strides):
        dtype = self.array.dtype
        steps = [dtype.itemsize * stride for stride in strides]
        view = np.ndarray(shape, dtype, storage.tensor.array.memory, offset * dtype.itemsize, steps)
        self.array, self.is_allocated = simulated_cupy._array(view), storage.tensor.is_allocated
        return self

    def increment_version(self):
        self.version += 1


class ArrayImpl:
    """Stands in for JAX's."""

    __module__ = "jaxlib._jax"

    def __init__(self, array, memory_kind="device"):
        self.array, self.sharding = array, SimpleNamespace(memory_kind=memory_kind)

    def devices(self):
        return [SimpleNamespace(platform="gpu")]

    def __array__(self, dtype=None, copy=None):
        return self.array.get()


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    if not HAS_GPU:
        autograd = SimpleNamespace(graph=Tensor)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(from_dlpack=Tensor, uint8="u1", autograd=autograd))
        monkeypatch.setitem(sys.modules, "jax.dlpack", SimpleNamespace(from_dlpack=ArrayImpl))


@pytest.fixture(params=["torch", "jax.dlpack"])
def convert(request, cp):
    """A function from a CuPy array to another library's."""
    return pytest.importorskip(request.param).from_dlpack


@pytest.fixture
def torch(cp):
    return pytest.importorskip("torch")


def test_an_estimate_is_of_the_datas_kind(cp, rng, convert):
    z = sparse(rng, 2, 20).astype(np.float32)
    given = convert(cp.asarray(z))
    estimate = nm.sure_shrink(given, convert(cp.ones((2, 1), np.float32)), axis=1)
    assert type(estimate) is type(given)
    assert_array_equal(cp.from_dlpack(estimate).get(), nm.sure_shrink(z, 1, axis=1))
    assert type(nm.sure_threshold(given, 1, axis=1).threshold) is np.ndarray


@only_simulated
def test_a_tensor_as_out_is_ready_when_it_comes_back(cp):
    out = Tensor(cp.zeros(2))
    with cp.cuda.Stream() as stream:
        assert nm.soft_threshold(cp.asarray([3.0, 0.5]), 1, out=out) is out
    assert out.array.tolist() == [2, 0]
    assert stream.waits
    with pytest.raises(TypeError, match="out cannot be a JAX array"):
        nm.soft_threshold(cp.zeros(2), 1, out=ArrayImpl(cp.zeros(2)))
    with pytest.raises(ValueError, match=r"z needs gradients.*z\.detach\(\)"):
        nm.soft_threshold(Tensor(cp.zeros(2), requires_grad=True), 1)


def test_an_out_that_would_race_is_refused(cp, torch):
    z = cp.arange(8.0)
    with pytest.raises(ValueError, match="out overlaps the input"):
        nm.soft_threshold(torch.from_dlpack(z[:-1]), 1, out=torch.from_dlpack(z[1:]))
    with pytest.raises(ValueError, match="out has elements that share memory"):
        nm.soft_threshold(z.reshape(2, 4), 1, out=torch.from_dlpack(cp.broadcast_to(cp.zeros(4), (2, 4))))
    assert z.tolist() == list(range(8))


def test_out_may_lie_between_the_data(cp):
    table = cp.arange(8.0).reshape(4, 2)
    nm.soft_threshold(table[:, 0], 1, out=table[:, 1])
    assert table.tolist() == [[0, 0], [2, 1], [4, 3], [6, 5]]


def test_a_tensor_whose_negation_is_pending(cp, torch):
    if HAS_GPU:
        negated = torch.tensor([3j, -2j], device="cuda").conj().imag
    else:
        negated = Tensor(cp.asarray([3.0, -2.0]), negated=True)
    assert cp.from_dlpack(nm.soft_threshold(negated, 1)).tolist() == [-2, 1]
    with pytest.raises(ValueError, match="out is a negated"):
        nm.soft_threshold(cp.zeros(2, np.float32), 1, out=negated)


@pytest.mark.parametrize("write", [lambda x: nm.soft_threshold(x, 1, out=x), lambda x: nm.normal(out=x, rng=0)])
def test_autograd_sees_that_out_has_changed(cp, torch, write):
    x = torch.from_dlpack(cp.ones(3))
    if not HAS_GPU:
        write(x)
        assert x.version == 1
        return
    loss = (torch.ones(3, device="cuda", requires_grad=True) * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_pytorch_owns_a_denoised_result(cp, torch, rng):
    x = torch.from_dlpack(cp.asarray(rng.standard_normal(10**6 if HAS_GPU else 20)))
    before = torch.cuda.memory_allocated() if HAS_GPU else None
    estimate = nm.denoise(x, 1, levels=1)
    assert torch.cuda.memory_allocated() >= before + 8e6 if HAS_GPU else estimate.is_allocated


def test_pytorch_owns_its_results(cp, torch):
    z = torch.from_dlpack(cp.ones((1000, 1000) if HAS_GPU else (2, 3)).T)
    before = torch.cuda.memory_allocated() if HAS_GPU else None
    estimate = nm.soft_threshold(z, 0.25)
    assert torch.cuda.memory_allocated() >= before + 8e6 if HAS_GPU else estimate.is_allocated
    assert_array_equal(cp.from_dlpack(estimate).get(), np.full(z.shape, 0.75), strict=True)


def test_a_jax_array_in_pinned_memory_lies_on_the_host(cp):
    if HAS_GPU:
        jax = pytest.importorskip("jax")
        z = jax.numpy.array([3.0, 0.5])
        pinned = jax.device_put(z, z.sharding.with_memory_kind("pinned_host"))
    else:
        pinned = ArrayImpl(cp.asarray([3.0, 0.5]), "pinned_host")
    assert_array_equal(nm.soft_threshold(pinned, 1), [2, 0])


def test_kernels_follow_the_callers_stream(cp):
    n = 10**8 if HAS_GPU else 10
    with cp.cuda.Stream(non_blocking=True) as stream:
        z = cp.zeros(n)
        for _ in range(50):  # still queued when our kernel is
            z += 1
        estimate = nm.soft_threshold(z, 1)
        assert float(estimate.min()) == float(estimate.max()) == 49
    assert HAS_GPU or launches[-1].stream is stream


def test_data_on_two_devices(cp):
    on_gpu, on_host = cp.ones(3), np.ones(3)
    for z, options in (on_host, {"threshold": on_gpu}), (on_host, {"out": on_gpu}), (on_gpu, {"out": on_host}):
        (name,) = options
        with pytest.raises(ValueError, match=f"{name} lies on the .PU.*, but the data on the .PU"):
            nm.soft_threshold(z, **{"threshold": 1} | options)
    with pytest.raises(ValueError, match="device is 'cpu', but an argument lies on the GPU"):
        nm.normal(out=on_gpu, device="cpu")


def test_a_second_gpu(cp, rng):
    if cp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    z = sparse(rng, 40)
    with cp.cuda.Device(1):
        there, sigma = cp.asarray(z), cp.ones(40)
    assert nm.sure_shrink(there, sigma).device.id == 1
    assert nm.normal(3, device="cuda:1").device.id == 1
    with pytest.raises(ValueError, match="sigma lies on the GPU 'cuda:0', but the data on the GPU 'cuda:1'"):
        nm.sure_shrink(there, cp.ones(40))


def test_other_calls_go_by_way_of_the_host(cp, rng):
    x = np.linspace(0, 1, 50)
    y = x + 0.1 * rng.standard_normal(50)
    predicted = nm.basis_regression(cp.asarray(x), cp.asarray(y)).predict(cp.asarray(x))
    assert_allclose(predicted.get(), nm.basis_regression(x, y).predict(x))
    assert nm.sure(np.tanh, cp.asarray(y), 1, rng=0) == nm.sure(np.tanh, y, 1, rng=0)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "device must be"), (0, "device must be"), ("cuda:99", "there is no GPU 'cuda:99'")]
)
def test_a_device_that_is_not_there(cp, device, message):
    with pytest.raises(ValueError, match=message):
        nm.gaussian_max(10, device=device)


@only_simulated
def test_no_gpu(cp, monkeypatch):
    def refuse():
        raise cp.cuda.runtime.CUDARuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(cp.cuda.runtime, "getDeviceCount", refuse)
    with pytest.raises(OSError, match="no CUDA GPU can be used here: cudaErrorNoDevice"):
        nm.normal(3, device="cuda")


def test_no_extra():
    code = """
        import sys, fastnmm as nm
        sys.modules["cupy"] = None
        try:
            nm.normal(3, device="cuda")
        except ImportError as error:
            print(error)
    """
    assert "'cuda12' or 'cuda13' extra" in output_of(python(code))


def test_too_little_memory(cp, monkeypatch):
    monkeypatch.setattr(simulated_cupy, "free_bytes", 10**6)
    with pytest.raises(MemoryError, match="Out of memory"):
        nm.normal(10**13 if HAS_GPU else 10**6, device="cuda")


@only_real
def test_memory_beyond_input_and_output(cp):
    z = nm.normal(10**8, rng=0, device="cuda")
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        nm.sure_shrink(z[::2], 1, out=z[::2])
    assert pool.total_bytes() <= 256e6 + z.nbytes / 8


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    code = "import cupy; print(*dir(cupy)); print(*dir(cupy.ndarray))"
    if not importlib.machinery.PathFinder.find_spec("cupy"):
        pytest.skip("needs CuPy, though not a GPU")
    functions, methods = output_of(python(code)).splitlines()
    assert set(simulated_cupy.FUNCTIONS) <= set(functions.split())
    assert set(simulated_cupy.METHODS) <= set(methods.split())


def test_the_example(cp, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu.py", "1e7" if HAS_GPU else "200"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpu.py"))
    _, on_cpu, on_gpu = map(str.split, capsys.readouterr().out.splitlines())
    assert on_cpu[1:] == on_gpu[1:]
