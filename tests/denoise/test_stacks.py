"""Long stacks of like frames, and cubes with many channels."""

import numpy as np
import pytest

import fastnmm as nm
from fastnmm._denoise import background
from tests.denoise.scenes import assert_same_however_held, cube, decibels, truncated_svd
from tests.denoise.test_denoise import CAMERA, COLOUR, noisy

SCENE = CAMERA[100:148, 200:248]


def still(frames, scene=SCENE):
    return np.repeat(scene[None], frames, axis=0)


@pytest.mark.parametrize(
    ("frames", "axis"), [(32, 0), (256, 0), (256, 1), (256, 2), pytest.param(1024, 0, marks=pytest.mark.slow)]
)
def test_like_frames_gain_as_their_mean_does(rng, frames, axis):
    truth = np.moveaxis(still(frames), 0, axis)
    x = np.float32(noisy(rng, truth, 20))
    assert decibels(x, nm.denoise(x), truth) > decibels(x, x.mean(axis, keepdims=True), truth) - 1.5


def test_like_frames_in_colour_with_photons_and_gaps(rng):
    truth = still(64, COLOUR[50:98, 100:148] / 8)
    x = np.float32(rng.poisson(truth))
    x[rng.random(x.shape) < 0.02] = np.nan
    x[:, 5, 5] = np.nan
    estimate = nm.denoise(x, channel_axis=3, noise="poisson")
    assert np.array_equal(np.isnan(estimate), np.isnan(x))
    assert decibels(x, estimate, truth) > 10 * np.log10(64) - 3


def test_a_flash_stays_in_its_frames(rng):
    truth, flash = still(256), np.s_[100:105, 30:34, 30:34]
    denoiser = nm.fit_denoiser(noisy(rng, truth, 20))  # which never sees it
    truth[flash] += 100
    estimate = denoiser(noisy(rng, truth, 20)) - SCENE
    assert estimate[flash].mean() > 75
    assert abs(estimate[150:, 30:34, 30:34].mean()) < 3


@pytest.mark.parametrize("speed", [0.02, 0.1, 1])
def test_a_moving_scene_loses_nothing_to_a_background(rng, monkeypatch, speed):
    truth = np.stack([CAMERA[100:148, 150 + round(speed * frame) :][:, :48] for frame in range(128)])
    x = np.float32(noisy(rng, truth, 20))
    gain = decibels(x, nm.denoise(x), truth)
    monkeypatch.setattr(background, "FEWEST_FRAMES", np.inf)
    assert gain > decibels(x, nm.denoise(x), truth) - 0.2 > 7


def test_a_denoiser_takes_the_background_of_the_data_that_it_is_given(rng):
    denoiser = nm.fit_denoiser(noisy(rng, still(64), 20))
    truth = np.stack([still(100, CAMERA[300:340, at : at + 60]) for at in (100, 250)])
    x = noisy(rng, truth, 20)
    assert decibels(x, denoiser(x), truth) > 10 * np.log10(100) - 1.5


def test_like_frames_however_they_are_held(rng, monkeypatch):
    monkeypatch.setattr(background, "READ_IN_A_PASS", 1 << 17)
    monkeypatch.setattr(background, "READ_AT_ONCE", 1 << 16)
    x = np.float32(noisy(rng, still(70, CAMERA[100:180, 200:330]), 20))
    x[3:9, 20:30, 20:30] = np.nan
    assert nm.fit_denoiser(x)._pipeline.frame_axis == 0
    assert_same_however_held(x)


@pytest.mark.parametrize(("blur", "sigma"), [(0, 0.05), (0, 0.5), (3, 0.1)])
def test_many_channels_gain_as_their_svd_does(rng, blur, sigma):
    truth = cube(rng, blur=blur)
    x = np.float32(noisy(rng, truth, sigma))
    assert decibels(x, nm.denoise(x, channel_axis=2), truth) > decibels(x, truncated_svd(x, 3), truth) - 2


def test_a_line_in_one_channel_of_one_spot_is_kept(rng):
    truth, line = cube(rng, channels=200), np.s_[20:23, 20:23, 77]
    denoiser = nm.fit_denoiser(noisy(rng, truth, 0.1), 0.1, channel_axis=2)
    shot = noisy(rng, truth, 0.1)
    shot[line] += 1.5
    assert (denoiser(shot) - truth)[line].mean() > 1.2


def test_many_channels_however_they_are_held(rng):
    assert_same_however_held(np.float32(noisy(rng, cube(rng, 150, 30), 0.1)), channel_axis=2)
