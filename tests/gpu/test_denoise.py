"""The default denoiser gives the CPU's samples on a GPU, to a thousandth of sigma."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import _cli
from fastnmm._denoise.methods import cosines, surelet
from fastnmm._engine.tiles import device
from tests.denoise.noise.simulated import blurred_noise
from tests.gpu.conftest import size

SIDE = size(18, 1500)
FEW_LEVELS = size({"levels": 1}, {})  # the simulator takes a millisecond for each place of each step


def scene(rng, *shape, dtype=np.float32):
    """Blocks with unit noise."""
    truth = 10.0 * (sum(np.indices(shape) // 7) % 2)
    return (truth + rng.standard_normal(shape)).astype(dtype)


def assert_agree(cp, x, sigma=1, **options):
    theirs = nm.denoise(x, sigma, **options)
    ours = nm.denoise(cp.asarray(x), cp.asarray(sigma) if np.ndim(sigma) else sigma, **options)
    assert ours.dtype == theirs.dtype
    assert_allclose(ours.get(), theirs, rtol=0, atol=1e-3)
    assert np.nanstd(theirs - x) > 0.2


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_images(cp, rng, dtype):
    assert_agree(cp, scene(rng, SIDE, SIDE, dtype=dtype), **size({"levels": 2}, {}))


def test_signals_in_a_strided_batch(cp, rng):
    assert_agree(cp, scene(rng, 2 * SIDE, 3), axes=0, **FEW_LEVELS)


def test_a_volume(cp, rng):
    assert_agree(cp, scene(rng, *size((5, 5, 6), (70, 80, 200))), **FEW_LEVELS)


def test_colours(cp, rng):
    x = scene(rng, SIDE, SIDE)[..., None] + rng.standard_normal((SIDE, SIDE, 3)).astype(np.float32)
    x[3, 4, 1] = np.nan
    assert_agree(cp, x, channel_axis=-1, **FEW_LEVELS)


def test_complex_data(cp, rng):
    assert_agree(cp, scene(rng, SIDE, SIDE) + 1j * scene(rng, SIDE, SIDE), **FEW_LEVELS)


def test_gaps_patches_and_spikes(cp, rng):
    x = scene(rng, SIDE, SIDE)
    x[2:4, 5:8] = np.nan
    x[10:16, 9:15] = 3
    x[7, 2] = 1e5
    assert_agree(cp, x, **FEW_LEVELS)


def test_a_map_of_sigmas(cp, rng):
    sigma = 0.5 + rng.random((SIDE, SIDE))
    sigma[0, :3] = 0, np.inf, np.nan
    assert_agree(cp, scene(rng, SIDE, SIDE), sigma, **FEW_LEVELS)


def test_counts(cp, rng):
    x = rng.poisson(np.maximum(scene(rng, SIDE, SIDE).round(-1), 0.3)).astype(np.float32)
    assert_agree(cp, x, None, noise="poisson", **FEW_LEVELS)
    with pytest.raises(ValueError, match="negative"):
        nm.fit_denoiser(x, noise="poisson", **FEW_LEVELS)(cp.asarray(-x))


def test_correlated_noise_that_follows_brightness(cp, rng):
    truth = np.linspace(0, 100, 320)[:, None, None] * np.ones((320, 2))
    x = np.float32(truth + (1 + truth / 20) * blurred_noise(rng, truth.shape, (1, 1, 0)))
    denoiser = nm.fit_denoiser(x, channel_axis=2, noise="correlated", **FEW_LEVELS)
    assert denoiser._pipeline.fitted.preparation.noise.local.bends.any()
    part = x[:: size(30, 1), : size(10, 320)]
    assert_allclose(denoiser(cp.asarray(part)).get(), denoiser(part), rtol=0, atol=1e-3)


def test_a_fit_with_cosines(cp, rng):
    n = 200_000
    hum = 3 * np.sin(np.arange(n) / 3) + rng.standard_normal(n)
    fit = nm.fit_denoiser(hum, 1)._pipeline.fitted.method.gates
    assert fit.cosine_mixes.any()
    rows = surelet.GateInput(hum[None, None, None], (slice(0, 1), slice(0, 1), slice(0, n)), np.ones(1), np.zeros(1))
    for number, hop in enumerate(cosines.HOPS):
        own = fit.centre[0], hop, fit.cosine_variance[0, :, number], fit.cosine_mixes[0, :, number], 1 << 16
        ours = cosines.removed(rows._replace(values=cp.asarray(rows.values)), *own)
        assert_allclose(ours.get(), cosines.removed(rows, *own), atol=1e-9)


def test_a_file_passes_through_in_pieces(cp, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "FIXED_ALLOWANCE", size(1, 10**7))
    monkeypatch.setitem(surelet.TILE, 2, size((1, 9, 18), surelet.TILE[2]))
    np.save(tmp_path / "x.npy", scene(rng, SIDE, SIDE))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, x.shape)
    denoiser = nm.fit_denoiser(x, 1, **FEW_LEVELS)
    assert denoiser(x, out=out, device="cuda") is out
    assert_allclose(out, denoiser(x), atol=1e-3)
    assert_allclose(denoiser(cp.asarray(x)).get(), out, atol=1e-3)


def test_masked_and_chunked_data_come_back_so(cp, rng):
    da = pytest.importorskip("dask.array")
    x = scene(rng, 3 * SIDE)
    masked = np.ma.masked_array(x, np.arange(x.size) == 5)
    ours = nm.denoise(masked, 1, device="cuda", **FEW_LEVELS)
    assert_array_equal(ours.mask, masked.mask)
    assert_allclose(ours.data, nm.denoise(masked, 1, **FEW_LEVELS).data, atol=1e-3)
    lazy = nm.denoise(da.from_array(x), 1, device="cuda", **FEW_LEVELS)
    assert_allclose(lazy.compute(), nm.denoise(x, 1, **FEW_LEVELS), atol=1e-3)


def test_other_methods_go_by_way_of_the_host(cp, rng):
    x = scene(rng, 32, 32)
    assert_array_equal(nm.denoise(cp.asarray(x), 1, method="sure").get(), nm.denoise(x, 1, method="sure"))
    with pytest.raises(ValueError, match="only the default method runs on a GPU"):
        nm.denoise(x, 1, method="sure", device="cuda")


def test_an_empty_array(cp):
    assert isinstance(nm.denoise(cp.zeros((0, 5))), cp.ndarray)


def test_the_command(cp, rng, tmp_path):
    np.save(tmp_path / "x.npy", scene(rng, size(20, 10**6)))
    for name in "cuda", "cpu":
        files = str(tmp_path / "x.npy"), str(tmp_path / f"{name}.npy")
        assert not _cli.main(["denoise", *files, "--sigma", "1", "--device", name])
    assert_allclose(np.load(tmp_path / "cuda.npy"), np.load(tmp_path / "cpu.npy"), atol=1e-3)
