"""Wild values, many gaps, extreme scales, and sizes past the limits."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests.denoise.test_denoise import CAMERA, COLOUR, DOPPLER, error, every_method, noisy

PHOTO = CAMERA[:256, 100:356]


@pytest.mark.parametrize("method", ["surelet", "bayes"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("truth", "place", "value"),
    [
        (PHOTO, np.s_[100, 100], 9.97e36),
        (PHOTO, np.s_[0, 0], -3.4e38),
        (PHOTO, np.s_[100:103, 100:120], 9.97e36),
        (PHOTO, np.s_[::9, ::7], 1e20),
        (PHOTO, np.s_[100:102, 100:102], 1e6),
        (PHOTO, np.s_[:, 77], 1e6),
        (10 * DOPPLER, np.s_[4000], 1e7),
    ],
)
def test_wild_values_are_as_if_not_there(rng, method, dtype, truth, place, value):
    x = noisy(rng, truth, 10).astype(dtype)
    x[place] = np.nan
    expected = nm.denoise(x, method=method)
    others = np.isfinite(x)
    x[place] = value
    estimate = nm.denoise(x, method=method)
    assert_array_equal(estimate[place], x[place])
    assert_allclose(estimate[others], expected[others], atol=1e-3)
    assert error(estimate, truth, others) < error(x, truth, others) - 2


@pytest.mark.parametrize("offset", [1e4, 1e8, 1e12])
def test_an_offset_of_one_part_leaves_the_rest_alone(rng, offset):
    x = noisy(rng, PHOTO, 10)
    step = offset * (np.arange(256) >= 128)
    far = np.s_[:, np.r_[:100, 156:256]]
    assert error(nm.denoise(x + step) - step, PHOTO, far) < error(nm.denoise(x), PHOTO, far) + 0.2 < 17


@pytest.mark.parametrize("value", [4095, 65535])
def test_saturated_pixels_do_no_harm(rng, value):
    truth = PHOTO.copy()
    hot = rng.random(truth.shape) < 0.05
    x = noisy(rng, truth, 5)
    x[hot] = truth[hot] = value
    assert error(nm.denoise(x, 5), truth) < error(x, truth)
    assert error(nm.denoise(x), truth) < error(x, truth) + 0.01


@pytest.mark.parametrize(("missing", "gain"), [(0.1, 8), (0.5, 2)])
def test_a_steep_wave_gains_in_spite_of_gaps(rng, missing, gain):
    truth = 100 * np.sin(np.arange(8192) / 30)
    x = noisy(rng, truth, 0.1)
    live = rng.random(x.size) > missing
    x[~live] = np.nan
    assert error(nm.denoise(x, 0.1), truth, live) < error(x, truth, live) - gain
    assert error(nm.denoise(x), truth, live) < error(x, truth, live) + 0.01


@every_method
@pytest.mark.parametrize("scale", [1e-300, 1e300])
@pytest.mark.parametrize("sigma", [None, 10])
def test_any_scale_gives_the_answer_at_scale_one(rng, method, scale, sigma):
    x = noisy(rng, COLOUR[:64, :64], 10)
    x[5, 5] = np.nan
    expected = nm.fit_denoiser(x, sigma, channel_axis=2, method=method)
    scaled = nm.fit_denoiser(x * scale, sigma and sigma * scale, channel_axis=2, method=method)
    assert_allclose(scaled.sigma / scale, expected.sigma, rtol=1e-6)
    assert_allclose(scaled(x * scale) / scale, expected(x), atol=1e-3)
    with pytest.raises(ValueError, match="cannot hold the scale"):
        scaled(np.float32(x))


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_a_map_at_any_scale(rng, scale):
    sigma = rng.uniform(5, 20, (64, 64))
    x = noisy(rng, PHOTO[:64, :64], sigma)
    assert_allclose(nm.denoise(x * scale, sigma * scale) / scale, nm.denoise(x, sigma), atol=1e-6)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.zeros((30, 20_000)), {"channel_axis": 1}),
        (np.zeros((64, 64, 64)), {"levels": 6}),
        (np.broadcast_to(1.0, (10**5, 10**5)), {}),
        (np.broadcast_to(1.0, 10**13), {}),
        (da.zeros(10**13, chunks=10**11), {}),
    ],
)
@pytest.mark.parametrize("call", [nm.denoise, nm.fit_denoiser])
def test_sizes_past_a_limit_are_refused(call, x, options):
    with pytest.raises(ValueError, match=r"the limit.* is [\d,]+"):
        call(x, **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 1000), {"channel_axis": 1}),
        ((40, 5000), {"channel_axis": 1, "method": "bayes"}),
        ((100, 5, 5, 5), {"axes": (1, 2, 3), "method": "bayes", "wavelet": "db20"}),
    ],
)
def test_memory_keeps_in_step_with_awkward_shapes(rng, shape, options):
    x = rng.standard_normal(shape, np.float32)
    nm.denoise(x[:20, :20], **options)  # compile
    tracemalloc.start()
    estimate = nm.denoise(x, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6
    assert estimate.std() < 0.9 * x.std()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((200_000, 5), {}),
        ((200_000, 5), {"channel_axis": 1}),
        ((20_000, 6, 6), {}),
        pytest.param((40_000, 64), {"channel_axis": 1}, marks=pytest.mark.slow),
        pytest.param((128, 128, 400), {"channel_axis": 2}, marks=pytest.mark.slow),
        pytest.param((64, 32, 32, 32), {"axes": (1, 2, 3)}, marks=pytest.mark.slow),
        pytest.param((200, 200, 200), {}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("workers", [1, 2, 16])
def test_memory_is_within_the_limit_on_many_workers(rng, shape, options, workers):
    x = rng.standard_normal(shape, np.float32)
    out = nm.denoise(x, workers=1, **options)  # compiles
    tracemalloc.start()
    nm.denoise(x, out=out, workers=workers, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128e6 + x.size + 64e6 * (workers - 1)


def test_a_thin_array_is_denoised_as_its_transpose_is(rng):
    x = noisy(rng, 10 * DOPPLER[:, None] + np.arange(5), 5)
    assert_array_equal(nm.denoise(x), nm.denoise(x.T).T)


@pytest.mark.parametrize("side", [128, 384])
@pytest.mark.parametrize("first", range(4))
def test_detail_on_every_fourth_line_is_seen_by_the_fit(rng, side, first):
    truth = np.zeros((side, side))
    truth[first::4] = rng.choice([-8, 0, 8], truth[first::4].shape, p=[0.1, 0.8, 0.1])
    x = noisy(rng, truth, 1)
    denoiser = nm.fit_denoiser(x, noise="gaussian")
    assert error(denoiser(x), truth) < error(nm.denoise(x, denoiser.sigma), truth) + 0.1 < -0.5


@pytest.mark.parametrize("shape", [(1,), (3,), (15,), (2, 2), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("noise", "sigma"),
    [("auto", None), ("auto", 2.0), ("poisson", None), ("poisson-gaussian", None), ("correlated", None)],
)
@pytest.mark.filterwarnings("ignore:nothing was removed")
def test_a_few_samples_are_left_as_they_are_and_their_error_is_unknown(rng, shape, channels, noise, sigma):
    x = rng.poisson(20, (*shape, channels)).astype(float)
    denoiser = nm.fit_denoiser(x, sigma, noise=noise, axes=tuple(range(len(shape))), channel_axis=-1)
    assert_array_equal(denoiser(x), x)
    assert denoiser.mse is None
