"""What `denoise` does with the data that people have."""

import pickle

import numpy as np
import pytest
import pywt
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

import fastnmm as nm

CAMERA = pywt.data.camera().astype(float)
DOPPLER = 20 * pywt.data.demo_signal("Doppler", 8192)
COLOUR = data.astronaut()[:256, 100:356].astype(float)
every_method = pytest.mark.parametrize("method", ["surelet", "sure", "universal", "bayes"])


def noisy(rng, truth, sigma):
    return truth + sigma * rng.standard_normal(np.shape(truth))


def error(estimate, truth, where=...):
    """Return the mean squared error in dB."""
    return 10 * np.log10(np.mean(np.abs(estimate - truth)[where] ** 2))


@pytest.mark.parametrize(("method", "at_most"), [("surelet", 80), ("sure", 135), ("bayes", 135)])
def test_the_photograph_and_the_estimate_of_its_error(rng, method, at_most):
    x = noisy(rng, CAMERA, 25)
    denoiser = nm.fit_denoiser(x, 25, method=method)
    true_error = np.mean((denoiser(x) - CAMERA) ** 2)
    assert true_error < at_most
    assert denoiser.mse == pytest.approx(true_error, rel=0.1)
    estimated = nm.fit_denoiser(x, method=method)
    assert estimated.mse is None
    assert estimated.sigma == pytest.approx(25, rel=0.03)


def test_the_estimate_of_the_error_in_colour(rng):
    sigma = np.array([[[10, 20, 30]]])
    x = noisy(rng, COLOUR, sigma)
    denoiser = nm.fit_denoiser(x, sigma, channel_axis=-1)
    assert denoiser.mse == pytest.approx(np.mean((denoiser(x) - COLOUR) ** 2), rel=0.1)
    assert_array_equal(denoiser.sigma, [10, 20, 30])


def test_counts_do_better_as_counts(rng):
    truth = CAMERA * 5 / CAMERA.mean()
    x = rng.poisson(truth)
    assert error(nm.denoise(x, noise="poisson"), truth) < error(nm.denoise(x, noise="gaussian"), truth) - 0.5


@pytest.mark.parametrize("method", ["surelet", "sure"])
@pytest.mark.parametrize("mean", [0.1, 1, 5, 1000])
def test_counts_keep_their_mean(rng, method, mean):
    estimate = nm.denoise(rng.poisson(CAMERA * mean / CAMERA.mean()), noise="poisson", method=method)
    assert estimate.mean() == pytest.approx(mean, rel=0.03)
    assert estimate.min() >= 0
    assert np.mean((estimate - CAMERA * mean / CAMERA.mean()) ** 2) < 0.8 * mean


def test_negative_counts_are_refused_before_anything_is_written(rng):
    x, out = rng.poisson(3, (1500, 1500)), np.zeros((1500, 1500))
    x[-1, -1] = -1
    with pytest.raises(ValueError, match="negative"):
        nm.denoise(x, noise="poisson", out=out)
    assert not out.any()


CLEAN = {
    "constant": np.full((40, 50), 3.7),
    "large and constant": np.zeros((900, 900)),
    "phantom": data.shepp_logan_phantom(),
    "steps": np.repeat([0.0, 5, -2, 7, 1, 9], 50),
    "short": np.arange(15.0) ** 2 % 7,
    "one": np.array(2.5),
    "empty": np.empty((0, 5)),
    "all gaps": np.full(100, np.nan),
}


@every_method
@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("sigma", [None, 0.1])
@pytest.mark.filterwarnings("ignore:nothing was removed")
def test_clean_data_comes_back(method, name, sigma):
    assert_array_equal(nm.denoise(CLEAN[name], sigma, method=method), CLEAN[name], strict=True)


@pytest.mark.parametrize("call", [nm.denoise, nm.fit_denoiser])
@pytest.mark.parametrize("label", [np.asarray, xr.DataArray])
@pytest.mark.parametrize(("sigma", "advice"), [(None, "give its sigma"), (0.1, "check which axes")])
def test_a_call_that_removes_nothing_says_so_at_its_own_line(call, label, sigma, advice):
    with pytest.warns(UserWarning, match=f"nothing was removed.*{advice}") as caught:
        call(label(CLEAN["steps"]), sigma)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("clean", "options", "names"),
    [
        (np.s_[:, 1], {"channel_axis": 1}, "channel 1"),
        (np.s_[::11], {"channel_axis": 1}, "signals 0 and 11"),
        (np.s_[4, 1:], {"channel_axis": 1}, "channels 1 and 2 in signal 4"),
        (np.s_[[0, 1], [0, 1]], {"channel_axis": 1}, "some of channels 0 and 1 in signals 0 and 1"),
        (np.s_[7, 2], {}, r"signal \(7, 2\)"),
        (np.s_[1:], {"channel_axis": 1}, "signals 1, 2, 3, 4, 5, 6, 7, 8 and 3 more"),
    ],
)
def test_the_warning_names_what_is_left_as_it_was(rng, clean, options, names):
    x = rng.standard_normal((12, 3, 1000))
    x[clean] = 5
    with pytest.warns(UserWarning, match=f"nothing was removed from {names}, since"):
        estimate = nm.denoise(x, axes=2, **options)
    assert_array_equal((estimate == x).all(axis=2), (x == 5).all(axis=2))


@pytest.mark.filterwarnings("error")
def test_no_warning_for_a_sigma_of_zero_or_for_no_data(rng):
    nm.denoise(np.stack([noisy(rng, DOPPLER, 1), np.zeros_like(DOPPLER)]), [1, 0], channel_axis=0)
    nm.denoise(CLEAN["empty"])


@every_method
@pytest.mark.filterwarnings("error")
def test_sigma_zero_returns_the_data(rng, method):
    x = noisy(rng, DOPPLER, 1)
    assert_array_equal(nm.denoise(x, 0, method=method), x)


@pytest.mark.parametrize("method", ["surelet", "sure", "bayes"])
@pytest.mark.parametrize(
    ("truth", "sigma", "gap", "near"),
    [
        (DOPPLER, 1, np.s_[3000], np.s_[2990:3010]),
        (DOPPLER, 1, np.s_[3000:6000], np.s_[2900:6100]),
        (CAMERA, 25, np.s_[9, 9], np.s_[:20, :20]),
        (CAMERA, 25, np.s_[100:300, 50:400], np.s_[90:310, 40:410]),
    ],
)
def test_gaps_stay_and_do_not_spread(rng, method, truth, sigma, gap, near):
    whole = noisy(rng, truth, sigma)
    x, away = whole.copy(), np.ones(truth.shape, bool)
    x[gap], away[near] = np.nan, False
    estimate = nm.denoise(x, method=method)
    assert_array_equal(np.isnan(estimate), np.isnan(x))
    assert error(estimate, truth, away) < error(nm.denoise(whole, method=method), truth, away) + 0.5
    assert error(estimate, truth, away) < error(x, truth, away) - 5

    hidden = np.ma.masked_equal(np.nan_to_num(x, nan=-9999), -9999)
    masked = nm.denoise(hidden, method=method)
    assert_array_equal(masked.mask, hidden.mask)
    assert_array_equal(masked.data, np.nan_to_num(estimate, nan=-9999))


def test_scattered_gaps_do_not_hide_the_noise(rng):
    x = noisy(rng, CAMERA, 25)
    x[rng.random(x.shape) < 0.3] = np.inf
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(25, rel=0.05)
    assert error(denoiser(x), CAMERA, np.isfinite(x)) < error(x, CAMERA, np.isfinite(x)) - 7


@pytest.mark.parametrize("padding", [0, np.nan])
def test_a_small_picture_in_a_large_frame_is_found(rng, padding):
    x, inside = np.full((2000, 2000), padding, float), np.s_[1500:1628, 30:158]
    x[inside] = noisy(rng, CAMERA[100:228, 200:328], 25)
    estimate = nm.denoise(x)
    assert (
        error(estimate[inside], CAMERA[100:228, 200:328]) < error(nm.denoise(x[inside]), CAMERA[100:228, 200:328]) + 0.5
    )
    assert error(estimate[inside], CAMERA[100:228, 200:328]) < error(x[inside], CAMERA[100:228, 200:328]) - 5
    assert_array_equal(estimate[:1500], x[:1500])


def test_bright_features_that_the_fit_never_saw_are_kept(rng):
    x = rng.standard_normal((200, 200)).astype(np.float32)
    denoiser = nm.fit_denoiser(x)
    x[50, 50], x[150, 150] = 1e4, 1e37
    estimate = denoiser(x)
    assert_allclose(estimate[[50, 150], [50, 150]], [1e4, 1e37], rtol=5e-4)
    estimate[[50, 150], [50, 150]] = 0
    assert np.abs(estimate).max() < 5


@every_method
def test_integers_give_floats_in_their_own_units(rng, method):
    for dtype, level, sigma, n in (np.int32, 1000, 20, 256), (np.int16, 0, 8000, 1024), (np.uint16, 60000, 30, 500):
        x = noisy(rng, np.full(n, level), sigma).astype(dtype)
        estimate = nm.denoise(x, method=method)
        assert estimate.dtype == np.result_type(dtype, np.float32)
        assert np.sqrt(np.mean((estimate - level) ** 2)) < 0.5 * sigma


@every_method
def test_scale_and_offset_do_not_matter(rng, method):
    x = noisy(rng, DOPPLER, 1)
    expected = nm.denoise(x, method=method)
    for dtype, scale in (np.float32, 2.0**-20), (np.float32, 2.0**80), (float, 2.0**-400), (float, 2.0**600):
        assert_array_equal(
            nm.denoise((x * scale).astype(dtype), method=method),
            nm.denoise(x.astype(dtype), method=method) * dtype(scale),
        )
    assert error(nm.denoise(x + 1e9, method=method) - 1e9, DOPPLER) < error(expected, DOPPLER) + 0.05 < -5


def test_saturation_and_quantisation_do_not_hide_the_noise(rng):
    saturated = np.append(rng.standard_normal(1024), np.full(3072, 255))
    assert nm.fit_denoiser(saturated).sigma == pytest.approx(1, rel=0.1)
    assert_array_equal(nm.denoise(saturated)[1024:], 255)
    coarse = np.round(0.4 * rng.standard_normal((256, 256)))
    for offset in 0, 100, 1e6:
        assert nm.fit_denoiser(coarse + offset).sigma == pytest.approx(coarse.std(), rel=0.25)
    clipped = noisy(rng, CAMERA, 25).clip(0, 255).round()
    assert nm.fit_denoiser(clipped).sigma == pytest.approx(25, rel=0.12)


@every_method
def test_any_shape_and_layout_comes_back(rng, method):
    for n in 101, 1000, 1001:
        assert nm.denoise(rng.standard_normal(n), method=method).shape == (n,)
    line, image = rng.standard_normal(256), rng.standard_normal((40, 50))
    for x, shape in (line, (1, 256)), (line, (256, 1)), (image, (1, 40, 50)), (image, (40, 1, 50, 1)):
        assert_array_equal(nm.denoise(x.reshape(shape), method=method), nm.denoise(x, method=method).reshape(shape))
    for x in np.asfortranarray(image), image.astype(">f8"), image[::-1].copy()[::-1], image.tolist():
        assert_array_equal(nm.denoise(x, method=method), nm.denoise(image, method=method))


@every_method
@pytest.mark.parametrize("shape", [(1000,), (100, 200)])
def test_a_steep_ramp_does_not_wrap_round(rng, method, shape):
    ramp = np.broadcast_to(np.linspace(0, 1000, shape[-1]), shape)
    errors = [(nm.denoise(noisy(rng, ramp, 1), method=method) - ramp)[..., np.r_[:10, -10:0]] for _ in range(10)]
    assert np.mean(np.square(errors)) < (1 if method == "surelet" else 4)


def channel_cases(rng):
    grey, opaque = noisy(rng, CAMERA[:256, :256], 20), np.full((256, 256), 255.0)
    unrelated = np.dstack([CAMERA[:256, :256], data.brick()[:256, :256], pywt.data.ascent()[:256, :256]])
    return {
        "alpha": (np.dstack([COLOUR, opaque]), np.dstack([noisy(rng, COLOUR, 20), opaque])),
        "dead channel": (COLOUR * [1, 0, 1], noisy(rng, COLOUR, 20) * [1, 0, 1]),
        "grey as RGB": (np.dstack([CAMERA[:256, :256]] * 3), np.dstack([grey] * 3)),
        "unequal noise": (COLOUR, noisy(rng, COLOUR, np.array([3, 10, 40]))),
        "unrelated": (unrelated, noisy(rng, unrelated, 20)),
        "shared noise": (COLOUR, noisy(rng, COLOUR, 12) + 16 * rng.standard_normal((256, 256, 1))),
    }


@pytest.mark.parametrize("case", channel_cases(np.random.default_rng(0)))
@pytest.mark.parametrize("given", [False, True])
def test_channels_together_are_no_worse_than_apart(rng, case, given):
    truth, x = channel_cases(rng)[case]
    sigma = np.std(x - truth, axis=(0, 1), keepdims=True) if given else None
    together = nm.denoise(x, sigma, channel_axis=-1)
    assert error(together, truth) < error(nm.denoise(x, sigma, axes=(0, 1)), truth) + 0.2
    assert error(together, truth) < error(x, truth) - 4
    untouched = (x == truth).all(axis=(0, 1))
    assert_array_equal(together[..., untouched], x[..., untouched])


def test_colour_gains_from_its_channels(rng):
    x = noisy(rng, COLOUR, 25)
    together = nm.denoise(x, channel_axis=-1)
    assert error(together, COLOUR) < error(nm.denoise(x, axes=(0, 1)), COLOUR) - 1
    assert_array_equal(nm.denoise(np.moveaxis(x, 2, 0), channel_axis=0), np.moveaxis(together, 2, 0))


@pytest.mark.parametrize("drift", [0, 1])
def test_a_thin_stack_is_at_least_as_good_as_its_frames(rng, drift):
    truth = np.stack([CAMERA[100:228, 200 + drift * frame :][:, :128] for frame in range(8)])
    x = noisy(rng, truth, 25)
    assert error(nm.denoise(x), truth) < error(nm.denoise(x, axes=(1, 2)), truth)


@every_method
@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.filterwarnings("ignore:nothing was removed")
def test_each_of_a_batch_is_as_if_alone(rng, method, colour):
    truth, options = (COLOUR[:30, :40], {"channel_axis": -1}) if colour else (CAMERA[200:230, 200:240], {})
    frames = np.array([[noisy(rng, truth, sigma) for sigma in (3, 10, 40, 0)] for _ in range(3)])
    frames[0, 1, 5:20, 5:20], frames[1, 0, 3, 3], frames[2, 3] = 255, np.nan, 4
    frames[2, 2] = 100 * rng.random(truth.shape)
    together = nm.denoise(np.moveaxis(frames, 1, 3), axes=(1, 2), method=method, **options)
    for i, j in np.ndindex(3, 4):
        assert_array_equal(together[i, :, :, j], nm.denoise(frames[i, j], method=method, **options))


@every_method
def test_a_denoiser_applies_to_more_data_and_pickles(rng, method):
    denoiser = pickle.loads(pickle.dumps(nm.fit_denoiser(noisy(rng, CAMERA[:256], 25), method=method)))
    frames = noisy(rng, np.stack([CAMERA[300:400, :150]] * 5), 25)
    assert error(denoiser(frames), CAMERA[300:400, :150]) < error(frames, CAMERA[300:400, :150]) - 4
    assert_array_equal(denoiser(frames)[3], denoiser(frames[3]))
    assert np.isfinite(denoiser(frames[0, :1, :30])).all()
    with pytest.raises(ValueError, match="too few dimensions"):
        denoiser(frames[0, 0])
    of_batch = nm.fit_denoiser(frames, axes=(1, 2), method=method)
    assert of_batch.sigma.shape == (5,)
    with pytest.raises(ValueError, match=r"fitted on \(5,\)"):
        of_batch(frames[:4])


@every_method
def test_out(rng, method):
    x = noisy(rng, CAMERA, 25)
    for out in np.empty_like(x), np.empty((512, 1024))[:, ::2]:
        assert nm.denoise(x, method=method, out=out) is out
        assert_array_equal(out, nm.denoise(x, method=method))
    with pytest.raises(ValueError, match="out overlaps"):
        nm.denoise(x, method=method, out=x)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((40, 50, 3), {}, r"channel_axis=2.*axes=\(0, 1\)"),
        ((500, 2), {}, r"channel_axis=1.*axes=\(0,\)"),
        ((9, 9, 9, 9), {}, "pass axes"),
        ((40, 50), {"axes": (0, 0)}, "axes must be"),
        ((40, 50), {"axes": 2}, "axes 2 is out of range"),
        ((40, 50), {"axes": 1, "channel_axis": 1}, "cannot be both"),
        ((40, 50), {"wavelet": "bior4.4"}, "orthogonal"),
        ((40, 50), {"wavelet": "rbio1.3"}, "orthogonal"),
        ((40, 50), {"wavelet": "bior1.3"}, "orthogonal"),
        ((40, 50), {"wavelet": "dmey"}, "orthogonal"),
        ((40, 50), {"wavelet": "morl"}, "wavelist"),
        ((40, 50), {"levels": 0}, "levels"),
        ((40, 50), {"levels": 30}, "levels"),
        ((40, 50), {"method": "best"}, "method"),
        ((40, 50), {"noise": "pink"}, "noise"),
        ((40, 50), {"noise": "poisson", "sigma": 1}, "sigma"),
        ((40, 50), {"sigma": -1}, "sigma"),
        ((40, 50), {"sigma": np.arange(50)[None], "method": "sure"}, "method='sure' needs one sigma"),
    ],
)
def test_bad_options_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        nm.denoise(np.ones(shape), **options)


def test_a_data_frame_must_say_what_its_columns_are(rng):
    table = pytest.importorskip("pandas").DataFrame(rng.standard_normal((200, 8)))
    with pytest.raises(ValueError, match="ambiguous"):
        nm.denoise(table)
    assert_array_equal(nm.denoise(table, axes=0), nm.denoise(table.to_numpy(), axes=0))
