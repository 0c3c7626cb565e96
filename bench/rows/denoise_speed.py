"""The speed and memory of the denoiser."""

import functools
import os

import numpy as np
import pywt
from scipy.ndimage import gaussian_filter
from skimage import data
from skimage.restoration import cycle_spin, denoise_wavelet

import fastnmm as nm
from bench.rows.denoise_quality import shapes
from bench.table import MB, Race, row

FIXED_MEMORY = 128 * MB + 64 * MB * (os.cpu_count() - 1)  # of the default method


def scene(n, ndim, dtype=np.float32):
    """Return about n samples of a tiled photograph or test signal, and the same with noise."""
    pattern = pywt.data.camera() if ndim == 2 else 600 * pywt.data.demo_signal("Doppler", 2**14)
    side = round(n ** (1 / ndim))
    truth = np.tile(pattern.astype(dtype), [-(-side // len(pattern))] * ndim)[(slice(side),) * ndim]
    return truth, truth + nm.normal(truth.shape, sigma=25, rng=0, dtype=dtype)


def no_worse(truth):
    def agree(ours, theirs):
        assert np.mean((ours - truth) ** 2) < 1.05 * np.mean((theirs - truth) ** 2)

    return agree


def race(truth, x, peer, memory, **options):
    ours = functools.partial(nm.denoise, x, **options)
    return Race(ours, lambda: peer(x), no_worse(truth), memory, into=lambda out: ours(out=out))


def spun(x):
    return cycle_spin(x, denoise_wavelet, max_shifts=3, workers=2)


def sym8(x):
    return denoise_wavelet(x, wavelet="sym8")


@row("`denoise`, 2¹⁶ float32, 1-D", '`denoise_wavelet(wavelet="sym8")`', 2**16, 0.15, 1, peer=sym8, ndim=1)
@row("`denoise`, 10⁷ float32, 1-D", '`denoise_wavelet(wavelet="sym8")`', 10**7, 1, 5, peer=sym8, ndim=1)
@row("`denoise`, 512² float32", "the same under `cycle_spin(max_shifts=3)`", 512**2, 3, 20, peer=spun)
@row("`denoise`, 4096² float32", "scikit-image `denoise_wavelet`", 4096**2, 7, 15, peer=denoise_wavelet)
@row("`denoise`, 512² float32", "scikit-image `denoise_wavelet`", 512**2, 0.8, 2, peer=denoise_wavelet)
@row("`denoise`, 200² float32", "scikit-image `denoise_wavelet`", 200**2, 0.9, 2, peer=denoise_wavelet)
@row("`denoise`, 128² float32", "scikit-image `denoise_wavelet`", 128**2, 0.5, 1, peer=denoise_wavelet)
def denoise(n, peer, ndim=2):
    truth, x = scene(n, ndim)
    return race(truth, x, peer, FIXED_MEMORY + x.size)


@row("`denoise`, 64³ float32", "scikit-image `denoise_wavelet`", 64**3, 0.15, 1)
def denoise_volume(n):
    side = round(n ** (1 / 3))
    places = np.arange(side) * len(shapes()) // side
    truth = shapes()[np.ix_(places, places, places)].astype(np.float32)
    x = truth + nm.normal(truth.shape, sigma=25, rng=0, dtype=np.float32)
    return race(truth, x, denoise_wavelet, FIXED_MEMORY + x.size)


@row("`denoise`, 128 traces of 2048, float32", 'a loop of `denoise_wavelet(wavelet="sym8")`', 128 * 2048, 3, 10)
def denoise_traces(n):
    truth = np.tile(600 * pywt.data.demo_signal("Doppler", 2048).astype(np.float32), (max(n // 2048, 2), 1))
    x = truth + nm.normal(truth.shape, sigma=25, rng=0, dtype=np.float32)
    return race(truth, x, lambda traces: np.array([sym8(trace) for trace in traces]), FIXED_MEMORY + x.size, axes=1)


@row("`denoise`, 512² float32 in colour", "scikit-image `denoise_wavelet`", 512**2, 1.5, 4)
def denoise_colour(n):
    side = round(n**0.5)
    truth = data.astronaut()[:side, :side].astype(np.float32)
    x = truth + nm.normal(truth.shape, sigma=25, rng=0, dtype=np.float32)
    return race(truth, x, functools.partial(denoise_wavelet, channel_axis=-1), FIXED_MEMORY + x.size, channel_axis=-1)


@row(
    "`denoise`, 4096² float32, correlated noise that grows with brightness",
    "scikit-image `denoise_wavelet`",
    4096**2,
    3.5,
    10,
)
def denoise_camera_noise(n):
    truth, _ = scene(n, 2)
    noise = gaussian_filter(nm.normal(truth.shape, rng=0, dtype=np.float32), 0.8)
    x = truth + noise / noise.std() * np.sqrt(2 * truth + 25)
    return race(truth, x, denoise_wavelet, FIXED_MEMORY + x.size)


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
    return race(truth, x, peer, 64 * MB + 8 * x.size, **options)


@row("`denoise`, 4096 images of 64², two cores", "itself on one", 4096**2, 1.3)
def denoise_batch(n):
    x = scene(n, 2)[1].ravel()[: n // 4096 * 4096].reshape(-1, 64, 64)
    return Race(
        *(functools.partial(nm.denoise, x, axes=(1, 2), workers=workers) for workers in (2, 1)),
        memory=FIXED_MEMORY + x.size,
        into=lambda out: nm.denoise(x, axes=(1, 2), out=out, workers=2),
    )


@row(
    '`denoise(method="sure")`, 10 × 4096² float32', "itself on 4096², per element", 10 * 4096**2, 1 / 1.3, method="sure"
)
@row("`denoise`, 10 × 4096² float32", "itself on 4096², per element", 10 * 4096**2, 1 / 1.3, method="surelet")
def denoise_growth(n, method):
    (truth, large), (small_truth, small) = scene(n, 2), scene(n // 10, 2)

    def agree(ours, theirs):
        assert max(np.std(ours - truth), np.std(theirs - small_truth)) < 25 / 2

    memory = FIXED_MEMORY + n if method == "surelet" else 64 * MB + 8 * n
    return Race(
        lambda: nm.denoise(large, method=method),
        lambda: nm.denoise(small, method=method),
        agree,
        memory,
        small.size / large.size,
        into=lambda out: nm.denoise(large, method=method, out=out),
    )
