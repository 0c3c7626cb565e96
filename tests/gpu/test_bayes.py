"""Empirical Bayes gives the CPU's figures on a GPU, to a thousandth of sigma."""

from functools import partial, reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm._engine.vectors import Block, single_row, vectors_of
from fastnmm._kernels.cuda import bayes
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas.bayes_cells import ROWS, locate
from fastnmm._means.bayes import summary
from tests.conftest import sparse
from tests.gpu.conftest import only_simulated, size

TINY = {"TALLIED": 80, "SHARED_SLOTS": 8, "SLOTS": 256}
N = size(130, 3_000_000)
# The simulator takes a millisecond for each element and component, so most tests fit only a few.
FEW = size({"prior": "point_normal"}, {})


def on_gpu(cp, options):
    return {name: cp.asarray(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}


def assert_same_means(cp, z, **options):
    ours, theirs = nm.posterior_mean(cp.asarray(z), **on_gpu(cp, options)), nm.posterior_mean(z, **options)
    assert ours.dtype == theirs.dtype
    assert_allclose(ours.get(), theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_sigma(cp, rng, dtype):
    assert_same_means(cp, sparse(rng, N).astype(dtype), sigma=1.1, **FEW)


def test_the_default_prior_with_a_sigma_each_and_special_values(cp, rng):
    z, sigma = sparse(rng, N), 0.5 + rng.random(N)
    z[0] = np.nan
    sigma[1:4] = 0, np.inf, np.nan
    assert_same_means(cp, z, sigma=sigma)


@pytest.mark.parametrize("shape", [(2, N), (3, 30)])
def test_axis(cp, rng, shape):
    assert_same_means(cp, sparse(rng, *shape), sigma=np.linspace(1, 2, shape[0])[:, None], axis=1, **FEW)


def test_degrees_of_freedom_and_covariates(cp, rng):
    x = rng.standard_normal(N)
    z, sigma = 3 * x + sparse(rng, N), np.sqrt(rng.chisquare(6, N) / 6)
    assert_same_means(cp, z, sigma=sigma, df=6, prior="normal")
    assert_same_means(cp, z, sigma=sigma, covariates=x, prior="normal")
    assert_same_means(cp, z, sigma=sigma, covariates={"x": x, "side": np.where(x > 0, "up", "down")}, prior="normal")


def test_cells_that_are_too_many_or_far_out_are_the_cpus(cp, rng):
    z = np.r_[rng.uniform(0, bayes.SLOTS, bayes.SLOTS), 0.0, 2.0**50, -1e15, -1e15, 9.97e36][None]
    sigma = np.ones(z.shape)
    sigma[0, :100] += rng.random(100)
    assert len(list(bayes.cells_of(cp.asarray(z), cp.asarray(sigma), True, -np.inf, 1.0))) > 1
    sigma.setflags(write=False)
    blocks = Block(cp.asarray(z), (cp.asarray(sigma),)), Block(single_row(z), (sigma,))
    parts = (summary.tallies(summary.Summary(1.0), True, -np.inf, block) for block in blocks)
    ours, theirs = (reduce(summary.Summary.merged, each).cells for each in parts)
    ours, theirs = (cells[np.lexsort(cells[:, -2:].T)] for cells in (ours, theirs))
    assert_allclose(ours, theirs, rtol=1e-8, atol=1e-6)


@only_simulated
@pytest.mark.parametrize("has_a_sigma_each", [False, True])
def test_the_traffic_does_not_grow_with_the_data(traffic, rng, has_a_sigma_each):
    sigma = 0.5 + np.abs(rng.standard_normal(10**6)) if has_a_sigma_each else np.ones(1)
    unit = 2 * np.frexp(sigma.min())[0]
    rows, columns, across, _ = locate(sigma * rng.standard_normal(10**6), sigma, unit)
    cells, first, counts = np.unique(columns.astype(int) * ROWS + rows, return_index=True, return_counts=True)

    def least_sigmas(_, least):
        least[:] = sigma.min()

    def tally(z, operands, grid, keys, sums, log):
        log[: bayes.FIRST_SLOT + len(cells)] = len(cells), 0, *range(len(cells))
        keys[: len(cells)] = cells
        sums[: len(cells), :4] = (counts * z.size / 10**6 * bayes.ONE)[:, None] * across[first, None] ** np.arange(4)

    for n in 10**8, 10**9:
        z, given = traffic.cp.empty(n), traffic.cp.empty(n) if has_a_sigma_each else 1.0
        used = traffic(partial(nm.posterior_mean, z, given), tally=tally, _least_sigmas=least_sigmas)
        assert used.launches == 2 + has_a_sigma_each
        assert used.library_calls <= 6
        assert used.reads <= 4
        assert used.bytes_read < (1e6 if has_a_sigma_each else 1e4)
        assert used.bytes_sent < (3e6 if has_a_sigma_each else 2e4)


def test_statistics_from_the_table(cp, rng):
    z, sigma = sparse(rng, 200_000), 1 + 0.1 * rng.random(200_000)
    model = nm.empirical_bayes(z, sigma)._model
    assert len(model.busy_cells)
    few = size(50, z.size)
    observed = model.observed._replace(z=vectors_of(z[:few], None, None), sigma=sigma[:few])
    there = observed._replace(z=vectors_of(cp.asarray(z[:few]), None, None))
    for statistic in formulas.MEAN, formulas.LFSR:
        model.observed = there
        ours = model.statistic(statistic)
        model.observed = observed
        assert_allclose(ours.get(), model.statistic(statistic), rtol=1e-9)


def test_every_statistic(cp, rng):
    z = sparse(rng, size(12, N)) * 2
    ours, theirs = nm.empirical_bayes(cp.asarray(z), 1, **FEW), nm.empirical_bayes(z, 1, **FEW)
    for name, *arguments in (
        ("std",),
        ("lfsr",),
        ("svalue",),
        ("ppf", 0.3),
        ("cdf", 1),
        ("sf", [[0], [1]]),
        ("rvs", 2, 0),
    ):
        assert_allclose(getattr(ours, name)(*arguments).get(), getattr(theirs, name)(*arguments), rtol=0, atol=1e-3)
    assert_allclose(ours.log_likelihood, theirs.log_likelihood, rtol=1e-6)
    assert_allclose(ours.to_frame(), theirs.to_frame(), rtol=0, atol=1e-3)


def test_the_fit_is_the_same_on_every_run(cp, rng):
    z = cp.asarray(sparse(rng, N))
    assert_array_equal(*(nm.empirical_bayes(z, 1).prior.weights for _ in range(2)))


def test_a_bad_value_is_named(cp, rng):
    sigma = np.ones(N)
    sigma[7] = -1
    with pytest.raises(ValueError, match="sigma must be at least 0, but is negative at index 7"):
        nm.posterior_mean(cp.asarray(sparse(rng, N)), cp.asarray(sigma))
