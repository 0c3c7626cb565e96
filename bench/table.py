"""The one table of what is measured: the work, our call, the peer's, and the floor and goal for their ratio."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose
from skimage.restoration import cycle_spin, denoise_wavelet

import fastnmm as nm

from . import peers

MB = 10**6


def same(ours, theirs):
    assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@dataclass
class Race:
    """Two calls on the same data, and how to check that their results agree."""

    ours: Callable
    peer: Callable
    agree: Callable = same
    memory: float | None = None  # our limit in bytes, beyond input and output
    peer_share: float = 1  # of our elements, where the peer is our own call on less data


@dataclass
class Row:
    work: str
    peer: str
    size: int
    floor: float
    goal: float | None
    prepare: Callable[[int], Race]

    @property
    def name(self):
        return f"{self.work} / {self.peer}".replace("`", "")


ROWS = []


def row(work, peer, size, floor, goal=None, /, **options):
    def add(prepare):
        ROWS.append(Row(work, peer, size, floor, goal, functools.partial(prepare, **options)))
        return prepare

    return add


def power(exponent):
    return "10" + "⁰¹²³⁴⁵⁶⁷⁸⁹"[exponent]


def at_smaller_sizes(work, peer):
    def add(prepare):
        for exponent in range(3, 8):
            row(f"{work}, {power(exponent)}", peer, 10**exponent, 1, 2)(prepare)
        return prepare

    return add


@functools.lru_cache(2)
def sparse(n, dtype=np.float64):
    """Standard normals, with 3 added to a random tenth."""
    z, rng = nm.normal(n, rng=0, dtype=dtype), np.random.default_rng(0)
    for part in np.array_split(z, n // 10**7 + 1):
        part += 3 * (rng.integers(10, size=part.size, dtype=np.uint8) == 0)
    return z


def search_memory(z):
    return 64 * MB + z.nbytes / 10


@at_smaller_sizes("`soft_threshold`", "`pywt.threshold`")
@row("`soft_threshold`, 10⁸", "`pywt.threshold`", 10**8, 7, 14)
def soft_threshold(n):
    z = sparse(n)
    return Race(lambda: nm.soft_threshold(z, 1.0), lambda: pywt.threshold(z, 1.0), memory=64 * MB)


@row("`soft_threshold`, 10⁸, `out=`", "`np.copyto` on two threads", 10**8, 0.45, 0.95)
def soft_threshold_out(n):
    z, out, copy = sparse(n), np.ones(n), np.ones(n)
    return Race(
        lambda: nm.soft_threshold(z, 1.0, out=out),
        lambda: peers.copy_on_two_threads(z, copy),
        lambda ours, _: same(ours, pywt.threshold(copy, 1.0)),
        64 * MB,
    )


@at_smaller_sizes("`soft_sure`", "the NumPy expression")
@row("`soft_sure`, 10⁸", "the NumPy expression", 10**8, 11, 20)
def soft_sure(n):
    z = sparse(n)
    return Race(lambda: nm.soft_sure(z, 1.0, 1.0), lambda: peers.soft_sure(z, 1.0, 1.0), memory=64 * MB)


@row("`soft_sure`, 10⁸", "`max` on two threads", 10**8, 0.75, 1)
def soft_sure_limit(n):
    z = sparse(n)
    return Race(
        lambda: nm.soft_sure(z, 1.0, 1.0),
        lambda: peers.max_on_two_threads(z),
        lambda ours, _: same(ours, peers.soft_sure(z, 1.0, 1.0)),
    )


SORT = "NumPy sort, cumsum, argmin"


@at_smaller_sizes("`sure_threshold`", SORT)
@row("`sure_threshold`, 10⁴ rows of 10³", SORT, 10**7, 4, 10, make=lambda n: sparse(n).reshape(-1, 1000))
@row("`sure_threshold`, 10⁸ whole numbers", SORT, 10**8, 5, 30, make=lambda n: sparse(n).round())
@row("`sure_threshold`, 10⁸ of 30σ signals", SORT, 10**8, 5, 30, make=lambda n: nm.normal(n, sigma=30, rng=1))
@row("`sure_threshold`, 10⁸ of pure noise", SORT, 10**8, 5, 30, make=lambda n: nm.normal(n, rng=1))
@row("`sure_threshold`, 10⁸", SORT, 10**8, 13, 30)
def sure_threshold(n, make=sparse):
    z = make(n)
    axis = None if z.ndim == 1 else 1

    def agree(ours, theirs):  # the peer's running sum drifts, so it may pick a neighbour that is all but as good
        at_theirs = nm.soft_sure(z, np.reshape(theirs, (-1, 1)) if axis else theirs, 1.0, axis=axis)
        assert np.all((ours.sure <= at_theirs + 1e-12 * n) & (at_theirs <= ours.sure + 1e-8 * n))

    return Race(
        lambda: nm.sure_threshold(z, 1.0, axis=axis), lambda: peers.sure_threshold(z, 1.0), agree, search_memory(z)
    )


@row("`sure_shrink`, 10⁸", f"{SORT}, `pywt.threshold`", 10**8, 1)
def sure_shrink(n):
    z = sparse(n)
    return Race(
        lambda: nm.sure_shrink(z, 1.0), lambda: pywt.threshold(z, peers.sure_threshold(z, 1.0)), memory=search_memory(z)
    )


@row("`sure_curve`, 10⁸", "NumPy sort and cumsum", 10**8, 1.8, 4)
def sure_curve(n):
    z = sparse(n)

    def agree(ours, theirs):
        last_of_run = np.append(np.diff(theirs[0]) > 0, True)
        same(ours.thresholds[1:], theirs[0][last_of_run])
        same(ours.sure[1:], theirs[1][last_of_run])

    return Race(lambda: nm.sure_curve(z, 1.0), lambda: peers.sure_curve(z, 1.0), agree)


@row("`estimate_sigma`, 10⁸", "`np.median(np.abs(z))`", 10**8, 5, 12)
def estimate_sigma(n):
    z = sparse(n)
    return Race(
        lambda: nm.estimate_sigma(z),
        lambda: np.median(np.abs(z), overwrite_input=True) / 0.6744897501960817,
        memory=search_memory(z),
    )


def mkl_normal():
    pytest.importorskip("mkl_random", reason="the optional peer mkl_random is not installed")
    return peers.mkl_normal()


@row("`normal`, 10⁷, one core", "`mkl_random`, ICDF", 10**7, 0.45, 1.2, peer=mkl_normal)
@row(
    "`normal`, 10⁷, one core", "NumPy `Generator`", 10**7, 5, 15, peer=lambda: np.random.default_rng(0).standard_normal
)
def normal(n, peer):
    def agree(ours, theirs):
        assert_allclose(*(np.quantile(z, [0.1, 0.3, 0.5, 0.7, 0.9]) for z in (ours, theirs)), atol=12 / np.sqrt(n))

    return Race(lambda: nm.normal(n, rng=0, workers=1), functools.partial(peer(), n), agree, 64 * MB)


@row(
    "`gaussian_max`, 10⁹, one core",
    "`mkl_random`, in chunks",
    10**9,
    4,
    10,
    peer=lambda: functools.partial(peers.chunked_max, mkl_normal()),
)
@row("`gaussian_max`, 10⁹, one core", "NumPy `Generator`, in chunks", 10**9, 35, 100, peer=lambda: peers.numpy_max)
def gaussian_max(n, peer):
    def agree(ours, theirs):
        assert_allclose([ours, theirs], nm.max_bound(n), atol=1.2)

    return Race(lambda: nm.gaussian_max(n, rng=0, workers=1), functools.partial(peer(), n), agree, 64 * MB)


@row("`gaussian_max`, 10⁹, two cores", "itself on one", 10**9, 1.6, 1.95)
def gaussian_max_on_two(n):
    return Race(*(functools.partial(nm.gaussian_max, n, rng=0, workers=workers) for workers in (2, 1)), memory=64 * MB)


@row("`simulate_risk` of `sure_shrink`, 10⁴ × 10³", "vectorised NumPy, in chunks", 10**7, 4, 12, name="sure_shrink")
@row("`simulate_risk` of `james_stein`, 10⁴ × 10³", "vectorised NumPy, in chunks", 10**7, 6, 20, name="james_stein")
def simulate_risk(n, name):
    mu, replicates = 3.0 * (np.arange(1000) % 10 == 0), n // 1000
    return Race(
        lambda: nm.simulate_risk(getattr(nm, name), mu, 1.0, replicates=replicates, rng=0),
        lambda: peers.simulate_risk(getattr(peers, name), mu, replicates),
        lambda ours, theirs: assert_allclose(ours.risk, theirs, atol=6 * ours.stderr),
        64 * MB + 3 * 2 * mu.nbytes,
    )


@row("`sure_threshold`, Dask, 10⁸ in chunks of 10⁷", "itself on NumPy", 10**8, 0.5, 0.9)
def on_dask(n):
    z = sparse(n)
    chunked = da.from_array(z, n // 10, name=False).persist()
    return Race(lambda: nm.sure_threshold(chunked, 1.0), lambda: nm.sure_threshold(z, 1.0), memory=1000 * MB)


def scene(n, ndim, dtype=np.float32):
    """About n samples of a tiled photograph or test signal, and the same with noise."""
    pattern = pywt.data.camera() if ndim == 2 else 600 * pywt.data.demo_signal("Doppler", 2**14)
    side = round(n ** (1 / ndim))
    truth = np.tile(pattern.astype(dtype), [-(-side // len(pattern))] * ndim)[(slice(side),) * ndim]
    return truth, truth + nm.normal(truth.shape, sigma=25, rng=0, dtype=dtype)


def no_worse(truth):
    def agree(ours, theirs):
        assert np.mean((ours - truth) ** 2) < 1.05 * np.mean((theirs - truth) ** 2)

    return agree


def spun(x):
    return cycle_spin(x, denoise_wavelet, max_shifts=3, workers=2)


def sym8(x):
    return denoise_wavelet(x, wavelet="sym8")


@row("`denoise`, 10⁷ float32, 1-D", '`denoise_wavelet(wavelet="sym8")`', 10**7, 1, 5, peer=sym8, ndim=1)
@row("`denoise`, 512² float32", "the same under `cycle_spin(max_shifts=3)`", 512**2, 3, 20, peer=spun)
@row("`denoise`, 4096² float32", "scikit-image `denoise_wavelet`", 4096**2, 2, 10, peer=denoise_wavelet)
def denoise(n, peer, ndim=2):
    truth, x = scene(n, ndim)
    return Race(lambda: nm.denoise(x), lambda: peer(x), no_worse(truth), 128 * MB + x.size)


@row(
    '`denoise(method="sure")`, 4096² float32',
    '`denoise_wavelet(wavelet="sym8")`',
    4096**2,
    5,
    15,
    peer=sym8,
    method="sure",
)
@row(
    '`denoise(method="bayes", wavelet="haar")`, 4096² float32',
    "`denoise_wavelet`",
    4096**2,
    10,
    30,
    peer=denoise_wavelet,
    method="bayes",
    wavelet="haar",
)
def denoise_classic(n, peer, **options):
    truth, x = scene(n, 2)
    return Race(lambda: nm.denoise(x, **options), lambda: peer(x), no_worse(truth), 64 * MB + 8 * x.size)


@row("`denoise`, 4096 images of 64², two cores", "itself on one", 4096**2, 1.3)
def denoise_batch(n):
    x = scene(n, 2)[1].ravel()[: n // 4096 * 4096].reshape(-1, 64, 64)
    return Race(
        *(functools.partial(nm.denoise, x, axes=(1, 2), workers=workers) for workers in (2, 1)),
        memory=128 * MB + x.size,
    )


FIRST_CALL = "import numpy as np, fastnmm\nprint(fastnmm.sure_shrink(np.arange(1000.0), 1.0).sum())"
ONE_LINE = "import numpy as np, numba\n@numba.njit(cache=True)\ndef f(z): return z.sum()\nprint(f(np.arange(1000.0)))"


@row("first `sure_shrink` of a process, cache empty", "the same, cache warm", 1000, 0.1, 0.25, warm=False)
@row("first `sure_shrink` of a process, cache warm", "a one-line cached numba function", 1000, 0.7, 1, warm=True)
def start_up(_, warm):
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "ours.py").write_text(FIRST_CALL)
    Path(folder.name, "peer.py").write_text(ONE_LINE if warm else FIRST_CALL)

    def start(script, warm):
        return peers.new_process(Path(folder.name, script), folder.name if warm else tempfile.mkdtemp(dir=folder.name))

    return Race(
        lambda: start("ours.py", warm), lambda: start("peer.py", True), lambda *sums: assert_allclose(*sums, rtol=0.01)
    )


GROWTH = {
    "soft_threshold": (lambda z: nm.soft_threshold(z, 1.0), lambda z: 64 * MB),
    "soft_sure": (lambda z: nm.soft_sure(z, 1.0, 1.0) / z.size, lambda z: 64 * MB),
    "sure_threshold": (lambda z: nm.sure_threshold(z, 1.0).threshold, search_memory),
    "estimate_sigma": (nm.estimate_sigma, search_memory),
    "normal": (lambda z: nm.normal(z.size, rng=0, dtype=z.dtype), lambda z: 64 * MB),
}


def growth(n, call, memory):
    z = sparse(n, np.float32)

    def agree(ours, theirs):
        assert_allclose(np.ravel(ours)[:1000], np.ravel(theirs)[:1000], atol=3 / n**0.25)

    return Race(lambda: call(z), lambda: call(z[: n // 10]), agree, memory(z), peer_share=0.1)


for name, (call, memory) in GROWTH.items():
    row(f"`{name}`, 10⁹ float32", "itself on 10⁸, per element", 10**9, 1 / 1.3, call=call, memory=memory)(growth)


@row(
    '`denoise(method="sure")`, 10 × 4096² float32', "itself on 4096², per element", 10 * 4096**2, 1 / 1.3, method="sure"
)
@row("`denoise`, 10 × 4096² float32", "itself on 4096², per element", 10 * 4096**2, 1 / 1.3, method="surelet")
def denoise_growth(n, method):
    (truth, large), (small_truth, small) = scene(n, 2), scene(n // 10, 2)

    def agree(ours, theirs):
        assert max(np.std(ours - truth), np.std(theirs - small_truth)) < 25 / 2

    memory = 128 * MB + n if method == "surelet" else 64 * MB + 8 * n
    return Race(
        lambda: nm.denoise(large, method=method),
        lambda: nm.denoise(small, method=method),
        agree,
        memory,
        small.size / large.size,
    )
