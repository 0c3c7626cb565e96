"""Layouts, axes, threads, chunks, labels and bad arguments."""

import signal
import subprocess
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm._means.bayes import fitting, tables
from tests.means.bayes.problems import draw, statistics

PRIOR = nm.Prior([0.9, 0.1], 0, [0, 3])


@pytest.mark.parametrize(("shape", "axis"), [((3, 50), 1), ((50, 3), 0), ((2, 40, 3), 1), ((20_000, 2), 0)])
@pytest.mark.parametrize("each", ["array", "vector", "element"])
def test_axis_is_a_loop(rng, shape, axis, each):
    z = rng.standard_normal(shape) + 3 * (rng.random(shape) < 0.2)
    sigma_shape = {"array": (), "vector": z.sum(axis, keepdims=True).shape, "element": shape}[each]
    sigma = rng.uniform(0.8, 1, sigma_shape)
    posterior = nm.empirical_bayes(z, sigma, axis=axis)

    def rows(array):
        return np.moveaxis(np.broadcast_to(array, shape), axis, -1).reshape(-1, shape[axis])

    sigmas = rows(sigma) if each == "element" else rows(sigma)[:, 0]
    loop = list(map(nm.empirical_bayes, rows(z), sigmas))
    assert posterior.prior == [one.prior for one in loop]
    assert_array_equal(np.ravel(posterior.log_likelihood), [one.log_likelihood for one in loop])
    assert_array_equal(np.stack(list(map(rows, statistics(posterior))), 1), [statistics(one) for one in loop])


def test_short_vectors_are_fitted_together_as_they_would_be_alone(rng, monkeypatch):
    z = rng.standard_normal((40, 2000)) * np.where(np.arange(40) % 13 == 1, 1e4, 5)[:, None]  # some have many cells
    z[5] = np.nan
    monkeypatch.setattr(fitting, "_USUAL_COMPONENTS", 30)  # so that some rows have no room
    monkeypatch.setattr(fitting, "_ROWS_AT_A_TIME", 16)
    together = nm.empirical_bayes(z, np.linspace(1, 2, 40)[:, None], axis=1)
    monkeypatch.setattr(tables, "SHORTEST_VECTOR", 2000)
    monkeypatch.setattr(tables, "busy_cells", lambda *_: ())
    alone = nm.empirical_bayes(z, np.linspace(1, 2, 40)[:, None], axis=1)
    assert together.prior == alone.prior
    assert_array_equal(together.lfsr(), alone.lfsr())


def test_a_given_prior_serves_every_vector(rng):
    z = rng.standard_normal((4, 3))
    sigma = np.array([[1.0, 2.0, 3.0]])
    posterior = nm.empirical_bayes(z, sigma, prior=PRIOR, axis=0)
    whole = nm.empirical_bayes(z, sigma, prior=PRIOR)
    assert posterior.prior == [PRIOR] * 3
    assert_array_equal(posterior.mean(), whole.mean())
    assert_allclose(posterior.log_likelihood[1], nm.empirical_bayes(z[:, 1], 2, prior=PRIOR).log_likelihood)


@pytest.mark.slow
@pytest.mark.parametrize(("means", "unequal"), [("sparse", False), ("cauchy", True)])
def test_threads_do_not_change_a_bit(rng, monkeypatch, means, unequal):
    monkeypatch.setattr(fitting, "_LONG_VECTOR", 1)
    _, z, sigma = draw(rng, means, 1_200_000, unequal)
    alone, *shared = (nm.empirical_bayes(z, sigma, workers=workers) for workers in (1, 2, 5))
    for posterior in shared:
        assert posterior.prior == alone.prior
        assert_array_equal(posterior.mean(), alone.mean())
    assert shared[0].log_likelihood == alone.log_likelihood


def test_dtypes_layouts_and_out(rng):
    z = np.round(8 * rng.standard_normal((30, 20)))
    expected = nm.posterior_mean(z, 3)
    for array in z.astype(">f8"), z.astype(np.int64), np.asfortranarray(z), np.repeat(z, 2, 1)[:, ::2], z.tolist():
        assert_array_equal(nm.posterior_mean(array, 3), expected)
    for dtype in np.float32, np.int8:
        assert_array_equal(nm.posterior_mean(z.astype(dtype), 3), expected.astype(np.float32), strict=True)
    assert nm.posterior_mean(z, 3, out=z) is z
    assert_array_equal(z, expected)
    assert nm.posterior_mean(2.0, 1, prior=nm.Prior(1, 0, 1)) == pytest.approx(1)
    assert nm.posterior_mean(np.empty((0, 3)), 1, axis=1).shape == (0, 3)


def test_masked_entries_are_missing(rng):
    _, z, sigma = draw(rng, "sparse", 100)
    z[0] = 1e9
    sigma[1] = -1
    estimate = nm.posterior_mean(np.ma.masked_greater(z, 1e8), np.ma.masked_less(sigma, 0))
    assert_array_equal(estimate, [np.nan, np.nan, *nm.posterior_mean(z[2:], sigma[2:])])
    chunked = da.ma.masked_greater(da.from_array(z, -1), 1e8)
    assert_array_equal(nm.posterior_mean(chunked, np.ma.masked_less(sigma, 0)).compute(), estimate)


@pytest.mark.parametrize("unequal", [False, True])
def test_chunked_data_is_lazy_and_has_the_same_posterior(rng, unequal):
    _, z, sigma = draw(rng, "sparse", 50_000, unequal)
    z[7] = np.nan
    expected = nm.empirical_bayes(z, sigma)
    for chunked in da.from_array(z, 7000), zarr.array(z, chunks=(20_000,)):
        posterior = nm.empirical_bayes(chunked, da.from_array(sigma, 9000) if unequal else sigma)
        assert all(isinstance(lazy, da.Array) for lazy in (posterior.mean(), posterior.lfsr(), *posterior.interval()))
        assert_allclose(statistics(posterior), statistics(expected), atol=1e-4)
        assert_allclose(posterior.log_likelihood, expected.log_likelihood)


@pytest.mark.slow
def test_a_cluster_has_the_same_bits(rng):
    _, z, sigma = draw(rng, "sparse", 50_000)
    chunked = da.from_array(z, 20_000)
    expected = nm.posterior_mean(chunked, sigma).compute()
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        assert_array_equal(nm.posterior_mean(chunked, sigma).compute(), expected)


def test_chunked_vectors(rng):
    z = 2 * rng.standard_normal((200, 4))
    sigma = np.array([[0.5, 1, 1.5, 2]])
    posterior = nm.empirical_bayes(da.from_array(z, (70, 3)), sigma, axis=0)
    expected = nm.empirical_bayes(z, sigma, axis=0)
    assert_array_equal(statistics(posterior), statistics(expected))
    assert_allclose(posterior.log_likelihood, expected.log_likelihood)
    assert_array_equal(posterior.to_frame(), expected.to_frame())


@pytest.mark.parametrize("spread", [1, 1e5])
def test_memory_is_bounded_on_a_memory_map(rng, tmp_path, spread):
    z = np.memmap(tmp_path / "z", np.float64, "w+", shape=3_000_000)
    z[:] = spread * rng.standard_normal(z.size)
    nm.posterior_mean(z[:100], 0.5)
    tracemalloc.start()
    nm.posterior_mean(z, 0.5, out=z, workers=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.8 * z.nbytes


def test_labels_are_aligned_and_kept(rng):
    _, z, sigma = draw(rng, "sparse", 30)
    index = pd.Index([f"gene {number}" for number in range(30)], name="gene")
    posterior = nm.empirical_bayes(pd.Series(z, index), pd.Series(sigma, index)[::-1])
    assert_array_equal(statistics(posterior), statistics(nm.empirical_bayes(z, sigma)))
    for labelled in posterior.mean(), posterior.std(), posterior.lfsr(), *posterior.interval(), posterior.to_frame():
        assert labelled.index.equals(index)
    q = pd.Series(rng.random(30), index)
    assert posterior.ppf(q[::-1]).equals(posterior.ppf(q.to_numpy()))

    table = xr.DataArray(z.reshape(10, 3), {"tissue": list("abc")}, ("gene", "tissue"))
    by_tissue = nm.empirical_bayes(table, 1, axis="gene")
    assert by_tissue.mean().identical(nm.posterior_mean(table, 1, axis="gene"))
    assert by_tissue.log_likelihood.sel(tissue="b") == nm.empirical_bayes(z[1::3], 1).log_likelihood


@pytest.mark.parametrize("chunk", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("z", "sigma", "options", "message"),
    [
        ([1, 2, -np.inf], 1, {}, "z has an infinity at index 2"),
        ([[1, 2], [np.inf, 3]], 0, {"prior": PRIOR}, r"z has an infinity at index \(1, 0\)"),
        ([1, 2, 3], [1, -1, 1], {}, "sigma must be at least 0, but is negative at index 1"),
        ([1, 2, 3], -1, {}, "sigma must be at least 0"),
        ([1, 2, 3], [1, 1], {}, "sigma has shape"),
        ([1, 2, 3], 1, {"prior": "laplace"}, "prior must be one of .* or a Prior"),
        ([1, 2, 3], 1, {"axis": 1}, "axis 1 is out of range"),
        ([], 1, {}, "z is empty"),
    ],
)
def test_bad_arguments_are_refused(chunk, z, sigma, options, message):
    with pytest.raises(ValueError, match=message):
        nm.empirical_bayes(chunk(np.array(z, float)), sigma, **options)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
def test_ctrl_c_is_only_ever_a_keyboard_interrupt():
    program = """
import signal, numpy as np, fastnmm as nm
rng = np.random.default_rng(0)
z = 3 * rng.standard_normal(300)
sigma = rng.uniform(1, 2, z.size)
def work():
    nm.posterior_mean(z, 1)
    nm.empirical_bayes(z, sigma).interval()
work()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in rng.uniform(1e-4, 3e-3, 500):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(1000):
            work()
    except KeyboardInterrupt:
        print("stopped")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr, result.stdout.count("stopped")) == (0, "", 500)


def test_a_refused_call_writes_nothing():
    z = np.array([1.0, 2.0, np.inf])
    with pytest.raises(ValueError, match="infinity"):
        nm.posterior_mean(z, 1, prior=PRIOR, out=z)
    assert_array_equal(z, [1, 2, np.inf])
