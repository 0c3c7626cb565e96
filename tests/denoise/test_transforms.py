"""The wavelet kernels against PyWavelets, scikit-image and plain NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose, assert_array_equal
from skimage.restoration import denoise_wavelet

import fastnmm as nm
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.methods import classic, gating, surelet
from fastnmm._denoise.transforms import undecimated, wavelets
from fastnmm._engine.tiles import Piece, whole_box
from fastnmm._kernels.cpu.wavelet import LARGEST_KEPT, workspaces
from tests import naive
from tests.denoise import naive_surelet

pytestmark = pytest.mark.filterwarnings("ignore:Level value of")
ODD_SHAPES = [(2, 3), (17, 5), (33, 70), (3, 2, 5), (9, 14, 37)]


def scene(rng, shape, sigma=1.0):
    """Return waves with an edge, and the same with noise."""
    phase = sum(axis / (3 + at) for at, axis in enumerate(np.indices(shape, sparse=True)))
    truth = 4 * np.sin(phase / 2) + 9 * (np.sin(phase / 7) > 0.3)
    return truth, truth + sigma * rng.standard_normal(shape)


def check_decimated(x, name, levels=2):
    stack = x.reshape(1, *(1,) * (3 - x.ndim), *x.shape)
    transform = wavelets.Transform(wavelets.named(name), (0,) * (3 - x.ndim) + (levels,) * x.ndim)
    as_it_is = SimpleNamespace(
        prepare=lambda piece: Tile(piece.values.copy(), piece.core),
        put_back=lambda estimate, piece, dead, out: np.copyto(out, estimate),
    )
    ours = classic.Pyramid(transform, as_it_is, Piece(stack, None, None, whole_box(stack.shape[1:])), None, None)
    approximation = x
    for bands in ours.levels:
        theirs = [band for _, band in sorted(pywt.dwtn(approximation, name, "symmetric").items())]
        assert_allclose(bands.reshape(np.shape(theirs)), theirs, atol=1e-12)
        approximation = theirs[0]
    back = np.full(stack.shape, np.nan)
    ours.rebuild(np.zeros((1, levels, 2**x.ndim - 1)), back)
    assert_allclose(back.reshape(x.shape), x, atol=1e-9)


@pytest.mark.parametrize("name", ["haar", "db2", "db3", "sym8", "coif5"])
def test_decimated_transform_matches_pywavelets_and_inverts(rng, name):
    for shape in [*range(2, 41), *ODD_SHAPES]:
        check_decimated(rng.standard_normal(shape), name)


@pytest.mark.parametrize("shape", [(600_001,), (301, 4501), (61, 103, 141)])
def test_decimated_transform_across_tasks(rng, shape):
    check_decimated(rng.standard_normal(shape), "db3")


@pytest.mark.parametrize("name", ["haar", "sym4"])
@pytest.mark.parametrize("shape", [(64,), (16, 24), (8, 8, 16)])
def test_the_reference_transform_is_pywavelets_stationary_one(rng, name, shape):
    x, pair = rng.standard_normal(shape), naive_surelet.band_filters(name, 1)
    for key, theirs in pywt.swtn(x, name, 2)[0].items():
        ours = naive_surelet.correlate(x, [pair["ad".index(letter)] for letter in key])
        assert_allclose(np.roll(ours, 3 * (pywt.Wavelet(name).dec_len // 2 - 1), range(x.ndim)), theirs, atol=1e-12)


@pytest.mark.parametrize("wavelet", ["haar", "sym4"])
def test_undecimated_transform_inverts(rng, wavelet):
    """Far below the noise every gate is open, so removing each band whole must leave the low-pass part."""
    for shape in [*((n,) for n in range(16, 41)), (2, 9), *ODD_SHAPES[1:]]:
        x = rng.standard_normal(shape)
        denoiser = nm.fit_denoiser(x, 1e4, axes=range(x.ndim), wavelet=wavelet, levels=1)
        denoiser._pipeline.fitted.method.gates.mixes[...] = 1, 0, 0
        extended, low = (
            np.pad(x, [(0, n) for n in shape], "symmetric"),
            [naive_surelet.band_filters(wavelet, 0)[0]] * x.ndim,
        )
        smooth = naive_surelet.correlate(naive_surelet.correlate(extended, low), low, -1) / 2**x.ndim
        assert_allclose(denoiser(x), smooth[tuple(map(slice, shape))], atol=1e-9)


@pytest.mark.parametrize(("method", "theirs"), [("bayes", "BayesShrink"), ("universal", "VisuShrink")])
@pytest.mark.parametrize("wavelet", ["haar", "sym8"])
@pytest.mark.parametrize("shape", [(1001,), (67, 90), (20, 31, 24), (300, 4200)])
def test_classic_methods_match_scikit_image(rng, method, theirs, wavelet, shape):
    _, x = scene(rng, shape)
    expected = denoise_wavelet(x, 1.1, wavelet, wavelet_levels=3, method=theirs)
    assert_allclose(nm.denoise(x, 1.1, method=method, wavelet=wavelet, levels=3), expected, atol=1e-9)
    assert_allclose(nm.denoise(np.float32(x), 1.1, method=method, wavelet=wavelet, levels=3), expected, atol=1e-4)


def test_the_sure_method_is_the_exact_search_in_each_band(rng):
    _, x = scene(rng, (130, 75))
    low, *levels = pywt.wavedecn(x, "sym8", "symmetric", 3)
    shrunk = [
        {key: naive.soft_threshold(w, naive.sure_threshold(w, 1)[0]) for key, w in level.items()} for level in levels
    ]
    assert_allclose(
        nm.denoise(x, 1, method="sure", levels=3), pywt.waverecn([low, *shrunk], "sym8")[:130, :75], atol=1e-9
    )


@pytest.mark.parametrize(
    ("shape", "wavelet", "levels"),
    [
        ((37,), None, 1),
        ((1001,), None, 5),
        ((20_000,), None, 6),
        ((45, 70), None, 3),
        ((90, 140), None, 4),
        ((33, 40), "db2", 2),
        ((17, 36, 20), None, 2),
    ],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_default_method_matches_plain_numpy(rng, shape, wavelet, levels, mapped):
    sigma = rng.uniform(1, 4, shape) if mapped else 2.0
    _, x = scene(rng, shape, sigma)
    names = [wavelet] if wavelet else ["haar", "sym4"] if len(shape) == 1 else ["haar"]
    expected, sure = naive_surelet.denoise(x, sigma, names, levels)
    denoiser = nm.fit_denoiser(x, sigma, wavelet=wavelet, levels=levels)
    assert_allclose(denoiser(x), expected, atol=1e-7)
    fitted = denoiser._pipeline.fitted
    assert_allclose(fitted.method.error * denoiser.sigma**2, sure, atol=1e-7)
    assert_allclose(nm.denoise(np.float32(x), sigma, wavelet=wavelet, levels=levels), expected, atol=5e-3)


@pytest.mark.parametrize("leftover", [np.nan, np.inf, -1e30, 1e30])
@pytest.mark.parametrize("shape", [(1001,), (45, 70), (17, 36, 20)])
def test_what_was_left_in_the_workspace_does_not_matter(rng, shape, leftover):
    sigma = rng.uniform(1, 4, shape)
    x = np.float32(scene(rng, shape, sigma)[1])
    expected = nm.denoise(x, sigma, workers=1)
    workspaces(1, LARGEST_KEPT // 8, x.dtype).fill(leftover)
    assert_array_equal(nm.denoise(x, sigma, workers=1), expected)


@pytest.mark.parametrize(
    ("shape", "name", "levels"), [((37, 50), "haar", 4), ((21, 32), "db2", 3), ((6, 19, 9), "haar", 2)]
)
@pytest.mark.parametrize("spacing", [2, 4])
def test_a_fit_on_some_lines_is_one_with_the_others_dead(rng, shape, name, levels, spacing):
    values = scene(rng, shape)[1].reshape(1, *(1,) * (3 - len(shape)), *shape)
    transforms = (wavelets.Transform(wavelets.named(name), (0,) * (3 - len(shape)) + (levels,) * len(shape)),)
    covariance = undecimated.white_covariance(transforms[0])[None]
    rows = gating.GateInput(
        values, whole_box(values.shape[1:]), np.ones(1), np.zeros(1), rng.uniform(1, 2, values.shape)
    )
    dead = np.ones(values.shape, bool)
    dead[:, :, ::spacing] = False
    levels = transforms[0].levels
    thinned = gating.moments(transforms, values.shape[1:], covariance, spacing, levels, 1, rows)
    masked = gating.moments(transforms, values.shape[1:], covariance, 1, levels, 1, rows._replace(dead=dead))
    for ours, expected in zip(thinned, masked, strict=True):
        assert_allclose(ours, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "name", "levels"), [((96,), "sym4", 3), ((96,), "haar", 4), ((12, 10), "haar", 2), ((4, 5, 6), "haar", 1)]
)
def test_divergence_matches_a_brute_force_jacobian(rng, shape, name, levels):
    z = scene(rng, shape)[1] / 2
    trace = 0
    for index in np.ndindex(shape):
        step = np.zeros(shape)
        step[index] = 1e-5
        up, down = (
            np.array([term[index] for term, _, _ in naive_surelet.terms(z + s, name, levels)]) for s in (step, -step)
        )
        trace += (up - down) / 2e-5
    assert_allclose([slope.sum() for _, slope, _ in naive_surelet.terms(z, name, levels)], trace, atol=1e-5)


@pytest.mark.parametrize("shape", [(9000,), (190, 210), (30, 45, 50)])
def test_the_tile_size_changes_only_rounding(rng, monkeypatch, shape):
    _, x = scene(rng, shape)
    x[tuple(slice(n // 3, n // 2) for n in shape)] = np.nan
    x[tuple(slice(n // 2, n - 5) for n in shape)] = 7
    denoiser = nm.fit_denoiser(x, 1, levels=3)
    expected = denoiser(x)
    monkeypatch.setattr(surelet, "TILE", {1: (1, 1, 700), 2: (1, 23, 37), 3: (9, 17, 20)})
    assert_allclose(denoiser(x), expected, atol=1e-10)


@pytest.mark.parametrize("method", ["surelet", "sure", "bayes"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((300_000,), {}), ((700, 900), {}), ((40, 50, 60), {"axes": (1, 2)}), ((300, 600, 3), {"channel_axis": 2})],
)
def test_the_same_bits_for_any_workers(rng, method, shape, options):
    x = np.float32(scene(rng, shape)[1])
    expected = nm.denoise(x, method=method, workers=1, **options)
    for workers in 2, 3, 7:
        assert_array_equal(nm.denoise(x, method=method, workers=workers, **options), expected)
    assert_array_equal(nm.fit_denoiser(x, method=method, **options)(x), expected)
