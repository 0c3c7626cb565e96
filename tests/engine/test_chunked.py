import collections
import os
import threading
from functools import partial

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm._engine.vectors import Vectors, lazy
from tests.conftest import sparse
from tests.means.test_search import KINDS

CHUNKINGS = {"one": -1, "uneven": ((1, 37, 2), (29, 1)), "tiny": (7, 2), "empty": ((0, 25, 0, 15), (10, 0, 20, 0))}


EXACT = {
    "soft": lambda z, axis: nm.soft_threshold(z, np.linspace(0, 2, 30)[None]),
    "hard": lambda z, axis: nm.hard_threshold(z, abs(z[::-1])),
    "threshold": lambda z, axis: nm.sure_threshold(z, 1, axis=axis).threshold,
    "shrink": lambda z, axis: nm.sure_shrink(z, nm.estimate_sigma(z, axis=axis, keepdims=True), axis=axis, hybrid=True),
    "unequal": lambda z, axis: nm.sure_shrink(z, 0.5 + abs(z[::-1]), axis=axis),
    "a sigma a column": lambda z, axis: nm.sure_shrink(z, np.linspace(0.5, 2, 30)[None], axis=axis),
    "sigma": nm.estimate_sigma,
    "fdr": lambda z, axis: nm.fdr_threshold(z, 1, axis=axis),
}


SUMS = {
    "sure": lambda z, axis: nm.soft_sure(z, 1, abs(z[::-1]), axis=axis),
    "minimum": lambda z, axis: nm.sure_threshold(z, 1, axis=axis).sure,
    "grid": lambda z, axis: nm.sure_curve(z, 1, [2, 0, 1]).sure,
    "unequal grid": lambda z, axis: nm.sure_curve(z, np.linspace(0.5, 2, 30)[None], [2, 0, 1]).sure,
    "james_stein": lambda z, axis: nm.james_stein(z, 1, target="mean", axis=axis),
    "linear": lambda z, axis: nm.linear_sure(z, z / 9, 1, axis=axis),
}


def counted(x, chunks):
    """A Dask array that counts how often each chunk is made."""
    reads, lock = collections.Counter(), threading.Lock()

    def read(block, block_id):
        with lock:
            reads[block_id] += 1
        return block

    return da.from_array(x, chunks).map_blocks(
        read, meta=np.empty((0,) * x.ndim, x.dtype), name=f"counted-{id(reads)}"
    ), reads


@pytest.mark.parametrize("chunks", CHUNKINGS.values(), ids=CHUNKINGS)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_any_chunking(rng, chunks, axis):
    z = sparse(rng, 40, 30)
    for function in EXACT.values():
        assert_array_equal(
            np.asarray(function(da.from_array(z, chunks), axis=axis)), function(z, axis=axis), strict=True
        )
    for function in SUMS.values():
        assert_allclose(
            np.asarray(function(da.from_array(z, chunks), axis=axis)), function(z, axis=axis), rtol=1e-12, atol=1e-13
        )


def test_zarr_and_integers(rng):
    z = np.int16(9 * sparse(rng, 40, 30))
    stored = zarr.create_array({}, data=z, chunks=(7, 11))
    assert_array_equal(nm.sure_shrink(stored, 9).compute(), nm.sure_shrink(z, 9), strict=True)
    assert_array_equal(nm.denoise(stored).compute(), nm.denoise(z), strict=True)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"flat"}))
def test_searches_stay_exact_in_few_readings(rng, monkeypatch, kind):
    """With room for a tenth of the values, as on data far larger than memory."""
    monkeypatch.setattr(Vectors, "_capacity", lambda _: 1 << 16)
    monkeypatch.setattr(lazy, "WHOLE_VECTOR", 1000)
    z = KINDS[kind](rng, 1_400_000).reshape(2, -1)
    for search in lambda z: nm.sure_threshold(z, 1, axis=1).threshold, partial(nm.estimate_sigma, axis=1):
        array, reads = counted(z, (2, 150_000))
        assert_array_equal(search(array), search(z))
        assert max(reads.values()) <= (3 if kind in ("sparse", "noise", "dense", "whole", "zeros") else 6)


def test_maps_are_lazy(rng):
    array, reads = counted(z := sparse(rng, 200, 200), 64)
    denoiser = nm.fit_denoiser(z)
    results = nm.soft_threshold(array, 1), nm.hard_threshold(array, abs(array)), denoiser(array)
    assert all(isinstance(result, da.Array) for result in results)
    assert not reads
    assert isinstance(nm.sure_shrink(array, 1), da.Array)
    assert max(reads.values()) == 2


def test_what_needs_everything_at_once_is_refused(rng):
    z = da.from_array(sparse(rng, 100), 30)
    for call, message in [
        (lambda: nm.sure_curve(z, 1), "grid of thresholds"),
        (lambda: nm.denoise(da.zeros((10**5, 10**5)), method="sure"), "surelet"),
        (lambda: nm.soft_threshold(z, 1, out=np.empty(100)), "to_zarr"),
        (lambda: nm.estimate_sigma(z[z > 0]), "compute_chunk_sizes"),
        (lambda: nm.soft_threshold(z, z).compute(), "threshold must"),
        (lambda: nm.sure(np.tanh, z, 1), "asarray"),
        (lambda: nm.sure_threshold(da.ma.masked_greater(z, 1), 1), "masked"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_first_nan_is_named(rng):
    z = sparse(rng, 40, 30)
    z[9, 25] = z[10, 0] = np.nan
    for function in *SUMS.values(), nm.estimate_sigma:
        with pytest.raises(ValueError, match=r"\(9, 25\)|nan"):
            function(da.from_array(z, (20, 10)), axis=None)


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def die_once(marker):
    """Kills the first worker process that gets here."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    os._exit(1)


@pytest.mark.parametrize("killed", [False, True])
def test_arrays_on_a_cluster(client, tmp_path, killed):
    def chunk(block, block_id):
        if killed and block_id[0] == 5:
            die_once(tmp_path / "dead")
        return block

    z = nm.normal((2400, 2000), sigma=1.5, rng=0)
    array = nm.normal(z.shape, sigma=1.5, rng=0, chunks=(200, -1)).map_blocks(chunk, meta=z[:0])
    assert nm.sure_threshold(array, 1).threshold == nm.sure_threshold(z, 1).threshold
    assert (tmp_path / "dead").exists() == killed
    assert nm.estimate_sigma(array) == nm.estimate_sigma(z)
    assert_allclose(nm.james_stein(array, 1, axis=1).compute(), nm.james_stein(z, 1, axis=1))
    assert_array_equal(nm.denoise(array).compute(), nm.denoise(z))
