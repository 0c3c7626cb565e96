import collections
import threading

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import fastnmm as nm
from fastnmm._engine.tiles import lazy
from tests.denoise.test_transforms import scene


def counted(x, chunks):
    """Return a Dask array, and a count of how often each of its chunks is made."""
    reads, lock = collections.Counter(), threading.Lock()

    def read(block, block_id):
        with lock:
            reads[block_id] += 1
        return block

    return da.from_array(x, chunks).map_blocks(
        read, meta=np.empty((0,) * x.ndim, x.dtype), name=f"counted-{id(reads)}"
    ), reads


@pytest.mark.parametrize(
    ("shape", "chunks", "options"),
    [
        ((300_000,), 7001, {}),
        ((700, 1100), (13, 500), {}),
        ((2, 520, 1030), (2, 300, 300), {"axes": (1, 2)}),
        ((300, 600, 3), (100, 100, 1), {"channel_axis": 2}),
        ((70, 100, 60), 20, {}),
        ((5, 40, 4, 50), (2, 9, 3, 50), {"axes": (1, 3)}),
        ((5, 40, 50), (2, 9, 9), {"axes": (1, 2), "method": "sure"}),
    ],
)
@pytest.mark.parametrize("block", [30_000, lazy.BLOCK])
def test_denoise_whatever_the_chunks(rng, monkeypatch, shape, chunks, options, block):
    monkeypatch.setattr(lazy, "BLOCK", block)
    x = np.float32(scene(rng, shape)[1])
    x[tuple(slice(n // 3, n // 2 + 1) for n in shape)] = np.nan
    array, reads = counted(x, chunks)
    denoiser, expected = nm.fit_denoiser(array, **options), nm.denoise(x, **options)
    assert max(reads.values()) == 1
    assert np.any(denoiser.sigma)
    assert_array_equal(denoiser.sigma, nm.fit_denoiser(x, **options).sigma)
    assert_array_equal(denoiser(array).compute(), expected, strict=True)
    assert_array_equal(nm.denoise(zarr.create_array({}, data=x, chunks=array.chunksize), **options).compute(), expected)


@pytest.mark.parametrize("block", [3000, lazy.BLOCK])
def test_masked_chunks_are_gaps(rng, monkeypatch, block):
    monkeypatch.setattr(lazy, "BLOCK", block)
    x = scene(rng, (200, 200))[1]
    x[rng.random(x.shape) < 0.1] = -9999
    result = nm.denoise(da.ma.masked_equal(da.from_array(x, 70), -9999)).compute()
    assert_array_equal(result.mask, x == -9999)
    assert_array_equal(result.data, nm.denoise(np.ma.masked_equal(x, -9999)).data)


def test_a_mostly_empty_image_is_read_three_times_at_most(rng, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK", 30_000)
    x = np.zeros((1500, 1500))
    x[1300:1400, 20:120] = rng.standard_normal((100, 100))
    array, reads = counted(x, 400)
    assert nm.fit_denoiser(array).sigma == nm.fit_denoiser(x).sigma == pytest.approx(1, rel=0.05)
    assert max(reads.values()) <= 3


@pytest.mark.parametrize("block", [30_000, lazy.BLOCK])
@pytest.mark.parametrize("kind", ["numpy", "dask", "zarr"])
@pytest.mark.parametrize("frames", [1, 2])
def test_a_map_of_sigmas_is_cut_like_the_data(rng, monkeypatch, block, kind, frames):
    monkeypatch.setattr(lazy, "BLOCK", block)
    sigma = rng.uniform(0.5, 3, (frames, 270, 300))
    sigma[:, 100:150, 140:170], sigma[:, 7, 7] = np.nan, 0
    x = np.float32(scene(rng, (2, 270, 300), np.nan_to_num(sigma))[1])
    given = {"numpy": sigma, "dask": da.from_array(sigma, 77), "zarr": zarr.create_array({}, data=sigma)}[kind]
    expected = nm.denoise(x, sigma, axes=(1, 2))
    assert_array_equal(nm.denoise(da.from_array(x, 100), given, axes=(1, 2)).compute(), expected)
    assert_array_equal(nm.denoise(zarr.create_array({}, data=x), given, axes=(1, 2)).compute(), expected)
    assert_array_equal(nm.denoise(x, given, axes=(1, 2)), expected)


@pytest.mark.parametrize("shape", [(300, 700), (70, 40, 110)])
def test_spikes_and_a_noise_sample_whatever_the_chunks(rng, monkeypatch, shape):
    monkeypatch.setattr(lazy, "BLOCK", 30_000)
    x, sample = np.float32(scene(rng, shape)[1]), rng.standard_normal(shape, np.float32)
    x[rng.random(shape) < 0.02], x[rng.random(shape) < 0.1] = 1e6, np.nan
    result = nm.denoise(da.from_array(x, 50), noise_sample=da.from_array(sample, 60))
    assert_array_equal(result.compute(), nm.denoise(x, noise_sample=sample))


def test_stacks_of_complex_signals_lie_within_blocks(rng, monkeypatch):
    """A stack holds fewer signals once their parts are counted, and the blocks must be made of those stacks."""
    monkeypatch.setattr(lazy, "BLOCK", 30_000)
    x = rng.standard_normal((16, 95, 95, 2)).view(complex)[..., 0] * np.arange(1, 17)[:, None, None]
    sigma = nm.fit_denoiser(da.from_array(x, 4), axes=(1, 2)).sigma
    assert_array_equal(sigma, nm.fit_denoiser(x, axes=(1, 2)).sigma)
