"""Each model of noise on simulated data, and the choice between them."""

import dataclasses
import functools
import pickle

import dask.array as da
import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal
from skimage import data

import fastnmm as nm
from fastnmm._denoise.noise.model import Noise, NoiseModel
from fastnmm._denoise.noise.table import MODELS
from tests.denoise.noise.simulated import autoregressive_noise, blurred_noise, camera, dark_field, detector, gain, voice

PHOTO = pywt.data.camera()[64:320, 128:384].astype(float)
COLOUR = data.astronaut()[:256, 100:356].astype(float)
pytestmark = pytest.mark.filterwarnings("ignore:nothing was removed")
every_dimension = pytest.mark.parametrize("ndim", [1, 2, 3])


@functools.cache
def scene(ndim):
    """Return values from about 10 to 250, with flat parts, slopes and edges."""
    if ndim == 1:
        return 80 + 32 * pywt.data.demo_signal("Blocks", 16384)
    if ndim == 2:
        return PHOTO
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, 64)] * 3, indexing="ij")
    return 50 + 40 * x + 150 * ((x - 0.5) ** 2 + (y - 0.4) ** 2 + (z - 0.4) ** 2 < 0.3)


def with_gaps(rng, x):
    x = x.astype(float)
    x[rng.random(x.shape) < 0.02] = np.nan
    x[tuple(slice(length // 8) for length in x.shape)] = np.nan
    return x


@every_dimension
@pytest.mark.parametrize("gaps", [False, True])
def test_white_noise_is_gaussian(rng, ndim, gaps):
    x = scene(ndim) + 10 * rng.standard_normal(scene(ndim).shape)
    x = with_gaps(rng, x) if gaps else x
    denoiser = nm.fit_denoiser(x)
    assert denoiser.noise.model == "gaussian"
    assert denoiser.noise.sigma == denoiser.sigma == pytest.approx(10, rel=0.05)
    assert denoiser.noise.gain == denoiser.noise.correlation == 0
    assert_array_equal(denoiser(x), nm.denoise(x, noise="gaussian"))


@pytest.mark.parametrize("sigma", [15, 25, 40])
def test_clipping_does_not_hide_the_noise(rng, sigma):
    truth = pywt.data.camera().astype(float)
    x = (truth + sigma * rng.standard_normal(truth.shape)).clip(0, 255).round()
    assert gain(x, nm.denoise(x), truth) > gain(x, nm.denoise(x, sigma), truth) - 0.4 > 3


@pytest.mark.parametrize("shape", [(64,), (300,), (10, 12), (2, 60), (5, 5, 5), (5, 20, 20)], ids=str)
def test_sigma_of_small_signals(rng, shape):
    axes = tuple(range(1, 1 + len(shape)))
    noise = nm.fit_denoiser(rng.standard_normal((200, *shape)), axes=axes).noise
    assert np.median(noise.sigma) == pytest.approx(1, abs=0.1)
    assert np.mean(noise.sigma < 0.3) < (0.2 if np.prod(shape) < 200 else 0.05)  # so few may be a chord
    assert np.mean(noise.model == "gaussian") > 0.98


@pytest.mark.parametrize("shape", [(16,), (31,), (4, 4), (9, 11), (3, 3, 3)], ids=str)
def test_data_too_small_to_show_its_noise_needs_a_sigma(rng, shape):
    x = rng.standard_normal((50, *shape))
    axes = tuple(range(1, 1 + len(shape)))
    assert_array_equal(nm.denoise(x, axes=axes), x)
    assert nm.denoise(x, 1, axes=axes).var() < 0.5
    assert nm.denoise(x, axes=axes, noise_sample=rng.standard_normal([20 * side for side in shape])).var() < 0.5


@every_dimension
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("offset", [-300, 1e6])
def test_a_detector_is_poisson_gaussian(rng, ndim, gaps, offset):
    truth = offset + scene(ndim)
    x = offset + detector(rng, scene(ndim), 4, read_noise=3)
    x = with_gaps(rng, x) if gaps else x
    denoiser = nm.fit_denoiser(x)
    found = denoiser.noise
    assert found.model == "poisson-gaussian"
    assert found.gain == pytest.approx(4, rel=0.2 if gaps else 0.15)  # fewer cells, so a smaller share of the line
    assert found.gain * (offset + 50) + found.constant == pytest.approx(4 * 50 + 9, rel=0.1)
    assert found.sigma == pytest.approx(np.nanstd(x - truth), rel=0.06)
    assert gain(x, denoiser(x), truth) > gain(x, nm.denoise(x, noise="gaussian"), truth) + 1
    assert gain(x, denoiser(x), truth) > gain(x, nm.denoise(x, noise="poisson-gaussian"), truth) - 0.2


@pytest.mark.parametrize("noise", ["auto", "poisson"])
def test_sparse_counts(rng, noise):
    truth = 6 * (PHOTO / 255) ** 3
    x = rng.poisson(truth)
    denoiser = nm.fit_denoiser(x, noise=noise)
    assert denoiser.noise.gain == pytest.approx(1, rel=0.1)
    assert denoiser.sigma == pytest.approx(truth.mean() ** 0.5, rel=0.15)
    assert denoiser(x).mean() == pytest.approx(x.mean(), rel=0.005)
    assert gain(x, denoiser(x), truth) > 9


def test_sparse_photons_beside_a_bright_texture_are_not_correlated_noise(rng):
    truth = np.full((128, 128), 3.0)
    truth[:, 80:] += 150 * ndimage.gaussian_filter(rng.random((128, 48)) < 0.3, 1.5, output=float)
    x = detector(rng, truth, 20, read_noise=0.5)
    assert nm.fit_denoiser(x).noise.model == "poisson-gaussian"


@pytest.mark.parametrize("noise", ["auto", "poisson-gaussian"])
def test_a_dark_field_with_a_few_dim_cells_shows_its_gain(rng, noise):
    truth = 25 * dark_field(rng)
    x = 5 + detector(rng, truth, 25, read_noise=0.7)
    denoiser = nm.fit_denoiser(x, noise=noise)
    assert denoiser.noise.gain == pytest.approx(25, rel=0.2)
    blurred = max(gain(x, ndimage.gaussian_filter(x, width), 5 + truth) for width in (1, 1.5, 2))
    assert gain(x, denoiser(x), 5 + truth) > blurred


@pytest.mark.parametrize(("side", "channels"), [(48, 32), (48, 400), (16, 400)])
def test_many_channels_show_their_noise_under_any_texture(rng, side, channels):
    truth = rng.random((side, side, 3)) @ rng.uniform(1, 3, (3, channels))
    sigma = np.linspace(0.05, 0.2, channels)
    found = nm.fit_denoiser(truth + sigma * rng.standard_normal(truth.shape), channel_axis=-1).sigma
    assert np.median(found / sigma) == pytest.approx(1.05, abs=0.1)


@pytest.mark.parametrize("gap", [np.s_[20_000:30_000], np.s_[15_000:45_000]], ids=["short", "long"])
def test_one_long_gap_does_not_hide_the_noise_of_a_tone(rng, gap):
    x = 4 * np.sin(np.arange(60_000) / 3) + rng.standard_normal((2, 60_000))
    x[0, gap] = np.nan
    sigmas = nm.fit_denoiser(x, axes=1).sigma
    assert_allclose(sigmas, 1, rtol=0.05)
    assert_allclose(sigmas, [nm.fit_denoiser(row).sigma for row in x], rtol=1e-12)


def test_like_frames_show_their_noise_under_any_texture(rng):
    x = 50 * rng.standard_normal((48, 48)) + rng.standard_normal((32, 48, 48))
    assert nm.fit_denoiser(x).sigma == pytest.approx(1, rel=0.05)


def test_each_channel_has_its_gain(rng):
    x = detector(rng, COLOUR, np.array([2, 4, 8]), read_noise=2)
    denoiser = nm.fit_denoiser(x, channel_axis=-1)
    assert_allclose(denoiser.noise.gain, [2, 4, 8], rtol=0.12)
    assert gain(x, denoiser(x), COLOUR) > gain(x, nm.denoise(x, axes=(0, 1)), COLOUR) + 1


def test_texture_that_hides_a_given_noise_does_not_move_it_among_channels(rng):
    truth = data.grass()[:256, :256, None] * np.array([0.6, 1, 0.4])
    x = truth + 15 * rng.standard_normal(truth.shape)
    assert gain(x, nm.denoise(x, 15, channel_axis=-1), truth) > 6.5


def test_grey_counts_saved_in_colour(rng):
    grey = detector(rng, PHOTO, 5)
    estimate = nm.denoise(np.dstack([grey] * 3), channel_axis=-1)
    assert gain(grey, estimate[..., 1], PHOTO) > 4
    assert gain(grey, estimate[..., 1], PHOTO) == pytest.approx(gain(grey, nm.denoise(grey), PHOTO), abs=0.3)


def test_poisson_gaussian_finds_no_gain_in_steady_noise(rng):
    x = PHOTO + 10 * rng.standard_normal(PHOTO.shape)
    denoiser = nm.fit_denoiser(x, noise="poisson-gaussian")
    assert denoiser.noise.gain < 0.1
    assert gain(x, denoiser(x), PHOTO) > gain(x, nm.denoise(x), PHOTO) - 0.1 > 2


@every_dimension
@pytest.mark.parametrize("gaps", [False, True])
def test_blurred_noise_is_correlated(rng, ndim, gaps):
    truth = scene(ndim)
    x = truth + 15 * blurred_noise(rng, truth.shape)
    x = with_gaps(rng, x) if gaps else x
    denoiser = nm.fit_denoiser(x, noise="auto" if ndim > 1 else "correlated")
    assert denoiser.noise.model == "correlated"
    assert denoiser.sigma == pytest.approx(15, rel=0.2)
    assert denoiser.noise.correlation == pytest.approx(np.exp(-1 / 4), abs=0.1)
    assert denoiser.mse is None
    assert gain(x, denoiser(x), truth) > 3


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("frames", [6, 24])
def test_a_stack_of_frames_is_correlated_within_each(rng, frames, axis):
    truth = np.stack([PHOTO[shift : shift + 160] for shift in range(frames)], axis)
    x = truth + 20 * np.stack([blurred_noise(rng, (160, 256)) for _ in range(frames)], axis)
    denoiser = nm.fit_denoiser(x)
    assert denoiser.noise.model == "correlated"
    assert denoiser.sigma == pytest.approx(20, rel=0.2)
    assert gain(x, denoiser(x), truth) > 5


@every_dimension
def test_mildly_filtered_noise_is_correlated(rng, ndim):
    x = scene(ndim) + 8 * autoregressive_noise(rng, scene(ndim).shape, 0.35)
    assert gain(x, nm.denoise(x), scene(ndim)) > 3


@pytest.mark.parametrize("name", ["Bumps", "Doppler"])
def test_there_is_no_cliff_in_correlation_or_in_size(rng, name):
    truth = pywt.data.demo_signal(name, 4096)
    truth *= 7 / truth.std()
    white = rng.standard_normal(truth.size)
    by_correlation = []
    for correlation in np.arange(0, 0.55, 0.05):
        x = truth + signal.lfilter([1], [1, -correlation], white)
        by_correlation.append(gain(x, nm.denoise(x), truth))
    assert min(by_correlation) > 4
    assert np.abs(np.diff(by_correlation)).max() < 2

    noisy = truth[::2] + autoregressive_noise(rng, (2048, 24), 0.3).T
    shorter, longer = (gain(noisy[:, :n], nm.denoise(noisy[:, :n], axes=1), truth[::2][:n]) for n in (2047, 2048))
    assert shorter == pytest.approx(longer, abs=1)


@pytest.mark.parametrize("kept", [1 / 3, 19 / 24])
def test_a_hiss_that_is_cut_off_is_correlated(rng, kept):
    """As resampling from 16 to 48 kHz leaves it, or a cut at 19 kHz."""
    truth = signal.resample_poly(voice(rng, 32000), 3, 1)
    hiss = np.convolve(rng.standard_normal(truth.size), signal.firwin(201, kept), "same")
    x = truth + hiss * truth.std() / hiss.std()
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(truth.std(), rel=0.15)
    assert gain(x, denoiser(x), truth) > 6


def test_correlated_noise_may_grow_with_brightness(rng):
    truth = ndimage.gaussian_filter(pywt.data.camera().astype(float), 2)
    x = truth + np.sqrt(20 + truth) * blurred_noise(rng, truth.shape)
    estimate = nm.denoise(x)
    for part in truth < 50, truth > 170:
        assert gain(x[part], estimate[part], truth[part]) > 5


def test_blurred_photons_are_found_beside_a_dark_subject(rng):
    truth = pywt.data.camera().astype(float)
    x = truth + ndimage.gaussian_filter(detector(rng, truth, 10, read_noise=10) - truth, 0.8)
    assert gain(x, nm.denoise(x), truth) > 3


@pytest.mark.parametrize(("photons", "quality"), [(100, None), (300, 90)])
def test_a_camera_is_correlated(rng, photons, quality):
    x, truth = camera(rng, data.coffee(), photons, quality)
    denoiser = nm.fit_denoiser(x, channel_axis=-1)
    assert denoiser.noise.model == "correlated"
    assert gain(x, denoiser(x), truth) > 2.5


@pytest.mark.parametrize("texture", ["grass", "gravel", "brick"])
@pytest.mark.parametrize("sigma", [2, 5, 15])
def test_texture_is_not_correlated_noise(rng, texture, sigma):
    truth = getattr(data, texture)()[:256].astype(float)
    x = truth + sigma * rng.standard_normal(truth.shape)
    denoiser = nm.fit_denoiser(x)
    assert denoiser.noise.model == "gaussian"
    assert gain(x, denoiser(x), truth) > -0.1


@every_dimension
@pytest.mark.parametrize("method", ["surelet", "sure"])
def test_a_sample_gives_the_levels(rng, ndim, method):
    truth = scene(ndim)
    x = truth + 15 * autoregressive_noise(rng, truth.shape)
    dark = 1000 + 15 * autoregressive_noise(rng, [length * 3 // 4 for length in truth.shape])
    denoiser = nm.fit_denoiser(with_gaps(rng, x), noise_sample=with_gaps(rng, dark), method=method)
    assert denoiser.noise.model == "correlated"
    assert denoiser.sigma == pytest.approx(15, rel=0.08)
    assert denoiser.noise.correlation == pytest.approx(0.8 / ndim, abs=0.05)
    assert gain(x, denoiser(x), truth) > max(gain(x, nm.denoise(x, noise="gaussian", method=method), truth) + 1, 3)


def test_a_sample_shows_noise_that_channels_share(rng):
    def noise(n):
        return autoregressive_noise(rng, (n, 1)) + 0.1 * rng.standard_normal((n, 2))

    truth = np.column_stack([scene(1), scene(1)]) / 10
    x = truth + noise(16384)
    denoiser = nm.fit_denoiser(np.stack([x, x]), axes=1, channel_axis=2, noise_sample=noise(5000))
    assert_allclose(denoiser.sigma, np.ones((2, 2)), rtol=0.1)
    assert gain(x, denoiser(np.stack([x, x]))[1], truth) > 7


@pytest.mark.parametrize("length", [16, 100, 100_000])
def test_a_white_sample_is_gaussian(rng, length):
    x = scene(1) + 5 * rng.standard_normal(16384)
    quiet = 5 * rng.standard_normal(length)
    found = nm.fit_denoiser(x, noise_sample=quiet).noise
    assert found.model == "gaussian"
    assert found.sigma == pytest.approx(quiet.std(), rel=0.01 + 1 / length**0.5)


def test_a_dark_frame_does_not_hide_the_noise_of_the_photons(rng):
    x = detector(rng, PHOTO, 4, read_noise=3)
    assert nm.fit_denoiser(x, noise_sample=3 * rng.standard_normal((100, 100))).noise.model == "poisson-gaussian"


def test_a_silent_sample_leaves_the_data(rng):
    x = rng.standard_normal(1000)
    assert_array_equal(nm.denoise(x, noise_sample=np.zeros(500)), x)


@pytest.mark.parametrize("method", ["sure", "bayes"])
def test_the_classic_methods_take_the_models(rng, method):
    for x in detector(rng, PHOTO, 8, read_noise=3) - 50, PHOTO - 50 + 20 * blurred_noise(rng, PHOTO.shape):
        plain = nm.denoise(x, noise="gaussian", method=method)
        assert gain(x, nm.denoise(x, method=method), PHOTO - 50) > gain(x, plain, PHOTO - 50) + 1


def mixed_frames(rng, truth):
    widths = (1, 1, 0)[: truth.ndim]
    noises = 20 * rng.standard_normal(truth.shape), 20 * blurred_noise(rng, truth.shape, widths)
    return np.array([truth + noises[0], detector(rng, truth, 6), truth + noises[1], 0 * truth])


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("method", ["surelet", "sure"])
def test_each_of_a_batch_has_its_own_model(rng, colour, method):
    options = {"method": method, "channel_axis": -1 if colour else None}
    truth = ndimage.gaussian_filter((COLOUR if colour else PHOTO)[:96, :96], 2, axes=(0, 1))
    frames = mixed_frames(rng, truth)
    denoiser = pickle.loads(pickle.dumps(nm.fit_denoiser(frames, axes=(1, 2), **options)))
    assert denoiser.noise.model.tolist() == ["gaussian", "poisson-gaussian", "correlated", "gaussian"]
    for together, frame in zip(denoiser(frames), frames, strict=True):
        assert_allclose(together, nm.denoise(frame, **options), atol=1e-8)


def test_chunks_and_workers_do_not_matter(rng):
    frames = mixed_frames(rng, np.tile(PHOTO, (1, 3))).astype(np.float32)
    expected = nm.denoise(frames, axes=(1, 2), workers=1)
    assert_array_equal(nm.denoise(frames, axes=(1, 2), workers=2), expected)
    assert_allclose(nm.denoise(da.from_array(frames, (2, 100, 300)), axes=(1, 2)).compute(), expected, atol=1e-3)


@pytest.mark.parametrize("scale", [2.0**-300, 2.0**300])
def test_scale_does_not_matter(rng, scale):
    frames = mixed_frames(rng, PHOTO)
    assert_allclose(nm.denoise(frames * scale, axes=(1, 2)) / scale, nm.denoise(frames, axes=(1, 2)), atol=1e-8)


@pytest.mark.parametrize("noise", ["auto", "poisson", "poisson-gaussian", "correlated"])
@pytest.mark.parametrize("shape", [(1,), (3,), (17,), (2, 9), (70, 70), (2, 3, 40)], ids=str)
def test_every_model_takes_awkward_data(rng, noise, shape):
    counts = rng.poisson(3.0, shape).astype(float)
    lone = np.full(shape, np.nan)
    lone.flat[0] = 2
    frames = np.array([counts, 0 * counts, np.nan * counts, lone, np.cumsum(np.ones(shape), axis=-1)])
    axes = tuple(range(1, frames.ndim))
    estimate = nm.denoise(frames, axes=axes, noise=noise)
    assert_array_equal(np.isfinite(estimate), np.isfinite(frames))
    assert_array_equal(estimate[1:4], frames[1:4])
    in_colour = nm.denoise(frames, axes=axes, channel_axis=0, noise=noise)
    assert_array_equal(np.isfinite(in_colour), np.isfinite(frames))


def test_the_record_prints_what_was_found(rng):
    frames = mixed_frames(rng, PHOTO)
    white, photons, blurred = (nm.fit_denoiser(frame).noise for frame in frames[:3])
    assert str(white) == f"gaussian noise, sigma {white.sigma:.3g}"
    assert str(photons) == f"poisson-gaussian noise, sigma {photons.sigma:.3g}, gain {photons.gain:.3g}"
    assert str(blurred).endswith(f", correlation of neighbours {blurred.correlation:.2f}")
    assert str(nm.fit_denoiser(np.tile(frames, (2, 1, 1)), axes=(1, 2)).noise).startswith(
        "correlated noise in 2 and gaussian noise in 4 and poisson-gaussian noise in 2, sigma 0 to "
    )
    assert str(nm.fit_denoiser(np.empty((0, 5))).noise) == "no data"


def test_a_new_model_is_one_function_and_one_line(rng, monkeypatch):
    """Speckle, whose standard deviation is a fifth of the mean."""

    @dataclasses.dataclass(frozen=True)
    class Squared:
        typical: np.ndarray

        def at(self, values):
            return (values / self.typical.reshape(-1, 1, 1, 1)) ** 2

    def fit(survey):
        mean = np.mean([tile.values.mean(axis=(1, 2, 3)) for tile in survey.tiles], axis=0).reshape(survey.unit.shape)
        return dataclasses.replace(Noise.white(survey, "speckle", mean / 5), local=Squared(mean))

    monkeypatch.setitem(MODELS, "speckle", NoiseModel(fit, MODELS["gaussian"].fit_components))
    x = PHOTO * (1 + rng.standard_normal(PHOTO.shape) / 5)
    denoiser = nm.fit_denoiser(x, noise="speckle")
    assert denoiser.noise.model == "speckle"
    assert gain(x, denoiser(x), PHOTO) > gain(x, nm.denoise(x, noise="gaussian"), PHOTO) + 3
