"""Rare events, which the fit never saw, come back. Noise does not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import fastnmm as nm
from fastnmm._denoise.methods import giving_back, surelet
from fastnmm._engine.tiles import grid
from fastnmm._kernels.cpu import wavelet
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.formulas.boxes import Estimate
from tests.denoise import naive_boxes
from tests.denoise.scenes import assert_same_however_held, cube, decibels, hum
from tests.denoise.test_denoise import CAMERA, noisy

TONE = 5 * np.sin(0.3 * np.arange(70_000))
FRAMES = np.broadcast_to(CAMERA[100:148, 200:248] / 10, (128, 48, 48))
WIDE_FRAMES = np.broadcast_to(CAMERA[100:148, 200:312] / 10, (64, 48, 112))
CUBE = 20 * cube(np.random.default_rng(0), 24, 100)


def with_event(truth, place, clarity):
    """Return the truth plus a box whose mean is so many standard errors of unit noise, and the box's height."""
    height = clarity / np.sqrt(truth[place].size)
    event = np.zeros(truth.shape)
    event[place] = height
    return truth + event, height


@pytest.mark.parametrize(
    ("shape", "block"), [((1, 1, 700), (1, 1, 300)), ((1, 30, 45), (1, 20, 32)), ((9, 10, 20), (6, 10, 16))]
)
@pytest.mark.parametrize("varies", [False, True])
def test_the_kernel_matches_plain_numpy(rng, shape, block, varies):
    variance = rng.uniform(0.5, 2, shape) if varies else np.ones(shape)
    removed = noisy(rng, np.zeros(shape), np.sqrt(variance))
    for clarity in 7, -9, 12, -40:
        starts = rng.integers(shape)
        removed, _ = with_event(removed, tuple(map(slice, starts, starts + rng.integers(1, 9, 3))), clarity)
    blocks = giving_back._blocks(shape, (0, 0, 0), shape, giving_back.BlockGrid(block, 2))
    ours = np.zeros(shape)
    estimate = Estimate(removed[None], (0, 0, 0), np.ones(1), ours[None])  # so it is only what is given back
    wavelet.give_back(
        removed[None], variance[None] if varies else None, np.ones((1, 10, 10, 10)), blocks, estimate, ALONE
    )
    assert np.sum(ours**2) > 30**2
    for box in grid(shape, block):
        wide = tuple(slice(max(side.start - 2, 0), side.stop + 2) for side in box)
        own = tuple(
            slice(side.start - outer.start, side.stop - outer.start) for side, outer in zip(box, wide, strict=True)
        )
        assert_allclose(ours[box], naive_boxes.given_back(removed[wide], variance[wide], blocks.seeds, own), atol=1e-9)


EVENTS = {
    "a spike in a long signal": (np.zeros(70_000), {}, np.s_[12_345:12_346]),
    "a click on a tone": (TONE, {}, np.s_[12_345:12_346]),
    "a pulse on a tone": (TONE, {}, np.s_[12_345:12_395]),
    "a pulse across two blocks": (TONE, {}, np.s_[8182:8202]),
    "a star": (np.zeros((200, 200)), {}, np.s_[70:73, 90:93]),
    "a streak": (np.zeros((200, 200)), {}, np.s_[70:71, 90:110]),
    "a voxel in one frame": (FRAMES, {}, np.s_[60:61, 20:21, 20:21]),
    "a flash over one frame": (FRAMES, {}, np.s_[60:61]),
    "a cell's transient": (FRAMES, {}, np.s_[99:104, 20:28, 20:28]),
    "a star where four blocks meet": (np.zeros((200, 200)), {}, np.s_[63:66, 127:130]),
    "a speck where eight blocks meet": (WIDE_FRAMES, {}, np.s_[23:25, 31:33, 95:97]),
    "a transient where eight blocks meet": (WIDE_FRAMES, {}, np.s_[22:27, 28:36, 92:100]),
    "a long glow where eight blocks meet": (WIDE_FRAMES, {}, np.s_[14:34, 31:33, 95:97]),
    "one pixel's band": (CUBE, {"channel_axis": 2}, np.s_[10:11, 10:11, 60:70]),
    "one spot's line": (CUBE, {"channel_axis": 2}, np.s_[10:13, 10:13, 60:61]),
}


@pytest.mark.parametrize("name", EVENTS)
def test_an_event_that_the_fit_never_saw_keeps_its_height(rng, name):
    truth, options, place = EVENTS[name]
    x = noisy(rng, truth, 1)
    denoiser = nm.fit_denoiser(x, **options)
    assert decibels(x, denoiser(x), truth) > 13
    for clarity in 15, -25, 50, 300:
        shot, height = with_event(x, place, clarity)
        assert 0.75 < (denoiser(shot) - truth)[place].mean() / height < 1.25


@pytest.mark.parametrize("axis", [0, 2])
def test_a_faint_flash_over_a_large_frame_stays_and_a_bright_spot_does_not_spread(rng, axis):
    truth = np.repeat(CAMERA[None, :256, :256] / 10, 24, axis=0)
    truth[5] += 15 / 256
    truth[12, 100:110, 100:110] += 100
    x = noisy(rng, truth, 1)
    x[:, 7, 7] = x[20, 30:40] = np.nan
    change = np.moveaxis(nm.denoise(np.moveaxis(x, 0, axis)), axis, 0)[:, 128:]
    change = np.mean(change - change[0], axis=(1, 2)) / (15 / 256)
    assert change[5] > 0.75
    assert np.abs(np.delete(change, 5)).max() < 0.25


def test_what_is_given_back_does_not_count_twice(rng):
    x = rng.standard_normal((256, 256))
    denoiser = nm.fit_denoiser(x)
    x[10::30, 10::30] += 12
    estimate = denoiser(x)
    assert estimate[10::30, 10::30].mean() > 11
    assert estimate.sum() == pytest.approx(x.sum(), abs=1e-6)


def ordinary_noise(rng):
    stars = 0.05 + 30 * (rng.random((256, 256)) < 0.002)
    sigma = np.exp(ndimage.zoom(rng.uniform(-3, 3, (8, 8)), 32, order=1) + rng.uniform(-1, 1, (256, 256)))
    blurred = [ndimage.gaussian_filter(rng.standard_normal((256, 256)), 1.5) for _ in range(2)]
    shared = rng.standard_normal((64, 64, 1)) + rng.standard_normal((64, 64, 32))
    return {
        "white": (np.zeros((300, 300)), rng.standard_normal((300, 300)), {}),
        "frames": (FRAMES, noisy(rng, FRAMES, 1), {}),
        "photons": (stars, rng.poisson(stars), {"noise": "poisson"}),
        "a map": (np.zeros((256, 256)), noisy(rng, 0 * sigma, sigma), {"sigma": sigma}),
        "blurred": (np.zeros((256, 256)), blurred[0], {"noise_sample": blurred[1]}),
        "a hum": (TONE, TONE + hum(rng, TONE.size), {"noise_sample": hum(rng, 50_000)}),
        "shared by channels": (0 * shared, shared, {"channel_axis": 2}),
    }


@pytest.mark.parametrize("kind", ordinary_noise(np.random.default_rng(0)))
def test_noise_is_not_given_back(rng, monkeypatch, kind):
    truth, x, options = ordinary_noise(rng)[kind]
    denoiser = nm.fit_denoiser(x, **options)
    gain = decibels(x, denoiser(x), truth)
    monkeypatch.setattr(giving_back, "_levels", lambda noise, block: np.zeros((1, 1, 1, 1)))
    assert gain > max(decibels(x, denoiser(x), truth) - 0.1, 1)


def test_events_come_back_the_same_on_any_tiles(rng, monkeypatch):
    x = rng.standard_normal((300, 700))
    denoiser = nm.fit_denoiser(x)
    for top, left in rng.integers(x.shape, size=(100, 2)):
        x[top : top + 4, left : left + 5] += 3
    expected = denoiser(x)
    assert np.sum(expected**2) > 0.7 * 100 * 20 * 3**2
    monkeypatch.setitem(surelet.TILE, 2, (1, 100, 150))
    assert_allclose(denoiser(x), expected, rtol=0, atol=0)


def test_events_however_they_are_held(rng):
    x = rng.standard_normal((1500, 1100), np.float32)
    x[[63, 64, 127, 1280], [511, 512, 128, 1023]] += 15
    assert_same_however_held(x)
