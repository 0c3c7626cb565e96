"""The compiled views of white noise against plain NumPy, and the view from other channels."""

import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose
from scipy import ndimage

import fastnmm as nm
from fastnmm._denoise.noise import white
from fastnmm._denoise.noise.model import Survey
from fastnmm._kernels.cpu.wavelet import views
from fastnmm._kernels.cpu.wavelet.noise import quantile as compiled_quantile
from fastnmm._kernels.cpu.wavelet.views import CONFIDENCE, TOLERANCE
from tests.denoise.noise.simulated import amplified_photons, blurred_noise, gain, simulate
from tests.denoise.noise.test_cells import whole
from tests.denoise.scenes import cube

every_case = pytest.mark.parametrize(
    ("kind", "shape"), [("walk", (1, 1, 3000)), ("spikes", (1, 1, 700)), ("steps", (1, 70, 90)), ("tone", (20, 20, 20))]
)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def quantile(values, share):
    return np.sort(values, axis=None)[int(share * values.size)]


def chi_square(freedom, score):
    return (1 - 2 / (9 * freedom) + score * np.sqrt(2 / (9 * freedom))) ** 3


@pytest.fixture
def examine(monkeypatch):
    """Return a function that gives what is found in a stack, and the excerpt, the views and the score behind that."""
    weigh, calls = views.weigh, []
    monkeypatch.setattr(views, "weigh", lambda *arguments: calls.append(arguments) or weigh(*arguments))

    def examine(stack):
        with np.errstate(all="ignore"):
            found = white.examine(
                Survey([whole(stack)], stack.shape[1:], np.ones((len(stack), 1)), None, None, True, 1)
            )
        excerpt, _, every_view, score, *_ = calls.pop()
        return found, excerpt, every_view, score

    return examine


def plain_cells(cells):
    """Return the level, error, texture and rise that the cells of the first row give, and their features."""
    power, sizes, mean = cells.power[0].astype(float), cells.sizes, cells.mean[0]
    least, greatest = cells.least[0], cells.greatest[0]
    inside = (least > least.min()) & (greatest < greatest.max())
    usable = inside if inside.sum() >= 32 else np.ones_like(inside)
    texture, fine = (np.average(power[ring : ring + 2], 0, sizes[ring : ring + 2]) for ring in (1, 3))
    quartile, count = quantile(texture[usable], 0.25), usable.sum() * cells.independent
    most = quantile(fine[usable & (texture <= quartile)], 0.5) / chi_square(sizes[3:].sum(), 0) * (1 + 4 / count**0.5)
    quiet = usable & (texture <= max(quartile, most)) & (fine <= most * chi_square(sizes[3:].sum(), 4))
    variance, error = fine[quiet].mean(), np.sqrt(2 / sizes[3:].sum() / (quiet.sum() * cells.independent))
    looks_white = texture < 1.5 * fine
    rise = (
        np.corrcoef(mean[looks_white], np.log(fine[looks_white]))[0, 1] * (looks_white.sum() * cells.independent) ** 0.5
    )

    low, middle = (quantile(power[ring, usable], 0.25) / chi_square(sizes[ring], -0.6745) for ring in (1, 2))
    shading, skewness = np.log(mean.var() * sizes.sum() / low).clip(0, 6), cells.skewness[0]
    features = [
        np.log(quantile(power[0, usable], 0.25) / variance).clip(-1, 4),
        *np.minimum(np.abs(np.log([low, low, middle] / variance)), [4, 1, 1]),
        min(abs(np.log(power[3, quiet].sum() / power[4, quiet].sum())), 3),
        shading,
        min(skewness.mean(), 0.6),
        skewness[quiet].mean(),
        error,
        error * shading,
    ]
    return [variance, error, quartile / chi_square(sizes[1:3].sum(), -0.6745), rise], features


def plain_uppers(lines):
    """Return the upper bounds from the periodogram of some planes, and from their neighbours."""
    window = white._window(*lines.shape)
    planes = lines.reshape(len(lines), -1)
    windowed = (planes - np.average(planes, 1, window.weights**2, keepdims=True)) * window.weights
    size = 2 * window.turns.size
    steps = np.arange(size // 2) * 2 + 0.5
    power = np.abs(np.fft.fft(windowed.ravel(), 2 * size)[(2 * steps).astype(int)]) ** 2
    angles = 2 * np.pi * steps / size
    frequency = np.hypot(np.sin(angles / 2), np.sin(lines.shape[2] * angles / 2) * (lines.shape[1] > 1))
    least = min(quantile(band, 0.25) for band in power[np.argsort(frequency)].reshape(4, -1)) / -np.log(0.75)
    first, third = np.diff(lines)[..., 1:-1], np.diff(lines, 3)
    level = min(quantile(first**2, 1 / 8) / 2, quantile(third**2, 1 / 8) / 20) / 0.157311**2
    error = 2 * ((third.size / 8) ** -0.5 + 8 / third.size)
    return TOLERANCE * least * np.exp(CONFIDENCE * window.error), TOLERANCE * level * np.exp(CONFIDENCE * error)


@every_case
@every_dtype
def test_the_compiled_views_match_plain_numpy(rng, examine, kind, shape, dtype):
    found, excerpt, every_view, score = examine(simulate(rng, kind, shape, "normal", 0.3)[0].astype(dtype)[None])

    (level, error, texture, rise), features = plain_cells(found.cells)
    assert white.fine_levels(found.cells) == pytest.approx(level, rel=1e-4)
    assert found.texture == pytest.approx(texture * np.exp(-CONFIDENCE * error), rel=1e-4)
    assert views._rise_with_brightness(found.cells, 0) == pytest.approx(rise, rel=1e-4, abs=1e-5)
    assert_allclose(score.features[0, :10], features, rtol=1e-4, atol=1e-5)
    assert_allclose(every_view[:2, 0, 0], plain_uppers(excerpt.filled[0].astype(float)), rtol=1e-3)
    assert found.most == pytest.approx(min(level, *every_view[:, 0, 0]), rel=1e-4)


def test_a_compiled_quantile_leaves_out_gaps(rng):
    powers = np.float32([*rng.lognormal(0, 9, 101), 0, 0, np.nan, -np.nan, np.inf])
    for share in 0, 0.125, 0.5, 0.99:
        assert compiled_quantile(powers, share) == quantile(powers[:-3], share)
    assert np.isnan(compiled_quantile(powers[-3:], 0.5))


@pytest.mark.parametrize("shape", [(1, 1, 64), (1, 1, 4000), (1, 12, 12), (1, 64, 64), (16, 16, 16)], ids=str)
def test_every_view_bounds_white_noise_at_any_size(rng, examine, shape):
    tile = whole(rng.standard_normal((200, *shape)))
    found, _, every_view, _ = examine(tile.values)
    with np.errstate(all="ignore"):
        others = [white._by_prediction(tile, shape), white._by_lags([tile], shape, 1)]
    for upper, _, lower in np.swapaxes([*every_view[:2], *others], 1, 2):
        assert np.median(upper) > 0.8
        assert np.mean(lower > 1) < 0.05
    assert np.median(found.variance) == pytest.approx(1, abs=0.2)


def test_a_copy_of_noise_is_still_noise(rng):
    """Four of an electrocardiogram's twelve leads are sums of the first two, rounded."""
    heart = ndimage.gaussian_filter1d(np.tile(pywt.data.ecg(), 8), 3, output=float)
    beats = np.column_stack([np.roll(heart, 4 * shift) for shift in range(4)])
    sums = np.hstack([np.eye(8), np.vstack([[[-1, -0.5, 1, -0.5], [1, -0.5, -0.5, 1]], np.zeros((6, 4))])])
    truth = beats @ rng.uniform(-4, 4, (4, 8)) @ sums
    x = np.round(truth + 25 * rng.standard_normal((len(truth), 8)) @ sums)
    denoiser = nm.fit_denoiser(x, channel_axis=1)
    assert_allclose(denoiser.sigma, (x - truth).std(axis=0), rtol=0.12)
    assert gain(x, denoiser(x), truth) > gain(x, nm.denoise(x, axes=0), truth) - 0.3 > 5


def test_other_bands_show_noise_that_is_correlated_along_the_scan(rng):
    truth = cube(rng, 64, 100)
    noise = 0.02 * rng.standard_normal(truth.shape)
    noise[..., :10] = 0.2 * blurred_noise(rng, (64, 64, 10), (0, 2, 0))
    denoiser = nm.fit_denoiser(truth + noise, channel_axis=-1)
    assert_allclose(denoiser.sigma, noise.std(axis=(0, 1)), rtol=0.15)
    assert gain(truth + noise, denoiser(truth + noise), truth) > 4


def test_a_feature_that_only_one_band_has_is_not_its_noise(rng):
    truth = 5 * cube(rng, 64, 100, blur=2).astype(float)
    truth[..., 40] += blurred_noise(rng, (64, 64), 2)
    x = truth + 0.02 * rng.standard_normal(truth.shape)
    denoiser = nm.fit_denoiser(x, channel_axis=-1)
    assert denoiser.sigma[40] < 0.04
    assert gain(x[..., 40], denoiser(x)[..., 40], truth[..., 40]) > 0


@pytest.mark.parametrize("read_noise", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("glow", [0, 100])
def test_frames_of_amplified_photons_show_their_noise(rng, glow, read_noise):
    scene = glow + ndimage.gaussian_filter(pywt.data.camera()[100:228, 200:328], 3, output=float)
    truth = np.tile(0.6 * scene / scene.mean(), (20, 1, 1))
    x = amplified_photons(rng, truth, 1, read_noise)
    assert gain(x, nm.denoise(x), truth) > 13
